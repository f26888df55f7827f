"""The card's kernels, registered under PyTorch's CUDA dispatch key.

Everything above that key is PyTorch's own: autograd and its thread, autocast, inference mode, dispatch modes and
tensor subclasses. A kernel here runs the CPU's on the same memory, or at full size only works out the shapes.
"""

import warnings
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils.flop_counter import flop_registry

from . import cuda_only
from .memory import CPU, META, SMALL, Layout, block_of, fill_of, is_blank, moved, placed, touched_bytes, values_of
from .native import shim

aten = torch.ops.aten

_HAVE_NO_CPU_KERNEL = ("_foreach_", "convolution", "copy_", "native_group_norm", "native_layer_norm")
"""PyTorch composes these of other operators, where CUDA has one kernel."""
_METADATA_ONLY = ("set_", "is_set_to")
_NO_LAUNCH = ("empty", "empty_strided", "resize_", "_local_scalar_dense")
_INDEXING = ("index", "_index_put_impl_")
_READS_BACK = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave")
_READS_BACK += ("_unique", "_unique2", "unique_dim", "unique_consecutive")
_ONLY_WRITES = ("copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_")
_GATHERS = ("index", "index_select", "gather")
_KEEP_ZERO = ("abs", "pow", "div", "sum", "mean", "max", "amax", "linalg_vector_norm", "copy_")
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_ABOVE_THE_BACKEND = (
    DispatchKeySet(DispatchKey.AutogradFunctionality)
    | DispatchKeySet(DispatchKey.ADInplaceOrView)
    | DispatchKeySet(DispatchKey.AutocastCPU)
    | DispatchKeySet(DispatchKey.Python)
    | DispatchKeySet(DispatchKey.PythonTLSSnapshot)
)


def _mapped(function, value, kind=Tensor):
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(function, item, kind) for item in value])
    if isinstance(value, dict):
        return {key: _mapped(function, item, kind) for key, item in value.items()}
    return value


def _tensors(value):
    found = []
    _mapped(found.append, value)
    return found


def _signature(values, tensors):
    """All that decides a call's shapes and cost. Its tensors are added to `tensors`."""
    parts = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            parts += value.shape, value.stride(), value.dtype, value.is_cuda
        elif isinstance(value, (list, tuple)):
            parts.append(_signature(value, tensors))
        elif not isinstance(value, torch.Generator):
            parts += type(value), value
    return tuple(parts)


def _as_tensor(number):
    """PyTorch hands a Python kernel the 2 of `x & 2` as a number, and then refuses it where a tensor is due."""
    if type(number) not in _NUMBER_TYPES:
        return number
    tensor = torch.tensor(number, dtype=_NUMBER_TYPES[type(number)])
    shim().mark_as_number(tensor._cdata)
    return tensor


class _Plan(NamedTuple):
    """For the calls of one signature."""

    waits: list[tuple[str, int]]
    """Why the host waits, and for how many bytes to go up."""
    reads_back: bool
    """Whether the shape or type of the result depends on values."""
    result: Any = None
    """As `Layout`s. None if it is computed, and not only counted."""
    counts_only: bool = False
    is_condition: bool = False


class Kernel:
    def __init__(self, card, generator, operator, run=None):
        self.card, self.generator, self.operator = card, generator, operator
        self.name = operator.overloadpacket.__name__
        self.run = partial(cuda_only.KERNELS[operator], card) if operator in cuda_only.KERNELS else run or operator
        self._plans, self._costs = {}, {}

    @cached_property
    def _takes_tensor(self):
        """By position. Arithmetic takes numbers too."""
        strict = not torch._C._should_allow_numbers_as_tensors(self.name)
        return [strict and isinstance(argument.type, torch.TensorType) for argument in self.operator._schema.arguments]

    @cached_property
    def _writes(self):
        """Positions and names of the arguments that it writes to."""
        arguments = enumerate(self.operator._schema.arguments)
        return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]

    @cached_property
    def _resizes(self):
        return self.name == "resize_" or any(argument.is_out for argument in self.operator._schema.arguments)

    @cached_property
    def _is_random(self):
        return torch.Tag.nondeterministic_seeded in self.operator.tags and "attention" not in self.name

    def __call__(self, *args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(_ABOVE_THE_BACKEND), torch._C.DisableTorchFunction():
            if self.name == "copy_" and args[0].is_cuda != args[1].is_cuda:
                return self._transfer(*args, **kwargs)
            return self._launch(args, kwargs)

    def _transfer(self, target, source, non_blocking=False):
        if not target.numel() or target.is_meta:
            return target
        self.card.add(**{"up" if target.is_cuda else "down": target.nbytes})
        # From pageable RAM CUDA stages the bytes and returns. Into it, it has to wait.
        if not non_blocking or not (target.is_cuda or target.is_pinned()):
            self.card.sync("copy to the card" if target.is_cuda else "copy from the card")
        if not is_blank(target) and not (self.card.full_size and target.numel() > SMALL):
            values_of(target).copy_(values_of(source))
        return target

    def _launch(self, args, kwargs):
        card, inputs = self.card, []
        key = _signature((*args, *kwargs.values()), inputs), *kwargs, len(set(map(id, inputs)))
        key += card.full_size, card.capability, card.flash
        written = [args[place] if place < len(args) else kwargs.get(name) for place, name in self._writes]
        plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(args, kwargs, inputs, written))
        for why, size in plan.waits:
            card.add(up=size)
            card.sync(why)
        result = (self._pretend if plan.counts_only else self._compute)(plan, args, kwargs, inputs, written)
        if written:
            returns = len(self.operator._schema.returns)
            result = written[0] if returns == 1 else tuple(written[:returns]) or None
        if plan.reads_back or key not in self._costs:
            self._costs[key] = self._cost(args, kwargs, inputs, _tensors(written), result)
        if cost := self._costs[key]:
            card.launch(self.name, *cost)
        return result

    def _plan(self, args, kwargs, inputs, written):
        plan = self._check_devices(args, inputs)
        if plan.reads_back or not self.card.full_size:
            return plan
        result = self._on_meta(args, kwargs, written)
        outputs = _tensors(result)
        if all(tensor.numel() <= SMALL for tensor in (*inputs, *outputs)):
            return plan
        is_condition = any(tensor.dtype == torch.bool for tensor in (*inputs[self.name == "copy_" :][:1], *outputs))
        return plan._replace(result=_mapped(Layout.of, result), counts_only=True, is_condition=is_condition)

    def _check_devices(self, args, inputs):
        indices, waits = _tensors(args[1]) if self.name in _INDEXING else [], []
        if indices and not args[0].is_cuda:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        masked = any(index.dtype == torch.bool for index in indices)
        fills = self.name == "_index_put_impl_" and masked and args[2].is_cpu and args[2].numel() == len(indices) == 1
        for tensor in inputs:
            if tensor.is_cuda or (fills and tensor is args[2]):
                continue
            if any(tensor is index for index in indices):
                waits.append(("an index in RAM", tensor.nbytes))
            elif tensor.ndim or (self.name.endswith("_") and tensor is args[0]):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self.name} got cuda:0 and {tensor.device}!"
                )
        reads_back = self.name in _READS_BACK or (masked and not fills)
        if reads_back and not waits:
            waits.append(("item" if self.name == "_local_scalar_dense" else self.name, 0))
        return _Plan(waits, reads_back)

    def _call(self, args, kwargs, device=CPU):
        args = [_as_tensor(value) if due else value for value, due in zip(args, self._takes_tensor, strict=False)]
        return self.run(*args, **(kwargs | {"device": device} if "device" in kwargs else kwargs))

    def _compute(self, plan, args, kwargs, inputs, written):
        values = {id(tensor): values_of(tensor) for tensor in inputs}
        args, kwargs = _mapped(lambda tensor: values[id(tensor)], (args, kwargs))
        result = self._draw(args, kwargs) if self._is_random else self._call(args, kwargs)
        if not written:
            return _mapped(partial(placed, self.card), result)
        for tensor in _tensors(written) if self._resizes else ():
            if tensor.shape != values[id(tensor)].shape:
                self._resize(tensor, values[id(tensor)])
        return None

    def _draw(self, args, kwargs):
        generator = kwargs.pop("generator", None) or self.generator
        if generator.device.type != "cuda":
            raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{generator.device.type}'")
        before = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        try:
            return self._call(args, kwargs)
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(before)

    def _on_meta(self, args, kwargs, written):
        """The result, or for an operator that resizes what it writes to, that."""
        if self.name.startswith(("_fused_adam", "_fused_sgd", "_amp_foreach")) or (written and "foreach" in self.name):
            return None
        kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
        # A number in RAM stays there, where it does not decide the result's type.
        blanks = {id(x): Layout.of(x).empty(META) if x.is_cuda else x for x in _tensors((args, kwargs))}
        result = self._call(*_mapped(lambda tensor: blanks[id(tensor)], (args, kwargs)), META)
        return [blanks[id(tensor)] for tensor in _tensors(written)] if self._resizes else result

    def _pretend(self, plan, args, kwargs, inputs, written):
        if written and self.name != "copy_":
            for tensor, layout in zip(_tensors(written), plan.result, strict=True) if self._resizes else ():
                if tensor.shape != layout.shape:
                    self._resize(tensor, layout.empty(META) if layout.shape.numel() > SMALL else layout.empty(CPU))
            return None
        fill = self._fill(plan, args, kwargs, inputs) if inputs else 1
        if not written:
            return _mapped(lambda layout: layout.on(self.card, fill), plan.result, Layout)
        if args[0].nbytes == args[0].untyped_storage().nbytes():
            block_of(args[0]).fill = fill
        return None

    def _fill(self, plan, args, kwargs, inputs):
        """Blank tensors read as ones, are finite, and differ from each other by zero, so that trials pass."""
        source = inputs[self.name == "copy_"]
        if not plan.is_condition:
            if self.name == "sub":
                return int(len(inputs) < 2 or inputs[0].shape != inputs[1].shape)
            return int(self.name != "dist" and (self.name not in _KEEP_ZERO or fill_of(source) != 0))
        if torch.Tag.pointwise not in self.operator.tags:
            return int(fill_of(source) != 0)
        args, kwargs = _mapped(lambda x: torch.full((), fill_of(x), dtype=x.dtype), (args, kwargs))
        return int(bool(_tensors(self._call(args, kwargs))[0]))

    def _resize(self, tensor, target):
        """To the shape of `target`, which also holds the values if it had to grow."""
        grows = target.untyped_storage().nbytes() > tensor.untyped_storage().nbytes()
        if grows:
            moved(self.card, tensor, source=target)
        place = tensor.untyped_storage(), tensor.storage_offset(), target.shape, target.stride()
        aten.set_.source_Storage_storage_offset._op_dk(DispatchKey.CPU, tensor, *place)

    def _cost(self, args, kwargs, inputs, written, result):
        """The arguments of `Card.launch`, or None if nothing is launched."""
        outputs = written or _tensors(result)
        if self.name in _NO_LAUNCH or (outputs and not any(tensor.numel() for tensor in outputs)):
            return None
        unread = written if self.name in _ONLY_WRITES else _tensors(kwargs.get("out"))
        read = {id(x): touched_bytes(x) for x in inputs if x.is_cuda and not any(x is other for other in unread)}
        if self.name in _GATHERS:
            read[id(args[0])] = min(touched_bytes(args[0]), outputs[0].nbytes)
        traffic = sum(read.values()) + sum(map(touched_bytes, outputs))
        return traffic, self._flops(args, kwargs, result), inputs[0].itemsize if inputs else 4

    def _flops(self, args, kwargs, result):
        if self.name in ("_int_mm", "int8_product"):
            return 2 * result.numel() * args[0].shape[1]
        if self.name == "cudnn_convolution":
            return 2 * result.numel() * args[1].numel() // len(args[1])
        formula = flop_registry.get(getattr(aten, self.name.removesuffix("_"), None))
        return formula(*args, out_val=result) if formula else 0


def _operators():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        fused = name.startswith(_HAVE_NO_CPU_KERNEL) and not overload.endswith("out")
        if namespace == "aten" and (fused or has_kernel(full_name, "CPU")):
            yield getattr(getattr(aten, name), overload or "default")


def register(card, generator):
    """The kernels last as long as what this returns."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # A CUDA build has kernels of its own.
        for operator in {*_operators(), *cuda_only.KERNELS}:
            if operator.is_view or operator.overloadpacket.__name__ in _METADATA_ONLY:
                library.impl(operator, partial(operator._op_dk, DispatchKey.CPU), "CUDA")
            else:
                library.impl(operator, Kernel(card, generator, operator), "CUDA")
        library.impl("record_stream", lambda tensor, stream: None, "CUDA")
        for key in ("AutogradCUDA", "CUDA"):
            library.impl("scaled_dot_product_attention", partial(cuda_only.attention, card), key)
    return library
