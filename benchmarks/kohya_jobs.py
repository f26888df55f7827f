"""The jobs that both sides train on: their sizes, their one example and their random weights."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from kohya_peers import Caption, MusubiTuner, Peer, SdScripts
from torch import Tensor

from framekiln.core.families.hunyuan15.names import tencent
from framekiln.core.families.opening import open_model
from framekiln.core.weights.lora import flat
from framekiln.core.weights.naming import Naming

GIB = 2**30
RANK = 32


class Size(NamedTuple):
    frames: int
    height: int
    width: int


class Example(NamedTuple):
    latents: Tensor
    caption: Caption


@dataclass(frozen=True)
class Job:
    name: str
    peer: Peer
    tiny: str
    """Our tiny model of the family. Its VAE gives the latents' shape."""
    naming: Naming
    """From our keys to those of the peer's network."""
    depth: int
    size: Size
    cpu_size: Size
    """For timing without a GPU."""
    card_gb: int
    eight_bits: bool = False
    dtype: torch.dtype = torch.bfloat16

    def example(self) -> Example:
        tiny, generator = open_model(self.tiny), torch.Generator().manual_seed(0)
        shape = tiny.family.latent_shape(tiny.spec("vae"), *self.size)
        return Example(torch.randn(1, *shape, generator=generator), self.peer.caption(generator))

    def weightless_network(self) -> Any:
        """The peer's."""
        with init_empty_weights():
            return self.peer.network(self.depth)

    def lora_name(self, path: str) -> str:
        """The peer's name for the LoRA of our layer."""
        return "lora_unet_" + flat(self.naming(f"{path}.weight").key.removesuffix(".weight"))


JOBS = {
    "anima": Job(
        "anima",
        SdScripts(),
        "tiny-anima",
        open_model("tiny-anima").family.parts["dit"].lora_namings[0],
        depth=28,
        size=Size(1, 1024, 1024),
        cpu_size=Size(1, 512, 512),
        card_gb=16,
    ),
    "hunyuan": Job(
        "hunyuan",
        MusubiTuner(),
        "tiny-hunyuan15",
        tencent,
        depth=54,
        size=Size(33, 480, 848),
        cpu_size=Size(33, 240, 416),
        card_gb=24,
        eight_bits=True,
    ),
}


def random_weight(name: str, shape: Sequence[int], device: torch.device) -> Tensor:
    """It follows from the name and is made on the device, so no side reads a file or waits for the other's copy."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(*shape, generator=generator, device=device, dtype=torch.bfloat16)
    if values.ndim > 1:
        return values.mul_(values[0].numel() ** -0.5)
    return values.mul_(0.1) if name.endswith("bias") else values.mul_(0.1).add_(1)


def randomize_lora(factors: dict[str, Tensor]) -> None:
    """A LoRA starts with `up` at zero, where `down` has no gradient to compare."""
    for name, factor in factors.items():
        factor.detach().copy_(random_weight(name, factor.shape, factor.device)).mul_(0.25)
