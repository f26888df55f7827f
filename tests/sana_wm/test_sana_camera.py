import io
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from framekiln.core.errors import KilnError
from framekiln.core.families.sana_wm.camera import pose_files
from framekiln.core.families.sana_wm.camera.path import CameraPath
from framekiln.core.families.sana_wm.camera.plot import plot
from framekiln.core.settings.sana_wm import MAX_FRAMES

TOUR = CameraPath.from_actions("w-5,ldi-7")


@pytest.mark.parametrize("text", ["w-80,jw-40,w-40", " WD - 3 ，none-2,\nws-2", "il-90,sak-170,ikjl-2"])
def test_actions_match_diffusers(text):
    from diffusers.pipelines.sana_wm.cam_utils import action_string_to_c2w

    torch.testing.assert_close(CameraPath.from_actions(text).poses.float(), torch.tensor(action_string_to_c2w(text)))


def test_nvlabs_keys_swap_strafing_and_turning():
    swapped = CameraPath.from_actions("wa-3,l-2,di-4,jk-1,s-1", keys="nvlabs")
    assert torch.equal(swapped.poses, CameraPath.from_actions("wj-3,d-2,li-4,ak-1,s-1").poses)


def test_speed_and_turn():
    end = CameraPath.from_actions("l-3,w-4", speed=0.5, turn=30).poses[-1]
    torch.testing.assert_close(end[:3, 3], torch.tensor([2.0, 0, 0]).double())


@pytest.mark.parametrize(
    "text", ["w-10,l-4,", "w-10\nl-4\n", "w-10 \r\n\r\nl-4 ", "w-10,\nl-4,\n", "w-10\n, l-4，", "w-\n10,l-4"]
)
def test_actions_may_stand_one_to_a_line_and_end_in_a_comma(text):
    assert torch.equal(CameraPath.from_actions(text).poses, CameraPath.from_actions("w-10,l-4").poses)


def test_the_plot_colours_only_what_streaming_makes():
    def right_half(text):
        pixels = np.asarray(plot(CameraPath.from_actions(text)))[80:400, 330:].astype(int)
        return np.ptp(pixels, axis=-1).max() > 60, pixels.max() > 100

    assert right_half("w-24,d-24") == (True, True)
    assert right_half("w-24,d-23") == (False, True), "the step to the right is drawn, but in grey"


@pytest.mark.parametrize(
    ("text", "position", "cause"),
    [
        ("w-10, wx-4", 8, "unknown key 'x'"),
        ("w-10,,d-2", 6, "no keys"),
        (",w-10", 1, "no keys"),
        ("w-10\nd-4 s-2", 10, "stray 's'"),
        ("-3", 1, "no keys"),
        ("w-10,d4", 7, "dash"),
        ("w-0", 3, "number of frames"),
        ("w--3", 3, "number of frames"),
        ("w-²", 3, "number of frames"),
        ("w-2.5", 4, "stray '.'"),
        ("w-10 d-4", 6, "stray 'd'"),
        (f"w-{MAX_FRAMES - 1},s-1", 10, "past"),
        pytest.param("w-" + "9" * 5000, 3, "past", id="huge"),
    ],
)
def test_a_mistake_is_named_with_its_position(text, position, cause):
    with pytest.raises(KilnError, match=f"{cause}.* at character {position},"):
        CameraPath.from_actions(text)


@pytest.mark.parametrize(
    "options", [{"text": " "}, {"text": "w-1," * 30_000}, {"fov": 180}, {"speed": float("nan")}, {"keys": "azerty"}]
)
def test_bad_camera_settings(options):
    with pytest.raises(KilnError):
        CameraPath.from_actions(**{"text": "w-1"} | options)


@given(st.text("wlİnoe-,， \n019²٣", max_size=8))
def test_any_text_gives_a_path_or_one_line(text):
    try:
        assert len(CameraPath.from_actions(text)) > 1
    except KilnError as error:
        assert "\n" not in str(error)


def npy(values):
    np.save(stream := io.BytesIO(), values, allow_pickle=True)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.npy", npy(TOUR.poses.numpy())),
        ("a.NPY", npy(np.asfortranarray(TOUR.poses[:, :3].numpy().astype(">f4")))),
        ("a.json", json.dumps(TOUR.poses.tolist()).encode()),
        ("a.json", json.dumps({"poses": TOUR.poses[:, :3].tolist()}).encode()),
    ],
    ids=range(4),
)
def test_pose_files(tmp_path, name, content):
    (file := tmp_path / name).write_bytes(content)
    torch.testing.assert_close(CameraPath.from_file(file).poses, TOUR.poses)


def spoiled(row, column, value):
    poses = np.tile(np.eye(4), (5, 1, 1))
    poses[3, row, column] = value
    return npy(poses)


BAD_FILES = {
    "missing.npy": (None, "does not exist"),
    "poses.pkl": (b"", "not a pose file"),
    "empty.npy": (b"", "damaged"),
    "pickled.npy": (npy(np.array([{}, {}])), "plain numbers"),
    "cut.npy": (npy(TOUR.poses.numpy())[:-9], "damaged"),
    "boastful.npy": (
        npy(TOUR.poses.numpy()).replace(b"(13, 4, 4), }          ", b"(139999999999, 4, 4), }"),
        "damaged",
    ),
    "flat.npy": (npy(np.ones((5, 16))), r"\[5, 16\]"),
    "scalar.json": (b"3", r"shape \[\]"),
    "one.npy": (npy(np.eye(4)[None]), "1 poses"),
    "long.npy": (npy(np.zeros((MAX_FRAMES + 1, 4, 4), np.uint8)), "8,186 poses"),
    "nan.npy": (spoiled(0, 3, np.nan), "Pose 3 .* NaN"),
    "transposed.npy": (spoiled(3, 0, 2), "Pose 3 .* last row"),
    "scaled.npy": (spoiled(1, 1, 2), "Pose 3 .* scales"),
    "mirrored.npy": (spoiled(1, 1, -1), "Pose 3 .* mirrors"),
    "ragged.json": (b"[[1, 2], [3]]", "damaged"),
    "other.json": (b'{"frames": []}', "damaged"),
    "deep.json": (b"[" * 100_000, "damaged"),
    "big.json": (b" " * (pose_files.MAX_BYTES + 1), "larger than"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_pose_files(tmp_path, name):
    content, cause = BAD_FILES[name]
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(KilnError, match=cause) as caught:
        CameraPath.from_file(tmp_path / name)
    assert name in str(caught.value)


def test_where_the_world_puts_its_origin_does_not_matter():
    elsewhere = CameraPath.from_actions("jk-20").poses[-1]
    elsewhere[:3, 3] = 1e5
    torch.testing.assert_close(CameraPath(elsewhere @ TOUR.poses).relative(), TOUR.poses.float())


@pytest.mark.parametrize(("text", "right", "up"), [("w-48", 0, 1), ("a-48", -1, 0), ("sd-48", 1, -1), ("none-3", 0, 0)])
def test_the_plot_puts_the_end_where_the_camera_went(text, right, up):
    pixels = np.array(plot(CameraPath.from_actions(text)))[:-40]
    rows, columns = np.nonzero((pixels == (255, 150, 60)).all(axis=2))
    offsets = np.array([columns.mean(), rows.mean()]) / pixels.shape[1] - 0.5
    assert np.round(offsets * 3).tolist() == [right, -up]
