"""Turning a checkpoint into a network: every stored tensor comes from the file, one at a time, or nothing loads."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import KilnError, brief
from ..progress import Progress, silent
from . import stored_formats
from .checkpoint import Checkpoint
from .naming import Naming, WeightSlice
from .quantized import QuantizedWeight, set_quantized_weight
from .slots import move, own_slots

Convert = Callable[[str, nn.Module, QuantizedWeight], bool]
"""Given a layer's path, the layer and its stored weight: gives the layer a weight and returns True, or declines."""

_CPU = torch.device("cpu")
_STRAYS = (
    r"(vae|first_stage_model|text_encoders|cond_stage_model|clip_vision|model_ema|model_sampling)\."
    r"|(v_pred|ztsnr|betas|(sqrt_\w*)?alphas_cumprod\w*|posterior_\w+)$"
    r"|(.*\.)?(logit_scale|position_ids|inv_freq|_extra_state)$"
)
"""What other programs save beside a network: other parts, the sampler's tables, and constants that it computes."""


class _Weightless(TorchFunctionMode):
    """Layers get their weights on the meta device, while computed buffers such as rotary tables stay real.

    Unlike accelerate's `init_empty_weights` it patches no class, so other threads are not affected.
    """

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return function(*args, **{**(kwargs or {}), **({"device": "meta"} if function is torch.empty else {})})


def _stored_tensors(net: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers, with tied ones once."""
    persistent = net.state_dict().keys()
    return {key: tensor for key, tensor in (*net.named_parameters(), *net.named_buffers()) if key in persistent}


def _assign(layer: nn.Module, name: str, stored: QuantizedWeight, dtype: torch.dtype) -> None:
    empty = getattr(layer, name)
    if not isinstance(empty, nn.Parameter):  # A buffer keeps the type that its network gave it.
        setattr(layer, name, stored.dequantize(stored.values.shape, empty.dtype))
    elif stored.values.itemsize == 1 and stored.values.ndim == 2 and type(layer) is nn.Linear:
        set_quantized_weight(layer, stored, dtype)
    else:
        setattr(layer, name, nn.Parameter(stored.dequantize(stored.values.shape, dtype), requires_grad=False))


def _move_own(layer: nn.Module, device: torch.device) -> None:
    """But for the tensors that have not been read yet."""
    move([slot for slot in own_slots(layer) if not slot.tensor.is_meta], device)


@dataclass(frozen=True, eq=False)
class NetworkSpec:
    title: str
    """What this is, to finish the sentence "... is not a complete"."""
    checkpoint: Checkpoint
    build: Callable[[Mapping[str, Any]], nn.Module]
    config: Mapping[str, Any]
    naming: Naming = WeightSlice

    def __post_init__(self) -> None:
        object.__setattr__(self, "checkpoint", self.checkpoint.without(_STRAYS))

    @cached_property
    def digest(self) -> str:
        settings = {key: value for key, value in self.config.items() if not key.startswith("_")}
        return hashlib.sha256((self.checkpoint.digest + json.dumps(settings, sort_keys=True)).encode()).hexdigest()

    @cached_property
    def skeleton(self) -> nn.Module:
        """The network without weights, checked against the file key by key and shape by shape."""
        net = self._empty()
        stored_formats.check_formats(self.checkpoint)
        tensors = _stored_tensors(net)
        sources = {key: self.naming(key) for key in tensors}
        wanted = dict.fromkeys(source.key for source in sources.values())
        if missing := [key for key in wanted if key not in self.checkpoint]:
            raise self._misfit(f"it lacks {len(missing)} of {len(wanted)} tensors, such as {missing[0]}")
        for key, source in sources.items():
            needed = tuple(size * source.parts if axis == 0 else size for axis, size in enumerate(tensors[key].shape))
            found = self.checkpoint.shape(source.key)
            if found != needed:
                raise self._misfit(f"{source.key} has shape {list(found)} where {list(needed)} is needed")
            if tensors[key].is_floating_point() and not stored_formats.is_usable(self.checkpoint, source.key):
                dtype = self.checkpoint.dtype(source.key)
                raise self._misfit(f"{source.key} holds {dtype} values where bf16, fp16, fp32 or fp8 are needed")
        # A layer, or anything inside one of ours, would change the result. A table beside them is only reported.
        modules = {key.partition(".")[0] for key in wanted}
        unplaced = self._unplaced(net)
        if layers := [
            key for key in unplaced if key.endswith((".weight", ".bias")) or key.partition(".")[0] in modules
        ]:
            raise KilnError(
                f"{self.checkpoint.path} has {len(layers)} tensors that the {self.title} has no place for, such as "
                f"{layers[0]}: it is another variant, so choose a file without them."
            )
        return net

    @cached_property
    def unused(self) -> list[str]:
        """Tensors of the file that are neither the network's nor known to be harmless."""
        return self._unplaced(self.skeleton)

    def _unplaced(self, net: nn.Module) -> list[str]:
        wanted = {self.naming(key).key for key in _stored_tensors(net)}
        return [key for key in self.checkpoint.without(stored_formats.BOOKKEEPING).tensors if key not in wanted]

    @cached_property
    def stored_dtypes(self) -> dict[str, torch.dtype]:
        """By the network's own keys."""
        return {key: self.checkpoint.dtype(self.naming(key).key) for key in _stored_tensors(self.skeleton)}

    @property
    def settings(self) -> Any:
        """The network's own config: `config` with the library's defaults filled in."""
        return self.skeleton.config

    def load(
        self,
        dtype: torch.dtype,
        device: torch.device,
        progress: Progress = silent,
        convert: Convert | None = None,
        waiting: Sequence[str] = (),
    ) -> nn.Module:
        """With `convert`, layers are quantized on `device` as they arrive, and the dense network never exists.

        The modules at the paths `waiting` end up in RAM. No others pass through it, but for a tensor at a time.
        """
        tensors = _stored_tensors(self.skeleton)
        net = self._empty()
        in_ram = {layer for path in waiting for layer in net.get_submodule(path).modules()}
        for done, (key, empty) in enumerate(tensors.items()):
            progress(f"Loading {self.title}", done, len(tensors))
            path, _, name = key.rpartition(".")
            layer = net.get_submodule(path)
            converts = convert if name == "weight" and isinstance(empty, nn.Parameter) else None
            bench = _CPU if layer in in_ram and not converts else device
            values, scale = self.read(key)
            stored = QuantizedWeight(values.to(bench), None if scale is None else scale.to(bench))
            if not (converts and converts(path, layer, stored)):
                _assign(layer, name, stored, dtype)
            if layer in in_ram:
                _move_own(layer, _CPU)
        for layer in net.modules():  # For the buffers that are computed.
            _move_own(layer, _CPU if layer in in_ram else device)
        return net.eval()

    def read(self, key: str) -> QuantizedWeight:
        """One tensor of the network, as the file holds it."""
        source = self.naming(key)
        scale = stored_formats.read_scale(self.checkpoint, source.key)
        if source.parts > 1 and not source.swapped:
            values = self.checkpoint.read_rows(source.key, source.part, source.parts)
        else:
            values = source.rows(self.checkpoint.read(source.key))
        return QuantizedWeight(values, source.rows(scale) if scale is not None and scale.ndim else scale)

    def _empty(self) -> nn.Module:
        try:
            with _Weightless():
                net = self.build(self.config)
        except (KilnError, ImportError, MemoryError):
            raise
        except Exception as error:  # transformers checks a config with exceptions of its own.
            raise self._misfit(f"its sizes do not make a network ({brief(error)})") from error
        for layer in net.modules():
            for name, parameter in list(layer.named_parameters(recurse=False)):
                if not parameter.is_meta:
                    setattr(layer, name, nn.Parameter(parameter.to("meta")))
        return net

    def _misfit(self, cause: str) -> KilnError:
        return KilnError(f"{self.checkpoint.path} is not a complete {self.title}, as {cause}: download it again.")
