"""The processes that `torchrun` started, and what they tell each other. Alone, every exchange returns at once.

Each exchange begins with `gather`. A rank that fails takes part in just one more `gather`, to say why, so the others
learn of it wherever they are and nobody is left waiting.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, distributed, nn

from ..devices import pick_device
from ..errors import KilnError, explained

_PATIENCE = timedelta(hours=6)
"""The others wait while one rank samples previews or finishes its share of a cache."""


@dataclass
class Ranks:
    rank: int = 0
    count: int = 1
    _stopped: bool = False
    """Every rank knows that the job is over."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any = None) -> list[Any]:
        """Every rank's JSON value, once all have come this far. Raises if one has failed or was cancelled."""
        if self.count == 1:
            return [value]
        messages = self._exchange({"value": value})
        for rank, message in enumerate(messages):
            if "value" not in message:
                self._stopped = True
                raise KilnError(f"Rank {rank} stopped: {message['error']}") if message["error"] else KeyboardInterrupt
        return [message["value"] for message in messages]

    def share(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The writer's tensors, for ranks that may not see its disk."""
        if self.count == 1:
            return tensors
        data = bytearray(safetensors.torch.save(tensors))
        size = self.gather(len(data))[0]
        data = data if self.is_main else bytearray(size)
        with self._connected():
            distributed.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0)
        return safetensors.torch.load(bytes(data))

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """In one message. A parameter that no rank has a gradient for stays without one."""
        if self.count == 1:
            return
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
        flat = flat if flat.is_cuda else flat.cpu()
        reached = zip(*self.gather([p.grad is not None for p in parameters]), strict=True)
        with self._connected():
            distributed.all_reduce(flat)
        for p, total, ranks in zip(parameters, flat.split([p.numel() for p in parameters]), reached, strict=True):
            p.grad = total.view_as(p).to(p.device) if any(ranks) else None

    def leave(self, error: BaseException | None) -> None:
        """Nobody exits before the writer has saved, as `torchrun` ends all ranks when one fails."""
        try:
            if error is None:
                self.gather()
            elif not self._stopped:
                with suppress(KilnError):
                    self._exchange(
                        {"error": None if isinstance(error, KeyboardInterrupt) else str(error) or repr(error)}
                    )
        finally:
            with suppress(KilnError):
                self._exchange({})

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        data = json.dumps(message).encode()
        with self._connected():
            longest = torch.tensor(len(data))
            distributed.all_reduce(longest, distributed.ReduceOp.MAX)
            own = torch.frombuffer(bytearray(data.ljust(int(longest))), dtype=torch.uint8)
            everyones = [torch.empty_like(own) for _ in range(self.count)]
            distributed.all_gather(everyones, own)
        return [json.loads(row.numpy().tobytes()) for row in everyones]

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._stopped = True
            raise KilnError(
                f"Rank {self.rank} lost contact with the others: check their logs, then run the same command again."
            ) from error


@contextmanager
def joined(device_name: str) -> Iterator[tuple[Ranks, torch.device]]:
    """This process's place and device. Under `torchrun` a GPU without a number is the local rank's."""
    device = pick_device(device_name)
    if not (distributed.is_available() and distributed.is_torchelastic_launched()):
        yield Ranks(), device
        return
    if device.type != "cpu" and device.index is None:
        device = pick_device(f"{device.type}:{distributed.get_node_local_rank()}")
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        # Imported later, by the optimizer, it keeps the group in default arguments. Its threads then abort the exit.
        import_module("torch.distributed.nn")
        nccl = device.type == "cuda" and distributed.is_nccl_available()
        distributed.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=_PATIENCE)
        stack.callback(distributed.destroy_process_group)
        ranks = Ranks(distributed.get_rank(), distributed.get_world_size())
        stack.push(lambda kind, error, trace: ranks.leave(error))
        with explained():
            yield ranks, device
