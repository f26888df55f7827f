"""What a world model is asked for."""

from dataclasses import dataclass, replace

from ..limits import MAX_SEED, within
from .declaring import check, setting
from .model import MAX_TILE, Defaults, VaeOptions
from .request import MAX_PROMPT
from .sana_wm import CELL, DIALECT_NAMES, KEY_LAYOUTS, MAX_FRAMES, MAX_SIDE, MODES, WorldSettings

_SIDE = f"In pixels, a multiple of {CELL}."
_WHOLE = "For the bidirectional mode."


@dataclass(frozen=True)
class CameraSettings:
    fov: float = setting(
        70.0,
        "Degrees from the start picture's left edge to its right edge.",
        10,
        150,
        step=1,
        title="The field of view",
    )
    speed: float = setting(0.05, "Units that a key walks a frame.", 0, 10, step=0.005, title="The camera's speed")
    turn: float = setting(
        1.2, "Degrees that a key turns a frame.", 0, 45, step=0.1, title="The camera's turn per frame"
    )
    keys: str = setting(
        "diffusers",
        "With nvlabs, a and d turn, and j and l step sideways.",
        choices=tuple(KEY_LAYOUTS),
        title="The key layout",
    )

    def __post_init__(self) -> None:
        check(self)


@dataclass(frozen=True)
class WorldRequest:
    prompt: str
    negative: str = setting("", f"{_WHOLE} Not used at CFG 1.")
    seed: int = setting(0, "Gives the noise.", 0, MAX_SEED, title="The seed")
    width: int | None = setting(None, _SIDE, 2 * CELL, MAX_SIDE, step=CELL, title="The width")
    height: int | None = setting(None, _SIDE, 2 * CELL, MAX_SIDE, step=CELL, title="The height")
    frames: int | None = setting(
        None, "Stop after so many.", 1, MAX_FRAMES, unset="the whole path", title="The number of frames"
    )
    mode: str | None = setting(
        None,
        "Each mode has its own weights.",
        choices=MODES,
        unset="the one that the model's files are for",
        blank="auto",
        title="The mode",
    )
    dialect: str | None = setting(
        None,
        "Which published implementation to follow.",
        choices=DIALECT_NAMES,
        unset="the mode's own",
        blank="auto",
        title="The dialect",
    )
    steps: int | None = setting(None, f"Sampling steps. {_WHOLE}", 1, 1000, title="The number of steps")
    cfg: float | None = setting(None, f"Guidance scale. {_WHOLE}", 1, 100, step=0.1, title="CFG")
    shift: float | None = setting(
        None, f"Spends more steps at high noise. {_WHOLE}", 0.01, 100, step=0.1, title="The shift"
    )
    refine: bool = setting(False, "Redraw each chunk with the refiner, if the folder has it.")
    vae_tile: int | None = setting(
        None,
        "Tile side in pixels, for a VAE that is not causal.",
        0,
        MAX_TILE,
        step=CELL,
        unset="one piece, or the largest tile that fits",
    )

    def __post_init__(self) -> None:
        VaeOptions(tile=self.vae_tile)
        check(self)
        within("The prompt's length", max(len(self.prompt), len(self.negative)), 0, MAX_PROMPT)

    def settings(self, defaults: Defaults, mode: str) -> WorldSettings:
        """`mode` is the one that the model seems to be made for."""
        names = ("width", "height", "steps", "cfg", "shift")
        # A folder may override the defaults, so they are checked as the user's values are.
        filled = replace(self, **{name: getattr(defaults, name) for name in names if getattr(self, name) is None})
        values = {name: getattr(filled, name) for name in names}
        return WorldSettings(self.mode or mode, self.dialect, frames=self.frames, seed=self.seed, **values)
