"""Both sides compute the same loss and the same gradients."""

from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from harness import DEVICE, relative_error
from kohya_jobs import Job, Size
from kohya_keeping import keeping
from kohya_steps import Side, free_memory, ours, theirs
from torch import Tensor

from framekiln.core.accel.kept_outputs import Keep

_LEVELS = (Keep.ATTENTION, Keep.PRODUCTS)
"""Of our blocks. At this size they would keep everything, and recomputation would go unchecked."""
_TOLERANCE = 1e-4
_TENSOR_TOLERANCE = 1e-3
"""One factor's gradient can be a small sum of large terms."""


def agreement(job: Job) -> dict[str, float]:
    """Relative errors at full width, in fp32 and unquantized, as the two sides round to 8 bits differently."""
    size = Size(min(job.size.frames, 5), 96, 160)
    job = replace(job, depth=len(_LEVELS), size=size, eight_bits=False, dtype=torch.float32)
    noise = torch.randn(job.example().latents.shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    with torch.backends.cudnn.flags(enabled=False):  # It convolves fp32 in TF32.
        with keeping(_LEVELS):
            our_loss, our_gradients = _gradients(ours(job, DEVICE), noise)
        free_memory()
        their_loss, their_gradients = _gradients(theirs(job, DEVICE, job.peer.settings[0]), noise)
        free_memory()

    assert our_gradients.keys() == their_gradients.keys(), our_gradients.keys() ^ their_gradients.keys()
    pairs = [(our_gradients[name], gradient) for name, gradient in their_gradients.items()]
    errors = {
        "loss": relative_error(our_loss, their_loss),
        "gradient": relative_error(*(torch.cat(side) for side in zip(*pairs, strict=True))),
        "worst_tensor": max(relative_error(*pair) for pair in pairs if pair[1].any()),
    }
    assert errors["loss"] < _TOLERANCE and errors["gradient"] < _TOLERANCE, errors
    assert errors["worst_tensor"] < _TENSOR_TOLERANCE, errors
    return errors


def _gradients(opening: AbstractContextManager[Side], noise: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    with opening as side:
        for _ in range(2):  # Our first pass keeps nothing.
            for factor in side.factors.values():
                factor.grad = None
            loss = side.loss(noise, torch.tensor([0.625], device=DEVICE))
            loss.backward()
        # The last block's text stream does not reach the loss.
        found = {name: torch.zeros_like(f) if f.grad is None else f.grad for name, f in side.factors.items()}
        return loss.detach(), {name: gradient.flatten() for name, gradient in found.items()}
