"""Which files are captioned, and which captions stay. The host's encoders are tested in tests/host/inside."""

import shutil

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from framekiln.core.curate.answers import Answer
from framekiln.core.curate.captioning import STAGE, caption_folder
from framekiln.core.data.load import load_dataset
from framekiln.core.errors import KilnError
from framekiln.core.media.types import CHART_MARK, MARK, PICTURE_MARK
from framekiln.core.media.writer import write_mp4
from framekiln.core.paths import Roots
from framekiln.core.settings.caption import CaptionSettings
from framekiln.core.settings.dataset import DatasetOptions, MediaSpec

REPLACE = {"existing_captions": "replace"}


class Cancelled(BaseException):
    pass


class Folder:
    """With a captioner that numbers its answers, unless it is given others."""

    name = "Counter"

    def __init__(self, root):
        self.root, self.asked, self.answers = root, [], []

    def add(self, name, caption=None, size=(64, 64), mark=None):
        path, info = self.root / name, PngInfo()
        path.parent.mkdir(parents=True, exist_ok=True)
        if mark:
            info.add_text(MARK, mark)
        Image.new("RGB", size, "red").save(path, "PNG", pnginfo=info)
        if caption is not None:
            path.with_suffix(".txt").write_text(caption)

    def answer(self, frames, instruction, settings, checkpoint):
        self.asked.append((frames, instruction))
        answer = self.answers.pop(0) if self.answers else Answer(f"Answer {len(self.asked)}.")
        return answer() if callable(answer) else answer

    def run(self, cancel_at=None, source=".", references="", **settings):
        def progress(stage, done, total):
            if (stage, done) == (STAGE, cancel_at):
                raise Cancelled

        options = DatasetOptions(self.root / source, reference_folders=references)
        return caption_folder(options, CaptionSettings(**settings), self, Roots([self.root], "move it"), None, progress)

    def captions(self, old=False):
        files = (file for file in self.root.rglob("*.txt") if (".previous" in file.parts) == old)
        return {file.relative_to(self.root).as_posix().removesuffix(".txt"): file.read_text() for file in files}

    def edit(self, name, text):
        (self.root / f"{name}.txt").write_text(text)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pets").mkdir()
    return Folder(tmp_path / "pets")


def test_captions_are_kept_and_the_missing_ones_are_what_training_reads(folder):
    for name, caption in {"a.png": "mine", "b.png": None, "c.png": " \n", "d.png": None, "d.jpg": None}.items():
        folder.add(name, caption)
    report = folder.run(trigger_word="ohwx")
    assert report.startswith("Captioned 4 of 5 files in pets.\nKept as they were: 1\n\nb.png: ohwx, Answer 1.")
    items = load_dataset(DatasetOptions(folder.root), MediaSpec(64)).items
    assert [item.caption for item in items] == ["mine", *(f"ohwx, Answer {number}." for number in (1, 2, 3, 4))]
    assert folder.run().startswith("Captioned 0 of 5") and len(folder.asked) == 4


@pytest.mark.parametrize("mode", ["keep", "replace"])
def test_it_goes_on_after_a_cancel(folder, mode):
    for name in "abc":
        folder.add(f"{name}.png", "old" if mode == "replace" else None)
    with pytest.raises(Cancelled):
        folder.run(cancel_at=2, existing_captions=mode)
    assert len(folder.asked) == 2
    folder.run(existing_captions=mode)
    assert folder.captions() == {"a": "Answer 1.", "b": "Answer 2.", "c": "Answer 3."}
    assert list(folder.captions(old=True).values()) == ["old"] * 3 * (mode == "replace")


def test_a_finished_replacing_job_spares_later_fixes_even_in_a_moved_folder(folder, tmp_path):
    folder.add("a.png", "old")
    folder.add("b.png")
    assert "Replaced, with the old text in .previous: 1" in folder.run(**REPLACE)
    folder.edit("a", "fixed")
    folder.add("c.png", "came with it")
    moved = Folder(shutil.move(folder.root, tmp_path / "moved"))
    assert "a new seed replaces them again): 2" in moved.run(**REPLACE)
    assert moved.captions() == {"a": "fixed", "b": "Answer 2.", "c": "Answer 1."}
    (moved.root / "b.txt").unlink()
    assert moved.run(**REPLACE).startswith("Captioned 1 of 3")
    assert moved.run(**REPLACE, seed=1).startswith("Captioned 3 of 3")
    moved.name = "Another encoder"
    assert moved.run(**REPLACE, seed=1).startswith("Captioned 3 of 3")


def test_going_back_to_earlier_settings_replaces_only_what_nobody_has_edited(folder):
    folder.add("a.png")
    folder.add("b.png")
    folder.run(**REPLACE)
    folder.run(**REPLACE, preset="style")
    folder.edit("a", "fixed")
    folder.run(**REPLACE)
    assert folder.captions() == {"a": "fixed", "b": "Answer 5."}


def test_a_failed_replacement_is_tried_again_unless_the_user_has_stepped_in(folder):
    for name in "abc":
        folder.add(f"{name}.png", "old")
    folder.answers = [Answer("I cannot."), Answer(""), lambda: folder.edit("c", "meanwhile") or Answer("Late.")]
    assert "its caption was edited meanwhile, and the edit stays (1): c.png" in folder.run(**REPLACE)
    assert folder.captions() == {"a": "old", "b": "old", "c": "meanwhile"}
    folder.edit("a", "fixed")
    folder.run(**REPLACE)
    assert folder.captions() == {"a": "fixed", "b": "Answer 4.", "c": "meanwhile"}


def test_a_damaged_record_stops_the_job_rather_than_risk_a_fix(folder):
    folder.add("a.png", "old")
    folder.run(**REPLACE)
    (record,) = folder.root.rglob("*.json")
    record.write_text("[")
    with pytest.raises(KilnError, match=r"whether a\.txt was replaced before, cannot be read"):
        folder.run(**REPLACE)


def test_faults_lead_the_report_and_write_nothing(folder):
    for name in "abcde":
        folder.add(f"{name}.png")
    (folder.root / "broken.png").write_bytes(b"\x89PNG and no more")
    folder.answers = [
        Answer("I'm sorry."),
        Answer("<think>Hm", cut=True),
        lambda: (folder.root / "d.png").unlink() or Answer("A fox. It", cut=True),
    ]
    lines = folder.run().splitlines()
    assert folder.captions() == {"c": "A fox.", "e": "Answer 4."}
    causes = {"broken": "damaged", "a": "declined", "b": "reasoning", "c": "Cut off by max_tokens", "d": "unreadable"}
    for line, (name, cause) in zip(lines, causes.items(), strict=False):
        assert cause in line and line.endswith(f"(1): {name}.png")
    assert lines[5] == "Captioned 2 of 6 files in pets."


def test_masks_left_out_files_and_our_own_pictures_get_no_caption(folder):
    for name in ("a.png", "masks/a.png", "b.png.left-out"):
        folder.add(name)
    folder.add("chart.png", mark=CHART_MARK)
    folder.add("sample.png", mark=PICTURE_MARK)
    report = folder.run()
    assert list(folder.captions()) == ["a"]
    assert "Left out of the dataset: 1" in report and "own samples and charts: 2" in report


def test_a_folder_of_nothing_but_samples_is_captioned_also_across_a_cancel(folder):
    for name in "ab":
        folder.add(f"{name}.png", mark=PICTURE_MARK)
    with pytest.raises(Cancelled):
        folder.run(cancel_at=1)
    folder.run()
    assert folder.captions().keys() == {"a", "b"}


@pytest.mark.parametrize(("references", "named"), [("references", ""), ("pose", "pose")])
def test_an_edits_instruction_is_left_to_the_user(folder, references, named):
    folder.add("a.png", "make it night")
    for name in ("b.png", f"{references}/a.png", f"{references}/b.png"):
        folder.add(name)
    assert "is an instruction; write that yourself (2): a.png, b.png" in folder.run(references=named, **REPLACE)
    assert folder.captions() == {"a": "make it night"}


def test_regularisation_pictures_are_described_in_full_without_the_trigger_word(folder):
    folder.add("img/1_ohwx dog/a.png")
    folder.add("reg/1_dog/a.png")
    folder.run(trigger_word="ohwx")
    assert folder.captions() == {"img/1_ohwx dog/a": "ohwx, Answer 1.", "reg/1_dog/a": "Answer 2."}
    assert ["Leave out" in instruction for _, instruction in folder.asked] == [True, False]


def test_captions_in_a_metadata_file_are_not_replaced(folder):
    folder.add("a.png")
    (folder.root / "list.jsonl").write_text('{"image_path": "a.png", "caption": "listed"}')
    assert "change it there (1): a.png" in folder.run(source="list.jsonl", **REPLACE) and not folder.asked


def test_a_clip_is_shown_by_frames_from_its_whole_length_and_a_huge_picture_small(folder):
    write_mp4(folder.root / "a.mp4", np.stack([np.full((96, 96, 3), 10 * n, np.uint8) for n in range(24)]), 24)
    stills = [Image.new("RGB", (32, 32), colour) for colour in ("red", "blue")]
    stills[0].save(folder.root / "b.gif", save_all=True, append_images=stills[1:])
    folder.add("c.png", size=(2048, 512))
    folder.run(clip_frames=3, picture_size=128, instruction="Name it.")
    (clip, of_clip), (animation, _), ([picture], of_picture) = folder.asked
    assert [np.mean(frame) for frame in clip] == pytest.approx([40, 120, 200], abs=4)
    assert [frame.getpixel((0, 0)) for frame in animation] == [(255, 0, 0), (0, 0, 255)]
    assert (clip[0].size, picture.size) == ((64, 64), (256, 64))
    assert (of_clip, of_picture) == ("These 3 frames come from one video clip, in order. Name it.", "Name it.")


def test_an_empty_folder_and_one_outside_the_roots_are_refused(folder):
    with pytest.raises(KilnError, match="leads to no pictures or clips"):
        folder.run()
    folder.add("../other/a.png")
    with pytest.raises(KilnError, match="outside the allowed folders"):
        folder.run(source="../other")
