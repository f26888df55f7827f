"""A camera path: a pose for every frame, and a field of view."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ....limits import within
from ....settings.sana_wm import FOV, SPEED, TURN
from .actions import poses_from_actions
from .pose_files import read_poses


@dataclass(frozen=True, eq=False)
class CameraPath:
    poses: Tensor
    """[frames, 4, 4], camera to world, with x to the right, y down and z ahead."""
    fov: float = FOV
    """Degrees from the left edge of the start picture to its right edge, before it is cropped."""

    def __post_init__(self) -> None:
        within("The field of view", self.fov, 10, 150)

    @classmethod
    def from_actions(
        cls, text: str, fov: float = FOV, *, speed: float = SPEED, turn: float = TURN, keys: str = "diffusers"
    ) -> "CameraPath":
        """`speed` is in scene units a frame, `turn` in degrees a frame, and `keys` one of `KEY_LAYOUTS`."""
        return cls(poses_from_actions(text, speed, turn, keys), fov)

    @classmethod
    def from_file(cls, path: Path, fov: float = FOV) -> "CameraPath":
        return cls(read_poses(path), fov)

    def __len__(self) -> int:
        return len(self.poses)

    def relative(self) -> Tensor:
        """The poses as the first camera sees them, in fp32. Subtracting in fp64 keeps far-off origins harmless."""
        poses = self.poses.double()
        return (torch.linalg.inv(poses[0]) @ poses).float()
