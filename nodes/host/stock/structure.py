"""Finding the blocks and the linear layers of any of the host's networks, by their form alone."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from ....core.train.adapter.layers import Layer
from ....core.weights.lora import flat

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SIDE_STACK = re.compile(r"refiner|adapter|connector|embed|guidance_layer|fusion")
"""Short stacks that prepare the text, the noise level or the picture for the main one."""
_MODULATION = re.compile(r"mod(?!ule|el)|adaln|norm|emb", re.I)
_INNER_BLOCK = re.compile(r"^\w*blocks_\d+_")


def is_linear(module: Any) -> bool:
    """Quantized layers are no nn.Linear."""
    return hasattr(module, "in_features") and hasattr(module, "out_features") and not any(module.children())


def linear_layers(net: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    return ((path, module) for path, module in net.named_modules(prefix=prefix) if is_linear(module))


def blocks(net: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost members of lists that hold two layers or more: a DiT's blocks, and a UNet's too."""
    for name, child in net.named_children():
        layers = (module for module in child.modules() if is_linear(module) or isinstance(module, _CONVOLUTIONS))
        if isinstance(net, _LISTS) and not isinstance(child, _LISTS) and len(list(layers)) > 1:
            yield prefix + name, child
        else:
            yield from blocks(child, f"{prefix}{name}.")


def adaptable_layers(net: nn.Module, usual: str = "") -> list[Layer]:
    """Those of the main stacks. Modulation, and what the pattern `usual` misses, is trained only where it is named."""
    inside = [(prefix, list(linear_layers(block, prefix))) for prefix, block in blocks(net)]
    main = [(prefix, found) for prefix, found in inside if found and not _SIDE_STACK.search(prefix)]
    layers = []
    for number, (prefix, found) in enumerate(main):
        for path, layer in found:
            kind = _INNER_BLOCK.sub("", flat(path.removeprefix(f"{prefix}.")))
            shape = layer.out_features, layer.in_features
            default = bool(re.search(usual, kind)) and not _MODULATION.search(kind)
            layers.append(Layer(path, flat(path), number, kind, shape, default=default))
    return layers
