"""How close two samples are."""

from torch import Tensor


def psnr(pixels: Tensor, reference: Tensor) -> float:
    """Mean over the batch of each row's peak signal-to-noise ratio in dB, for values in 0..1. Equal rows score 100."""
    errors = (pixels - reference).square().flatten(1).mean(dim=1)
    return (-10 * errors.clamp_min(1e-10).log10()).mean().item()
