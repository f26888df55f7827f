"""One call of SANA-WM's DiT, on a whole video or on a chunk with carried state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ....kernels.gdn.reference import plain
from ....kernels.gdn.scan import GdnScan
from ...model.base import AroundBlocks, Loaded, run_blocks
from ...report import Report
from ...settings.sana_wm import Dialect
from ..shared import padded
from .attention import GdnAttention, SoftmaxAttention
from .camera.rays import Positions, Track
from .layers import FeedForward
from .state import BlockState, Call


def build_dit(config: Mapping[str, Any]) -> nn.Module:
    """diffusers' network and parameter names, with layers that can carry state. `Dit` calls it, not its `forward`."""
    from diffusers import SanaWMTransformer3DModel

    dit = SanaWMTransformer3DModel.from_config(dict(config))
    for block in dit.blocks:
        block.attn = (GdnAttention if hasattr(block.attn, "conv_k") else SoftmaxAttention)(block.attn)
        block.mlp = FeedForward(block.mlp)
    dit.gdn_scan = GdnScan()
    return dit


@dataclass(frozen=True)
class View:
    """What the camera adds to a chunk, whatever the step."""

    positions: Positions
    rays: Tensor


class Dit:
    """The DiT for one run. Latents are fp32 [batch, channels, frames, height, width] in model space."""

    @torch.no_grad()
    def __init__(self, loaded: Loaded, texts: Sequence[Tensor], dialect: Dialect) -> None:
        """Takes an encoded text for each batch row."""
        self._net = loaded.nets["dit"]
        self._loaded = loaded
        self._dialect = dialect
        text, mask = padded(texts, loaded.device, loaded.dtype)
        self._text = self._net.attention_y_norm(self._net.y_embedder(text))
        self._mask = mask if len({len(row) for row in texts}) > 1 else None
        self._scan = plain if loaded.reference else self._net.gdn_scan
        self._net.gdn_scan.start_run()

    def empty_state(self) -> list[BlockState]:
        return [BlockState() for _ in self._net.blocks]

    @torch.no_grad()
    def view(self, track: Track, latents: range) -> View:
        device = self._loaded.device
        dtype = self._loaded.dtype
        rays = self._net.plucker_embedder(track.plucker(latents).to(device, dtype)).contiguous()
        return View(Positions.of(self._net.rope, track, latents, device), rays)

    @torch.no_grad()
    def __call__(
        self,
        latent: Tensor,
        timesteps: Tensor,
        view: View,
        state: Sequence[BlockState] | None = None,
        *,
        remember: bool = False,
        around: AroundBlocks = run_blocks,
    ) -> Tensor:
        """The velocity. `timesteps` holds one in 0..1000 for each frame. `remember` writes this chunk into `state`."""
        net = self._net
        dtype = self._loaded.dtype
        # Whole numbers, as in training, and fp32 up to their sinusoids: bf16 would turn 889 into 888.
        time = net.t_embedder(net.time_proj(timesteps.float().trunc().to(latent.device)).to(dtype))
        time = time.expand(len(latent), 1, -1, -1)
        modulation = net.t_block(time)

        def blocks(tokens: Tensor) -> Tensor:
            for block, own in zip(net.blocks, state or self.empty_state(), strict=True):
                call = Call(view.positions, self._dialect, self._scan, own, remember)
                tokens = block(tokens, self._text, modulation, self._mask, call, plucker_emb=view.rays)
            return tokens

        velocity = net.final_layer(around(net.x_embedder(latent.to(dtype)).contiguous(), blocks), time)
        return velocity.mT.reshape(latent.shape).float()

    def report(self, report: Report) -> None:
        """Which form of the scan has served this run so far."""
        if self._loaded.reference:
            report.not_engaged["fast GDN scans"] = "the speed tier is off, so the plain reference ran"
            return
        for status in self._net.gdn_scan.statuses():
            if status.how:
                report.engaged[status.name] = status.how
            if status.why_not:
                report.not_engaged[status.name] = status.why_not
