"""A fast path that has to prove itself against its reference, once for each kind of input."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


@dataclass(frozen=True)
class GateStatus:
    name: str
    how: str | None
    """How the fast path ran. None if it never did."""
    why_not: str | None
    """Why a call took the reference. None if none did."""


class Gate(Generic[Result]):
    """Calls `fast` for signatures on which it has agreed with `reference`, and `reference` otherwise.

    Both take and return tensors, plain values or tuples of them, and leave their arguments as they are.
    """

    def __init__(
        self,
        name: str,
        fast: Callable[..., Result],
        reference: Callable[..., Result],
        *,
        tolerance: float | None = None,
        obstacle: Callable[..., str | None] | None = None,
    ) -> None:
        """A value may be off by `tolerance` times the sum of its size and its tensor's mean size. None asks for the
        same bits. `obstacle` says why `fast` cannot take some arguments, which does not turn it off for others.
        """
        self.name = name
        self._fast, self._reference, self._tolerance, self._obstacle = fast, reference, tolerance, obstacle
        self._verified: set[Hashable] = set()
        self._failure: str | None = None
        self.start_run()

    def start_run(self) -> None:
        """Begin a new status. What has been verified or has failed stays so."""
        self._ran = False
        self._why_not: str | None = None

    @property
    def status(self) -> GateStatus:
        check = "bit for bit" if self._tolerance is None else f"to {self._tolerance:g}"
        return GateStatus(self.name, f"checked against its reference {check}" if self._ran else None, self._why_not)

    def __call__(self, *args: Any) -> Result:
        why_not = self._failure or (self._obstacle(*args) if self._obstacle is not None else None)
        if why_not is None:
            signature = (_describe(args), _arithmetic())
            if signature in self._verified:
                if (result := self._attempt(args)) is not None:
                    self._ran = True
                    return result
            elif _recording():
                why_not = "it was not yet checked when a graph was compiled or captured"
            else:
                return self._verify(signature, args)
        self._why_not = why_not or self._failure
        return self._reference(*args)

    def _attempt(self, args: tuple) -> Result | None:
        try:
            return self._fast(*args)
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2][:200]
            self._failure = f"it was turned off after a {type(error).__name__} ({cause})"
            return None

    def _verify(self, signature: Hashable, args: tuple) -> Result:
        expected = self._reference(*args)
        found = self._attempt(args)
        if not self._failure and not _agree(found, expected, self._tolerance):
            self._failure = "it was turned off after its result differed from its reference's"
        if found is None or self._failure:
            self._why_not = self._failure
            return expected
        if _finite(expected):  # Agreeing on NaN proves nothing about the arithmetic.
            self._verified.add(signature)
        self._ran = True
        return found  # Not `expected`: a seed has to give the same result on a model's first run as on its second.


def _recording() -> bool:
    return torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _describe(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return (
            tuple(value.shape),
            value.stride(),
            value.dtype,
            value.device,
            torch.is_autocast_enabled(value.device.type),
        )
    return tuple(_describe(item) for item in value) if isinstance(value, tuple) else value


@torch.compiler.assume_constant_result
def _arithmetic() -> str:
    """What fp32 matrix products round to."""
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):  # The older getter raises once this newer switch has been used.
        return f"{backends.cuda.matmul.fp32_precision} {backends.mkldnn.matmul.fp32_precision}"
    return torch.get_float32_matmul_precision()


def _finite(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_finite, value))
    return not isinstance(value, Tensor) or bool(value.isfinite().all())


def _agree(found: Any, expected: Any, tolerance: float | None) -> bool:
    if isinstance(expected, tuple):
        alike = isinstance(found, tuple) and len(found) == len(expected)
        return alike and all(_agree(*pair, tolerance) for pair in zip(found, expected, strict=True))
    if not isinstance(found, Tensor) or not isinstance(expected, Tensor):
        return type(found) is type(expected) and found == expected
    if (found.shape, found.dtype, found.device) != (expected.shape, expected.dtype, expected.device):
        return False
    if tolerance is None or not expected.is_floating_point():
        same = (found == expected) & (found.signbit() == expected.signbit())
        return bool((same | (found.isnan() & expected.isnan())).all())
    size = expected.abs().nan_to_num_(0, 0)
    allowed = size.add_(size.mean()).mul_(tolerance)
    return bool(torch.where(expected.isfinite(), (found - expected).abs_() <= allowed, ~found.isfinite()).all())
