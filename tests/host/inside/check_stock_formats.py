"""Files in each number format, through the stock loader."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file
from stock_cases import Case, build, distance, family

# isort: split
import comfy.model_management
import comfy.sd
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor
from pack.core.errors import KilnError

SPEC = family("WAN21_T2V", dim=256, ffn_dim=512, text_dim=4096) | {"text": [1, 5, 4096], "latent": [16, 2, 8, 8]}
SCALED = {
    "scaled fp8": ({"format": "float8_e4m3fn"}, {"scale": "recalculate"}),
    "mxfp8": ({"format": "mxfp8"}, {}),
    "nvfp4": ({"format": "nvfp4"}, {"scale": "recalculate"}),
    "int8": ({"format": "int8_tensorwise"}, {"per_channel": True}),
    "ConvRot int8": ({"format": "int8_tensorwise", "convrot": True}, {"per_channel": True, "convrot": True}),
    "ConvRot int4": ({"format": "convrot_w4a4"}, {}),
}
"""What the file says of a layer, and how the host is asked to quantize it."""
CAST = {
    "bf16": {"dtype": torch.bfloat16},
    "fp16": {"dtype": torch.float16},
    "fp8": {"dtype": torch.float8_e4m3fn},
    "fp8 fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
}
"""The loader's options."""


def quantized(tensors, described, arguments):
    stored = dict(tensors)
    for key, weight in tensors.items():
        if key.startswith("blocks.") and key.endswith(".weight") and weight.ndim == 2:
            layout = QUANT_ALGOS[described["format"]]["comfy_tensor_layout"]
            stored |= QuantizedTensor.from_float(weight, layout, **arguments).state_dict(key)
            stored[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(
                list(json.dumps(described).encode())
            ).byte()
    return stored


@torch.inference_mode()
def loaded(folder, form):
    tensors = build(SPEC).model.diffusion_model.state_dict()
    save_file(quantized(tensors, *SCALED[form]) if form in SCALED else tensors, file := folder / "wan.safetensors")
    return Case.of(SPEC, folder, comfy.sd.load_diffusion_model(str(file), CAST.get(form, {})))


@torch.inference_mode()
def dequantized(case):
    twin = build(SPEC)
    for name, weight in twin.model.diffusion_model.named_parameters():
        stored = case.stock.net.get_parameter(name)
        weight.copy_(stored.dequantize() if isinstance(stored, QuantizedTensor) else stored)
    return case.on(twin)


def storage(case):
    return [
        (type(weight), weight.dtype, getattr(weight, "_qdata", weight).nbytes) for weight in case.stock.net.parameters()
    ]


@pytest.mark.parametrize("form", [*SCALED, *CAST, "scaled fp8 with fp8 products"])
def test_each_format_trains_within_twice_its_forwards_own_error(tmp_path, monkeypatch, form):
    if form.endswith(("fast", "products")):
        monkeypatch.setattr(comfy.model_management, "supports_fp8_compute", lambda device=None: True)
    if form in ("bf16", "fp16"):  # As on a GPU, which computes in them.
        monkeypatch.setattr(comfy.model_management, "unet_manual_cast", lambda *args, **kwargs: None)
    case = loaded(tmp_path, form.removesuffix(" with fp8 products"))
    twin, adapter, stored = dequantized(case), case.adapter(), storage(case)
    assert case.stock.dtype == (CAST[form]["dtype"] if form in ("bf16", "fp16") else torch.float32)

    with case.beside(adapter), twin.beside(adapter):
        forward = distance(case.hosts_output(), twin.hosts_output())
    expected = twin.gradient(adapter)
    errors = [distance(case.gradient(adapter, checkpointing), expected) for checkpointing in (True, False)]
    print(f"{form}: forward {forward:.1e}, gradient {max(errors):.1e}")
    assert max(errors) <= max(2 * forward, 1e-5), "fp32's own rounding is the floor"

    with case.training(adapter) as network:
        case.our_error(network)[1].backward()
        assert [size for *_, size in storage(case)] == [size for *_, size in stored]
    before = case.hosts_error()
    trained = case.train(steps=8, rank=4, learning_rate=3e-3, min_timestep=500, max_timestep=700)
    with torch.inference_mode():
        lora = comfy.utils.load_torch_file(str(trained.run.lora))
        bypassed = comfy.sd.load_bypass_lora_for_models(case.stock.patcher, None, lora, 1.0, 0)[0]
    assert case.on(bypassed).hosts_error()[1] < before[1]
    assert torch.equal(case.hosts_error()[0], before[0]) and storage(case) == stored
    assert ("kept in" in trained.report.engaged["model"]) == (form not in ("bf16", "fp16"))


@pytest.mark.parametrize("form", ["fp8", "scaled fp8", "ConvRot int8", "nvfp4"])
def test_the_report_gives_the_noise_that_the_stock_loader_will_add(tmp_path, form):
    case = loaded(tmp_path, form)
    trained = case.train(steps=2, rank=4, learning_rate=2e-3)
    (note,) = (note for note in trained.report.notes if "Bypass" in note)
    reported = int(re.search(r"(\d+)%", note)[1]) / 100

    twin = dequantized(case)
    base = twin.stock.net.blocks[0].ffn[0].weight.clone()
    with torch.inference_mode():
        comfy.model_management.load_models_gpu(
            [each.stock.with_lora(trained.run.lora).patcher for each in (case, twin)]
        )
    merged, exact = (each.stock.net.blocks[0].ffn[0].weight for each in (dequantized(case), twin))
    assert reported == pytest.approx(distance(merged - base, exact - base), rel=0.25)


def test_a_dense_file_gets_no_word_on_noise(tmp_path):
    assert not any("Bypass" in note for note in loaded(tmp_path, "bf16").train(steps=1).report.notes)


def test_another_packs_format_is_refused_by_name(tmp_path):
    class GGMLTensor(torch.Tensor):
        pass

    case = loaded(tmp_path, "bf16")
    case.stock.net.blocks[1].ffn[0]._parameters["weight"] = torch.zeros(4, dtype=torch.uint8).as_subclass(GGMLTensor)
    with pytest.raises(KilnError, match=r"wan.safetensors holds GGUF weights, in blocks.1.ffn.0 .* load a bf16"):
        case.train(steps=1)
