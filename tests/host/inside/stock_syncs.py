"""Prints where a training step waits for the card, for the models that the arguments name. Runs in the host's
environment, on the stand-in card if there is no other. A name is one of natives.py's, or of the file STOCK_MODELS.
"""

# ruff: noqa: E402
import json
import logging
import os
import sys
import tempfile
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[2] / "support")]

import stand_in_card
import torch
from syncs import syncs_by_step

if not torch.cuda.is_available():
    stand_in_card.install()

import comfy.model_management  # It chooses its device now, before natives.py asks for the CPU.

# isort: split
import stock_cases

# isort: split
from pack.core.report import Report
from pack.core.settings.train import TrainSettings
from pack.core.train.loop import train
from pack.core.train.plan import plan_run
from pack.core.train.run.folder import Run


@torch.inference_mode()
def sites(spec, folder):
    patcher = stock_cases.build(spec)
    patcher.load_device = comfy.model_management.get_torch_device()
    case = stock_cases.Case.of(spec, folder, patcher)
    plan = plan_run(case.trainable, TrainSettings(steps=2, rank=2, ema_decay=0.9))
    (step,) = syncs_by_step(train(case.trainable, plan, case.cache(), Run(folder / "run"), Report()))
    return step


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    described = json.loads(Path(os.environ["STOCK_MODELS"]).read_text()) if "STOCK_MODELS" in os.environ else {}
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            spec = described.get(name) or stock_cases.family(name)
            print(json.dumps({name: sites(spec, Path(scratch))}), flush=True)
