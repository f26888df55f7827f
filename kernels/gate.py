"""A fast path that has to prove itself against its reference, once for each kind of input."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")

_DIFFERED = "it was turned off after its result differed from its reference's"
_SAMPLED_ROWS = 256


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
        self._fast = fast
        self._reference = reference
        self._tolerance = tolerance
        self._obstacle = obstacle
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

    @property
    def failure(self) -> str | None:
        """Why the fast path is off for good."""
        return self._failure

    def __call__(self, *args: Any) -> Result:
        why_not = self._failure or (self._obstacle(*args) if self._obstacle is not None else None)
        if why_not is None:
            signature = self._signature(args)
            if signature in self._verified:
                try:
                    result = self._fast(*args)
                except Exception as error:
                    why_not = self._explain(error)
                else:
                    self._ran = True
                    return result
            elif _recording():
                why_not = "it was not yet checked when a graph was compiled or captured"
            else:
                return self._verify(signature, args)
        self._why_not = why_not
        return self._reference(*args)

    def _signature(self, args: tuple) -> Hashable:
        return _describe(args), _arithmetic()

    def _verify(self, signature: Hashable, args: tuple) -> Result:
        expected = self._reference(*args)
        try:
            found = self._fast(*args)
            agreed = _agree(found, expected, self._tolerance)
        except Exception as error:
            self._why_not = self._explain(error)
            return expected
        if not agreed:
            self._why_not = self._failure = _DIFFERED
            return expected
        if _finite(expected):  # Agreeing on NaN proves nothing about the arithmetic.
            self._verified.add(signature)
        self._ran = True
        return found  # Not `expected`: a seed has to give the same result on a model's first run as on its second.

    def _explain(self, error: Exception) -> str:
        """Any error turns the fast path off, but for a lack of memory, which the next call may not meet."""
        if _is_out_of_memory(error):
            return "it ran out of memory, so that call took the slower form"
        cause = str(error).strip().rpartition("\n")[2][:200]
        self._failure = f"it was turned off after a {type(error).__name__} ({cause})"
        return self._failure


class RowGate(Gate[Tensor]):
    """For a function that treats each row of its first argument alone, as a linear layer does its tokens.

    Another number of rows is not checked again, and the reference is asked for a sample, so it takes little memory.
    """

    def __init__(
        self, name: str, fast: Callable[..., Tensor], reference: Callable[..., Tensor], *, tolerance: float, long: int
    ) -> None:
        """A row may be off by `tolerance` times its norm. From `long` rows on, `fast` runs other code."""
        super().__init__(name, fast, reference, tolerance=tolerance)
        self._long = long

    def _signature(self, args: tuple) -> Hashable:
        x = args[0]
        others = (None if other is None else (other.shape, other.dtype) for other in args[1:])
        return len(x) >= self._long, x.shape[1:], x.dtype, x.device, *others

    def _verify(self, signature: Hashable, args: tuple) -> Tensor:
        x, count = args[0], min(len(args[0]), _SAMPLED_ROWS)
        rows = torch.arange(count, device=x.device) * (len(x) - 1) // max(count - 1, 1)
        expected = self._reference(x[rows], *args[1:])
        try:
            found = self._fast(*args)
            alike = (len(found), found.shape[1:], found.dtype) == (len(x), expected.shape[1:], expected.dtype)
            agreed = alike and self._rows_agree(found[rows].double(), expected.double())
        except Exception as error:
            self._why_not = self._explain(error)
            return self._reference(*args)
        if not agreed:
            self._why_not = self._failure = _DIFFERED
            return self._reference(*args)
        if _finite(expected) and x[rows].any():  # Agreeing on zeros proves as little as agreeing on NaN.
            self._verified.add(signature)
        self._ran = True
        return found

    def _rows_agree(self, found: Tensor, expected: Tensor) -> bool:
        """A row that has overflowed, as under a loss scale, says nothing."""
        assert self._tolerance is not None
        size = expected.norm(dim=1)
        return bool((((found - expected).norm(dim=1) <= self._tolerance * size) | ~size.isfinite()).all())


def _is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator, the CUDA runtime and Triton raise a plain RuntimeError."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(phrase in str(error) for phrase in phrases)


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
