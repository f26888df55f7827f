"""Training, resuming and previewing on a CUDA card, real or not, for any `Trainable`."""

import gc
from contextlib import ExitStack

import stand_in_card
import torch
from safetensors.torch import load_file

from framekiln.core.data.load import load_dataset
from framekiln.core.pipeline.training import Uncached, train_lora
from framekiln.core.settings.dataset import DatasetOptions
from framekiln.core.settings.train import TrainSettings

STEPS = 3


def _trained(model, source, run, steps, **settings):
    """With the stand-in's counts for each step but the first."""
    card, counted = stand_in_card.installed(), []
    data = Uncached(lambda: load_dataset(DatasetOptions(source), model.encoders.media), run.parent / "cache")
    with ExitStack() as step, torch.inference_mode():  # As the host runs a node.

        def on_event(run, event):
            step.close()
            if card and event["event"] == "step" and event["step"] < steps:
                counted.append(step.enter_context(card.counting()))

        return train_lora(model, data, TrainSettings(steps, rank=2, **settings), run, on_event=on_event), counted


def _held(evict):
    evict()
    gc.collect()
    return torch.cuda.memory_allocated()


def check_training(model, source, folder, evict):
    """`evict` takes idle weights off the card. Returns the report of the run that was not interrupted."""
    _trained(model, source, folder / "resumed", STEPS - 1)
    before = _held(evict)  # Libraries keep a workspace from their first call on.
    resumed, _ = _trained(model, source, folder / "resumed", STEPS)
    straight, counted = _trained(model, source, folder / "straight", STEPS, preview_prompts=("a red circle --s 1",))
    assert f"Continued from step {STEPS - 1}." in resumed.report.notes
    assert _held(evict) == before

    events = straight.run.events()
    assert [event["step"] for event in events if event["event"] == "step"] == [1, 2, 3]
    assert [(event["step"], event.get("reason")) for event in events if event["event"] == "preview"] == [
        (0, None),
        (STEPS, None),
    ]
    first, second = (
        torch.cat([value.float().flatten() for key, value in sorted(load_file(each.run.lora).items()) if "_up" in key])
        for each in (straight, resumed)
    )
    # A real attention's backward adds in any order. A lost step would be off by a third.
    assert first.any() and (first - second).norm() <= (0 if counted else 0.05) * first.norm()
    if counted:
        assert counted[-1].syncs == 1, counted[-1].sync_sites
    return straight.report
