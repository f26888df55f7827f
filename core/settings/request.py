"""What to sample."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ..errors import KilnError
from ..limits import MAX_SEED, within
from .dataset import MediaSpec
from .declaring import check, setting
from .framing import shaped_like
from .model import Defaults, VaeOptions

if TYPE_CHECKING:
    from PIL.Image import Image

SOLVER_NAMES = ("euler", "dpmpp_2m")
SIZE_STEP = 16
MAX_SIDE = 8192
MAX_FRAMES = 4097
MAX_PROMPT = 20_000
_OWN_SIDE = "the model's own, or what gives a start image's shape"


@dataclass(frozen=True)
class Request:
    """None stands for the model's default."""

    prompt: str
    negative: str = setting("", "Not used at CFG 1.")
    seed: int = setting(0, "Gives the noise that it gives KSampler.", 0, MAX_SEED)
    width: int | None = setting(None, "In pixels.", SIZE_STEP, MAX_SIDE, step=SIZE_STEP, unset=_OWN_SIDE)
    height: int | None = setting(None, "In pixels.", SIZE_STEP, MAX_SIDE, step=SIZE_STEP, unset=_OWN_SIDE)
    frames: int | None = setting(None, "A clip's length, 4n+1.", 1, MAX_FRAMES)
    steps: int | None = setting(None, "Sampling steps.", 1, 1000)
    cfg: float | None = setting(None, "Guidance scale: 1 for a CFG-distilled model.", 0, 100, step=0.1)
    shift: float | None = setting(None, "Spends more steps at high noise.", 0.01, 100, step=0.1)
    solver: str = setting("euler", "dpmpp_2m is second order, at the same cost per step.", choices=SOLVER_NAMES)
    batch: int = setting(1, "Samples at once.", 1, 4096)
    start_image: "Image | None" = None
    vae: VaeOptions = field(default_factory=VaeOptions)
    references: "tuple[Image, ...]" = ()
    """Only previews of stock models take them."""

    def __post_init__(self) -> None:
        check(self)
        within("The prompt's length", max(len(self.prompt), len(self.negative)), 0, MAX_PROMPT)

    def require_fit(self, media: MediaSpec) -> None:
        """Refuses a size that the model cannot make."""
        step = media.size_step
        for name, side in (("width", self.width), ("height", self.height)):
            if side and side % step:
                below = side - side % step
                raise KilnError(f"{name} is {side}, not a multiple of {step}: use {below or step} or {below + step}.")
        if self.frames and (below := media.frames_within(self.frames)) != self.frames:
            above = media.frame_offset if below < media.frame_offset else below + media.frame_step
            raise KilnError(
                f"frames is {self.frames}, but clips have {media.frame_rule} frames: use {below} or {above}."
            )

    def filled(self, defaults: Defaults) -> "Request":
        names = ("width", "height", "frames", "steps", "cfg", "shift")
        values = {name: getattr(defaults, name) for name in names if getattr(self, name) is None}
        if self.start_image is not None:
            area = defaults.width * defaults.height
            size = shaped_like(self.start_image.size, area, SIZE_STEP, self.width, self.height)
            values["width"], values["height"] = (min(side, MAX_SIDE) for side in size)
        return replace(self, **values)
