"""What the user asks of the accelerators."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from .declaring import check, setting

CALIBRATED_METHODS = ("forecast", "magcache")
METHODS = (*CALIBRATED_METHODS, "adaptive")
PRESETS = ("quality", "balanced", "fast")
TABLE_OWN = "calibrated"
CACHE_REPLACED = "An earlier MagCache node on this model was replaced, as step caches don't stack."
_BY_PRESET = {"unset": "the preset's", "blank": -1}


@dataclass(frozen=True)
class StepCacheSettings:
    method: str = setting(
        "forecast",
        "adaptive comes closest, and skips from the first run on. forecast and magcache calibrate first.",
        choices=METHODS,
        title="The step cache's method",
    )
    preset: str = setting("balanced", "How much to skip.", choices=PRESETS, title="The step cache's preset")
    budget: int | None = setting(
        None, "The most steps to compute.", 1, 10_000, unset="the preset's", title="The step budget"
    )
    threshold: float | None = setting(
        None, "For magcache: the error allowed to build up.", 0, 100, title="MagCache's threshold", **_BY_PRESET
    )
    max_skip: int | None = setting(
        None, "For magcache: the most skips in a row.", 0, 10_000, title="MagCache's skip limit", **_BY_PRESET
    )
    retention: float | None = setting(
        None,
        "For magcache: the share of early steps that always run.",
        0,
        1,
        title="MagCache's retention",
        **_BY_PRESET,
    )
    table: str = setting(TABLE_OWN, "For magcache: a published table needs no calibration run.")
    recalibrate: bool = setting(False, "Compute in full and replace this model's profile.")

    def __post_init__(self) -> None:
        check(self)


TIERS = ("eager", "off", "compile", "max")
BACKENDS = ("auto", "sdpa", "cudnn", "flash", "sage")
QUANTIZATIONS = ("off", "auto", "int8", "fp8_storage", "fp8_compute", "int4")
VAE_QUANTIZATIONS = ("off", "auto", "int8", "fp8_storage", "int4")
"""Rounding its activations to fp8 ruins a VAE's pictures."""
SAVED_FORMATS = ("int8", "fp8")
MEMORY_PRESETS = ("auto", "off", "8GB", "12GB", "16GB", "24GB")
CFG_PARALLEL = ("off", "auto", "on")


@dataclass(frozen=True)
class AccelSettings:
    tier: str = setting(
        "eager",
        "eager: exact savings. off: the reference. compile and max compile each block first.",
        choices=TIERS,
        title="The speed tier",
    )
    attention: str = setting(
        "auto",
        "Tried on your card first. If it fails, sdpa runs and the report says why.",
        choices=BACKENDS,
        title="The attention backend",
    )
    quantize: str = setting(
        "off",
        "The diffusion model. Approximate. auto picks for your card.",
        choices=QUANTIZATIONS,
        title="The quantization",
    )
    quantize_text_encoder: str = setting(
        "off",
        "Approximate. Cached captions are encoded again.",
        choices=QUANTIZATIONS,
        title="The text encoder's quantization",
    )
    quantize_vae: str = setting(
        "off",
        "Weights only. Cached latents are encoded again.",
        choices=VAE_QUANTIZATIONS,
        title="The VAE's quantization",
    )
    memory: str = setting(
        "auto",
        "Offloads as many blocks as it takes to fit. auto is the GPU's free memory.",
        choices=MEMORY_PRESETS,
        title="The memory preset",
    )
    offload_blocks: int = setting(
        0, "At least so many blocks wait in RAM.", 0, 1000, title="The number of offloaded blocks"
    )
    offload_text_encoder: bool = setting(False, "The text encoder's layers visit the GPU one at a time.")
    cfg_parallel: str = setting(
        "off",
        "Run the negative prompt on a second GPU. auto does so only where the result is identical.",
        choices=CFG_PARALLEL,
        title="CFG parallel",
    )

    def __post_init__(self) -> None:
        check(self)


@dataclass(frozen=True)
class FittedSettings(AccelSettings):
    """With what a memory estimate adds for one job."""

    text_blocks: int = 0
    """Of each text encoder, that wait in RAM."""
    room: Mapping[str, int] = field(default_factory=dict, hash=False)
    """By role, the bytes that must be free for a part and its work. For any other, all that is idle leaves."""
    ceiling: float = math.inf
    """What the memory preset allows for that and our idle networks together."""

    @classmethod
    def of(cls, settings: AccelSettings) -> "FittedSettings":
        return cls(**vars(settings))
