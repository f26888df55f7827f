"""Weights by block, written as `0-9=0.5, single 20-37=0, text=0`."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import KilnError
from ..limits import within
from ..settings.share import MAX_STRENGTH
from .names import LayerName

TEXT, OTHER = "text", "other"
"""The text encoders' layers, and the diffusion model's outside its blocks."""

_ENTRY = re.compile(
    r"(?P<stack>[a-z][\w.]*?)?[ ._]*(?:(?P<first>\d{1,4})(?: *[-–] *(?P<last>\d{1,4}))?)?"
    r" *[=:] *(?P<weight>[-+]?(\d+\.?\d*|\.\d+))",
    re.I,
)


def group_of(name: LayerName) -> str:
    """The name's stack of blocks, or else `TEXT` or `OTHER`."""
    return name.block.stack if name.block else TEXT if name.text_encoder else OTHER


def layer_weights(text: str, names: Sequence[LayerName], file: Path) -> dict[LayerName, float]:
    """1 where no entry says otherwise. Of two entries for one block, the later counts."""
    weights = dict.fromkeys(names, 1.0)
    for entry in filter(None, (" ".join(part.split()) for part in re.split(r"[,;\n]", text))):
        match = _ENTRY.fullmatch(entry)
        if not match or not (match["stack"] or match["first"]):
            raise KilnError(
                f"The block weights for {file.name} hold {entry[:40]!r}: write blocks=weight, with a decimal point, "
                "such as 0-9=0.5, text=0."
            )
        within(f"The weight of {entry[:40]!r}", weight := float(match["weight"]), -MAX_STRENGTH, MAX_STRENGTH)
        group = _group(match["stack"] or "", names)
        chosen = [name for name in names if group_of(name) == group]
        if match["first"]:
            first, last = int(match["first"]), int(match["last"] or match["first"])
            chosen = [name for name in chosen if name.block and first <= name.block.number <= last]
        if not chosen:
            raise KilnError(
                f"{entry[:40]!r} in the block weights does not single out any layers of {file.name}: "
                f"choose from {describe_groups(names)}."
            )
        weights |= dict.fromkeys(chosen, weight)
    return weights


def _group(word: str, names: Sequence[LayerName]) -> str | None:
    """A stack may go by the start of its name, and the only stack by none."""
    word = word.replace(".", "_")
    if word.lower() in (TEXT, OTHER):
        return word.lower()
    stacks = {name.block.stack for name in names if name.block}
    fitting = [word] if word in stacks else [stack for stack in stacks if stack.lower().startswith(word.lower())]
    return fitting[0] if len(fitting) == 1 else None


def describe_groups(names: Sequence[LayerName]) -> str:
    numbers: dict[str, list[int]] = {}
    for name in names:
        numbers.setdefault(group_of(name), []).extend([name.block.number] if name.block else [])
    return ", ".join(f"{group} {min(own)}-{max(own)}" if own else group for group, own in numbers.items())
