"""Caching through a real CLIP and VAE of the host's."""

import shutil

import natives  # noqa: F401
import pytest
import torch
from safetensors.torch import load_file, save_file

# isort: split
import comfy.hooks
import comfy.sd
from pack.core.errors import KilnError
from pack.core.progress import silent
from pack.core.report import Report
from pack.nodes.host.stock import conditioning, tiny
from pack.nodes.host.stock.encoders import StockEncoders
from pack.nodes.host.stock.model import StockModel
from pack.nodes.host.stock.trainable import StockTrainable

pytestmark = pytest.mark.usefixtures("as_in_a_node")


@pytest.fixture
def as_in_a_node():
    with torch.inference_mode():
        yield


def keys(model, clip, vae):
    encoders = StockEncoders(StockModel(model, clip, vae))
    return {
        "model": StockTrainable(encoders).identity(),
        **{kind: encoders.identity(kind) for kind in ("text", "latents")},
    }


def changed(first, second):
    return [name for name in first if first[name] != second[name]]


@pytest.mark.parametrize(
    ("file", "key"), [(tiny.MODEL_FILE, "model"), (tiny.CLIP_FILE, "text"), (tiny.VAE_FILE, "latents")]
)
def test_keys_follow_a_files_content_and_not_its_place(tmp_path, monkeypatch, file, key):
    before = keys(*tiny.load_tiny_stock())
    monkeypatch.setattr(tiny, "FOLDER", shutil.copytree(tiny.FOLDER, tmp_path / "moved"))
    assert keys(*tiny.load_tiny_stock()) == before
    monkeypatch.setattr(tiny, "FOLDER", shutil.copytree(tiny.FOLDER, tmp_path / "tuned"))
    tensors = load_file(tmp_path / "moved" / file)
    save_file({name: value * 1.01 if value.ndim > 1 else value for name, value in tensors.items()}, tiny.FOLDER / file)
    assert changed(before, keys(*tiny.load_tiny_stock())) == [key]


def test_the_text_key_notices_a_lora_its_strength_and_a_clip_skip():
    model, clip, vae = tiny.load_tiny_stock()
    layer, generator = "lora_te_text_model_encoder_layers_0_mlp_fc1", torch.Generator().manual_seed(0)

    def lora():
        shapes = {"lora_down": (2, 32), "lora_up": (128, 2)}
        return {f"{layer}.{name}.weight": torch.randn(shape, generator=generator) for name, shape in shapes.items()}

    first, second, skipping = lora(), lora(), clip.clone()
    skipping.clip_layer(-2)
    clips = [clip, skipping, comfy.sd.load_bypass_lora_for_models(None, clip, first, 0, 1.0)[1]]
    clips += [
        comfy.sd.load_lora_for_models(None, clip, *each)[1] for each in ((first, 0, 1), (first, 0, 0.5), (second, 0, 1))
    ]
    found = [keys(model, each, vae) for each in clips]
    assert len({each["text"] for each in found}) == len(clips)
    assert all(changed(found[0], each) == ["text"] for each in found[1:])
    for each, before in zip(clips, found, strict=True):
        each.encode_from_tokens_scheduled(each.tokenize("a ring"))
        assert keys(model, each, vae) == before, "whatever the host has loaded"


def test_a_loader_that_names_no_file_is_known_by_its_weights():
    model, clip, vae = tiny.load_tiny_stock()
    vae.patcher.cached_patcher_init = None
    before = keys(model, clip, vae)
    assert keys(model, clip, vae) == before
    next(vae.first_stage_model.taesd_encoder.parameters()).mul_(2)
    assert changed(before, keys(model, clip, vae)) == ["latents"]


def test_entries_are_what_the_stock_nodes_give_and_brackets_stay_text():
    encoders = StockEncoders(stock := StockModel(*tiny.load_tiny_stock()))
    pixels = torch.randint(256, (1, 48, 80, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    with encoders.encoder("latents", silent, Report()) as encode:
        assert torch.equal(encode(pixels)["latent"][:, 0], stock.vae.encode(pixels / 255)[0])
    with encoders.encoder("text", silent, Report()) as encode:
        ((context, options),) = conditioning.from_entry(encode("a (red) ring"), {})
    literal, weighted = (encoders.prompt(text)[0] for text in (r"a \(red\) ring", "a (red) ring"))
    assert torch.equal(context, literal[0]) and torch.equal(options["pooled_output"], literal[1]["pooled_output"])
    assert not torch.equal(context, weighted[0])


def test_a_clip_with_hooks_is_refused_before_anything_is_encoded():
    model, clip, vae = tiny.load_tiny_stock()
    clip.apply_hooks_to_conds = comfy.hooks.HookGroup()
    clip.apply_hooks_to_conds.add(comfy.hooks.WeightHook())
    with pytest.raises(KilnError, match="The CLIP has hooks"):
        StockEncoders(StockModel(model, clip, vae)).check(["text"])


def test_a_vae_that_runs_out_decodes_in_reported_tiles_and_never_caches_the_hosts_own(monkeypatch):
    encoders, report = StockEncoders(stock := StockModel(*tiny.load_tiny_stock())), Report()
    pixels = torch.randint(256, (1, 160, 160, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    latent = stock.vae.encode(pixels / 255)
    expected = encoders.with_tile(128).decode(latent)

    def limited(real, side):
        def run(x):
            if x.shape[-2:].numel() > side**2:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return real(x)

        return run

    net = stock.vae.first_stage_model
    monkeypatch.setattr(net, "decode", limited(net.decode, 128 // stock.cell))
    assert torch.equal(encoders.decode(latent, report), expected) and "tiles of 128 px" in report.notes[0]

    monkeypatch.setattr(net, "encode", limited(net.encode, 128))
    with (
        encoders.encoder("latents", silent, report) as encode,
        pytest.raises(torch.OutOfMemoryError, match="one piece"),
    ):
        encode(pixels)
    assert "encode_tiled_" not in vars(stock.vae)
