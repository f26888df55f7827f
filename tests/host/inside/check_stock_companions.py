"""Two experts, and a turbo model's training adapter."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import stand_ins
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from stock_cases import WAN, build, distance, seeded, state
from task_files import CAPTION, brief, data_in, pixels, train, trainable, watched, write_clip, write_picture

# isort: split
from pack.core.errors import KilnError
from pack.core.pipeline.compare.comparison import compare_checkpoints, runs_at
from pack.core.pipeline.training import train_lora
from pack.core.settings.compare import CompareSettings
from pack.core.settings.request import Request
from pack.nodes.host.stock import tiny
from pack.nodes.host.stock.comparing import StockSubject
from pack.nodes.host.stock.experts import train_experts
from pack.nodes.host.stock.model import StockModel


@pytest.fixture(autouse=True)
def as_in_a_node():
    with torch.inference_mode():
        yield


def experts(*names):
    high, low = build(WAN), build(WAN)
    low.model.diffusion_model.head.head.weight.mul_(2)
    for patcher, name in zip((high, low), names, strict=True):
        patcher.cached_patcher_init = None, (f"wan2.2_t2v_{name}.safetensors",)
    return StockModel(high, stand_ins.seeing_clip(32), stand_ins.vae(16, 8, 4), low_noise=low)


def test_each_expert_sees_only_its_own_range_and_is_alone_on_the_device(tmp_path):
    from comfy.model_management import loaded_models

    stock = experts("high_noise", "low_noise")
    for seed in range(3):
        write_clip(tmp_path / f"data/{seed}.mkv", pixels(seed, 5), 16)
    data, loaded = data_in(tmp_path, stock, frames=5, resolution=32, validation_split=0.34), set()

    def count(*progress):
        loaded.add(sum(each.model in (stock.patcher.model, stock.low_noise.model) for each in loaded_models()))

    def one(model, settings, suffix):
        return train_lora(model, data, settings, tmp_path / f"run{suffix}", count)

    with watched(stock.patcher) as high, watched(stock.low_noise) as low:
        runs = train_experts(trainable(stock), brief(steps=12, preview_steps=10), one)
    for kind in ("training", "sampling"):
        above, below = (torch.cat([call["sigma"] for call in calls[kind]]) for calls in (high, low))
        assert above.min() >= 0.875 > below.max() and len(above.unique()) > 2 < len(below.unique())
    assert max(loaded) == 1
    assert [each.run.folder.name for each in runs] == ["run_high_noise", "run_low_noise"]
    assert all(Image.open(each.run.preview(12, 0, ".webp")).n_frames > 1 for each in runs)
    both = stock.with_loras([each.run.lora for each in runs])
    first, second = (
        next(iter(patcher.patches.values()))[0][1].weights[0] for patcher in (both.patcher, both.low_noise)
    )
    assert first.any() and second.any() and not torch.equal(first, second)

    shown = runs_at(runs[1].run.folder, 2)
    with watched(stock.patcher) as high, watched(stock.low_noise) as low:
        grid = compare_checkpoints(
            StockSubject(trainable(both).encoders), shown, CompareSettings(), Request("", "", 0, 32, 32, 5, 4, 1)
        )
    above, below = (torch.cat([call["sigma"] for call in calls["sampling"]]) for calls in (high, low))
    assert above.min() >= 0.875 > below.max() and len(above) + len(below) == 8 and grid.length == 5
    assert not grid.subject.loras and not np.array_equal(grid.cells[0, 0], grid.cells[0, 1])

    forks = train_experts(trainable(stock), brief(steps=13, preview_prompts=(), fork_from=runs[1].run.lora), one)
    for fork, parent in zip(forks, runs, strict=True):
        assert f"{parent.run.folder.name}-2 goes on from step 12 of {parent.run.folder.name}," in fork.report.notes[0]


def test_swapped_experts_are_refused():
    with pytest.raises(KilnError, match="connect the high-noise expert to the first"):
        experts("low_noise", "high_noise").check()


def tiny_stock(folder):
    write_picture(folder / "data/a.png", pixels(0), CAPTION)
    return StockModel(*tiny.load_tiny_stock())


def write_adapter(path, name="diffusion_model.double_blocks.0.img_attn.qkv", rows=384):
    generator = seeded(0)
    shapes = {"lora_A": (3, 128), "lora_B": (rows, 3)}
    save_file(
        {f"{name}.{key}.weight": torch.randn(size, generator=generator) / 4 for key, size in shapes.items()}, path
    )
    return path


@pytest.mark.parametrize(
    "layer",
    [("diffusion_model.double_blocks.0.img_attn.qkv", 384), ("transformer.transformer_blocks.0.attn.to_v", 128)],
)
def test_a_training_adapter_is_on_in_training_and_off_in_previews_and_the_file(tmp_path, layer):
    stock, file = tiny_stock(tmp_path), write_adapter(tmp_path / "adapter.safetensors", *layer)
    before = state(stock.patcher)
    models = {"plain": stock, "turbo": replace(stock, training_adapter=file), "merged": stock.with_lora(file)}
    runs = {name: train(model, tmp_path, run=name, preview_steps=2).run for name, model in models.items()}
    losses = {name: next(e["loss"] for e in run.events() if "loss" in e) for name, run in runs.items()}
    assert losses["turbo"] == pytest.approx(losses["merged"], rel=1e-4) != losses["plain"]
    previews = {name: np.asarray(Image.open(run.preview(0, 0, ".png"))) for name, run in runs.items()}
    assert np.array_equal(previews["turbo"], previews["plain"])
    assert not np.array_equal(previews["merged"], previews["plain"])

    # The file is the one that training on top of the adapter gives, and that holds only the new LoRA.
    saved, on_top = (load_file(runs[name].lora) for name in ("turbo", "merged"))
    assert {key: value.shape for key, value in saved.items()} == {key: value.shape for key, value in on_top.items()}
    assert distance(*(torch.cat([each[key].flatten() for key in saved]) for each in (saved, on_top))) < 1e-3
    assert state(stock.patcher) == before


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (("diffusion_model.blocks.9.q", 384), "fit no layer"),
        (("diffusion_model.double_blocks.0.img_attn.qkv", 8), "size"),
    ],
)
def test_another_models_training_adapter_is_refused(tmp_path, layer, cause):
    stock = replace(tiny_stock(tmp_path), training_adapter=write_adapter(tmp_path / "other.safetensors", *layer))
    with pytest.raises(KilnError, match=f"other.safetensors .*{cause}"):
        train(stock, tmp_path)
    assert not (tmp_path / "cache").exists()


def test_a_distilled_model_without_an_adapter_gets_a_warning(tmp_path):
    stock = tiny_stock(tmp_path)
    stock.patcher.cached_patcher_init = None, (shutil.copy(tiny.FOLDER / tiny.MODEL_FILE, tmp_path / "turbo.sft"),)
    adapted = replace(stock, training_adapter=write_adapter(tmp_path / "adapter.safetensors"))
    warned, quiet = (
        "\n".join(train(model, tmp_path, run=name, preview_prompts=()).report.lines())
        for name, model in (("warned", stock), ("quiet", adapted))
    )
    assert "is distilled" in warned and "choose a training_adapter" in warned and "is distilled" not in quiet
