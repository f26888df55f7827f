"""Turning a checkpoint into a network: every parameter comes from the file, one at a time, or nothing loads."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import KilnError
from ..progress import Progress, silent
from . import fp8
from .checkpoint import Checkpoint
from .naming import Naming, Source


@dataclass(frozen=True, eq=False)
class Blueprint:
    title: str
    """What this is, to finish the sentence "... is not a complete"."""
    checkpoint: Checkpoint
    build: Callable[[Mapping[str, Any]], nn.Module]
    config: Mapping[str, Any]
    naming: Naming = Source

    @cached_property
    def digest(self) -> str:
        settings = {key: value for key, value in self.config.items() if not key.startswith("_")}
        return hashlib.sha256((self.checkpoint.digest + json.dumps(settings, sort_keys=True)).encode()).hexdigest()

    @cached_property
    def skeleton(self) -> nn.Module:
        """The network without weights, checked against the file key by key and shape by shape."""
        net = self._empty()
        fp8.check_formats(self.checkpoint)
        sources = {key: self.naming(key) for key, _ in net.named_parameters()}
        wanted = dict.fromkeys(source.key for source in sources.values())
        if missing := [key for key in wanted if key not in self.checkpoint]:
            raise self._misfit(f"it lacks {len(missing)} of {len(wanted)} tensors, such as {missing[0]}")
        for key, source in sources.items():
            rows, *rest = net.get_parameter(key).shape
            needed, found = (rows * source.parts, *rest), self.checkpoint.shape(source.key)
            if found != needed:
                raise self._misfit(f"{source.key} has shape {list(found)} where {list(needed)} is needed")
            if not (dtype := self.checkpoint.dtype(source.key)).is_floating_point:
                raise self._misfit(f"{source.key} holds {dtype} values where bf16, fp16, fp32 or fp8 are needed")
        if extra := [key for key in self.checkpoint.without(fp8.BOOKKEEPING).tensors if key not in wanted]:
            raise self._misfit(f"it has {len(extra)} tensors that this model has no place for, such as {extra[0]}")
        return net

    @property
    def settings(self) -> Any:
        """The network's own config: `config` with the library's defaults filled in."""
        return self.skeleton.config

    def load(self, dtype: torch.dtype, device: torch.device, progress: Progress = silent) -> nn.Module:
        keys = [key for key, _ in self.skeleton.named_parameters()]
        net = self._empty()
        for done, key in enumerate(keys):
            progress(f"Loading {self.title}", done, len(keys))
            owner, _, name = key.rpartition(".")
            setattr(layer := net.get_submodule(owner), name, self._parameter(layer, self.naming(key), dtype, device))
        return net.to(device).eval()

    def _parameter(self, layer: nn.Module, source: Source, dtype: torch.dtype, device: torch.device) -> nn.Parameter:
        value: Tensor = source.rows(self.checkpoint.read(source.key))
        scale = fp8.read_scale(self.checkpoint, source.key)
        if scale is not None and scale.ndim:
            scale = source.rows(scale)
        if value.dtype in fp8.FP8 and value.ndim == 2 and type(layer) is nn.Linear:
            fp8.Fp8Linear.adopt(layer, scale, dtype)
        else:
            value = fp8.widen(value, scale, dtype)
        return nn.Parameter(value.to(device), requires_grad=False)

    def _empty(self) -> nn.Module:
        from accelerate import init_empty_weights

        try:
            with init_empty_weights(include_buffers=False):
                return self.build(self.config)
        except (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError) as error:
            raise self._misfit(f"its sizes do not make a network ({error})") from error

    def _misfit(self, cause: str) -> KilnError:
        return KilnError(f"{self.checkpoint.path} is not a complete {self.title}, as {cause}: download it again.")
