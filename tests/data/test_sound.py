"""A clip's sound stays with its picture."""

from fractions import Fraction

import av
import numpy as np
import pytest

from framekiln.core.data.load import load_dataset
from framekiln.core.data.pixels import load_pixels
from framekiln.core.data.sound import load_sound, sound_key
from framekiln.core.media.tracks import read_track
from framekiln.core.media.types import Sound
from framekiln.core.media.writer import write_mp4
from framekiln.core.settings.dataset import DatasetOptions, MediaSpec

FPS, RATE = 25, 32_000
SPEC = MediaSpec(32, 25, video=True, frame_step=8, fps=FPS, sound_rate=RATE)
CODECS = {".mp4": ("libx264", "aac"), ".mkv": ("libx264", "pcm_s16le"), ".webm": ("libvpx", "libopus")}
CODECS[".ts"] = CODECS[".mp4"]


def clapperboard(path, fps=30, rate=48_000, seconds=3, late_picture=0.0, late_sound=0.0, layout="stereo", level=0.8):
    """In each second the picture turns white at 0.5 s, and a tone sets in with it."""
    picture_codec, sound_codec = CODECS[path.suffix]
    with av.open(path, "w") as file:
        video = file.add_stream(picture_codec, rate=fps, width=32, height=32, pix_fmt="yuv420p")
        track = file.add_stream(sound_codec, rate=rate, layout=layout)
        first = round(late_picture * fps)
        for number in range(first, first + seconds * fps):
            white = 0.5 <= (number - first) / fps % 1 < 0.7
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 255 * white, np.uint8), format="rgb24")
            frame.pts, frame.time_base = number, Fraction(1, fps)
            file.mux(video.encode(frame))
        file.mux(video.encode(None))
        time = np.arange(round(late_sound * rate), (seconds + 1) * rate) / rate - first / fps
        tone = level * np.sin(2000 * np.pi * time) * (time % 1 >= 0.5) * (time % 1 < 0.7)
        channels = np.tile(tone.astype(np.float32), (len(av.AudioLayout(layout).channels), 1))
        frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
        frame.sample_rate, frame.pts, frame.time_base = rate, round(late_sound * rate), Fraction(1, rate)
        file.mux([*track.encode(frame), *track.encode(None)])
    path.with_suffix(".txt").write_text("a clap")


def windows(source):
    return load_dataset(DatasetOptions(source, frame_extraction="chunk"), SPEC).items


def assert_in_step(items, count):
    assert len(items) >= count
    for item in items:
        samples = load_sound(item, FPS, RATE)
        assert samples.shape == (2, item.frames * RATE // FPS)
        seen = np.argmax(load_pixels(item).mean(axis=(1, 2, 3)) > 128)
        heard = np.argmax(np.abs(samples[0]) > 0.2) / RATE * FPS
        assert seen > 0 and abs(heard - seen) <= 1, item.start


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"fps": 60, "rate": 44_100, "layout": "mono"}),
        ("a.mp4", {"late_sound": 0.3, "layout": "5.1"}),
        ("a.mkv", {"fps": 24, "rate": 22_050, "late_picture": 0.75}),
        ("a.webm", {"late_sound": 0.2}),
        ("a.ts", {"late_picture": 0.3}),
        ("a.mp4", {"seconds": 14}),
    ],
)
def test_sound_stays_within_a_frame_of_its_picture(tmp_path, name, settings):
    clapperboard(tmp_path / name, **settings)
    assert_in_step(windows(tmp_path), settings.get("seconds", 3))


@pytest.mark.parametrize(("fps", "source_fps"), [(50, 50), (20, 20)])
def test_sound_follows_the_frames_that_a_configs_rate_picks(tmp_path, fps, source_fps):
    (tmp_path / "clips").mkdir()
    clapperboard(tmp_path / "clips/a.mp4", fps=fps)
    config = f'video_directory = "clips"\ntarget_frames = [25]\nframe_extraction = "chunk"\nsource_fps = {source_fps}'
    (tmp_path / "data.toml").write_text(f'[[datasets]]\ncaption_extension = ".txt"\n{config}')
    assert_in_step(windows(tmp_path / "data.toml"), 2)


def test_no_track_and_an_empty_track_are_both_silent(tmp_path):
    clapperboard(tmp_path / "empty.mp4", seconds=1, level=0)
    write_mp4(tmp_path / "none.mp4", np.zeros((25, 32, 32, 3), np.uint8), FPS)
    items = windows(tmp_path)
    assert [load_sound(item, FPS, RATE) for item in items] == [None, None]
    assert len({repr(sound_key(item, FPS)) for item in items}) == 2


def test_a_written_video_holds_its_sound_in_step(tmp_path):
    time = np.arange(24_000) / 24_000
    tone = np.tile(0.8 * np.sin(2000 * np.pi * time) * (time >= 0.4), (2, 1))
    write_mp4(tmp_path / "a.mp4", np.zeros((25, 32, 32, 3), np.uint8), FPS, sound=Sound(tone, 24_000))
    assert np.argmax(np.abs(read_track(tmp_path / "a.mp4", 0, RATE, RATE)[1]) > 0.2) / RATE == pytest.approx(
        0.4, abs=0.005
    )
