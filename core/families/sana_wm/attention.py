"""Self-attention with carried state, over diffusers' layers. A bidirectional pass is one chunk with no past.

Each block has a main branch and a camera branch. Features are [batch, tokens, heads, size].
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....kernels.gdn.types import Chunk
from .layers import Adopted, KeyFilter
from .state import BranchState, Call, after_tail, tail_of

_FLASH_SIZES = (32, 64, 128, 256)
_EPS = 1e-6


class _TwoBranches(Adopted):
    def __init__(self, source: Any) -> None:
        super().__init__(source)
        del self.attn, self.cam_attn
        self.heads = source.heads

    @torch.compiler.disable  # In a graph the gate could check no scan, and all would take the plain reference.
    def forward(self, x: Tensor, HW: Call, **unused: Any) -> Tensor:
        main, camera = self._attend(x, HW)
        camera = self.out_proj_cam(HW.positions.camera_output(camera).flatten(2).to(x.dtype))
        gate = functional.silu(self.output_gate(x).float())
        return self.proj(((main.flatten(2) + camera) * gate).to(x.dtype))

    def _attend(self, x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _split(self, features: Tensor) -> Tensor:
        return features.unflatten(2, (self.heads, -1))


class GdnAttention(_TwoBranches):
    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.conv_k = KeyFilter(source.conv_k)
        self.conv_k_cam = KeyFilter(source.conv_k_cam)

    def _attend(self, x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        frames = x.unflatten(1, (call.positions.frames, -1))
        beta = self.beta_proj(frames).float().sigmoid().permute(0, 3, 1, 2)
        interval = functional.softplus(self.gate_proj(frames.mean(dim=2)).float() + self.dt_bias.float())
        decay = torch.exp(-self.A_log.float().exp() * interval).mT
        return self._main(x, beta, decay, call), self._camera(x, beta, decay, call)

    def _main(self, x: Tensor, beta: Tensor, decay: Tensor, call: Call) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=2)
        q = self._split(self.q_norm(q)).float().relu()
        k = self._keys(k, self.conv_k, self.k_norm, call.state.main, call, carry=True)
        features = (call.positions.rotated(q), call.positions.rotated(k), self._split(v).float(), q, k)
        q_rot, k_rot, v, q, k = (tensor.permute(0, 2, 3, 1) for tensor in features)
        return _scan(Chunk(q_rot, k_rot, v, beta, decay, q, k), call.state.main, call)

    def _camera(self, x: Tensor, beta: Tensor, decay: Tensor, call: Call) -> Tensor:
        state = call.state.camera
        carry = call.dialect.camera_key_tail
        q = self._split(self.q_norm_cam(self.q_proj_cam(x))).relu()
        k = self._keys(self.k_proj_cam(x), self.conv_k_cam, self.k_norm_cam, state, call, carry=carry)
        q, moved, v = _into_rays(q, k, self._split(self.v_proj_cam(x)), call, clamp=call.dialect.clamp_gdn)
        # Keys grow as the camera leaves the origin. The gate shrinks to match, or the recurrence would diverge.
        growth = (moved.norm(dim=3).clamp_min(_EPS) / k.norm(dim=3).clamp_min(_EPS)).square()
        growth = growth.unflatten(1, (call.positions.frames, -1)).mean(dim=2).mT.clamp_min(1)
        q, moved, v = (tensor.permute(0, 2, 3, 1) for tensor in (q, moved, v))
        return _scan(Chunk(q, moved, v, beta / growth[..., None], decay), state, call)

    def _keys(self, k: Tensor, conv: KeyFilter, norm: Any, state: BranchState, call: Call, *, carry: bool) -> Tensor:
        seen = after_tail(state.key_tail, k.unflatten(1, (call.positions.frames, -1)))
        if call.remember and carry:
            state.key_tail = tail_of(seen, conv.reach)
        k = self._split(norm(conv(seen, seen.shape[1] - call.positions.frames).flatten(1, 2)))
        return k.float().relu() * (k.shape[3] * seen.shape[2]) ** -0.5


class SoftmaxAttention(_TwoBranches):
    def _attend(self, x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        dtype = torch.bfloat16 if call.dialect.bf16_softmax and x.dtype == torch.float32 else x.dtype
        return self._main(x, call, dtype), self._camera(x, call, dtype)

    def _main(self, x: Tensor, call: Call, dtype: torch.dtype) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=2)
        q, k = (call.positions.rotated(self._split(tensor)).to(dtype) for tensor in (self.q_norm(q), self.k_norm(k)))
        v = self._split(v).to(dtype).contiguous()
        return _softmax(q, k, v, call.state.main, call, padded=call.dialect.padded_main_scale)

    def _camera(self, x: Tensor, call: Call, dtype: torch.dtype) -> Tensor:
        features = (self.q_norm_cam(self.q_proj_cam(x)), self.k_norm_cam(self.k_proj_cam(x)), self.v_proj_cam(x))
        q, k, v = map(self._split, features)
        q, k, v = (tensor.to(dtype) for tensor in _into_rays(q, k, v, call, clamp=call.dialect.clamp_softmax))
        return _softmax(q, k, v, call.state.camera, call, padded=call.dialect.padded_camera_scale)


def _into_rays(q: Tensor, k: Tensor, v: Tensor, call: Call, *, clamp: bool) -> list[Tensor]:
    moved = [call.positions.camera_query(q), call.positions.camera_key(k), call.positions.camera_key(v)]
    if not clamp:
        return moved
    return [after * (_rms(before) / _rms(after)).clamp_max(1) for before, after in zip((q, k, v), moved, strict=True)]


def _rms(features: Tensor) -> Tensor:
    return (features.float().square().mean(dim=3, keepdim=True) + _EPS).sqrt()


def _scan(chunk: Chunk, state: BranchState, call: Call) -> Tensor:
    output, after = call.scan(chunk, state.scan)
    if call.remember:
        state.scan = after
    return output.permute(0, 3, 1, 2).contiguous()


def _softmax(q: Tensor, k: Tensor, v: Tensor, state: BranchState, call: Call, *, padded: bool) -> Tensor:
    past = state.window
    size = q.shape[3]
    if call.remember:
        state.window = (*past[:1], (k, v))
    if past:
        k, v = (torch.cat(tensors, dim=1) for tensors in zip(*past, (k, v), strict=True))
    if padded and size not in _FLASH_SIZES:
        size = max(size, 128 if size < 128 else 256)
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, scale=size**-0.5).transpose(1, 2)
