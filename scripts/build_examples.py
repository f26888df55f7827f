"""Make each example's page workflow and thumbnail from its API twin, in ComfyUI's own page.

Needs a ComfyUI and Chromium. Run it with `tests/support` on PYTHONPATH, after changing a node's inputs or a twin.
Arguments name the examples to make. With none, it makes all.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from browser import browser
from comfy_server import Server, list_example_files, with_defaults
from PIL import Image

EXAMPLES = Path(__file__).resolve().parents[1] / "example_workflows"

_TINY = "This runs as it is, on a tiny model that comes with Framekiln. "
_REAL = "Choose your own model files in the loader. These settings have not been tried on real weights. "
_TRAIN = (
    "Dataset names a folder under ComfyUI's `datasets` or `input` folder, with a `.txt` caption beside each file.\n\n"
    "The LoRA is written to `output/loras/<run_name>/`. Cancel saves, and queueing again continues."
)
_SAMPLE = (
    "A size, step count or CFG of 0 is the model's own.\n\n"
    "MagCache computes its first run in full to calibrate, and skips steps from then on."
)
_TRAIN_STOCK = (
    "LoRA from Folder sits where a LoRA loader sits. It trains on the first queue, and is instant on later ones.\n\n"
    "For your own model, connect its MODEL, CLIP and VAE, and name a folder under ComfyUI's `datasets` or `input` "
    "folder, with a `.txt` caption beside each file. Add the node afresh: this one's advanced inputs suit a toy."
)
NOTES = {
    "train_stock": _TRAIN_STOCK,
    "train": _TRAIN,
    "quantize": "The file is written to `output/diffusion_models`, where the stock Load Diffusion Model lists it.",
    "stock": "Only MagCache is Framekiln's. Its first run computes in full to calibrate; later runs skip steps.",
    "world": "In Camera Path, `w-48` walks forward for 48 frames. Its help page lists the other keys.",
}

# Columns by distance from the loaders, each node below the last.
_ARRANGE = """text => {
    const graph = app.graph, depths = new Map(), bottoms = [];
    const parents = node => node.inputs.filter(input => input.link != null)
        .map(input => graph.getNodeById(graph.links.get(input.link).origin_id));
    const depth = node => depths.get(node) ?? depths.set(node, Math.max(-1, ...parents(node).map(depth)) + 1).get(node);
    const note = graph.add(LiteGraph.createNode("MarkdownNote"));
    note.widgets[0].value = text;
    const order = [note, ...graph.nodes.filter(node => node !== note).sort((a, b) => depth(a) - depth(b))];
    let column = 0;
    for (const node of order) {
        const shows = /Dataset|Save(Image|Video)|Sampler|CameraPath|MarkdownNote/.test(node.type);
        const trains = /TrainLora|LoraFromFolder/.test(node.type);
        const height = Math.max(node.computeSize()[1] + (shows ? 170 : 30), trains ? 800 : 0);
        if (bottoms[column] && bottoms[column] + height > 880) column += 1;
        node.setSize([380, height]);
        node.pos = [40 + 430 * column, 80 + (bottoms[column] ?? 0)];
        bottoms[column] = (bottoms[column] ?? 0) + height + 60;
    }
}"""


def note(name: str) -> str:
    text = next((text for start, text in NOTES.items() if name.startswith(start)), _SAMPLE)
    return (_TINY if name.endswith("_tiny") else _REAL) + "\n\n" + text


def build(page: Any, twin: Path, schemas: dict[str, Any], scratch: Path) -> None:
    """An input that is left out would keep the value that its node's number had in the last workflow."""
    assert not page.open(with_defaults(json.loads(twin.read_bytes()), schemas))
    page.page.evaluate(_ARRANGE, note(twin.stem))
    page.screenshot(scratch / "page.png")
    workflow = page.page.evaluate("() => app.graph.serialize()")
    (EXAMPLES / twin.name).write_text(json.dumps(workflow, indent=1) + "\n", encoding="utf-8")
    Image.open(scratch / "page.png").convert("RGB").reduce(2).save(EXAMPLES / f"{twin.stem}.jpg", quality=70)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        list_example_files(Path(folder))
        with Server(Path(folder)) as server, browser(server, (1500, 860)) as ui:
            schemas = server.call("/object_info")
            for file in sorted(EXAMPLES.glob("api/*.json")):
                if file.stem in (sys.argv[1:] or [file.stem]):
                    build(ui, file, schemas, Path(folder))
