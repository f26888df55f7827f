"""A LoRA's update as a dense matrix, for writing it into a file."""

import torch
from torch import Tensor

from .factors import multiply
from .lora import Update


def weight_change(update: Update, in_features: int) -> Tensor:
    return update.source.rows(multiply(update.kind, update.factors, torch.eye(in_features)).T)
