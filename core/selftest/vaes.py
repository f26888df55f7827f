"""Checks on our ways through a VAE, against diffusers' one pass over the whole input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..families.opening import open_model
from ..model.convolutions import convolving
from ..model.model import Model
from ..settings.model import VaeOptions
from . import models
from .bench import Bench, Work

Whole = Callable[[Any, Tensor], Tensor]
"""Given the VAE and its input."""


def decode_along_time(bench: Bench) -> None:
    _check(bench, models.hunyuan_vae(bench), _clip(bench), lambda vae, raw: vae.decoder(raw), encoding=False)


def encode_along_time(bench: Bench) -> None:
    _check(bench, models.hunyuan_vae(bench), _clip(bench), lambda vae, x: vae.encoder(x).chunk(2, 1)[0], encoding=True)


def _clip(bench: Bench) -> tuple[int, int]:
    return bench.size((17, 256), (9, 32))


def decode_still(bench: Bench) -> None:
    def whole(vae: Any, raw: Tensor) -> Tensor:
        return vae.decoder(vae.post_quant_conv(raw))

    _check(bench, open_model("tiny-anima"), (1, bench.size(512, 32)), whole, encoding=False)


def decode_causally(bench: Bench) -> None:
    def whole(vae: Any, raw: Tensor) -> Tensor:
        return vae.decoder(raw, causal=True)

    _check(bench, open_model("tiny-sana-wm"), bench.size((33, 256), (17, 64)), whole, encoding=False)


def _check(bench: Bench, model: Model, shape: tuple[int, int], whole: Whole, *, encoding: bool) -> None:
    frames, side = shape
    bench.figures["size"] = f"a narrow VAE, {side} px" + f", {frames} frames" * (frames > 1)
    latent = model.family.latent_shape(model.spec("vae"), frames, side, side)
    x = bench.normal(1, 3, frames, side, side) / 4 if encoding else bench.normal(1, *latent)
    path = partial(_running, bench, x, encoding)
    fast, plain = (bench.measure(path(model, form)) for form in (None, whole))
    bench.compare(fast, plain, bench.result(path(replace(model, precision="fp32"), whole)))


@contextmanager
def _running(bench: Bench, x: Tensor, encoding: bool, model: Model, whole: Whole | None) -> Iterator[Work]:
    """At a CPU's size, a clip is cut into pieces only when the shortest are asked for."""
    options = VaeOptions(patch_convolutions=bench.size(False, True))
    ours = model.family.encode_pixels if encoding else model.family.decode_pixels
    with torch.inference_mode(), model.use(["vae"], bench.device, bench.progress, keep=False) as loaded:
        vae, x = loaded.nets["vae"], x.to(loaded.device, loaded.dtype)
        with convolving(vae, loaded.device, loaded.dtype):
            yield lambda: [(whole(vae, x) if whole else ours(loaded, x, options)).cpu()]
