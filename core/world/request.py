"""What a world model is asked for. Light to import: the nodes read it at start-up."""

from dataclasses import dataclass

from ..limits import within
from ..settings.model import Defaults, VaeOptions
from ..settings.request import MAX_PROMPT
from ..settings.sana_wm import WorldSettings


@dataclass(frozen=True)
class WorldRequest:
    """None stands for the model's default."""

    prompt: str
    negative: str = ""
    seed: int = 0
    width: int | None = None
    height: int | None = None
    frames: int | None = None
    """None follows the whole camera path."""
    mode: str | None = None
    dialect: str | None = None
    steps: int | None = None
    cfg: float | None = None
    shift: float | None = None
    refine: bool = False
    vae_tile: int | None = None
    """For a decoder that is not causal. None is one piece, or the largest tile that fits the memory."""

    def __post_init__(self) -> None:
        within("The prompt's length", max(len(self.prompt), len(self.negative)), 0, MAX_PROMPT)
        VaeOptions(tile=self.vae_tile)

    def settings(self, defaults: Defaults, mode: str) -> WorldSettings:
        """`mode` is the one that the model seems to be made for."""
        names = ("width", "height", "steps", "cfg", "shift")
        values = {name: getattr(defaults if getattr(self, name) is None else self, name) for name in names}
        return WorldSettings(self.mode or mode, self.dialect, frames=self.frames, seed=self.seed, **values)
