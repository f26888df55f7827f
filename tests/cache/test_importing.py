"""sd-scripts' and musubi-tuner's own cache files, on tiny models widened to the real encoders' widths."""

import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from comfy_server import COMFYUI
from kit import anima_tensors, cached, hunyuan_tensors, pictures, saved
from oracles import ORACLES, oracle_json
from PIL import Image
from safetensors.torch import load_file

from framekiln.core.families.opening import open_model
from framekiln.core.media.writer import write_mp4
from framekiln.core.model.tokenizers import TokenizerFolder
from framekiln.core.settings.cache import CacheSettings

IMPORT = CacheSettings(import_foreign=True)
SD_CAPTION = "1girl, solo, red scarf, snow"


def widened(tmp_path, name, dit, layers, width):
    """The DiT's `layers` take text of this width, and a small Qwen gives it."""
    from transformers import Qwen2Config, Qwen2Model, Qwen3Config, Qwen3Model

    dit = {k: torch.zeros(len(v), width) if v.ndim == 2 and layers(k) else v for k, v in dit.items()}
    sizes = {"vocab_size": 700, "hidden_size": width, "intermediate_size": 8, "num_key_value_heads": 1}
    if name == "tiny-anima":
        qwen = Qwen3Model(Qwen3Config(num_hidden_layers=1, num_attention_heads=1, **sizes))
    else:
        with torch.device("meta"):
            qwen = Qwen2Model(Qwen2Config(num_hidden_layers=3, num_attention_heads=width // 128, **sizes))
    files = dict.fromkeys(open_model(name).family.denoiser_roles, saved(dit, tmp_path / "dit.safetensors"))
    return open_model(
        name,
        files
        | {
            "text_encoder": saved(
                {k: torch.ones(v.shape, dtype=torch.float8_e4m3fn) for k, v in qwen.state_dict().items()},
                tmp_path / "qwen.safetensors",
            )
        },
    )


def theirs(folder, suffix):
    """Copies the reference files with this ending, and returns their manifest entries."""
    manifest = {k: v for k, v in oracle_json("datasets/caches/manifest.json").items() if k.endswith(suffix)}
    for name in manifest:
        shutil.copyfile(ORACLES / "datasets/caches" / name, folder / name)
    return manifest


def snapshot(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()}


@pytest.fixture
def sd(tmp_path):
    """A picture with sd-scripts' files beside it, a config that gives its buckets, and the two files' names."""
    (data := tmp_path / "data").mkdir()
    latents, text = (next(iter(theirs(data, ending))) for ending in ("_anima.npz", "_anima_te.npz"))
    stem, size, _ = latents.rsplit("_", 2)
    Image.new("RGB", tuple(map(int, size.split("x"))), "red").save(data / f"{stem}.png")
    (data / f"{stem}.txt").write_text(SD_CAPTION)
    subset = '[[datasets.subsets]]\nimage_dir = "data"\ncaption_extension = ".txt"\n'
    general = "[general]\nenable_bucket = true\nmin_bucket_reso = 16\nmax_bucket_reso = 256\nbucket_reso_steps = 16\n"
    config = f"{general}[[datasets]]\nresolution = 64\n{subset}flip_aug = true\n[[datasets]]\nresolution = 96\n{subset}"
    (tmp_path / "config.toml").write_text(config)
    return tmp_path / "config.toml", data / latents, data / text


@pytest.mark.oracle
def test_caches_of_sd_scripts_latents(tmp_path, sd):
    config, latents, _ = sd
    before, arrays = snapshot(latents.parent), np.load(latents)
    cache = cached(open_model("tiny-anima"), config, tmp_path / "cache", IMPORT)
    assert (cache.imported["latents"], cache.encoded["latents"]) == (2, 0) and snapshot(latents.parent) == before
    for entry in cache.entries:
        for name, key in zip(("latents", "latents_flipped"), entry.latents, strict=False):
            cells = f"{entry.item.bucket[1] // 8}x{entry.item.bucket[0] // 8}"
            assert np.array_equal(cache.store.read(key)["latent"][:, 0], arrays[f"{name}_{cells}"])
    assert cached(open_model("tiny-anima"), config, tmp_path / "unasked").encoded["latents"] == 2


@pytest.mark.oracle
@pytest.mark.host
def test_caches_of_sd_scripts_text(tmp_path, sd):
    config, _, file = sd
    arrays = np.load(file)
    adapter_inputs = re.compile(r"llm_adapter.*cross_attn\.[kv]_proj").search
    model = widened(tmp_path, "tiny-anima", anima_tensors(), adapter_inputs, arrays["prompt_embeds"].shape[1])
    t5 = TokenizerFolder(("t5_tokenizer",), (COMFYUI / "comfy/text_encoders",))
    model = replace(model, tokenizers={**model.tokenizers, "t5_tokenizer": t5})
    cache = cached(model, config, tmp_path / "cache", IMPORT)
    text = cache.store.read(cache.entries[0].texts[0])
    assert text["t5_ids"].tolist() == arrays["t5_input_ids"][arrays["t5_attn_mask"] > 0].tolist()
    assert torch.equal(text["states"], torch.from_numpy(arrays["prompt_embeds"][arrays["attn_mask"] > 0]).bfloat16())
    stale = cached(model, config, tmp_path / "cache", IMPORT, trigger_word="sks")
    assert (stale.imported["text"], stale.encoded["text"]) == (0, 2) and "another caption" in stale.describe()


@pytest.fixture
def musubi(tmp_path):
    (data := tmp_path / "data").mkdir()
    (latents, about), (text, about_text) = (
        next(iter(theirs(data, e).items())) for e in ("_hv15.safetensors", "_te.safetensors")
    )
    stem, (width, height, frames) = (
        text.removesuffix("_hv15_te.safetensors"),
        (int(about["metadata"][k]) for k in ("width", "height", "frame_count")),
    )
    write_mp4(data / f"{stem}.mp4", np.zeros((frames, height, width, 3), np.uint8), 24)
    (data / f"{stem}.txt").write_text(about_text["metadata"]["caption1"])
    settings = f'resolution = [{width}, {height}]\ntarget_frames = [{frames}]\ncaption_extension = ".txt"'
    (tmp_path / "config.toml").write_text(
        f'[[datasets]]\nvideo_directory = "data"\ncache_directory = "data"\n{settings}'
    )
    return tmp_path / "config.toml", data / latents, data / text


@pytest.mark.oracle
def test_caches_of_musubi(tmp_path, musubi):
    config, *files = musubi
    their = {
        key.rstrip("0123456789").rsplit("_", 1)[0].rstrip("0123456789x_"): v
        for f in files
        for key, v in load_file(f).items()
    }
    text_inputs = ("txt_in.input_embedder.weight", "txt_in.c_embedder.linear_1.weight").__contains__
    model = widened(tmp_path, "tiny-hunyuan15", hunyuan_tensors(), text_inputs, their["varlen_vl_embed"].shape[1])
    before = snapshot(files[0].parent)
    cache = cached(model, config, tmp_path / "cache", replace(IMPORT, start_frames=True))
    assert cache.imported == {"latents": 1, "text": 1} and snapshot(files[0].parent) == before
    (entry,) = cache.entries
    ours = {
        name: value
        for keys in (entry.latents, entry.texts, entry.starts)
        for name, value in cache.store.read(keys[0]).items()
    }
    torch.testing.assert_close(ours["latent"], their["latents"].float() * 1.03682)
    torch.testing.assert_close(ours["start_latent"], their["latents_image"][:32, :1] * 1.03682)
    assert torch.equal(ours["vision_states"], their["siglip"]) and torch.equal(ours["states"], their["varlen_vl_embed"])
    assert torch.equal(ours["glyph_states"], their["varlen_byt5_embed"].bfloat16())


@pytest.mark.oracle
def test_caches_of_musubi_that_dont_fit_are_rebuilt(tmp_path, musubi):
    config, latents, _ = musubi
    latents.write_bytes(latents.read_bytes()[:-9])
    cache = cached(open_model("tiny-hunyuan15"), config, tmp_path / "cache", IMPORT)
    assert (
        cache.encoded == {"latents": 1, "text": 1}
        and "is damaged" in cache.describe()
        and "needs width 64" in cache.describe()
    )
    assert (
        "another caption"
        in cached(open_model("tiny-hunyuan15"), config, tmp_path / "cache", IMPORT, trigger_word="x").describe()
    )


class Bomb:
    def __reduce__(self):
        return (pytest.fail, ("the pickle was run",))


@pytest.mark.parametrize(
    ("arrays", "after", "why"),
    [
        ({}, lambda file: None, None),
        ({"latents_8x8": np.ones((16, 1, 8, 8), np.float32)}, lambda file: None, None),
        ({}, lambda file: os.utime(file, (1e9, 1e9)), "older than 0.png"),
        ({}, lambda file: file.write_bytes(file.read_bytes()[:-99]), "damaged"),
        ({}, lambda file: Image.new("RGB", (64, 64)).save(file.with_name("0.jpg")), "same name"),
        ({"original_size_8x8": np.array([640, 480])}, lambda file: None, "another size"),
        ({"latents_8x8": np.ones((4, 8, 8), np.float32)}, lambda file: None, "where this bucket needs"),
        ({"latents_8x8": np.full((16, 8, 8), np.nan, np.float32)}, lambda file: None, "NaN"),
        ({"latents_8x8": np.array([Bomb()])}, lambda file: None, "pickled"),
    ],
)
def test_a_stale_npz_is_rebuilt_and_named(tmp_path, arrays, after, why):
    file = pictures(tmp_path / "data", 1) / "0_0064x0064_anima.npz"
    np.savez(file, **{"latents_8x8": np.ones((16, 8, 8), np.float32), "original_size_8x8": np.array([64, 64])} | arrays)
    after(file)
    cache = cached(open_model("tiny-anima"), file.parent, tmp_path / "cache", IMPORT)
    assert cache.imported["latents"] == (why is None) and (why is None or why in cache.describe())
