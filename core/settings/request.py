"""What to sample."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ..errors import KilnError
from ..limits import MAX_SEED, one_of, within
from .dataset import MediaSpec
from .model import Defaults, VaeOptions

if TYPE_CHECKING:
    from PIL.Image import Image

SOLVER_NAMES = ("euler", "dpmpp_2m")
SIZE_STEP = 16
MAX_SIDE = 8192
MAX_FRAMES = 4097
MAX_PROMPT = 20_000


@dataclass(frozen=True)
class Request:
    """None stands for the model's default."""

    prompt: str
    negative: str = ""
    seed: int = 0
    width: int | None = None
    height: int | None = None
    frames: int | None = None
    steps: int | None = None
    cfg: float | None = None
    shift: float | None = None
    solver: str = "euler"
    batch: int = 1
    start_image: "Image | None" = None
    vae: VaeOptions = field(default_factory=VaeOptions)

    def __post_init__(self) -> None:
        within("seed", self.seed, 0, MAX_SEED)
        within("frames", self.frames, 1, MAX_FRAMES)
        within("steps", self.steps, 1, 1000)
        within("cfg", self.cfg, 0, 100)
        within("shift", self.shift, 0.01, 100)
        within("batch", self.batch, 1, 4096)
        within("The prompt's length", max(len(self.prompt), len(self.negative)), 0, MAX_PROMPT)
        one_of("solver", self.solver, SOLVER_NAMES)
        within("width", self.width, SIZE_STEP, MAX_SIDE)
        within("height", self.height, SIZE_STEP, MAX_SIDE)

    def require_fit(self, media: MediaSpec) -> None:
        """Refuses a size that the model cannot make."""
        step = media.size_step
        for name, side in (("width", self.width), ("height", self.height)):
            if side and side % step:
                below = side - side % step
                raise KilnError(f"{name} is {side}, not a multiple of {step}: use {below or step} or {below + step}.")
        step = media.frame_step
        if self.frames and (extra := (self.frames - 1) % step):
            below = self.frames - extra
            raise KilnError(f"frames is {self.frames}, but clips have {step}n+1 frames: use {below} or {below + step}.")

    def filled(self, defaults: Defaults) -> "Request":
        names = ("width", "height", "frames", "steps", "cfg", "shift")
        return replace(self, **{name: getattr(defaults, name) for name in names if getattr(self, name) is None})
