"""A LoRA whose products are added straight into its layer's output, and into its input's gradient.

Plain autograd would write each out at full size and then add it, which doubles the memory traffic.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def can_add_in_place(x: Tensor) -> bool:
    """The compiler fuses the sums itself, and a function of ours could not save an inference tensor."""
    return not torch.compiler.is_compiling() and torch.is_grad_enabled() and not x.is_inference()


def with_lora(base: Callable[[Tensor], Tensor], x: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """`base` must give a new tensor, forward and backward. It goes last, where checkpointing can stop short of it."""
    passed, stand_in, narrow = _Fork.apply(x, down, up)
    return _Join.apply(base(passed), stand_in, narrow, up.detach())


class _Fork(torch.autograd.Function):
    """Saves all that backward needs. The update's stand-in takes no memory, and brings the output's gradient here."""

    @staticmethod
    def forward(context: Any, x: Tensor, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        passed, narrow = x.detach(), functional.linear(x, down).to(x.dtype)
        context.save_for_backward(x, down, up, narrow)
        context.mark_non_differentiable(narrow, *(() if x.requires_grad else (passed,)))
        context.set_materialize_grads(False)
        return passed, x.new_zeros(()).expand(*x.shape[:-1], len(up)), narrow

    @staticmethod
    def backward(context: Any, of_x: Tensor | None, of_output: Tensor, _: None) -> tuple[Tensor | None, Tensor, Tensor]:
        x, down, up, narrow = context.saved_tensors
        of_output = _rows(of_output)
        of_narrow = of_output @ up
        if context.needs_input_grad[0]:
            of_x = _added(torch.zeros_like(x) if of_x is None else of_x, of_narrow, down)
        return of_x, of_narrow.T @ _rows(x), of_output.T @ _rows(narrow)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor, stand_in: Tensor, narrow: Tensor, up: Tensor) -> Tensor:
        return _added(output.detach(), _rows(narrow), up.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return gradient, gradient, None, None


def _added(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    total = total.contiguous()
    total.view(-1, total.shape[-1]).addmm_(left.to(total.dtype), right.to(total.dtype))
    return total


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
