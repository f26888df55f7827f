"""Telling a kohya training TOML from our own config, and turning it into flags."""

from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...data.sources.config import suggestion
from ...errors import KilnError
from ..flags import REPLACES
from . import files, network, optimizer, progress, timesteps
from .keys import Keys
from .scripts import script_of
from .unused import IDLE, REASONS, reason_for

_OURS = {"source", "model", "steps", "epochs", "rank"}
_THEIRS = {
    *("pretrained_model_name_or_path", "dit", "dataset_config", "train_data_dir", "output_dir", "output_name"),
    *("network_module", "network_dim", "network_alpha", "network_args", "network_weights", "unet_lr"),
    *("optimizer_type", "lr_scheduler", "lr_warmup_steps", "max_train_steps", "max_train_epochs", "train_batch_size"),
    *("gradient_accumulation_steps", "save_every_n_epochs", "save_every_n_steps", "sample_prompts"),
    *("discrete_flow_shift", "weighting_scheme", "mixed_precision"),
}
"""A file is theirs if it has more of these than of ours."""


def is_kohyas(table: dict[str, Any], file: Path) -> bool:
    """Refuses the files that lie beside a training TOML and are easily taken for it."""
    if "LoRA_type" in table and file.suffix.lower() == ".json":
        raise KilnError(
            f"{file} holds the fields of kohya_ss's page, and not the trainer's settings: give the config_lora-….toml "
            "that it writes to the output folder when you start training or print the command."
        )
    if "datasets" in table and table.keys() <= {"general", "datasets"}:
        raise KilnError(f"{file} is a dataset config: give it as SOURCE, and the training settings as --config.")
    keys = _flattened(table, []).keys()
    return "format" not in keys and len(keys & _THEIRS) > len(keys & _OURS)


def translate(table: dict[str, Any], file: Path, args: Namespace, ours: Collection[str]) -> Keys:
    """A key that only we know, such as comfyui or trigger_word, is taken as our flag, and wins."""
    twice: list[str] = []
    keys = Keys(_flattened(table, twice), file, args)
    stock = bool(keys.passed("comfyui"))
    script = script_of(keys)
    files.translate_model(keys, script, stock)
    files.translate_dataset(keys)
    network.translate(keys, script)
    optimizer.translate(keys)
    timesteps.translate(keys, script)
    progress.translate(keys)
    own: dict[str, Any] = {}
    for key, value in keys.left.items():
        if key in ours and key not in REASONS:
            own |= {key: value} if keys.has(key) else {}
        else:
            keys.unused[key[:60]] = reason_for(key, value) or _unknown(key, ours)
    for key in own.keys() & REPLACES.keys():
        keys.flags.pop(REPLACES[key], None)
    keys.flags |= own
    keys.unused = dict(sorted(keys.unused.items(), key=lambda entry: entry[1] in IDLE))
    opening = [f"{file} is read as the training settings of {script.trainer}."]
    if twice:
        opening.append(f"In two sections, where the last one counts: {', '.join(twice)}.")
    if keys.assumed:
        opening.append(f"The trainer's defaults apply where the file is silent: {', '.join(keys.assumed)}.")
    keys.notes = list(dict.fromkeys([*opening, *keys.notes]))
    return keys


def _flattened(table: dict[str, Any], twice: list[str]) -> dict[str, Any]:
    """Sections only group keys, under any name."""
    values: dict[str, Any] = {}
    for name, entry in table.items():
        for key, value in entry.items() if isinstance(entry, dict) else [(name, entry)]:
            if values.get(key, value) != value:
                twice.append(key[:60])
            values[key] = value
    return values


def _unknown(key: str, ours: Collection[str]) -> str:
    meant = suggestion(key, sorted({*_THEIRS, *ours, *filter(str.isidentifier, REASONS)}))
    return f"no key that Framekiln knows; is {meant} meant?" if meant else "no key that Framekiln knows"
