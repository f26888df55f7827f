"""From latents to frames. A causal VAE decodes one latent frame at a time, with state, in constant memory."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...model.base import Loaded
from ...model.convolutions import convolving
from ...progress import Progress, silent
from ...report import Report
from .latents import to_raw


class CausalDecoder:
    """Runs diffusers' decoder on consecutive pieces of a latent as if it had been given the whole.

    The decoder takes each piece for the start of a video: its convolutions repeat the first frame to the left, and its
    upsamplers drop their leading frame. Hooks, attached only during a call, undo both from the second piece on.
    """

    def __init__(self, decoder: nn.Module) -> None:
        from diffusers.models.autoencoders.autoencoder_kl_ltx2 import LTX2VideoCausalConv3d, LTX2VideoUpsampler3d

        modules: list[Any] = list(decoder.modules())
        self._decoder = decoder
        self._convolutions = [module.conv for module in modules if isinstance(module, LTX2VideoCausalConv3d)]
        self._upsamplers = [module for module in modules if isinstance(module, LTX2VideoUpsampler3d)]
        self._tails: dict[nn.Module, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(tail.untyped_storage().nbytes() for tail in self._tails.values())

    @torch.no_grad()
    def __call__(self, raw: Tensor) -> Tensor:
        with convolving(self._decoder, raw.device, raw.dtype), ExitStack() as hooks:
            if self._tails:
                self._spare_a_frame(hooks)
            for convolution in self._convolutions:
                hooks.enter_context(convolution.register_forward_pre_hook(self._continue))
            return self._decoder(raw, causal=True)

    def _spare_a_frame(self, hooks: ExitStack) -> None:
        """A spare leading frame gives an upsampler something to drop. Its convolution is spared the work."""
        for upsampler in self._upsamplers:
            hooks.enter_context(upsampler.register_forward_pre_hook(lambda _, args: _with_spare(args[0])))
            hooks.enter_context(upsampler.conv.register_forward_pre_hook(lambda _, args: _without_spare(args[0])))
            hooks.enter_context(upsampler.conv.register_forward_hook(lambda _, args, out: _with_spare(out)))
            hooks.enter_context(upsampler.register_forward_hook(lambda _, args, out: _without_spare(out)))

    def _continue(self, convolution: Any, args: tuple[Tensor]) -> None:
        (padded,) = args
        reach = convolution.kernel_size[0] - 1
        if convolution in self._tails:
            padded[:, :, :reach] = self._tails[convolution]
        self._tails[convolution] = padded[:, :, padded.shape[2] - reach :].clone()


def decode_whole(vae: Any, raw: Tensor) -> Tensor:
    """A raw latent to pixels, not yet clamped. A causal decoder's leave the device as they come."""
    if not vae.config.decoder_causal:
        return vae.decoder(raw)
    decoder = CausalDecoder(vae.decoder)
    return torch.cat([decoder(piece).cpu() for piece in raw.split(1, dim=2)], dim=2)


def decode_chunks(
    loaded: Loaded, latents: Iterable[Tensor], report: Report, progress: Progress = silent
) -> Iterator[Tensor]:
    """For each model-space chunk, [frames, height, width, 3] in 0..1 on the CPU. Needs "vae"."""
    vae = loaded.nets["vae"]
    report.engaged["causal decode"] = "one latent frame at a time, with carried state (exact)"
    if not vae.config.decoder_causal:
        report.note("This VAE's decoder is not marked as causal, so frames may suffer: stream with ltx2_causal_vae.")
    decoder = CausalDecoder(vae.decoder)
    for latent in latents:
        pieces = []
        for done, piece in enumerate(latent.split(1, dim=2)):
            progress("Decoding", done, latent.shape[2])
            pieces.append(_frames(decoder(to_raw(vae, piece).to(loaded.device, loaded.dtype))))
        yield torch.cat(pieces)


def _frames(pixels: Tensor) -> Tensor:
    """An overflow becomes NaN, as clamping would hide it."""
    frames = pixels[0].permute(1, 2, 3, 0).cpu().float().contiguous()
    return frames.nan_to_num_(torch.nan, torch.nan, torch.nan).add_(1).div_(2).clamp_(0, 1)


def _with_spare(frames: Tensor) -> Tensor:
    return functional.pad(frames, (0, 0, 0, 0, 1, 0))


def _without_spare(frames: Tensor) -> Tensor:
    return frames[:, :, 1:]
