"""What the host adds to Self-Test: its int8 kernels, and training one of its own models."""

from collections.abc import Collection

import comfy.model_management
import comfyui_version
import torch

from ...core.progress import Progress
from ...core.selftest.bench import Bench
from ...core.selftest.checks import Check
from ...core.selftest.results import Findings
from ...core.selftest.run import self_test
from ...core.selftest.training import train_and_resume
from ...core.settings.model import VaeOptions
from .int8_kernels import offer_int8_kernels


def self_test_in_host(device: torch.device, progress: Progress, only: Collection[str] = ()) -> Findings:
    offer_int8_kernels()
    stock = Check("train-and-resume-stock", _tiny_stock)
    return self_test(device, progress, only=only, more=[stock], host={"ComfyUI": comfyui_version.__version__})


@torch.inference_mode()
def _tiny_stock(bench: Bench) -> None:
    """In inference mode, as a workflow's models are. The imports are here, so that a changed host fails this alone."""
    from .stock.encoders import StockEncoders
    from .stock.model import StockModel
    from .stock.tiny import load_tiny_stock
    from .stock.trainable import StockTrainable

    model, clip, vae = load_tiny_stock()
    try:
        train_and_resume(bench, StockTrainable(StockEncoders(StockModel(model, clip, vae), VaeOptions())))
    finally:
        for patcher in (model, clip.patcher, vae.patcher):
            comfy.model_management.unload_model_and_clones(patcher)
