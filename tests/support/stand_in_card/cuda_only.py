"""Operators that only CUDA has, or has with rules of its own. Their tensors here are CPU or meta ones."""

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend

aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _refusal(card, backend, query, key, value, mask):
    """Why this fused attention would not run, or None."""
    if not all(tensor.ndim == 4 and tensor.stride(-1) == 1 for tensor in (query, key, value)):
        return "fused attention needs four axes, the last of stride 1"
    if not query.dtype == key.dtype == value.dtype or not len(query) == len(key) == len(value):
        return "query, key and value must have the same dtype and batch size"
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        dtypes = (torch.float32, *_HALF) if card.capability >= (8, 0) else (torch.float32, torch.float16)
        fits = query.dtype in dtypes and query.shape[1] == key.shape[1] and query.shape[-1] * query.itemsize % 16 == 0
        return None if fits else "cutlassF: no kernel found to launch!"
    if backend == SDPBackend.FLASH_ATTENTION and not card.flash:
        return "USE_FLASH_ATTENTION was not enabled for build."
    if card.capability < (8, 0) or query.dtype not in _HALF or query.shape[-1] > 256:
        return "this attention needs Ampere or newer, fp16 or bf16, and heads of at most 256"
    if backend == SDPBackend.FLASH_ATTENTION:
        return "flash attention takes no mask" if mask is not None else None
    return "cuDNN needs a head size that is a multiple of 8" if query.shape[-1] % 8 else None


def attention(card, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """`scaled_dot_product_attention`, on the card's tensors: picks a kernel in PyTorch's order."""
    _require(query.dtype == key.dtype == value.dtype, "Expected query, key, and value to have the same dtype")
    mask, inputs, flags = attn_mask, (query, key, value), torch.backends.cuda
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    for backend in map(SDPBackend, torch._C._get_sdp_priority_order()):
        if backend == SDPBackend.MATH and flags.math_sdp_enabled():
            options = {"scale": scale, "enable_gqa": enable_gqa}
            return aten._scaled_dot_product_attention_math(*inputs, mask, dropout_p, is_causal, **options)[0]
        if _refusal(card, backend, *inputs, mask):
            continue
        bias = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
        masked = (*inputs, bias, any(tensor.requires_grad for tensor in inputs), dropout_p, is_causal)
        if backend == SDPBackend.FLASH_ATTENTION and flags.flash_sdp_enabled():
            return aten._scaled_dot_product_flash_attention(*inputs, dropout_p, is_causal, scale=scale)[0]
        if backend == SDPBackend.EFFICIENT_ATTENTION and flags.mem_efficient_sdp_enabled():
            return aten._scaled_dot_product_efficient_attention(*masked, scale=scale)[0]
        if backend == SDPBackend.CUDNN_ATTENTION and flags.cudnn_sdp_enabled():
            return aten._scaled_dot_product_cudnn_attention(*masked, scale=scale)[0]
    raise RuntimeError("No available kernel. Aborting execution.")


def _one_head_size(*tensors):
    width = max(tensor.shape[-1] for tensor in tensors)
    return [x if x.shape[-1] == width else functional.pad(x, (0, width - x.shape[-1])) for x in tensors]


def _attend(card, backend, query, key, value, mask, dropout, causal, scale):
    reason = _refusal(card, backend, query, key, value, mask)
    _require(reason is None, reason)
    output, totals = aten._scaled_dot_product_flash_attention_for_cpu(
        *_one_head_size(query, key, value), dropout, causal, attn_mask=mask, scale=scale or query.shape[-1] ** -0.5
    )
    return output[..., : value.shape[-1]], totals


def _attend_backward(gradient, query, key, value, output, totals, mask, causal, scale):
    _require(totals.numel() or not query.numel(), "attention's forward was not asked for its log-sum-exp")
    tensors = _one_head_size(gradient, query, key, value, output)
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *tensors, totals, 0.0, causal, attn_mask=mask, scale=scale or query.shape[-1] ** -0.5
    )
    return tuple(ours[..., : of.shape[-1]] for ours, of in zip(gradients, (query, key, value), strict=True))


def _seeds():
    return torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.int64)


def _flash(card, query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    results = _attend(card, SDPBackend.FLASH_ATTENTION, query, key, value, None, dropout, causal, scale)
    return *results, None, None, query.shape[2], key.shape[2], *_seeds(), torch.empty(0)


def _flash_backward(card, *args, scale=None):
    return _attend_backward(*args[:6], None, args[11], scale)


def _efficient(card, query, key, value, mask, keep_totals, dropout=0.0, causal=False, *, scale=None):
    output, totals = _attend(card, SDPBackend.EFFICIENT_ATTENTION, query, key, value, mask, dropout, causal, scale)
    return output, totals if keep_totals else torch.empty(0), *_seeds()


def _efficient_backward(card, gradient, query, key, value, mask, output, totals, *rest, scale=None):
    _, _, _, wanted, *causal = rest
    _require(not wanted[3], "the stand-in card has no gradient for attention's mask")
    return *_attend_backward(gradient, query, key, value, output, totals, mask, any(causal), scale), None


def _cudnn(card, query, key, value, mask, keep_totals, dropout=0.0, causal=False, debug=False, *, scale=None):
    output, totals = _attend(card, SDPBackend.CUDNN_ATTENTION, query, key, value, mask, dropout, causal, scale)
    totals = totals if keep_totals else torch.empty(0)
    return output, totals, None, None, query.shape[2], key.shape[2], *_seeds(), None


def _cudnn_backward(card, *args, scale=None):
    return _attend_backward(*args[:6], args[8], args[14], scale)


def _cudnn_convolution(card, inputs, weight, padding, stride, dilation, groups, *flags):
    return aten.convolution(inputs, weight, None, stride, padding, dilation, False, [0] * len(stride), groups)


def _int_mm(card, left, right):
    _require(left.shape[0] > 16, f"self.size(0) needs to be greater than 16, but got {left.shape[0]}")
    _require(right.shape[0] % 8 == right.shape[1] % 8 == 0, "mat2's sizes need to be multiples of 8")
    return torch._int_mm(left, right)


def _scaled_mm(card, left, right, left_scale, right_scale, bias=None, result_scale=None, dtype=None, fast=False):
    _require(card.capability >= (8, 9), "torch._scaled_mm is only supported from compute capability 8.9 on")
    _require(left.stride(1) == right.stride(0) == 1, "Only multiplication of row-major and column-major matrices")
    _require(right.shape[0] % 16 == right.shape[1] % 16 == 0, "mat2's sizes must be divisible by 16")
    product = left.float() @ right.float() * left_scale * right_scale
    return (product if bias is None else product + bias).to(dtype or left.dtype)


def _rms_norm(card, inputs, shape, weight, eps):
    wide = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    squares = wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    inverse_rms = (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    output = wide * inverse_rms
    return (output if weight is None else output * weight).to(inputs.dtype).contiguous(), inverse_rms


def _rms_norm_backward(card, gradient, inputs, shape, inverse_rms, weight, wanted):
    unit, gradient = inputs * inverse_rms, gradient.to(inverse_rms.dtype)
    scaled = gradient if weight is None else gradient * weight
    along = (scaled * unit).mean(tuple(range(-len(shape), 0)), keepdim=True)
    return (
        ((scaled - unit * along) * inverse_rms).to(inputs.dtype).contiguous() if wanted[0] else None,
        (gradient * unit).reshape(-1, *shape).sum(0).to(weight.dtype) if wanted[1] and weight is not None else None,
    )


def _softmax(card, inputs, axis, half_to_float):
    return aten._softmax(inputs.float() if half_to_float else inputs, axis, False)


def _softmax_backward(card, gradient, output, axis, dtype):
    return aten._softmax_backward_data(gradient, output, axis, output.dtype).to(dtype)


KERNELS = {
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
    aten.cudnn_convolution.default: _cudnn_convolution,
    aten._int_mm.default: _int_mm,
    aten._scaled_mm.default: _scaled_mm,
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    aten._softmax.default: _softmax,
    aten._softmax_backward_data.default: _softmax_backward,
}
