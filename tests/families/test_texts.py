"""Texts that no encoder should be given as they are: far too long, or not valid Unicode."""

import pytest
import torch
from kit import CPU, cached, command, pictures
from PIL import Image

from framekiln.core.cli.main import main
from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.sample.sampler import sample
from framekiln.core.settings.request import Request

LATIN_1 = "caf\udce9"
"""As Python reads it from a command line."""


def encoded(name, text):
    model = open_model(name)
    with model.use([role for role in model.family.text_roles if role in model.components], CPU) as loaded:
        return model.family.encode_text(loaded, text)


@pytest.mark.parametrize("name", ["tiny-anima", "tiny-hunyuan15", "tiny-sana-wm"])
def test_what_is_no_character_is_read_as_a_question_mark(name):
    torch.testing.assert_close(encoded(name, f'{LATIN_1} "\ud83d"'), encoded(name, 'caf? "?"'), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["tiny-anima", "tiny-hunyuan15", "tiny-sana-wm"])
def test_a_command_samples_such_prompts_and_says_so(capsys, tmp_path, name):
    flags = ["--model", name, "--prompt", LATIN_1, "--negative", "\ud83d", "--out", tmp_path, "--steps", 1, "--cfg", 2]
    if name == "tiny-sana-wm":
        Image.new("RGB", (64, 64)).save(start := tmp_path / "start.png")
        flags += ["--image", start, "--actions", "w-8", "--mode", "bidirectional"]
    result = command(capsys, "world" if name == "tiny-sana-wm" else "sample", *flags, "--width", 64, "--height", 64)
    assert any("not valid Unicode" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("tiny-anima", "ab, " * 2500, r"The text has [\d,]+ tokens, more than the 8,192"),
        ("tiny-hunyuan15", "zq, " * 2500, r"The text has [\d,]+ tokens, more than the 8,192"),
        ("tiny-hunyuan15", '"' + "a red circle " * 330 + '"', "bytes of lettering in quotation marks"),
    ],
    ids=["anima", "hunyuan", "quoted"],
)
def test_a_text_far_too_long_is_refused_and_a_prompt_before_any_weights_load(name, text, cause):
    with pytest.raises(KilnError, match=cause):
        encoded(name, text)
    model = open_model(name)
    with pytest.raises(KilnError, match=cause):
        sample(model, Request("a red circle", negative=text, cfg=2), CPU)
    assert not any(component.loaded for component in model.components.values())


@pytest.mark.parametrize("name", ["tiny-anima", "tiny-hunyuan15"])
def test_a_long_caption_is_taken_whole(name):
    sentence = "Morning light falls across the quay, where two boats lie moored. "
    short, long = (len(encoded(name, sentence * count)["states"]) for count in (6, 60))
    assert long > 9 * short


def test_a_caption_that_is_long_or_too_long_is_named_by_its_file(tmp_path):
    model = open_model("tiny-anima")
    data = pictures(tmp_path / "data", 3)
    assert not [note for note in cached(model, data, tmp_path / "cache").notes if "caption" in note]
    (data / "0.txt").write_text("a red circle " * 320)
    (data / "1.txt").write_text("a red circle " * 330)
    for _ in ("encoded", "reused"):
        assert "1.png has 4,289 characters, and 1 more" in cached(model, data, tmp_path / "cache").notes[0]
    (data / "2.txt").write_text("ab, " * 2500)
    with pytest.raises(KilnError, match=r"2\.png cannot be used.*more than the 8,192"):
        cached(model, data, tmp_path / "cache")


def test_the_train_command_names_a_long_caption(tmp_path, capsys):
    data = pictures(tmp_path / "data", 1)
    (data / "0.txt").write_text("a red circle " * 320)
    places = [str(data), "--run", str(tmp_path / "run"), "--cache-dir", str(tmp_path / "cache")]
    assert main(["train", *places, "--model", "tiny-anima", "--steps", "1"]) == 0
    assert "0.png has 4,159 characters" in capsys.readouterr().out
