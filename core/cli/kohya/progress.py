"""The keys for a run's length, its checkpoints and its previews."""

from pathlib import Path
from typing import Any

from ...errors import KilnError
from ...settings.train import MAX_PREVIEWS, MAX_STEPS
from ..documents import read_document
from ..flags import BY_EPOCHS
from .keys import SAME_THERE, Keys, whole

_DEFAULT_STEPS = 1600
_COUNT = whole(0, MAX_STEPS)
_INTERVALS = {"save": "save_every", "sample": "preview_every", "validate": "validate_every"}
_PROMPT_OPTIONS = {
    "width": "w",
    "height": "h",
    "frame_count": "f",
    "seed": "d",
    "sample_steps": "s",
    "scale": "l",
    "cfg_scale": "l",
    "negative_prompt": "n",
}


def translate(keys: Keys) -> None:
    flags = keys.flags
    if epochs := keys.take("max_train_epochs", _COUNT):
        flags["epochs"] = epochs
        keys.drop("max_train_epochs takes its place, as it does there", "max_train_steps")
    else:
        keys.move("max_train_steps", "steps", None if keys.passed("epochs") else _DEFAULT_STEPS)
    keys.move("seed", "seed")
    keys.move("gradient_checkpointing", "gradient_checkpointing")
    if keys.switch("no_metadata"):
        flags["store_metadata"] = False
    if any(list(map(keys.switch, ("compile", "torch_compile")))):
        flags["compile_blocks"] = True
    for theirs, ours in _INTERVALS.items():
        if epochs := keys.take(f"{theirs}_every_n_epochs", _COUNT):
            flags[BY_EPOCHS[ours]] = epochs
            keys.drop(f"{theirs}_every_n_epochs is followed", f"{theirs}_every_n_steps")
        elif steps := keys.take(f"{theirs}_every_n_steps", _COUNT):
            flags[ours] = steps
    _kept_checkpoints(keys)
    if file := keys.path("sample_prompts"):
        _prompts(keys, Path(file))


def _kept_checkpoints(keys: Keys) -> None:
    flags = keys.flags
    if flags.get("save_every_epochs"):
        flags["keep_last"] = keys.take("save_last_n_epochs", _COUNT)
    elif flags.get("save_every") and (steps := keys.take("save_last_n_steps", _COUNT)):
        flags["keep_last"] = steps // flags["save_every"] + 1
    keys.drop(SAME_THERE, "save_last_n_epochs", "save_last_n_steps")


def _prompts(keys: Keys, file: Path) -> None:
    if not file.is_file():
        keys.unused["sample_prompts"] = f"there is no file {str(file)[:200]}, so give prompts with --preview"
        return
    lines = [_line(entry, file, keys) for entry in _entries(read_document(file, keys.notes), file)]
    keys.flags["preview"] = lines[:MAX_PREVIEWS]
    if len(lines) > MAX_PREVIEWS:
        keys.notes.append(f"{file} has {len(lines)} prompts, of which the first {MAX_PREVIEWS} are previewed.")


def _entries(document: Any, file: Path) -> list[Any]:
    if isinstance(document, str):
        return [line.strip() for line in document.split("\n") if line.strip() and not line.startswith("#")]
    if isinstance(document, list):
        return document
    try:
        shared = {**document["prompt"]}
        subsets = shared.pop("subset")
        return [shared | subset for subset in subsets]
    except (KeyError, TypeError):
        raise KilnError(f"{file} holds no prompts: write [prompt], and a [[prompt.subset]] for each.") from None


def _line(entry: Any, file: Path, keys: Keys) -> str:
    """With its options in the form of a line of a .txt file, which previews read."""
    if isinstance(entry, str):
        return entry
    if not isinstance(entry, dict) or not isinstance(entry.get("prompt", ""), str):
        raise KilnError(f"{file} holds {repr(entry)[:80]}: give each prompt as text, or as a table with a prompt.")
    for name in entry:
        if name != "prompt" and name not in _PROMPT_OPTIONS:
            keys.unused[f"sample_prompts {name[:60]}"] = "previews have no such option"
    options = {option: entry[name] for name, option in _PROMPT_OPTIONS.items() if entry.get(name) not in (None, "")}
    return " ".join([entry.get("prompt", ""), *(f"--{option} {value}" for option, value in options.items())])
