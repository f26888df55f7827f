"""Reading, or stepping over, a native model's block stack for one call, without a copy of its forward."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...core.errors import KilnError


@dataclass(frozen=True)
class Layout:
    lists: tuple[str, ...]
    """The model's lists of blocks, in the order they run."""
    argument: str
    """The first block's name for the tokens, if they come by keyword."""
    head: str
    """The module that receives the last block's tokens."""


# By exact class: subclasses such as VACE add to the tokens between blocks.
_LAYOUTS = {
    "Anima": Layout(("blocks",), "x_B_T_H_W_D", "final_layer"),
    "HunyuanVideo": Layout(("double_blocks", "single_blocks"), "img", "final_layer"),
    "Flux": Layout(("double_blocks", "single_blocks"), "img", "final_layer"),
    "WanModel": Layout(("blocks",), "x", "head"),
    "QwenImageTransformer2DModel": Layout(("transformer_blocks",), "hidden_states", "norm_out"),
}


class MisfitError(Exception):
    """The held residual is not of this call's shape."""


def layout_of(net: nn.Module) -> Layout | None:
    layout = _LAYOUTS.get(type(net).__name__)
    known = layout and all(isinstance(getattr(net, name, None), nn.Module) for name in (*layout.lists, layout.head))
    return layout if known else None


@contextmanager
def watched(net: nn.Module, layout: Layout, on_residual: Callable[[Tensor], None]) -> Iterator[None]:
    """Reports the stack's output minus its input, if they have one shape."""
    inputs: list[Tensor] = []

    def at_first_block(block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        tokens = args[0] if args else kwargs.get(layout.argument)
        inputs.extend([] if tokens is None else [tokens.clone()])  # Some blocks overwrite their input.

    def at_head(head: nn.Module, args: tuple) -> None:
        if args and len(inputs) == 1 and args[0].shape == inputs[0].shape:
            on_residual(args[0] - inputs.pop())

    with (
        getattr(net, layout.lists[0])[0].register_forward_pre_hook(at_first_block, with_kwargs=True),
        getattr(net, layout.head).register_forward_pre_hook(at_head),
    ):
        yield


@contextmanager
def skipped(net: nn.Module, layout: Layout, residual: Tensor) -> Iterator[None]:
    """The model runs with no blocks, and its head receives the tokens plus `residual`."""

    def at_head(head: nn.Module, args: tuple) -> tuple:
        if args[0].shape != residual.shape:
            raise MisfitError
        return ((args[0] + residual).to(args[0].dtype), *args[1:])

    with ExitStack() as undo:
        for name in layout.lists:
            undo.callback(_put_back, net, name, getattr(net, name))
            setattr(net, name, nn.ModuleList())
        undo.enter_context(getattr(net, layout.head).register_forward_pre_hook(at_head))
        yield


def _put_back(net: nn.Module, name: str, blocks: nn.Module) -> None:
    try:
        setattr(net, name, blocks)
    except Exception as error:
        raise KilnError(f"The step cache could not give the model its {name} back: restart ComfyUI.") from error
