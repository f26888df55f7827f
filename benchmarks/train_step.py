"""One LoRA step of Anima at 512 px, at full width, against a plain diffusers + PEFT step."""

import tempfile
from pathlib import Path

import torch
from harness import DEVICE, finish, interleaved, peak_bytes, relative_error
from models import DTYPE, anima_prompt, as_ours, stock_anima
from peers import TOLERANCE, gradients, twin_loras
from torch.nn import functional

from framekiln.core.report import Report

BLOCKS = 2


def main(folder: Path) -> None:
    stock = stock_anima(BLOCKS)
    model, prompt = as_ours("tiny-anima", stock, folder), anima_prompt()
    noisy, target = torch.randn(2, 1, 16, 1, 64, 64, device=DEVICE)
    sigma, states, ids = torch.tensor([0.6], device=DEVICE), prompt["states"][None], prompt["t5_ids"][None].long()

    def theirs() -> torch.Tensor:
        """The adapter gets the trimmed caption, which is kinder than the 512 rows that sd-scripts gives it."""
        with torch.no_grad():
            context = stock["adapter"](states.to(DEVICE, DTYPE), ids.to(DEVICE))
        return stock["dit"](functional.pad(noisy, (0, 0, 0, 0, 0, 0, 0, 1)).to(DTYPE), sigma, context).sample

    with (
        model.use(["dit", "adapter"], DEVICE, training=True) as loaded,
        twin_loras(model, loaded, stock["dit"]) as weights,
    ):
        denoiser = model.family.denoiser(loaded, Report(), checkpointing=True)
        steps = {
            "ours": lambda: gradients(lambda: denoiser(noisy, sigma, denoiser.prepare([prompt])), target, weights[0]),
            "stock": lambda: gradients(theirs, target, weights[1]),
        }
        loss_error, gradient_error = map(relative_error, steps["ours"](), steps["stock"]())
        assert max(loss_error, gradient_error) < TOLERANCE, (loss_error, gradient_error)
        seconds, memory = interleaved(steps, warmup=0), {name: peak_bytes(step) / 2**20 for name, step in steps.items()}
    finish(
        speedup=seconds["stock"] / seconds["ours"],
        seconds=seconds,
        peak_mib=memory,
        loss_error=loss_error,
        gradient_error=gradient_error,
        blocks=BLOCKS,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
