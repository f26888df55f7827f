"""Make each example's page workflow and thumbnail from its API twin, in ComfyUI's own page.

Needs a ComfyUI and Chromium. Run it with `tests/support` on PYTHONPATH, after changing a node's inputs, a twin or
example_notes.toml. Arguments name the examples to make. With none, it makes all. A twin's node may have a `title` in
its `_meta`, and `models`: the files that it loads, which the note lists and the page offers to download.
"""

import json
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from browser import browser
from comfy_server import Server, downloads, list_example_files, with_defaults
from PIL import Image

EXAMPLES = Path(__file__).resolve().parents[1] / "example_workflows"
NOTES = tomllib.loads(Path(__file__).with_name("example_notes.toml").read_text(encoding="utf-8"))

# In columns, in the twin's order, with each node after those that feed it.
# A run makes nodes grow: one that shows pictures or a panel ends its column, and one that reports has room below it.
_ARRANGE = """([text, models]) => {
    const COLUMN = 950, GAP = 60, REPORT = 260;
    const graph = app.graph, order = new Set();
    const parents = node => node.inputs.filter(input => input.link != null)
        .map(input => graph.getNodeById(graph.links.get(input.link).origin_id));
    const visit = node => order.has(node) || (parents(node).forEach(visit), order.add(node));
    const note = graph.add(LiteGraph.createNode("MarkdownNote"));
    note.widgets[0].value = text;
    [note, ...graph.nodes].forEach(visit);
    // A new seed before a trainer would make new data, and so a new run, with every queue.
    const fixSeeds = node => {
        node.widgets?.filter(w => w.name === "control_after_generate").forEach(w => (w.value = "fixed"));
        parents(node).forEach(fixSeeds);
    };
    graph.nodes.filter(node => node.type === "FramekilnCacheFromGraph").forEach(fixSeeds);
    let [left, top] = [0, 0];
    for (const node of order) {
        if (models[node.id]) node.properties.models = models[node.id];
        // Otherwise a list that a link feeds keeps the name of some other example's file.
        const fed = widget => node.inputs.some(input => input.name === widget.name && input.link != null);
        node.widgets?.filter(widget => widget.type === "combo" && fed(widget)).forEach(w => (w.value = "none"));
        const trains = /TrainLora|LoraFromFolder/.test(node.type);
        const shows = /Dataset|CheckCache|Compare|Inspect|Sampler$|CameraPath|LoadImage|Preview|^Save/.test(node.type);
        const reports = /^Framekiln(?!.*(LoadModel|Stock))/.test(node.type);
        const least = node === note ? (Object.keys(models).length ? 600 : 300) : 0;
        const height = Math.max(node.computeSize()[1] + (shows ? 220 : 30), least);
        if (top && (trains || top + height > COLUMN)) [left, top] = [left + 430, 0];
        if (node.type !== "FramekilnSelfTest") node.setSize([380, height]);
        node.pos = [40 + left, 80 + top];
        top += trains || shows || node === note ? COLUMN : height + GAP + (reports ? REPORT : 0);
    }
}"""


def note(name: str, graph: dict[str, Any]) -> str:
    parts = [NOTES["paragraphs"].get(part, part).strip() for part in NOTES["examples"][name]]
    files = {file["name"]: file for entry in graph.values() for file in downloads(entry)}
    links = [f"- `{file['directory']}`: [{name}]({file['url']})" for name, file in files.items()]
    return "\n\n".join(
        [*parts, "**Files**, by their folder in `ComfyUI/models`:", "\n".join(links)] if links else parts
    )


def build(page: Any, twin: Path, schemas: dict[str, Any], scratch: Path) -> None:
    """The page is emptied first, or a node would keep the size and values that its number had in the last workflow."""
    graph = with_defaults(json.loads(twin.read_bytes()), schemas)
    page.open({"nodes": [], "links": [], "version": 0.4})
    page.page.wait_for_timeout(300)
    assert not page.open(graph)
    models = {key: downloads(entry) for key, entry in graph.items() if downloads(entry)}
    page.page.evaluate(_ARRANGE, [note(twin.stem, graph), models])
    page.screenshot(scratch / "page.png")
    workflow = page.page.evaluate("() => app.graph.serialize()")
    (EXAMPLES / twin.name).write_text(json.dumps(workflow, indent=1) + "\n", encoding="utf-8")
    Image.open(scratch / "page.png").convert("RGB").reduce(2).save(EXAMPLES / f"{twin.stem}.jpg", quality=70)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        list_example_files(Path(folder))
        with Server(Path(folder)) as server, browser(server, (1500, 860)) as ui:
            ui.show_only_nodes()
            schemas = server.call("/object_info")
            for file in sorted(EXAMPLES.glob("api/*.json")):
                if file.stem in (sys.argv[1:] or [file.stem]):
                    build(ui, file, schemas, Path(folder))
