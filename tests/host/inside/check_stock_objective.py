"""What a stock model is trained towards, on which rows, and what is refused."""

import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from stock_cases import CPU, LEVEL, UNET, WAN, Case, build, distance, family, geometry, seeded

# isort: split
import comfy.hooks
import comfy.model_patcher
import comfy.model_sampling as sampling
import comfy.supported_models
from pack.core.cache.batch import BatchReader
from pack.core.errors import KilnError
from pack.nodes.host.stock import conditioning, objective, recipes
from pack.nodes.host.stock.graph_cache import from_graph

TARGETS = {
    "eps": ((sampling.ModelSamplingDiscrete, sampling.EPS), lambda clean, noise, sigma: noise),
    "v": (
        (sampling.ModelSamplingDiscrete, sampling.V_PREDICTION),
        lambda clean, noise, sigma: (noise - sigma * clean) / (1 + sigma**2) ** 0.5,
    ),
    "EDM": (
        (sampling.ModelSamplingContinuousEDM, sampling.EDM),
        lambda clean, noise, sigma: (sigma * clean - noise) / (1 + sigma**2) ** 0.5,
    ),
    "x0": ((sampling.ModelSamplingDiscrete, sampling.X0), lambda clean, noise, sigma: clean),
    "flow": ((sampling.ModelSamplingDiscreteFlow, sampling.CONST), lambda clean, noise, sigma: noise - clean),
}
"""As the papers define them, for data of unit variance."""


def sampled_as(case, *bases):
    """As the ModelSampling nodes do."""
    patcher = case.stock.patcher.clone()
    patcher.add_object_patch("model_sampling", type("Sampling", bases, {})(patcher.model.model_config))
    return case.on(patcher)


@pytest.mark.parametrize("name", TARGETS)
def test_the_error_is_the_networks_output_less_its_own_target(tmp_path, name):
    bases, target = TARGETS[name]
    case, outputs = sampled_as(Case.of(UNET, tmp_path), *bases), []
    case.stock.net.register_forward_hook(lambda net, inputs, output: outputs.append(output))
    with case.training(case.adapter()) as network, torch.no_grad():
        error = case.our_error(network)[0]
    clean = case.stock.patcher.model.process_latent_in(case.streams[0])
    sigma = objective.sigmas(case.stock.patcher.get_model_object("model_sampling"), LEVEL)
    expected = outputs[0] - target(clean, torch.randn(clean.shape, generator=seeded(3)), sigma)
    assert case.stock.prediction == name and distance(error, expected.flatten()) < 1e-5


def test_rows_share_a_call_only_where_no_prompt_needs_padding(tmp_path):
    case, generator, sizes = Case.of(WAN, tmp_path), seeded(5), []
    latents = {"samples": torch.randn(3, *WAN["latent"], generator=generator)}
    prompts = [[[torch.randn(1, length, 32, generator=generator), {}]] for length in (5, 10, 5)]
    cache = from_graph(tmp_path / "rows", [latents], prompts, None, 3).for_model(case.stock)
    batch = BatchReader(cache).read(cache.entries, random.Random(0))
    rows = batch.latents, torch.randn(batch.latents.shape, generator=generator), torch.tensor([0.2, 0.5, 0.9])
    case.stock.net.register_forward_hook(lambda net, inputs, output: sizes.append(len(output)))
    with case.training(case.adapter()) as network, torch.no_grad():
        together = network.prediction_error(*rows, batch.conditions, generator).picture
        assert sizes == [2, 1]
        for row in range(3):
            alone = network.prediction_error(*(x[row, None] for x in rows), [batch.conditions[row]], generator)
            assert distance(together[row], alone.picture[0]) < 1e-5


def test_a_run_starts_from_a_lora(tmp_path):
    case = Case.of(family("Flux"), tmp_path)
    first = case.train("first", steps=3, rank=2, learning_rate=1e-2).run.lora
    second = case.train("second", steps=1, rank=2, learning_rate=1e-7, start_from=first).run.lora
    torch.testing.assert_close(load_file(second), load_file(first), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("StableAudio", "makes only sound"),
        ("ACEStep", "makes only sound"),
        ("ACEStep15", "makes only sound"),
        ("Hunyuan3Dv2", "makes 3D shapes"),
        ("TripoSplat", "makes 3D shapes"),
        ("DepthAnything3", "analyses pictures"),
    ],
)
def test_a_model_that_makes_no_pictures_is_refused_by_name(tmp_path, name, reason):
    kind, patcher = getattr(comfy.supported_models, name), build(WAN)
    patcher.model.model_config = config = kind(dict(kind.unet_config))
    patcher.model.latent_format = config.latent_format
    with pytest.raises(KilnError, match=f"{name} {reason}"):
        Case.of(WAN, tmp_path).on(patcher).trainable.check()


def test_what_does_not_fit_together_is_refused(tmp_path):
    case = Case.of(WAN, tmp_path)
    hooked = case.stock.patcher.clone()
    hooked.forced_hooks = comfy.hooks.HookGroup()
    hooked.forced_hooks.add(comfy.hooks.WeightHook())
    for stock, message in {
        sampled_as(case, sampling.ModelSamplingDiscrete, sampling.IMG_TO_IMG).stock: "not trained by removing noise",
        replace(case.stock, vae=geometry(case.stock.patcher, 4)): "latents of 4 channels, but Wan.* takes 16",
        replace(case.stock, vae=None): "The VAE is empty",
        replace(case.stock, clip=None): "The CLIP is empty",
        replace(case.stock, patcher=hooked): "has hooks",
        replace(case.stock, patcher=comfy.model_patcher.ModelPatcher(torch.nn.Identity(), CPU, CPU)): "no diffusion",
    }.items():
        with pytest.raises(KilnError, match=message):
            stock.check()


def test_another_models_text_encoder_is_named_as_the_likely_cause(tmp_path):
    with pytest.raises(KilnError, match=r"could not take a training step .* check that the CLIP and the VAE"):
        Case.of(WAN | {"text": [1, 5, 48]}, tmp_path).train(steps=1)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"hooks": comfy.hooks.HookGroup()}, "hooks"),
        ({"control": object()}, "a ControlNet"),
        ({"x": [print]}, "in x.0"),
    ],
)
def test_a_conditioning_with_live_parts_is_refused(options, named):
    with pytest.raises(KilnError, match=f"The prompt holds .*{named}"):
        conditioning.to_entry([[torch.zeros(1, 2, 4), options]], "The prompt")


def test_a_conditioning_comes_back_from_the_cache_as_it_was():
    options = {"a": None, "b": [torch.arange(3), (1, "x")], "c": {0: True, "tensor": 0.5}, "guidance": 2.0}
    entry = conditioning.to_entry([[torch.ones(1, 2, 4), options]], "")
    ((context, back),) = conditioning.from_entry(entry, {"guidance": 1.0, "frame_rate": 25})
    assert torch.equal(context, torch.ones(1, 2, 4)) and repr(back) == repr({"guidance": 0, "frame_rate": 25} | options)


def test_every_recipe_names_a_class_of_the_host():
    known = {kind.__name__ for kind in comfy.supported_models.models}
    assert {row.host_class for row in recipes.RECIPES} - known <= {"tiny-stock", "MiniMaxH3"}, (
        "the latter came with 0.30"
    )
