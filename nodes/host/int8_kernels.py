"""Comfy Kitchen's fused int8 product, for our own int8 layers and as a backward pass."""

import comfy.quant_ops
from torch import Tensor

from ...kernels.int8 import ops
from ...kernels.int8.reference import SCALE_FLOOR


class KitchenProducts:
    name = "ComfyUI's int8 kernels"

    def obstacle(self, capability: tuple[int, int]) -> str | None:
        if capability < (7, 5):
            return "they need an NVIDIA card from the RTX 20 series on"
        kitchen = getattr(comfy.quant_ops, "ck", None)
        if not hasattr(kitchen, "int8_linear"):
            return "this ComfyUI has none"
        # The host turns its compiled kernels off under an older CUDA. What is left is unfused.
        fused = comfy.quant_ops.ck.registry.get_capable_backend("int8_linear") != "eager"
        return None if fused else "they need a PyTorch built for CUDA 13"

    def linear(self, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        return comfy.quant_ops.ck.int8_linear(x, weight, scale, bias, x.dtype)

    def input_gradient(self, gradient: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        """The scales are folded in relative to the largest, as fp16 could not hold their product with a gradient."""
        largest = scale.amax().clamp_min(SCALE_FLOOR)
        if scale.numel() > 1:
            gradient = gradient * (scale.reshape(-1) / largest).to(gradient.dtype)
        return self.linear(gradient, weight.t().contiguous(), largest, None)


def offer_int8_kernels() -> None:
    ops.offer(KitchenProducts())
