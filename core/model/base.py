"""What a model family implements: its parts, its denoiser, and how it encodes text and pixels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..accel.kept_outputs import Keep
from ..accel.quantize import Quantizable
from ..accel.recompute import Recomputation
from ..cache.encoders import ForeignCache, Tensors
from ..errors import KilnError
from ..progress import Progress
from ..report import Report
from ..settings.model import Defaults, VaeOptions
from ..weights.checkpoint import Checkpoint
from ..weights.naming import Naming
from ..weights.spec import NetworkSpec
from .tokenizers import TokenizerFolder

AroundBlocks = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]
"""Given the block stack's input and the stack, returns the stack's output. The step cache's way in."""


def run_blocks(tokens: Tensor, blocks: Callable[[Tensor], Tensor]) -> Tensor:
    return blocks(tokens)


def compact(tensors: Tensors) -> Tensors:
    """For the cache: encoder states in bf16, which loses nothing of an encoder that ran in it. Ids stay integers."""
    return {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Part:
    """One network of a family."""

    title: str
    kind: Literal["denoiser", "refiner", "conditioner", "text encoder", "vision encoder", "VAE"]
    """Which settings apply to it. A refiner is quantized and offloaded like a denoiser, but has no speed tier."""
    subfolder: str
    """In a diffusers folder."""
    from_file: Callable[[Checkpoint], NetworkSpec | None]
    """None if the file holds something else."""
    from_folder: Callable[[Checkpoint, dict[str, Any]], NetworkSpec]
    lora_namings: Sequence[Naming] = ()
    """The names that LoRA files use for its layers. The first is the host's, which we write."""
    quantizable: Quantizable | None = None
    block_lists: Sequence[str] = ()
    """Paths of its lists of repeated blocks, in the order in which they run. Blocks are offloaded and compiled."""
    fp16_safe: bool = False
    """It stays within fp16's range, so `auto` runs it in fp16 on a card with tensor cores for that alone."""

    def blocks(self, net: nn.Module) -> list[nn.Module]:
        return [block for path in self.block_lists for block in net.get_submodule(path).children()]


@dataclass(frozen=True)
class Loaded:
    """Networks that are ready on a device, by role."""

    nets: Mapping[str, Any]
    device: torch.device
    dtype: torch.dtype
    tokenizers: Mapping[str, Any] = field(default_factory=dict)
    reference: bool = False
    """The speed tier is off."""


@dataclass(frozen=True)
class Footprint:
    """Counts of values, for the memory estimate."""

    stream: int
    """In one sample's residual stream: tokens times width."""
    kept_per_block: int = 0
    """What each block remembers for a guidance branch between steps."""


class Denoiser(ABC):
    """One call of the flow model. Latents are [batch, channels, frames, height, width] in model space.

    It lives for one generation or run, and so does whatever it remembers.
    """

    savings: str
    """What it computes once instead of at every step."""

    def __init__(self, loaded: Loaded, report: Report, *, checkpointing: bool = False, reference: bool = False) -> None:
        """`reference` turns the exact accelerators off."""
        self.loaded = loaded
        self.report = report
        self.checkpointing = checkpointing
        self.recomputation: Recomputation | None = None
        """What checkpointed blocks keep. Without one, only their inputs."""
        self.reference = reference or loaded.reference
        self._table: tuple[torch.Size, Any] | None = None
        if not self.reference:
            report.engaged["computed once"] = f"{self.savings} (exact)"

    @abstractmethod
    def prepare(self, conditions: Sequence[Tensors]) -> Any:
        """Do what doesn't depend on the step. Takes a condition per batch row, or one for all rows."""

    @abstractmethod
    def __call__(
        self,
        latent: Tensor,
        sigma: Tensor,
        prepared: Any,
        *,
        next_sigma: Tensor | None = None,
        around: AroundBlocks = run_blocks,
    ) -> Tensor:
        """The velocity, noise minus clean latent, in fp32. `sigma` holds a noise level in 0..1 per row."""

    def _rotary(self, x: Tensor, make: Callable[[], Any]) -> Any:
        if self.reference or self._table is None or self._table[0] != x.shape[2:]:
            with torch.inference_mode(False):
                self._table = x.shape[2:], make()
        return self._table[1]

    def _call_block(self, block: nn.Module, *args: Any) -> Any:
        if not (self.checkpointing and torch.is_grad_enabled()):
            return block(*args)
        from torch.utils.checkpoint import checkpoint, noop_context_fn

        keep, outputs = self.recomputation.for_call(block, args) if self.recomputation else (Keep.INPUTS, None)
        if keep == Keep.EVERYTHING:
            return block(*args)
        contexts: Any = (lambda: (outputs.recording(), outputs.replaying())) if outputs else noop_context_fn
        return checkpoint(block, *args, use_reentrant=False, preserve_rng_state=False, context_fn=contexts)


class Family(ABC):
    name: str
    title: str
    diffusers_class: str
    """The class that a diffusers folder names for its transformer."""
    parts: Mapping[str, Part]
    """By role. Every family has a "dit" and a "vae"."""
    denoiser_roles: tuple[str, ...]
    text_roles: tuple[str, ...]
    start_roles: tuple[str, ...] = ()
    """What encodes a start image. Empty if the family takes none."""
    optional_roles: tuple[str, ...] = ()
    """What is checked only by a job that asks for it, so that half a download of it stops no other."""
    tokenizers: Mapping[str, str]
    """A diffusers folder's name for each tokenizer, and the host's."""
    denoiser: type[Denoiser]
    foreign_cache: type[ForeignCache] | None = None
    video: bool
    lora_layers: str
    """A regular expression for the DiT's layers that training adapts. Empty if it cannot be trained."""
    lora_metadata: Mapping[str, str]

    @abstractmethod
    def defaults(self, dit: NetworkSpec, folder: Path | None) -> Defaults: ...

    @abstractmethod
    def encode_text(self, loaded: Loaded, text: str, *, weighted: bool = False) -> Tensors:
        """One text's tensors, unpadded and without a batch axis. Literal unless `weighted` asks for prompt syntax."""

    @abstractmethod
    def encode_pixels(self, loaded: Loaded, pixels: Tensor, options: VaeOptions) -> Tensor:
        """[1, 3, frames, height, width] in -1..1 to a raw latent, as a LATENT socket carries it."""

    @abstractmethod
    def decode_pixels(self, loaded: Loaded, raw: Tensor, options: VaeOptions) -> Tensor:
        """The inverse of `encode_pixels`, not clamped."""

    @abstractmethod
    def latent_statistics(self, vae: NetworkSpec) -> tuple[Tensor, Tensor]:
        """Mean and deviation per channel: a model-space latent is (raw - mean) / deviation."""

    @abstractmethod
    def latent_shape(self, vae: NetworkSpec, frames: int, height: int, width: int) -> tuple[int, int, int, int]: ...

    @abstractmethod
    def check_fit(self, specs: Mapping[str, NetworkSpec]) -> None:
        """Raise if parts that are each complete don't belong together."""

    @abstractmethod
    def footprint(
        self, dit: NetworkSpec, latent: Sequence[int], start_image: bool, device: torch.device, dtype: torch.dtype
    ) -> Footprint:
        """For one sample of this latent shape and a typical prompt."""

    def open_folder(self, folder: Path, conversions: Path | None, progress: Progress) -> dict[str, NetworkSpec] | None:
        """The parts of a folder that this family lays out in a way of its own, or None for any other folder.

        A checkpoint that needs converting goes under `conversions` if it cannot go beside its source. Without that
        folder nothing is converted.
        """
        return None

    def find_tokenizers(
        self, specs: Mapping[str, NetworkSpec], parents: tuple[Path, ...]
    ) -> dict[str, TokenizerFolder]:
        return {own: TokenizerFolder((own, hosts), parents) for own, hosts in self.tokenizers.items()}

    def check_text(self, tokenizers: Mapping[str, Any], text: str, *, weighted: bool = False) -> None:
        """Raise what `encode_text` would for this text, without the text encoder."""
        return

    def condition_widths(self, specs: Mapping[str, NetworkSpec]) -> dict[str, int]:
        """The width that the denoiser needs of each tensor of encoder states."""
        return {}

    def sizes_in_the_host(self, dit: NetworkSpec) -> dict[str, float]:
        """The entries of the DiT's config that the host's loader assumes, and does not read from a file."""
        return {}

    def require_training(self) -> None:
        """Raise if this family cannot be cached for or trained."""
        if not self.lora_layers:
            raise KilnError(f"Framekiln cannot train {self.title}: use it for sampling, or choose another model.")

    def require_loras(self) -> None:
        """Raise if no part of this family takes a LoRA."""
        if not any(part.lora_namings for part in self.parts.values()):
            raise KilnError(f"Framekiln cannot apply LoRAs to {self.title}: leave the LoRA out.")

    def require_prompt_sampling(self) -> None:
        """Raise if the plain sampler cannot drive this family."""
        return

    def encode_start(self, loaded: Loaded, frame: Tensor, latent: Tensor) -> Tensors:
        """What a start image adds to a condition, from its pixels [1, 3, H, W] and its model-space latent.

        The latent goes under "start_latent", [channels, 1, height, width].
        """
        raise NotImplementedError(f"{self.title} takes no start image")
