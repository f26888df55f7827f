import json
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from framekiln.core.data.items.frames import resample
from framekiln.core.data.pixels import load_pixels, pixel_key
from framekiln.core.data.report import describe
from framekiln.core.errors import KilnError
from framekiln.core.media.writer import write_mp4
from framekiln.core.settings.dataset import MediaSpec
from framekiln.core.settings.request import Request


def greys(item):
    return load_pixels(item)[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("fps", "expected"),
    [
        (24, [0, 1, 2, 3, 4]),
        (48, [0, 2, 4, 6, 8]),
        (72, [0, 3, 6, 9, 12]),
        (8, [0, 0, 0, 1, 1]),
        (23.976, [0, 1, 2, 3, 4]),
    ],
)
def test_clips_are_resampled_by_timestamp(studio, fps, expected):
    studio.clip("a.mp4", 24, fps)
    dataset = studio.load(video=True)
    assert greys(dataset.items[0]) == expected
    assert f"a.mp4: 24 frames found, {round(24 * 24 / fps)} after resampling, 5 used, 5 needed" in describe(dataset)


def test_a_pause_stays_a_pause_and_film_rate_repeats_no_frame():
    assert resample([0, 1_000_000, 1_250_000], 4) == (0, 0, 0, 0, 1)
    assert resample([round(n * 1001 / 24) * 1000 for n in range(241)], 24) == tuple(range(240))


@pytest.mark.parametrize(
    ("extraction", "windows"),
    [
        ("head", [(0, 9)]),
        ("chunk", [(0, 9), (9, 9), (18, 9)]),
        ("slide", [(0, 9), (10, 9), (20, 9)]),
        ("uniform", [(0, 9), (10, 9), (21, 9)]),
        ("full", [(0, 9)]),
    ],
)
def test_windows_hold_the_right_frames(studio, extraction, windows):
    studio.clip("a.mkv", 30)
    dataset = studio.load(video=True, frames=11, frame_extraction=extraction, frame_stride=10, frame_sample=3)
    assert [greys(item) for item in dataset.items] == [list(range(start, start + n)) for start, n in windows]
    assert len({pixel_key(item) for item in dataset.items}) == len(windows)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.flv"])
def test_seeking_gives_the_frames_of_a_straight_decode(studio, name):
    moving = np.stack(
        [np.roll(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8), n, 1) for n in range(45)]
    )
    studio.clip(
        name, moving, codec="libx264", pix_fmt="yuv420p", options={"x264-params": "keyint=8:open-gop=1:bframes=3"}
    )
    [whole] = studio.load(video=True, frames=45).items
    chunks = studio.load(video=True, frames=9, frame_extraction="chunk").items
    assert np.array_equal(np.concatenate([load_pixels(item) for item in chunks]), load_pixels(whole))
    assert chunks[-1].keyframe or name == "a.avi"


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda frame: np.rot90(frame, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda frame: np.rot90(frame, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_the_display_matrix_is_applied(studio, matrix, shown):
    frames = np.random.default_rng(0).integers(0, 256, (5, 32, 128, 3), np.uint8)
    path = studio.clip("a.mov", frames)
    data = bytearray(path.read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(data)
    assert np.array_equal(load_pixels(studio.load(video=True).items[0])[0], shown(frames[0]))


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(
    ("tag", "width", "red", "blue"),
    [
        (1, 32, 0.2126, 0.0722),
        (6, 1280, 0.299, 0.114),
        (9, 32, 0.2627, 0.0593),
        (2, 32, 0.299, 0.114),
        (2, 1280, 0.2126, 0.0722),
    ],
)
def test_colour_matrix_and_range_are_honoured(studio, tag, width, red, blue, full_range):
    colour = np.array([200, 40, 90])
    luma = colour @ [red, 1 - red - blue, blue]
    yuv = np.array([luma, (colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    yuv = yuv + np.array([0, 128, 128]) if full_range else yuv * [219, 224, 224] / 255 + [16, 128, 128]
    frame = av.VideoFrame(width, 32, "yuv420p")
    for plane, value in zip(frame.planes, yuv, strict=True):
        plane.update(bytes([round(value)]) * plane.buffer_size)
    with av.open(str(studio.path("a.mp4")), "w") as container:
        stream = container.add_stream("libx264", 24, {"qp": "0"}, width=width, height=32)
        frame.colorspace = stream.codec_context.colorspace = tag
        frame.color_range = stream.codec_context.color_range = 1 + full_range
        container.mux(stream.encode(frame) + stream.encode(None))
    [item] = studio.load(video=True, frames=1, allow_uncaptioned=True).items
    assert np.abs(load_pixels(item)[0, 8, 8] - colour).max() <= 2


def test_pixel_aspect_is_applied(studio):
    studio.clip("a.mp4", 5, setup=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(4)))
    [item] = studio.load(video=True).items
    assert item.size == item.bucket == (128, 32) and greys(item) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_animations_keep_their_speed_or_give_their_first_frame(studio, suffix):
    frames = [Image.new("RGB", (32, 32), (grey,) * 3) for grey in (10, 20, 30)]
    studio.picture(
        f"a.{suffix}", image=frames[0], save_all=True, append_images=frames[1:], duration=[80, 130, 170], lossless=True
    )
    assert greys(studio.load(video=True, frames=9).items[0]) == [10] * 2 + [20] * 3 + [30] * 4
    dataset = studio.load()
    assert greys(dataset.items[0]) == [10] and studio.warned(dataset, "first frame", f"a.{suffix}")


def test_stills_and_clips_mix_only_for_a_video_model(studio):
    studio.picture("still.jpg")
    studio.clip("clip.mp4", 8).rename(studio.root / "clip.gif")
    assert [item.frames for item in studio.load(video=True).items] == [5, 1]
    assert studio.reasons(studio.load()) == {"clip.gif": "a clip"}


def test_bad_clips_are_named_and_alone_are_an_error(studio):
    studio.clip("short.mp4", 8, fps=60)
    studio.clip("tiny.mp4", np.zeros((8, 8, 32, 3), np.uint8))
    studio.clip("endless.mkv", 30, fps=Fraction(1, 1000))
    good = studio.clip("good.mp4", 8)
    studio.text("cut.mp4", good.read_bytes()[:900])
    studio.text("playlist.mp4", "ffconcat version 1.0\nfile good.mp4\n")
    assert studio.reasons(studio.load(video=True)) == {
        "short.mp4": "too short",
        "tiny.mp4": "too small",
        "endless.mkv": "too long",
        "cut.mp4": "damaged or cut off",
        "playlist.mp4": "damaged or cut off",
    }
    with pytest.raises(KilnError, match="2 too short"):
        studio.load(video=True, frames=9)


def test_a_clip_that_ends_early_is_named(studio):
    path = studio.clip("a.mkv", np.random.default_rng(0).integers(0, 256, (48, 32, 32, 3), np.uint8))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert studio.warned(studio.load(video=True), "cut off", "a.mkv")


def test_a_changed_clip_is_an_error_but_a_touched_one_is_not(studio):
    path = studio.clip("a.mp4", 8)
    [item] = studio.load(video=True).items
    path.touch()
    assert greys(item) == [0, 1, 2, 3, 4]
    studio.clip("a.mp4", 9)
    with pytest.raises(KilnError, match="has changed"):
        load_pixels(item)


def test_source_fps_drops_frames_and_changes_the_key(studio):
    studio.clip("clips/a.mp4", 12)
    section = "[[datasets]]\nvideo_directory = 'clips'\nresolution = 32\ntarget_frames = [5]\n"
    dataset = studio.config(f"{section}{section}source_fps = 48", video=True)
    timed, counted = dataset.items
    assert greys(counted) == [0, 2, 4, 6, 8] and counted.source_fps == 48 and timed.source_fps is None
    assert pixel_key(timed) != pixel_key(counted) and studio.warned(dataset, "speed changes", "a.mp4")


def test_a_slow_source_fps_leaves_head_windows_empty_and_says_why(studio):
    studio.clip("clips/a.mp4", 30, fps=16)
    config = "[[datasets]]\nvideo_directory = 'clips'\nresolution = 32\ntarget_frames = [9]\n"
    with pytest.raises(KilnError, match="only 6 frames are read with source_fps = 16; remove that key"):
        studio.config(config + "source_fps = 16.0", video=True)
    assert studio.config(config, video=True).items[0].frames == 9


def test_a_folder_of_frames_is_a_clip_in_numeric_order(studio):
    for number in range(8, 13):
        studio.picture(f"shot/{number}.png", None, image=Image.new("L", (32, 32), number))
    source = studio.text("list.jsonl", json.dumps({"video_path": "shot", "caption": "a shot"}))
    [item] = studio.load(source, video=True).items
    assert greys(item) == [8, 9, 10, 11, 12]
    studio.picture("shot/10.png", None, size=(32, 32))
    assert pixel_key(studio.load(source, video=True).items[0]) != pixel_key(item)


@pytest.mark.parametrize("size", [(64, 64), (65, 63)])
def test_written_video_is_tagged_and_keeps_its_colours(studio, size):
    colours = np.array([(200, 40, 40), (40, 170, 70), (40, 70, 200), (0, 0, 0), (255, 255, 255)], np.uint8)
    write_mp4(studio.root / "out.mp4", colours[:, None, None] * np.ones((size[1], size[0], 3), np.uint8), 24)
    assert [path.name for path in studio.root.iterdir()] == ["out.mp4"]
    with av.open(str(studio.root / "out.mp4")) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.colorspace, codec.color_range, codec.framerate) == ("h264", 1, 1, 24)
    [item] = studio.load(video=True, allow_uncaptioned=True).items
    assert np.abs(load_pixels(item)[:, 32, 32].astype(int) - colours).max() <= 2


def test_a_video_that_cannot_be_written_is_one_sentence(studio):
    with pytest.raises(KilnError, match="Cannot write"):
        write_mp4(studio.text("file", "") / "out.mp4", np.zeros((1, 16, 16, 3), np.uint8), 24)
    with pytest.raises(KilnError, match="8-bit RGB"):
        write_mp4(studio.root / "out.mp4", np.zeros((0, 16, 16, 3), np.uint8), 24)


def test_windows_follow_a_model_whose_clips_do_not_start_at_one_frame(studio):
    for length in (4, 21, 50):
        studio.clip(f"{length}.mp4", length)

    def windows(**options):
        dataset = studio.load(video=True, frame_step=17, frame_offset=5, **options)
        return [(item.path.stem, item.start, item.frames) for item in dataset.items], dataset

    assert windows(frames=60, frame_extraction="full")[0] == [("21", 0, 5), ("4", 0, 1), ("50", 0, 39)]
    found, dataset = windows(frames=35, frame_extraction="chunk")
    assert found == [("50", 0, 22), ("50", 22, 22)] and studio.warned(dataset, "35 frames become 22", "1 or 17n+5")


@pytest.mark.parametrize(
    ("step", "offset", "frames", "advice"), [(17, 5, 4, "1 or 5"), (17, 5, 18, "5 or 22"), (4, 1, 4, "1 or 5")]
)
def test_a_request_is_told_the_nearest_lengths(step, offset, frames, advice):
    spec = MediaSpec(64, frame_step=step, frame_offset=offset)
    with pytest.raises(KilnError, match=f"{step}n.{offset} frames: use {advice}"):
        Request("", frames=frames).require_fit(spec)
    for fitting in advice.split(" or "):
        Request("", frames=int(fitting)).require_fit(spec)
