"""Real processes: a kill, a signal, and two ranks under torchrun on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import kit
import psutil
import pytest
from safetensors.torch import load_file

from framekiln.core.cli.display import Bars
from framekiln.core.train.run.folder import Run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals and the interface lo")

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONSAFEPATH": "1", "HF_HUB_OFFLINE": "1"}


def arguments(source, steps, *more):
    data = [source, "--model", "tiny-anima", "--resolution", 32, "--validation-split", 0.3, "--cache-dir", "cache"]
    return ["train", *data, "--run-dir", "run", "--steps", steps, "--rank", 4, "--no-gradient-checkpointing", *more]


def torchrun(*place):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", spare.getsockname()[1]]
    return [sys.executable, "-m", "torch.distributed.run", *address, "--no-python", *place]


@contextmanager
def started(folder, *command):
    folder.mkdir(exist_ok=True)
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        command = [*map(str, command), "--json"]
        process = psutil.Popen(
            command, cwd=folder, env=os.environ | ENVIRONMENT, stdout=out, stderr=err, stdin=subprocess.DEVNULL
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()


def result(process, folder):
    assert process.wait(240) == 0, (folder / "err").read_text()[-3000:]
    return (folder / "out").read_text()


def wait_for_step(process, folder, step):
    deadline = time.monotonic() + 240
    while not any(event["step"] >= step for event in Run(folder / "run").events()):
        assert process.poll() is None and time.monotonic() < deadline, (folder / "err").read_text()[-3000:]
        time.sleep(0.01)


def distance(file, trained):
    return max((value - trained.tensors[key]).abs().max().item() for key, value in load_file(file).items())


def test_a_killed_run_ends_with_the_same_lora_bit_for_bit(source, tmp_path):
    args = arguments(source, 30, "--save-every", 7, "--accumulation", 2, "--schedule", "cosine", "--blocks", "4-5")
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    run = Run(broken / "run")
    with started(broken, kit.FRAMEKILN, *args) as process:
        wait_for_step(process, broken, 9)
        process.kill()
    assert 7 <= run.saved_step() < 30

    with started(broken, kit.FRAMEKILN, *args) as process, started(whole, kit.FRAMEKILN, *args) as unbroken:
        assert "Continued from step" in json.loads(result(process, broken))["notes"][0]
        result(unbroken, whole)
    assert run.lora.read_bytes() == Run(whole / "run").lora.read_bytes()
    assert [event["step"] for event in run.events() if "loss" in event] == list(range(1, 31))


def test_closing_the_terminal_saves_the_last_step(source, tmp_path):
    window, terminal = os.openpty()
    # Tests that are started under nohup would pass its ignored hang-up on.
    launcher = ["env", "--default-signal=HUP", "setsid", "--ctty"]
    command = [*launcher, kit.FRAMEKILN, *map(str, arguments(source, 5000, "--blocks", 0))]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    buffered = {"PYTHONUNBUFFERED": ""}
    (tmp_path / "err").touch()
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | ENVIRONMENT | buffered, **streams) as process:
        try:
            os.close(terminal)
            wait_for_step(process, tmp_path, 40)
            os.close(window)
            assert process.wait(120) == 130
        finally:
            process.kill()
    run = Run(tmp_path / "run")
    assert run.events()[-1] == {"event": "end", "step": run.saved_step(), "outcome": "cancelled"}
    assert run.saved_step() >= 40


def test_under_nohup_a_hang_up_is_ignored(source, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Bars, "annotate", lambda bars, text: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert kit.command(capsys, *arguments(source, 2, "--blocks", 0))["steps"] == 2
    finally:
        signal.signal(signal.SIGHUP, before)


def test_two_ranks_match_one_with_twice_the_accumulation_across_a_cancel(kiln, source, tmp_path):
    folder = tmp_path / "ranks"
    run, launcher = Run(folder / "run"), [*torchrun("--nproc-per-node", 2), kit.FRAMEKILN]
    with started(folder, *launcher, *arguments(source, 5000, "--accumulation", 2)) as process:
        wait_for_step(process, folder, 2)
        process.children()[-1].send_signal(signal.SIGTERM)
        assert process.wait(120) != 0
    stopped, end = run.saved_step(), run.events()[-1]
    assert end == {"event": "end", "step": stopped, "outcome": "cancelled"} and stopped >= 2

    stale = folder / "cache" / "latents" / f"{'0' * 40}.safetensors"
    stale.write_bytes(b"unused")
    for gone in sorted(stale.parent.iterdir())[-3:]:
        gone.unlink()
    steps, launcher = stopped + 3, [*torchrun("--nproc-per-node", 2), kit.FRAMEKILN]
    with started(folder, *launcher, *arguments(source, steps, "--accumulation", 2, "--prune")) as process:
        printed = json.loads(result(process, folder))
    assert printed["cache"]["encoded"] == {"latents": 3, "text": 0} and printed["cache"]["reused"]["latents"] == 4
    assert not stale.exists() and not list((folder / "cache").glob(".*"))

    alone = kiln.train(steps=steps, accumulation=4)
    assert distance(run.lora, alone) <= 1e-5
    for kind, field in (("step", "loss"), ("validation", "validation_loss")):
        assert [e[field] for e in run.events() if e["event"] == kind] == pytest.approx(alone.of(kind, field), abs=1e-5)


LEAVING = """
import glob, torch
from framekiln.core.train.ranks import joined
def gloo_threads():
    return sum("gloo" in open(name).read() for name in glob.glob("/proc/self/task/*/comm"))
with joined("cpu"):
    torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))])
    within = gloo_threads()
print([within > 0, gloo_threads()])
"""


def test_no_thread_of_the_group_is_left_to_abort_the_exit(tmp_path):
    with started(tmp_path, *torchrun("--nproc-per-node", 1), sys.executable, "-c", LEAVING) as process:
        assert result(process, tmp_path).strip() == "[True, 0]"


@pytest.mark.slow
def test_two_ranks_continue_a_preserved_and_averaged_dora_as_one_would(kiln, source, tmp_path):
    words, options = {"trigger_word": "ring", "class_word": "square"}, {"adapter": "dora", "ema_decay": 0.9}
    kiln, folder = kiln.on(source, resolution=32, validation_split=0.3, **words), tmp_path / "ranks"
    run = kiln.train("ranks/run", steps=2, accumulation=2, **options).run
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (words | options).items()]
    with started(folder, *torchrun("--nproc-per-node", 2), kit.FRAMEKILN, *arguments(source, 5, *flags)) as process:
        assert "Continued from step 2." in json.loads(result(process, folder))["notes"]
    alone = kiln.train(steps=5, accumulation=2, **options)
    assert distance(run.lora, alone) <= 1e-5
    drifts = [event["preservation_loss"] for event in run.events() if event["event"] == "step"]
    assert drifts == pytest.approx(alone.of("step", "preservation_loss"), rel=1e-2)


@pytest.mark.slow
def test_two_ranks_fork_and_continue_with_a_change_as_one_would(kiln, source, tmp_path, capsys, monkeypatch):
    folder, settings = tmp_path / "ranks", {"accumulation": 2, "save_every": 1}
    run = kiln.train("ranks/run", steps=2, **settings).run
    shutil.copytree(run.folder, tmp_path / "alone/run")
    monkeypatch.chdir(tmp_path / "alone")
    for name, choice in (
        ("run-2", "--fork-from=run/checkpoints/step-000001.safetensors"),
        ("run", "--on-change=continue"),
    ):
        flags = arguments(source, 4, "--learning-rate", 0.001, choice)
        with started(folder, *torchrun("--nproc-per-node", 2), kit.FRAMEKILN, *flags) as process:
            assert json.loads(result(process, folder))["run"] == name
        kit.command(capsys, *flags, "--accumulation", 2)
        ranks, alone = (load_file(tmp_path / home / name / "lora.safetensors") for home in ("ranks", "alone"))
        assert max((ranks[key] - alone[key]).abs().max() for key in alone) <= 1e-5


@pytest.mark.slow
def test_machines_without_a_shared_disk_continue_a_run_and_stop_together(kiln, source, tmp_path):
    """Each has a folder of its own. The run is begun by one process, and the second machine's cache then goes bad."""
    first, second = tmp_path / "first", tmp_path / "second"
    shutil.copytree(kiln.train(steps=2, accumulation=2).run.folder, first / "run")
    run, launcher = Run(first / "run"), torchrun("--nnodes", 2, "--nproc-per-node", 1, "--node-rank")
    command = ["--", kit.FRAMEKILN, *arguments(source, 5000, "--run", "run")]
    with started(first, *launcher, 0, *command) as writer, started(second, *launcher, 1, *command) as other:
        wait_for_step(writer, first, 4)
        caches = [sorted(path.name for path in Path(home, "cache", "latents").iterdir()) for home in (first, second)]
        shutil.rmtree(second / "cache" / "latents")
        assert writer.wait(120) != 0 and other.wait(120) != 0
    assert caches[0] == caches[1] and len(caches[0]) == 7 and not (second / "run").exists()
    assert "framekiln: Rank 1 stopped: The cache entry" in (first / "err").read_text()
    assert distance(run.lora, kiln.train("alone", steps=run.saved_step(), accumulation=2)) <= 1e-5
    assert run.saved_step() >= 4
