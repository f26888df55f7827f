"""A LoRA that is on only while training, so that a distilled model stays distilled.

It runs beside its layers. Merged, it could not be taken out of quantized weights again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.lora_convert
import torch
from torch import Tensor, nn
from torch.nn import functional

from ....core.errors import KilnError
from ....core.patching import as_forward, patched
from ....core.weights.checkpoint import Checkpoint
from .structure import linear_layers

Branches = dict[str, tuple[Tensor, Tensor]]
"""Down and scaled up, by the layer's path."""


@torch.inference_mode(False)
def read_branches(path: Path, model: Any, name: str) -> Branches:
    """Under any names that the stock loader knows. All of the file must apply."""
    file = Checkpoint.open(path)
    tensors = comfy.lora_convert.convert_lora({key: file.read(key) for key in file.tensors})
    patches = comfy.lora.load_lora(tensors, comfy.lora.model_lora_keys_unet(model, {}), log_missing=False)
    layers = {
        f"diffusion_model.{place}.weight": (place, layer) for place, layer in linear_layers(model.diffusion_model)
    }

    def refusal(cause: str) -> KilnError:
        return KilnError(f"The training adapter {path.name} {cause}: choose the one that was made for {name}.")

    parts: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    unused = set(tensors)
    for target, patch in patches.items():
        key, window, *conversion = target if isinstance(target, tuple) else (target, None)
        plain = getattr(patch, "name", "") == "lora" and all(extra is None for extra in patch.weights[3:])
        if not plain or conversion or key not in layers or (window and window[0]):
            raise refusal(f"changes {key} in another way than a plain LoRA of a linear layer")
        (up, down, alpha, *_), (place, layer) = patch.weights, layers[key]
        first, rows = window[1:] if window else (0, layer.out_features)
        if down.shape[1:] != (layer.in_features,) or up.shape != (rows, len(down)):
            raise refusal(f"has another size than {place}")
        scaled = up.float() * (1 if alpha is None else alpha / len(down))
        parts[place].append((down.float(), functional.pad(scaled, (0, 0, first, layer.out_features - first - rows))))
        unused -= patch.loaded_keys
    if unused or not parts:
        raise refusal(f"has {len(unused)} tensors that fit no layer, such as {min(unused, default='none')[:80]}")
    return {
        place: (torch.cat([down for down, _ in each]), torch.cat([up for _, up in each], dim=1))
        for place, each in parts.items()
    }


@contextmanager
def attached(branches: Branches, net: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    with ExitStack() as stack:
        for place, factors in branches.items():
            with torch.inference_mode(False):
                down, up = (factor.to(device, dtype) for factor in factors)
            layer = net.get_submodule(place)
            stack.enter_context(patched(layer, forward=as_forward(_branched, layer.forward, down, up)))
        yield


def _branched(base: Callable[[Tensor], Tensor], down: Tensor, up: Tensor, x: Tensor) -> Tensor:
    update = functional.linear(functional.linear(x.to(down.dtype), down), up)
    result = base(x)
    return result + update.to(result.dtype)
