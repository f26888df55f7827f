"""Action strings such as `w-80,jw-40`: keys held for a number of frames, and the poses that they lead to."""

import math
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from ....errors import KilnError
from ....settings.sana_wm import KEY_LAYOUTS, MAX_FRAMES
from ....settings.world import CameraSettings

MAX_CHARACTERS = 100_000

_KEYS = "wasdijkl"
_STEEPEST = math.radians(85)
_ACTION = re.compile(r"\s*(?P<keys>[^-,，\s\d]*)\s*(?P<dash>-?)\s*(?P<count>[0-9]*)[^\S\r\n]*")
_SEPARATOR = re.compile(r"\s*[,，]\s*|[\r\n]\s*|\Z")


def poses_from_actions(text: str, camera: CameraSettings) -> Tensor:
    """Camera-to-world poses: the start, then one a frame. Walking stays level, wherever the camera looks."""
    angle = math.radians(camera.turn)
    layout = KEY_LAYOUTS[camera.keys]
    x = z = yaw = pitch = 0.0
    poses = [_pose(x, z, yaw, pitch)]
    for held, count in _parse(text):
        ahead, right, up, around = ((layout[i] in held) - (layout[i + 1] in held) for i in range(0, 8, 2))
        for _ in range(count):
            yaw += around * angle
            if abs(pitch + up * angle) <= _STEEPEST:
                pitch += up * angle
            x += camera.speed * (ahead * math.sin(yaw) + right * math.cos(yaw))
            z += camera.speed * (ahead * math.cos(yaw) - right * math.sin(yaw))
            poses.append(_pose(x, z, yaw, pitch))
    return torch.tensor(poses, dtype=torch.float64)


def _pose(x: float, z: float, yaw: float, pitch: float) -> list[list[float]]:
    sin_yaw = math.sin(yaw)
    cos_yaw = math.cos(yaw)
    sin_pitch = math.sin(pitch)
    cos_pitch = math.cos(pitch)
    return [
        [cos_yaw, sin_yaw * sin_pitch, sin_yaw * cos_pitch, x],
        [0, cos_pitch, -sin_pitch, 0],
        [-sin_yaw, cos_yaw * sin_pitch, cos_yaw * cos_pitch, z],
        [0, 0, 0, 1],
    ]


def _parse(text: str) -> Iterator[tuple[str, int]]:
    if len(text) > MAX_CHARACTERS:
        raise KilnError(f"The action string has {len(text):,} characters: keep it within {MAX_CHARACTERS:,}.")
    if not text.strip():
        raise KilnError("The action string is empty: give keys and a number of frames, such as w-48,lw-24.")
    frames = 1
    position = 0
    while position < len(text):
        action = _ACTION.match(text, position)
        assert action, "every part of the pattern is optional"
        held, count = _checked(action)
        if not (separator := _SEPARATOR.match(text, action.end())):
            remedy = "give whole numbers of frames, with commas or new lines between actions"
            raise _mistake(text, action.end(), f"has a stray {text[action.end()]!r}", remedy)
        position = separator.end()
        if (frames := frames + count) > MAX_FRAMES:
            raise _mistake(text, action.start("count"), f"takes the path past {MAX_FRAMES:,} frames", "shorten it")
        yield held, count


def _checked(action: re.Match[str]) -> tuple[str, int]:
    text = action.string
    held = "" if action["keys"].lower() == "none" else action["keys"]
    if not action["keys"]:
        raise _mistake(text, action.start("keys"), "has no keys", "write an action such as w-24, or none-24 to stand")
    for position, key in enumerate(held, action.start("keys")):
        if key.lower() not in set(_KEYS):
            raise _mistake(text, position, f"has the unknown key {key!r}", f"use {', '.join(_KEYS)} or none")
    if not action["dash"]:
        raise _mistake(text, action.end("keys"), "lacks a dash", "write keys, a dash and frames, such as w-24")
    if not (digits := action["count"].lstrip("0")):
        raise _mistake(text, action.start("count"), "needs a number of frames", "give a whole number from 1 up")
    return held.lower(), int(digits[:9])  # Any longer is far past the limit, and may be too long for int().


def _mistake(text: str, index: int, cause: str, remedy: str) -> KilnError:
    nearby = text[max(0, index - 8) : index + 8]
    return KilnError(f"The action string {cause} at character {index + 1}, in {nearby!r}: {remedy}.")
