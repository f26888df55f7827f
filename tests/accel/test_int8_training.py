import json
from dataclasses import replace
from statistics import mean

import pytest
import torch
from accelerated import accelerated, error
from kit import CPU, cached, pictures, training, with_dit

from framekiln.core.accel import products, quantize
from framekiln.core.accel.hardware import Hardware
from framekiln.core.accel.training_products import training_products
from framekiln.core.demo.judge import colour_of, is_ring
from framekiln.core.demo.lessons import NEW_SHAPE
from framekiln.core.demo.shapes import COLOURS
from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.model.export import save_quantized
from framekiln.core.report import Report
from framekiln.core.sample.sampler import sample
from framekiln.core.settings.request import Request
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.run.folder import Run
from framekiln.core.weights import quantized
from framekiln.kernels.int8 import launch, ops, reference

SETTINGS = TrainSettings(steps=2, rank=2)
RTX_3060 = Hardware(torch.device("cuda", 0), "NVIDIA GeForce RTX 3060", (8, 6))


def int8_layer():
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 48).requires_grad_(False)
    quantized.set_quantized_weight(layer, quantized.to_8_bits(layer.weight.data, torch.int8), torch.float32)
    return layer


def passes(layer, x, gradient):
    output = layer(x := x.clone().requires_grad_())
    return output.detach(), torch.autograd.grad(output, x, gradient)[0]


@pytest.mark.parametrize("setting", ["off", "forward", "both"])
def test_a_layer_rounds_in_the_passes_that_are_asked_for_and_compiles_to_the_same(setting):
    layer, x, gradient = int8_layer(), torch.randn(2, 20, 64), torch.randn(2, 20, 48) * 1e-9
    exact = passes(layer, x, gradient)
    with training_products(layer, TrainSettings(int8_products=setting), CPU, report := Report()):
        found = passes(layer, x, gradient)
        with torch.no_grad():
            assert torch.equal(layer(x), found[0]), "validation sees the network that is trained"
        if setting == "both":
            layer(x.clone().requires_grad_()).add_(1)  # As a LoRA does. Autograd would refuse a view.
            fast = torch.compile(lambda x: layer(x) + 0, fullgraph=True, dynamic=True, backend="aot_eager")
            assert all(map(torch.equal, passes(fast, x, gradient), found))
    errors = [error(*pair) for pair in zip(found, exact, strict=True)]
    assert [each > 0 for each in errors] == [setting != "off", setting == "both"] and max(errors) < 0.012
    assert ("int8 products" in report.engaged) == (setting != "off")
    assert all(map(torch.equal, passes(layer, x, gradient), exact))


@pytest.fixture
def trained(tmp_path):
    cache = cached(open_model("tiny-anima"), pictures(tmp_path / "data", 1), tmp_path / "cache")

    def run(name, model, **settings):
        folder, report = Run(tmp_path / name / "run"), Report()
        list(training(model, cache, replace(SETTINGS, **settings), folder, report))
        return folder, report

    return run


def test_an_int8_file_trains_in_int8_and_resumes_to_the_same_bits(trained, tmp_path):
    save_quantized(open_model("tiny-anima"), file := tmp_path / "int8.safetensors", "int8")
    model = with_dit("tiny-anima", file)
    whole, report = trained("whole", model, int8_products="both")
    assert "forward and backward" in report.engaged["int8 products"]
    trained("halves", model, int8_products="both", steps=1)
    with pytest.raises(KilnError, match=r"int8_products both \(now off\)"):
        trained("halves", model)
    assert trained("halves", model, int8_products="both")[0].lora.read_bytes() == whole.lora.read_bytes()


def test_a_run_from_before_the_setting_resumes(trained):
    model = accelerated(open_model("tiny-anima"), quantize="int8")
    run, _ = trained("run", model, steps=1)
    record = json.loads(run.settings_file.read_text())
    del record["settings"]["int8_products"]
    run.settings_file.write_text(json.dumps(record))
    run, report = trained("run", model)
    assert run.state().step == 2 and "weights only" in report.engaged["dit quantization"]


def test_delicate_layers_keep_their_inputs_and_a_model_without_int8_is_reported():
    settings, report = TrainSettings(int8_products="forward"), Report()
    model = accelerated(open_model("tiny-anima"), quantize="int8")
    with model.use(["dit"], CPU, training=True) as loaded:
        block = (net := loaded.nets["dit"]).transformer_blocks[0]
        with training_products(net, settings, CPU, report, model.family.parts["dit"].quantizable):
            assert (block.attn1.to_q.int8_products, block.norm1.linear_2.int8_products) == ("forward", "off")
    with training_products(torch.nn.Linear(16, 16), settings, CPU, report):
        assert "set quantize to int8" in report.not_engaged["int8 products"]


def test_a_device_without_a_fused_kernel_is_reported_and_trains_on_the_weights_alone():
    layer, report = int8_layer(), Report()
    with training_products(layer, TrainSettings(int8_products="both"), torch.device("meta"), report):
        assert layer.int8_products == "off" and not report.engaged
    assert "RTX 30" in report.not_engaged["int8 products"]


class Planted:
    name = "planted kernels"
    input_gradient = staticmethod(reference.input_gradient)

    def obstacle(self, capability):
        return None

    def linear(self, x, weight, scale, bias):
        return reference.linear(x, weight, scale, None)


def test_a_wrong_kernel_changes_no_result_and_is_reported(monkeypatch):
    layer, x, settings = int8_layer(), torch.randn(40, 64), TrainSettings(int8_products="both")
    expected = reference.linear(x, layer.weight, layer.weight_scale, layer.bias)
    monkeypatch.setattr(ops, "ROUTES", [])
    ops.offer(Planted())
    with training_products(layer, settings, CPU, report := Report()):
        assert torch.equal(layer(x), expected) and torch.equal(layer(x), expected)
    assert "differed" in report.not_engaged["planted kernels"] and products.int8_route(RTX_3060) is None


@pytest.mark.parametrize("installed", [True, False])
@torch.no_grad()
def test_sampling_on_a_card_is_fused_or_on_the_weights_alone(monkeypatch, installed):
    monkeypatch.setattr(launch, "has_triton", lambda: installed)
    layer, x, report = int8_layer(), torch.randn(40, 64), Report()
    rounded, exact = reference.linear(x, layer.weight, layer.weight_scale, layer.bias), layer(x)
    with quantize.Converter("int8", quantize.Quantizable(""), RTX_3060, torch.float32).running(layer, report):
        assert torch.equal(layer(x), rounded if installed else exact)
    assert ("triton-windows" in report.not_engaged.get("int8 products", "")) != installed


def test_auto_takes_fp8_products_only_compiled_and_fp8_weights_only_for_a_run_or_an_fp8_file(tmp_path):
    def chosen(model, asked="auto", compiled=False, training=False, kind="denoiser"):
        workstation, how = Hardware(CPU, "NVIDIA RTX 6000 Ada", (8, 9)), {"compiled": compiled, "training": training}
        return quantize.choose(asked, kind, model.spec("dit"), workstation, torch.float32, **how)[0]

    save_quantized(dense := open_model("tiny-anima"), file := tmp_path / "fp8.safetensors", "fp8")
    assert chosen(dense) == chosen(dense, compiled=True, kind="refiner") == "int8", "only a denoiser is compiled"
    assert chosen(dense, compiled=True) == chosen(dense, "fp8_compute") == "fp8_compute"
    assert chosen(dense, training=True) == chosen(with_dit("tiny-anima", file)) == "fp8_storage"


def rings(model):
    """Of 24 pictures, those that show a ring in the colour that was asked for."""
    requests = {
        colour: Request(NEW_SHAPE.prompt(colour), seed=seed, steps=10, cfg=2.0, batch=4)
        for seed, colour in enumerate(COLOURS)
    }
    return sum(
        is_ring(picture) and colour_of(picture) == colour
        for colour, request in requests.items()
        for picture in sample(model, request, CPU).pixels[:, 0].numpy()
    )


@pytest.mark.slow
def test_an_int8_run_learns_its_concept_as_well_as_the_float_run(tmp_path, monkeypatch):
    """The demo's lesson, shortened. The runs see the same data and noise, so their losses can be compared closely."""
    base, rounded, real = open_model(NEW_SHAPE.model), [], reference.quantize
    monkeypatch.setattr(reference, "quantize", lambda x: rounded.append(1) or real(x))
    NEW_SHAPE.write_dataset(tmp_path / "rings", 24)
    cache = cached(base, tmp_path / "rings", tmp_path / "cache", batch_size=4)
    right, losses, counts = {}, {}, {}
    for setting in ("off", "forward", "both"):
        model = base if setting == "off" else accelerated(base, quantize="int8")
        settings = replace(NEW_SHAPE.training, steps=120, learning_rate=5e-3, int8_products=setting)
        rounded.clear()
        events = list(training(model, cache, settings, run := Run(tmp_path / setting)))
        losses[setting] = mean([event["loss"] for event in events if "loss" in event][-30:])
        counts[setting], right[setting] = len(rounded), rings(base.with_lora(run.lora))
    print(right, losses, counts)
    assert counts["off"] == 0 and 1.5 * 120 < 1.5 * counts["forward"] < counts["both"]
    assert rings(base) == 0 and min(right.values()) >= 18 and min(right.values()) >= right["off"] - 2
    assert max(losses.values()) <= 1.03 * losses["off"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("per_row", [True, False])
def test_a_card_dequantizes_int8_in_one_pass_with_one_rounding(dtype, per_row):
    values, scale = quantized.to_8_bits(torch.randn(48, 8, 3, 3), torch.int8, per_row=per_row)
    found = quantized.QuantizedWeight(values.cuda(), scale.cuda()).dequantize(values.shape, dtype)
    assert torch.equal(found.cpu(), (values.flatten(1) * scale).to(dtype).view(values.shape))


@pytest.mark.gpu
def test_a_layer_trains_in_int8_on_a_card():
    if why := launch.TritonProducts().obstacle(torch.cuda.get_device_capability()):
        pytest.skip(why)
    layer, x, gradient = int8_layer().cuda(), torch.randn(2, 20, 64).cuda(), torch.randn(2, 20, 48).cuda() * 1e-9
    exact, report = passes(layer, x, gradient), Report()
    with training_products(layer, TrainSettings(int8_products="both"), x.device, report):
        found = passes(layer, x, gradient)
    assert not report.not_engaged and all(1e-3 < error(*pair) < 0.012 for pair in zip(found, exact, strict=True))
