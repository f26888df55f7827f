"""Adding changes of weight and cutting their rank. Only what has no low rank is ever multiplied out."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..weights.factors import Factors, kind_of, product, shape_of, whole
from .architectures import Place

_LARGEST_FULL_SVD = 1024
"""A side above which a whole SVD takes many seconds."""


def size_of(factors: Factors) -> tuple[int, int]:
    shape = shape_of(factors)
    assert shape
    return shape


def exact_rank(factors: Factors) -> int:
    """Of a LoRA that makes the same change. It reads only shapes."""
    side = min(size_of(factors))
    if "down" in factors:
        return min(side, len(factors["down"]))
    if "hada_w1_b" in factors:
        return min(side, len(factors["hada_w1_b"]) * len(factors["hada_w2_b"]))
    if "lokr_w2_b" in factors:
        groups = size_of(factors)[1] // factors["lokr_w2_b"].shape[1]
        return min(side, groups * len(factors["lokr_w2_b"]))
    return side


def dense(factors: Factors) -> Tensor:
    return product(str(kind_of(factors)), factors)


def plain(factors: Factors) -> dict[str, Tensor]:
    """The same change as a LoRA's pair, or as a whole difference where it has full rank."""
    if exact_rank(factors) == min(size_of(factors)):
        return {"diff": dense(factors)}
    if "hada_w1_a" in factors:  # Every pair of components makes one.
        up = factors["hada_w1_a"][:, :, None] * factors["hada_w2_a"][:, None]
        down = factors["hada_w1_b"][:, None] * factors["hada_w2_b"][None]
        return {"up": up.flatten(1), "down": down.flatten(0, 1)}
    if "lokr_w2_a" in factors:
        left = whole(factors, "lokr_w1").contiguous()
        up = torch.kron(left, factors["lokr_w2_a"].contiguous())
        return {"up": up, "down": torch.block_diag(*[factors["lokr_w2_b"]] * left.shape[1])}
    return dict(factors)


def as_pair(change: Tensor) -> dict[str, Tensor]:
    """Unlike a difference, a pair need not know the shape of a convolution's kernel."""
    rows, columns = change.shape
    return {"up": change, "down": torch.eye(columns)} if columns <= rows else {"up": torch.eye(rows), "down": change}


def placed(factors: Factors, place: Place) -> dict[str, Tensor]:
    """As a plain change to the whole of the host's layer."""
    result = plain(factors)
    name = "up" if "up" in result else "diff"
    rows = result[name].roll(len(result[name]) // 2, 0) if place.swapped else result[name]
    unit = len(rows) // place.span
    below = place.parts - place.first - place.span
    return result | {name: torch.nn.functional.pad(rows, (0, 0, place.first * unit, below * unit))}


def total(changes: Sequence[Factors]) -> dict[str, Tensor]:
    """Of plain changes. Pairs stand side by side, so their ranks add and no factor meets another's."""
    if any("diff" in change for change in changes):
        return {"diff": sum(map(dense, changes[1:]), dense(changes[0]))}
    pairs = [balanced(change) for change in changes]
    return plain({"up": torch.cat([p["up"] for p in pairs], 1), "down": torch.cat([p["down"] for p in pairs])})


def balanced(factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Factors of about one size. They are scaled by powers of two that cancel, which changes no digit."""
    exponents = {name: math.frexp(factor.abs().max().item())[1] for name, factor in factors.items()}
    each, rest = divmod(sum(exponents.values()), len(exponents))
    shifts = {name: each + (place < rest) - own for place, (name, own) in enumerate(exponents.items())}
    return {name: factor * 2.0 ** shifts[name] for name, factor in factors.items()}


def _core(factors: Factors) -> tuple[Tensor, Tensor | None]:
    """A matrix with the change's singular values, and the orthonormal rows that it must be multiplied by."""
    factors = plain(factors)
    if "diff" in factors:
        return factors["diff"], None
    basis, triangle = torch.linalg.qr(factors["down"].T)
    return factors["up"] @ triangle.T, basis.T


def energies(factors: Factors) -> Tensor:
    """The squares of the singular values, from the largest down."""
    if kind_of(factors) == "lokr":
        left, right = (energies({"diff": whole(factors, name)}) for name in ("lokr_w1", "lokr_w2"))
        return torch.outer(left, right).flatten().sort(descending=True).values
    core = _core(factors)[0].double()
    gram = core.T @ core if core.shape[1] <= len(core) else core @ core.T
    return torch.linalg.eigvalsh(gram).flip(0).clamp(min=0)


def energy(factors: Factors) -> float:
    """The square of the Frobenius norm."""
    if kind_of(factors) == "lokr":
        return math.prod(energy({"diff": whole(factors, name)}) for name in ("lokr_w1", "lokr_w2"))
    factors = plain(factors)
    if "diff" in factors:
        return torch.linalg.vector_norm(factors["diff"], dim=1).double().square().sum().item()
    up, down = factors["up"].double(), factors["down"].double()
    return max(0.0, ((up.T @ up) * (down @ down.T)).sum().item())


def truncated(factors: Factors, rank: int) -> dict[str, Tensor]:
    """The nearest pair of this rank."""
    core, basis = _core(factors)
    if min(core.shape) > max(_LARGEST_FULL_SVD, 4 * rank):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            left, values, right = torch.svd_lowrank(core, 2 * rank + 32, niter=6)
        right = right.T
    else:
        left, values, right = torch.linalg.svd(core, full_matrices=False)
    roots = values[:rank].sqrt()
    down = roots[:, None] * right[:rank]
    return {"up": left[:, :rank] * roots, "down": down if basis is None else down @ basis}
