"""Folders of pictures, pairs and clips whose content is known exactly, and training on them as a node does."""

from contextlib import contextmanager
from fractions import Fraction

import av
import natives  # noqa: F401
import numpy as np
import torch
from PIL import Image

# isort: split
from pack.core.data.load import load_dataset
from pack.core.patching import patched
from pack.core.pipeline.training import Uncached, train_lora
from pack.core.settings.dataset import DatasetOptions
from pack.core.settings.train import TrainSettings
from pack.nodes.host.stock.encoders import StockEncoders
from pack.nodes.host.stock.trainable import StockTrainable

SIDE, CAPTION = 64, "a red circle"


def pixels(seed, frames=1):
    """As an IMAGE: blocks of random colours, which no flip or shift leaves alike."""
    blocks = torch.randint(256, (frames, 4, 4, 3), generator=torch.Generator().manual_seed(seed))
    return blocks.repeat_interleave(SIDE // 4, 1).repeat_interleave(SIDE // 4, 2) / 255


def as_bytes(image):
    return (image * 255).round().byte().numpy()


def write_picture(path, image, caption=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(as_bytes(image[0])).save(path)
    if caption:
        path.with_suffix(".txt").write_text(caption)


def write_clip(path, image, fps, samples=None, rate=0):
    """Lossless. `samples` are [2, length]."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as file:
        video = file.add_stream("ffv1", rate=fps, width=SIDE, height=SIDE, pix_fmt="bgr0")
        track = None if samples is None else file.add_stream("pcm_f32le", rate=rate, layout="stereo")
        for frame in as_bytes(image):
            file.mux(video.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(video.encode(None))
        if track:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), format="fltp", layout="stereo")
            frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
            file.mux([*track.encode(frame), *track.encode(None)])
    path.with_suffix(".txt").write_text(CAPTION)


def trainable(stock):
    return StockTrainable(StockEncoders(stock))


def data_in(folder, stock, **options):
    options = DatasetOptions(folder / "data", **{"resolution": SIDE} | options)
    return Uncached(lambda: load_dataset(options, stock.media), folder / "cache")


def brief(**settings):
    """One step, and a preview of one step."""
    usual = {"steps": 1, "rank": 2, "preview_prompts": (CAPTION,), "preview_steps": 1, "preview_cfg": 1.0}
    return TrainSettings(**usual | settings)


@torch.inference_mode()
def train(stock, folder, frames=None, run="run", **settings):
    trained = train_lora(trainable(stock), data_in(folder, stock, frames=frames), brief(**settings), folder / run)
    assert not [event for event in trained.run.events() if event["event"] == "preview_failed"]
    return trained


@contextmanager
def watched(patcher):
    """Yields the model's calls in training and in sampling, each a dictionary of all that it was given."""
    calls, apply = {"training": [], "sampling": []}, patcher.model.apply_model

    def spy(x, sigma, **keywords):
        given = {name: value for name, value in keywords.items() if name != "transformer_options"}
        kind = "sampling" if "sample_sigmas" in keywords["transformer_options"] else "training"
        calls[kind].append({"x": x.clone(), "sigma": sigma.clone(), **given})
        return apply(x, sigma, **keywords)

    with patched(patcher.model, apply_model=spy):
        yield calls
