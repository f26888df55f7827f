"""What a training run is asked to do."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import KilnError
from ..limits import MAX_SEED, within
from .dataset import MediaSpec
from .declaring import check, setting
from .model import Defaults
from .optimizer_args import normal_form, parse_arguments
from .preview_lines import PreviewLine
from .request import MAX_FRAMES, MAX_SIDE, SIZE_STEP, Request

SCHEDULES = ("constant", "linear", "cosine", "cosine_with_restarts")
TASKS = ("text", "image-to-video")
OPTIMIZERS = ("adamw", "adamw8bit", "prodigy", "schedulefree", "muon")
ADAPTERS = ("lora", "lokr", "loha", "dora")
TIMESTEP_SAMPLINGS = ("shift", "sigmoid", "uniform", "flux_shift", "sigma", "logit_normal", "mode", "logsnr")
LOSS_WEIGHTINGS = ("none", "sigma_sqrt", "cosmap")
INT8_PRODUCTS = ("off", "forward", "both")
ON_CHANGE = ("refuse", "continue", "fork")
MAX_STEPS = 10_000_000
MAX_PREVIEWS = 16
_BUCKET = "that of the commonest bucket"

FREE_ON_RESUME = re.compile(
    r"steps|epochs|(save|validate)_every|keep_last|(store|preview)_.*"
    r"|gradient_checkpointing|compile_blocks|.*_memory|on_change|fork_from|check_captions"
)
"""Settings that may differ when a run continues, as they don't change the steps already taken."""
FIXED = ("rank", "alpha", "adapter", "lokr_factor", "layers", "blocks", "start_from", "optimizer", "optimizer_args")
"""Settings that a run's weights or its optimizer's state belong to. With any other, a run can continue changed."""


@dataclass(frozen=True)
class TrainSettings:
    steps: int = setting(1000, "Optimizer steps in all. Raise it to train on.", 1, MAX_STEPS)
    rank: int | None = setting(None, "Higher holds more, in a larger file.", 1, 1024)
    alpha: float | None = setting(None, "The update is scaled by alpha / rank.", 0.001, 4096)
    learning_rate: float | None = setting(
        None, "The size of a step.", 1e-9, 10, step=1e-6, unset="the model's default, adjusted to the optimizer"
    )
    task: str = setting("text", "image-to-video conditions on each window's first frame.", choices=TASKS)
    seed: int = setting(0, "For the start, the data order, noise and previews.", 0, MAX_SEED)
    schedule: str = setting("constant", "How the learning rate falls after the warm-up.", choices=SCHEDULES)
    warmup_steps: int = setting(0, "Steps over which the learning rate rises.", 0, MAX_STEPS)
    accumulation: int = setting(1, "Batches per step, on each rank.", 1, 4096)
    max_grad_norm: float = setting(1.0, "Gradients are clipped to this. 0 turns it off.", 0, 1e6)
    caption_dropout: float = setting(0.0, "The chance of training on the empty caption.", 0, 1)
    timestep_shift: float | None = setting(None, "Above 1 favours noisy steps.", 0.01, 100)
    save_every: int = setting(250, "Steps between checkpoints. 0 keeps none.", 0, MAX_STEPS)
    gradient_checkpointing: bool = setting(True, "Recomputes what does not fit the GPU. Off keeps everything.")
    pin_memory: bool = setting(False, "Pin batches in the loader's threads, ahead of their step.")
    cache_in_memory: bool = setting(False, "Keep cache entries in RAM once read.")
    store_tags: bool = setting(False, "Write tag counts into the LoRA, where anyone can read them.")
    store_metadata: bool = setting(True, "Without it the LoRA says only which model it is for.")

    optimizer: str = setting("adamw", "prodigy finds its own rate. schedulefree needs no schedule.", choices=OPTIMIZERS)
    weight_decay: float = setting(0.01, "Pulls the adapter towards zero.", 0, 10)
    adapter: str = setting(
        "lora", "All open in Load LoRA. lokr makes the smallest files. dora also trains magnitudes.", choices=ADAPTERS
    )
    lokr_factor: int = setting(
        0, "The most rows of LoKr's left matrix. Lower gives a larger file; 0 the smallest.", 0, 1024
    )
    layers: str = setting("", "Parts of the names of the layers to train, such as: attn, mlp. Empty is the usual ones.")
    blocks: str = setting("", "The blocks to train, such as: 0-3, 8. Empty is all.")
    start_from: Path | None = setting(None, "An existing adapter to go on from.", unset="")

    timestep_sampling: str = setting(
        "shift",
        "How noise levels are drawn, by kohya's names. shift, with no timestep_shift, is the model's own way.",
        choices=TIMESTEP_SAMPLINGS,
    )
    timestep_mean: float = setting(0.0, "kohya's logit_mean.", -20, 20)
    timestep_scale: float | None = setting(
        None, "kohya's sigmoid_scale, logit_std or mode_scale.", 0.01, 20, unset="the usual one"
    )
    min_timestep: int = setting(0, "The least noise to train on, of 1000.", 0, 1000)
    max_timestep: int = setting(1000, "The most noise to train on, of 1000.", 1, 1000)
    cut_below: int = setting(0, "Noise levels under this, of 1000, are drawn again. min_timestep squeezes.", 0, 999)
    cut_above: int = setting(1000, "Noise levels from this up, of 1000, are drawn again.", 1, 1000)
    loss_weighting: str = setting("none", "Weights the loss by noise level, by kohya's names.", choices=LOSS_WEIGHTINGS)

    keep_last: int = setting(0, "Checkpoints to keep besides the best. 0 keeps all.", 0, MAX_STEPS)
    validate_every: int = setting(
        0, "Steps between validations, given a validation split. 0 follows save_every.", 0, MAX_STEPS
    )
    preview_every: int = setting(0, "Steps between previews. 0 follows save_every.", 0, MAX_STEPS)
    preview_prompts: tuple[str, ...] = ()
    preview_negative: str = setting("", "The negative prompt of every preview.")
    preview_steps: int | None = setting(None, "Sampling steps.", 1, 1000, unset="the model's default, and at most 20")
    preview_cfg: float | None = setting(None, "Guidance scale.", 0, 100)
    preview_width: int | None = setting(None, "In pixels.", SIZE_STEP, MAX_SIDE, step=SIZE_STEP, unset=_BUCKET)
    preview_height: int | None = setting(None, "In pixels.", SIZE_STEP, MAX_SIDE, step=SIZE_STEP, unset=_BUCKET)
    preview_frames: int | None = setting(None, "A clip's length.", 1, MAX_FRAMES, unset=_BUCKET)

    epochs: int = setting(0, "Passes over the dataset, in place of steps. 0 goes by steps.", 0, MAX_STEPS)
    schedule_cycles: int = setting(3, "How often cosine_with_restarts falls from the full rate.", 1, 10_000)
    optimizer_args: str = setting("", "Further arguments of the optimizer, as in kohya: betas=0.9,0.99 eps=1e-8")
    ema_decay: float = setting(
        0.0, "Saves and previews a moving average of the weights. 0.99 is usual; 0 is off.", 0, 0.9999, step=0.001
    )
    preservation_weight: float = setting(
        1.0, "How firmly output preservation holds, once a class_word turns it on.", 0.001, 1000
    )
    compile_blocks: bool = setting(False, "Faster steps, after minutes of compiling. It needs Triton.")
    int8_products: str = setting(
        "off",
        "With int8 weights, faster steps for a little noise: forward rounds each layer's input to 8 bits, "
        "and both rounds its gradient too.",
        choices=INT8_PRODUCTS,
    )
    on_change: str = setting(
        "refuse",
        "When settings or data differ from the run's: continue goes on from its last step, "
        "fork keeps it and starts a new run beside it, and refuse stops.",
        choices=ON_CHANGE,
    )
    fork_from: Path | None = setting(
        None, "A checkpoint of a run. A new run goes on from its step, and the old one is kept.", unset=""
    )
    check_captions: bool = setting(
        True, "Finds captions that don't fit their picture. Each one checked takes about as long as three steps."
    )

    def __post_init__(self) -> None:
        check(self)
        within("min_timestep", self.min_timestep, 0, self.max_timestep)
        if self.cuts and max(self.cut_below, self.min_timestep) >= min(self.cut_above, self.max_timestep):
            raise KilnError(
                f"No timestep from {self.min_timestep} to {self.max_timestep} lies in the range of "
                f"{self.cut_below} to {self.cut_above}: widen one of them."
            )
        if self.timestep_sampling == "mode":
            within("timestep_scale", self.timestep_scale, 0.01, 1.75)
        within("The number of preview prompts", len(self.preview_prompts), 0, MAX_PREVIEWS)
        if self.optimizer == "schedulefree" and self.schedule != "constant":
            raise KilnError(f"schedulefree averages weights in place of a {self.schedule} schedule: choose constant.")
        if self.optimizer == "schedulefree" and self.ema_decay:
            raise KilnError("schedulefree already saves an average of the weights: set ema_decay to 0.")
        decay = parse_arguments(self.optimizer_args).get("weight_decay", self.weight_decay)
        if self.weight_decay not in (decay, TrainSettings.weight_decay):
            raise KilnError(f"weight_decay is {self.weight_decay:g}, and {decay} in optimizer_args: give only one.")
        self.block_ranges()
        self.previews()

    @property
    def cuts(self) -> bool:
        return self.cut_below > 0 or self.cut_above < 1000

    def block_ranges(self) -> list[range]:
        ranges = []
        for part in filter(None, map(str.strip, self.blocks.split(","))):
            match = re.fullmatch(r"(\d{1,4})(?: ?- ?(\d{1,4}))?", part)
            if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
                raise KilnError(f"blocks holds {part[:40]!r}: give numbers and rising ranges, such as 0-3, 8.")
            ranges.append(span)
        return ranges

    def previews(self, media: MediaSpec | None = None) -> list[Request]:
        """With `media`, their sizes are checked against it too."""
        shared = {name: getattr(self, f"preview_{name}") for name in ("steps", "cfg", "width", "height", "frames")}
        requests = []
        for line in self.preview_prompts:
            try:
                request = PreviewLine.parse(line).request(Request("", self.preview_negative, self.seed, **shared))
                if media:
                    request.require_fit(media)
            except KilnError as error:
                raise KilnError(f"For the preview {line[:60]!r}, {str(error)[0].lower()}{str(error)[1:]}") from None
            requests.append(request)
        return requests

    def filled(self, defaults: Defaults) -> "TrainSettings":
        rank = self.rank or defaults.rank
        # Prodigy finds the step size itself. Schedule-free steps further and averages; Muon is scaled to match AdamW.
        rates = {"prodigy": 1.0, "schedulefree": 2.5 * defaults.learning_rate}
        own_way = self.timestep_sampling == "shift" and self.timestep_shift is None
        return replace(
            self,
            rank=rank,
            alpha=float(self.alpha or defaults.alpha or rank),
            learning_rate=self.learning_rate or rates.get(self.optimizer, defaults.learning_rate),
            timestep_sampling=defaults.timestep_sampling if own_way else self.timestep_sampling,
            timestep_shift=self.timestep_shift or defaults.timestep_shift,
            optimizer_args=normal_form(self.optimizer_args),
        )
