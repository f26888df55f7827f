import math
import re

import pytest
import torch
from comfy_server import COMFYUI
from goldens import CPU, Golden, layout_checkpoint, load_parts
from oracles import oracle_json
from safetensors.torch import save_file

from framekiln.core.families.hunyuan15 import prompt, vision
from framekiln.core.families.hunyuan15.family import Hunyuan15
from framekiln.core.families.opening import open_model
from framekiln.core.model.base import Loaded
from framekiln.core.model.tokenizers import TokenizerFolder
from framekiln.core.report import Report
from framekiln.core.settings.model import VaeOptions
from framekiln.core.weights.checkpoint import Checkpoint

pytestmark = pytest.mark.oracle

FAMILY = Hunyuan15()
CASES = {"t2v_plain": 1, "t2v": 2, "i2v": 4}


def velocity(model, golden, case):
    start = golden["input.concat_i2v"][:, :-1, :1]
    streams = {"states": golden["input.text"], "glyph_states": golden["input.byt5"]}
    streams |= {"vision_states": golden["input.vision"], "start_latent": start}
    used = list(streams.items())[: CASES[case]]
    conditions = [{name: values[row] for name, values in used} for row in range(len(start))]
    with model.use(["dit"], CPU) as loaded:
        denoiser = FAMILY.denoiser(loaded, Report())
        return denoiser(golden["input.latent"], golden["input.timestep"] / 1000, denoiser.prepare(conditions))


def split_qkv(weights):
    """Tencent's layout."""
    split = {}
    for key, value in weights.items():
        if re.search(r"(img|txt)_attn_qkv", key):
            split |= {key.replace("qkv", name): rows.clone() for name, rows in zip("qkv", value.chunk(3), strict=True)}
        else:
            split[key] = value
    return split


@pytest.mark.parametrize("layout", [dict, split_qkv])
def test_hv15_dit(tmp_path, layout):
    golden = Golden.read("hv15_dit")
    save_file(layout(golden.weights()), tmp_path / "dit.safetensors")
    model = open_model(tmp_path / "dit.safetensors")
    for case in CASES:
        golden.check(velocity(model, golden, case), f"output.{case}")


def test_hv15_dit_start_latent_is_scaled_as_the_host_scales_it():
    golden = Golden.read("hv15_dit")
    scaled = open_model("tiny-hunyuan15").to_model_space(golden["input.first_frame_raw"])
    torch.testing.assert_close(scaled, golden["input.concat_i2v"][:, :-1, :1])


@pytest.mark.parametrize(("naming", "count"), [("lora.", "modules"), ("lora_musubi.", "musubi_modules")])
def test_hv15_dit_lora(tmp_path, naming, count):
    golden = Golden.read("hv15_dit_lora")
    base = open_model(golden.write(tmp_path / "dit.safetensors", "model.diffusion_model."))
    save_file(golden.under(naming), tmp_path / "lora.safetensors")
    model = base.with_lora(tmp_path / "lora.safetensors", golden.about["lora"]["strength"])
    assert (model.loras[0].matched, model.loras[0].unused) == (golden.about["lora"][count], ())
    for case in CASES:
        golden.check(velocity(model, golden, case), f"output.{case}")
    golden.check(velocity(base, golden, "i2v"), "output.i2v_base")


@pytest.mark.parametrize("patched", [False, True])
def test_hv15_vae(tmp_path, patched):
    golden, options = Golden.read("hv15_vae"), VaeOptions(patch_convolutions=patched)
    loaded = load_parts(FAMILY, golden.write(tmp_path / "vae.safetensors"), "vae")
    for name, frames in (("image", 1), ("video_causal", None)):
        golden.check(
            FAMILY.encode_pixels(loaded, golden["input.pixels"][:, :, :frames], options), f"output.latent_{name}"
        )
        golden.check(
            FAMILY.decode_pixels(loaded, golden["input.latent_raw"][:, :, :frames], options), f"output.pixels_{name}"
        )


def test_qwen25_vl_text_from_the_recorded_ids(tmp_path):
    golden = Golden.read("qwen25_vl_text")
    encoder = load_parts(FAMILY, golden.write(tmp_path / "qwen.safetensors"), "text_encoder").nets["text_encoder"]
    for n in range(len(golden.about["prompts"])):
        golden.check(
            encoder(golden[f"output.{n}.ids"]).last_hidden_state[:, golden.about["crop"] :], f"output.{n}.hidden"
        )


@pytest.mark.host
def test_qwen25_vl_text_and_byt5_glyph_with_the_hosts_tokenizer(tmp_path):
    golden, glyphs = Golden.read("qwen25_vl_text"), Golden.read("byt5_glyph")
    tokenizer = TokenizerFolder(("qwen25_tokenizer",), (COMFYUI / "comfy/text_encoders",)).tokenizer
    nets = load_parts(FAMILY, golden.write(tmp_path / "qwen.safetensors"), "text_encoder").nets
    nets |= load_parts(FAMILY, glyphs.write(tmp_path / "byt5.safetensors"), "glyph_encoder").nets
    loaded = Loaded(nets, CPU, torch.float32, {"tokenizer": tokenizer})
    for n, text in enumerate(golden.about["prompts"]):
        assert prompt.token_ids(tokenizer, text) == (golden[f"output.{n}.ids"][0].tolist(), golden.about["crop"])
        golden.check(FAMILY.encode_text(loaded, text)["states"][None], f"output.{n}.hidden")
    glyphs.check(FAMILY.encode_text(loaded, glyphs.about["prompt"])["glyph_states"][None], "output.hidden")
    assert "glyph_states" not in FAMILY.encode_text(loaded, "nothing is quoted")


def test_byt5_glyph(tmp_path):
    golden = Golden.read("byt5_glyph")
    ids = torch.tensor([prompt.glyph_ids(golden.about["prompt"])])
    assert ids.tolist() == golden["output.ids"].tolist()
    encoder = load_parts(FAMILY, golden.write(tmp_path / "byt5.safetensors"), "glyph_encoder").nets["glyph_encoder"]
    golden.check(encoder(ids).last_hidden_state, "output.hidden")


def test_siglip_vision(tmp_path):
    """By its config, as no shape tells a tower's number of heads."""
    golden = Golden.read("siglip_vision")
    config = golden.about["transformers_config"]["SiglipVisionConfig"]
    spec = FAMILY.parts["vision_encoder"].from_folder(Checkpoint.open(golden.write(tmp_path / "v.safetensors")), config)
    frame = golden["input.image"].permute(0, 3, 1, 2) * 2 - 1
    golden.check(vision.preprocess(frame, config["image_size"]), "output.pixel_values")
    loaded = Loaded({"vision_encoder": spec.load(torch.float32, CPU)}, CPU, torch.float32)
    golden.check(FAMILY.encode_start(loaded, frame, torch.zeros(1, 1))["vision_states"][None], "output.hidden")


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("hv15_dit", "dit"),
        ("hv15_dit_official", "dit"),
        ("hv15_vae", "vae"),
        ("qwen25_vl_7b", "text_encoder"),
        ("byt5_glyph", "glyph_encoder"),
        ("siglip_vision", "vision_encoder"),
    ],
)
def test_hv15_layouts_map_with_nothing_left_over(name, role):
    layout = oracle_json(f"layouts/{name}.json")
    shapes = layout["keys"]
    if role == "text_encoder":  # The DiT reads the third hidden state from the end.
        depth = len({key.split(".")[2] for key in shapes if ".layers." in key})
        unread = ("model.norm.", f"model.layers.{depth - 1}.", f"model.layers.{depth - 2}.")
        shapes = {key: shape for key, shape in shapes.items() if not key.startswith(unread)}
    for prefix in layout["prefixes"][:2]:
        net = FAMILY.parts[role].from_file(layout_checkpoint(name, prefix)).skeleton
        assert sum(parameter.numel() for parameter in net.parameters()) == sum(map(math.prod, shapes.values()))
