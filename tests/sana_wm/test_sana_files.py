import json
import shutil

import pytest
import tiny_sana
import torch
from safetensors.torch import load_file, save_file

from framekiln.core.errors import KilnError
from framekiln.core.families.sana_wm.parts import folders
from framekiln.core.families.sana_wm.parts import vae as vae_parts
from framekiln.core.families.sana_wm.parts.convert import convert
from framekiln.core.families.sana_wm.parts.roles import PARTS, REFINER_ROLES, REFINER_TEXT_ROLES, check_fit
from framekiln.core.families.sana_wm.refiner import encode_refiner_prompt
from framekiln.core.families.sana_wm.streaming import stream
from framekiln.core.report import Report
from framekiln.core.weights.checkpoint import Checkpoint

from .sana_loading import PROMPT, load, make_shot


@pytest.fixture(scope="module")
def files(tmp_path_factory, sana_streaming):
    """A lone file for every role."""
    folder = tmp_path_factory.mktemp("lone")
    found = tiny_sana.single_files(folder)
    for role, spec in folders.open_folder(sana_streaming).items():
        if role in REFINER_ROLES:
            (source,) = spec.checkpoint.path.glob("*.safetensors")
            found[role] = shutil.copy(source, folder / f"{role}.safetensors")
    shutil.copytree(folder / "gemma2_tokenizer", folder / "gemma3_tokenizer")
    return found


def walk(loaded, picture):
    prompt = encode_refiner_prompt(loaded, PROMPT)
    return next(stream(loaded, make_shot(loaded, picture, "w-24"), Report(), refiner_prompt=prompt))


def test_lone_files_give_the_same_video_as_the_folder(files, streamed, picture):
    specs = {role: PARTS[role].from_file(Checkpoint.open(file)) for role, file in files.items()}
    assert set(specs) == set(PARTS) and specs["vae"].config["decoder_causal"]
    assert folders.likely_mode(specs["dit"]) == "streaming"
    assert torch.equal(walk(load(specs), picture), walk(streamed, picture))


def test_each_part_recognises_only_its_own_file(files):
    for role, file in files.items():
        assert [name for name, part in PARTS.items() if part.from_file(Checkpoint.open(file))] == [role]


def test_both_folders_open(sana_diffusers, sana_streaming, tmp_path):
    for folder, mode in ((sana_diffusers, "bidirectional"), (sana_streaming, "streaming")):
        specs = folders.open_folder(folder)
        assert folders.is_model_folder(folder) and folders.unconverted(folder) is None
        assert set(specs) == set(PARTS) and folders.likely_mode(specs["dit"]) == mode
        assert not any("audio" in name for name, _ in specs["refiner"].skeleton.named_parameters())
    assert not folders.is_model_folder(tmp_path)
    with pytest.raises(KilnError, match="download the whole folder"):
        folders.open_folder(tmp_path)


def test_each_encoder_gets_its_own_tokenizer(sana_diffusers, sana_streaming):
    def paths(folder):
        found = folders.find_tokenizers(folders.open_folder(folder))
        return [found[name].path.relative_to(folder).as_posix() for name in ("tokenizer", "refiner_tokenizer")]

    assert paths(sana_diffusers) == ["tokenizer", "refiner/tokenizer"]
    assert paths(sana_streaming) == ["gemma-2-2b-it", "gemma3_12b"]


def test_the_vae_loads_under_lightricks_names(tmp_path):
    from diffusers.loaders.single_file_utils import convert_ltx2_vae_to_diffusers

    weights = tiny_sana.vae(causal=False).state_dict()
    names = {key: vae_parts._STATISTICS.get(key) or vae_parts._lightricks(key).key for key in weights}
    renamed = {f"vae.{names[key]}": value for key, value in weights.items()}
    assert not any("resnets" in key or "mid_block" in key for key in renamed)
    torch.testing.assert_close(convert_ltx2_vae_to_diffusers(dict(renamed)), weights)
    save_file(renamed, file := tmp_path / "ltx2_vae.safetensors")
    vae = PARTS["vae"].from_file(Checkpoint.open(file)).load(torch.float32, torch.device("cpu"))
    torch.testing.assert_close(vae.state_dict() | dict(vae.named_buffers(recurse=False)), weights)
    assert not vae.config.decoder_causal


def test_parts_that_do_not_fit_are_named(files, tmp_path):
    weights = tiny_sana.published_weights() | {"y_embedder.y_proj.fc1.weight": torch.ones(48, 21)}
    save_file(weights, file := tmp_path / "other.safetensors")
    given = {"dit": file, "text_encoder": files["text_encoder"]}
    with pytest.raises(KilnError, match=r"gemma_2_2b.*width 20.*other\.safetensors needs width 21"):
        check_fit({role: PARTS[role].from_file(Checkpoint.open(path)) for role, path in given.items()})


def test_a_gemma_of_another_depth_is_refused(files):
    gemma, connectors = (Checkpoint.open(files[role]) for role in REFINER_TEXT_ROLES)
    given = zip(REFINER_TEXT_ROLES, (gemma.without(r".*layers\.5\."), connectors), strict=True)
    with pytest.raises(KilnError, match=r"has 5 layers.*reads 6"):
        check_fit({role: PARTS[role].from_file(weights) for role, weights in given})


def test_a_config_that_our_layers_would_not_follow_is_refused(sana_diffusers):
    home = sana_diffusers / "transformer"
    config = json.loads((home / "config.json").read_text()) | {"k_conv_only": False}
    with pytest.raises(KilnError, match="k_conv_only"):
        PARTS["dit"].from_folder(Checkpoint.open(home), config)


def test_conversion_keeps_only_the_generator_and_may_go_anywhere(tmp_path):
    folder, target = (
        tiny_sana.streaming_folder(tmp_path / "release", text_encoder=False),
        tmp_path / "new/a.safetensors",
    )
    with pytest.raises(KilnError, match="convert it"):
        folders.open_folder(folder)
    convert(folders.unconverted(folder), target)
    expected = {
        key: value.bfloat16() if value.ndim > 1 else value for key, value in tiny_sana.published_weights().items()
    }
    torch.testing.assert_close(load_file(target), expected, atol=0, rtol=0)
    specs = folders.open_folder(folder, target)
    assert set(specs) == {"dit", "vae"} and folders.likely_mode(specs["dit"]) == "streaming"


def test_a_cancelled_conversion_leaves_the_old_file(sana_streaming, tmp_path):
    def cancel(stage, done, total):
        if done == total // 2:
            raise KeyboardInterrupt

    (target := tmp_path / "model.safetensors").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        convert(sana_streaming / folders.PICKLE, target, cancel)
    assert list(tmp_path.iterdir()) == [target] and target.read_bytes() == b"old"
    with pytest.raises(KilnError, match="overwrite"):
        convert(target, target)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def cut_off(path):
    torch.save({"generator": tiny_sana.published_weights()}, path)
    path.write_bytes(path.read_bytes()[:5000])


def without_a_tensor(path):
    weights = tiny_sana.published_weights()
    del weights["final_layer.linear.bias"]
    torch.save({"generator": weights}, path)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.write_text("version https://git-lfs"), "no PyTorch checkpoint"),
        (cut_off, "cut off"),
        (lambda path: torch.save({"generator": Touches(path.with_name("ran"))}, path), "could run code"),
        (lambda path: torch.save([1, 2], path), "no generator"),
        (lambda path: torch.save({"generator": {"a": 1}}, path), "plain tensor"),
        (lambda path: torch.save({"generator": {"a": torch.ones(1)}}, path), "does not hold a SANA-WM DiT"),
        (without_a_tensor, "final_layer.linear.bias"),
    ],
)
def test_a_bad_checkpoint_is_one_sentence_and_writes_nothing(tmp_path, write, cause):
    write(source := tmp_path / "model.pt")
    with pytest.raises(KilnError, match=cause) as caught:
        convert(source, tmp_path / "model.safetensors")
    assert str(source) in str(caught.value) and "\n" not in str(caught.value)
    assert set(tmp_path.iterdir()) <= {source}
