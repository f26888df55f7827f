"""Export, merge and inspect by the command line. The stock loader's view is in host/inside/."""

import base64
import io
import json
import shutil
import weakref
from pathlib import Path

import pytest
import safetensors
import torch
from accelerated import error
from kit import command, saved
from oracles import REPO
from PIL import Image
from safetensors.torch import load_file

from framekiln.core.cli.main import main
from framekiln.core.settings.share import ShareSettings
from framekiln.core.share import algebra
from framekiln.core.share.export import export_lora
from framekiln.core.train.run.folder import Run
from framekiln.core.weights.checkpoint import Checkpoint
from framekiln.core.weights.header import Stored
from framekiln.core.weights.lora_checks import fails_its_hash

PROJ = "lora_unet_double_blocks_0_img_attn_proj"


def pair(name, rank=4, shape=(16, 16), alpha=None, ends=("lora_down.weight", "lora_up.weight"), sizes=(1, 1)):
    down, up = torch.randn(rank, shape[1]) * sizes[0], torch.randn(shape[0], rank) * sizes[1]
    tensors = {f"{name}.{ends[0]}": down, f"{name}.{ends[1]}": up}
    return tensors | ({} if alpha is None else {f"{name}.alpha": torch.tensor(alpha)})


def peft(name, **more):
    return pair(name, ends=("lora_A.weight", "lora_B.weight"), **more)


def with_spectrum(name, values):
    left, right = (torch.linalg.qr(torch.randn(32, len(values))).Q for _ in range(2))
    return {f"{name}.lora_down.weight": right.T, f"{name}.lora_up.weight": left * torch.tensor(values)}


def change(tensors, name):
    down, up = (tensors[key].double().flatten(1) for key in sorted(tensors) if key.startswith(f"{name}.lora_"))
    return up @ down * float(tensors.get(f"{name}.alpha", len(down))) / len(down)


def metadata(file):
    with safetensors.safe_open(file, "pt") as opened:
        return opened.metadata()


@pytest.fixture
def lora(tmp_path, capsys):
    """Runs a command on files, or on tensors that it saves as a.safetensors, b.safetensors and so on."""

    def run(action, *args, status=0):
        names = iter("abcd")
        args = [saved(arg, tmp_path / f"{next(names)}.safetensors") if isinstance(arg, dict) else arg for arg in args]
        out = [] if action == "inspect" or "--out" in args else ["--out", tmp_path / "out"]
        return command(capsys, "lora", action, *args, *out, status=status)

    return run


@pytest.fixture
def run(tmp_path):
    run = Run(Path(shutil.copytree(REPO / "tests/stored/format-1/runs/lora", tmp_path / "my style ü")))
    run.checkpoint(100).parent.mkdir()
    shutil.copyfile(REPO / "tests/stored/format-1/finished-lora.safetensors", run.checkpoint(100))
    return run


def test_an_export_has_the_runs_name_and_says_what_it_is(lora, run, tmp_path):
    Image.new("RGBA", (2000, 1000), (255, 0, 0, 255)).save(picture := tmp_path / "cover.png")
    card = {"trigger_phrase": "ohwx 猫", "author": "A. <b>Painter</b>", "license": "CC-BY-4.0"}
    flags = ["--trigger-word", "ohwx 猫", "--author", card["author"], "--license", "CC-BY-4.0", "--thumbnail", picture]
    result = lora("export", run.folder, *flags)
    file = tmp_path / "out/my style ü.safetensors"
    assert (result["file"], result["layers"], result["rank"], result["norm_kept"]) == (str(file), 2, 2, 1)
    for key, tensor in load_file(run.lora).items():
        assert torch.equal(load_file(file)[key], tensor if key.endswith("alpha") else tensor.bfloat16())
    said = metadata(file)
    assert {key: said[f"modelspec.{key}"] for key in [*card, "title"]} == card | {"title": "my style ü"}
    assert said["ss_steps"] == "2" and not fails_its_hash(Checkpoint.open(file))
    kind, _, data = said["modelspec.thumbnail"].partition(",")
    thumbnail = Image.open(io.BytesIO(base64.b64decode(data)))
    assert (kind, thumbnail.size, thumbnail.getpixel((9, 9))) == ("data:image/jpeg;base64", (512, 256), (254, 0, 0))

    again = metadata(lora("export", file, "--out", tmp_path / "bare", "--no-training-metadata")["file"])
    assert again["modelspec.author"] == card["author"] and again["ss_base_model_version"] == "anima"
    assert "ss_dataset_dirs" in said and "ss_dataset_dirs" not in again


def test_a_checkpoint_is_chosen_by_its_step_or_its_file(lora, run):
    for source in ([run.folder, "--checkpoint", "000100"], [run.checkpoint(100)]):
        file = Path(lora("export", *source, "--dtype", "fp32")["file"])
        assert file.name == "my style ü-step-000100.safetensors"
        torch.testing.assert_close(load_file(file), load_file(run.checkpoint(100)), atol=0, rtol=0)
    assert "no checkpoint best: choose the checkpoint 100" in lora(
        "export", run.folder, "--checkpoint", "best", status=2
    )
    assert "not a run's folder" in lora("inspect", run.lora, "--checkpoint", 100, status=2)


def test_another_file_is_never_replaced(lora, run, tmp_path):
    file = Path(lora("export", run.folder)["file"])
    before = file.read_bytes(), run.lora.read_bytes()
    assert lora("export", run.folder)["file"] == str(file)
    for more in (["--dtype", "fp16"], ["--author", "me"], ["--out", run.lora]):
        assert "already exists and is another file" in lora("export", run.folder, *more, status=2)
    for _ in range(2):
        numbered = export_lora(run.lora, file, ShareSettings("fp16"), renumber=True)
        assert numbered.file.name == "my style ü-001.safetensors" and "left as it was" in numbered.text("")
    assert (file.read_bytes(), run.lora.read_bytes()) == before
    assert sorted(file.parent.iterdir()) == sorted([file, numbered.file])


def test_a_cancelled_export_leaves_nothing(run, tmp_path):
    def cancel(stage, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_lora(run.lora, tmp_path / "out/x.safetensors", ShareSettings(), progress=cancel)
    assert list((tmp_path / "out").iterdir()) == []


def test_a_lower_rank_keeps_the_strongest_components_and_says_how_much(lora):
    tensors = with_spectrum(PROJ, [4, 12, 3, 0]) | {f"{PROJ}.alpha": torch.tensor(2.0)} | with_spectrum("small", [2.0])
    result = lora("export", tensors, "--rank", 2, "--dtype", "fp32")
    assert result["rank"] == 2 and result["norm_kept"] == pytest.approx(((36 + 4 + 4) / (36 + 4 + 2.25 + 4)) ** 0.5)
    cut = load_file(result["file"])
    assert torch.linalg.svdvals(change(cut, PROJ))[:3].tolist() == pytest.approx([6, 2, 0], abs=1e-5)
    assert torch.equal(change(cut, "small"), change(tensors, "small"))
    assert metadata(result["file"])["ss_network_dim"] == "Dynamic"


def test_a_large_dense_layer_is_cut_nearly_as_well_as_by_a_whole_svd_and_always_alike():
    values = torch.arange(1, 1101) ** -0.5
    matrix = torch.diag(values)[torch.randperm(1100)]
    state = torch.get_rng_state()
    first, second = (algebra.truncated({"diff": matrix}, 8) for _ in range(2))
    assert algebra.energy(first) == pytest.approx(float(values[:8].square().sum()), rel=1e-3)
    assert torch.equal(first["up"], second["up"]) and torch.equal(state, torch.get_rng_state())


def test_alpha_and_a_doras_magnitudes_are_not_rounded(lora):
    tensors = pair(PROJ, alpha=257.3) | {f"{PROJ}.dora_scale": torch.rand(1, 16)}
    exported = load_file(lora("export", tensors)["file"])
    assert all(torch.equal(exported[key], tensors[key]) for key in (f"{PROJ}.alpha", f"{PROJ}.dora_scale"))


@pytest.mark.parametrize("sizes", [(1e6, 1e-6), (1, 1e-7), (1e-8, 1e3)])
def test_factors_outside_fp16s_range_trade_size(lora, sizes):
    tensors = pair(PROJ, sizes=sizes)
    result = lora("export", tensors, "--dtype", "fp16")
    assert error(change(load_file(result["file"]), PROJ), change(tensors, PROJ)) < 2**-10 and not result["notes"]


def test_what_fp16_cannot_hold_is_refused_or_named(lora):
    assert "too large for fp16" in lora("export", pair(PROJ, sizes=(1e6, 1e6)), "--dtype", "fp16", status=2)
    assert "too small for fp16" in lora("export", pair(PROJ, sizes=(1e-7, 1e-7)), "--dtype", "fp16")["notes"][0]


def test_the_alpha_of_a_peft_config_goes_into_the_tensors(lora, tmp_path):
    name = "base_model.model.blocks.0.self_attn.q"
    saved(tensors := peft(name), tmp_path / "my peft/adapter_model.safetensors")
    (tmp_path / "my peft/adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 12}))
    result = lora("export", tmp_path / "my peft", "--dtype", "fp32")
    exported = load_file(result["file"])
    assert Path(result["file"]).stem == "my peft" and exported.keys() == tensors.keys()
    assert error(change(exported, name), 3 * change(tensors, name)) < 1e-6 and "scaled by 3" in result["notes"][0]


def test_a_module_that_a_file_holds_twice_counts_once(lora):
    tensors = pair(PROJ)
    twice = tensors | {
        f"diffusion_model.double_blocks.0.img_attn.proj.{key[len(PROJ) + 1 :]}": value.clone()
        for key, value in tensors.items()
    }
    result = lora("merge", twice)
    assert torch.equal(change(load_file(result["file"]), PROJ), change(tensors, PROJ))
    assert result["layers"] == 1 and "twice" in result["notes"][0]


def test_unknown_tensors_are_copied_by_an_export_and_stop_a_merge(lora):
    tensors = pair(PROJ) | {"lora_unet_img_in.oft_blocks": torch.randn(2, 4, 4)}
    result = lora("export", tensors)
    assert torch.equal(load_file(result["file"])["lora_unet_img_in.oft_blocks"], tensors["lora_unet_img_in.oft_blocks"])
    assert "oft_blocks" in result["notes"][0] and "oft_blocks" in lora("inspect", tensors)["notes"][0]
    assert "a.safetensors holds lora_unet_img_in.oft_blocks" in lora("merge", tensors, pair(PROJ), status=2)


def test_a_merge_adds_the_weighted_changes_and_the_ranks(lora, tmp_path):
    layers = {
        "lora_unet_double_blocks_0_img_attn_proj": 0.5 * 0.25,
        "lora_unet_double_blocks_10_img_attn_proj": 0.5,
        "lora_unet_single_blocks_0_linear2": 0.5 * -2,
        "lora_unet_single_blocks_1_linear2": 0,
        "lora_unet_img_in": 0.5 * 3,
        "lora_te1_text_model_encoder_layers_0_mlp_fc1": 0,
    }
    first, second = ({k: v for name in layers for k, v in pair(name, rank, alpha=1.5).items()} for rank in (4, 2))
    files = [
        saved(tensors, tmp_path / f"{word}.safetensors", {"modelspec.trigger_phrase": word, "ss_steps": "9"})
        for word, tensors in (("ink", first), ("fox", second))
    ]
    blocks = "double 0–9=.25; single_blocks=0,\n Single 0 : -2, text=0, other=3,"
    result = lora("merge", *files, "--strength", 0.5, "--strength", -1, "--block-weights", blocks)
    assert (Path(result["file"]).stem, result["layers"], result["rank"]) == ("merge-ink-fox", 6, 6)
    merged = load_file(result["file"])
    for name, weight in layers.items():
        assert error(change(merged, name), weight * change(first, name) - change(second, name)) < 1e-6
    said = metadata(result["file"])
    assert said["modelspec.trigger_phrase"] == said["modelspec.merged_from"] == "ink, fox" and "ss_steps" not in said


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("transformer.blocks.1.attn2.to_out.0", "lora_unet_blocks_1_cross_attn_o"),
        ("transformer.blocks.1.ffn.net.0.proj", "lora_unet_blocks_1_ffn_0"),
        ("base_model.model.blocks.1.self_attn.q", "lora_unet_blocks_1_self_attn_q"),
        ("lora_unet__blocks_1_self_attn_q", "lora_unet_blocks_1_self_attn_q"),
        ("transformer.transformer_blocks.1.attn1.to_k", "lora_unet_blocks_1_self_attn_k_proj"),
        ("lora_unet_double_blocks_1_txt_mlp_fc2", "lora_unet_double_blocks_1_txt_mlp_2"),
    ],
)
def test_names_that_the_host_does_not_read_merge_into_its_own(lora, theirs, ours):
    first, second = peft(theirs), pair(ours)
    result = lora("merge", first, second)
    assert error(change(load_file(result["file"]), ours), change(first, theirs) + change(second, ours)) < 1e-6
    assert result["layers"] == 1


def test_a_merge_of_peft_files_is_a_peft_file(lora):
    name = "transformer.transformer_blocks.0.attn.to_q"
    first, second = peft(name), peft(name, rank=1)
    merged = load_file(lora("merge", first, second)["file"])
    assert merged.keys() == first.keys()
    assert error(change(merged, name), change(first, name) + change(second, name)) < 1e-6


def test_a_lokr_with_a_tucker_core_is_multiplied_out(lora):
    left, a, b, core = torch.randn(2, 2), torch.randn(2, 8), torch.randn(2, 4), torch.randn(2, 2, 3, 3)
    lokr = {f"conv.lokr_{slot}": value for slot, value in {"w1": left, "w2_a": a, "w2_b": b, "t2": core}.items()}
    merged = load_file(lora("merge", lokr, lokr)["file"])
    expected = torch.kron(left, torch.einsum("io,ijhw,jc->ochw", a, core, b).flatten(1).contiguous())
    assert error(change(merged, "conv"), 2 * expected) < 1e-6 and merged["conv.lora_down.weight"].shape[1:] == (8, 3, 3)


def dora():
    return pair(PROJ) | {f"{PROJ}.dora_scale": torch.rand(1, 16)}


def huge_lokr():
    shapes = {"lokr_w1": (256, 256), "lokr_w2": (256, 256)}
    return {f"{PROJ}.{slot}": torch.ones(shape) for slot, shape in shapes.items()}


REFUSALS = {
    "is a DoRA": lambda: ["merge", pair(PROJ), dora()],
    "hold it at another strength": lambda: ["merge", dora(), "--strength", 0.5],
    "for a 8x16 layer": lambda: ["merge", pair(PROJ), pair(PROJ, shape=(8, 16))],
    "for Wan: choose LoRAs for one model": lambda: ["merge", pair(PROJ), pair("lora_unet_blocks_0_ffn_0")],
    "cannot be matched": lambda: ["merge", pair("lora_unet_blocks_0_x"), peft("transformer.transformer_blocks.0.y")],
    "about 17 GB in 16 bits: give a rank": lambda: ["merge", huge_lokr(), huge_lokr()],
    "nothing to merge": lambda: ["merge", pair(PROJ), "--block-weights", "0=0"],
    "hold '5': write blocks=weight": lambda: ["merge", pair(PROJ), "--block-weights", "0=0,5"],
    "choose from double_blocks 0-0": lambda: ["merge", pair(PROJ), "--block-weights", "3-9=2"],
    "choose from double_blocks 0-0, single_blocks 4-4": lambda: [
        *("merge", pair(PROJ) | pair("lora_unet_single_blocks_4_linear2"), "--block-weights", "0=2"),
    ],
    "more --strength": lambda: ["merge", pair(PROJ), "--strength", 1, "--strength", 2],
    "is nan: give a value": lambda: ["merge", pair(PROJ), "--strength", "nan"],
    "rank is 0": lambda: ["export", pair(PROJ), "--rank", 0],
    "NaN or infinite values": lambda: ["export", pair(PROJ, sizes=(1, torch.nan))],
    "NaN or infinite alpha": lambda: ["inspect", pair(PROJ, alpha=torch.inf)],
    "lacks its partner": lambda: ["inspect", {f"{PROJ}.lora_up.weight": torch.ones(4, 2)}],
    "do not fit each other": lambda: ["inspect", pair(PROJ) | {f"{PROJ}.lora_up.weight": torch.ones(4, 3)}],
    "choose a LoRA file": lambda: ["inspect", REPO / "assets/tiny-stock/flux.safetensors"],
    "does not exist": lambda: ["inspect", "nowhere.safetensors"],
    "is not a picture": lambda: ["export", pair(PROJ), "--thumbnail", __file__],
    "end its name in .safetensors": lambda: ["export", pair(PROJ), "--out", "style.ckpt"],
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_done_is_refused_by_name(lora, tmp_path, words):
    assert words in lora(*REFUSALS[words](), status=2)
    assert not list(tmp_path.glob("out/*"))


def test_inspect_finds_the_model_the_rank_really_used_and_where_the_weight_sits(lora):
    tensors = with_spectrum("diffusion_model.blocks.2.self_attn.q", [3, 4, 0, 0, 1e-3, 0, 0, 0])
    tensors |= with_spectrum("diffusion_model.blocks.10.ffn.0", [5, 5, 5, 0, 0, 0, 0, 0])
    found = lora("inspect", tensors)
    assert (found["model"], found["layers"], found["rank"], found["used_rank"]) == ("Wan", 2, 8, 3)
    assert found["norm"] == pytest.approx(10)
    assert found["norm_kept_at"] == pytest.approx({"1": 0.41**0.5, "2": 0.75**0.5})
    assert found["blocks"] == pytest.approx({"blocks 2": 0.25, "blocks 10": 0.75})
    assert found["layer_kinds"] == pytest.approx({"ffn_0": 0.75, "self_attn_q": 0.25})
    assert "changes nothing" in lora("inspect", pair(PROJ, sizes=(1, 0)))["notes"][0]


@pytest.mark.parametrize("kind", ["lora", "lokr", "loha"])
def test_inspect_foretells_what_an_export_keeps(lora, kind):
    file = REPO / f"tests/stored/format-1/finished-{kind}.safetensors"
    kept = lora("export", file, "--rank", 1)["norm_kept"]
    assert kept == pytest.approx(lora("inspect", file)["norm_kept_at"]["1"], abs=1e-5) and kept < 0.99


def test_metadata_stays_text_on_one_line(tmp_path, capsys, lora):
    said = {
        "modelspec.author": "\x1b[2Jme\nModel: forged\u202e",
        "x\ny": "z" * 5000,
        "ss_tag_frequency": '{"a": {"cat": 2, "dog": 5}}',
    }
    file = saved(pair(PROJ), tmp_path / "a.safetensors", said)
    assert main(["lora", "inspect", str(file)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert r"Author: \x1b[2Jme\nModel: forged\u202e" in lines and "Most frequent tags: dog, cat" in lines
    assert max(map(len, lines)) < 200 and lora("inspect", file)["metadata"] == said


def test_only_one_layers_tensors_are_alive_at_a_time(lora, monkeypatch):
    read, alive, most = Stored.read, weakref.WeakValueDictionary(), []

    def watched(self):
        alive[len(most)] = tensor = read(self)
        most.append(len(alive))
        return tensor

    tensors = {key: value for n in range(20) for key, value in pair(f"lora_unet_blocks_{n}_ffn_0", alpha=1.0).items()}
    monkeypatch.setattr(Stored, "read", watched)
    for args in (["export", tensors], ["merge", tensors, tensors], ["inspect", tensors]):
        lora(*args)
    assert len(most) > 200 and max(most) <= 4
