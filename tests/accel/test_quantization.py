import os
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from accelerated import error
from kit import CPU, run_process, saved, with_dit
from safetensors.torch import load_file

from framekiln.core.accel import products, quantize
from framekiln.core.accel.hardware import Hardware
from framekiln.core.accel.training_products import training_products
from framekiln.core.demo.judge import colour_of
from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.files import replacing
from framekiln.core.model.export import save_quantized
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.sample.conditions import encode_conditions
from framekiln.core.sample.sampler import sample
from framekiln.core.settings.accel import AccelSettings
from framekiln.core.settings.request import Request
from framekiln.core.settings.train import TrainSettings
from framekiln.core.weights import quantized

MODELS = ["tiny-anima", "tiny-hunyuan15"]
ERRORS = {"int8": 0.02, "fp8_storage": 0.04, "fp8_compute": 0.06, "int4": 0.12}
"""Of one layer's output. Rounding to 127 levels, to 3 bits of mantissa (twice, with the inputs), and to 16 levels."""
PART_ERRORS = {
    "tiny-anima": {
        "quantize": {"int8": 0.037, "fp8_storage": 0.032, "fp8_compute": 0.09, "int4": 0.1},
        "quantize_text_encoder": {"int8": 0.002, "fp8_storage": 0.01, "fp8_compute": 0.01, "int4": 0.015},
        "quantize_vae": {"int8": 0.002, "fp8_storage": 0.008, "int4": 0.02},
    },
    "tiny-hunyuan15": {
        "quantize": {"int8": 0.015, "fp8_storage": 0.037, "fp8_compute": 0.06, "int4": 0.11},
        "quantize_text_encoder": {"int8": 1e-4, "fp8_storage": 4e-4, "fp8_compute": 5e-4, "int4": 1.4e-3},
        "quantize_vae": {"int8": 0.002, "fp8_storage": 0.006, "int4": 0.02},
    },
}
"""About 1.5 times what a CPU with int8 arithmetic gives.

They bound the pixels, where a purple circle for a red one scores 0.19. For the text encoder they bound its states,
as the tiny models' pixels hardly depend on those last digits.
"""


def gpu(name, capability):
    return Hardware(torch.device("cuda", 0), name, capability)


def run(model, **settings):
    return sample(replace(model, accel=AccelSettings(**settings)), Request("a red circle", steps=2, batch=2), CPU)


@pytest.fixture
def int8_products(monkeypatch):
    """On any CPU, however slowly."""
    monkeypatch.setattr(products, "int8_route", lambda hardware: products.int8_product)


@pytest.mark.usefixtures("int8_products")
@pytest.mark.parametrize("rows", [0, 1, 7, 64, 4099])
@pytest.mark.parametrize("scheme", ERRORS)
@torch.no_grad()
def test_a_layer_is_close_for_any_number_of_rows_and_zero_rows_stay_zero(scheme, rows):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(80, 48, bias=False), torch.randn(1, rows, 80)
    layer.weight[3], x[:, :1] = 0, 0
    expected, stored = layer(x), quantized.QuantizedWeight(layer.weight.data, None)
    assert quantize.Converter(scheme, quantize.Quantizable(""), Hardware(CPU), torch.float32)("", layer, stored)
    output = layer(x)
    assert (
        (output - expected).norm() <= ERRORS[scheme] * expected.norm()
        and not output[..., 3].any()
        and not output[:, :1].any()
    )


@pytest.mark.parametrize("per_row", [True, False])
def test_the_int8_product(per_row):
    x, weight = torch.randn(40, 64), torch.randn(32, 64)
    assert (
        error(products.int8_product(x, *quantized.to_8_bits(weight, torch.int8, per_row=per_row)), x @ weight.T) < 0.03
    )


@pytest.mark.parametrize(
    ("instructions", "vnni", "route"),
    [("AVX512", True, products.int8_product), ("AVX512", False, None), ("AVX2", False, None)],
)
def test_a_cpu_multiplies_in_int8_only_with_vnni(monkeypatch, instructions, vnni, route):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    assert products.int8_route(Hardware(CPU)) is route


@pytest.mark.parametrize(
    ("hardware", "order"),
    [
        (gpu("NVIDIA GeForce RTX 2080", (7, 5)), ["fp8_storage"]),
        (gpu("NVIDIA GeForce RTX 3060", (8, 6)), ["int8"]),
        (gpu("NVIDIA GeForce RTX 4090", (8, 9)), ["int8", "fp8_compute"]),
        (gpu("NVIDIA H100", (9, 0)), ["fp8_compute", "int8"]),
        (gpu("AMD Radeon RX 7900", (0, 0)), ["fp8_storage"]),
        (Hardware(torch.device("mps")), ["int8"]),
        (Hardware(CPU), ["int8"]),
    ],
)
def test_what_auto_tries(hardware, order):
    assert quantize.candidates("denoiser", hardware, 10**9) == order


def test_auto_spares_the_text_encoder_and_a_small_vae():
    assert [quantize.candidates("VAE", Hardware(CPU), values) for values in (127 * 10**6, 1261 * 10**6)] == [
        [],
        ["fp8_storage"],
    ]
    report = run(open_model("tiny-anima"), quantize="auto", quantize_text_encoder="auto", quantize_vae="auto").report
    assert (
        "int8" in report.engaged["dit quantization"]
        and {"text_encoder quantization", "vae quantization"} <= report.not_engaged.keys()
    )


def test_an_explicit_choice_is_never_swapped():
    with pytest.raises(KilnError, match=r"cannot be fp8_compute on NVIDIA GeForce RTX 3060.*RTX 40"):
        spec = open_model("tiny-anima").spec("dit")
        quantize.choose("fp8_compute", "denoiser", spec, gpu("NVIDIA GeForce RTX 3060", (8, 6)), torch.bfloat16)
    with pytest.raises(KilnError, match="VAE's quantization"):
        AccelSettings(quantize_vae="fp8_compute")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("part", ["quantize", "quantize_text_encoder", "quantize_vae"])
def test_each_part_is_quantized_on_its_own_and_off_restores_the_dense_model(name, part):
    def output(result, **settings):
        if part != "quantize_text_encoder":
            return result.pixels
        request = Request("a red circle", cfg=1)
        return encode_conditions(replace(model, accel=AccelSettings(**settings)), request, CPU, silent)[0]["states"]

    model = open_model(name)
    dense = run(model)
    for scheme, limit in PART_ERRORS[name][part].items():
        result = run(model, **{part: scheme})
        assert [scheme in how for feature, how in result.report.engaged.items() if "quantization" in feature] == [True]
        assert 0 < error(output(result, **{part: scheme}), output(dense)) < limit, scheme
        assert {colour_of(frame.numpy()) for frame in result.pixels.flatten(0, 1)} == {"red"}, scheme
        assert torch.equal(result.latent, dense.latent) == (part == "quantize_vae")
    assert torch.equal(run(model).pixels, dense.pixels)


@pytest.mark.usefixtures("int8_products")
@pytest.mark.parametrize("scheme", ["int8", "fp8_compute"])
def test_a_model_loaded_for_training_never_rounds_activations_and_sampling_still_does(scheme):
    model = replace(open_model("tiny-anima"), accel=AccelSettings(quantize=scheme))
    x = torch.randn(64, 128)

    @torch.no_grad()
    def rounds(training):
        with model.use(["dit"], CPU, training=training) as loaded, ExitStack() as stack:
            if training:
                stack.enter_context(training_products(loaded.nets["dit"], TrainSettings(), CPU, Report()))
            layer = loaded.nets["dit"].transformer_blocks[0].attn1.to_q
            return not torch.equal(layer(x), torch.nn.functional.linear(x, quantized.dense_weight(layer)))

    assert [rounds(training) for training in (True, False, True)] == [False, True, False]


def test_sensitive_layers_stay_dense_and_no_dense_model_is_ever_held(monkeypatch):
    model, real, most = (
        replace(open_model("tiny-anima"), accel=AccelSettings(quantize="int4")),
        quantize.Converter.__call__,
        [],
    )
    layers = []

    def watch(converter, path, layer, stored):
        most.append(sum(held.weight.is_floating_point() for held in layers))
        layers.extend([layer] * (".ff." in path or ".to_" in path))
        return real(converter, path, layer, stored)

    monkeypatch.setattr(quantize.Converter, "__call__", watch)
    with model.use(["dit"], CPU) as loaded:
        dit = loaded.nets["dit"]
        block = dit.transformer_blocks[0]
        kinds = [
            layer.weight.dtype for layer in (block.attn1.to_q, block.norm1.linear_2, dit.proj_out, dit.patch_embed.proj)
        ]
    assert kinds == [torch.uint8, torch.int8, torch.float16, torch.float16] and len(layers) == 60 and max(most) == 0


def fail(*args, **kwargs):
    raise RuntimeError("injected")


def test_a_kernel_that_fails_its_trial_leaves_auto_dense_and_stops_an_explicit_choice(monkeypatch):
    model = open_model("tiny-anima")
    dense = run(model)
    for broken in (fail, lambda x, weight, scale: torch.full((len(x), len(weight)), torch.nan)):
        monkeypatch.setattr(products, "int8_route", lambda hardware, broken=broken: broken)
        fallen = run(model, quantize="auto")
        assert (
            torch.equal(fallen.pixels, dense.pixels) and "int8 failed" in fallen.report.not_engaged["dit quantization"]
        )
        with pytest.raises(KilnError, match="cannot be int8"):
            run(model, quantize="int8")


@pytest.mark.usefixtures("int8_products")
@pytest.mark.parametrize("asked", ["auto", "int8"])
@pytest.mark.parametrize("fault", ["injected", "left dense", "a hook was left", "product was wrong"])
def test_a_fault_once_conversion_has_begun_fails_the_load(monkeypatch, asked, fault):
    model, real = open_model("tiny-anima"), quantize.Converter.__call__
    dense = run(model)

    def convert(converter, path, layer, stored):
        if path == "transformer_blocks.0.ff.net.2":
            if fault == "injected":
                fail()
            if fault == "left dense":
                return False
            real(converter, path, layer, stored)
            if "hook" in fault:
                layer.register_forward_pre_hook(lambda *_: None)
            else:
                layer.product = lambda x, weight, scale: x.new_zeros(len(x), len(weight))
            return True
        return real(converter, path, layer, stored)

    with monkeypatch.context() as patch, pytest.raises(KilnError, match=f"Quantizing .* failed .*{fault}.*not loaded"):
        patch.setattr(quantize.Converter, "__call__", convert)
        run(model, quantize=asked)
    assert not model.components["dit"].loaded and torch.equal(run(model).pixels, dense.pixels)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("form", "limit"), [("int8", ERRORS["int8"]), ("fp8", ERRORS["fp8_storage"])])
def test_a_saved_file_opens_again_at_8_bits_with_its_lora_merged(tmp_path, name, form, limit):
    module, rows = ("blocks_0_mlp_layer1", 512) if name == "tiny-anima" else ("double_blocks_0_img_attn_qkv", 384)
    generator = torch.Generator().manual_seed(0)
    lora = {
        f"lora_unet_{module}.lora_{half}.weight": torch.randn(shape, generator=generator) / 2
        for half, shape in (("down", (4, 128)), ("up", (rows, 4)))
    }
    model, file = open_model(name).with_lora(saved(lora, tmp_path / "lora.safetensors")), tmp_path / "q.safetensors"
    assert (
        save_quantized(model, file, form)
        == sum(value.itemsize == 1 and value.ndim == 2 for value in load_file(file).values())
        > 30
    )
    with model.use(["dit"], CPU) as ours, with_dit(name, file).use(["dit"], CPU) as reopened:
        for path, layer in ours.nets["dit"].named_modules():
            if isinstance(layer, torch.nn.Linear) and layer.weight.any():
                x = torch.randn(32, layer.in_features, generator=generator)
                assert error(reopened.nets["dit"].get_submodule(path)(x), layer(x)) < limit, path
    with pytest.raises(KilnError, match="already exists"):
        save_quantized(model, file, form)


def test_the_next_save_sweeps_what_a_killed_one_left_and_spares_a_running_one(tmp_path):
    script = f"""
import os, pathlib
from framekiln.core.files import replacing
with replacing(pathlib.Path({str(tmp_path)!r}, "killed.safetensors")) as partial:
    partial.write_bytes(b"half")
    os._exit(0)
"""
    run_process(sys.executable, "-P", "-c", script)
    (old := tmp_path / f".{'a' * 32}.partial").touch()
    os.utime(old, (0, 0))
    (elsewhere := tmp_path / f".{'b' * 32}.partial").touch()
    (users := tmp_path / "download.partial").touch()
    os.utime(users, (0, 0))
    with replacing(tmp_path / "running.safetensors") as running:
        running.touch()
        assert len(list(tmp_path.iterdir())) == 5
        save_quantized(open_model("tiny-anima"), file := tmp_path / "q.safetensors", "int8")
        assert set(tmp_path.iterdir()) == {file, running, elsewhere, users}


def test_a_cancelled_save_leaves_no_file(tmp_path):
    with pytest.raises(RuntimeError):
        save_quantized(
            open_model("tiny-anima"), tmp_path / "q.safetensors", "int8", lambda stage, done, total: done > 9 and fail()
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["int8_product", "fp8_product"])
def test_each_product_compiles(name):
    product, dtype = getattr(products, name), torch.float8_e4m3fn if name == "fp8_product" else torch.int8
    weight, scale = quantized.to_8_bits(torch.randn(48, 64), dtype)
    fast = torch.compile(product, dynamic=True, fullgraph=True, backend="aot_eager")
    for x in (torch.randn(40, 64), torch.randn(70, 64)):
        assert torch.equal(fast(x, weight, scale), product(x, weight, scale))
