"""An exponential moving average of the trained values."""

from collections.abc import Mapping

import torch
from torch import Tensor


class MovingAverage:
    @torch.inference_mode(False)
    def __init__(self, parameters: Mapping[str, Tensor], decay: float) -> None:
        """It starts at the parameters as they are now, in their fp32."""
        self._parameters = list(parameters.values())
        self._decay = decay
        self.values = {name: parameter.detach().clone() for name, parameter in parameters.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """After `step` steps. Without the warm-up, 0.999 would still hold 37% of the start after 1000."""
        decay = min(self._decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(list(self.values.values()), self._parameters, 1 - decay)

    @torch.no_grad()
    def apply(self) -> None:
        """Overwrites the parameters."""
        torch._foreach_copy_(self._parameters, list(self.values.values()))
