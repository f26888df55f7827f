import json
import re
import shutil
import sys
from itertools import pairwise

import pytest
import torch
from kit import CPU, anima_tensors, hunyuan_tensors, in_file_naming, run_process, saved, with_dit

from framekiln.core.errors import KilnError
from framekiln.core.families.anima.parts import WeightSlice, _vae_naming, dit_naming
from framekiln.core.families.hunyuan15 import names
from framekiln.core.families.opening import ASSETS, open_model
from framekiln.core.sample.sampler import sample
from framekiln.core.settings.request import Request
from framekiln.core.weights.checkpoint import Checkpoint
from framekiln.core.weights.spec import NetworkSpec


@pytest.fixture(scope="module")
def tensors():
    return anima_tensors()


def picture(model, **request):
    return sample(model, Request("a red circle", steps=2, **request), CPU).pixels


def refusal(path, **files):
    with pytest.raises(KilnError) as caught:
        model = open_model(path, files)
        model.check(list(model.components))
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 500
    return str(caught.value)


@pytest.mark.parametrize("prefix", ["", "net.", "model.diffusion_model.", "model.model.", "model."])
def test_single_files_give_the_folders_picture(tmp_path, prefix):
    tiny = open_model("tiny-anima")
    dit = saved(anima_tensors(prefix) | {prefix + "pos_embedder.seq": torch.zeros(3)}, tmp_path / "dit.safetensors")
    qwen = in_file_naming(tiny, "text_encoder", WeightSlice, "model.") | {"lm_head.weight": torch.zeros(2, 2)}
    files = {"dit": dit, "adapter": dit, "text_encoder": saved(qwen, tmp_path / "qwen.safetensors")}
    assert torch.equal(picture(open_model("tiny-anima", files)), picture(tiny))


def test_an_all_in_one_checkpoint_yields_every_part(tmp_path):
    tiny = open_model("tiny-anima")
    qwen = in_file_naming(tiny, "text_encoder", WeightSlice, "text_encoders.qwen3_06b.transformer.model.")
    vae = in_file_naming(tiny, "vae", lambda key: _vae_naming(1, key), "vae.")
    file = saved(anima_tensors("model.diffusion_model.") | qwen | vae, tmp_path / "all.safetensors")
    assert picture(open_model(file, tokenizers=[ASSETS / "tiny-anima"]), width=64, height=32).shape == (1, 1, 32, 64, 3)


def test_persistent_buffers_come_from_the_file_in_their_own_type(tmp_path):
    def spec(tensors):
        file = Checkpoint.open(saved(tensors, tmp_path / "norm.safetensors"))
        return NetworkSpec("norm", file, lambda config: torch.nn.BatchNorm1d(4), {})

    trained = torch.nn.BatchNorm1d(4)
    trained(torch.randn(8, 4))
    norm = spec(trained.state_dict()).load(torch.bfloat16, CPU)
    torch.testing.assert_close(dict(norm.named_buffers()), dict(trained.named_buffers()), atol=0, rtol=0)
    assert norm.weight.dtype == torch.bfloat16
    with pytest.raises(KilnError, match=r"lacks 3 of 5 tensors, such as running_mean"):
        spec(dict(trained.named_parameters())).load(torch.float32, CPU)


def test_blocks_are_counted(tmp_path, tensors):
    more = {
        k.replace(".0.", f".{n}.", 1): v.clone()
        for k, v in tensors.items()
        if k.startswith("net.blocks.0.")
        for n in range(6, 40)
    }
    assert (
        len(open_model(saved(tensors | more, tmp_path / "deep.safetensors")).spec("dit").skeleton.transformer_blocks)
        == 40
    )


@pytest.mark.parametrize("naming", [names.repackaged, names.tencent, names.host, names.host_with_scales, WeightSlice])
def test_every_hunyuan_layout_gives_the_same_clip(tmp_path, naming):
    model = with_dit("tiny-hunyuan15", saved(hunyuan_tensors(naming), tmp_path / "dit.safetensors"))
    assert torch.equal(picture(model), picture(open_model("tiny-hunyuan15")))


def test_sharded_folders_load_and_a_lost_shard_is_named(tmp_path):
    folder = shutil.copytree(ASSETS / "tiny-anima", tmp_path / "model")
    weights = in_file_naming(open_model(folder), "dit", WeightSlice)
    (folder / "transformer/diffusion_pytorch_model.safetensors").unlink()
    homes = {key: f"part-{n % 2}.safetensors" for n, key in enumerate(weights)}
    for name in set(homes.values()):
        saved({key: weights[key] for key in homes if homes[key] == name}, folder / "transformer" / name)
    (folder / "transformer/diffusion_pytorch_model.safetensors.index.json").write_text(
        json.dumps({"weight_map": homes})
    )
    assert torch.equal(picture(open_model(folder)), picture(open_model("tiny-anima")))
    (folder / "transformer/part-1.safetensors").unlink()
    assert "part-1.safetensors" in refusal(folder)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"GGUF\x03\0\0\0" + bytes(64), "a GGUF file"),
        (b"PK\x03\x04" + bytes(64), "pickled"),
        (b"<!DOCTYPE html><html>Sign in</html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ((9).to_bytes(8, "little") + b'{"a": 12}', "damaged"),
        ((900).to_bytes(8, "little") + b'{"a": ', "cut off"),
    ],
)
def test_files_that_are_no_checkpoint_are_called_what_they_are(tmp_path, content, cause):
    (file := tmp_path / "model.safetensors").write_bytes(content)
    assert re.search(f"{re.escape(str(file))}.*{cause}", refusal(file))


def test_a_cut_off_file(tmp_path, tensors):
    file = saved(tensors, tmp_path / "dit.safetensors")
    size = file.stat().st_size
    file.write_bytes(file.read_bytes()[:-1])
    assert f"cut off, with {size - 1:,} of its {size:,} bytes" in refusal(file)


def test_no_tensor_may_be_missing(tmp_path, tensors):
    """One of each kind, the ones that sizes are read from included."""
    for key in {re.sub(r"blocks\.\d+", "blocks.0", key) for key in tensors}:
        file = saved({k: v for k, v in tensors.items() if k != key}, tmp_path / "dit.safetensors")
        assert str(file) in refusal(file), key


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: {k: v for k, v in t.items() if "llm_adapter" not in k}, "without the Anima text adapter"),
        (lambda t: {k: v for k, v in t.items() if not k.startswith("net.blocks.3.")}, "lacks 20 of"),
        (lambda t: t | {"net.blocks.2.mlp.layer2.weight": torch.zeros(3, 5)}, r"shape \[3, 5\] where \[128, 512\]"),
        (lambda t: t | {"net.blocks.0.extra.weight": torch.zeros(1)}, "no place for, such as blocks.0.extra"),
        (lambda t: t | {"net.blocks.0.gate": torch.zeros(1)}, "no place for, such as blocks.0.gate"),
        (lambda t: t | {"net.image_proj.weight": torch.zeros(1)}, "image_proj.weight: it is another variant"),
        (lambda t: t | {"net.t_embedding_norm.weight": torch.zeros(128, dtype=torch.int8)}, "int8"),
        (lambda t: t | {"net.x_embedder.proj.1.weight": torch.zeros(5)}, "shapes"),
        (lambda t: {"lora_unet_blocks_0_mlp_layer1.lora_down.weight": torch.zeros(1)}, "holds a LoRA"),
        (lambda t: {"conv_in.weight": torch.zeros(1)}, "unknown model .* conv_in.weight"),
    ],
)
def test_incomplete_and_wrong_files(tmp_path, tensors, change, cause):
    assert re.search(cause, refusal(saved(change(tensors), tmp_path / "dit.safetensors")))


def test_the_wrong_part_is_named_with_the_right_one(tmp_path, tensors):
    vae = saved(in_file_naming(open_model("tiny-hunyuan15"), "vae", names.vae), tmp_path / "vae.safetensors")
    assert "holds the HunyuanVideo 1.5 VAE, but Anima needs the Qwen-Image VAE" in refusal("tiny-anima", vae=vae)
    assert "holds the HunyuanVideo 1.5 VAE, but the diffusion model" in refusal(vae)
    assert "Anima has no glyph encoder" in refusal("tiny-anima", glyph_encoder=vae)
    narrow = {
        k: v[:, :32] if ".cross_attn." in k and re.search("llm_adapter.*[kv]_proj", k) else v
        for k, v in tensors.items()
    }
    assert re.search(
        "of width 64, but .* needs width 32", refusal("tiny-anima", adapter=saved(narrow, tmp_path / "a.safetensors"))
    )


def test_missing_parts_and_tokenizers_say_how_to_supply_them(tmp_path, tensors):
    dit = saved(tensors, tmp_path / "dit.safetensors")
    with pytest.raises(KilnError, match=r"needs the Qwen3 text encoder.*--text-encoder"):
        picture(open_model(dit))
    qwen = saved(in_file_naming(open_model("tiny-anima"), "text_encoder", WeightSlice), tmp_path / "qwen.safetensors")
    assert "--tokenizers" in refusal(dit, text_encoder=qwen)


def test_super_resolution_is_refused_by_name(tmp_path):
    tensors = hunyuan_tensors() | {"img_in.proj.weight": torch.zeros(128, 98, 1, 1, 1)}
    assert "super-resolution" in refusal(saved(tensors, tmp_path / "dit.safetensors"))


@pytest.mark.parametrize(
    ("name", "cfg", "shift", "width"),
    [("hunyuanvideo1.5_480p_t2v_fp16", 6, 5, 848), ("hunyuanvideo1.5_720p_i2v_cfg_distilled_fp8_scaled", 1, 7, 1280)],
)
def test_hunyuan_defaults_follow_the_published_names(tmp_path, name, cfg, shift, width):
    defaults = open_model(saved(hunyuan_tensors(), tmp_path / f"{name}.safetensors")).defaults
    assert (defaults.cfg, defaults.shift, defaults.width) == (cfg, shift, width)


@pytest.mark.parametrize(
    "chain",
    [
        ["hv15_720p_i2v_distilled.safetensors", "9f86d081884c7d65"],
        ["mine.safetensors", "hv15_720p_i2v_distilled.safetensors"],
        ["mine.safetensors", "hv15_720p_i2v_distilled.safetensors", "9f86d081884c7d65"],
        ["hv15_720p_i2v_distilled.safetensors", "hv15_480p_t2v.safetensors"],
    ],
)
def test_hunyuan_defaults_follow_the_first_name_in_a_chain_of_links_that_says_anything(tmp_path, chain):
    saved(hunyuan_tensors(), tmp_path / chain[-1])
    for link, target in pairwise(chain):
        (tmp_path / link).symlink_to(target)
    defaults = open_model(tmp_path / chain[0]).defaults
    assert (defaults.cfg, defaults.shift, defaults.width) == (1, 7, 1280)


@pytest.mark.parametrize("prefix", ["", "vae."])
@pytest.mark.parametrize(
    ("name", "naming"), [("tiny-anima", lambda key: _vae_naming(1, key)), ("tiny-hunyuan15", names.vae)]
)
def test_a_vae_file_in_diffusers_naming_equals_the_original(tmp_path, name, naming, prefix):
    def drawn(naming, file):
        tensors = in_file_naming(open_model(name), "vae", naming, prefix)
        return picture(open_model(name, {"vae": saved(tensors, tmp_path / file)}), frames=1, width=32, height=32)

    assert torch.equal(drawn(WeightSlice, "diffusers.safetensors"), drawn(naming, "original.safetensors"))


@pytest.mark.parametrize("name", ["tiny-anima", "tiny-hunyuan15"])
@pytest.mark.parametrize("place", ["vae", "vae/diffusion_pytorch_model.safetensors"])
def test_a_vae_that_is_still_in_its_diffusers_folder_keeps_its_config(name, place):
    assert open_model(name, {"vae": ASSETS / name / place}).identity(["vae"]) == open_model(name).identity(["vae"])


def test_animas_dit_in_diffusers_naming_is_recognised(tmp_path):
    file = ASSETS / "tiny-anima/transformer/diffusion_pytorch_model.safetensors"
    assert "a DiT without the Anima text adapter" in refusal(file)
    assert torch.equal(picture(open_model("tiny-anima", {"dit": file})), picture(open_model("tiny-anima")))


STRAYS = {
    "model_sampling.sigmas": torch.linspace(0, 1, 1000),
    "model_sampling.log_sigmas": torch.zeros(1000),
    "alphas_cumprod": torch.zeros(1000),
    "v_pred": torch.zeros(0),
    "logit_scale": torch.tensor(4.6),
    "embeddings.position_ids": torch.arange(9),
    "layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(4, dtype=torch.complex64),
    "model_ema.decay": torch.tensor(0.99),
    "first_stage_model.decoder.conv_in.weight": torch.zeros(2, 2),
}


@pytest.mark.parametrize("prefix", ["", "model."])
@pytest.mark.parametrize(
    ("name", "role", "naming"),
    [
        ("tiny-anima", "dit", dit_naming),
        ("tiny-anima", "text_encoder", WeightSlice),
        ("tiny-hunyuan15", "dit", names.repackaged),
    ],
)
def test_what_other_programs_save_beside_the_weights_changes_nothing(tmp_path, name, role, naming, prefix):
    clean = in_file_naming(open_model(name), role, naming, prefix)
    merged = clean | {prefix + key: value for key, value in STRAYS.items()}
    first, second = (
        open_model(name, {role: saved(tensors, tmp_path / f"{len(tensors)}.safetensors")})
        for tensors in (clean, merged)
    )
    second.check([role])
    assert first.identity([role]) == second.identity([role])


def test_an_unknown_table_beside_the_network_is_left_out_and_named(tmp_path, tensors):
    model = with_dit("tiny-anima", saved(tensors | {"net.merge.ratios": torch.ones(6)}, tmp_path / "dit.safetensors"))
    result = sample(model, Request("a red circle", steps=2), CPU)
    assert torch.equal(result.pixels, picture(open_model("tiny-anima")))
    assert re.search("dit.safetensors .* such as merge.ratios", result.report.notes[0])


def test_identity_follows_content_and_not_place(tmp_path, tensors):
    first, copy = (
        open_model(saved(tensors, tmp_path / name)).identity(["dit"]) for name in ("a.safetensors", "b.safetensors")
    )
    tuned = tensors | {"net.blocks.5.mlp.layer1.weight": tensors["net.blocks.5.mlp.layer1.weight"] * 1.01}
    assert first == copy != open_model(saved(tuned, tmp_path / "a.safetensors")).identity(["dit"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_loading_peaks_within_1_3_times_the_weights(tmp_path, tensors, dtype):
    def wide(key, value):
        shape = list(value.shape)
        if ".mlp.layer" in key:
            shape[int("layer2" in key)] = 1 << 16
        return torch.ones(shape, dtype=torch.bfloat16)

    file = saved({key: wide(key, value) for key, value in tensors.items()}, tmp_path / "wide.safetensors")
    script = f"""
import re, torch
from framekiln.core.families.opening import open_model
status = lambda name: 1024 * int(re.search(name + r':\\s+(\\d+)', open('/proc/self/status').read())[1])
spec = open_model({str(file)!r}).spec('dit'); spec.skeleton
before = status('VmRSS')
net = spec.load(torch.{dtype}, torch.device('cpu'))
print((status('VmHWM') - before) / sum(p.nbytes for p in net.parameters()))
"""
    assert 0.9 < float(run_process(sys.executable, "-P", "-c", script)) <= 1.3


def folder_with(tmp_path, name, file, change):
    folder = shutil.copytree(ASSETS / name, tmp_path / name)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    return folder


@pytest.mark.parametrize(
    ("name", "file", "change", "cause"),
    [
        ("tiny-anima", "framekiln.json", {"defaults": {"steps": 1.5}}, "steps is 1.5 in .*whole number"),
        ("tiny-anima", "framekiln.json", {"defaults": {"rank": float("inf")}}, "rank is inf in .*whole number"),
        ("tiny-anima", "framekiln.json", {"defaults": {"steps": True}}, "may hold only numbers"),
        ("tiny-anima", "text_encoder/config.json", {"hidden_size": "4"}, "text_encoder is not .*hidden_size"),
        ("tiny-hunyuan15", "text_encoder_2/config.json", {"d_model": "4"}, "text_encoder_2 is not a complete"),
        ("tiny-anima", "vae/config.json", {"latents_mean": ["0"] * 16}, "vae has no usable latents_mean"),
        ("tiny-anima", "vae/config.json", {"latents_std": [1, 1]}, "vae has no usable latents_std"),
        ("tiny-hunyuan15", "vae/config.json", {"scaling_factor": 0}, "vae has no usable scaling_factor"),
    ],
)
def test_a_config_with_a_wrong_kind_of_value_is_refused_by_name(tmp_path, name, file, change, cause):
    with pytest.raises(KilnError, match=cause):
        model = open_model(folder_with(tmp_path, name, file, change))
        model.check(list(model.components))


def test_a_whole_default_may_be_written_with_a_point(tmp_path):
    defaults = {"width": 32.0, "height": 48, "steps": 1.0}
    model = open_model(folder_with(tmp_path, "tiny-anima", "framekiln.json", {"defaults": defaults}))
    assert sample(model, Request("a red circle", cfg=1), CPU).latent.shape[-2:] == (6, 4)


def test_a_note_of_quantization_that_is_nested_without_end_is_damaged(tmp_path, tensors):
    file = saved(tensors, tmp_path / "dit.safetensors", {"_quantization_metadata": "[" * 100_000})
    with pytest.raises(KilnError, match="damaged note of its quantization"):
        open_model(file).check(["dit"])
