"""Which call to compute next: the rest of the budget is spread over the rest of the path, by how fast that moves."""

from collections.abc import Collection

import numpy as np

from .path import EstimatePath

_POWERS = (0.4, 0.55)
"""Of the speed, without fresh noise and with. A gap's squared error grows as its length to the 5th, or the 3rd."""
_RECENT = 0.5
_LASTS = 1.5
"""The times over which a surprise counts as recent, and over which it is expected to go on."""
_TREND_FROM = 12
"""From this budget on, the second call is computed too, so that the first gap has a trend."""


class Pace:
    def __init__(self, path: EstimatePath, budget: int, breaks: Collection[int]) -> None:
        self._path = path
        self._budget = budget
        self._breaks = sorted(breaks)
        self._times: list[float] = []
        self._surprises: list[np.ndarray] = []

    def note(self, call: int, misses: np.ndarray) -> None:
        """`misses` has each stream's forecast error over the error that was expected, in any unit of its own."""
        if call not in self._breaks:
            self._times.append(self._path.times[call])
            self._surprises.append(np.log(np.where(misses > 0, misses, np.nan)))

    def following(self, call: int, spent: int) -> int | None:
        """A break is computed whatever the budget. The last call is, if the budget has more than the first."""
        path = self._path
        calls = len(path.times)
        breaks = [later for later in self._breaks if later > call]
        left = self._budget - spent
        if left <= len(breaks) or call == calls - 1:
            return next(iter(breaks), None)
        if call == 0 and self._budget >= _TREND_FROM:
            return 1
        ahead = slice(call + 1, None)
        lasting = np.exp(-(path.times[ahead] - path.times[call]).clip(0) / _LASTS)
        speeds = path.speeds[ahead] * np.exp(self._unrest() * lasting)
        lengths = np.cumsum(speeds ** np.interp(path.renewal, (0, 1), _POWERS) * path.spans[ahead])
        paced = call + 1 + int(abs(lengths - lengths[-1] / left).argmin()) if left > 1 else calls - 1
        return min(paced, max(call + 1, calls - left), *breaks)

    def _unrest(self) -> float:
        """How far recent surprises lie above the run's, as a log, in the stream where that is most."""
        surprises = np.array(self._surprises)
        if len(surprises) < 2:
            return 0
        moving = surprises[:, np.isfinite(surprises).all(axis=0)]
        recent = np.average(moving, axis=0, weights=np.exp((np.array(self._times) - self._times[-1]) / _RECENT))
        return max(recent - moving.mean(axis=0), default=0)
