"""The ways in which an adapter factors a change of weight: LoRA, LoKr, LoHa, or as one whole difference.

Factors go by the names that they have in files, with "down" and "up" for a LoRA's.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

Factors = Mapping[str, Tensor]

TITLES = {"lora": "LoRA", "lokr": "LoKr", "loha": "LoHa", "dora": "DoRA", "diff": "weight difference"}
"""A DoRA has the factors of one of the first three."""
SCALED = {"lora": "up", "lokr": "lokr_w1", "loha": "hada_w1_a", "diff": "diff"}
"""The factor that is multiplied to scale the whole change."""
PER_ROW = ("up", "hada_w1_a", "hada_w2_a")
"""Factors with a row for each of the layer's outputs."""

_LAYOUTS = {
    frozenset({"down", "up"}): "lora",
    frozenset({"diff"}): "diff",
    frozenset({"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"}): "loha",
    **{
        frozenset({*left, *right}): "lokr"
        for left in (["lokr_w1"], ["lokr_w1_a", "lokr_w1_b"])
        for right in (["lokr_w2"], ["lokr_w2_a", "lokr_w2_b"])
    },
}


def kind_of(names: Mapping[str, object]) -> str | None:
    """None unless these are all the factors of one kind, and nothing else but an alpha."""
    return _LAYOUTS.get(frozenset(names) - {"alpha"})


def rank_of(factors: Factors) -> int | None:
    """What alpha is divided by. None for a LoKr of two whole matrices, whose alpha the host ignores."""
    names = ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b")
    return next((len(factors[name]) for name in names if name in factors), None)


def whole(factors: Factors, name: str) -> Tensor:
    """A matrix that may be stored as a product."""
    return factors[name] if name in factors else factors[f"{name}_a"] @ factors[f"{name}_b"]


def shape_of(factors: Factors) -> tuple[int, int] | None:
    """Of the change of weight, or None if the factors don't fit each other."""
    if any(factor.ndim != 2 or not factor.numel() for factor in factors.values()):
        return None

    def chained(a: str, b: str) -> tuple[int, int] | None:
        return (len(factors[a]), factors[b].shape[1]) if factors[a].shape[1] == len(factors[b]) else None

    def matrix(name: str) -> tuple[int, int] | None:
        return (len(factors[name]), factors[name].shape[1]) if name in factors else chained(f"{name}_a", f"{name}_b")

    if kind_of(factors) == "lora":
        return chained("up", "down")
    if kind_of(factors) == "diff":
        return matrix("diff")
    if kind_of(factors) == "loha":
        return matrix("hada_w1") if matrix("hada_w1") == matrix("hada_w2") else None
    left, right = matrix("lokr_w1"), matrix("lokr_w2")
    return (left[0] * right[0], left[1] * right[1]) if left and right else None


def product(kind: str, factors: Factors) -> Tensor:
    """The change of weight."""
    if kind == "lora":
        return factors["up"] @ factors["down"]
    if kind == "loha":
        return whole(factors, "hada_w1") * whole(factors, "hada_w2")
    if kind == "lokr":
        return torch.kron(whole(factors, "lokr_w1").contiguous(), whole(factors, "lokr_w2").contiguous())
    return factors["diff"]


def multiply(kind: str, factors: Factors, x: Tensor) -> Tensor:
    """What the change of weight adds to a layer's output. Only LoHa has to form the whole matrix."""
    if kind == "lora":
        return functional.linear(functional.linear(x, factors["down"]), factors["up"])
    if kind != "lokr":
        return functional.linear(x, product(kind, factors))
    left, right = factors["lokr_w1"], whole(factors, "lokr_w2")
    return (left @ functional.linear(x.unflatten(-1, (left.shape[1], right.shape[1])), right)).flatten(-2)


def fuse(parts: Sequence[Factors]) -> dict[str, Tensor]:
    """The factors for several layers' rows, one below the other.

    Low-rank pairs get stacked inputs and block-diagonal outputs. LoKr parts must share their right matrix.
    """
    if kind_of(parts[0]) == "lokr":
        return {**parts[0], "lokr_w1": torch.cat([part["lokr_w1"] for part in parts])}
    columns = {name: [part[name] for part in parts] for name in parts[0]}
    return {name: torch.block_diag(*each) if name in PER_ROW else torch.cat(each) for name, each in columns.items()}
