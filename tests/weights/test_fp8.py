import json

import pytest
import torch
from kit import CPU, hunyuan_tensors, in_file_naming, saved, with_dit

from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.sample.sampler import sample
from framekiln.core.settings.request import Request
from framekiln.core.weights.naming import WeightSlice
from framekiln.core.weights.quantized import set_quantized_weight, to_8_bits

FORMS = ["plain", "marker", "header", "per layer"]


def quantized(tensors, form, kind="float8_e4m3fn", marker="blocks."):
    """The file's tensors and metadata, and the dense weights that they stand for."""
    stored, dense, layers = dict(tensors), dict(tensors), {}
    for key, weight in tensors.items():
        if marker in key and weight.ndim == 2:
            layer, scale = (
                key.removesuffix(".weight"),
                torch.tensor(1.0) if form == "plain" else weight.abs().max() / 400,
            )
            stored[key] = (weight / scale).to(torch.float8_e4m3fn)
            dense[key], layers[layer] = stored[key].float() * scale, {"format": kind}
            if form == "marker":
                stored |= {f"{layer}.scale_weight": scale, f"{layer}.scale_input": torch.ones(())}
                stored["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
            elif form != "plain":
                stored[f"{layer}.weight_scale"] = scale
            if form == "per layer":
                stored[f"{layer}.comfy_quant"] = torch.tensor(
                    list(json.dumps(layers[layer]).encode()), dtype=torch.uint8
                )
    return stored, {"_quantization_metadata": json.dumps({"layers": layers})} if form == "header" else None, dense


def latent(model):
    return sample(model, Request('a red circle "moving" left', steps=2), CPU).latent


@pytest.mark.parametrize("form", FORMS)
def test_fp8_files_stay_at_8_bits_and_equal_their_dense_values(tmp_path, form):
    stored, metadata, dense = quantized(hunyuan_tensors(), form)
    model = with_dit("tiny-hunyuan15", saved(stored, tmp_path / "fp8.safetensors", metadata))
    torch.testing.assert_close(
        latent(model), latent(with_dit("tiny-hunyuan15", saved(dense, tmp_path / "dense.safetensors")))
    )
    with model.use(["dit"], CPU) as loaded:
        assert {p.dtype for p in loaded.nets["dit"].transformer_blocks.parameters() if p.ndim == 2} == {
            torch.float8_e4m3fn
        }


def test_a_scaled_fp8_text_encoder(tmp_path):
    """Single files have heads of 128, so this one is a wider Qwen of its own."""
    from transformers import Qwen2Config, Qwen2Model

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 3}
    qwen = Qwen2Model(Qwen2Config(vocab_size=700, hidden_size=128, intermediate_size=64, **sizes))
    stored, _, dense = quantized({f"model.{k}": v for k, v in qwen.state_dict().items()}, "marker", marker="layers.")
    states = []
    for name, tensors in (("fp8", stored), ("dense", dense)):
        spec = open_model("tiny-hunyuan15", {"text_encoder": saved(tensors, tmp_path / name)}).spec("text_encoder")
        states.append(spec.load(torch.float32, CPU)(torch.arange(9)[None]).last_hidden_state)
    torch.testing.assert_close(*states)


def test_gradients_pass_through_fp8_weights_without_keeping_them_dequantized(tmp_path):
    stored, _, dense = quantized(hunyuan_tensors(), "marker")
    gradients, kept = [], []
    for name, tensors in (("dense", dense), ("fp8", stored)):
        net = with_dit("tiny-hunyuan15", saved(tensors, tmp_path / name)).spec("dit").load(torch.float32, CPU)
        x, kept = torch.ones(2, 128, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t) or t, lambda t: t):
            net.transformer_blocks[0].attn.to_q(x).square().sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)
    assert [tensor.dtype for tensor in kept if tensor.shape == (128, 128)] == [torch.float8_e4m3fn]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("per_row", [True, False])
@pytest.mark.parametrize("rows", [1, 200])
def test_an_fp8_layer_trains_within_its_dtypes_rounding_on_few_rows_and_many(dtype, per_row, rows):
    """The inputs are large enough that fp16 would overflow on the weight's unscaled values."""
    layer = torch.nn.Linear(256, 128).to(dtype).requires_grad_(False)
    weight = to_8_bits(layer.weight, torch.float8_e4m3fn, per_row=per_row)
    set_quantized_weight(layer, weight, dtype)
    x, above = (100 * torch.randn(1, rows, 256)).to(dtype).requires_grad_(), torch.randn(1, rows, 128).to(dtype)
    (output := layer(x)).backward(above)
    dense = weight.values.double() * weight.scale
    for found, exact in ((output, x.double() @ dense.T + layer.bias), (x.grad, above.double() @ dense)):
        assert found.dtype == dtype and (found - exact).norm() < max(1e-6, torch.finfo(dtype).eps) * exact.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 200])
def test_an_fp32_layer_with_fp8_weights_follows_autocast_without_overflow(dtype, rows):
    layer = torch.nn.Linear(256, 128).requires_grad_(False)
    weight = to_8_bits(layer.weight, torch.float8_e4m3fn, per_row=True)
    set_quantized_weight(layer, weight, torch.float32)
    x = 100 * torch.randn(1, rows, 256)
    with torch.autocast("cpu", dtype):
        output = layer(x)
    exact = x.double() @ (weight.values.double() * weight.scale).T + layer.bias
    assert output.dtype == dtype and (output - exact).norm() < torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("form", ["header", "per layer"])
@pytest.mark.parametrize("kind", ["nvfp4", "mxfp8", "convrot_w4a4"])
def test_other_quantizations_are_refused_by_name(tmp_path, form, kind):
    stored, metadata, _ = quantized(in_file_naming(open_model("tiny-hunyuan15"), "dit", WeightSlice), form, kind)
    with pytest.raises(KilnError, match=f"quantized as {kind}"):
        open_model(saved(stored, tmp_path / "dit.safetensors", metadata)).check(["dit"])


@pytest.mark.parametrize("form", FORMS[1:])
def test_a_lost_scale_is_noticed(tmp_path, form):
    stored, metadata, _ = quantized(hunyuan_tensors(), form)
    lost = {
        key: value
        for key, value in stored.items()
        if not (key.startswith("double_blocks.1.img_attn_proj.") and "scale" in key)
    }
    with pytest.raises(KilnError, match=r"double_blocks.1.img_attn_proj.weight lacks its scale"):
        open_model(saved(lost, tmp_path / "dit.safetensors", metadata)).check(["dit"])
