"""A model's calibrations on disk."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from ...errors import KilnError
from ...files import read_bytes, write_bytes
from .calibration import MAX_KNOTS, Calibration

FORMAT = 1
_KEPT = 8
_LARGEST = 1e15
"""Far beyond any real value, and small enough that planning does not overflow."""


class NewerProfileError(KilnError):
    """The file is not ours to read or to replace."""


@dataclass(frozen=True)
class ProfileFile:
    folder: Path
    identity: str
    """Of the model's weights."""
    model_name: str

    @property
    def path(self) -> Path:
        return self.folder / f"{self.identity[:32]}.json"

    def read(self) -> list[Calibration]:
        """Newest first."""
        try:
            profile = json.loads(read_bytes(self.path))
            if profile["format"] > FORMAT:
                raise NewerProfileError(f"The profile {self.path} is from a newer Framekiln: update, or delete it.")
            return [_checked(Calibration(**entry)) for entry in profile["calibrations"]]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise KilnError(f"The profile {self.path} was damaged, so it is calibrated again.") from error

    def add(self, calibration: Calibration) -> None:
        """It replaces earlier calibrations that have nothing to add to it."""
        try:
            others = [other for other in self.read() if not _superseded(other, calibration)]
        except NewerProfileError:
            raise
        except KilnError:
            others = []
        entries = [asdict(entry) for entry in [calibration, *others][:_KEPT]]
        write_bytes(
            self.path, json.dumps({"format": FORMAT, "model": self.model_name, "calibrations": entries}).encode()
        )


def _superseded(old: Calibration, new: Calibration) -> bool:
    return new.covers(old.sigmas) and bool(new.ratios or not old.ratios) and bool(new.gram or not old.gram)


def _checked(calibration: Calibration) -> Calibration:
    sigmas = _numbers(calibration.sigmas, axes=1)
    steps = len(sigmas) - 1
    if not 2 <= steps <= MAX_KNOTS or (np.diff(sigmas) > -1 / _LARGEST).any():
        raise ValueError("not a schedule")
    if calibration.ratios is not None:
        ratios = _numbers(calibration.ratios, axes=2)
        if ratios.shape[1] != steps or ratios.min() <= 0:
            raise ValueError("not a ratio for each step")
    if calibration.gram is not None and _numbers(calibration.gram, axes=2).shape != (steps, steps):
        raise ValueError("not a product for each pair of steps")
    return calibration


def _numbers(values: object, axes: int) -> np.ndarray:
    array = np.array(values)
    if array.ndim != axes or array.dtype.kind not in "if" or not (abs(array) < _LARGEST).all():
        raise ValueError("not an array of plain numbers")
    return array
