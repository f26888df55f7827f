"""Tuning and launching the int8 products' Triton kernels."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .reference import SCALE_FLOOR, STEP


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int

    def config(self) -> Any:
        import triton

        sizes = {"TOKENS": self.tokens, "OUTPUTS": self.outputs, "INPUTS": self.inputs}
        return triton.Config(sizes, num_warps=self.warps, num_stages=self.stages)


TILINGS: Sequence[Tiling] = (
    Tiling(128, 128, 64, 4, 4),
    Tiling(128, 128, 128, 4, 3),
    Tiling(128, 256, 64, 8, 4),
    Tiling(128, 256, 128, 8, 3),
)
"""What is timed on the user's card. All fit a GeForce's 99 KiB of shared memory, and give the same sums."""
SHORT_TILING = Tiling(64, 64, 128, 4, 3)
LONG = 1024
"""Fewer tokens would leave much of a card idle with large tiles."""
_BAND = 8
_TRANSPOSED_TILE = 64
_TIMED_CALLS = 4


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


class TritonProducts:
    name = "Triton int8 kernels"

    def __init__(self, tilings: Sequence[Tiling] = TILINGS, short: Tiling = SHORT_TILING) -> None:
        self._tilings = {"long": tilings, "short": [short]}

    def obstacle(self, capability: tuple[int, int]) -> str | None:
        if capability < (8, 0):  # For sm_75 Triton fails to compile an int8 product.
            return "they need an NVIDIA card from the RTX 30 series on"
        return None if has_triton() else "Triton is not installed (on Windows it is the package triton-windows)"

    @cached_property
    def kernels(self) -> dict[str, Any]:
        import triton

        from . import triton_kernels

        kernels = {"quantize": triton_kernels.quantize, "transpose": triton_kernels.transpose}
        for name, tilings in self._tilings.items():
            configs = [tiling.config() for tiling in tilings]
            kernels[name] = triton.autotune(configs, ["outputs", "inputs"], do_bench=_timed)(triton_kernels.product)
        return kernels

    def linear(self, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        return self.product(*self.quantize(x), weight.contiguous(), scale, bias, x.dtype)

    def input_gradient(self, gradient: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        return self.product(*self.quantize(gradient, scale), self.transpose(weight), None, None, gradient.dtype)

    def quantize(self, x: Tensor, fold: Tensor | None = None) -> tuple[Tensor, Tensor]:
        x = x if x.stride(1) == 1 else x.contiguous()
        levels, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x), 1, dtype=torch.float32)
        self.kernels["quantize"][len(x),](
            x, x.stride(0), *_strided(fold, scales), levels, scales, x.shape[1],
            FOLD=fold is not None, STEP=STEP, FLOOR=SCALE_FLOOR, COLUMNS=1024,
        )  # fmt: skip
        return levels, scales

    def transpose(self, weight: Tensor) -> Tensor:
        transposed = weight.new_empty(weight.shape[::-1])
        grid = tuple(_tiles(extent, _TRANSPOSED_TILE) for extent in weight.shape)
        self.kernels["transpose"][grid](weight.contiguous(), transposed, *weight.shape, TILE=_TRANSPOSED_TILE)
        return transposed

    def product(
        self,
        levels: Tensor,
        token_scales: Tensor,
        weight: Tensor,
        scale: Tensor | None,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        tokens, (outputs, inputs) = len(levels), weight.shape
        output, name = levels.new_empty(tokens, outputs, dtype=dtype), "long" if tokens >= LONG else "short"
        self.kernels[name][lambda meta: (_tiles(tokens, meta["TOKENS"]) * _tiles(outputs, meta["OUTPUTS"]),)](
            levels, token_scales, weight, *_strided(scale, token_scales), output if bias is None else bias.contiguous(),
            output, tokens, outputs, inputs, SCALED=scale is not None, BIASED=bias is not None,
            WHOLE=all(inputs % tiling.inputs == 0 for tiling in self._tilings[name]), BAND=_BAND,
        )  # fmt: skip
        return output


def _strided(scale: Tensor | None, unread: Tensor) -> tuple[Tensor, int]:
    """A single scale is read for every row."""
    return (unread, 0) if scale is None else (scale.contiguous(), int(scale.numel() > 1))


def _tiles(extent: int, tile: int) -> int:
    return (extent + tile - 1) // tile


def _timed(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    """Triton's own timer takes 256 MB of a card that training has filled, and 0.1 s for each tiling and shape."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    launch()
    launch()  # The card is busy, and so does not wait for the first timed launch.
    start.record()
    for _ in range(_TIMED_CALLS):
        launch()
    end.record()
    end.synchronize()
    return [start.elapsed_time(end) / _TIMED_CALLS] * len(quantiles)
