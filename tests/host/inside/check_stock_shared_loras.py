"""Exports and merges against their sources, each read by the stock LoRA loader."""

import logging
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from stock_cases import UNET, WAN, Case, build, distance, family, seeded

# isort: split
import comfy.lora
import comfy.sd
import comfy.utils
from pack.core.settings.share import ShareSettings
from pack.core.share.export import export_lora
from pack.core.share.merge import Ingredient, merge_loras
from pack.nodes.host.stock.tiny import load_tiny_stock

POOLED = {"pooled_output": {"randn": [1, 8]}}


def unet(name, depths, **more):
    """With the published levels, attentions and residual blocks."""
    levels = {"num_res_blocks": [2] * len(depths), "channel_mult": [1] * len(depths)}
    attentions = {
        "transformer_depth": [depth for depth in depths for _ in range(2)],
        "transformer_depth_output": [depth for depth in depths for _ in range(3)],
    }
    return UNET | {"class": name, "latent": [4, 16, 16], "config": UNET["config"] | levels | attentions | more}


def dit(name, latent, text=32, options=None, **config):
    return {"class": name, "config": config, "latent": latent, "text": [1, 5, text], "options": options or {}}


MODELS = {
    "SD 1.5": unet("SD15", [1, 1, 1, 0]),
    "SDXL": unet(
        "SDXL",
        [0, 1, 1],
        model_channels=64,
        use_linear_in_transformer=True,
        adm_in_channels=1544,
        num_classes="sequential",
    )
    | {"options": POOLED},
    "Flux": family("Flux", mlp_ratio=4.0, guidance_embed=True, vec_in_dim=8) | {"options": POOLED},
    "HunyuanVideo 1.5": family("HunyuanVideo15"),
    "Qwen-Image": family("QwenImage"),
    "Wan": WAN,
    "SD 3": dit(
        "SD3",
        [16, 4, 4],
        options=POOLED,
        **{"in_channels": 16, "patch_size": 2, "depth": 2, "input_size": None, "qk_norm": "rms", "adm_in_channels": 8},
        **{"pos_embed_max_size": 8, "num_patches": 64, "pos_embed_scaling_factor": None},
        context_embedder_config={"target": "torch.nn.Linear", "params": {"in_features": 32, "out_features": 128}},
    ),
    "Z-Image": dit(
        "ZImage",
        [16, 4, 4],
        **{"image_model": "lumina2", "patch_size": 2, "in_channels": 16, "dim": 256, "cap_feat_dim": 32},
        **{"n_layers": 1, "n_refiner_layers": 1, "n_heads": 4, "n_kv_heads": 4, "qk_norm": True},
        **{"axes_dims": [16, 24, 24], "axes_lens": [300, 64, 64], "z_image_modulation": True},
        ffn_dim_multiplier=1.0,
    ),
    "Krea 2": dit(
        "Krea2",
        [16, 1, 4, 4],
        96,
        **{"image_model": "krea2", "features": 64, "tdim": 16, "heads": 2, "kvheads": 1, "multiplier": 2, "layers": 2},
        **{"txtdim": 32, "txtlayers": 3, "txtheads": 2, "txtkvheads": 2},
    ),
}
OTHER_NAMES = {
    "SD 1.5": ("lora_unet_down", "lora_unet_mid_", "lora_unet_up"),
    "SDXL": "unet.",
    "Wan": "diffusion_model.",
}
"""The prefix of a second naming that the host reads. For the rest it is "transformer."."""
ROUNDING = {"fp32": 1e-5, "fp16": 2**-10, "bf16": 2**-7}
"""Of a change: two factors are each rounded by up to half their format's epsilon. fp32 also has sums to round."""


@cache
def model(name):
    return build(MODELS[name])


def shapes(patcher, names):
    """Of what each of the loader's names stands for, with one name for each."""
    weights, found = patcher.model.state_dict(), {}
    for name, target in names.items():
        key, rows = (target, None) if isinstance(target, str) else target[:2]
        if key in weights and key.endswith(".weight") and weights[key].is_floating_point():
            found[key, rows] = name, (rows[2] if rows else len(weights[key]), *weights[key].shape[1:])
    return dict(found.values())


def layers(name, prefix):
    """With kohya's prefix alone, the host's own names and no others."""
    patcher = model(name)
    names = comfy.lora.model_lora_keys_unet(patcher.model, {})
    if prefix == "lora_unet_":
        own = {key.replace("diffusion_model.", prefix).replace(".", "_") for key in names if "diffusion_model." in key}
        names = {key: to for key, to in names.items() if key in own}
    return shapes(patcher, {key: to for key, to in names.items() if key.startswith(prefix)})


def factors(kind, shape, generator, rank):
    def random(*size):
        return torch.randn(size, generator=generator) * 0.4 / max(1, torch.Size(size[1:]).numel()) ** 0.5

    if len(shape) == 1 or kind == "diff":
        return {"diff": random(*shape) * 0.1}
    rows, inputs, *kernel = shape
    columns, ones, alpha = torch.Size(shape[1:]).numel(), [1] * len(kernel), {"alpha": torch.tensor(rank * 0.7)}
    if kind == "peft":
        return {"lora_A.weight": random(rank, inputs, *kernel), "lora_B.weight": random(rows, rank, *ones)}
    if kind == "tucker" and len(kernel) == 2:
        pair = {"lora_down.weight": random(rank, inputs, 1, 1), "lora_up.weight": random(rows, rank, 1, 1)}
        return pair | alpha | {"lora_mid.weight": random(rank, rank, *kernel)}
    if kind.startswith("loha"):
        if kind == "loha tucker" and len(kernel) == 2:
            halves = {"w{}_a": (rank, rows), "w{}_b": (rank, inputs), "t{}": (rank, rank, *kernel)}
        else:
            halves = {"w{}_a": (rows, rank), "w{}_b": (rank, columns)}
        return {f"hada_{name.format(n)}": random(*size) * 3 for n in (1, 2) for name, size in halves.items()} | alpha
    if kind.startswith("lokr") and rows % 2 == 0 and inputs % 2 == 0 and len(kernel) < 3:
        right = {"lokr_w2_a": random(rows // 2, rank), "lokr_w2_b": random(rank, columns // 2)}
        if kind == "lokr whole":
            right = {"lokr_w2": random(rows // 2, inputs // 2, *kernel)}
        return {"lokr_w1": random(2, 2)} | right | alpha
    pair = {"lora_down.weight": random(rank, inputs, *kernel), "lora_up.weight": random(rows, rank, *ones)}
    return pair | alpha | ({"dora_scale": 0.7 + random(rows, 1, *ones) * 0.2} if kind == "dora" else {})


def lora(file, modules, kind="lora", rank=3):
    generator = seeded(len(file.name) + rank)
    tensors = {
        f"{name}.{ending}": tensor
        for name, shape in modules.items()
        for ending, tensor in factors(kind, shape, generator, rank).items()
    }
    save_file(tensors, file)
    return file


@pytest.fixture(autouse=True)
def every_key_is_loaded(caplog):
    yield
    assert [record.message for record in caplog.get_records("call") if record.levelno >= logging.WARNING] == []


def loaded(patcher, *chain, clip=None):
    """As a chain of Load LoRA nodes."""
    for file, strength in chain:
        tensors = comfy.utils.load_torch_file(str(file), safe_load=True)
        patcher, clip = comfy.sd.load_lora_for_models(patcher, clip, tensors, strength, strength)
    return (patcher, clip) if clip else patcher


@torch.inference_mode()
def changes(patcher):
    """By weight. Each is added to zeros, so that the weight's own rounding stays out, but for a DoRA."""
    patcher.unpatch_model()
    weights, found = patcher.model.state_dict(), {}
    for key, patches in patcher.patches.items():
        is_dora = any(name.endswith("dora_scale") for patch in patches for name in getattr(patch[1], "loaded_keys", ()))
        before = weights[key].float() * is_dora
        found[key] = comfy.lora.calculate_weight(patches, before.clone(), key) - before
    return found


def assert_same_changes(ours, theirs, dtype="fp32", factors=2):
    found, expected = changes(ours), changes(theirs)
    assert found.keys() == expected.keys() and expected
    worst = max((distance(found[key], change), key) for key, change in expected.items())
    assert worst[0] < ROUNDING[dtype] * factors / 2, worst
    return worst[0]


def output_error(name, folder, ours, theirs):
    """Relative to what the sources do to the output of the host's sampler."""
    case = Case.of(MODELS[name], folder, model(name))
    base, found, expected = (case.on(patcher).hosts_error()[0] for patcher in (model(name), ours, theirs))
    assert distance(expected, base) > 0.01
    return distance(found - base, expected - base)


@pytest.mark.parametrize("name", MODELS)
def test_a_merge_of_two_namings_is_the_chain_of_its_sources(tmp_path, name):
    first = lora(tmp_path / "kohya.safetensors", layers(name, "lora_unet_"), rank=4)
    second = lora(tmp_path / "other.safetensors", layers(name, OTHER_NAMES.get(name, "transformer.")), "peft", 2)
    ingredients = [Ingredient(first, 0.8), Ingredient(second, -0.6)]
    merge = merge_loras(ingredients, tmp_path / "merge.safetensors", ShareSettings("same")).file
    ours, chain = loaded(model(name), (merge, 1.0)), loaded(model(name), (first, 0.8), (second, -0.6))
    worst, error = assert_same_changes(ours, chain), output_error(name, tmp_path, ours, chain)
    print(f"merge, {name}: {len(chain.patches)} weights within {worst:.1e}, the output within {error:.1e}")
    assert error < ROUNDING["fp32"]


def last_level(name="SD 1.5"):
    """Linear layers, convolutions of both sizes, and norms."""
    return {key: shape for key, shape in layers(name, "lora_unet_").items() if "output_blocks_11" in key}


KINDS = ["lora", "peft", "tucker", "loha", "loha tucker", "lokr", "lokr whole", "diff"]


@pytest.mark.parametrize("kind", [*KINDS, "dora"])
def test_an_export_at_full_rank_is_its_source_within_rounding(tmp_path, kind):
    source = lora(tmp_path / "source.safetensors", last_level(), kind)
    theirs = loaded(model("SD 1.5"), (source, 1.0))
    count = 6 if "loha" in kind else 4
    for dtype in ROUNDING:
        export = export_lora(source, tmp_path / f"{dtype}.safetensors", ShareSettings(dtype))
        ours = loaded(model("SD 1.5"), (export.file, 1.0))
        worst = assert_same_changes(ours, theirs, dtype, 2 if kind in ("lora", "peft", "diff", "dora") else count)
        if kind == "lora":
            error = output_error("SD 1.5", tmp_path, ours, theirs)
            print(f"export, {dtype}: weights within {worst:.1e}, the output within {error:.1e}")
            assert error < ROUNDING[dtype]


def test_every_kind_merges_with_every_other(tmp_path):
    files = [lora(tmp_path / f"{kind}.safetensors", last_level(), kind) for kind in KINDS]
    for number, chosen in enumerate([files, files[:-1], *([files[0], file] for file in files[1:])]):
        chain = [(file, 0.9 - 0.23 * place) for place, file in enumerate(chosen)]
        out = tmp_path / f"merge {number}.safetensors"
        merge_loras([Ingredient(*link) for link in chain], out, ShareSettings("same"))
        assert_same_changes(loaded(model("SD 1.5"), (out, 1.0)), loaded(model("SD 1.5"), *chain))


def test_the_norm_kept_is_that_of_the_changes_as_the_host_makes_them(tmp_path):
    for kind in ("lora", "tucker", "loha", "lokr whole", "diff"):
        source = lora(tmp_path / f"{kind}.safetensors", last_level(), kind, 5)
        export = export_lora(source, tmp_path / f"{kind} cut.safetensors", ShareSettings("fp32", 2))
        cut, whole = (changes(loaded(model("SD 1.5"), (file, 1.0))) for file in (export.file, source))
        kept, total = (torch.cat([each[key].flatten() for key in whole]) for each in (cut, whole))
        assert (
            export.norm_kept == pytest.approx(float(kept.norm() / total.norm()), abs=1e-4) and export.norm_kept < 0.99
        )
        assert distance(kept, total) ** 2 == pytest.approx(1 - export.norm_kept**2, abs=1e-4)


def test_text_encoder_parts_merge_under_each_of_their_names(tmp_path):
    patcher, clip, _ = load_tiny_stock()
    names = comfy.lora.model_lora_keys_clip(clip.cond_stage_model, {})
    chain = []
    for rank, prefix in enumerate(("lora_te_", "lora_te1_text_model", "text_encoder.", "text_encoders.clip_l"), 1):
        own = shapes(clip.patcher, {key: to for key, to in names.items() if key.startswith(prefix) and "layers" in key})
        chain.append((lora(tmp_path / f"{rank}.safetensors", own, rank=rank), 0.3 * rank))
    merge = merge_loras([Ingredient(*link) for link in chain], tmp_path / "merge.safetensors", ShareSettings("same"))
    (_, ours), (_, theirs) = loaded(patcher, (merge.file, 1.0), clip=clip), loaded(patcher, *chain, clip=clip)
    assert_same_changes(ours.patcher, theirs.patcher)


def test_a_dora_merges_beside_other_layers_and_block_weights_equal_scaled_sources(tmp_path):
    modules = {key: shape for key, shape in layers("Wan", "lora_unet_").items() if len(shape) == 2 and "blocks" in key}
    dora = lora(tmp_path / "dora.safetensors", {key: s for key, s in modules.items() if "ffn" in key}, "dora")
    plain = lora(tmp_path / "plain.safetensors", {key: s for key, s in modules.items() if "ffn" not in key})
    tensors = load_file(plain)
    for block in "01":
        save_file({key: value for key, value in tensors.items() if f"blocks_{block}" in key}, tmp_path / f"{block}.sft")
    chain = [(dora, 1.0), (tmp_path / "0.sft", 0.5 * 3), (tmp_path / "1.sft", 0.5 * -1)]
    ingredients = [Ingredient(dora), Ingredient(plain, 0.5, "0-1=-1, 0=3")]
    merge = merge_loras(ingredients, tmp_path / "merge.safetensors", ShareSettings("same")).file
    assert_same_changes(loaded(model("Wan"), (merge, 1.0)), loaded(model("Wan"), *chain))
