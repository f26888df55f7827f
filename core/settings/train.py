"""What a training run is asked to do."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import KilnError
from ..limits import MAX_SEED, one_of, within
from .model import Defaults
from .request import Request

SCHEDULES = ("constant", "linear", "cosine")
TASKS = ("text", "image-to-video")
OPTIMIZERS = ("adamw", "adamw8bit", "prodigy", "schedulefree", "muon")
ADAPTERS = ("lora", "lokr", "loha")
TIMESTEP_SAMPLINGS = ("shift", "sigmoid", "uniform", "flux_shift", "sigma", "logit_normal", "mode", "logsnr")
LOSS_WEIGHTINGS = ("none", "sigma_sqrt", "cosmap")
MAX_STEPS = 10_000_000
MAX_PREVIEWS = 16

FREE_ON_RESUME = re.compile(
    r"steps|(save|validate)_every|keep_last|gradient_checkpointing|.*_memory|(store|preview)_.*"
)
"""Settings that may differ when a run continues, as they don't change the steps already taken."""


@dataclass(frozen=True)
class TrainSettings:
    """None stands for the model's default."""

    steps: int = 1000
    rank: int | None = None
    alpha: float | None = None
    learning_rate: float | None = None
    task: str = "text"
    seed: int = 0
    schedule: str = "constant"
    warmup_steps: int = 0
    accumulation: int = 1
    max_grad_norm: float = 1.0
    """0 turns clipping off."""
    caption_dropout: float = 0.0
    timestep_shift: float | None = None
    save_every: int = 250
    """0 saves only at the end and on a cancel."""
    gradient_checkpointing: bool = True
    pin_memory: bool = False
    cache_in_memory: bool = False
    store_tags: bool = False
    """Write tag counts into the LoRA, where anyone who gets the file can read them."""
    store_metadata: bool = True
    """Without it the LoRA says only which family it is for."""

    optimizer: str = "adamw"
    weight_decay: float = 0.01
    adapter: str = "lora"
    lokr_factor: int = 0
    """The most rows and columns of LoKr's left matrix. 0 makes the two matrices about equal."""
    layers: str = ""
    """Comma-separated parts of the host's module names, such as "attn, mlp". Empty is all."""
    blocks: str = ""
    """Numbers and ranges, such as "0-3, 8". Empty is all."""
    start_from: Path | None = None

    timestep_sampling: str = "shift"
    timestep_mean: float = 0.0
    timestep_scale: float | None = None
    min_timestep: int = 0
    max_timestep: int = 1000
    loss_weighting: str = "none"

    keep_last: int = 0
    """0 keeps every checkpoint."""
    validate_every: int = 0
    preview_every: int = 0
    """For both, 0 follows `save_every`."""
    preview_prompts: tuple[str, ...] = ()
    preview_negative: str = ""
    preview_steps: int | None = None
    preview_cfg: float | None = None
    preview_width: int | None = None
    preview_height: int | None = None
    preview_frames: int | None = None

    def __post_init__(self) -> None:
        within("steps", self.steps, 1, MAX_STEPS)
        within("rank", self.rank, 1, 1024)
        within("alpha", self.alpha, 0.001, 4096)
        within("learning_rate", self.learning_rate, 1e-9, 10)
        one_of("task", self.task, TASKS)
        within("seed", self.seed, 0, MAX_SEED)
        one_of("schedule", self.schedule, SCHEDULES)
        within("warmup_steps", self.warmup_steps, 0, MAX_STEPS)
        within("accumulation", self.accumulation, 1, 4096)
        within("max_grad_norm", self.max_grad_norm, 0, 1e6)
        within("caption_dropout", self.caption_dropout, 0, 1)
        within("timestep_shift", self.timestep_shift, 0.01, 100)
        within("save_every", self.save_every, 0, MAX_STEPS)
        one_of("optimizer", self.optimizer, OPTIMIZERS)
        within("weight_decay", self.weight_decay, 0, 10)
        one_of("adapter", self.adapter, ADAPTERS)
        within("lokr_factor", self.lokr_factor, 0, 1024)
        one_of("timestep_sampling", self.timestep_sampling, TIMESTEP_SAMPLINGS)
        within("timestep_mean", self.timestep_mean, -20, 20)
        within("timestep_scale", self.timestep_scale, 0.01, 1.75 if self.timestep_sampling == "mode" else 20)
        within("max_timestep", self.max_timestep, 1, 1000)
        within("min_timestep", self.min_timestep, 0, self.max_timestep)
        one_of("loss_weighting", self.loss_weighting, LOSS_WEIGHTINGS)
        for name in ("keep_last", "validate_every", "preview_every"):
            within(name, getattr(self, name), 0, MAX_STEPS)
        within("The number of preview prompts", len(self.preview_prompts), 0, MAX_PREVIEWS)
        if self.optimizer == "schedulefree" and self.schedule != "constant":
            raise KilnError(f"schedulefree averages weights in place of a {self.schedule} schedule: choose constant.")
        self.block_ranges()
        self.previews()

    def block_ranges(self) -> list[range]:
        ranges = []
        for part in filter(None, map(str.strip, self.blocks.split(","))):
            match = re.fullmatch(r"(\d{1,4})(?: ?- ?(\d{1,4}))?", part)
            if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
                raise KilnError(f"blocks holds {part[:40]!r}: give numbers and rising ranges, such as 0-3, 8.")
            ranges.append(span)
        return ranges

    def previews(self) -> list[Request]:
        shared = {name: getattr(self, f"preview_{name}") for name in ("steps", "cfg", "width", "height", "frames")}
        try:
            return [Request(prompt, self.preview_negative, self.seed, **shared) for prompt in self.preview_prompts]
        except KilnError as error:
            raise KilnError(f"For the previews, {str(error)[0].lower()}{str(error)[1:]}") from None

    def filled(self, defaults: Defaults) -> "TrainSettings":
        rank = self.rank or defaults.rank
        # Prodigy finds the step size itself. Schedule-free steps further and averages; Muon is scaled to match AdamW.
        rates = {"prodigy": 1.0, "schedulefree": 2.5 * defaults.learning_rate}
        return replace(
            self,
            rank=rank,
            alpha=float(self.alpha or defaults.alpha or rank),
            learning_rate=self.learning_rate or rates.get(self.optimizer, defaults.learning_rate),
            timestep_shift=self.timestep_shift or defaults.timestep_shift,
        )
