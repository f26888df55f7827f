"""The arithmetic of quantized layers in training."""

from contextlib import AbstractContextManager

import torch
from torch import nn

from ..report import Report
from ..settings.train import TrainSettings
from ..weights.quantized import weights_only


def training_products(
    net: nn.Module, settings: TrainSettings, device: torch.device, report: Report
) -> AbstractContextManager[None]:
    """Validation and previews have to see the network that is being trained."""
    return weights_only(net)
