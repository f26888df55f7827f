"""`torch.cuda` and `torch.accelerator`, answered by the card."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from .native import shim


class _Context(nullcontext):
    """A class, as libraries test for instances of `torch.cuda.device`."""

    def __init__(self, *args, **kwargs):
        super().__init__()


def _queues(card):
    """Work is done at once, in the order of the calls, so a race between streams cannot show."""

    class Event:
        def __init__(self, *args, **kwargs):
            self.time = None

        def record(self, stream=None):
            self.time = card.clock

        def wait(self, stream=None):
            pass

        def query(self):
            return True

        def synchronize(self):
            card.sync("event")

        def elapsed_time(self, end):
            return 1000 * (end.time - self.time)

    class Stream(_Context):
        device = torch.device("cuda", 0)
        cuda_stream = 0

        def is_capturing(self):
            return False

        def wait_stream(self, stream):
            pass

        def wait_event(self, event):
            pass

        def record_event(self, event=None):
            event = event or Event()
            event.record(self)
            return event

        def query(self):
            return True

        def synchronize(self):
            card.sync("stream")

    return Event, Stream


def _answers(card, generator):
    def fixed(value):
        return lambda *args, **kwargs: value

    def properties(device=None):
        major, minor = card.capability
        return SimpleNamespace(
            name=card.name, major=major, minor=minor, total_memory=card.total, multi_processor_count=28
        )

    def statistics(device=None):
        now = {"current": card.used, "peak": card.peak}
        return {f"{kind}_bytes.all.{when}": now[when] for kind in ("allocated", "active", "reserved") for when in now}

    event, stream = _queues(card)
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: shim().register_pinned(address, size),
        cudaHostUnregister=shim().unregister_pinned,
        cudaError=SimpleNamespace(success=0),
    )
    return {
        **dict.fromkeys(("is_available", "is_initialized"), fixed(True)),
        **dict.fromkeys(("_lazy_init", "init", "empty_cache", "ipc_collect"), fixed(None)),
        **dict.fromkeys(("set_device", "set_device_index", "set_stream"), fixed(None)),
        **dict.fromkeys(
            (
                "current_device",
                "current_device_index",
            ),
            fixed(0),
        ),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), fixed(0)),
        **dict.fromkeys(("current_stream", "default_stream"), fixed(stream())),
        **dict.fromkeys(("device", "device_index", "stream"), _Context),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda device=None: card.used),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda device=None: card.peak),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), lambda device=None: (card.free, card.total)),
        "Event": event,
        "Stream": stream,
        "cudart": fixed(runtime),
        "default_generators": (generator,),
        "device_count": fixed(1),
        "empty_host_cache": shim().release_idle_pinned,
        "get_allocator_backend": fixed("native"),
        "get_device_name": lambda device=None: card.name,
        "get_device_properties": properties,
        "get_per_process_memory_fraction": lambda device=None: card.fraction,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card.capability >= (8, 0),
        "is_current_stream_capturing": fixed(False),
        "memory_stats": statistics,
        "memory_summary": lambda *args, **kwargs: str(card),
        "reset_peak_memory_stats": lambda device=None: setattr(card, "peak", card.used),
        "set_per_process_memory_fraction": lambda fraction, device=None: setattr(card, "fraction", fraction),
        "synchronize": lambda device=None: card.sync("synchronize"),
    }


def answer_for(card, generator):
    for name, answer in _answers(card, generator).items():
        for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator):
            if hasattr(module, name):
                setattr(module, name, answer)
    torch.cuda._initialized = True
    torch.cuda.get_device_capability = lambda device=None: card.capability
    torch.version.cuda = torch.version.cuda or "12.8"
    torch._C._host_emptyCache = shim().release_idle_pinned
    torch.backends.cuda.is_flash_attention_available = lambda: card.flash
    torch.backends.cudnn.is_available = lambda: True
    torch.backends.cudnn.version = lambda: 91900
    torch.Tensor.record_stream = lambda tensor, stream: None
    # PyTorch copies a storage with the device's allocator, and the card has none.
    copy = torch.Tensor.__deepcopy__
    torch.Tensor.__deepcopy__ = lambda tensor, memo: (
        tensor.detach().clone().requires_grad_(tensor.requires_grad) if tensor.is_cuda else copy(tensor, memo)
    )
