"""Whether the two guidance branches should run on two GPUs, and on which."""

from collections.abc import Sequence

from ..settings.accel import AccelSettings
from .hardware import Hardware


def choose_second(
    settings: AccelSettings, first: Hardware, others: Sequence[Hardware], needed_bytes: int, guided: bool
) -> tuple[Hardware | None, str]:
    """The device and how exact the result will be, or None and why. `auto` takes only what is bit-identical."""
    if not guided:
        return None, "at CFG 1 there is only one branch"
    if not others:
        return None, "it needs a second CUDA device"
    if settings.offload_blocks:
        return None, "blocks are offloaded, and two GPUs would compete for the copies"

    def alike(other: Hardware) -> bool:
        return (other.name, other.capability) == (first.name, first.capability)

    second = max(others, key=lambda other: (other.free_bytes >= needed_bytes, alike(other), other.free_bytes))
    if second.free_bytes < needed_bytes:
        return None, f"no other GPU has {needed_bytes / 2**30:.1f} GB free for a second copy of the model"
    drift = None if alike(second) else f"{second} is not the same card as {first}"
    drift = drift or ("compiled blocks can differ in the last bit" if settings.tier in ("compile", "max") else None)
    if drift and settings.cfg_parallel == "auto":
        return None, f"{drift}; set it to on to accept that"
    return second, f"not lossless, as {drift}" if drift else "exact"
