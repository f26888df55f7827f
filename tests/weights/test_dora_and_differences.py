"""DoRAs and weight differences equal a merge, with every accelerator."""

import functools
from dataclasses import replace
from pathlib import Path

import kit
import lora_files
import pytest
import torch
from accelerated import accelerated, error, lora_gradients, sampled
from safetensors.torch import load_file

from framekiln.core.accel import compile as tiers
from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.model.export import describe_saved, save_quantized
from framekiln.core.weights.checkpoint import Checkpoint
from framekiln.core.weights.quantized import dense_weight, is_quantized

MODELS = ["tiny-anima", "tiny-hunyuan15"]
tiny = functools.cache(open_model)


def latent(model):
    return sampled(model, steps=1, cfg=1, width=32, height=32, frames=1).latent


def with_weights(name, weights, file):
    adapter = {key: value for key, value in kit.anima_tensors("").items() if key.startswith("llm_adapter.")}
    return kit.with_dit(name, kit.saved(weights | adapter if name == "tiny-anima" else weights, file))


@pytest.fixture(scope="module", params=MODELS)
def stacked(request, tmp_path_factory):
    """A model with every kind of file at once, and one with them merged."""
    folder = tmp_path_factory.mktemp("stacked")
    torch.manual_seed(0)
    model, weights = lora_files.stack(tiny(request.param), "stacked", folder)
    return model, with_weights(request.param, weights, folder / "merged.safetensors")


@pytest.mark.parametrize("stack", lora_files.STACKS)
def test_a_file_equals_merged_weights_and_leaves_the_base_alone(tmp_path, stack):
    """This family has the fused, swapped and biased layers, a convolution and a table."""
    base = tiny("tiny-hunyuan15")
    before, (model, weights) = latent(base), lora_files.stack(base, stack, tmp_path)
    ours = latent(model)
    assert error(ours, latent(with_weights("tiny-hunyuan15", weights, tmp_path / "merged.safetensors"))) < 1e-4
    assert error(ours, before) > 0.02 and torch.equal(latent(base), before)


@pytest.mark.parametrize("ending", ["lora_magnitude_vector", "lora_magnitude_vector.default.weight", "dora_scale"])
def test_a_flat_magnitude_vector_gives_pefts_own_output(tmp_path, ending):
    from peft import LoraConfig, inject_adapter_in_model

    model, path = tiny("tiny-hunyuan15"), "transformer_blocks.0.ff.net.2"
    config = LoraConfig(r=4, lora_alpha=4, use_dora=True, target_modules=[path], init_lora_weights=False)
    layer = inject_adapter_in_model(config, model.spec("dit").load(torch.float32, kit.CPU)).get_submodule(path)
    layer.lora_magnitude_vector["default"].weight.data *= 0.5 + torch.rand(layer.out_features)
    tensors = {f"{path}.{key}": value for key, value in layer.state_dict().items() if key.startswith("lora_")}
    tensors[f"{path}.{ending}"] = tensors.pop(f"{path}.lora_magnitude_vector.default.weight")
    x = torch.randn(8, layer.in_features)
    with model.with_lora(kit.saved(tensors, tmp_path / "dora.safetensors")).use(["dit"], kit.CPU) as loaded:
        assert error(loaded.nets["dit"].get_submodule(path)(x), layer(x)) < 1e-5


@pytest.mark.parametrize("stacked", ["tiny-hunyuan15"], indirect=True)
def test_offload_and_compile_change_nothing(stacked, monkeypatch):
    model, merged = stacked
    monkeypatch.setattr(tiers, "_compile", lambda function, *_: torch.compile(function, backend="eager", dynamic=True))
    request = {"steps": 1, "cfg": 1, "width": 32, "height": 32, "frames": 1}
    result = sampled(accelerated(model, tier="compile", offload_blocks=99), **request)
    torch.compiler.reset()
    assert {"compile", "dit offload"} <= result.report.engaged.keys()
    assert error(result.latent, latent(merged)) < 1e-4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_16_bits_cost_no_more_than_with_merged_weights(stacked, device):
    request = {"steps": 1, "cfg": 1, "width": 32, "height": 32, "frames": 1}
    ours, merged = (
        sampled(replace(accelerated(model, offload_blocks=2), precision="bf16"), torch.device(device), **request).latent
        for model in stacked
    )
    right = latent(stacked[1])
    assert error(ours, right) < 3 * error(merged, right)


def test_gradients_flow_through_them(stacked):
    model, merged = stacked
    assert error(lora_gradients(accelerated(model, offload_blocks=99)), lora_gradients(merged)) < 1e-3


@pytest.mark.parametrize("scheme", ["int8", "fp8_storage", "int4"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_dora_on_a_quantized_layer_has_the_lengths_that_it_asks_for(tmp_path, scheme, axis):
    path, lengths = "transformer_blocks.1.ff.net.0.proj", 1 + torch.rand((512, 128)[axis])
    down, up = torch.randn(4, 128) / 8, torch.randn(512, 4) / 8
    tensors = {f"{path}.lora_A.weight": down, f"{path}.lora_B.weight": up, f"{path}.dora_scale": lengths}
    model = accelerated(open_model("tiny-anima"), quantize=scheme)
    with model.with_lora(kit.saved(tensors, tmp_path / "dora.safetensors")).use(["dit"], kit.CPU) as loaded:
        layer = loaded.nets["dit"].get_submodule(path)
        ours, direction = layer(torch.eye(128)).T, dense_weight(layer) + up @ down
        assert is_quantized(layer)
    assert error(ours, torch.nn.functional.normalize(direction, dim=1 - axis) * lengths.unsqueeze(1 - axis)) < 1e-5


def test_save_quantized_merges_them(stacked, tmp_path):
    files = [tmp_path / "ours.safetensors", tmp_path / "merged.safetensors"]
    for model, file in zip(stacked, files, strict=True):
        save_quantized(model, file, "int8")
    ours, right = map(load_file, files)
    for key, value in right.items():  # The tiny models' dense tensors are saved in 16 bits.
        assert (ours[key].float() - value.float()).norm() <= 4e-3 * value.float().norm(), key


def test_save_quantized_names_what_its_file_cannot_hold(tmp_path, capsys):
    tensors = {"lora_unet_t_embedding_norm.diff": torch.ones(128), "lora_te_norm.diff": torch.ones(64)}
    file = kit.saved(tensors, tmp_path / "loras/both.safetensors")
    result = kit.command(capsys, "quantize", "--model", "tiny-anima", "--lora", file, "--out", tmp_path)
    assert result["engaged"] == {"LoRA loras/both.safetensors": "2 modules matched, strength 1 (weight difference)"}
    unopenable, left_out = result["notes"]
    assert "text encoder, which is not in the saved file" in left_out
    assert "takes num_layers to be 10 and tiny-anima has 6" in unopenable
    assert not describe_saved(tiny("tiny-hunyuan15")).lines()

    again = kit.command(
        capsys, "quantize", "--model", result["file"], "--lora", file, "--lora-strength", 0.5, "--out", tmp_path
    )
    listed = Checkpoint.open(Path(again["file"])).metadata["modelspec.merged_from"]
    assert listed == "tiny-anima, both at 1, both at 0.5"


def test_a_saved_file_keeps_its_defaults_under_any_name(tmp_path):
    model = open_model(kit.saved(kit.hunyuan_tensors(), tmp_path / "hunyuanvideo1.5_720p_i2v_distilled.safetensors"))
    for name in ("mine", "480p_t2v"):
        save_quantized(model, file := tmp_path / f"{name}.safetensors", "int8")
        defaults = open_model(file).defaults
        assert defaults == model.defaults
        assert (defaults.width, defaults.height, defaults.cfg, defaults.shift) == (1280, 720, 1, 7)
    damaged = kit.saved(kit.hunyuan_tensors(), tmp_path / "damaged.safetensors", {"framekiln.defaults": "{"})
    with pytest.raises(KilnError, match=r"damaged\.safetensors may hold only numbers"):
        open_model(damaged)
