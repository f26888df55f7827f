import math
from dataclasses import replace

import pytest
import torch
from oracles import ORACLES, oracle_json
from safetensors.torch import load_file

from framekiln.core.families.sana_wm.camera.path import CameraPath
from framekiln.core.families.sana_wm.camera.rays import Track
from framekiln.core.families.sana_wm.denoiser import Dit
from framekiln.core.families.sana_wm.parts.roles import PARTS
from framekiln.core.families.sana_wm.streaming import TIMESTEPS, Stream
from framekiln.core.settings.sana_wm import CELL, DIALECTS, STRIDE, chunks
from framekiln.core.weights.checkpoint import Checkpoint
from framekiln.core.weights.header import Stored

from .sana_loading import load

pytestmark = pytest.mark.oracle


class Golden:
    def __init__(self):
        file = ORACLES / "golden/sana_wm_streaming.safetensors"
        self.about, self.data = oracle_json("golden/sana_wm_streaming.json"), load_file(file)
        self.tolerance = {key: self.about["tolerance"][key] for key in ("atol", "rtol")}
        self.spec = PARTS["dit"].from_file(Checkpoint.open(file))
        self.loaded = load({"dit": self.spec})
        self.latents = self.data["input.latents"]
        poses = CameraPath(self.data["input.poses_c2w"][0]).relative()
        self.track = Track(poses, self.data["input.intrinsics"][0] / CELL, *self.latents.shape[3:])

    def dit(self, dialect):
        return Dit(self.loaded, [self.data["input.text"][0, self.data["input.text_mask"][0].bool()]], dialect)

    def under(self, stem):
        return {key.removeprefix(stem): value for key, value in self.data.items() if key.startswith(stem)}


@pytest.fixture(scope="module")
def golden():
    return Golden()


def as_stored(state):
    """Our state under the data's names, and in its layouts."""
    found = {}
    for index, block in enumerate(state):
        named = {"ffn_tail": block.feed_tail.permute(0, 3, 1, 2)}
        for prefix, branch in (("", block.main), ("camera_", block.camera)):
            if branch.key_tail is not None:
                named[f"{prefix}conv_k_tail"] = branch.key_tail.transpose(1, 2).flatten(0, 1)
            if branch.window:
                named[f"{prefix}k"], named[f"{prefix}v"] = branch.window[-1]
        if block.main.scan:
            named["state_kv"], named["state_z"] = block.main.scan
            named["camera_state"] = block.camera.scan.memory
        found |= {f"{index}.{name}": value for name, value in named.items()}
    return found


def test_sana_wm_streaming_config_and_camera(golden):
    (expected,) = golden.about["diffusers_config"].values()
    assert {key: golden.spec.config[key] for key in expected} == expected
    tolerance = {"atol": golden.about["tolerance"]["atol_for_camera_tensors"], "rtol": 0}
    rays = torch.cat([golden.track.plucker(span) for span in chunks(golden.latents.shape[2])], dim=2)
    torch.testing.assert_close(rays, golden.data["input.chunk_plucker"], **tolerance)
    conditions = torch.cat([golden.track.poses.flatten(1), golden.track.intrinsics], dim=1)[None, ::STRIDE]
    torch.testing.assert_close(conditions, golden.data["input.camera_conditions"], **tolerance)


@pytest.mark.parametrize("dialect", DIALECTS["streaming"])
def test_sana_wm_streaming(golden, dialect, monkeypatch):
    sampling, spans = golden.about["sampling"], chunks(golden.latents.shape[2])
    assert set(golden.about["variants"]) == set(DIALECTS["streaming"])
    assert [0, *(span.stop for span in spans)] == sampling["chunk_boundaries"]
    assert list(TIMESTEPS[:-1]) == sampling["timesteps"]

    passes, call = [], Dit.__call__

    def recorded(self, latent, timesteps, *args, **options):
        passes.append((latent, timesteps.float()[None, None], call(self, latent, timesteps, *args, **options)))
        return passes[-1][2]

    monkeypatch.setattr(Dit, "__call__", recorded)
    stream, results = Stream(golden.dit(DIALECTS["streaming"][dialect]), golden.track), []
    for index, span in enumerate(spans):
        passes.clear()
        results.append(stream.advance(golden.latents[:, :, span]))
        assert len(passes) == len(TIMESTEPS)
        for step, found in enumerate(passes):
            stem = f"{dialect}.chunk{index}.pass{step}"
            keys = (f"input.{stem}.latents", f"input.{stem}.timestep", f"output.{stem}.velocity")
            torch.testing.assert_close(found, tuple(golden.data[key].float() for key in keys), **golden.tolerance)
        if span != spans[-1]:
            cache = golden.under(f"output.{dialect}.chunk{index}.cache.")
            torch.testing.assert_close(as_stored(stream.state), cache, **golden.tolerance)
    expected = golden.data[f"output.{dialect}.final_latents"]
    torch.testing.assert_close(torch.cat(results, dim=2), expected, **golden.tolerance)


def test_sana_wm_streaming_bidirectional_pass(golden):
    known = DIALECTS["bidirectional"]
    dialects = {
        "diffusers": known["diffusers"],
        "diffusers_fp32": replace(known["diffusers"], bf16_softmax=False),
        "sglang": known["sglang"],
        "padded": DIALECTS["streaming"]["sglang"],
    }
    for name, expected in golden.under("output.bidirectional.").items():
        dit = golden.dit(dialects[name])
        view = dit.view(golden.track, range(golden.latents.shape[2]))
        found = dit(golden.latents, golden.data["input.bidirectional.timestep"][0, 0], view)
        atol = golden.about["tolerance"].get(f"atol_for_output_bidirectional_{name}", golden.tolerance["atol"])
        torch.testing.assert_close(found, expected, atol=atol, rtol=golden.tolerance["rtol"])


def test_sana_wm_dit_layout(tmp_path):
    layout = oracle_json("layouts/sana_wm_dit.json")
    renames, dropped = layout["to_diffusers"]["rename"], layout["to_diffusers"]["drop"]
    expected = {
        renames.get(key, key): shape
        for key, shape in layout["keys"].items()
        if key not in dropped and not key.endswith("recall_gate")
    }
    for prefix in layout["prefixes"]:
        tensors = {
            prefix + key: (Stored(tmp_path, torch.bfloat16, tuple(shape), 0, 2 * math.prod(shape)),)
            for key, shape in layout["keys"].items()
        }
        skeleton = PARTS["dit"].from_file(Checkpoint(tmp_path, tensors)).skeleton
        assert {key: list(value.shape) for key, value in skeleton.named_parameters()} == expected
