"""The scale of a LoRA from PEFT or diffusers, which keep alpha in a config and not in a tensor."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import KilnError, brief
from .checkpoint import Checkpoint, read_config

SIDECAR = "adapter_config.json"
_HEADER = "lora_adapter_metadata"
_OWNS_SIDECAR = ("adapter_model", "pytorch_lora_weights")
_WRAPPERS = re.compile(r"^(base_model\.model\.)?((transformer|diffusion_model|text_encoder|text_conditioner)\.)?")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
"""Initialisations that take the adapter's first values out of the model's weights."""


@dataclass(frozen=True)
class _Section:
    """The config of one part of the model."""

    alpha: float | None
    rank: float | None
    alphas: Mapping[re.Pattern[str], float]
    ranks: Mapping[re.Pattern[str], float]
    stabilised: bool
    """rsLoRA, which divides by the rank's root."""


@dataclass(frozen=True)
class PeftConfig:
    place: str
    """Where it was found, for messages."""
    sections: Mapping[str, _Section]
    """By the prefix that diffusers gives a part's keys. PEFT's own config has none."""

    def scale(self, module: str, rank: int | None) -> float | None:
        """None if the config gives this module no alpha. `rank` is that of its tensors."""
        prefixes = (module.partition(".")[0], "", "" if module.startswith("text_") else "transformer")
        section = next((self.sections[prefix] for prefix in prefixes if prefix in self.sections), None)
        if section is None:
            return None
        names = (_WRAPPERS.sub("", module), module)

        def own(patterns: Mapping[re.Pattern[str], float], default: float | None) -> float | None:
            return next((value for pattern, value in patterns.items() if any(map(pattern.fullmatch, names))), default)

        alpha = own(section.alphas, section.alpha)
        divisor = own(section.ranks, section.rank) or rank
        if alpha is None or divisor is None:
            return None
        return alpha / (math.sqrt(divisor) if section.stabilised else divisor)


def read_peft_config(file: Checkpoint) -> PeftConfig | None:
    """The one in the file's header, or else the one beside a file that still has PEFT's name."""
    sidecar = (file.path if file.path.is_dir() else file.path.parent) / SIDECAR
    try:
        if _HEADER in file.metadata:
            place = "its header"
            config = json.loads(file.metadata[_HEADER])
        elif sidecar.is_file() and not has_unclaimed_sidecar(file.path):
            place = SIDECAR
            config = read_config(sidecar)
        else:
            return None
        grouped: dict[str, dict[str, Any]] = {}
        for key, value in config.items():
            prefix, _, name = key.rpartition(".")
            grouped.setdefault(prefix, {})[name] = value
        sections = {prefix: _section(file.path, values) for prefix, values in grouped.items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError, re.error) as error:
        raise KilnError(
            f"The PEFT config of {file.path} is damaged ({brief(error)}), so its alpha is unknown: download it again."
        ) from error
    return PeftConfig(place, {prefix: own for prefix, own in sections.items() if own.alpha is not None or own.alphas})


def has_unclaimed_sidecar(path: Path) -> bool:
    """In a folder of many LoRAs, nothing says whose config it is."""
    return path.is_file() and not path.name.startswith(_OWNS_SIDECAR) and path.with_name(SIDECAR).is_file()


def _section(path: Path, values: Mapping[str, Any]) -> _Section:
    if (start := str(values.get("init_lora_weights")).lower()).startswith(_CHANGES_THE_BASE):
        raise KilnError(
            f"{path} was trained on weights that its initialisation, {start}, had changed: "
            "convert it to a plain LoRA with PEFT."
        )
    alpha = values.get("lora_alpha", values.get("alpha"))
    rank = values.get("r")
    alphas, ranks = (
        {re.compile(rf"(.*\.)?({pattern})"): _number(value) for pattern, value in (values.get(name) or {}).items()}
        for name in ("alpha_pattern", "rank_pattern")
    )
    alpha, rank = (None if value is None else _number(value) for value in (alpha, rank))
    return _Section(alpha, rank, alphas, ranks, bool(values.get("use_rslora")))


def _number(value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{value} is no alpha or rank")
    return float(value)
