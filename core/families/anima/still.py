"""The Qwen-Image VAE on single pictures, with 2D kernels.

Its convolutions are causal in time and pad with zeros, so a lone frame meets only the last time slice of each kernel.
Using that slice alone gives the same values for a third of the arithmetic.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ...weights.quantized import dense_weight


def encode(vae: Any, pixels: Tensor) -> Tensor:
    """[batch, 3, height, width] in -1..1 to the posterior's mean."""
    encoder = vae.encoder
    x = _conv(encoder.conv_in, pixels)
    for block in encoder.down_blocks:
        x = block.resample(x) if hasattr(block, "resample") else _residual(block, x)
    x = _conv(encoder.conv_out, _activate(encoder.norm_out, _middle(encoder.mid_block, x)))
    return _conv(vae.quant_conv, x).chunk(2, dim=1)[0]


def decode(vae: Any, latent: Tensor) -> Tensor:
    """A raw latent [batch, channels, height, width] to pixels, not yet clamped."""
    decoder = vae.decoder
    x = _middle(decoder.mid_block, _conv(decoder.conv_in, _conv(vae.post_quant_conv, latent)))
    for stage in decoder.up_blocks:
        for block in stage.resnets:
            x = _residual(block, x)
        if stage.upsamplers is not None:
            x = stage.upsamplers[0].resample(x)
    return _conv(decoder.conv_out, _activate(decoder.norm_out, x))


def _conv(conv: Any, x: Tensor) -> Tensor:
    return functional.conv2d(x, dense_weight(conv)[:, :, -1], conv.bias, padding=conv.kernel_size[-1] // 2)


def _activate(norm: nn.Module, x: Tensor) -> Tensor:
    return functional.silu(norm(x.unsqueeze(2)).squeeze(2))


def _residual(block: Any, x: Tensor) -> Tensor:
    skip = x if isinstance(block.conv_shortcut, nn.Identity) else _conv(block.conv_shortcut, x)
    x = _conv(block.conv1, _activate(block.norm1, x))
    return _conv(block.conv2, _activate(block.norm2, x)) + skip


def _middle(block: Any, x: Tensor) -> Tensor:
    x = _residual(block.resnets[0], x)
    return _residual(block.resnets[1], block.attentions[0](x.unsqueeze(2)).squeeze(2))
