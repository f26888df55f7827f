"""Our networks beside the host's models, under its own memory manager, on a real card or else the stand-in."""

import importlib.util
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn

_ROOT = Path(__file__).resolve().parents[3]
sys.path.append(str(_ROOT / "tests" / "support"))
import stand_in_card  # noqa: E402

if not torch.cuda.is_available():
    if reason := stand_in_card.unavailable_reason():
        pytest.skip(reason, allow_module_level=True)
    stand_in_card.install()

sys.modules["pack"] = importlib.util.module_from_spec(
    importlib.util.spec_from_file_location("pack", _ROOT / "__init__.py")
)

import comfy.model_patcher  # noqa: E402
from comfy import model_management  # noqa: E402
from comfy.cli_args import args, parser  # noqa: E402
from pack.core.accel import residency  # noqa: E402
from pack.core.families.opening import open_model  # noqa: E402
from pack.core.host import current_host  # noqa: E402
from pack.core.model import memory  # noqa: E402
from pack.core.report import Report  # noqa: E402
from pack.nodes.host import memory_flags  # noqa: E402
from pack.nodes.host.job import device_job  # noqa: E402
from pack.nodes.host.job import job as plain_job  # noqa: E402

CUDA = torch.device("cuda", 0)
STOCK_BYTES = 2**24


@pytest.fixture
def model():
    yield open_model("tiny-anima")
    model_management.unload_all_models()


def job(model, at_work=0):
    report = Report()
    with (
        device_job() as (device, _),
        memory.with_room(model, "dit", at_work, device).use(["dit"], device, report=report),
    ):
        return report


def stock_model():
    net = nn.Sequential(nn.Linear(2048, 2048, bias=False))
    patcher = comfy.model_patcher.ModelPatcher(net, CUDA, torch.device("cpu"))
    model_management.load_models_gpu([patcher], force_full_load=True)
    return patcher


@contextmanager
def with_free(size):
    """To both memory managers the card has so many bytes free, and then whatever is given up."""
    total = torch.cuda.mem_get_info(CUDA)[1]
    ceiling = torch.cuda.memory_allocated() + size
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device=None: (ceiling - torch.cuda.memory_reserved(), total))
        yield


def test_unload_models_takes_ours_off_the_card_and_keeps_them_in_ram(model):
    for _ in range(2):
        job(model)
        job(model)
        (entry,) = model_management.loaded_models()
        assert entry.loaded_size() == residency.idle_bytes(CUDA) > 0
        held, before = entry.loaded_size(), torch.cuda.memory_allocated()
        model_management.unload_all_models()
        assert before - torch.cuda.memory_allocated() >= held and not residency.idle_bytes(CUDA)
        assert model.components["dit"].loaded and not model_management.loaded_models()


def test_the_host_takes_as_much_as_it_needs(model):
    job(model)
    held = residency.idle_bytes(CUDA)
    with with_free(0):
        model_management.free_memory(held // 4, CUDA)
    assert held // 2 < residency.idle_bytes(CUDA) <= held - held // 4
    with with_free(STOCK_BYTES):
        patcher = stock_model()
    assert not residency.idle_bytes(CUDA) and patcher.loaded_size() == STOCK_BYTES


def test_the_host_may_load_its_list_of_models_again(model):
    job(model)
    held = residency.idle_bytes(CUDA)
    model_management.load_models_gpu(model_management.loaded_models())
    assert residency.idle_bytes(CUDA) == held and len(model_management.loaded_models()) == 1


def test_a_job_unloads_only_the_stock_models_whose_room_it_needs(model):
    patchers = [stock_model(), stock_model()]
    job(model)
    assert [patcher.loaded_size() for patcher in patchers] == [STOCK_BYTES] * 2
    with with_free(memory.RESERVE - STOCK_BYTES // 2):
        with device_job():
            assert memory.budget(model, CUDA) == 1.5 * STOCK_BYTES + residency.idle_bytes(CUDA)
        job(model)
    assert sorted(patcher.loaded_size() for patcher in patchers) == [0, STOCK_BYTES]
    with device_job(), model.use(["dit"], CUDA, training=True):
        assert not any(patcher.loaded_size() for patcher in patchers)


def test_the_host_keeps_no_model_of_ours_alive():
    before = torch.cuda.memory_allocated()
    job(open_model("tiny-anima"))
    assert torch.cuda.memory_allocated() == before and not residency.idle_bytes(CUDA)


def test_a_host_that_cannot_register_ours_costs_only_their_stay(model, monkeypatch):
    monkeypatch.delattr(model_management, "LoadedModel")
    assert "LoadedModel" in job(model).not_engaged["staying on the GPU"]
    assert model.components["dit"].loaded and not residency.idle_bytes(CUDA)


def test_a_host_that_does_not_list_its_models_unloads_them_all(model, monkeypatch):
    patcher = stock_model()
    monkeypatch.delattr(model_management, "loaded_models")
    assert "loaded_models" in job(model).not_engaged["unloading only what is needed"]
    assert not patcher.loaded_size() and residency.idle_bytes(CUDA)


def test_every_flag_is_one_of_the_hosts():
    ignored = [flag for flags in memory_flags._NOT_OBEYED.values() for flag in flags]
    assert {*memory_flags._SWITCHES, *memory_flags._RESERVES, *ignored} <= set(parser._option_string_actions)


def test_flags_are_obeyed_or_named(model, monkeypatch):
    with with_free(8 * memory.GB), device_job():
        assert memory.budget(model, CUDA) == 7 * memory.GB
    flags = ["--reserve-vram", "2.5", "--disable-smart-memory", "--disable-pinned-memory", "--fp8_e4m3fn-unet"]
    for name, value in vars(parser.parse_args(flags)).items():
        if value != parser.get_default(name):
            monkeypatch.setattr(args, name, value)
    with with_free(8 * memory.GB), device_job():
        assert memory.budget(model, CUDA) == 4.5 * memory.GB and not current_host().pins
    with plain_job():
        assert not current_host().pins
    report = job(model)
    assert {"--reserve-vram", "--disable-smart-memory", "--disable-pinned-memory"} <= set(report.engaged)
    assert "--fp8_e4m3fn-unet" in report.not_engaged and not residency.idle_bytes(CUDA)


def test_the_hosts_own_pins_count_against_the_cap(monkeypatch):
    monkeypatch.setattr(model_management, "MAX_PINNED_MEMORY", 1000)
    monkeypatch.setattr(model_management, "TOTAL_PINNED_MEMORY", 300)
    with device_job():
        assert [current_host().pinnable(wanted) for wanted in (500, 900)] == [500, 700]
