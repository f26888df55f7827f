import math
import runpy
from contextlib import nullcontext
from dataclasses import replace

import pytest
import stand_in_card
import torch
from accelerated import accelerated, sampled
from goldens import layout_checkpoint
from kit import CPU, adapter_for
from oracles import REPO

from framekiln.core.cache.batch import Batch
from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.families.shared import TYPICAL_PROMPT
from framekiln.core.model import memory
from framekiln.core.model.component import Component
from framekiln.core.model.memory import GB, Workload
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.adapter.layers import chosen_layers
from framekiln.core.train.objective import training_loss
from framekiln.core.weights.header import Stored

peak_bytes = runpy.run_path(REPO / "benchmarks/harness.py")["peak_bytes"]

LAYOUTS = {
    "tiny-anima": {"dit": "anima_dit", "adapter": "anima_dit", "text_encoder": "qwen3_06b", "vae": "qwen_image_vae"},
    "tiny-hunyuan15": {
        "dit": "hv15_dit",
        "text_encoder": "qwen25_vl_7b",
        "glyph_encoder": "byt5_glyph",
        "vae": "hv15_vae",
    },
}
# Rank 32, as training.md counts them: 46M and 177M values.
ANIMA_1024 = Workload(1, 1024, 1024, trained_values=45_875_200)
HUNYUAN_480P = Workload(33, 480, 848, trained_values=176_947_200)


def full_size(name, *, precision="bf16", without="(?!)", **settings):
    model = open_model(name, precision=precision)
    parts = {
        role: Component(model.family.parts[role].from_file(layout_checkpoint(layout).without(without)))
        for role, layout in LAYOUTS[name].items()
    }
    return accelerated(replace(model, components=parts), **settings)


@pytest.mark.skipif(torch.cuda.is_available(), reason="measures the CPU's allocator")
@pytest.mark.parametrize(
    ("name", "workload", "quantize"),
    [
        ("tiny-anima", Workload(1, 256, 256, batch=2), "off"),
        ("tiny-anima", Workload(1, 512, 384, batch=4), "int4"),
        ("tiny-anima", Workload(1, 384, 384, batch=4, trained_values=1), "off"),
        ("tiny-anima", Workload(1, 256, 256, batch=2, trained_values=1, checkpointing=False), "off"),
        ("tiny-hunyuan15", Workload(9, 128, 128), "off"),
        ("tiny-hunyuan15", Workload(9, 256, 256, batch=8), "off"),
        ("tiny-hunyuan15", Workload(9, 256, 256, batch=16), "int8"),
        ("tiny-hunyuan15", Workload(5, 256, 256, batch=6, trained_values=1), "off"),
        ("tiny-hunyuan15", Workload(5, 256, 256, batch=3, trained_values=1, checkpointing=False), "int8"),
    ],
)
def test_the_estimate_is_within_20_per_cent_of_the_measured_peak(name, workload, quantize):
    model = accelerated(open_model(name), quantize=quantize)
    with model.use(model.family.text_roles, CPU, keep=False) as loaded:
        text = model.family.encode_text(loaded, "a red circle, " * 10)
    shape, values = model.family.latent_shape(model.spec("vae"), workload.frames, workload.height, workload.width), [0]

    def work():
        latents = torch.randn(workload.batch, *shape)
        if not workload.trained_values:
            with torch.no_grad(), model.use(model.family.denoiser_roles, CPU, keep=False) as loaded:
                denoiser = model.family.denoiser(loaded, Report())
                return denoiser(latents, torch.ones(workload.batch), denoiser.prepare([text]))
        settings = TrainSettings(rank=8, gradient_checkpointing=workload.checkpointing)
        adapter = adapter_for(model, settings)
        values[0] = sum(parameter.numel() for parameter in adapter.parameters.values())
        optimizer = torch.optim.AdamW(adapter.parameters.values())
        batch = Batch((), latents, (text,) * workload.batch, torch.ones(1))
        with FamilyTrainable(model, CPU).load(adapter, settings.filled(model.defaults), silent, Report()) as network:
            for _ in range(2):
                training_loss(network, batch, torch.full((workload.batch,), 0.5), torch.Generator()).backward()
                optimizer.step()

    measured = peak_bytes(work)
    assert memory.estimate(model, replace(workload, trained_values=values[0]), CPU).denoiser == pytest.approx(
        measured, rel=0.2
    )


@pytest.fixture
def zero_weights(monkeypatch):
    """A layout has no file behind it, and memory does not depend on values."""
    monkeypatch.setattr(Stored, "read", lambda stored: torch.zeros(stored.shape, dtype=stored.dtype))


def typical_batch(model, workload):
    shape = model.family.latent_shape(model.spec("vae"), workload.frames, workload.height, workload.width)
    states = torch.randn(TYPICAL_PROMPT, model.family.condition_widths(model.specs)["states"])
    text = {"states": states, "t5_ids": torch.zeros(TYPICAL_PROMPT, dtype=torch.int32)}
    return Batch((), torch.randn(1, *shape), (text,), torch.ones(1))


def train_step(network, batch):
    training_loss(network, batch, torch.tensor([0.5]), torch.Generator()).backward()


@pytest.mark.oracle
@pytest.mark.usefixtures("zero_weights")
@pytest.mark.skipif(torch.cuda.is_available(), reason="measures the CPU's allocator")
@pytest.mark.parametrize(
    ("name", "workload"), [("tiny-anima", Workload(1, 384, 384)), ("tiny-hunyuan15", Workload(5, 256, 256))]
)
def test_so_are_the_activations_of_two_blocks_at_full_width(name, workload):
    """Weights are left out on both sides: they are counted exactly, and would flatter the rest."""
    model = full_size(name, precision="fp32", without=r".*blocks\.([2-9]|\d\d)\.")
    batch = typical_batch(model, workload)
    adapter = adapter_for(model, TrainSettings(rank=1))
    with FamilyTrainable(model, CPU).load(adapter, TrainSettings(), silent, Report()) as network:
        training = peak_bytes(lambda: train_step(network, batch))
    with model.use(model.family.denoiser_roles, CPU) as loaded, torch.no_grad():
        denoiser = model.family.denoiser(loaded, Report())
        prepared = denoiser.prepare(batch.conditions)
        sampling = peak_bytes(lambda: denoiser(batch.latents, torch.ones(1), prepared))
    assert memory.estimate(model, workload, CPU).activations == pytest.approx(sampling, rel=0.2)
    trained = replace(workload, trained_values=1)
    assert memory.estimate(model, trained, CPU).activations == pytest.approx(training, rel=0.2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="measures the CPU's allocator")
@pytest.mark.oracle
@pytest.mark.usefixtures("zero_weights")
@pytest.mark.parametrize("kind", ["lokr", "dora", "loha"])
def test_and_those_of_the_other_adapters(kind):
    model = full_size("tiny-anima", precision="fp32", without=r".*blocks\.([1-9]|\d\d)\.")
    trainable, settings = FamilyTrainable(model, CPU), TrainSettings(rank=1, adapter=kind)
    adapted = sum(math.prod(layer.shape) for layer in chosen_layers(trainable.layers(), settings, "Anima"))
    workload = Workload(1, 384, 384, trained_values=1, adapter=kind, adapted_values=adapted)
    with trainable.load(adapter_for(model, settings), TrainSettings(), silent, Report()) as network:
        measured = peak_bytes(lambda: train_step(network, typical_batch(model, workload)))
    assert memory.estimate(model, workload, CPU).activations == pytest.approx(measured, rel=0.2)


@pytest.fixture
def without_arithmetic(zero_weights):
    """The stand-in card would otherwise compute a full-size model on the CPU."""
    card = stand_in_card.installed()
    with stand_in_card.at_full_size(card) if card else nullcontext():
        yield


@pytest.mark.gpu
@pytest.mark.oracle
@pytest.mark.usefixtures("without_arithmetic")
@pytest.mark.parametrize(
    ("name", "workload", "gigabytes"), [("tiny-anima", ANIMA_1024, 8), ("tiny-hunyuan15", HUNYUAN_480P, 12)]
)
def test_a_full_size_model_trains_on_a_gpu_that_is_capped_at_its_preset(name, workload, gigabytes):
    device = torch.device("cuda", 0)
    cap = (gigabytes - 0.5) * GB  # The driver's own share lies outside the allocator.
    total = torch.cuda.get_device_properties(device).total_memory
    if total < cap:
        pytest.skip(f"needs a card of {gigabytes} GB")
    model, workload = memory.fitted(full_size(name, memory=f"{gigabytes}GB"), workload, device, Report())
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(cap / total, device)
    try:
        adapter = adapter_for(model, TrainSettings(rank=32), device)
        optimizer = torch.optim.AdamW(adapter.parameters.values())
        with FamilyTrainable(model, device).load(
            adapter, TrainSettings(gradient_checkpointing=workload.checkpointing), silent, Report()
        ) as network:
            torch.cuda.reset_peak_memory_stats(device)
            for _ in range(2):
                train_step(network, typical_batch(model, workload))
                optimizer.step()
                optimizer.zero_grad()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    peak = torch.cuda.max_memory_allocated(device)
    assert memory.estimate(model, workload, device).denoiser == pytest.approx(peak, rel=0.2)


@pytest.mark.oracle
def test_by_the_estimate_anima_at_1024_px_needs_no_offload_in_8_gb():
    model, workload = memory.fitted(full_size("tiny-anima", memory="8GB"), ANIMA_1024, CPU, Report())
    assert model.accel.offload_blocks == 0 and 4 * GB < memory.estimate(model, workload, CPU).peak <= 7 * GB


@pytest.mark.oracle
def test_each_preset_gives_hunyuan_at_480p_the_least_offload_that_fits_the_estimate():
    blocks = {}
    for preset in ("12GB", "16GB", "24GB"):
        model, workload = memory.fitted(
            full_size("tiny-hunyuan15", memory=preset), replace(HUNYUAN_480P, checkpointing=False), CPU, Report()
        )
        limit, blocks[preset] = (int(preset[:-2]) - 1) * GB, model.accel.offload_blocks
        assert (
            workload.checkpointing
            and model.accel.quantize == "off"
            and memory.estimate(model, workload, CPU).peak <= limit
        )
        if blocks[preset]:
            assert memory.estimate(accelerated(model, offload_blocks=blocks[preset] - 1), workload, CPU).peak > limit
    assert 54 > blocks["12GB"] > blocks["16GB"] > blocks["24GB"]
    assert (
        memory.fitted(full_size("tiny-hunyuan15", memory="12GB", quantize="int8"), HUNYUAN_480P, CPU, Report())[
            0
        ].accel.offload_blocks
        < blocks["12GB"]
    )


@pytest.mark.oracle
def test_sampling_offloads_as_little_of_the_text_encoder_as_will_do_and_shrinks_vae_tiles():
    report = Report()
    model, workload = memory.fitted(
        full_size("tiny-hunyuan15", memory="12GB"), Workload(121, 720, 1280, branches=2, vae_tile=0), CPU, report
    )
    assert 10 * GB < memory.estimate(model, workload, CPU).text_encoder <= 10.5 * GB
    assert 0 < model.accel.text_blocks < len(model.blocks("text_encoder")) / 2
    assert workload.vae_tile == 512 and "VAE tiles" in report.engaged


@pytest.mark.oracle
def test_a_previews_size_counts_in_training_and_its_decoding_costs_the_steps_nothing():
    model = full_size("tiny-hunyuan15", memory="16GB")

    def with_preview(frames, height, width, tile=256):
        workload = replace(HUNYUAN_480P, frames=5, previews=(Workload(frames, height, width, vae_tile=tile),))
        fit, workload = memory.fitted(model, workload, CPU, report := Report())
        return fit.accel.offload_blocks, memory.estimate(fit, workload, CPU).vae, report.notes

    alone = memory.fitted(model, replace(HUNYUAN_480P, frames=5), CPU, Report())[0].accel.offload_blocks
    tiled, whole, long = with_preview(5, 480, 848), with_preview(5, 480, 848, 0), with_preview(121, 480, 848)
    assert alone == tiled[0] == whole[0] < long[0] and 0 < tiled[1] < whole[1]
    blocks, _, (note,) = with_preview(241, 1088, 1920)
    assert blocks == alone and "A preview of 1920x1088x241 needs an estimated" in note


@pytest.mark.oracle
def test_the_ram_of_training_is_estimated_and_a_lack_of_it_is_named(monkeypatch):
    workload = replace(HUNYUAN_480P, previews=(Workload(5, 480, 848, vae_tile=256),))
    model = full_size("tiny-hunyuan15", memory="12GB", offload_blocks=48)
    needed = memory.ram_bytes(model, workload, CPU)
    assert needed / GB == pytest.approx(17.85, rel=0.05)  # As benchmarks/card.py counts it.
    monkeypatch.setattr(memory.residency, "usable_ram", lambda: 16 * GB)
    memory.report_ram(needed, torch.device("cuda", 0), report := Report())
    assert "GB of RAM, more than the 16.0 GB that can be spared" in report.notes[0]


@pytest.mark.oracle
def test_a_job_that_cannot_fit_says_what_to_change():
    with pytest.raises(KilnError, match=r"estimated \d+\.\d GB.*8GB leaves: lower the resolution or frames"):
        memory.fitted(full_size("tiny-hunyuan15", memory="8GB"), replace(HUNYUAN_480P, frames=121), CPU, Report())


def test_the_sampler_refuses_before_loading_and_auto_only_warns(monkeypatch):
    model = accelerated(open_model("tiny-anima"), memory="8GB")
    with pytest.raises(KilnError, match="lower the resolution or batch size"):
        sampled(model, width=4096, height=4096, batch=64)
    assert not any(component.loaded for component in model.components.values())
    monkeypatch.setattr(memory, "budget", lambda model, device: 1000)
    assert "This job needs an estimated" in sampled(accelerated(model), steps=1).describe()
