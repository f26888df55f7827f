"""From the files that a command names to a StockModel."""

import json
import shutil
from pathlib import Path

import pytest
import stand_ins
import torch
from safetensors.torch import load_file, save_file

# isort: split
import comfy.sd
import comfy.supported_models
import folder_paths
from pack.core.errors import KilnError
from pack.core.progress import silent
from pack.core.report import Report
from pack.core.settings.stock import StockFiles
from pack.nodes.host.stock import loaders
from pack.nodes.host.stock.identity import files_of, identity
from pack.nodes.host.stock.tiny import CLIP_FILE, FOLDER, MODEL_FILE, VAE_FILE, load_tiny_stock

TINY = Path("tiny-stock")


@pytest.fixture(autouse=True)
def as_in_a_command(tmp_path, monkeypatch):
    for kind in ("diffusion_models", "checkpoints", "text_encoders", "vae", "loras", "clip_vision"):
        (tmp_path / kind).mkdir()
        monkeypatch.setitem(folder_paths.folder_names_and_paths, kind, ([str(tmp_path / kind)], {".safetensors"}))
    with torch.inference_mode():
        yield


def load(model=TINY, **files):
    return loaders.load_stock(StockFiles(model, **files), silent, Report())


def write_lora(path, layer="double_blocks.0.img_attn.qkv"):
    shapes = {"lora_A": (3, 128), "lora_B": (384, 3)}
    save_file({f"diffusion_model.{layer}.{key}.weight": torch.ones(size) for key, size in shapes.items()}, path)
    return path


@pytest.mark.parametrize(
    ("blueprint", "host_class"),
    [
        ("Text to Image (Flux.1 Dev)", "Flux"),
        ("Text to Image (Flux.2 Dev)", "Flux2"),
        ("Image Edit (Flux.2 Klein 4B)", "Flux2"),
        ("Image Edit (Qwen 2511)", "QwenImage"),
        ("Image Edit (LongCat Image Edit)", "LongCatImage"),
        ("Text to Image (Z-Image-Turbo)", "ZImage"),
        ("Text to Image (Anima)", "Anima"),
        ("Text to Image (Ideogram v4)", "Ideogram4"),
        ("Image to Video (Wan 2.2)", "WAN22_T2V"),
    ],
)
def test_the_text_encoders_type_is_that_of_the_hosts_own_workflow(blueprint, host_class):
    graph = json.loads(Path(folder_paths.__file__).with_name("blueprints").joinpath(f"{blueprint}.json").read_bytes())
    nodes = [node for part in graph["definitions"]["subgraphs"] for node in part["nodes"]]
    loader = next(node for node in nodes if node["type"] in ("CLIPLoader", "DualCLIPLoader"))
    count = 1 + loader["type"].startswith("Dual")
    found = loaders.text_encoder_type(getattr(comfy.supported_models, host_class), count)
    assert found == loader["widgets_values"][count]


def test_a_checkpoint_gives_its_vae_and_the_text_encoders_go_together(tmp_path, monkeypatch):
    parts = {"model.diffusion_model.": MODEL_FILE, "vae.": VAE_FILE}
    tensors = {start + key: value for start, file in parts.items() for key, value in load_file(FOLDER / file).items()}
    save_file(tensors, tmp_path / "checkpoints/both.safetensors")
    encoders = [Path(shutil.copy(FOLDER / CLIP_FILE, tmp_path / f"text_encoders/{name}.safetensors")) for name in "ba"]
    # The host builds a full T5-XXL for Flux, whatever the file holds.
    (patcher, clip, vae), calls = load_tiny_stock(), []
    monkeypatch.setattr(comfy.sd, "load_clip", lambda files, folder, kind: calls.append((files, kind.name)) or clip)
    stock = load(Path("both.safetensors"), text_encoders=tuple(Path(file.name) for file in encoders))
    assert calls == [(list(map(str, encoders)), "FLUX")] and stock.name == "both.safetensors"
    pixels = torch.rand(1, 32, 32, 3, generator=torch.Generator().manual_seed(0))
    assert torch.equal(stock.vae.encode(pixels), vae.encode(pixels))
    assert all(map(torch.equal, stock.net.parameters(), patcher.model.diffusion_model.parameters()))


def test_a_path_wins_over_a_listed_file_of_its_name(tmp_path):
    (tmp_path / "vae" / VAE_FILE).write_bytes(b"another file")
    assert files_of(load(vae=FOLDER / VAE_FILE).vae.patcher) == [FOLDER / VAE_FILE]


def test_each_expert_gets_its_own_loras_and_both_the_formats(tmp_path):
    lora = write_lora(tmp_path / "loras/style.safetensors")
    files = {"low_noise_model": TINY, "expert_boundary": 600, "training_adapter": Path(lora.name)}
    stock = load(low_noise_loras=((Path(lora.name), 0.5),), weight_dtype="fp8_e5m2", precision="bf16", **files)
    by_hand = comfy.sd.load_lora_for_models(load_tiny_stock()[0], None, load_file(lora), 0.5, 0)[0]
    assert identity(stock.low_noise) == identity(by_hand) and not stock.patcher.patches
    assert (stock.boundary, stock.training_adapter, stock.dtype) == (600, lora, torch.bfloat16)
    assert {each.model.get_dtype() for each in (stock.patcher, stock.low_noise)} == {torch.float8_e5m2}


def test_the_audio_vae_comes_out_of_an_ltx_checkpoint(tmp_path):
    vae, metadata = stand_ins.ltx_audio_vae(), stand_ins.ltx_audio_metadata()
    tensors = {key.replace("autoencoder.", "audio_vae.", 1): value.contiguous() for key, value in vae.get_sd().items()}
    save_file(tensors | {"model.diffusion_model.x": torch.zeros(1)}, file := tmp_path / "ltx.safetensors", metadata)
    sound = torch.rand(1, 16000, 2, generator=torch.Generator().manual_seed(0))
    assert torch.equal(loaders._audio_vae(file).encode(sound), vae.encode(sound))
    with pytest.raises(KilnError, match="knows of no sound that tiny-stock makes"):
        load(audio_vae=file)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model": Path("gone.safetensors")}, "neither a file nor a name in .*diffusion_models"),
        ({"model": FOLDER}, "is a folder"),
        ({"model": FOLDER / VAE_FILE}, "taesd.safetensors as a diffusion model"),
        ({"model": FOLDER / MODEL_FILE}, "give --text-encoder and --vae"),
        ({"model": Path(__file__)}, "not a safetensors file"),
        ({"vae": FOLDER / MODEL_FILE}, "flux.safetensors as a VAE"),
        ({"vae": Path("pixel_space")}, "latents of 3 channels"),
        ({"clip_vision": FOLDER / VAE_FILE}, "as a CLIP vision model"),
        ({"text_encoders": (FOLDER / CLIP_FILE,)}, "type flux the number of files is 2, not 1"),
        ({"text_encoders": (FOLDER / VAE_FILE,), "text_encoder_type": "wan"}, "as a text encoder of the type wan"),
        ({"text_encoders": (FOLDER / CLIP_FILE,), "text_encoder_type": "flax"}, "'flax': choose one of .*flux"),
    ],
)
def test_a_wrong_file_is_named(files, message):
    with pytest.raises(KilnError, match=message):
        load(**files)


def test_a_lora_for_another_model_is_refused(tmp_path):
    with pytest.raises(KilnError, match="fits no layer"):
        load(loras=((write_lora(tmp_path / "other.safetensors", "blocks.0.q"), 1.0),))
