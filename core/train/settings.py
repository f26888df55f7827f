"""What a training run is asked to do. Light to import: the nodes read it at start-up."""

from dataclasses import dataclass, replace

from ..families.options import Defaults
from ..limits import MAX_SEED, one_of, within

SCHEDULES = ("constant", "linear", "cosine")
TASKS = ("text", "image-to-video")

FREE_ON_RESUME = ("steps", "save_every", "gradient_checkpointing", "pin_memory", "cache_in_memory", "store_tags")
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

    def __post_init__(self) -> None:
        within("steps", self.steps, 1, 10_000_000)
        within("rank", self.rank, 1, 1024)
        within("alpha", self.alpha, 0.001, 4096)
        within("learning_rate", self.learning_rate, 1e-9, 10)
        one_of("task", self.task, TASKS)
        within("seed", self.seed, 0, MAX_SEED)
        one_of("schedule", self.schedule, SCHEDULES)
        within("warmup_steps", self.warmup_steps, 0, 10_000_000)
        within("accumulation", self.accumulation, 1, 4096)
        within("max_grad_norm", self.max_grad_norm, 0, 1e6)
        within("caption_dropout", self.caption_dropout, 0, 1)
        within("timestep_shift", self.timestep_shift, 0.01, 100)
        within("save_every", self.save_every, 0, 10_000_000)

    def filled(self, defaults: Defaults) -> "TrainSettings":
        rank = self.rank or defaults.rank
        return replace(
            self,
            rank=rank,
            alpha=float(self.alpha or defaults.alpha or rank),
            learning_rate=self.learning_rate or defaults.learning_rate,
            timestep_shift=self.timestep_shift or defaults.timestep_shift,
        )
