"""The card's kernels, registered under PyTorch's CUDA dispatch key.

Everything above that key is PyTorch's own: autograd and its thread, autocast, inference mode, dispatch modes and
tensor subclasses. A kernel here runs the CPU's on the same memory, or at full size only works out the shapes.
"""

import warnings
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils.flop_counter import flop_registry

from . import cuda_only
from .memory import SMALL, bind, blank, block_of, fill_of, inner, placed, touched_bytes, with_values
from .native import shim

aten = torch.ops.aten

_HAVE_NO_CPU_KERNEL = ("_foreach_", "convolution", "copy_", "native_group_norm", "native_layer_norm")
"""PyTorch composes these of other operators, where CUDA has one kernel."""
_METADATA_ONLY = ("set_", "is_set_to")
_UNWRITTEN = ("empty", "empty_strided", "resize_")
_INDEXING = ("index", "_index_put_impl_")
_READS_BACK = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave")
_READS_BACK += ("_unique", "_unique2", "unique_dim", "unique_consecutive")
_ONLY_WRITES = ("copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_")
_GATHERS = ("index", "index_select", "gather")
_KEEP_ZERO = ("abs", "pow", "div", "sum", "mean", "max", "amax", "linalg_vector_norm", "copy_")
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def _mapped(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, item) for item in value])
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return value


def _tensors(value):
    found = []
    _mapped(found.append, value)
    return found


def _as_tensor(number):
    """PyTorch hands a Python kernel the 2 of `x & 2` as a number, and then refuses it where a tensor is due."""
    if type(number) not in _NUMBER_TYPES:
        return number
    tensor = torch.tensor(number, dtype=_NUMBER_TYPES[type(number)])
    shim().mark_as_number(tensor._cdata)
    return tensor


class _Shape(tuple):
    """A tensor without its memory, as a key or a remembered result."""

    @classmethod
    def of(cls, tensor):
        return cls((tuple(tensor.shape), tensor.stride(), tensor.dtype))


def _revived(value):
    if isinstance(value, _Shape):
        return torch.empty_strided(value[0], value[1], dtype=value[2], device="meta")
    return type(value)(map(_revived, value)) if isinstance(value, list | tuple) else value


@contextmanager
def _below_everything():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():  # noqa: SIM117
        with torch._C._AutoDispatchBelowADInplaceOrView():
            yield


class Kernel:
    def __init__(self, card, generator, operator, run=None):
        self.card, self.generator, self.operator = card, generator, operator
        self.name = operator.overloadpacket.__name__
        self.run = partial(cuda_only.KERNELS[operator], card) if operator in cuda_only.KERNELS else run or operator
        self.shapes = {}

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

    def _call(self, args, kwargs):
        args = [_as_tensor(value) if due else value for value, due in zip(args, self._takes_tensor, strict=False)]
        return self.run(*args, **kwargs)

    def __call__(self, *args, **kwargs):
        with _below_everything():
            if self.name == "copy_" and args[0].is_cuda != args[1].is_cuda:
                return self._transfer(*args, **kwargs)
            return self._launch(args, kwargs)

    def _transfer(self, target, source, non_blocking=False):
        if not target.numel() or target.is_meta:
            return target
        in_ram = source if target.is_cuda else target
        self.card.add(**{"up" if target.is_cuda else "down": target.nbytes})
        # From pageable RAM CUDA stages the bytes and returns. Into it, it has to wait.
        if not non_blocking or not (target.is_cuda or in_ram.is_pinned()):
            self.card.sync("copy to the card" if target.is_cuda else "copy from the card")
        if not inner(target).is_meta and not (self.card.full_size and target.numel() > SMALL):
            inner(target).copy_(with_values(source))
        return target

    def _launch(self, args, kwargs):
        written = [args[place] if place < len(args) else kwargs.get(name) for place, name in self._writes]
        inputs = _tensors((args, kwargs))
        reads_back = self._check_devices(args, inputs)
        result = self._compute(args, kwargs, inputs, _tensors(written), reads_back)
        if written:
            returns = len(self.operator._schema.returns)
            result = written[0] if returns == 1 else tuple(written[:returns]) or None
        if self.name not in _UNWRITTEN and self.name != "_local_scalar_dense":
            self._count(args, kwargs, inputs, _tensors(written), result)
        return result

    def _check_devices(self, args, inputs):
        """Also counts the operator's syncs, and tells whether the shape or type of its result depends on values."""
        indices = _tensors(args[1]) if self.name in _INDEXING else []
        if indices and not args[0].is_cuda:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        masked = any(index.dtype == torch.bool and index.is_cuda for index in indices)
        fills = self.name == "_index_put_impl_" and masked and args[2].is_cpu and args[2].numel() == len(indices) == 1
        for tensor in inputs:
            if tensor.is_cuda or fills:
                continue
            if any(tensor is index for index in indices):
                self.card.add(up=tensor.nbytes)
                self.card.sync("an index in RAM")
            elif tensor.ndim or (self.name.endswith("_") and tensor is args[0]):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self.name} got cuda:0 and {tensor.device}!"
                )
        if reads_back := self.name in _READS_BACK or (masked and not fills):
            self.card.sync("item" if self.name == "_local_scalar_dense" else self.name)
        return reads_back

    def _compute(self, args, kwargs, inputs, written, reads_back):
        card, result, fill = self.card, None, 1
        real = not card.full_size or reads_back
        if not real:
            result, targets = self._shapes(args, kwargs, written if self._resizes else [])
            real = all(tensor.numel() <= SMALL for tensor in (*inputs, *_tensors(result)))
        if real:
            values = {id(tensor): with_values(tensor) for tensor in inputs}
            result = self._run(*_mapped(lambda tensor: values[id(tensor)], (args, kwargs)))
            targets = [values[id(tensor)] for tensor in written]
        elif inputs:
            fill = self._fill(args, kwargs, inputs, _tensors(result))
            if self.name == "copy_" and 0 < args[0].nbytes == args[0].untyped_storage().nbytes():
                block_of(args[0]).fill = fill
        if not written:
            return _mapped(lambda tensor: placed(card, tensor, fill), result)
        for tensor, target in zip(written, targets, strict=True) if self._resizes else ():
            if tensor.shape != target.shape:
                self._resize(tensor, target)
        return None

    def _run(self, args, kwargs):
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("cpu")}
        if torch.Tag.nondeterministic_seeded not in self.operator.tags or "attention" in self.name:
            return self._call(args, kwargs)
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

    def _shapes(self, args, kwargs, resized):
        """The result on the meta device. Many meta kernels are slow Python, so it is remembered."""
        kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        if self.name in ("empty", "empty_strided"):
            return self.run(*args, **kwargs), []
        if self.name.startswith(("_fused_adam", "_fused_sgd", "_amp_foreach")):
            return None, []
        key = repr(_mapped(_Shape.of, (args, kwargs)))
        if key not in self.shapes:
            # A number in RAM stays there, where it does not decide the result's type.
            blanks = {id(x): blank(x) if x.is_cuda else x for x in _tensors((args, kwargs))}
            args, kwargs = _mapped(lambda tensor: blanks[id(tensor)], (args, kwargs))
            self.shapes[key] = _mapped(_Shape.of, (self._call(args, kwargs), [blanks[id(x)] for x in resized]))
        return _revived(self.shapes[key])

    def _fill(self, args, kwargs, inputs, outputs):
        """Blank tensors read as ones, are finite, and differ from each other by zero, so that trials pass."""
        source = inputs[self.name == "copy_"]
        if all(tensor.dtype != torch.bool for tensor in (source, *outputs)):
            if self.name == "sub":
                return int(len(inputs) < 2 or inputs[0].shape != inputs[1].shape)
            return int(self.name not in _KEEP_ZERO or fill_of(source) != 0)
        if torch.Tag.pointwise not in self.operator.tags:
            return int(fill_of(source) != 0)
        args, kwargs = _mapped(lambda x: torch.full((), fill_of(x), dtype=x.dtype), (args, kwargs))
        return int(bool(_tensors(self._call(args, kwargs))[0]))

    def _resize(self, tensor, target):
        if self.card.full_size and target.is_meta == (target.numel() <= SMALL):
            target = inner(placed(self.card, target))
        storage = target.untyped_storage()
        if storage.nbytes() > tensor.untyped_storage().nbytes():
            bind(self.card, tensor, storage)
        offset = tensor.storage_offset()
        aten.set_.source_Storage_storage_offset._op_dk(
            DispatchKey.CPU, tensor, tensor.untyped_storage(), offset, target.shape, target.stride()
        )
        if not target.is_meta and not block_of(tensor).blank:
            inner(tensor).copy_(target.clone())

    def _count(self, args, kwargs, inputs, written, result):
        outputs = written or _tensors(result)
        if outputs and not any(tensor.numel() for tensor in outputs):
            return
        unread = written if self.name in _ONLY_WRITES else _tensors(kwargs.get("out"))
        read = {id(x): touched_bytes(x) for x in inputs if x.is_cuda and not any(x is other for other in unread)}
        if self.name in _GATHERS:
            read[id(args[0])] = min(touched_bytes(args[0]), outputs[0].nbytes)
        traffic = sum(read.values()) + sum(map(touched_bytes, outputs))
        self.card.launch(self.name, traffic, self._flops(args, kwargs, result), inputs[0].itemsize if inputs else 4)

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
