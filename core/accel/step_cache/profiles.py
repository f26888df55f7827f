"""A model's calibrations on disk."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from ...errors import KilnError
from ...files import write_bytes
from .calibration import Calibration

FORMAT = 1
_KEPT = 8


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
            profile = json.loads(self.path.read_bytes())
            if profile["format"] > FORMAT:
                raise NewerProfileError(f"The profile {self.path} is from a newer Framekiln: update, or delete it.")
            return [_checked(Calibration(**entry)) for entry in profile["calibrations"]]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, KeyError, TypeError) as error:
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
    sigmas = np.array(calibration.sigmas, dtype=float)
    steps = len(sigmas) - 1
    ratios = np.array(calibration.ratios or np.ones((1, steps)), dtype=float)
    gram = np.array(calibration.gram or np.eye(steps), dtype=float)
    sized = steps >= 2 and ratios.shape[1:] == (steps,) and gram.shape == (steps, steps)
    if not (
        sized and (np.diff(sigmas) < 0).all() and (ratios > 0).all() and np.isfinite([ratios.sum(), gram.sum()]).all()
    ):
        raise ValueError("not a calibration")
    return calibration
