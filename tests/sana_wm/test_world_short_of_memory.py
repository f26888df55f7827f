"""A walk outlives a decoder that runs out of memory."""

from itertools import count

import pytest
import torch

from framekiln.core.families.opening import open_model
from framekiln.core.families.sana_wm.decoding import CausalDecoder
from framekiln.core.families.sana_wm.streaming import Stream
from framekiln.core.report import Report
from framekiln.core.sample.decoding import decode_all, from_raw
from framekiln.core.sample.keeping import UndecodedError
from framekiln.core.settings.model import VaeOptions

from .sana_loading import walked


@pytest.fixture(scope="module")
def model(sana_streaming):
    return open_model(sana_streaming)


@pytest.fixture(scope="module")
def plain(model, picture):
    return walked(model, picture, "w-72", width=160)[0]


def failing(monkeypatch, owner, method, when):
    real, calls = getattr(owner, method), count()

    def limited(self, x, *more):
        if when(next(calls), x):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(self, x, *more)

    monkeypatch.setattr(owner, method, limited)


def test_the_rest_is_decoded_after_the_walk_with_the_same_frames(model, picture, plain, monkeypatch):
    failing(monkeypatch, CausalDecoder, "__call__", lambda call, _: call == 5)
    frames, result = walked(model, picture, "w-72", width=160)
    assert torch.equal(frames, plain) and "decoded after the walk" in result.describe()


def test_tiles_take_over_where_the_frames_stopped(model, picture, plain, monkeypatch):
    failing(monkeypatch, CausalDecoder, "__call__", lambda call, raw: call >= 5 and raw.shape[-1] > 4)
    frames, result = walked(model, picture, "w-72", width=160)
    assert frames.shape == plain.shape and torch.equal(frames[:25], plain[:25])
    assert 0 < (frames - plain)[25:].std() < plain.std() and "128 px" in result.report.engaged["VAE tiles"]


def test_the_latent_outlives_a_decoder_that_never_fits(model, picture, plain, monkeypatch):
    with monkeypatch.context() as short, pytest.raises(UndecodedError, match="ran out of memory") as raised:
        failing(short, CausalDecoder, "__call__", lambda *_: True)
        walked(model, picture, "w-72", width=160)
    latent = from_raw(model, raised.value.latent, "It")
    frames = decode_all(model, latent, VaeOptions(), torch.device("cpu"), Report())[0]
    torch.testing.assert_close(frames, plain, atol=1e-4, rtol=0)


def test_a_dit_that_runs_out_is_not_taken_for_the_decoder(model, picture, monkeypatch):
    failing(monkeypatch, Stream, "advance", lambda call, _: call == 1)
    with pytest.raises(torch.OutOfMemoryError):
        walked(model, picture, "w-48")
