import subprocess
import sys
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.families.sana_wm import layers
from framekiln.core.families.sana_wm.bidirectional import Bidirectional
from framekiln.core.families.sana_wm.decoding import decode_chunks
from framekiln.core.families.sana_wm.parts.folders import open_folder
from framekiln.core.families.sana_wm.refiner import encode_refiner_prompt
from framekiln.core.families.sana_wm.start import encode_start
from framekiln.core.families.sana_wm.streaming import stream, stream_latents
from framekiln.core.report import Report
from framekiln.core.settings.sana_wm import WorldSettings
from framekiln.core.settings.world import WorldRequest

from .sana_loading import PROMPT, load, make_shot, only


class Cancel(BaseException):
    pass


class ThroughputMeter(TorchDispatchMode):
    """Counts the work of every operation, and the bytes of the tensors that they made and that are still alive."""

    def __init__(self):
        super().__init__()
        self.work, self.alive, self.peak, self._known = Counter(), 0, 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.work["operations"] += 1
        if func.overloadpacket in flop_registry:
            self.work["flops"] += flop_registry[func.overloadpacket](*args, **(kwargs or {}), out_val=result)
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.work["values"] += tensor.numel()
            storage = tensor.untyped_storage()
            if not func.is_view and id(storage) not in self._known:
                self._known[id(storage)] = weakref.finalize(storage, self._free, id(storage), storage.nbytes())
                self.alive += storage.nbytes()
        self.peak = max(self.peak, self.alive)
        return result

    def _free(self, key, size):
        del self._known[key]
        self.alive -= size

    def lap(self):
        figures = {"alive": self.alive, "peak": self.peak, **self.work}
        self.work, self.peak = Counter(), 0
        return figures


def test_memory_and_work_are_flat_from_chunk_3_to_chunk_30(streamed, picture):
    shot = make_shot(streamed, picture, f"lw-{31 * 24}", width=64)
    with ThroughputMeter() as meter:
        laps = [meter.lap() for _ in stream(only(streamed, "dit", "vae"), shot, Report())]
    assert len(laps) == 31 and laps[3]["flops"] > 0 and laps[3]["peak"] > laps[3]["alive"] > 0
    assert all(lap == laps[3] for lap in laps[3:])


def test_chunks_come_one_at_a_time_and_do_not_depend_on_what_follows(streamed, picture):
    calls, report = [], Report()
    with torch.inference_mode():
        shot = make_shot(streamed, picture, "w-24,l-30")
        frames = stream(only(streamed, "dit", "vae"), shot, report, lambda *call: calls.append(call))
        first = next(frames)
        assert [call[1:] for call in calls if call[0] == "Sampling"] == [(done, 10) for done in range(5)]
        pieces = [first, *frames]
    assert [piece.shape for piece in pieces] == [(25, 64, 96, 3), (24, 64, 96, 3)]
    assert calls[-1] == ("Sampling", 10, 10) and all(0 <= piece.min() < piece.max() <= 1 for piece in pieces)
    assert report.engaged["mode"] == "streaming, nvlabs dialect" and "49 frames, not 55" in report.notes[0]
    assert "merged GDN scan" in report.engaged

    other = list(stream(streamed, make_shot(streamed, picture, "w-24,j-24"), Report()))
    assert torch.equal(other[0], first) and not torch.allclose(other[1], pieces[1], atol=1e-3)


def test_the_seed_and_the_dialect_matter_and_the_start_picture_stays(streamed, picture):
    shots = [make_shot(streamed, picture, "w-24", **options) for options in ({}, {"seed": 4}, {"dialect": "sglang"})]
    base, *others = (next(stream_latents(only(streamed, "dit"), shot, Report())) for shot in shots)
    assert torch.equal(base[:, :, :1], shots[0].start.latent)
    assert not any(torch.allclose(base, other, atol=1e-3) for other in others)


@pytest.mark.parametrize("stage", ["Sampling", "Refining", "Decoding"])
def test_a_cancel_leaves_the_model_as_it_was(streamed, picture, stage):
    def cancel(name, done, total):
        if (name, done) == (stage, 2):
            raise Cancel

    shot, prompt = make_shot(streamed, picture, "w-24"), encode_refiner_prompt(streamed, PROMPT)
    before = next(stream(streamed, shot, Report(), refiner_prompt=prompt))
    with pytest.raises(Cancel):
        next(stream(streamed, shot, Report(), cancel, prompt))
    assert torch.equal(next(stream(streamed, shot, Report(), refiner_prompt=prompt)), before)
    assert not torch.allclose(next(stream(streamed, shot, Report())), before, atol=1e-3)
    assert not any(layer._forward_pre_hooks or layer._forward_hooks for layer in streamed.nets["vae"].modules())


def test_two_walks_can_share_a_model(streamed, picture):
    shots = [make_shot(streamed, picture, actions) for actions in ("w-48", "a-48")]
    apart = [list(stream(streamed, shot, Report())) for shot in shots]
    together = zip(*(stream(streamed, shot, Report()) for shot in shots), strict=True)
    torch.testing.assert_close([list(walk) for walk in zip(*together, strict=True)], apart, atol=0, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_kernels])])
def test_bf16_stays_close_to_fp32(sana_streaming, streamed, picture, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    results, report = [], Report()
    for loaded in (streamed, load(open_folder(sana_streaming), torch.bfloat16, device)):
        shot, prompt = make_shot(loaded, picture, "lw-48"), encode_refiner_prompt(loaded, PROMPT)
        whole = Bidirectional(loaded, make_shot(loaded, picture, "lw-16", mode="bidirectional", steps=2, cfg=2), report)
        results.append((torch.cat(list(stream(loaded, shot, report, refiner_prompt=prompt))), whole.run()))
    for exact, rounded in zip(*results, strict=True):
        assert rounded.dtype == torch.float32 and 0 < (rounded - exact).norm() / exact.norm() < 0.05
    assert ("Triton GDN kernels" in report.engaged) == (device == "cuda")


def test_a_step_cache_can_wrap_each_step(whole, picture):
    run = Bidirectional(whole, make_shot(whole, picture, "w-16", mode="bidirectional", steps=3), Report())
    seen = []

    def watch(tokens, blocks):
        seen.append(len(tokens))
        return blocks(tokens)

    expected = run.run()
    assert torch.equal(run.run(velocity=lambda latent, step: run.velocity(latent, step, watch)), expected)
    assert seen == [2, 2, 2]
    skipped = run.run(velocity=lambda latent, step: run.velocity(latent, step, lambda tokens, blocks: tokens))
    assert not torch.allclose(skipped, expected, atol=1e-3)


class Opaque(nn.Module):
    """A layer with no `weight` to reach for, as a quantized one may be."""

    def __init__(self, layer):
        super().__init__()
        self.call = layer.forward

    def forward(self, x):
        return self.call(x)


def test_blocks_and_linear_layers_are_called_as_modules(sana_streaming, streamed, picture):
    loaded, calls = load({"dit": open_folder(sana_streaming)["dit"]}), []
    dit, shot = loaded.nets["dit"], make_shot(streamed, picture, "w-24")
    for name in [name for name, layer in dit.named_modules() if isinstance(layer, nn.Linear)]:
        dit.set_submodule(name, Opaque(dit.get_submodule(name)))
    for block in dit.blocks:
        block.register_forward_pre_hook(lambda block, args: calls.append(block))
    assert torch.equal(*(next(stream_latents(model, shot, Report())) for model in (loaded, streamed)))
    assert calls == list(dit.blocks) * 5
    assert dit.gdn_scan is not streamed.nets["dit"].gdn_scan

    nn.init.constant_(dit.final_layer.scale_shift_table, torch.nan)
    with pytest.raises(KilnError, match="NaN"):
        next(stream_latents(loaded, shot, Report()))


def test_the_feed_forward_in_pieces_changes_nothing(whole, picture, monkeypatch):
    shot = make_shot(whole, picture, "w-32", mode="bidirectional", dialect="sglang", steps=1)
    expected = Bidirectional(whole, shot, Report()).run()
    monkeypatch.setattr(layers, "_TOKENS_AT_ONCE", 18)
    torch.testing.assert_close(Bidirectional(whole, shot, Report()).run(), expected, atol=2e-4, rtol=1e-4)


def test_streaming_through_a_decoder_that_is_not_causal_is_noted(whole):
    report = Report()
    next(decode_chunks(whole, [torch.zeros(1, 8, 1, 2, 2)], report))
    assert "ltx2_causal_vae" in report.notes[0]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"mode": "live"}, "mode"),
        ({"dialect": "diffusers"}, "dialect"),
        ({"width": 100}, "multiple of 32"),
        ({"height": 32}, "height"),
        ({"frames": 24}, "from 25"),
        ({"frames": 10**6}, "frames"),
        ({"seed": -1}, "seed"),
        ({"steps": 0}, "steps"),
        ({"cfg": float("nan")}, "CFG"),
        ({"shift": 0}, "shift"),
    ],
)
def test_bad_settings_are_named(options, named):
    with pytest.raises(KilnError, match=named):
        WorldRequest(PROMPT, **options).settings(open_model("tiny-sana-wm").defaults, "streaming")


def test_the_length_is_rounded_down_to_the_mode():
    streaming = WorldSettings()
    assert [streaming.length(poses) for poses in (25, 48, 49, 161)] == [25, 25, 49, 145]
    assert [replace(streaming, mode="bidirectional", frames=20).length(poses) for poses in (9, 161)] == [9, 17]
    with pytest.raises(KilnError, match="at least 25"):
        streaming.length(24)


def test_a_sliver_of_a_picture_is_refused_before_it_is_scaled(whole):
    with pytest.raises(KilnError, match="1x5000"):
        encode_start(whole, Image.new("L", (1, 5000)), WorldSettings())


def test_everything_imports_without_the_model_libraries():
    script = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["diffusers", "transformers", "triton", "accelerate"]))
for package in map(importlib.import_module, ["framekiln.kernels", "framekiln.core.families.sana_wm"]):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not module.name.endswith("triton_kernels"):
            importlib.import_module(module.name)
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
