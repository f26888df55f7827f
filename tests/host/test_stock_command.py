"""`--comfyui`: the command line on the host's own models, each time in a process of its own."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from comfy_server import COMFYUI, QUIET, host_command, host_python, node
from kit import FRAMEKILN, command, pictures, saved
from oracles import REPO
from PIL import Image
from safetensors.torch import load_file
from stock_files import narrow_anima, random_layout

from framekiln.core.cli.main import parser
from framekiln.core.train.run.folder import Run

RINGS = REPO / "assets/datasets/framekiln-rings"
TINY = ("--comfyui", COMFYUI, "--model", "tiny-stock", "--device", "cpu")


def finished(folder, *words, status=0):
    environment = os.environ | QUIET | {"GLOO_SOCKET_IFNAME": "lo"}
    words = [*map(str, words), "--json"]
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == status, done.stderr[-3000:]
    return done


def printed(folder, *words):
    return json.loads(finished(folder, *words).stdout)


def distance(*files):
    first, second = map(load_file, files)
    assert first.keys() == second.keys() and all(value.any() for value in first.values())
    return max((first[key] - second[key]).abs().max().item() for key in first)


@pytest.mark.host
def test_the_command_trains_the_nodes_lora(server, tmp_path):
    """Begun from the node's config in the host's Python, and ended by the installed command from the run alone."""
    loaded = {"model": ["tiny", 0], "clip": ["tiny", 1], "vae": ["tiny", 2]}
    inputs = {"folder": RINGS.name, "run_name": "node", "trigger_word": "zwx", "steps": 20, "seed": 3}
    inputs |= {"preview_prompts": "a blue ring --s 2"}
    server.run({"tiny": node("FramekilnTinyStock"), "train": node("FramekilnLoraFromFolder", **loaded, **inputs)})
    theirs, ours = Run(server.base / "output/loras/node"), Run(tmp_path / "run")

    pack = next((server.base / "custom_nodes").glob("*Framekiln"))
    flags = ["--config", theirs.folder / "command.json", "--cache-dir", "cache", "--device", "cpu", "--run", "run"]
    begun = printed(tmp_path, *host_command(pack), "train", *flags, "--steps", 8)
    assert begun["engaged"]["gradient self-check"].startswith("passed") and begun["cache"]["encoded"]["latents"] == 18
    ended = printed(tmp_path, FRAMEKILN, "train", "--run", "run", "--steps", 20, "--device", "cpu")
    assert "Continued from step 8." in ended["notes"] and ended["cache"]["reused"]["latents"] == 18
    print("node against command:", apart := distance(theirs.lora, tmp_path / ended["lora"]))
    assert apart == 0 and len({Image.open(run.preview(20, 0, ".png")).tobytes() for run in (theirs, ours)}) == 1


@pytest.mark.host
@pytest.mark.skipif(sys.platform != "linux", reason="needs the interface lo")
@pytest.mark.slow
def test_two_ranks_match_one_with_twice_the_accumulation(tmp_path):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", spare.getsockname()[1]]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node", 2, "--", REPO]
    train = ["train", RINGS, *TINY, "--steps", 8, "--validation-split", 0.2, "--preview", "a ring --s 1"]
    two = printed(tmp_path, *torchrun, *train, "--run", "two", "--cache-dir", "shared", "--accumulation", 1)
    one = printed(tmp_path, FRAMEKILN, *train, "--run", "one", "--cache-dir", "own", "--accumulation", 2)
    print("two ranks against one:", apart := distance(tmp_path / two["lora"], tmp_path / one["lora"]))
    assert apart <= 1e-5 and two["cache"]["encoded"] == one["cache"]["encoded"]
    events = [Run(tmp_path / name).events() for name in ("two", "one")]
    assert [each[0]["ranks"] for each in events] == [2, 1]
    for field in ("loss", "validation_loss"):
        both = [[event[field] for event in each if field in event] for each in events]
        assert both[0] and both[0] == pytest.approx(both[1], abs=1e-5)


def host_with_own_folders(folder):
    """Links to the host's code and environment, so that a test can give it models and see what is written."""
    folder.mkdir()
    for entry in COMFYUI.iterdir():
        if entry.name not in ("models", "input", "output", "user", "extra_model_paths.yaml", "__pycache__"):
            (folder / entry.name).symlink_to(entry)
    if not (folder / (home := host_python().parents[1]).name).exists():
        (folder / home.name).symlink_to(home)
    return folder


@pytest.mark.host
@pytest.mark.slow
def test_two_experts_with_an_adapter_from_the_hosts_folders(tmp_path):
    host = host_with_own_folders(tmp_path / "ComfyUI")
    (host / "extra_model_paths.yaml").write_text(f"mine:\n  loras: {(tmp_path / 'elsewhere').as_posix()}")
    layer, shapes = "diffusion_model.double_blocks.0.img_attn.qkv", {"lora_A": (3, 128), "lora_B": (384, 3)}
    factors = {f"{layer}.{name}.weight": torch.randn(shape) / 9 for name, shape in shapes.items()}
    saved(factors, tmp_path / "elsewhere/turbo.safetensors")
    saved(factors, host / "models/loras/style.safetensors")
    before = sorted(host.iterdir())
    flags = ["--comfyui", host, "--low-noise-model", "tiny-stock", "--expert-boundary", 700]
    flags += ["--training-adapter", "turbo.safetensors", "--low-noise-lora", "style.safetensors"]
    high = printed(tmp_path, FRAMEKILN, "train", RINGS, *TINY, *flags, "--run", "pair", "--steps", 2)
    runs, low = [Run(tmp_path / f"pair_{name}_noise") for name in ("high", "low")], high["low_noise"]
    assert [high["lora"], low["lora"]] == [str(run.lora) for run in runs] and sorted(host.iterdir()) == before
    ranges = [[run.recorded()["settings"][name] for name in ("cut_below", "cut_above")] for run in runs]
    assert ranges == [[700, 1000], [0, 700]] and "turbo.safetensors" in low["engaged"]["training adapter"]
    assert ["already had LoRAs" in str(each["notes"]) for each in (high, low)] == [False, True]

    for name in ("pair", "pair_high_noise", "pair_low_noise"):
        args = parser().parse_args(["train", "--run", str(tmp_path / name)])
        args.flags.complete(args)
        assert (args.run, args.low_noise_lora) == (tmp_path / "pair", [Path("style.safetensors")])


@pytest.mark.host
@pytest.mark.slow
def test_the_other_commands_and_a_refusal_of_the_hosts(tmp_path):
    data = (pictures(tmp_path / "data", 2), *TINY)
    assert [item["bucket"] for item in printed(tmp_path, FRAMEKILN, "dataset", *data)["items"]] == [[64, 64]] * 2
    assert printed(tmp_path, FRAMEKILN, "cache", *data)["encoded"]["latents"] == 2
    assert printed(tmp_path, FRAMEKILN, "check", *data)["passed"]
    wrong = REPO / "assets/tiny-stock/flux.safetensors"
    refused = finished(tmp_path, FRAMEKILN, "train", *data, "--vae", wrong, "--run", "run", "--steps", 1, status=2)
    (sentence,) = (line for line in refused.stderr.splitlines() if "%" not in line)  # Progress may come before.
    assert sentence.startswith(f"framekiln: ComfyUI cannot load {wrong} as a VAE") and not refused.stdout


@pytest.mark.host
@pytest.mark.oracle
@pytest.mark.slow
def test_separate_files_train_the_lora_that_the_stock_loaders_lead_to(server, tmp_path):
    """Random weights in Anima's layouts. The command goes on from the node's run, so all must be the same to it."""
    models, narrow = server.base / "models", {96: 8, 192: 16, 384: 32, 768: 64, 1152: 96}
    random_layout("qwen_image_vae", models / "vae/vae.safetensors", lambda _, s: [narrow.get(n, n) for n in s])
    narrow_anima(models / "diffusion_models/anima.safetensors")
    random_layout("qwen3_06b", models / "text_encoders/qwen.safetensors")
    pictures(server.base / "datasets/two", 2)
    graph = {
        "model": node("UNETLoader", unet_name="anima.safetensors", weight_dtype="default"),
        "clip": node("CLIPLoader", clip_name="qwen.safetensors", type="stable_diffusion"),
        "vae": node("VAELoader", vae_name="vae.safetensors"),
    }
    inputs = {name: [name, 0] for name in graph} | {"folder": "two", "trigger_word": "", "resolution": 64, "rank": 2}
    for steps in (1, 3):
        graph[str(steps)] = node("FramekilnLoraFromFolder", **inputs, run_name=f"anima{steps}", steps=steps)
    server.run(graph)
    begun, whole = (Run(server.base / f"output/loras/anima{steps}") for steps in (1, 3))
    ended = printed(tmp_path, FRAMEKILN, "train", "--run", begun.folder, "--steps", 3, "--device", "cpu")
    shutil.rmtree(models)
    assert "Continued from step 1." in ended["notes"] and distance(begun.lora, whole.lora) == 0


def empty_host(folder, version):
    for name in ("comfy/sd.py", "folder_paths.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "comfyui_version.py").write_text(f'__version__ = "{version}"')
    return folder


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model tiny-stock", "add --comfyui"),
        ("--model tiny-anima --clip-vision x", "--clip-vision is for ComfyUI's own models"),
        ("--model tiny-anima --comfyui {old}", "leave --comfyui out"),
        ("--model tiny-stock --comfyui {old} --quantize int8", "give a quantized file or --weight-dtype"),
        ("--model tiny-stock --comfyui {old} --expert-boundary 500", "give --low-noise-model"),
        ("--model tiny-stock --comfyui {old} --lora-strength 2", "more --lora-strength values"),
        ("--model tiny-stock --comfyui {old}/comfy", "is no ComfyUI"),
        ("--model tiny-stock --comfyui {old}", "is 0.3.75: update it to 0.29.0"),
    ],
)
def test_a_mistake_in_the_flags_is_told_before_the_host_is_imported(tmp_path, capsys, flags, message):
    words = [word.format(old=empty_host(tmp_path / "old", "0.3.75")) for word in flags.split()]
    assert message in command(capsys, "train", RINGS, *words, "--run", tmp_path / "run", "--steps", 1, status=2)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("files", "python"),
    [
        (["ComfyUI/.venv/lib/python3.99/site-packages/x", "ComfyUI/.venv/pyvenv.cfg"], "ComfyUI/.venv/bin/python"),
        (["venv/Lib/site-packages/x", "venv/pyvenv.cfg"], "venv/Scripts/python.exe"),
        (["python_embeded/python399.dll"], "python_embeded/python.exe"),
        ([], "the Python that runs ComfyUI"),
    ],
)
def test_a_host_on_another_python_gets_the_command_that_works(tmp_path, capsys, monkeypatch, files, python):
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("version = 3.99.1")
    host = empty_host(tmp_path / "ComfyUI", "0.30.0")
    said = command(capsys, "cache", RINGS, "--model", "tiny-stock", "--comfyui", host, status=2)
    assert python in said.replace("\\", "/") and said.endswith(f'"{REPO}".')
