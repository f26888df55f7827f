"""Several resolutions of one folder."""

import json
from collections import Counter

import pytest
from kit import command

from framekiln.core.data.batches import plan_batches
from framekiln.core.data.pixels import load_mask, load_pixels, reference_items
from framekiln.core.errors import KilnError


def sides(dataset):
    return [item.bucket[0] for item in dataset.items]


@pytest.mark.parametrize("written", ["32,64", "64 32", " [32, 64] ", "32; 64; 32;", "32\uff0c64", "32, 64, 70"])
def test_every_file_is_trained_on_once_at_each(studio, written):
    studio.picture("3_a/square.png")
    studio.picture("3_a/wide.png", size=(256, 64))
    dataset = studio.load(resolutions=written, batch_size=8)
    assert (
        dataset.items == studio.load(resolution=64, batch_size=8).items + studio.load(resolution=32, batch_size=8).items
    )
    batches = [[dataset.items[index].bucket for index in batch] for batch in plan_batches(dataset.items, 0, 0)]
    assert sorted(batches) == [[bucket] * 3 for bucket in [(32, 32), (64, 16), (64, 64), (128, 32)]]
    assert not dataset.skipped and not studio.warned(dataset, "copy")


@pytest.mark.parametrize("written", ["64x32", "1,024", "64.5", "-64", "9000", "64 and 32", "64," * 17, "9" * 5000])
def test_what_is_no_list_of_resolutions_is_refused(studio, written):
    with pytest.raises(KilnError, match=r"Cannot use resolutions = .* such as 512, 768, 1024"):
        studio.load(resolutions=written)


def test_a_resolution_beside_them_must_be_one_of_them(studio):
    studio.picture("a.png")
    assert sides(studio.load(resolution=32, resolutions="32, 48")) == [48, 32]
    assert sides(studio.load(resolution=32, resolutions=" ")) == [32]
    with pytest.raises(KilnError, match=r"resolution = 64 .* not among the resolutions 32, 48"):
        studio.load(resolution=64, resolutions="32, 48")


def test_masks_references_and_windows_follow(studio):
    studio.clip("a.mp4", 10)
    for folder in ("references", "masks"):
        studio.picture(f"{folder}/a.png", None)
    dataset = studio.load(resolutions="32, 48", references=1, video=True, frame_extraction="chunk")
    assert [(item.bucket[0], item.start) for item in dataset.items] == [(48, 0), (48, 5), (32, 0), (32, 5)]
    for item in dataset.items:
        assert load_pixels(reference_items(item)[0]).shape[1:3] == load_mask(item).shape == item.bucket
    assert len(dataset.clips) == 1


def test_a_file_is_held_out_at_all_resolutions_or_none(studio):
    for name in "abcdefgh":
        studio.picture(f"{name}.png")
    dataset = studio.load(resolutions="32, 48, 64", validation_split=0.25)
    assert list(Counter(item.path for item in dataset.items if item.validation).values()) == [3, 3]


def test_regularisation_pictures_are_cut_to_every_resolution(studio):
    for name in ("pics/a", "pics/b", *(f"reg/{number}" for number in range(5))):
        studio.picture(f"{name}.png")
    datasets = [{"folder_path": path, "is_reg": path == "reg", "resolution": [32, 64]} for path in ("pics", "reg")]
    job = studio.text("job.json", json.dumps({"datasets": datasets}))
    for dataset in (studio.load(resolutions="32, 64"), studio.load(job)):
        used = sorted((item.path.stem, item.bucket[0]) for item in dataset.items if item.regularisation)
        assert used == [("0", 32), ("0", 64), ("1", 32), ("1", 64)]
        assert studio.reasons(dataset) == dict.fromkeys(["2.png", "3.png", "4.png"], "not needed")

    datasets[0]["resolution"] = [32, 48, 64]
    datasets[1]["resolution"] = [16, 32, 48, 64]
    dataset = studio.load(studio.text("job.json", json.dumps({"datasets": datasets})))
    assert studio.names(dataset).count("1.png") == 2 and "1.png" not in studio.reasons(dataset)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("job.yaml", "datasets:\n- folder_path: pics\n  resolution: [ 48, 80 ]"),
        ("pipe.toml", "resolutions = [48, 80]\n[[directory]]\npath = 'pics'"),
        ("one.json", json.dumps({"resolution": "48, 80", "concepts": [{"name": "a", "path": "pics"}]})),
        ("musubi.toml", "".join(f"[[datasets]]\nimage_directory = 'pics'\nresolution = {n}\n" for n in (48, 80))),
    ],
    ids=["ai-toolkit", "diffusion-pipe", "OneTrainer", "musubi-tuner"],
)
def test_a_configs_own_resolutions_win(studio, name, text):
    studio.picture("pics/a.png")
    source = studio.text(name, text)
    plain, asked = studio.load(source), studio.load(source, resolutions="16, 32")
    assert sides(plain) == sides(asked) == [48, 80]
    assert studio.warned(asked, "instead of resolutions") and not studio.warned(plain, "instead of resolutions")


def test_a_kohya_config_without_a_resolution_takes_them(studio):
    studio.picture("pics/a.png")
    config = "[[datasets]]\n{}\n[[datasets.subsets]]\nimage_dir = 'pics'"
    assert sides(studio.config(config.format(""), resolutions="32, 64")) == [64, 32]
    with pytest.raises(KilnError, match=r"\[width, height\] \(for several, .* resolutions\)"):
        studio.config(config.format("resolution = [32, 48, 64]"))


def test_the_flag(studio, capsys):
    studio.picture("a.png")
    report = command(capsys, "dataset", studio.root, "--model", "tiny-anima", "--resolutions", "32,64")
    assert [row["bucket"] for row in report["buckets"]] == [[32, 32], [64, 64]] and report["steps_per_epoch"] == 2
