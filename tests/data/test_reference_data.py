"""Against what sd-scripts and musubi-tuner do, and against the model-labelled messy folders."""

import json
import tomllib
from dataclasses import replace

import numpy as np
import pytest
from oracles import ORACLES, oracle_json

from framekiln.core.data.items.frames import drop_frames
from framekiln.core.data.items.rules import rules_for
from framekiln.core.data.load import load_dataset
from framekiln.core.data.notes import Notes
from framekiln.core.data.pixels import load_pixels
from framekiln.core.data.sources.config import resolve
from framekiln.core.data.sources.schema import DEFAULTS
from framekiln.core.data.sources.subsets import Subset
from framekiln.core.media.limits import Unusable
from framekiln.core.settings.dataset import DatasetOptions, MediaSpec

pytestmark = pytest.mark.oracle

CATEGORIES = {
    "truncated": "damaged or cut off",
    "empty_file": "empty file",
    "not_media": "not a picture or clip",
    "too_small": "too small",
    "too_short": "too short",
    "no_video_stream": "no video stream",
}


@pytest.mark.parametrize(("peer", "source_key"), [("sd_scripts", "image_dir"), ("musubi", "image_directory")])
def test_buckets_match_the_peer(peer, source_key, tmp_path):
    groups = oracle_json("datasets/buckets.json")[peer]
    assert groups
    for group in groups:
        notes = Notes(tmp_path)
        [section] = resolve({"datasets": [{source_key: "x", **group["settings"]}]}, tmp_path, notes)
        subset = Subset("x", [], section.settings, section.dialect)
        rule = rules_for(subset, DatasetOptions(tmp_path), MediaSpec(64), notes)[0].buckets
        for case in group["cases"]:
            if "error" in case:
                with pytest.raises(Unusable, match="too small"):
                    rule.place(tuple(case["size"]))
                continue
            placed = rule.place(tuple(case["size"]))
            assert list(placed.bucket) == case["bucket"], (group["settings"], case)
            if "resized" in case:
                assert list(placed.resized) == case["resized"], (group["settings"], case)


def test_frames_of_real_clips_match_musubi(studio):
    groups = oracle_json("datasets/frames.json")["extraction"]
    for length in {case["length"] for group in groups for case in group["cases"]}:
        numbered = np.zeros((length, 32, 32, 3), np.uint8)
        numbered[..., 0], numbered[..., 1] = np.divmod(np.arange(length)[:, None, None], 256)
        studio.clip(f"clips/{length}.mkv", numbered)
    datasets = [{"video_directory": "clips", "resolution": 32, **group["settings"]} for group in groups]
    dataset = studio.load(studio.text("all.json", json.dumps({"datasets": datasets})), video=True)

    for number, group in enumerate(groups):
        for case in group["cases"]:
            items = {
                (item.start, item.frames): item
                for item in dataset.items
                if item.group == number and item.path.stem == str(case["length"])
            }
            assert list(items) == list(dict.fromkeys(map(tuple, case["windows"]))), (group["settings"], case)
            for window, ends in zip(case["windows"], case.get("source_first_last", ()), strict=False):
                assert (load_pixels(items[tuple(window)])[[0, -1], 0, 0] @ [256, 1, 0]).tolist() == ends


def test_frames_kept_at_each_rate_match_musubi():
    groups = oracle_json("datasets/frames.json")["fps"]
    assert groups
    for group in groups:
        for case in group["cases"]:
            kept = drop_frames(case["length"], group["settings"]["source_fps"], group["settings"]["target_fps"])
            assert list(kept) == case["kept"], group["settings"]


def test_toml_inheritance_matches_resolved(tmp_path):
    configs = oracle_json("datasets/toml/resolved.json")
    assert configs
    for name, datasets in configs.items():
        path, notes = ORACLES / "datasets/toml" / name, Notes(tmp_path)
        sections = resolve(tomllib.loads(path.read_text(encoding="utf-8")), path, notes)
        # Where sd-scripts lists a key at both levels, the dataset's validation settings are the ones that it uses.
        expected = [
            (group, dataset | subset | {key: dataset[key] for key in dataset if key.startswith("validation_")})
            for group, dataset in enumerate(datasets)
            for subset in dataset.get("subsets", [{}])
        ]
        assert not any("Unknown" in warning for warning in notes.warnings())
        for section, (group, wanted) in zip(sections, expected, strict=True):
            assert (section.group, section.dialect) == (group, "sd" if "subsets" in wanted else "musubi")
            defaults = DEFAULTS | ({"caption_extension": ".caption"} if section.dialect == "sd" else {})
            ours = json.loads(json.dumps(defaults | section.settings))
            for key in wanted.keys() - {"subsets", "architecture"}:
                assert ours[key] == wanted[key], (name, section.label, key)


@pytest.mark.parametrize("folder", ["images", "videos"])
def test_messy_folder(folder):
    spec = MediaSpec(256, frames=17, video=folder == "videos")
    dataset = load_dataset(DatasetOptions(ORACLES / "messy" / folder), spec)
    items = {item.path: item for item in dataset.items}
    skipped = {entry.path: entry.reason for entry in dataset.skipped}
    clips = {clip.path: clip for clip in dataset.clips}
    files = {k: v for k, v in oracle_json("messy/expected.json")["files"].items() if k.startswith(f"{folder}/")}
    assert files

    for name, expected in files.items():
        path = ORACLES / "messy" / name
        outcome = "used" if path in items else "skipped" if path in skipped else "ignored"
        named = path in skipped or any(path.name in warning for warning in dataset.warnings)
        assert named or not expected["warn"], name
        if outcome != expected["outcome"]:
            assert expected["policy"] and named, name
        elif outcome == "skipped":
            assert skipped[path].startswith(CATEGORIES[expected["reason"]]), name
        elif outcome == "used":
            check_item(items[path], expected)
            if "frames" in expected:
                check_clip(items[path], clips[path], expected)


def check_item(item, expected):
    assert list(item.size) == expected["size"], item.path
    if "caption_intended" not in expected:
        assert item.variants == (item.caption,) == (expected["caption"] or "",), item.path
    pixels = load_pixels(item)
    width, height = item.bucket
    assert pixels.shape == (item.frames, height, width, 3) and width % 16 == height % 16 == 0
    for corner, colour in expected["corners"].items():
        y = height // 8 if "top" in corner else height - 1 - height // 8
        x = width // 8 if "left" in corner else width - 1 - width // 8
        assert np.abs(pixels[0, y, x] - np.array(colour)).max() <= expected["tolerance"], (item.path, corner)


def check_clip(item, clip, expected):
    """The allowances are those of the data's `conventions`."""
    assert clip.found == expected["frames"], item.path
    assert abs(clip.resampled - expected["frames_at_24fps"]) <= 1, item.path
    if clip.resampled > 24:
        centre = load_pixels(replace(item, start=24, frames=1))[0, item.bucket[1] // 2, item.bucket[0] // 2]
        assert abs(centre.mean() - expected["centre_grey_at_1s"]) <= 10, item.path
