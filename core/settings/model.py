"""Settings that families supply or obey."""

from dataclasses import dataclass

from ..limits import one_of, within

PRECISIONS = ("auto", "bf16", "fp32")
VAE_PRECISIONS = ("auto", "bf16", "fp16", "fp32")
TINY_MODELS = ("tiny-anima", "tiny-hunyuan15", "tiny-sana-wm")


@dataclass(frozen=True)
class Defaults:
    """What a model uses where the user says nothing. A folder's `framekiln.json` may override any of them."""

    resolution: int
    width: int
    height: int
    frames: int
    steps: int
    cfg: float
    shift: float
    rank: int
    learning_rate: float
    timestep_shift: float
    alpha: float | None = None
    """None makes it equal to the rank."""
    clip_frames: int | None = None
    """Length of training clips, where it differs from `frames`."""
    vae_tile: int = 0
    fps: int = 24
    timestep_sampling: str = "shift"


@dataclass(frozen=True)
class VaeOptions:
    precision: str = "auto"
    tile: int | None = None
    """Side of a tile in pixels. 0 turns tiling off, None leaves it to the model. Tiles change values slightly."""
    patch_convolutions: bool = False
    """Convolve a few frames at a time. Lossless."""
    cudnn: bool = True

    def __post_init__(self) -> None:
        one_of("VAE precision", self.precision, VAE_PRECISIONS)
        if self.tile:
            within("VAE tile size, unless 0,", self.tile, 64, 16384)
