"""Settings that families supply or obey."""

from dataclasses import dataclass

from ..limits import within
from .declaring import check, setting

PRECISIONS = ("auto", "bf16", "fp32", "fp16")
VAE_PRECISIONS = ("auto", "bf16", "fp16", "fp32")
MIN_TILE = 64
MAX_TILE = 16384
SMALLER_TILES = (1024, 512, 256, 192, 128)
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
    precision: str = setting(
        "auto",
        "The VAE's number format. auto follows the model.",
        choices=VAE_PRECISIONS,
        public="vae_precision",
        title="VAE precision",
    )
    tile: int | None = setting(
        None,
        "Tile side in pixels. Tiles change values slightly, and 0 turns them off.",
        0,
        MAX_TILE,
        blank=-1,
        public="vae_tile",
    )
    patch_convolutions: bool = setting(
        False,
        "HunyuanVideo: take four frames at a time, not eight or more. Lossless, and saves a little memory in tiles.",
        public="vae_patch_conv",
    )
    cudnn: bool = setting(
        True,
        "On AMD cards, turn off if the VAE is very slow. On NVIDIA, leave it on: off takes far more memory.",
        public="vae_cudnn",
    )

    def __post_init__(self) -> None:
        if self.tile:
            within("VAE tile size, unless 0,", self.tile, MIN_TILE, MAX_TILE)
        check(self)


def smaller_tiles(tile: int | None, side: int) -> list[int]:
    """Those that would cut a picture whose longer side is `side` finer than `tile` does, from the largest down."""
    return [smaller for smaller in SMALLER_TILES if smaller < min(tile or side, side)]
