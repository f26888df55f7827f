"""What the user asks of the accelerators."""

from dataclasses import dataclass

from ..limits import one_of, within

METHODS = ("forecast", "magcache")
PRESETS = ("quality", "balanced", "fast")
TABLE_OWN = "calibrated"


@dataclass(frozen=True)
class StepCacheSettings:
    method: str = "forecast"
    preset: str = "balanced"
    budget: int | None = None
    """The most steps that may be computed. Overrides the preset."""
    threshold: float | None = None
    max_skip: int | None = None
    retention: float | None = None
    """These three are MagCache's own settings. Each overrides the preset's."""
    table: str = TABLE_OWN
    """The name of a published table for MagCache to use in place of a profile."""
    recalibrate: bool = False

    def __post_init__(self) -> None:
        one_of("The step cache's method", self.method, METHODS)
        one_of("The step cache's preset", self.preset, PRESETS)
        within("The step budget", self.budget, 1, 10_000)
        within("MagCache's threshold", self.threshold, 0, 100)
        within("MagCache's skip limit", self.max_skip, 0, 10_000)
        within("MagCache's retention", self.retention, 0, 1)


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
    tier: str = "eager"
    attention: str = "auto"
    quantize: str = "off"
    """The diffusion model."""
    quantize_text_encoder: str = "off"
    quantize_vae: str = "off"
    memory: str = "auto"
    """The memory to fit into, by offloading. auto is the GPU's own."""
    offload_blocks: int = 0
    """At least so many of the diffusion model's blocks wait in RAM."""
    offload_text_encoder: bool = False
    cfg_parallel: str = "off"

    def __post_init__(self) -> None:
        one_of("The speed tier", self.tier, TIERS)
        one_of("The attention backend", self.attention, BACKENDS)
        one_of("The quantization", self.quantize, QUANTIZATIONS)
        one_of("The text encoder's quantization", self.quantize_text_encoder, QUANTIZATIONS)
        one_of("The VAE's quantization", self.quantize_vae, VAE_QUANTIZATIONS)
        one_of("The memory preset", self.memory, MEMORY_PRESETS)
        within("The number of offloaded blocks", self.offload_blocks, 0, 1000)
        one_of("CFG parallel", self.cfg_parallel, CFG_PARALLEL)
