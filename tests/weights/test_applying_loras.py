import pytest
import torch
from kit import CPU, anima_tensors, saved, with_dit

from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.sample.sampler import sample
from framekiln.core.settings.request import Request

_GENERATOR = torch.Generator().manual_seed(0)
DOWN, UP = torch.randn(4, 128, generator=_GENERATOR) / 8, torch.randn(512, 4, generator=_GENERATOR) / 2
KOHYA = "lora_unet_blocks_1_mlp_layer1"


def latent(model):
    return sample(model, Request("a red circle", steps=2), CPU).latent


def kohya(name=KOHYA, down=DOWN, up=UP):
    return {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up * 2, f"{name}.alpha": torch.tensor(2.0)}


@pytest.mark.parametrize(
    "tensors",
    [
        kohya(),
        {
            "diffusion_model.blocks.1.mlp.layer1.lora_A.weight": DOWN,
            "diffusion_model.blocks.1.mlp.layer1.lora_B.weight": UP,
        },
        {f"transformer.transformer_blocks.1.ff.net.0.proj.lora_{n}.weight": v for n, v in (("A", DOWN), ("B", UP))},
        {
            f"base_model.model.transformer_blocks.1.ff.net.0.proj.lora_{n}.default.weight": v
            for n, v in (("A", DOWN), ("B", UP))
        },
    ],
)
def test_each_naming_equals_merged_weights_and_leaves_the_base_alone(tmp_path, tensors):
    merged, base = anima_tensors(), open_model("tiny-anima")
    merged["net.blocks.1.mlp.layer1.weight"] += 0.7 * UP @ DOWN
    before, ours = latent(base), latent(base.with_lora(saved(tensors, tmp_path / "lora.safetensors"), 0.7))
    torch.testing.assert_close(ours, latent(with_dit("tiny-anima", saved(merged, tmp_path / "dit"))), atol=1e-4, rtol=0)
    assert (ours - before).abs().max() > 0.01
    assert torch.equal(latent(base), before)


def test_loras_add_up(tmp_path):
    base, file = open_model("tiny-anima"), saved(kohya(), tmp_path / "lora.safetensors")
    twice = base.with_lora(file, 0.25).with_lora(file, 0.75)
    torch.testing.assert_close(latent(twice), latent(base.with_lora(file)), atol=1e-4, rtol=0)


def test_a_text_encoder_lora_is_applied_even_to_a_remembered_prompt(tmp_path):
    base = open_model("tiny-anima")
    file = saved(kohya("lora_te_layers_0_mlp_up_proj", DOWN[:, :64], UP[:128]), tmp_path / "lora.safetensors")
    assert not torch.equal(latent(base), latent(base.with_lora(file)))


def test_every_lora_has_its_own_line_and_its_warnings_in_the_report(tmp_path):
    model, stale = open_model("tiny-anima"), {"sshs_model_hash": "0" * 64}
    mira, style = (tmp_path / run / "checkpoints/step-1.safetensors" for run in ("mira", "style"))
    for file, strength in ((saved(kohya(), mira), 0.3), (saved(kohya(), style, stale), 0.9), (mira, 0.1)):
        model = model.with_lora(file, strength)
    report = sample(model, Request("", steps=1), CPU).report
    assert {name: line for name, line in report.engaged.items() if name.startswith("LoRA")} == {
        "LoRA mira/checkpoints/step-1.safetensors": "1 modules matched, strength 0.3",
        "LoRA style/checkpoints/step-1.safetensors": "1 modules matched, strength 0.9",
        "LoRA mira/checkpoints/step-1.safetensors (2)": "1 modules matched, strength 0.1",
    }
    assert [note.split()[0] for note in report.notes if "SHA-256" in note] == ["style/checkpoints/step-1.safetensors"]


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (kohya("lora_unet_double_blocks_0_img_attn_qkv"), "None of the 3 tensors"),
        (kohya(down=DOWN[:, :64]), "another size"),
        (kohya(up=UP * torch.nan), "NaN"),
    ],
)
def test_a_lora_that_cannot_work_is_an_error(tmp_path, tensors, cause):
    with pytest.raises(KilnError, match=cause):
        open_model("tiny-anima").with_lora(saved(tensors, tmp_path / "lora.safetensors"))
