"""Solvers of the flow equation. They know a velocity function and nothing of the model behind it."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor

Velocity = Callable[[Tensor, int], Tensor]
"""Of a latent at the start of a step, given by its number."""


def euler(velocity: Velocity, x: Tensor, sigmas: Sequence[float]) -> Tensor:
    for step, (sigma, following) in enumerate(pairwise(sigmas)):
        x = x + (following - sigma) * velocity(x, step)
    return x


def dpmpp_2m(velocity: Velocity, x: Tensor, sigmas: Sequence[float]) -> Tensor:
    """DPM-Solver++(2M), arXiv 2211.01095: an Euler step towards the clean estimate, extrapolated in log sigma."""
    earlier: Tensor | None = None
    for step, (sigma, following) in enumerate(pairwise(sigmas)):
        aim = clean = x - sigma * velocity(x, step)
        if earlier is not None and following > 0:
            half_step = math.log(sigma / following) / 2
            aim = clean + (clean - earlier) * (half_step / math.log(sigmas[step - 1] / sigma))
        x = aim.lerp(x, following / sigma)
        earlier = clean
    return x


SOLVERS = {"euler": euler, "dpmpp_2m": dpmpp_2m}
