"""DoRA, EMA, output preservation and masks on stock models."""

import pytest
import torch
from check_stock_formats import dequantized, loaded
from PIL import Image
from safetensors.torch import load_file
from stock_cases import UNET, WAN, Case, distance, state
from task_files import SIDE, brief, data_in, pixels, trainable, watched, write_picture

# isort: split
import comfy.model_management
import comfy.sd
from pack.core.errors import KilnError
from pack.core.pipeline.training import train_lora
from pack.core.progress import silent
from pack.nodes.host.stock import objective
from pack.nodes.host.stock.model import StockModel
from pack.nodes.host.stock.tiny import load_tiny_stock

WORDS = {"trigger_word": "ring", "class_word": "square"}


def with_lora(case, lora, loader=comfy.sd.load_lora_for_models):
    with torch.inference_mode():
        return case.on(loader(case.stock.patcher, None, lora, 1.0, 0)[0])


def dora_on(case):
    """The trainer's prediction error, and the file."""
    adapter = case.adapter(adapter="dora", alpha=3.0)
    with case.training(adapter) as network:
        return case.our_error(network)[0].detach(), adapter.export()


@pytest.mark.parametrize("base", ["plain", "under a LoRA", "offloaded under a LoRA"])
@pytest.mark.parametrize("spec", [WAN, UNET], ids=["DiT", "UNet"])
def test_load_lora_gives_the_trainers_dora(tmp_path, monkeypatch, spec, base):
    case = Case.of(spec, tmp_path)
    if "LoRA" in base:
        case = with_lora(case, case.adapter(up=0.5, seed=7).export())
    if "offloaded" in base:
        monkeypatch.setattr(comfy.model_management, "vram_state", comfy.model_management.VRAMState.NO_VRAM)
        monkeypatch.setattr(comfy.model_management, "is_device_cpu", lambda device: False)
    own, file = dora_on(case)
    assert distance(with_lora(case, file).hosts_error()[0], own) < 1e-5
    assert any(getattr(layer, "weight_function", None) for layer in case.stock.net.modules()) == ("offloaded" in base)
    factors_alone = {key: value for key, value in file.items() if not key.endswith("dora_scale")}
    assert distance(with_lora(case, factors_alone).hosts_error()[0], own) > 1e-3


@pytest.mark.parametrize("form", ["fp8", "scaled fp8", "ConvRot int8", "nvfp4"])
def test_a_dora_on_quantized_weights_is_that_on_their_dense_twin(tmp_path, form):
    case = loaded(tmp_path, form)
    twin, (own, file) = dequantized(case), dora_on(case)
    rounding = distance(case.hosts_error()[0], twin.hosts_error()[0])
    assert distance(own, with_lora(twin, file).hosts_error()[0]) <= max(2 * rounding, 1e-5)
    torch.testing.assert_close(file, dora_on(twin)[1])
    notes = " ".join(case.train(steps=2, rank=4, learning_rate=2e-3, adapter="dora").report.notes)
    assert "rounding noise" in notes and "bypass loaders ignore" in notes and "applies it exactly" not in notes


def test_the_bypass_loader_ignores_magnitudes_and_a_dora_on_top_of_it_is_refused(tmp_path):
    case, bypass = Case.of(WAN, tmp_path), comfy.sd.load_bypass_lora_for_models
    file = dora_on(case)[1]
    factors_alone = {key: value for key, value in file.items() if not key.endswith("dora_scale")}
    assert torch.equal(*(with_lora(case, each, bypass).hosts_error()[0] for each in (file, factors_alone)))
    with pytest.raises(KilnError, match=r"has a bypass LoRA, .* apply it with Load LoRA"):
        with_lora(case, factors_alone, bypass).train(steps=1, adapter="dora")


@pytest.fixture(scope="module")
def stock():
    with torch.inference_mode():
        return StockModel(*load_tiny_stock())


@pytest.fixture
def folder(tmp_path):
    for number in range(3):
        write_picture(tmp_path / f"data/{number}.png", pixels(number), "a red ring")
    return tmp_path


@torch.inference_mode()
def train(stock, folder, run, options=None, progress=silent, **settings):
    data = data_in(folder, stock, **options or {})
    return train_lora(trainable(stock), data, brief(**{"preview_prompts": ()} | settings), folder / run, progress)


def logged(trained, field):
    return [event[field] for event in trained.run.events() if field in event]


def test_all_options_at_once_resume_exactly_and_previews_change_nothing(stock, folder):
    settings = {"epochs": 2, "adapter": "dora", "ema_decay": 0.9, "optimizer_args": "betas=0.8,0.9", "blocks": "0-1"}
    settings |= {"schedule": "cosine_with_restarts", "schedule_cycles": 2, "cut_below": 300, "preservation_weight": 2}
    whole, before = train(stock, folder, "whole", WORDS, **settings), state(stock.patcher)

    def cancel(stage, done, total):
        if (stage, done) == ("Training", 3):
            raise KeyboardInterrupt

    settings |= {"preview_prompts": ("a red ring", "a square"), "save_every": 2}
    with pytest.raises(KeyboardInterrupt):
        train(stock, folder, "pieces", WORDS, cancel, **settings)
    pieces = train(stock, folder, "pieces", WORDS, **settings)
    torch.testing.assert_close(load_file(pieces.run.lora), load_file(whole.run.lora), atol=0, rtol=0)
    assert "Continued from step 3." in pieces.report.notes and not logged(pieces, "reason")
    assert logged(pieces, "preservation_loss") == logged(whole, "preservation_loss") and whole.settings.steps == 6
    assert state(stock.patcher) == before


def test_a_run_goes_on_from_the_average_of_a_dora(stock, folder):
    options, settings = {"validation_split": 0.4}, {"adapter": "dora", "blocks": "0-1"}
    first = train(stock, folder, "first", options, steps=4, ema_decay=0.9, **settings)
    second = train(stock, folder, "second", options, start_from=first.run.lora, **settings)
    applied = train(stock.with_lora(first.run.lora), folder, "applied", options, blocks="0")
    base, ended = logged(first, "validation_loss")
    assert ended != pytest.approx(base, rel=1e-2)
    assert [logged(each, "validation_loss")[0] for each in (second, applied)] == pytest.approx([ended] * 2, rel=1e-4)


def test_preservation_gives_the_model_the_class_caption_on_the_same_noisy_latent(stock, folder):
    with watched(stock.patcher) as calls:
        train(stock, folder, "run", WORDS)
    concept, base, own = calls["training"][-3:]
    assert torch.equal(concept["x"], base["x"]) and torch.equal(concept["x"], own["x"])
    for call, caption in ((concept, "a red ring"), (base, "a red square"), (own, "a red square")):
        with torch.inference_mode():
            ((_, expected),) = stock.clip.encode_from_tokens_scheduled(stock.clip.tokenize(caption))
        torch.testing.assert_close(call["y"], expected["pooled_output"])


def test_a_mask_file_weighs_the_loss(stock, tmp_path, monkeypatch):
    errors, stream_errors = [], objective.stream_errors
    monkeypatch.setattr(objective, "stream_errors", lambda *given: errors.append(stream_errors(*given)) or errors[-1])
    write_picture(tmp_path / "data/a.png", pixels(0), "a red ring")
    mask = Image.new("L", (SIDE, SIDE), 0)
    mask.paste(255, (0, 0, SIDE // 4, SIDE))
    mask.paste(51, (SIDE // 4, 0, SIDE // 2, SIDE))
    mask.save(tmp_path / "data/a-masklabel.png")
    (loss,) = logged(train(stock, tmp_path, "run"), "loss")
    white, grey, *_ = (part.mean().item() for part in errors[-1][0].square().chunk(4, dim=-1))
    assert loss == pytest.approx((white + 0.2 * grey) / 4, rel=1e-3)
