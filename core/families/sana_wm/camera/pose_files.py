"""Camera-to-world poses from a .npy or .json file. Nothing is unpickled."""

import io
import json
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch
from torch import Tensor

from ....errors import KilnError
from ....settings.sana_wm import MAX_FRAMES

SUFFIXES = (".npy", ".json")
MAX_BYTES = 16 << 20
MAX_DISTANCE = 1e6

_DAMAGE = (ValueError, TypeError, LookupError, OverflowError, RecursionError, SyntaxError, TokenError, MemoryError)
"""The last is for a header that claims a vast array."""
_RIGID = 1e-2
"""Poses printed with three decimals pass; a scaled or sheared matrix does not."""


def read_poses(path: Path) -> Tensor:
    """[frames, 4, 4] in fp64."""
    if path.suffix.lower() not in SUFFIXES:
        raise KilnError(f"{path} is not a pose file: give a {' or '.join(SUFFIXES)} file of camera-to-world matrices.")
    if not path.is_file():
        raise KilnError(f"The pose file {path} does not exist: check the path.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise KilnError(f"Cannot read {path} ({error.strerror or error}): check its permissions.") from error
    if len(data) > MAX_BYTES:
        raise KilnError(f"{path} is larger than {MAX_BYTES >> 20} MiB: save only the camera's poses in it.")
    try:
        values = _from_npy(data) if path.suffix.lower() == ".npy" else _from_json(data)
    except _DAMAGE as error:
        raise KilnError(
            f"{path} is damaged or holds more than plain numbers: save the poses as one [frames, 4, 4] array."
        ) from error
    return _checked(path, torch.from_numpy(values))


def _from_npy(data: bytes) -> np.ndarray:
    values = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    if values.dtype.kind not in "fiu":
        raise TypeError(values.dtype)
    return values.astype(np.float64, order="C")


def _from_json(data: bytes) -> np.ndarray:
    document = json.loads(data)
    return np.array(document["poses"] if isinstance(document, dict) else document, dtype=np.float64)


def _checked(path: Path, values: Tensor) -> Tensor:
    if values.shape[1:] not in ((4, 4), (3, 4)):
        raise KilnError(f"{path} holds an array of shape {list(values.shape)}: save [frames, 4, 4] or [frames, 3, 4].")
    if not 2 <= len(values) <= MAX_FRAMES:
        raise KilnError(f"{path} holds {len(values):,} poses: give from 2 to {MAX_FRAMES:,}, one for each frame.")
    identity = torch.eye(4, dtype=torch.float64)
    poses = identity.repeat(len(values), 1, 1)
    poses[:, : values.shape[1]] = values
    rotations = poses[:, :3, :3]

    def refuse(good: Tensor, cause: str) -> None:
        if not good.all():
            first = int(good.logical_not().nonzero()[0])
            raise KilnError(f"Pose {first} (from 0) in {path} {cause}: save rigid camera-to-world matrices.")

    refuse((poses.abs() <= MAX_DISTANCE).flatten(1).all(1), f"has a NaN or a value beyond {MAX_DISTANCE:,.0f}")
    refuse((poses[:, 3] - identity[3]).abs().amax(1) <= _RIGID, "has a last row other than 0, 0, 0, 1")
    refuse((rotations.mT @ rotations - identity[:3, :3]).abs().amax((1, 2)) <= _RIGID, "scales or shears")
    refuse(rotations.det() > 0, "mirrors")
    return poses
