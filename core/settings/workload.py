"""The size of a job, by which its memory is estimated."""

from dataclasses import dataclass, field

from .model import VaeOptions


@dataclass(frozen=True)
class Workload:
    frames: int
    height: int
    width: int
    batch: int = 1
    start_image: bool = False
    branches: int = 1
    trained_values: int = 0
    """Of the adapter. 0 means sampling."""
    checkpointing: bool = True
    vae_tile: int | None = None
    """None if nothing is decoded, 0 for one piece."""
    averaged: bool = False
    """Whether a moving average of the trained values is kept."""
    adapter: str = "lora"
    adapted_values: int = 0
    """Of the weights that the adapter changes."""
    previews: tuple["Workload", ...] = ()
    """What is sampled between two steps."""
    vae: VaeOptions = field(default_factory=VaeOptions)
    """But for the tile."""
