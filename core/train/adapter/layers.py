"""Which of a model's layers a run adapts."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import KilnError
from ...settings.train import TrainSettings


@dataclass(frozen=True)
class Layer:
    """A linear layer that can be adapted."""

    path: str
    """In the network that is trained."""
    module: str
    """The host's name for it, with underscores for dots. Layers that the host fuses share one."""
    block: int
    kind: str
    """The part of `module` that follows the block's name."""
    shape: tuple[int, int]
    """Outputs, inputs."""
    part: int = 0
    """Its place among the rows of a fused module."""
    default: bool = True
    """Whether it is trained when no layers are named."""


def block_count(layers: Sequence[Layer]) -> int:
    return max(layer.block for layer in layers) + 1


def chosen_layers(layers: Sequence[Layer], settings: TrainSettings, title: str) -> list[Layer]:
    """They are chosen by the host's names, so the layers that it fuses go together."""
    kinds = list(dict.fromkeys(layer.kind for layer in layers))
    words = [word.strip().replace(".", "_") for word in settings.layers.split(",") if word.strip()]
    for word in words:
        if not any(word in kind for kind in kinds):
            raise KilnError(f"No layer of {title} has {word[:40]!r} in its name: use parts of {', '.join(kinds)}.")
    last = block_count(layers) - 1
    ranges = settings.block_ranges() or [range(last + 1)]
    if any(span[-1] > last for span in ranges):
        raise KilnError(f"blocks is {settings.blocks[:40]!r}, which this model lacks: give numbers from 0 to {last}.")

    def named(layer: Layer) -> bool:
        return any(word in layer.kind for word in words) if words else layer.default

    chosen = [layer for layer in layers if named(layer) and any(layer.block in span for span in ranges)]
    if not chosen:
        raise KilnError(f"Blocks {settings.blocks[:40]} of {title} hold none of these layers: choose other ones.")
    single = next((layer for layer in chosen if layer.shape[0] == 1), None)
    if single and settings.adapter == "dora":  # ComfyUI tells a DoRA's axis by comparing sizes.
        raise KilnError(
            f"{single.path} of {title} has one output, so ComfyUI would misread its DoRA: "
            "leave it out with layers, or choose lora."
        )
    return chosen
