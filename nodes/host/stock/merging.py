"""What the stock LoRA loader does to a quantized model: it merges the LoRA, and rounds the sum at random."""

import statistics
from typing import Any

import comfy.lora
import torch

from .formats import dense, quantization, requantized
from .model import StockModel

_MEASURED_LAYERS = 3


@torch.inference_mode()
def merge_noise(merged: StockModel, paths: list[str]) -> float:
    """The size of that noise over the size of the change, which is the last LoRA of `merged`. 0 for dense weights."""
    patches = {path: merged.patcher.patches.get(f"diffusion_model.{path}.weight") for path in paths}
    quantized = [path for path in paths if patches[path] and quantization(merged.net.get_submodule(path))]
    ratios = []
    for path in quantized[:: max(1, len(quantized) // _MEASURED_LAYERS)][:_MEASURED_LAYERS]:
        layer: Any = merged.net.get_submodule(path)
        before = dense(layer.weight, torch.float32)
        after = comfy.lora.calculate_weight(patches[path][-1:], before.clone(), path)
        if change := float((after - before).norm()):
            ratios.append(float((requantized(layer, after) - after).norm()) / change)
    return statistics.median(ratios) if ratios else 0.0
