"""Other trainers' files: every tensor finds its place at the right scale, or the file is refused."""

import hashlib
import json
from dataclasses import replace

import pytest
import torch
from kit import saved

from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.weights.header import header_bytes

_GENERATOR = torch.Generator().manual_seed(0)
DOWN, UP = torch.randn(4, 128, generator=_GENERATOR), torch.randn(128, 4, generator=_GENERATOR)
V_PROJ, TO_V = "blocks_0_self_attn_v_proj", "transformer_blocks.0.attn1.to_v"
KOHYA, PEFT = ".lora_down.weight .lora_up.weight", ".lora_A.weight .lora_B.weight"


def pair(name=f"lora_unet_{V_PROJ}", endings=KOHYA, down=DOWN, up=UP):
    return {name + ending: value.clone() for ending, value in zip(endings.split(), (down, up), strict=True)}


def in_blocks(numbers, name="lora_unet_blocks_{}_self_attn_v_proj"):
    return {key: value for number in numbers for key, value in pair(name.format(number)).items()}


def text_pair(name, endings=KOHYA):
    return pair(name, endings, up=UP[:64])


@pytest.fixture(scope="module")
def model():
    return open_model("tiny-anima")


@pytest.fixture
def read(model, tmp_path):
    def read(tensors, metadata=None, name="mine", model=model):
        return model.with_lora(saved(tensors, tmp_path / f"{name}.safetensors", metadata)).loras[-1]

    return read


def scales(lora):
    """By layer, what the file's product is multiplied by."""
    assert len({(update.role, update.layer) for update in lora.updates}) == len(lora.updates)
    products = {update.layer: update.factors["up"] @ update.factors["down"] for update in lora.updates}
    return {layer: round((product[0, 0] / (UP @ DOWN)[0, 0]).item(), 4) for layer, product in products.items()}


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        *((prefix + V_PROJ, KOHYA) for prefix in ("lycoris_", "lora_transformer_", "lora_unet__", "lora_unet_net_")),
        ("lycoris_transformer_blocks_0_attn1_to_v", KOHYA),
        ("lora_transformer_transformer_blocks_0_attn1_to_v", KOHYA),
        *((prefix + TO_V, PEFT) for prefix in ("unet.", "pipe.dit.", "module.", "transformer._orig_mod.")),
        ("transformer.base_model.model.transformer_blocks.0._checkpoint_wrapped_module.attn1.to_v", PEFT),
        (TO_V, ".lora_A.mira.weight .lora_B.mira.weight"),
        (TO_V, "_lora.down.weight _lora.up.weight"),
        (TO_V, ".lora_linear_layer.down.weight .lora_linear_layer.up.weight"),
    ],
)
def test_the_denoisers_names(read, name, endings):
    lora = read(pair(name, endings))
    assert scales(lora) == {TO_V: 1} and not lora.notes and not lora.unused


@pytest.mark.parametrize(
    "prefix",
    [
        *("lora_te1_", "lora_te_model_", "lora_te1_model_", "lycoris_te_", "te.", "text_encoder."),
        *("text_encoder.model.", "base_model.model.text_encoder.", "text_encoders.qwen3_06b.transformer.model."),
    ],
)
def test_the_text_encoders_names(read, prefix):
    lora = read(pair() | text_pair(prefix + "layers.0.mlp.down_proj"))
    assert {(u.role, u.layer) for u in lora.updates} == {("dit", TO_V), ("text_encoder", "layers.0.mlp.down_proj")}


@pytest.mark.parametrize("ending", ["diff", "w_norm", "scale.diff", "weight.diff"])
def test_the_names_of_a_norms_difference(read, ending):
    (update,) = read({f"diffusion_model.blocks.2.self_attn.k_norm.{ending}": torch.ones(64)}).updates
    assert (update.kind, update.key) == ("diff", "transformer_blocks.2.attn1.norm_k.weight")


@pytest.mark.parametrize("copy", ["diffusion_model.blocks.0.self_attn.v_proj", TO_V, f"lora_unet_{V_PROJ}"])
@pytest.mark.parametrize("baked", [1, 0.5])
def test_a_module_under_two_namings_counts_once(read, copy, baked):
    lora = read(pair() | {f"lora_unet_{V_PROJ}.alpha": torch.tensor(2)} | pair(copy, PEFT, up=UP.half() * baked))
    assert scales(lora) == {TO_V: 0.5} and "applied once" in lora.notes[0]


def test_two_changes_to_one_layer_are_both_applied(read):
    lora = read(pair() | {f"lora_unet_{V_PROJ}.diff": torch.eye(128)})
    assert sorted(update.kind for update in lora.updates) == ["diff", "lora"] and "both" in lora.notes[0]


def test_an_alpha_under_another_prefix_counts(read):
    tensors = pair("diffusion_model.blocks.0.self_attn.v_proj", PEFT)
    assert scales(read(tensors | {f"lora_unet_{V_PROJ}.alpha": torch.tensor(8.0)})) == {TO_V: 2}


CONFIGS = [
    ({"r": 4, "lora_alpha": 16}, (4, 4)),
    ({"r": 4, "lora_alpha": 16, "use_rslora": True}, (8, 8)),
    ({"r": 4, "lora_alpha": 4, "alpha_pattern": {"to_q": 2}}, (1, 0.5)),
    ({"r": 8, "lora_alpha": 8, "rank_pattern": {r"^transformer_blocks\.0\..*": 4}}, (2, 2)),
    ({"r": 4, "lora_alpha": 8, "alpha_pattern": {"o_v": 1, TO_V: 12}, "rank_pattern": None}, (3, 2)),
]


@pytest.mark.parametrize(("config", "right"), CONFIGS)
@pytest.mark.parametrize("place", ["header", "pipeline's header", "sidecar"])
def test_pefts_alpha_is_applied_and_named(read, tmp_path, place, config, right):
    layers = [TO_V, TO_V.replace("to_v", "to_q")]
    prefix = {"header": "", "pipeline's header": "transformer.", "sidecar": "base_model.model."}[place]
    tensors = pair(prefix + layers[0], PEFT) | pair(prefix + layers[1], PEFT)
    plain = read(tensors, name="adapter_model")
    if place == "sidecar":
        (tmp_path / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    header = {"lora_adapter_metadata": json.dumps({prefix + key: value for key, value in config.items()})}
    lora = read(tensors, None if place == "sidecar" else header, "adapter_model")
    assert scales(lora) == dict(zip(layers, right, strict=True))
    assert "alpha" in lora.notes[0] and lora.digest != plain.digest


def test_each_part_has_its_own_alpha_and_a_tensors_goes_first(read):
    config = {"transformer.r": 4, "transformer.lora_alpha": 16, "text_encoder.r": 4, "text_encoder.lora_alpha": 2}
    to_q = TO_V.replace("to_v", "to_q")
    tensors = pair(f"transformer.{TO_V}", PEFT) | text_pair("text_encoder.layers.0.mlp.down_proj", PEFT)
    tensors |= pair(f"transformer.{to_q}", PEFT) | {f"transformer.{to_q}.alpha": torch.tensor(1.0)}
    lora = read(tensors, {"lora_adapter_metadata": json.dumps(config)})
    assert scales(lora) == {TO_V: 4, to_q: 0.25, "layers.0.mlp.down_proj": 0.5}


def test_a_config_in_a_folder_of_loras_is_named_and_not_applied(read, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 16}')
    lora = read(pair(TO_V, PEFT))
    assert scales(lora) == {TO_V: 1} and "adapter_config.json beside it is not read" in lora.notes[0]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        *((text, "PEFT config .* is damaged") for text in ("{", "[]", '{"lora_alpha": "x"}', '{"lora_alpha": NaN}')),
        ('{"lora_alpha": 4, "alpha_pattern": {"(": 1}}', "PEFT config .* is damaged"),
        ('{"lora_alpha": 4, "init_lora_weights": "pissa_niter_4"}', "convert it to a plain LoRA"),
    ],
)
def test_a_config_that_cannot_be_followed_refuses_the_file(read, config, cause):
    with pytest.raises(KilnError, match=cause):
        read(pair(TO_V, PEFT), {"lora_adapter_metadata": config})


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (pair("lora_unet_blocks_0_audio_attn_q"), "no place for, such as lora_unet_blocks_0_audio_attn_q"),
        (text_pair("lora_te2_layers_0_mlp_down_proj"), "no place for, such as lora_te2"),
        ({f"lora_unet_{V_PROJ}.diff_b": torch.ones(128)}, "no place for, such as .*diff_b"),
        ({f"lora_unet_{V_PROJ}.lora_mid.weight": torch.ones(4, 4)}, "lora_mid.weight, which is no part of"),
        ({f"lora_unet_{V_PROJ}.lora_up.bias": torch.ones(128)}, "lora_up.bias, which is no part of"),
        ({"lora_unet_blocks_1_mlp_layer1.oft_blocks": torch.ones(4, 4)}, "oft_blocks, which is no part of"),
        ({"diffusion_model.final_layer.linear.weight": torch.ones(64, 128)}, "linear.weight, which is no part of"),
        ({"lora_unet_blocks_1_mlp_layer1.lora_down.weight": DOWN}, "incomplete"),
        ({"lora_unet_blocks_1_mlp_layer1.dora_scale": torch.ones(1, 128)}, "incomplete"),
        ({f"lora_unet_{V_PROJ}.dora_scale": torch.ones(2, 64)}, "another size"),
        ({f"lora_unet_{V_PROJ}.dora_scale": torch.full((1, 128), torch.inf)}, "infinite"),
        ({"lora_unet_t_embedding_norm.diff": torch.ones(127)}, "another size"),
        (pair(up=UP.to(torch.int8)), "whole numbers"),
        (pair(TO_V, ".lora_A.a.weight .lora_B.a.weight") | pair(TO_V, ".lora_A.b .lora_B.b"), "several adapters"),
    ],
)
def test_a_file_that_would_apply_in_part_is_refused(read, more, cause):
    with pytest.raises(KilnError, match=cause):
        read(pair() | more)


def test_an_adapter_of_another_kind_is_not_called_one_for_another_model(read):
    with pytest.raises(KilnError, match="oft_blocks, which is no part of"):
        read({f"lora_unet_{V_PROJ}.oft_blocks": torch.ones(4, 4)})


@pytest.mark.parametrize("key", ["global_step", "model_sampling.sigmas", "lora_te2_x.alpha", "bundle_emb.mira.qwen"])
def test_a_tensor_that_changes_no_weight_is_named_and_passed_over(read, key):
    lora = read(pair() | {key: torch.tensor(3.0)})
    assert scales(lora) == {TO_V: 1} and key in lora.notes[0] and not lora.unused


@pytest.mark.parametrize("prefix", ["lora_te_", "lora_te1_"])
def test_the_modules_for_a_part_that_is_not_loaded_are_named(read, model, prefix):
    bare = replace(model, components={role: part for role, part in model.components.items() if role != "text_encoder"})
    text = text_pair(f"{prefix}layers_0_mlp_down_proj")
    lora = read(pair() | text, model=bare)
    assert set(lora.unused) == set(text) and "text encoder, which is not loaded" in lora.notes[0]
    with pytest.raises(KilnError, match="or load its Qwen3 text encoder"):
        read(text, model=bare)


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        (in_blocks(range(9)), None, "9 blocks or more, and this model has 6"),
        (in_blocks([7], "lycoris_transformer_blocks_{}_attn1_to_v"), None, "8 blocks or more, and this model has 6"),
        (in_blocks(range(4)), {"framekiln.blocks": "4"}, "a model of 4 blocks, and this model has 6"),
        (in_blocks([0]), {"framekiln.blocks": "9"}, "a model of 9 blocks, and this model has 6"),
    ],
)
def test_a_lora_of_another_depth_is_refused(read, tensors, metadata, cause):
    with pytest.raises(KilnError, match=cause):
        read(tensors, metadata)


def test_a_lora_that_may_be_shallower_has_a_warning(read):
    assert "first 4 of this model's 6 blocks" in read(in_blocks(range(1, 4))).notes[0]
    assert not read(in_blocks(range(1, 4)), {"framekiln.blocks": "6"}).notes
    assert not read(in_blocks(range(3, 6))).notes


@pytest.mark.parametrize("key", ["sshs_model_hash", "modelspec.hash_sha256"])
@pytest.mark.parametrize("hashed", ["as written", "by name", "widest first"])
def test_a_file_is_checked_against_its_own_hash(model, tmp_path, key, hashed):
    up, down = f"lora_unet_{V_PROJ}.lora_up.weight", f"lora_unet_{V_PROJ}.lora_down.weight"
    alpha = f"lora_unet_{V_PROJ}.alpha"
    tensors = {down: DOWN.half(), up: UP, alpha: torch.tensor(4.0)}
    orders = {"as written": [down, up, alpha], "by name": [alpha, down, up], "widest first": [alpha, up, down]}
    data = {order: b"".join(tensors[name].numpy().tobytes() for name in names) for order, names in orders.items()}
    digest = hashlib.sha256(data[hashed]).hexdigest()
    metadata = {"sshs_model_hash": "None", key: digest if key.startswith("sshs") else f"0x{digest.upper()}"}
    header = header_bytes([(name, value.dtype, value.shape) for name, value in tensors.items()], metadata)
    file, whole = tmp_path / "mine.safetensors", data["as written"]
    file.write_bytes(header + whole)
    assert not model.with_lora(file).loras[0].notes
    file.write_bytes(header + whole[:1500] + bytes(100) + whole[1600:])
    assert "SHA-256" in model.with_lora(file).loras[0].notes[0]
