"""Write docs/recipes.md from the table of recipes."""

import runpy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "recipes.md"

_INTRODUCTION = """# Recipes

<!-- Made by scripts/build_recipes.py from nodes/host/stock/recipes.py. -->

An input of 0 takes its value from the model's recipe, and the report names the one that was used. ComfyUI gives some
models one class, so a distilled or edit model is known by its file's name. A model that is not listed trains on a
general recipe, and the report says so.

**No large model has run with its real weights, and none on a GPU.** The values come from the documentation of the
trainers named, as of 2026. "Run" says what has been [checked on a CPU](stock-models.md#what-has-been-checked).
"""
_NOTES = """The rate is for AdamW, with the rank and alpha beside it. Layers are the linear ones of the blocks, without
modulation. Guidance is the input of a guidance-distilled model in training. [Training](training.md) explains the
timestep names.
"""


def table(heads: list[object], rows: Iterable[list[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(heads), *lines[1:], ""])


def tasks(recipe: Any) -> str:
    found = {
        "pictures" if recipe.frames == 1 else "text-to-video": not recipe.needs_start,
        f"edits (up to {recipe.references} references)" if recipe.references > 1 else "edits": recipe.references,
        "image-to-video" + " with CLIP vision" * bool(recipe.vision_crop): recipe.start,
        "sound": recipe.track,
        f"two experts (at {recipe.boundary})": recipe.boundary,
    }
    return ", ".join(name for name, has in found.items() if has)


def what_ran(recipe: Any) -> str:
    if recipe.source == "measured":
        return "Trained weights"
    return "Tiny random weights" if recipe.tested else "Nothing"


def training(title: str, recipe: Any) -> list[object]:
    shift = f" {recipe.timestep_shift:g}" if recipe.timestep_sampling in ("shift", "sigma") else ""
    return [
        title,
        f"{recipe.timestep_sampling}{shift} ({recipe.source})",
        f"{recipe.options['guidance']:g}" if "guidance" in recipe.options else "",
        f"{recipe.learning_rate:g} at {recipe.rank}/{recipe.alpha:g} ({recipe.rate_source})",
        f"`{recipe.layers}`" if recipe.layers else "All",
    ]


def sizes(title: str, recipe: Any) -> list[object]:
    lengths = f"{recipe.frame_step}n+{recipe.frame_offset}" if recipe.frame_step else "the VAE's steps"
    return [
        title,
        f"{recipe.resolution}, in steps of {recipe.size_step or 'two latent cells'}",
        f"{recipe.frames} at {recipe.fps} fps, in {lengths}" if recipe.frames > 1 else "",
        f"{recipe.preview_steps} steps, CFG {recipe.preview_cfg:g}, {recipe.preview_scheduler}",
    ]


def page() -> str:
    module = runpy.run_path(str(ROOT / "nodes/host/stock/recipes.py"))
    recipes = {recipe.title: recipe for recipe in sorted(module["RECIPES"], key=lambda recipe: recipe.title.lower())}
    every = recipes | {"Any other flow model": module["GENERAL_FLOW"], "Any other": module["GENERAL_DIFFUSION"]}
    models = ([title, f"`{row.host_class}`", tasks(row), what_ran(row)] for title, row in recipes.items())
    distilled = (
        [title, row.distilled[0].upper() + row.distilled[1:]] for title, row in recipes.items() if row.distilled
    )
    frames, side = module["GENERAL_FRAMES"], module["GENERAL_VIDEO_RESOLUTION"]
    return "\n".join(
        [
            _INTRODUCTION,
            table(["Model", "ComfyUI's class", "Trains", "Run"], models),
            "## Training\n",
            table(["Model", "Timesteps", "Guidance", "Rate", "Layers"], (training(*row) for row in every.items())),
            _NOTES,
            "## Sizes and previews\n",
            table(["Model", "Resolution", "Frames", "Preview"], (sizes(*row) for row in every.items())),
            f"Any other video model trains on {frames} frames at {side}. The steps are those of ComfyUI's own nodes.\n"
            "Resolutions and clip lengths are Framekiln's choice. Previews use the sampler euler, and a CFG near that\n"
            "of ComfyUI's template for the model.\n",
            "## Distilled models\n",
            table(["Model", "So that it stays distilled"], distilled),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
