"""Output preservation: the class caption's prediction is held to the base model's."""

from dataclasses import replace

import kit
import numpy as np
import pytest
import torch

from framekiln.core.demo import shapes
from framekiln.core.demo.judge import colour_of, is_ring
from framekiln.core.demo.lessons import NEW_SHAPE
from framekiln.core.errors import KilnError
from framekiln.core.pipeline.trainable import FamilyNetwork, FamilyTrainable
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.sample.sampler import sample
from framekiln.core.settings.request import Request
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.loader import BatchLoader
from framekiln.core.train.objective import preservation_loss
from framekiln.core.train.run.folder import Run
from framekiln.core.weights.checkpoint import Checkpoint

WORDS = {"resolution": 32, "trigger_word": "ring", "class_word": "square"}
SMALL = {"blocks": "5", "learning_rate": 0.01}


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_the_loss_is_the_distance_to_the_base_on_rows_with_a_class_caption(kiln, source, kind):
    kiln, settings = kiln.on(source, batch_size=2, **WORDS), TrainSettings(rank=2, adapter=kind, blocks="5")
    adapter, levels = kit.adapter_for(kiln.model, settings), torch.tensor([0.3, 0.6])
    for parameter in adapter.parameters.values():
        parameter.data += 0.05
    draws = map(BatchLoader(kiln.cache, settings, kiln.model.media, kit.CPU).draw, range(4))
    draw = next(draw for draw in draws if len(draw.batch.paths) == 2)
    held = draw.batch.class_conditions[1]
    batch = replace(draw.batch, class_conditions=(None, held), weights=draw.batch.weights * 0)
    noisy = torch.lerp(batch.latents, torch.randn(batch.latents.shape, generator=draw.generator()), 0.6)[1:]

    def velocity(denoiser):
        return denoiser(noisy, levels[1:], denoiser.prepare([held]))

    with kiln.model.use(kiln.model.family.denoiser_roles, kit.CPU) as loaded, torch.no_grad():
        base = velocity(kiln.model.family.denoiser(loaded, Report()))
    with FamilyTrainable(kiln.model, kit.CPU).load(adapter, TrainSettings(), silent, Report()) as network:
        ours = preservation_loss(network, adapter, batch, levels, draw.generator())
        expected = (velocity(network.denoiser) - base).square().mean() / 2
        gradients = [torch.autograd.grad(loss, list(adapter.parameters.values())) for loss in (ours, expected)]
    assert ours.item() == pytest.approx(expected.item(), rel=1e-4) and ours > 1e-5
    torch.testing.assert_close(*gradients)


def test_a_steps_three_predictions_share_their_noise_and_level(kiln, source, monkeypatch):
    seen, error = [], FamilyNetwork.prediction_error

    def watched(network, latents, noise, levels, *more):
        seen.append(torch.cat([latents.flatten(), noise.flatten(), levels]))
        return error(network, latents, noise, levels, *more)

    monkeypatch.setattr(FamilyNetwork, "prediction_error", watched)
    kiln.on(source, **WORDS).train(steps=1, **SMALL)
    assert len(seen) == 3 and torch.equal(seen[0], seen[1]) and torch.equal(seen[0], seen[2])


def test_a_run_logs_it_follows_its_weight_and_resumes_exactly(kiln, source):
    plain = kiln.on(source, **WORDS | {"class_word": ""}).train("plain", steps=8, **SMALL)
    kiln = kiln.on(source, **WORDS)
    loose, firm = (kiln.train(str(weight), steps=8, preservation_weight=weight, **SMALL) for weight in (0.001, 100))
    assert "preservation_loss" not in plain.of("step")[0] and "output preservation" not in plain.report.engaged
    assert firm.of("step", "loss")[:2] == plain.of("step", "loss")[:2], "a fresh adapter is the base model"
    assert firm.of("step", "preservation_loss")[0] == 0
    assert sum(firm.of("step", "preservation_loss")[4:]) < sum(loose.of("step", "preservation_loss")[4:]) / 2
    assert firm.report.engaged["output preservation"] == "at weight 100, on 7 of 7 items"
    assert Checkpoint.open(firm.run.lora).metadata["framekiln.preservation_weight"] == "100"

    kiln.cancel(at=3, steps=8, preservation_weight=100, **SMALL)
    assert kiln.train(steps=8, preservation_weight=100, **SMALL).distance(firm) == 0
    with pytest.raises(KilnError, match=r"preservation_weight 100 \(now 1"):
        kiln.train(steps=9, **SMALL)


def pictures(model, shape):
    """Four of each colour, with the colour that was asked for."""
    for seed, colour in enumerate(shapes.COLOURS):
        request = Request(shapes.caption(colour, shape), seed=seed, steps=10, cfg=2.0, batch=4)
        yield from ((picture, colour) for picture in sample(model, request, kit.CPU).pixels[:, 0].numpy())


@pytest.mark.slow
def test_prompts_without_the_trigger_drift_half_as_far_and_the_concept_is_still_learned(kiln, tmp_path):
    """The demo's lesson."""
    base, drifts = kiln.model, {}
    NEW_SHAPE.write_dataset(source := tmp_path / "rings")
    before = {shape: np.array([picture for picture, _ in pictures(base, shape)]) for shape in shapes.SHAPES}
    assert not any(is_ring(picture) for picture, _ in pictures(base, "ring"))
    for name, word in (("plain", ""), ("preserved", " | ".join(shapes.SHAPES))):
        cache = kit.cached(base, source, tmp_path / "cache", batch_size=6, trigger_word="ring", class_word=word)
        list(kit.training(base, cache, NEW_SHAPE.training, run := Run(tmp_path / name)))
        model = base.with_lora(run.lora)
        for shape in shapes.SHAPES:
            after = np.array([picture for picture, _ in pictures(model, shape)])
            drifts[name, shape] = np.abs(after - before[shape]).mean()
            print(f"{name} {shape}s: drift {drifts[name, shape]:.3f}, {sum(map(is_ring, after))} have a hole")
        right = [is_ring(picture) and colour_of(picture) == colour for picture, colour in pictures(model, "ring")]
        print(f"{name} rings: {sum(right)} of {len(right)} are right")
        assert np.mean(right) >= 0.8
    assert all(drifts["preserved", shape] <= drifts["plain", shape] / 2 for shape in shapes.SHAPES)
