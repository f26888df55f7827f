"""The two layers that look along time, with the previous chunk's frames to their left and zeros to their right."""

from typing import Any

import torch
from torch import Tensor, nn

from .state import Call, after_tail, tail_of

_TOKENS_AT_ONCE = 1 << 13
"""The feed-forward is six times as wide as the model inside, so a long video goes through it in pieces."""


class Adopted(nn.Module):
    """Takes over a diffusers module's layers and parameters under their own names, to run them differently."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        for name, layer in source.named_children():
            self.add_module(name, layer)
        for name, parameter in source.named_parameters(recurse=False):
            self.register_parameter(name, parameter)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)


class KeyFilter(Adopted):
    """A causal depthwise filter run forward and backward, with the tap that both share counted once."""

    @property
    def reach(self) -> int:
        return self.weight.shape[2] - 1

    def forward(self, keys: Tensor, skip: int) -> Tensor:
        """[batch, frames, tokens, width], of which the first `skip` frames are only looked at. The result is fp32."""
        taps = self.weight[:, 0].T.flip(0).float().contiguous()
        total = keys.shape[1]
        filtered = keys[:, skip:] * taps[0]
        for distance in range(1, min(self.reach, total - 1) + 1):
            first = max(skip, distance)
            filtered[:, first - skip :].addcmul_(keys[:, first - distance : total - distance], taps[distance])
            later = keys[:, skip + distance :]
            filtered[:, : later.shape[1]].addcmul_(later, taps[distance])
        return filtered


class FeedForward(Adopted):
    def forward(self, x: Tensor, HW: Call) -> Tensor:
        call = HW
        (batch, _, width) = x.shape
        frames, rows, columns = call.positions.frames, call.positions.height, call.positions.width
        pictures = x.reshape(-1, rows, columns, width).permute(0, 3, 1, 2)
        pieces = [self._within_frames(piece) for piece in pictures.split(max(1, _TOKENS_AT_ONCE // (rows * columns)))]
        mixed = torch.cat(pieces).view(batch, frames, -1, width)
        seen = after_tail(call.state.feed_tail, mixed)
        if call.remember:
            call.state.feed_tail = tail_of(seen, self.t_conv.padding[0])
        across = self.t_conv(seen.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return (mixed + across[:, -frames:]).flatten(1, 2)

    def _within_frames(self, pictures: Tensor) -> Tensor:
        value, gate = self.depth_conv(self.inverted_conv(pictures)).chunk(2, dim=1)
        return self.point_conv(value * self.glu_act(gate)).permute(0, 2, 3, 1).contiguous()
