"""HunyuanVideo 1.5 with the trim against stock diffusers, which attends over real padding, and the host's model."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import DEVICE, finish, interleaved, peak_bytes, relative_error
from models import DTYPE, as_ours, stock_hunyuan
from native import host
from peers import TOLERANCE, gradients, twin_loras
from torch.nn import functional

from framekiln.core.families.hunyuan15.trim import Streams
from framekiln.core.report import Report

VALID_TEXT, TEXT, GLYPHS, IMAGE = 40, 1000, 256, 729
LATENT = (1, 32, 4, 30, 53)
"""13 frames of 848x480: 6,360 tokens."""


def main(folder: Path) -> None:
    stock = stock_hunyuan(blocks=2, heads=2)["dit"]
    model = as_ours("tiny-hunyuan15", {"dit": stock}, folder)
    latent, sigma = torch.randn(LATENT, device=DEVICE), torch.tensor([0.5], device=DEVICE)
    text, glyphs, image = (
        torch.randn(1, *size).to(DEVICE, DTYPE) for size in ((TEXT, 3584), (GLYPHS, 1472), (IMAGE, 1152))
    )
    masks = [
        (torch.arange(length, device=DEVICE) < valid)[None].long()
        for length, valid in ((TEXT, VALID_TEXT), (GLYPHS, 0))
    ]
    streams = Streams(text, masks[0], glyphs, masks[1], image * 0)
    padded = functional.pad(latent, (0, 0, 0, 0, 0, 0, 0, 33)).to(DTYPE)

    def theirs() -> torch.Tensor:
        return stock(padded, (sigma * 1000).to(DTYPE), text, masks[0], None, glyphs, masks[1], streams.image).sample

    with model.use(["dit"], DEVICE) as loaded, host(folder) as native:
        denoiser: Any = model.family.denoiser(loaded, Report(), checkpointing=True)

        def ours() -> torch.Tensor:
            return denoiser(latent, sigma, denoiser.prepare_streams(streams))

        cases: dict[str, Callable[[], Any]] = {"stock": theirs, "ours": ours}
        with torch.no_grad():
            errors = {"error": relative_error(ours(), theirs())}
            if native:
                native.call("load", file=str(model.spec("dit").checkpoint.path))
                native.call("prepare", latent=padded.cpu(), time=sigma.cpu() * 1000, text=text[:, :VALID_TEXT].cpu())
                cases["native"] = lambda: native.call("forward")
                errors["native_error"] = relative_error(ours().cpu(), cases["native"]())
            seconds, memory = interleaved(cases), {name: peak_bytes(cases[name]) for name in ("stock", "ours")}
        with twin_loras(model, loaded, stock) as (our_weights, their_weights):
            steps = {
                "stock": lambda: gradients(theirs, latent, their_weights),
                "ours": lambda: gradients(ours, latent, our_weights),
            }
            errors["gradient_error"] = relative_error(steps["ours"]()[1], steps["stock"]()[1])
            training = interleaved(steps, rounds=3, warmup=0)
    assert max(errors.values()) < TOLERANCE, errors
    finish(
        speedup=seconds["stock"] / seconds["ours"],
        memory_ratio=memory["ours"] / memory["stock"],
        train_speedup=training["stock"] / training["ours"],
        native_speedup=seconds["native"] / seconds["ours"] if native else None,
        seconds=seconds,
        train_seconds=training,
        peak_mib={name: size / 2**20 for name, size in memory.items()},
        **errors,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
