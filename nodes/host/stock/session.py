"""The user's network on its device, made differentiable for a while. Afterwards nothing of ours is left on it."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import comfy.model_management
import torch

from ....core.accel.compile import compile_path, compiled
from ....core.accel.recompute import Recomputation
from ....core.errors import KilnError
from ....core.report import Report
from ....core.settings.train import TrainSettings
from ....core.train.adapter.adapter import Adapter
from .backward.compiling import obstacle, traceable_weights
from .backward.frozen import WeightCasts, dense_weight, frozen_linear_layers
from .backward.kernels import differentiable_kernels, pytorch_attention
from .backward.tape import Tape
from .backward.thawing import thawed_weights
from .model import StockModel
from .structure import blocks
from .training_adapter import Branches, attached


class Session:
    def __init__(
        self, stock: StockModel, adapter: Adapter, settings: TrainSettings, branches: Branches, report: Report
    ) -> None:
        """`branches` are the training adapter's."""
        self.patcher = _training_clone(stock)
        self.net = self.patcher.model.diffusion_model
        self.blocks = [block for _, block in blocks(self.net)]
        self.checkpointing = settings.gradient_checkpointing
        self.reserved = 0
        """Bytes of the device that the host keeps free of weights."""
        self._adapter = adapter
        self._settings = settings
        self._report = report
        self._branches = branches
        self._dtype = stock.dtype
        self._casts = WeightCasts()
        self.tape = Tape(self.patcher.load_device, self._casts.refetch)
        self.compiling = compile_path(False, report) if settings.compile_blocks else None
        device = self.patcher.load_device
        self.selective = self.checkpointing and free_bytes(device) is not None
        others = [self.compiling] if self.compiling else []
        self.recomputation = Recomputation(device, report, others, selective=self.selective)
        self.tape.recomputation = self.recomputation
        self._changes: ExitStack | None = None

    @property
    def transformer_options(self) -> dict[str, Any]:
        """The MODEL's plain settings, without the code that nodes have patched in for sampling."""
        given = self.patcher.model_options["transformer_options"]
        plain = {name: value for name, value in given.items() if _is_data(value)}
        return plain | {"optimized_attention_override": pytorch_attention}

    def sampling_patches(self) -> list[str]:
        """What training leaves out, by the host's names."""
        options = {**self.patcher.model_options["transformer_options"], **self.patcher.model_options}
        del options["transformer_options"]
        wrappers = [str(key or kind) for kind, keyed in self.patcher.wrappers.items() for key in keyed]
        return sorted({*wrappers, *(name for name, value in options.items() if not _is_data(value))})

    def open(self, reserve: int = 0) -> None:
        """Does nothing if it is open with that much room. No graph may be waiting for its backward pass."""
        if self._changes and reserve <= self.reserved:
            return
        self.pause()
        self.reserved = max(reserve, self.reserved)
        branches = self._dtype.itemsize * sum(factor.numel() for pair in self._branches.values() for factor in pair)
        with torch.inference_mode():
            if self.selective:
                self._evict_others()
            comfy.model_management.load_models_gpu([self.patcher], memory_required=self.reserved + branches)
        with ExitStack() as changes:
            changes.callback(self.patcher.cleanup)
            self.patcher.pre_run()
            changes.enter_context(differentiable_kernels())
            changes.enter_context(self._casts.installed())
            changes.enter_context(self._frozen_below_bypass_loras())
            changes.enter_context(thawed_weights(self.net))
            changes.enter_context(self._compiled_blocks())
            changes.enter_context(attached(self._branches, self.net, self.patcher.load_device, self._dtype))
            changes.enter_context(self._adapter.attached(self.net, self._weight))
            if self.checkpointing:
                changes.enter_context(self.tape.checkpoints(self.blocks))
            self._changes = changes.pop_all()

    def pause(self) -> None:
        """The host may then sample the model, or move it."""
        changes, self._changes = self._changes, None
        if changes:
            changes.close()

    def close(self) -> None:
        self.pause()
        with torch.inference_mode():  # Takes a preview's merged LoRA out of the weights too.
            comfy.model_management.unload_model_and_clones(self.patcher)

    def eager(self) -> AbstractContextManager[None]:
        """For what watches single layers."""
        return self.compiling.suspended() if self.compiling else nullcontext()

    def free_bytes(self) -> int:
        return free_bytes(self.patcher.load_device) or 0

    def _evict_others(self) -> None:
        """The text encoder and the VAE would sit in memory that the steps can use."""
        own = [loaded for loaded in comfy.model_management.current_loaded_models if loaded.model is self.patcher]
        comfy.model_management.free_memory(math.inf, self.patcher.load_device, keep_loaded=own)

    @contextmanager
    def _compiled_blocks(self) -> Iterator[None]:
        path = self.compiling
        if path and path.possible and (why := obstacle(self.patcher, self.blocks)):
            path.turn_off(why)
        with ExitStack() as stack:
            if path and path.possible:
                stack.enter_context(traceable_weights(self.net))
                stack.enter_context(compiled(self.blocks, path, whole=True))
            yield

    def _weight(self, path: str) -> torch.Tensor:
        return dense_weight(self.net.get_submodule(path), self._dtype, self.patcher.load_device)

    @contextmanager
    def _frozen_below_bypass_loras(self) -> Iterator[None]:
        """A bypass LoRA wraps the forward that it finds, and its own gradient must not be skipped."""
        frozen = ExitStack()
        try:
            with self.patcher.use_ejected():
                frozen.enter_context(
                    frozen_linear_layers(self.net, self._settings, self._report, self.patcher.load_device)
                )
            yield
        finally:
            with self.patcher.use_ejected():
                frozen.close()


def free_bytes(device: torch.device) -> int | None:
    """Beyond what the host keeps free. None where the device's memory is the system's."""
    if device.type in ("cpu", "mps"):
        return None
    return int(comfy.model_management.get_free_memory(device) - comfy.model_management.minimum_inference_memory())


@torch.inference_mode()
def _training_clone(stock: StockModel) -> Any:
    """Dynamic VRAM unmaps weights between forward and backward, so the host reads the file again without it."""
    if stock.patcher.is_dynamic() and not stock.patcher.cached_patcher_init:
        raise KilnError(
            f"The loader of {stock.name} does not let ComfyUI load it again for training: "
            "use Load Diffusion Model or Load Checkpoint, or start ComfyUI with --disable-dynamic-vram."
        )
    for expert in (stock, stock.partner):
        if expert:
            comfy.model_management.unload_model_and_clones(expert.patcher)
    patcher = stock.patcher.clone(disable_dynamic=True)
    wrapped = [name for name, value in patcher.object_patches.items() if hasattr(value, "_orig_mod")]
    for name in wrapped:
        del patcher.object_patches[name]
    return patcher


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return value is None or isinstance(value, bool | int | float | str)
