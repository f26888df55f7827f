"""What the DiT is told about the camera, for any range of latent frames. Geometry is always fp32."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....settings.sana_wm import STRIDE


@dataclass(frozen=True)
class Track:
    """The camera over the latent grid, frame by frame."""

    poses: Tensor
    """[frames, 4, 4], relative to the first."""
    intrinsics: Tensor
    """[frames, 4]: fx, fy, cx and cy in latent cells."""
    height: int
    width: int

    def plucker(self, latents: range) -> Tensor:
        """[1, 48, latent frames, height, width]: the rays of the eight frames that end at each latent frame.

        The first latent frame takes the eight that start there.
        """
        from diffusers.pipelines.sana_wm.cam_utils import compute_raymap

        frames = [max(0, STRIDE * (latent - 1) + 1) + step for latent in latents for step in range(STRIDE)]
        rays = compute_raymap(self.intrinsics[frames], self.poses[frames], self.height, self.width)
        return rays.permute(0, 3, 1, 2).reshape(len(latents), -1, self.height, self.width).transpose(0, 1)[None]

    def world_to_ray(self, latents: range) -> Tensor:
        """[1, tokens, 4, 4]: for each token, the transform into a frame whose z axis is its ray."""
        from diffusers.models.transformers.transformer_sana_wm import ucm_unproject_grid, world_to_ray_mats

        frames = [STRIDE * latent for latent in latents]
        directions = ucm_unproject_grid(self.height, self.width, *self.intrinsics[frames].unbind(1), xi=0.0)
        return world_to_ray_mats(directions[None], self.poses[None, frames]).reshape(1, -1, 4, 4)


@dataclass(frozen=True)
class Positions:
    """Where each token of a chunk is, in the video and in the world. Features are [batch, tokens, heads, size]."""

    frames: int
    height: int
    width: int
    turns: Tensor
    camera_turns: Tensor
    """Complex rotations, [tokens, 1, pairs], for a whole head and for the camera branch's half of one."""
    world_to_ray: Tensor
    ray_to_world: Tensor

    @classmethod
    def of(cls, rope: Any, track: Track, latents: range, device: torch.device) -> "Positions":
        size = rope.attention_head_dim
        tables = rope.freqs.split(_pairs(size), dim=1)
        places = torch.cartesian_prod(torch.tensor(latents), torch.arange(track.height), torch.arange(track.width)).T

        def turns(size: int) -> Tensor:
            axes = zip(tables, places, _pairs(size), strict=True)
            return torch.cat([table[place, :pairs] for table, place, pairs in axes], dim=1)[:, None].to(device)

        into = track.world_to_ray(latents)
        back = into.clone()
        back[..., :3, :3] = into[..., :3, :3].mT
        back[..., :3, 3:] = -back[..., :3, :3] @ into[..., :3, 3:]
        return cls(
            len(latents), track.height, track.width, turns(size), turns(size // 2), into.to(device), back.to(device)
        )

    def rotated(self, features: Tensor) -> Tensor:
        return _rotate(features, self.turns)

    def camera_query(self, features: Tensor) -> Tensor:
        return _transform(features, self.world_to_ray.mT, self.camera_turns)

    def camera_key(self, features: Tensor) -> Tensor:
        """Also for values."""
        return _transform(features, self.ray_to_world, self.camera_turns)

    def camera_output(self, features: Tensor) -> Tensor:
        return _transform(features, self.world_to_ray, self.camera_turns.conj())


def _pairs(size: int) -> list[int]:
    """How many channel pairs turn with the frame, the row and the column."""
    return [size // 2 - 2 * (size // 6), size // 6, size // 6]


def _rotate(features: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(features.float().unflatten(3, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(3)


def _transform(features: Tensor, matrices: Tensor, turns: Tensor) -> Tensor:
    """Half of each head is moved as points of four coordinates, and half is rotated."""
    points, rest = features.float().chunk(2, dim=3)
    moved = points.reshape(*points.shape[:2], -1, 4) @ matrices.mT
    return torch.cat([moved.view(points.shape), _rotate(rest, turns)], dim=3)
