"""Giving a model its start frame or its references, by calling the host's own nodes."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ....core.cache.encoders import Given
from ....core.errors import KilnError, brief
from .recipes import HostNode

if TYPE_CHECKING:
    from .model import StockModel

NO_TEXT: list[Any] = [[None, {}]]
"""A CONDITIONING that gathers what the nodes add."""


def reads_prompt(nodes: Sequence[HostNode]) -> bool:
    """Whether they encode the text themselves, with the pictures."""
    return any("prompt" in _inputs(node) for node in nodes)


def with_pictures(
    stock: "StockModel", given: Given, conditioning: list[Any], prompt: str = ""
) -> tuple[list[Any], Any]:
    """Returns the CONDITIONING, and the LATENT if that holds a part of the result."""
    recipe = stock.recipe
    references = [pixels.float() / 255 for pixels in given.references]
    start = None if given.start is None else given.start.float() / 255
    offered: dict[str, Any] = {
        "clip": stock.clip,
        "vae": stock.vae,
        "prompt": prompt,
        "width": given.width,
        "height": given.height,
        "length": given.frames,
        "batch_size": 1,
    }
    calls: list[tuple[HostNode, dict[str, Any]]] = []
    if start is not None:
        pictures = dict.fromkeys(("start_image", "first_frame", "image"), start)
        if recipe.vision_crop:
            pictures["clip_vision_output"] = stock.clip_vision.encode_image(start, recipe.vision_crop == "center")
        calls += [(node, pictures) for node in recipe.start]
    for node in recipe.edit if references else ():
        calls += [(node, inputs) for inputs in _reference_inputs(stock, node, references)]

    masked = None
    for node, pictures in calls:
        values = offered | pictures | dict.fromkeys(("positive", "negative", "conditioning"), conditioning)
        outputs = _execute(node)(**{name: values[name] for name in _inputs(node) if name in values}, **node.inputs).args
        conditioning = next((output for output in outputs if isinstance(output, list)), conditioning)
        masked = next((output for output in outputs if isinstance(output, dict) and "noise_mask" in output), masked)
    return conditioning, masked


def _reference_inputs(stock: "StockModel", node: HostNode, references: list[Tensor]) -> list[dict[str, Any]]:
    """One call takes all the pictures, or each call takes one latent."""
    if "latent" in _inputs(node):
        return [{"latent": {"samples": stock.vae.encode(picture)}} for picture in references]
    return [{"image": references[0], **{f"image{number}": each for number, each in enumerate(references, 1)}}]


def _inputs(node: HostNode) -> list[str]:
    return list(inspect.signature(_execute(node)).parameters)


def _execute(node: HostNode) -> Callable[..., Any]:
    return _imported(node.module, node.name)


@cache
def _imported(module: str, name: str) -> Callable[..., Any]:
    try:
        return getattr(importlib.import_module(f"comfy_extras.{module}"), name).execute
    except (ImportError, AttributeError) as error:
        raise KilnError(
            f"ComfyUI's node {name} could not be loaded ({brief(error)}): update ComfyUI, or use Cache from Graph."
        ) from error
