"""DoRA against its formula on a dense weight, and on bases that are stored in other ways."""

import json
from dataclasses import replace

import kit
import lora_files
import pytest
import torch
from accelerated import accelerated
from safetensors.torch import load_file

from framekiln.core import timing
from framekiln.core.accel import compile as tiers
from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.adapter.adapter import Adapter
from framekiln.core.train.adapter.layers import Layer, chosen_layers
from framekiln.core.train.plan import plan_run
from framekiln.core.weights.checkpoint import Checkpoint

DORA = TrainSettings(rank=3, alpha=2, adapter="dora")
STRONG = {"adapter": "dora", "steps": 3, "learning_rate": 0.01, "blocks": "4-5"}


def on_one_layer(shape=(20, 12)):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(*shape[::-1])).requires_grad_(False)
    return net, Adapter([Layer("0", "0", 0, "linear", shape)], DORA, kit.CPU)


def test_output_and_gradients_are_the_papers():
    net, adapter = on_one_layer()
    down, up, magnitude = parameters = list(adapter.parameters.values())
    for parameter in parameters:
        parameter.data.normal_(std=0.3)
    x, weight = torch.randn(2, 5, 12, requires_grad=True), net[0].weight
    direction = weight + up @ down * (2 / 3)
    merged = (weight.norm(dim=0) + magnitude) * direction / direction.norm(dim=0).detach()
    with adapter.attached(net):
        ours, theirs = net(x), torch.nn.functional.linear(x, merged, net[0].bias)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().mean(), [x, *parameters]) for y in (ours, theirs)))


def test_backward_keeps_one_input_and_nothing_of_the_weights_size():
    (net, adapter), x = on_one_layer((200, 120)), torch.randn(50, 120, requires_grad=True)
    saved = set()

    def note(tensor):
        saved.update([tensor.data_ptr()] if tensor.numel() >= x.numel() else [])
        return tensor

    with adapter.attached(net), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        net(x)
    assert saved == {x.data_ptr(), net[0].weight.data_ptr()}


def test_a_column_of_zeros_stays_finite():
    net, adapter = on_one_layer()
    net[0].weight[:, :4] = 0
    optimizer = torch.optim.AdamW(adapter.parameters.values(), lr=0.01)
    with adapter.attached(net):
        for _ in range(3):
            optimizer.zero_grad()
            net(torch.randn(8, 12)).square().mean().backward()
            optimizer.step()
            adapter.refresh()
    assert all(tensor.isfinite().all() for tensor in adapter.export().values())


@pytest.mark.parametrize("base", ["int8 and offloaded", "int4", "under other LoRAs"])
def test_the_file_gives_the_trainers_loss_on_this_base(kiln, base):
    model = {
        "int8 and offloaded": lambda: accelerated(open_model("tiny-anima"), quantize="int8", offload_blocks=99),
        "int4": lambda: accelerated(open_model("tiny-anima"), quantize="int4"),
        "under other LoRAs": lambda: lora_files.stack(kiln.model, "stacked", kiln.folder)[0],
    }[base]()
    trained = replace(kiln, model=model).train(**STRONG)
    applied = replace(kiln, model=model.with_lora(trained.run.lora)).train("applied", steps=1, blocks="5")
    before, after = trained.of("validation", "validation_loss")
    assert before != pytest.approx(after, rel=1e-2)
    assert applied.of("validation", "validation_loss")[0] == pytest.approx(after, rel=1e-5)


def test_compiled_blocks_see_the_lengths_change(kiln, monkeypatch):
    monkeypatch.setattr(tiers, "_compile", lambda function, *_: torch.compile(function, backend="eager", dynamic=True))
    monkeypatch.setattr(timing, "seconds", lambda work, device: 0.0)  # On a tie the fast path stays.
    settings = STRONG | {"blocks": "", "layers": "mlp_layer2"}
    compiled = replace(kiln, model=accelerated(kiln.model, tier="compile")).train("compiled", **settings)
    torch.compiler.reset()
    assert "compile" in compiled.report.engaged
    assert compiled.of("step", "loss") == pytest.approx(kiln.train(**settings).of("step", "loss"), rel=1e-5)


def test_a_run_goes_on_from_a_dora_and_its_file_says_what_it_is(kiln):
    first = kiln.train("first", **STRONG)
    second = kiln.train(adapter="dora", rank=None, steps=1, start_from=first.run.lora)
    began, ended = second.of("validation", "validation_loss")[0], first.of("validation", "validation_loss")[-1]
    assert began == pytest.approx(ended, rel=1e-5)
    arguments = json.loads(Checkpoint.open(first.run.lora).metadata["ss_network_args"])
    assert arguments == {"algo": "lora", "dora_wd": "True", "wd_on_output": "False"}


def test_the_rank_of_a_fused_dora_is_that_of_one_part(tmp_path):
    model = open_model("tiny-hunyuan15")
    adapter = kit.adapter_for(model, DORA)
    for parameter in adapter.parameters.values():
        parameter.data += 0.1
    start = replace(DORA, rank=None, start_from=kit.saved(adapter.export(), tmp_path / "dora.safetensors"))
    assert plan_run(FamilyTrainable(model, kit.CPU), start).settings.rank == 3


def test_a_dora_on_the_other_axis_is_no_start(kiln):
    tensors = load_file(kiln.train("first", steps=1, layers="mlp_layer1", blocks="5").run.lora)
    tensors["lora_unet_blocks_5_mlp_layer1.dora_scale"] = torch.ones(512, 1)
    with pytest.raises(KilnError, match="DoRA with a magnitude for each output, which no run can train: apply it"):
        kiln.train(adapter="dora", start_from=kit.saved(tensors, kiln.folder / "rows.safetensors"))


def test_a_layer_of_one_output_is_refused():
    with pytest.raises(KilnError, match="gate of Net has one output"):
        chosen_layers([Layer("gate", "gate", 0, "gate", (1, 8))], DORA, "Net")
