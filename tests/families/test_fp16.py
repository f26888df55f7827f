"""fp16, for the cards whose tensor cores have nothing else."""

from dataclasses import replace

import kit
import pytest
import torch
from accelerated import error, lora_gradients, sampled
from loud import loud_copy

from framekiln.core.errors import KilnError
from framekiln.core.families.anima import denoiser as anima
from framekiln.core.families.hunyuan15 import denoiser as hunyuan
from framekiln.core.families.opening import open_model
from framekiln.core.pipeline.encoders import FamilyEncoders
from framekiln.core.report import Report
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.run.folder import Run

CUDA = torch.device("cuda")
FP16_MAX = torch.finfo(torch.float16).max
SHORT = {"steps": 1, "cfg": 1.0}


@pytest.fixture(scope="module", params=["tiny-anima", "tiny-hunyuan15"])
def loud(request, tmp_path_factory):
    return loud_copy(request.param, tmp_path_factory.mktemp("loud") / "model")


@pytest.mark.parametrize("device", [kit.CPU, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=str)
def test_a_residual_stream_beyond_fp16s_range_samples_and_trains_as_in_fp32(loud, device, monkeypatch):
    """bf16's gradients are off by 3 to 8% here."""
    full, half, peaks = open_model(loud, precision="fp32"), open_model(loud, precision="fp16"), []
    with full.use(["dit"], kit.CPU) as loaded:
        last = loaded.nets["dit"].transformer_blocks[-1]
    with last.register_forward_pre_hook(lambda _, given: peaks.append(given[0].abs().max().item())):
        right = sampled(full, **SHORT)
    ours = sampled(half, device, **SHORT)
    assert min(peaks) > FP16_MAX and ours.report.engaged["precision"].startswith("fp16")
    assert error(ours.latent, right.latent) < 0.01
    assert error(lora_gradients(half, device, loss_scale=1024), lora_gradients(full)) < 0.01

    for module in (anima, hunyuan):
        monkeypatch.setattr(module, "as_stream", lambda tokens: tokens)
    with pytest.raises(KilnError, match="NaN or infinite"):
        sampled(half, device, **SHORT)


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [
        ("NVIDIA GeForce RTX 2060 SUPER", (7, 5), torch.float16),
        ("Quadro RTX 4000", (7, 5), torch.float16),
        ("Tesla T4", (7, 5), torch.float16),
        ("Tesla V100-SXM2-16GB", (7, 0), torch.float16),
        ("NVIDIA GeForce GTX 1660 Ti", (7, 5), torch.float32),
        ("NVIDIA GeForce MX450", (7, 5), torch.float32),
        ("NVIDIA T1000 8GB", (7, 5), torch.float32),
        ("Quadro T2000 with Max-Q Design", (7, 5), torch.float32),
        ("Tesla P40", (6, 1), torch.float32),
        ("NVIDIA GeForce RTX 3060", (8, 6), torch.bfloat16),
    ],
)
def test_auto_is_fp16_only_with_tensor_cores_and_for_parts_that_bear_it(name, capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", None)
    still, video, world = map(open_model, ("tiny-anima", "tiny-hunyuan15", "tiny-sana-wm"))
    bearing = [(still, ["dit", "adapter"]), (video, ["dit"])]
    others = [
        (still, ["text_encoder"]),
        (still, ["vae"]),
        (video, ["vae"]),
        (video, video.family.text_roles),
        (world, ["dit"]),
    ]
    assert {model.dtype(CUDA, roles=roles) for model, roles in bearing} == {expected}
    assert {model.dtype(CUDA, roles=roles) for model, roles in others} == {
        torch.float32 if expected == torch.float16 else expected
    }


@pytest.mark.parametrize("name", ["tiny-anima", "tiny-hunyuan15"])
def test_an_rtx_20_card_keeps_the_cache_keys_of_fp32(card, name):
    card.capability, card.name = (7, 5), "NVIDIA GeForce RTX 2070"
    auto, full = (FamilyEncoders(open_model(name, precision=precision), CUDA) for precision in ("auto", "fp32"))
    assert auto.model.dtype(CUDA) == torch.float16
    assert all(auto.identity(kind) == full.identity(kind) for kind in ("latents", "text"))


def test_a_run_begun_in_fp32_goes_on_in_fp16_with_loss_scaling_and_resumes_exactly(tmp_path):
    full, source = open_model("tiny-anima", precision="fp32"), kit.pictures(tmp_path / "pictures", 3, (32, 32))

    def trained(precision, name, steps):
        model, report = replace(full, precision=precision), Report()
        cache = kit.cached(model, source, tmp_path / "cache", resolution=32)
        settings = TrainSettings(steps=steps, rank=2, blocks="5", gradient_checkpointing=False)
        events = list(kit.training(model, cache, settings, Run(tmp_path / name), report))
        return [event["gradient_norm"] for event in events if event["event"] == "step"], report, cache

    right, _, _ = trained("fp32", "right", 3)
    for name in ("whole", "resumed"):
        trained("fp32", name, 1)
    norms, report, cache = trained("fp16", "whole", 3)
    assert norms == pytest.approx(right[1:], rel=0.01) and not any(cache.encoded.values())
    assert "loss scaling" in report.engaged and any("goes on in fp16" in note for note in report.notes)
    assert trained("fp16", "resumed", 2)[0] + trained("fp16", "resumed", 3)[0] == norms


def test_a_family_that_may_overflow_refuses_fp16():
    with pytest.raises(KilnError, match=r"SANA-WM .* fp16's range: choose auto"):
        open_model("tiny-sana-wm", precision="fp16")
