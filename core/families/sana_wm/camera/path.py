"""A camera path: a pose for every frame, and a field of view."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....settings.world import CameraSettings
from .actions import poses_from_actions
from .pose_files import read_poses


@dataclass(frozen=True, eq=False)
class CameraPath:
    poses: Tensor
    """[frames, 4, 4], camera to world, with x to the right, y down and z ahead."""
    fov: float = CameraSettings.fov
    """Degrees from the left edge of the start picture to its right edge, before it is cropped."""

    def __post_init__(self) -> None:
        CameraSettings(self.fov)

    @classmethod
    def from_actions(cls, text: str, fov: float = CameraSettings.fov, **keyboard: Any) -> "CameraPath":
        """`keyboard` is the rest of `CameraSettings`."""
        return cls(poses_from_actions(text, CameraSettings(fov, **keyboard)), fov)

    @classmethod
    def from_file(cls, path: Path, fov: float = CameraSettings.fov) -> "CameraPath":
        return cls(read_poses(path), fov)

    def __len__(self) -> int:
        return len(self.poses)

    def relative(self) -> Tensor:
        """The poses as the first camera sees them, in fp32. Subtracting in fp64 keeps far-off origins harmless."""
        poses = self.poses.double()
        return (torch.linalg.inv(poses[0]) @ poses).float()
