"""How much of a sampler's fresh noise the model takes for detail.

A denoiser passes each spatial frequency by a Wiener gain. The gains are regressed from the last gap, and carried to
the next noise level as a Wiener filter's would move.
"""

import torch
from torch import Tensor

_BANDS_PER_OCTAVE = 2
_GAINS = (1e-6, 0.99)


class NoiseForecast:
    """For one stream. Its last two axes are taken for space."""

    def __init__(self, shape: torch.Size) -> None:
        height, width = self._size = shape[-2:]
        radii = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width)) * max(height, width)
        self._bands = (_BANDS_PER_OCTAVE * torch.log2(1 + radii)).long()
        self._noise: Tensor | None = None
        """The spectrum of all noise since the last computed call."""
        self._gains = torch.zeros(self._bands.shape)
        self._ratio = 1.0

    def effect(self, noise: Tensor, ratio: float) -> Tensor:
        """On the estimate, where the ratio of noise to signal is `ratio`."""
        spectrum = torch.fft.rfft2(noise)
        self._noise = spectrum if self._noise is None else self._noise + spectrum
        gains = self._gains / (self._gains + (1 - self._gains) * (ratio / self._ratio) ** 2)
        return torch.fft.irfft2(spectrum * gains, s=self._size)

    def learn(self, change: Tensor, ratio: float) -> None:
        """From how the estimate has changed since the last computed call."""
        if self._noise is None:
            return
        passed = self._by_band((torch.fft.rfft2(change) * self._noise.conj()).real)
        power = self._by_band(self._noise.abs().square())
        self._gains = (passed / power.clamp_min(1e-12)).clamp(*_GAINS)[self._bands]
        self._ratio = ratio
        self._noise = None

    def _by_band(self, values: Tensor) -> Tensor:
        return torch.bincount(self._bands.flatten(), values.reshape(-1, self._bands.numel()).sum(dim=0))
