"""The tiny models with one part at another size, whose weights are drawn in RAM. They load as a file's do."""

import math
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..families.opening import open_model
from ..model.component import Component
from ..model.model import Model
from ..settings.accel import AccelSettings
from ..weights.checkpoint import Checkpoint
from ..weights.header import Stored
from ..weights.naming import WeightSlice
from ..weights.spec import NetworkSpec
from .bench import Bench

HEAD_SIZE = 128
_QUERY_GAIN = 2.0
"""With less, attention is close to a mean over all tokens, and a wrong query or key would hardly show."""


@dataclass(frozen=True)
class _Drawn(Stored):
    values: Tensor

    def read(self) -> Tensor:
        return self.values.clone()


class _DrawnCheckpoint(Checkpoint):
    @property
    def digest(self) -> str:
        """The values follow from the names and the shapes."""
        return str(zlib.crc32(repr([(key, self.shape(key)) for key in self.tensors]).encode()))


def heads(bench: Bench) -> int:
    """Both families have 16."""
    return bench.size(16, 1)


def anima(bench: Bench, **accel: Any) -> Model:
    """Three blocks, so that offload has one to compute and two to copy."""
    sizes = {"num_attention_heads": heads(bench), "attention_head_dim": HEAD_SIZE, "num_layers": 3}
    return _resized(bench, "tiny-anima", "dit", sizes | {"adaln_lora_dim": 16 * heads(bench)}, accel)


def hunyuan(bench: Bench, **accel: Any) -> Model:
    sizes = {"num_attention_heads": heads(bench), "num_layers": 1, "num_refiner_layers": 1}
    return _resized(bench, "tiny-hunyuan15", "dit", sizes, accel)


def hunyuan_vae(bench: Bench) -> Model:
    """On a GPU it has half the real width at full resolution, where the whole clip has to fit too."""
    widths = bench.size([64, 128, 128, 256, 256], [8, 16, 16, 32, 64])
    return _resized(bench, "tiny-hunyuan15", "vae", {"block_out_channels": widths, "layers_per_block": 1}, {})


def _resized(bench: Bench, name: str, role: str, sizes: dict[str, Any], accel: dict[str, Any]) -> Model:
    """Nothing is loaded yet, and nothing stays loaded once it is dropped."""
    tiny = bench.once(name, lambda: open_model(name))
    specs = tiny.specs | {role: bench.once((name, role), lambda: _drawn(tiny.spec(role), sizes))}
    settings = replace(AccelSettings(attention="sdpa", memory="off"), **accel)
    return replace(tiny, components={each: Component(spec) for each, spec in specs.items()}, accel=settings)


def _drawn(spec: NetworkSpec, sizes: dict[str, Any]) -> NetworkSpec:
    config, path = {**spec.config, **sizes}, Path("random weights")
    with torch.device("meta"):
        shapes = {key: tuple(tensor.shape) for key, tensor in spec.build(config).state_dict().items()}
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for key, shape in shapes.items():
        values = _weight(key, shape, generator)
        tensors[key] = (_Drawn(path, values.dtype, shape, 0, values.nbytes, values),)
    return NetworkSpec(spec.title, _DrawnCheckpoint(path, tensors), spec.build, config, WeightSlice)


def _weight(key: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """A layer's output is about as large as its input, so that every branch of a block bears on the result."""
    values, inputs = torch.empty(shape, dtype=torch.bfloat16), math.prod(shape[1:])
    if key.endswith("bias"):
        return values.uniform_(-0.1, 0.1, generator=generator)
    if inputs == 1:
        return values.uniform_(0.8, 1.2, generator=generator) * (_QUERY_GAIN if "norm_q" in key else 1)
    return values.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
