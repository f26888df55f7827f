"""A CONDITIONING as a cache entry, and as the keywords of the host's `apply_model`."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import comfy.clip_vision
import comfy.conds
import comfy.sampler_helpers
import comfy.samplers
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ....core.cache.encoders import Tensors
from ....core.devices import uploaded
from ....core.errors import KilnError

CONTEXT = "context"
_OPTIONS = "options"
"""The CONDITIONING's dictionary, as JSON in a byte tensor. Its tensors lie beside it, under their paths in it."""
GIVEN = "given"
"""The same for what a start frame or references add to any caption's."""
_READ_ON_THE_CPU = (_OPTIONS, GIVEN, ".attention_mask", ".pooled_output")
"""Ends of names. Bringing these back from the device would wait for it."""

_SAMPLER_ONLY = {
    "hooks": "hooks",
    "control": "a ControlNet",
    "gligen": "GLIGEN",
    "area": "an area",
    "mask": "a mask",
    "start_percent": "a timestep range",
    "end_percent": "a timestep range",
}
"""The sampler acts on these around the model, so training would ignore them."""

Conds = dict[str, Any]
"""The host's COND objects for one item, by keyword."""


def to_entry(
    conditioning: Sequence[Any], source: str, dtype: torch.dtype | None = None, name: str = _OPTIONS
) -> Tensors:
    """`source` names it in a refusal. `dtype` is for the context, which the model would cast to it anyway."""
    if len(conditioning) != 1:
        raise KilnError(
            f"{source} combines {len(conditioning)} conditionings, and only the sampler can mix those: "
            "give one to each item, or join them with Conditioning (Concat)."
        )
    context, options = conditioning[0]
    for option, what in _SAMPLER_ONLY.items():
        if options.get(option) is not None:
            raise KilnError(f"{source} holds {what}, which cannot be trained with: remove the node that adds it.")
    tensors: Tensors = {}

    def stored(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            tensors[path] = value.detach().to("cpu", copy=True)
            return {"tensor": path}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            items = [stored(item, f"{path}.{place}") for place, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            return {"dict": [[key, stored(item, f"{path}.{key}")] for key, item in value.items()]}
        if isinstance(value, comfy.clip_vision.Output | SimpleNamespace):
            return {"object": stored(vars(value), path)}
        raise KilnError(
            f"{source} holds a {type(value).__name__} in {path.partition('.')[2]}, which cannot be cached: "
            "remove the node that adds it."
        )

    text = json.dumps(stored(options, name))
    if context is not None:
        tensors[CONTEXT] = context.detach().to("cpu", dtype or context.dtype, copy=True)
    return tensors | {name: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}


def on_device(entry: Tensors, device: torch.device) -> Tensors:
    return {name: x if name.endswith(_READ_ON_THE_CPU) else uploaded(x, device) for name, x in entry.items()}


def from_entry(entry: Tensors, defaults: Mapping[str, Any]) -> list[Any]:
    """With `defaults` for the options that it does not set. Its tensors are copies."""

    def value(stored: Any) -> Any:
        if isinstance(stored, list):
            return [value(item) for item in stored]
        if not isinstance(stored, dict):
            return stored
        ((kind, inner),) = stored.items()
        if kind == "tensor":
            return entry[inner].clone()
        if kind == "tuple":
            return tuple(value(inner))
        if kind == "dict":
            return {key: value(item) for key, item in inner}
        output = comfy.clip_vision.Output()
        vars(output).update(value(inner))
        return output

    options = dict(defaults)
    for name in filter(entry.__contains__, (_OPTIONS, GIVEN)):
        options |= value(json.loads(entry[name].cpu().numpy().tobytes()))
    context = entry[CONTEXT].to(torch.float32, copy=True) if CONTEXT in entry else None
    return [[context, options]]


@torch.no_grad()
def model_conds(model: Any, conditioning: list[Any], given: Tensor, mask: Tensor | None, shapes: list[Any]) -> Conds:
    """By the sampler's own steps. `given` is the latent that a sampler would start from: zero, but for masked parts."""
    conds = {"positive": comfy.sampler_helpers.convert_cond(conditioning)}
    noise = torch.zeros_like(given)
    (cond,) = comfy.samplers.process_conds(model, noise, conds, given.device, given, mask, 0, shapes)["positive"]
    found = {name: value.process_cond(batch_size=1, area=None) for name, value in cond["model_conds"].items()}
    for value in found.values():
        if not isinstance(value, comfy.conds.CONDConstant):  # The host would upload these too, but wait for each.
            value.cond = tree_map_only(Tensor, partial(uploaded, device=given.device), value.cond)
    return found


def can_batch(first: Conds, second: Conds) -> bool:
    """Only without padding, which changes most models' output."""
    return first.keys() == second.keys() and all(
        cond.size() == second[name].size() and cond.can_concat(second[name]) for name, cond in first.items()
    )


def keywords(rows: Sequence[Conds]) -> dict[str, Any]:
    first, *others = rows
    return {name: cond.concat([row[name] for row in others]) for name, cond in first.items()}
