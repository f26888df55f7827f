"""Self-Test passes on sound code, fails on each fast path that is broken, and tells nothing about its user."""

import getpass
import json
import os
import platform
import subprocess
import tempfile
from contextlib import contextmanager, nullcontext

import pytest
import torch
from kit import CPU, command

from framekiln.core.accel import attention, compile, kept_outputs, offload, products
from framekiln.core.accel.hardware import Hardware
from framekiln.core.cli.main import main
from framekiln.core.families.anima import denoiser as anima
from framekiln.core.families.anima import still
from framekiln.core.families.hunyuan15 import trim, vae_layers
from framekiln.core.families.sana_wm.decoding import CausalDecoder
from framekiln.core.progress import silent
from framekiln.core.selftest import run, training
from framekiln.core.selftest.bench import Bench, CannotRunError, FaultError
from framekiln.core.selftest.checks import CHECKS, Check
from framekiln.core.selftest.privacy import anonymous
from framekiln.core.selftest.run import self_test
from framekiln.core.train import trainer
from framekiln.core.train.adapter import adapter, in_place
from framekiln.core.weights import quantized
from framekiln.kernels.gdn import merged
from framekiln.kernels.int8 import ops
from framekiln.kernels.int8 import reference as int8

NEEDS_A_GPU = {"attention-cudnn", "attention-flash", "attention-sage", "int8-triton", "int8-comfyui", "gdn-triton"}
COMPILES = {check.name for check in CHECKS if check.compiles}


def changed(owner, name, change):
    """Breaks a function: `change` gets its result."""

    def install(patch):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **kwargs: change(real(*args, **kwargs)))

    return install


def replaced(owner, name, value):
    return lambda patch: patch.setattr(owner, name, value)


def refuse(*args, **kwargs):
    raise RuntimeError("no kernel image is available")


def wrong_gradient(x):
    return x + (x - x.detach()) / 4


class Forgetful(dict):
    """Hands every block the first block's keys and values."""

    def get(self, place, default):
        return super().get(0, default)


def stale_keys(context):
    return type(context)(context.rows, context.bias, Forgetful())


def wrong_scale(weight):
    return weight._replace(scale=weight.scale.flip(0))


def neighbours_weights(patch):
    real = offload._BlockPrefetcher._receive
    patch.setattr(offload._BlockPrefetcher, "_receive", lambda self, place: real(self, 0))


BREAKS = [
    ("attention-sdpa", changed(attention, "sdpa", wrong_gradient), "off by"),
    ("computed-once", changed(anima.AnimaDenoiser, "prepare", stale_keys), "off by"),
    ("fused-qkv", changed(compile, "_joined", lambda whole: whole if whole is None else whole.roll(64, 0)), "off by"),
    ("trim", changed(trim, "_used_columns", lambda pair: tuple(each[:, :-1] for each in pair)), "off by"),
    ("trim", replaced(trim, "trimmed", refuse), "fell back from trim: no kernel image"),
    ("offload-sampling", neighbours_weights, "off by"),
    ("offload-training", neighbours_weights, "off by"),
    ("selective-recompute", replaced(kept_outputs, "_copied", lambda kept: kept), "off by"),
    ("selective-recompute", replaced(kept_outputs, "_PRODUCTS", {}), "kept too little"),
    ("int8", changed(quantized, "to_8_bits", wrong_scale), "off by"),
    ("fp8-storage", changed(quantized, "to_8_bits", wrong_scale), "off by"),
    ("fp8-compute", changed(products, "fp8_product", lambda rows: rows * 1.1), "off by"),
    ("fp8-compute", replaced(products, "fp8_product", lambda *args: None), "declined"),
    ("int4", changed(quantized, "to_4_bits", wrong_scale), "off by"),
    ("int8-training", changed(int8, "input_gradient", lambda gradient: gradient * 0.8), "off by"),
    ("in-place-lora", replaced(in_place, "_added", lambda total, left, right: total), "off by"),
    ("in-place-lora", replaced(adapter, "can_add_in_place", lambda x: False), "did not add"),
    ("fused-optimizer", replaced(torch, "_fused_adamw_", torch._fused_adam_), "off by"),
    ("gdn-merged", changed(merged, "merged", lambda out: out._replace(output=out.output * 1.01)), "off by"),
    ("vae-decode-along-time", changed(vae_layers, "_upsample", lambda x: x.flip(2)), "off by"),
    ("vae-encode-along-time", changed(vae_layers, "_downsample", lambda x: x * 1.1), "off by"),
    ("vae-still", changed(still, "_activate", lambda x: x * torch.nan), "NaN"),
    ("vae-causal", replaced(CausalDecoder, "_continue", lambda *args: None), "off by|wrong shape"),
    ("train-and-resume", replaced(trainer, "unpack_state", lambda *args: None), "resumed run's LoRA is off by"),
]


@contextmanager
def leaving_nothing(monkeypatch, folder):
    def state():
        flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.backends.cudnn.enabled
        return flags, torch.get_rng_state().tolist(), torch.get_default_device(), dict(os.environ), os.listdir(folder)

    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.chdir(folder)
    before = state()
    yield
    assert state() == before


def test_it_passes_here_starts_no_process_and_leaves_nothing(capsys, monkeypatch, tmp_path):
    import torch._dynamo  # On import it makes its own cache folder.

    with leaving_nothing(monkeypatch, tmp_path), torch.inference_mode():
        monkeypatch.setattr(subprocess, "Popen", refuse)
        found = command(capsys, "selftest", "--device", "cpu")
    checks = {check["name"]: check for check in found["checks"]}
    assert found["passed"] is True and found["device"] == "cpu" and list(checks) == [check.name for check in CHECKS]
    assert {name for name, check in checks.items() if "skipped" in check} == NEEDS_A_GPU | COMPILES
    for name, check in checks.items():
        if "skipped" in check:
            assert check.keys() == {"name", "skipped"} and len(check["skipped"]) > 20
        else:
            assert check["passed"] is True and check["error"] <= check["tolerance"], check
            assert name in ("attention-sdpa", "train-and-resume") or min(check["ms"], check["plain_ms"]) > 0
            assert name in [broken for broken, _, _ in BREAKS], "every check has to be seen to fail"
    assert checks["train-and-resume"]["bit_equal"] is True


@pytest.mark.parametrize("noise, passes", [(0, False), (1e-6, True)])
def test_a_resume_may_differ_a_little_only_on_a_device_that_does_not_repeat_itself(monkeypatch, noise, passes):
    monkeypatch.setattr(training, "_unbroken", lambda *args: [torch.ones(99)])
    monkeypatch.setattr(training, "_resumed", lambda *args: [1.001 + noise * torch.randn(99)])
    bench = Bench(Hardware(torch.device("cuda", 0)), silent)
    with nullcontext() if passes else pytest.raises(FaultError, match=r"off by 0\.001, where 0 is allowed"):
        training.train_and_resume(bench, model=None)
    assert bench.figures["bit_equal"] is False


@pytest.mark.parametrize("name, break_it, fault", BREAKS, ids=[name for name, _, _ in BREAKS])
def test_it_fails_when_a_fast_path_is_broken(monkeypatch, name, break_it, fault):
    break_it(monkeypatch)
    findings = self_test(CPU, only=[name])
    assert not findings.passed and any(words in findings.results[0].fault for words in fault.split("|"))
    json.dumps(findings.as_json(), allow_nan=False)


@pytest.mark.parametrize("name", sorted(COMPILES))
def test_compiled_blocks_pass_only_if_they_ran_and_were_right(monkeypatch, name):
    """With stand-ins for the compiler, which takes minutes."""

    def fault(make):
        monkeypatch.setattr(torch, "compile", lambda function, **options: make(function))
        return self_test(CPU, only=[name]).results[0].fault

    def failing(*args, **kwargs):
        raise torch._dynamo.exc.TorchDynamoException("no compiler")

    assert fault(lambda function: function) is None
    assert "off by" in fault(lambda function: lambda tokens, *rest: function(tokens * 1.01, *rest))
    assert "fell back from compile" in fault(lambda function: failing)


class Emulated:
    """An int8 kernel that runs anywhere."""

    name = "emulated"
    linear = staticmethod(int8.linear)
    input_gradient = staticmethod(int8.input_gradient)

    def obstacle(self, capability):
        return None


def test_a_gate_does_not_hide_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(ops, "ROUTES", list(ops.ROUTES))
    ops.offer(kernel := Emulated())
    assert self_test(CPU, only=["int8-comfyui"]).passed
    monkeypatch.setattr(kernel, "input_gradient", lambda *args: int8.input_gradient(*args) * 0.9)
    assert "off by" in self_test(CPU, only=["int8-comfyui"]).results[0].fault


def test_an_attention_backend_that_falls_back_has_failed(monkeypatch):
    monkeypatch.setattr(attention, "unsupported_reason", lambda *args: None)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    assert "Windows" in self_test(CPU, only=["attention-flash"]).results[0].skipped
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setitem(attention.KERNELS, "cudnn", attention.sdpa)
    monkeypatch.setitem(attention.KERNELS, "flash", refuse)
    sound, broken = self_test(CPU, only=["attention-cudnn", "attention-flash"]).results
    assert sound.passed and "fell back to sdpa" in broken.fault and "no kernel image" in broken.fault


def raising(error):
    def check(bench):
        raise error

    return check


def test_a_crash_is_a_failure_that_comes_first_names_nobody_and_stops_nothing(monkeypatch, capsys):
    monkeypatch.setattr(getpass, "getuser", lambda: "jdoe")
    monkeypatch.setattr(platform, "node", lambda: "STUDIO-PC.example.org")
    error = OSError(13, "Access denied to jdoe on studio-pc", r"C:\Users\Jane Doe\My Models\secret project.bin")
    checks = [Check("absent", raising(CannotRunError("/home/jane/x is no card"))), Check("crash", raising(error))]
    monkeypatch.setattr(run, "CHECKS", [*checks, *(check for check in CHECKS if check.name == "gdn-merged")])
    assert main(["selftest", "--device", "cpu"]) == 1
    text = capsys.readouterr().out
    assert text.splitlines()[0].startswith("Framekiln Self-Test FAILED: 1 failed, 1 passed, 1 skipped")
    assert text.splitlines()[3].startswith("- crash: It crashed with PermissionError in core.selftest.run, line ")
    assert "Access denied to <name> on <name>: '<path>'" in text and f"PyTorch: {torch.__version__}" in text
    found = command(capsys, "selftest", "--device", "cpu", status=1)
    assert found["passed"] is False and [check.get("passed") for check in found["checks"]] == [None, False, True]
    for word in ("jane", "jdoe", "studio", "secret", "/", "\\"):
        assert word not in text.lower() and word not in json.dumps(found).lower()


@pytest.mark.parametrize(
    "text, left",
    [
        (
            "Cannot write /home/jane/run/resume.state (No space left): free some.",
            "Cannot write <path> (No space left): free some.",
        ),
        (r"DLL load failed: C:\Users\Jane O'Doe\AppData\x.pyd is missing", "DLL load failed: <path> is missing"),
        (r"No such file: 'C:\\Users\\Jane Doe\\Local Settings'", "No such file: '<path>'"),
        (r'File "D:/Program Files (x86)/Jane/a.py", line 3', 'File "<path>", line 3'),
        (r"cannot open \\NAS-JANE\share\Jane Doe", "cannot open <path>"),
        (r"\\?\C:\Users\Иван\модель.bin: denied", "<path>: denied"),
        ("['gcc', '-I/home/jane/inc', '-o', '/tmp/inductor_jane/a.so'] failed", "['gcc', '<path>'] failed"),
        ("in ~jane/x and\nin 'Jane Doe/b.png' too", "in <path>\nin '<path>' too"),
        ("it doesn't exist in a/b", "it doesn't exist in <path>"),
        ("CUDA error: invalid argument", "CUDA error: invalid argument"),
    ],
)
def test_paths_are_taken_out_and_the_cause_is_left(text, left):
    assert anonymous(text) == left


@pytest.mark.parametrize("signal", [KeyboardInterrupt, RuntimeError])
def test_it_shows_progress_and_can_be_cancelled_inside_a_check(monkeypatch, tmp_path, signal):
    seen = []

    def progress(stage, done, total):
        seen.append((stage, done, total))
        if list(tmp_path.glob("*/pictures")):
            raise signal

    with leaving_nothing(monkeypatch, tmp_path), pytest.raises(signal):
        self_test(CPU, progress, only=["gdn-merged", "train-and-resume"])
    assert sorted(set(seen)) == [("Self-Test", 0, 2), ("Self-Test", 1, 2)]


def test_skipping_everything_is_not_passing_and_an_unknown_check_is_a_mistake(capsys):
    assert command(capsys, "selftest", "--device", "cpu", "--only", "gdn-triton", status=1)["passed"] is False
    assert "no check 'trin': choose from" in command(capsys, "selftest", "--only", "trin", status=2)


@pytest.mark.parametrize("capability, name", [((8, 9), "RTX 4060"), ((7, 5), "RTX 2070"), ((6, 1), "GTX 1080")])
def test_what_a_windows_card_lacks_is_skipped_and_the_card_is_left_empty(card, monkeypatch, capability, name):
    card.capability, card.name, card.flash = capability, f"NVIDIA GeForce {name}", False
    monkeypatch.setattr(Bench, "size", lambda self, gpu, cpu: cpu)
    before = card.used
    findings = self_test(
        torch.device("cuda", 0), only=["attention-cudnn", "attention-flash", "fused-qkv", "fp8-compute"]
    )
    ran = {"RTX 4060": ["attention-cudnn", "fused-qkv", "fp8-compute"], "RTX 2070": ["fused-qkv"], "GTX 1080": []}
    assert [result.name for result in findings.results if not result.skipped] == ran[name]
    assert not any(result.fault for result in findings.results), findings.describe()
    assert name in findings.describe() and card.used <= before


@pytest.mark.gpu
@pytest.mark.real_kernels
def test_it_passes_on_a_card_within_4_gib_and_leaves_it_empty():
    """Compiling has tests of its own. Libraries keep a workspace from their first call on, hence the second run."""
    device, names = torch.device("cuda", 0), [check.name for check in CHECKS if not check.compiles]
    before = torch.cuda.memory_allocated()
    torch.cuda.set_per_process_memory_fraction((before + 4 * 2**30) / torch.cuda.mem_get_info()[1])
    try:
        findings = self_test(device, only=names)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert findings.passed, findings.describe()
    before = torch.cuda.memory_allocated()
    assert self_test(device, only=["offload-training", "int8", "train-and-resume"]).passed
    assert torch.cuda.memory_allocated() == before
