"""What of Framekiln cannot run on the card as it is: the launches of its Triton int8 kernels, and its stopwatch."""

import torch

from .backend import Kernel

_library = torch.library.Library("stand_in_card", "FRAGMENT")


def _launch(card, schema, run):
    """Counted as one launch that reads its arguments, writes its results and has no temporaries."""
    operator = getattr(torch.ops.stand_in_card, _library.define(schema)).default
    _library.impl(operator, Kernel(card, None, operator, run), "CUDA")
    return operator


def _product(levels, token_scales, weight, scale, bias, dtype):
    rows = (levels.double() @ weight.double().t()).float() * token_scales
    rows = rows if scale is None else rows * scale.reshape(1, -1)
    return (rows if bias is None else rows + bias).to(dtype)


def adapt_pack(card):
    from framekiln.core import timing
    from framekiln.kernels.int8 import launch, reference

    def quantize(x, fold=None):
        return reference.quantize(x if fold is None else x.float() * fold.reshape(1, -1))

    def seconds(work, device):
        began = card.clock
        work()
        return card.clock - began

    timing.seconds = seconds
    products = launch.TritonProducts
    products.quantize = _launch(card, "int8_quantize(Tensor x, Tensor? fold=None) -> (Tensor, Tensor)", quantize)
    products.transpose = _launch(
        card, "int8_transpose(Tensor weight) -> Tensor", lambda weight: weight.t().contiguous()
    )
    factors = "Tensor levels, Tensor token_scales, Tensor weight, Tensor? scale, Tensor? bias"
    products.product = _launch(card, f"int8_product({factors}, ScalarType dtype) -> Tensor", _product)
