"""Which of a DiT's layers a run adapts."""

import re

from torch import nn

from ...errors import KilnError
from ...model.base import Family
from ...settings.train import TrainSettings
from ...weights.lora import host_modules

_IN_BLOCK = re.compile(r"\D*(\d+)_(.*)")


def chosen_layers(family: Family, dit: nn.Module, settings: TrainSettings) -> list[str]:
    """In the network's order. They are chosen by the host's names, so the layers that it fuses go together."""
    layers = [path for path, _ in dit.named_modules() if re.fullmatch(family.lora_layers, path)]
    modules = host_modules(layers, family.parts["dit"].lora_namings[0])
    places = {name: (int(match[1]), match[2]) for name in modules if (match := _IN_BLOCK.fullmatch(name))}
    kinds, last = list(dict.fromkeys(kind for _, kind in places.values())), max(block for block, _ in places.values())

    words = [word.strip().replace(".", "_") for word in settings.layers.split(",") if word.strip()]
    for word in words:
        if not any(word in kind for kind in kinds):
            raise KilnError(
                f"No layer of {family.title} has {word[:40]!r} in its name: use parts of {', '.join(kinds)}."
            )
    ranges = settings.block_ranges()
    if any(span[-1] > last for span in ranges):
        raise KilnError(f"blocks is {settings.blocks[:40]!r}, which this model lacks: give numbers from 0 to {last}.")
    chosen = {
        layer
        for name, (block, kind) in places.items()
        if any(word in kind for word in words or [""]) and (not ranges or any(block in span for span in ranges))
        for layer in modules[name]
    }
    return [layer for layer in layers if layer in chosen]
