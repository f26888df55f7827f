"""What an adapter computes in training is what its file gives, here and in the stock loader."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import kit
import pytest
import torch
from comfy_server import QUIET, host_command
from safetensors.torch import load_file
from velocities import inputs, output_of, velocity

from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.model.model import Model
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.adapter.adapter import Adapter
from framekiln.core.train.adapter.layers import Layer
from framekiln.core.train.adapter.start import load_start
from framekiln.core.train.plan import plan_run

KINDS = {
    "lora": {},
    "some-layers": {"layers": "attn", "blocks": "1"},
    "loha": {"adapter": "loha"},
    "lokr": {"adapter": "lokr", "lokr_factor": 4},
    "dora": {"adapter": "dora"},
    "lokr-whole": {"adapter": "lokr", "rank": 64, "alpha": 24.0},
}
CASES = [(family, kind) for family in ("anima", "hunyuan15") for kind in KINDS]
ATOL = 1e-4


@dataclass(frozen=True)
class Case:
    model: Model
    settings: TrainSettings
    file: Path
    own: torch.Tensor
    """The output with the adapter attached."""


@pytest.fixture(scope="module")
def cases(stock_dits, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("adapters"), {}
    models = {family: open_model(file) for family, file in stock_dits.items()}
    for family, kind in CASES:
        model, generator = models[family], torch.Generator().manual_seed(1)
        settings, base = TrainSettings(**{"rank": 4, "alpha": 3.0} | KINDS[kind]), output_of(model)
        adapter = kit.adapter_for(model, settings)
        with model.use(["dit"], kit.CPU) as loaded, adapter.attached(loaded.nets["dit"]):
            assert torch.equal(velocity(model, loaded), base), "a fresh adapter changes nothing"
            for parameter in adapter.parameters.values():
                parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
            adapter.refresh()
            own, file = velocity(model, loaded), kit.saved(adapter.export(), folder / f"{family}-{kind}.safetensors")
        assert (own - base).abs().max() > 50 * ATOL
        made[family, kind] = Case(model, settings, file, own)
    return made


@pytest.mark.parametrize("key", CASES, ids="-".join)
def test_apply_lora_gives_the_trainers_output(cases, key):
    case = cases[key]
    halves = case.model.with_lora(case.file, 0.25).with_lora(case.file, 0.75)
    assert not halves.loras[0].unused
    for model in [case.model.with_lora(case.file)] + [halves] * (key[1] != "dora"):  # Two halves of a DoRA multiply.
        torch.testing.assert_close(output_of(model), case.own, atol=ATOL, rtol=0)


@pytest.mark.host
def test_the_stock_loader_gives_the_trainers_output(cases, stock_dits):
    folder = cases[CASES[0]].file.parent
    for family in stock_dits:
        kit.saved(inputs(cases[family, "lora"].model), folder / f"{family}.inputs")
    script = Path(__file__).with_name("stock_loader_outputs.py")
    kit.run_process(
        *host_command(script), folder, *stock_dits.values(), cwd=folder, env=os.environ | QUIET, timeout=300
    )
    for key, case in cases.items():
        stock = load_file(case.file.with_suffix(".output"))
        assert stock["patched"] == sum(name.endswith(".alpha") for name in load_file(case.file)), key
        torch.testing.assert_close(
            stock["velocity"], case.own, atol=ATOL, rtol=0, msg=lambda text, k=key: f"{k} {text}"
        )


@pytest.mark.parametrize("key", CASES, ids="-".join)
def test_starting_from_a_file_begins_with_its_output(cases, key):
    case, model = cases[key], cases[key].model
    start = model.with_lora(case.file).loras[-1]
    wider = replace(case.settings, rank=case.settings.rank + 2, alpha=1.0, layers="", blocks="", seed=3)
    adapter = kit.adapter_for(model, wider)
    with model.use(["dit"], kit.CPU) as loaded, adapter.attached(loaded.nets["dit"]):
        load_start(adapter, start)
        torch.testing.assert_close(velocity(model, loaded), case.own, atol=ATOL, rtol=0)


def test_layers_and_blocks_choose_by_the_hosts_names(cases):
    modules = {key.partition(".")[0] for key in load_file(cases["hunyuan15", "some-layers"].file)}
    assert modules == {
        f"lora_unet_double_blocks_1_{side}_attn_{part}" for side in ("img", "txt") for part in ("qkv", "proj")
    }


def test_a_lokr_whose_factors_straddle_q_k_and_v_is_applied(cases, tmp_path):
    """Other trainers factor the fused layer as a whole, and may store the left matrix as a product."""
    model, generator = cases["hunyuan15", "lora"].model, torch.Generator().manual_seed(0)
    a, b, right = (0.3 * torch.randn(shape, generator=generator) for shape in ((16, 2), (2, 8), (24, 16)))
    files = {
        "lokr": {"lokr_w1_a": a, "lokr_w1_b": b, "lokr_w2": right, "alpha": torch.tensor(1.0)},
        "dense": {"lora_up.weight": torch.kron(a @ b, right) / 2, "lora_down.weight": torch.eye(128)},
    }
    outputs = []
    for name, tensors in files.items():
        keyed = {f"diffusion_model.double_blocks.0.img_attn.qkv.{key}": value for key, value in tensors.items()}
        outputs.append(output_of(model.with_lora(kit.saved(keyed, tmp_path / f"{name}.safetensors"))))
    torch.testing.assert_close(*outputs, atol=ATOL, rtol=0)
    assert (outputs[0] - output_of(model)).abs().max() > 10 * ATOL


@pytest.mark.parametrize("kind", ["lora", "lokr", "loha"])
def test_a_file_for_another_size_is_refused(cases, kind):
    with pytest.raises(KilnError, match="a model of another size"):
        open_model("tiny-anima").with_lora(cases["anima", kind].file)


def test_a_run_goes_on_from_an_existing_lora(kiln):
    first = kiln.train("first", rank=3)
    settings = {"rank": None, "start_from": first.run.lora}
    assert plan_run(FamilyTrainable(kiln.model, kit.CPU), TrainSettings(**settings)).settings.rank == 3
    kiln.cancel(at=1, **settings)
    moved = first.run.lora.rename(kiln.folder / "moved.safetensors")
    second = kiln.train(**settings | {"start_from": moved})
    began, ended = second.of("validation", "validation_loss")[0], first.of("validation", "validation_loss")[-1]
    assert began == pytest.approx(ended, rel=1e-5)
    assert second.distance(kiln.train("whole", rank=None, start_from=moved)) == 0
    with pytest.raises(KilnError, match=r"start_from file \w+ \(now unset\)"):
        kiln.train(rank=3, steps=4)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({}, {"rank": 2}, "has rank 4, more than 2"),
        ({}, {"layers": "mlp"}, "also changes .*attn"),
        ({"adapter": "loha"}, {}, "is a LoHa: set adapter to loha"),
        ({"adapter": "lokr"}, {"adapter": "lokr", "lokr_factor": 2}, "set rank and lokr_factor"),
    ],
)
def test_a_start_that_would_be_partly_lost_is_refused(kiln, first, second, words):
    start = kiln.train("first", steps=1, **first).run.lora
    with pytest.raises(KilnError, match=words):
        kiln.train(start_from=start, **second)


@pytest.mark.parametrize("adapter", ["lora", "lokr", "loha"])
def test_an_fp8_base_trains_and_then_takes_the_file(kiln, adapter):
    weights = {
        key: value.to(torch.float8_e4m3fn) if key.startswith("net.blocks.") and value.ndim == 2 else value
        for key, value in kit.anima_tensors().items()
    }
    kiln = replace(kiln, model=kit.with_dit("tiny-anima", kit.saved(weights, kiln.folder / "fp8.safetensors")))
    trained = kiln.train(steps=2, adapter=adapter)
    applied = replace(kiln, model=kiln.model.with_lora(trained.run.lora)).train("applied", steps=1)
    before, after = trained.of("validation", "validation_loss")
    assert before != pytest.approx(after, rel=1e-3)
    assert applied.of("validation", "validation_loss")[0] == pytest.approx(after, rel=1e-5)


@pytest.mark.parametrize("shape", [(48, 20), (64, 64), (7, 90), (256, 1024)], ids=str)
@pytest.mark.parametrize(
    ("kind", "factor"), [("lora", 0), ("loha", 0), ("lokr", 0), ("lokr", 4), ("lokr", 7), ("lokr", 16)]
)
def test_factors_and_output_are_pefts(kind, factor, shape):
    import peft

    own, theirs = (torch.nn.Sequential(torch.nn.Linear(*shape[::-1])) for _ in range(2))
    theirs.load_state_dict(own.state_dict())
    config = {
        "lora": peft.LoraConfig(r=3, lora_alpha=2, target_modules=["0"]),
        "loha": peft.LoHaConfig(r=3, alpha=2, target_modules=["0"]),
        "lokr": peft.LoKrConfig(r=3, alpha=2, decompose_factor=factor or -1, target_modules=["0"]),
    }[kind]
    twins = [p for p in peft.inject_adapter_in_model(config, theirs).parameters() if p.requires_grad]
    settings = TrainSettings(rank=3, alpha=2, adapter=kind, lokr_factor=factor)
    adapter = Adapter([Layer("0", "0", 0, "linear", shape)], settings, kit.CPU)
    for parameter, twin in zip(adapter.parameters.values(), twins, strict=True):
        assert parameter.shape == twin.shape
        twin.data = parameter.data.normal_(std=0.3)
    x = torch.randn(2, 5, shape[1])
    with adapter.attached(own):
        torch.testing.assert_close(own(x), theirs(x))
