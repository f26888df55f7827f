"""SANA-WM's grid, modes and dialects."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..errors import KilnError
from ..limits import one_of, within

FPS = 16
CELL = 32
"""Pixels along one side of a latent cell."""
STRIDE = 8
"""Frames in a latent frame. The first latent frame is the start picture alone."""
CHUNK = 3
"""Latent frames that streaming makes at a time."""
MAX_FRAMES = 1023 * STRIDE + 1
"""The rotary table ends after 1024 latent frames."""
MAX_SIDE = 4096

KEY_LAYOUTS = {"diffusers": "wsdaiklj", "nvlabs": "wsljikda"}
"""The keys for forward, back, right, left, look up, look down, turn right and turn left."""


@dataclass(frozen=True)
class Dialect:
    """Where the published implementations disagree."""

    clamp_gdn: bool = True
    clamp_softmax: bool = True
    """In that kind of block, the pose transform may not raise the RMS of camera queries, keys or values."""
    camera_key_tail: bool = False
    """The camera branch's key filter sees the previous chunk, as the main branch's always does."""
    padded_main_scale: bool = True
    padded_camera_scale: bool = True
    """That branch's softmax is scaled for the head size that flash attention is padded to, not the true one."""
    bf16_softmax: bool = False
    """Softmax attention runs in bf16 even when the model is in fp32."""


_DIFFUSERS = Dialect(padded_main_scale=False, bf16_softmax=True)
DIALECTS: Mapping[str, Mapping[str, Dialect]] = {
    "streaming": {"nvlabs": Dialect(clamp_gdn=False, clamp_softmax=False, camera_key_tail=True), "sglang": Dialect()},
    "bidirectional": {
        "diffusers": _DIFFUSERS,
        "nvlabs": replace(_DIFFUSERS, clamp_gdn=False),
        "sglang": Dialect(padded_main_scale=False, padded_camera_scale=False),
    },
}
"""By mode. The first of each is its default."""
MODES = tuple(DIALECTS)
DIALECT_NAMES = tuple(dict.fromkeys(name for names in DIALECTS.values() for name in names))


@dataclass(frozen=True)
class WorldSettings:
    """A `WorldRequest` with nothing left to the model. Checks what depends on the mode and the grid."""

    mode: str = "streaming"
    dialect: str | None = None
    width: int = 1280
    height: int = 704
    frames: int | None = None
    """None follows the whole camera path."""
    seed: int = 0
    steps: int = 60
    cfg: float = 5.0
    shift: float = 9.8
    """With `steps` and `cfg`, for the bidirectional mode only: the streaming model is distilled to one schedule."""

    def __post_init__(self) -> None:
        one_of(f"The dialect for the {self.mode} mode", self.dialect, DIALECTS[self.mode])
        for name, side in (("The width", self.width), ("The height", self.height)):
            if side % CELL:
                raise KilnError(f"{name} is {side}: give a multiple of {CELL}, such as {side - side % CELL}.")
        within(f"The number of frames in the {self.mode} mode", self.frames, self.period + 1, MAX_FRAMES)

    @property
    def streaming(self) -> bool:
        return self.mode == "streaming"

    @property
    def guided(self) -> bool:
        """Whether the run needs a negative prompt."""
        return not self.streaming and self.cfg > 1

    @property
    def dialect_name(self) -> str:
        return self.dialect or next(iter(DIALECTS[self.mode]))

    @property
    def switches(self) -> Dialect:
        return DIALECTS[self.mode][self.dialect_name]

    def length(self, poses: int) -> int:
        """The frames that a camera path with that many poses gives, rounded down to what the mode can make."""
        if poses <= self.period:
            raise KilnError(
                f"The camera path has {poses} poses, but the {self.mode} mode needs at least {self.period + 1}: "
                "make the path longer."
            )
        frames = min(poses, self.frames or poses)
        return frames - self.left_out(frames)

    def left_out(self, frames: int) -> int:
        """How many at the end of so many frames do not fill a period."""
        return (frames - 1) % self.period

    @property
    def period(self) -> int:
        """A video has one frame more than a multiple of this."""
        return STRIDE * CHUNK if self.streaming else STRIDE


def latent_frames(frames: int) -> int:
    return (frames - 1) // STRIDE + 1


def chunks(count: int) -> list[range]:
    """That many latent frames in chunks. The first chunk also holds the start picture."""
    return [range(0 if first == 1 else first, min(first + CHUNK, count)) for first in range(1, count, CHUNK)]
