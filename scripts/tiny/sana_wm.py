"""Writes assets/tiny-sana-wm: the streaming model's architecture at a tiny size, with random weights.

It is not trained, so whatever the picture, prompt and path, it draws noise. It shows that a workflow runs.
"""

import json
import shutil
import sys
from pathlib import Path

from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parents[2]
DEFAULTS = {"width": 160, "height": 96, "steps": 12}


def write(folder: Path) -> None:
    sys.path.append(str(ROOT / "tests" / "support"))
    import tiny_sana

    shutil.rmtree(folder, ignore_errors=True)
    (folder / "sana_dit").mkdir(parents=True)
    weights = {key: value.bfloat16() for key, value in tiny_sana.published_weights().items()}
    save_file(weights, folder / "sana_dit/model.safetensors")
    tiny_sana.vae(causal=True).bfloat16().save_pretrained(folder / "ltx2_causal_vae")
    for part in (tiny_sana.gemma2().model.bfloat16(), tiny_sana.tokenizer()):
        part.save_pretrained(folder / "gemma-2-2b-it")
    about = "Untrained: random weights that draw noise. Written by scripts/tiny/sana_wm.py."
    (folder / "framekiln.json").write_text(
        json.dumps({"format": 1, "about": about, "defaults": DEFAULTS}, indent=1) + "\n"
    )


if __name__ == "__main__":
    write(ROOT / "assets" / "tiny-sana-wm")
