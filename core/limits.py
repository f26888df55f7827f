"""Refusing a bad setting by name, before any weights load."""

from collections.abc import Collection

from .errors import KilnError

MAX_SEED = 2**64 - 1


def within(name: str, value: float | None, low: float, high: float) -> None:
    """None stands for the model's default and passes. NaN does not."""
    if value is not None and not low <= value <= high:
        raise KilnError(f"{name} is {value}: give a value from {low} to {high}.")


def one_of(name: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise KilnError(f"{name} is {value!r}: choose one of {', '.join(choices)}.")
