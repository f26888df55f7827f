"""SANA-WM's GDN scan and a whole block beside diffusers', and streaming's cost early and late in a walk."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import harness
import torch
from diffusers import SanaWMTransformer3DModel
from diffusers.models.transformers import transformer_sana_wm as peer
from torch import Tensor

from framekiln.core.families.sana_wm.camera.path import CameraPath
from framekiln.core.families.sana_wm.camera.rays import Positions, Track
from framekiln.core.families.sana_wm.denoiser import Dit, build_dit
from framekiln.core.families.sana_wm.state import BlockState, Call
from framekiln.core.families.sana_wm.streaming import Stream
from framekiln.core.model.base import Loaded
from framekiln.core.settings.sana_wm import CHUNK, DIALECTS, STRIDE, chunks
from framekiln.kernels.gdn.scan import GdnScan
from framekiln.kernels.gdn.types import EPS, Chunk

DEVICE = harness.DEVICE
HEADS, SIZE, FRAMES, ROWS, COLUMNS = 20, 112, 4, 22, 40
TOKENS = ROWS * COLUMNS
EARLY, LATE = 3, 30


def compare(ours: Callable[[], Tensor], theirs: Callable[[], Tensor], rounds: int, limit: float) -> dict[str, float]:
    """The check of agreement is also the warm-up, and the call on which the gates verify."""
    error = harness.relative_error(ours(), theirs())
    if not error <= limit:
        raise SystemExit(f"Ours differs from diffusers' by {error:.2g}, more than {limit:g}.")
    return {"error": error, **harness.interleaved({"ours": ours, "theirs": theirs}, rounds, warmup=0)}


def track(latent_frames: int, rows: int, columns: int) -> Track:
    poses = CameraPath.from_actions(f"lw-{STRIDE * (latent_frames - 1)}").relative()
    intrinsics = torch.tensor([0.7 * columns, 0.7 * columns, columns / 2, rows / 2])
    return Track(poses, intrinsics.expand(len(poses), 4), rows, columns)


def diffusers_scan(chunk: Chunk) -> Tensor:
    """diffusers' function in both directions, fed as its attention module feeds it. Neither side rotates."""

    def by_frame(features: Tensor, reorder: Callable[[Tensor], Tensor]) -> Tensor:
        return reorder(features.unflatten(3, (FRAMES, TOKENS)).transpose(2, 3)).transpose(2, 3).flatten(3)

    def backward(features: Any) -> Tensor:
        return by_frame(features, lambda frames: frames.flip(2))

    def behind(features: Any) -> Tensor:
        return by_frame(features, peer.flip_and_shift)

    q_rot, k_rot, v, beta, decay, q, k = chunk
    numerator, denominator = peer.torch_chunk_sana_gdn(q, k, v, q_rot, k_rot, beta, decay, return_components=True)
    features = (backward(q), behind(k), behind(v), backward(q_rot), behind(k_rot))
    gates = (peer.flip_and_shift(beta), peer.flip_and_shift(decay, shift_val=1.0))
    reverse = peer.torch_chunk_sana_gdn(*features, *gates, return_components=True)
    reverse_numerator, reverse_denominator = (
        part.unflatten(3, (FRAMES, TOKENS)).flip(3).flatten(3) for part in reverse
    )
    return (numerator + reverse_numerator) / (denominator + reverse_denominator + EPS)


def scan_figures(rounds: int) -> dict[str, Any]:
    """The main scan, both directions, in fp32 and in the memory layout that the model gives it."""
    q, k, v = torch.randn(3, 1, FRAMES * TOKENS, HEADS, SIZE, device=DEVICE)
    q, k = q.relu(), k.relu() * (SIZE * TOKENS) ** -0.5
    rope = peer.SanaWMRotaryPosEmbed(SIZE, (1, 1, 1), 1024)
    positions = Positions.of(rope, track(FRAMES, ROWS, COLUMNS), range(FRAMES), DEVICE)
    q_rot, k_rot, v, q, k = (x.permute(0, 2, 3, 1) for x in (positions.rotated(q), positions.rotated(k), v, q, k))
    beta = torch.rand(1, FRAMES, TOKENS, HEADS, device=DEVICE).permute(0, 3, 1, 2)
    chunk, scan = Chunk(q_rot, k_rot, v, beta, torch.rand(1, HEADS, FRAMES, device=DEVICE), q, k), GdnScan()
    cases = (lambda: scan(chunk).output, lambda: diffusers_scan(chunk))
    result = compare(*cases, rounds, 1e-5)
    ours, theirs = map(harness.peak_bytes, cases)
    return {
        "speedup": result["theirs"] / result["ours"],
        "memory_ratio": ours / theirs,
        "scan": scan.statuses()[-1].name,
        "scan_error": result["error"],
        "scan_seconds": result["ours"],
        "diffusers_scan_seconds": result["theirs"],
        "scan_bytes": ours,
        "diffusers_scan_bytes": theirs,
    }


def block_figures(rounds: int) -> dict[str, float]:
    """One GDN block of the published width, with the same random weights on both sides."""
    dtype, width = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32, HEADS * SIZE
    stock = SanaWMTransformer3DModel(num_layers=1)
    net: Any = build_dit({"num_layers": 1})
    theirs, ours = (model.blocks[0].to(DEVICE, dtype) for model in (stock, net))
    ours.load_state_dict(
        {key: value for key, value in theirs.state_dict().items() if "recall_gate" not in key}, assign=True
    )
    for conv in (theirs.attn.conv_k, theirs.attn.conv_k_cam):
        conv.weight.uniform_(-0.5, 0.5)  # It starts as zero, which would leave the scans nothing to do.

    def normal(*shape: int) -> Tensor:
        return torch.randn(1, *shape, device=DEVICE, dtype=dtype)

    x, rays = normal(FRAMES * TOKENS, width), normal(FRAMES * TOKENS, width)
    inputs = (x, normal(300, width), normal(1, FRAMES, 6 * width), None)
    camera, grid = track(FRAMES, ROWS, COLUMNS), (FRAMES, ROWS, COLUMNS)
    positions = Positions.of(net.rope, camera, range(FRAMES), DEVICE)
    call = Call(positions, DIALECTS["bidirectional"]["diffusers"], net.gdn_scan, BlockState())
    conditions = torch.cat([camera.poses.flatten(1), camera.intrinsics], dim=1)[None, ::STRIDE].to(DEVICE)
    rope = stock.rope(grid, DEVICE)
    *matrices, camera_rope = peer._prepare_ucpe_ray_transforms(SIZE, conditions, grid, (1, 1, 1), rope)
    transforms = (*(matrix.to(dtype) for matrix in matrices), camera_rope)
    result = compare(
        lambda: ours(*inputs, call, plucker_emb=rays),
        lambda: theirs(*inputs, grid, rope, None, conditions, transforms, rays),
        rounds,
        1e-5 if dtype == torch.float32 else 2e-2,
    )
    return {
        "block_speedup": result["theirs"] / result["ours"],
        "block_error": result["error"],
        "block_seconds": result["ours"],
        "diffusers_block_seconds": result["theirs"],
    }


def chunk_figures(rounds: int) -> dict[str, float]:
    """A narrow DiT walks 31 chunks. Chunks 3 and 30 are then replayed in turn, each from the state before it."""
    config = {"in_channels": 16, "num_layers": 4, "hidden_size": 2 * SIZE, "num_attention_heads": 2}
    net = build_dit(config | {"caption_channels": 32}).to(DEVICE)
    for name, parameter in net.named_parameters():
        if "conv_k" in name:
            parameter.uniform_(-0.5, 0.5)
    dit = Dit(Loaded({"dit": net}, DEVICE, torch.float32), [torch.randn(20, 32)], DIALECTS["streaming"]["nvlabs"])
    count, rows, columns = 1 + CHUNK * (LATE + 1), 6, 10
    walk, noise = Stream(dit, track(count, rows, columns)), torch.randn(1, 16, count, rows, columns, device=DEVICE)

    def replay(before: Stream, latent: Tensor) -> Callable[[], Tensor]:
        copies = [copy.copy(before) for _ in range(rounds + 1)]
        for each in copies:
            each.state = copy.deepcopy(before.state)
        return lambda: copies.pop().advance(latent)

    cases, figures = {}, {}
    for index, span in enumerate(chunks(count)):
        latent = noise[:, :, span.start : span.stop]
        if index in (EARLY, LATE):
            cases[f"chunk_{index}_seconds"] = replay(walk, latent)
        walk.advance(latent)
        if index in (EARLY, LATE):
            figures[f"chunk_{index}_state_bytes"] = walk.nbytes
    return harness.interleaved(cases, rounds) | figures


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="timed runs of each case; a third as many for the block")
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    harness.finish(**scan_figures(rounds), **block_figures(max(1, rounds // 3)), **chunk_figures(rounds))


if __name__ == "__main__":
    main()
