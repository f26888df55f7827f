"""Inputs for the GDN scans, and the checks that every form has to pass."""

import itertools

import torch
from oracles import ORACLES, oracle_json
from safetensors.torch import load_file

from framekiln.kernels.gdn.reference import plain
from framekiln.kernels.gdn.types import EPS, Chunk, State

FEATURES = ("q_rot", "k_rot", "v", "q", "k")


def token_major(features):
    return features.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)


def in_layout(chunk, transposed):
    if not transposed:
        return chunk
    present = [name for name in FEATURES if getattr(chunk, name) is not None]
    return chunk._replace(**{name: token_major(getattr(chunk, name)) for name in present})


def random_case(shape, *, camera=False, frame_beta=False, transposed=False, seed=0, device="cpu"):
    """`shape` is (batch, heads, size, frames, tokens)."""
    batch, heads, size, frames, tokens = shape
    generator = torch.Generator().manual_seed(seed)

    def rand(*sizes):
        return (
            torch.empty(*sizes, device=device)
            if device == "meta"
            else torch.rand(*sizes, generator=generator).to(device)
        )

    features, scale = (batch, heads, size, frames * tokens), (size * tokens) ** -0.5
    q, k = rand(features), rand(features) * scale
    chunk = Chunk(
        rand(features) * 2 - 1,
        (rand(features) * 2 - 1) * scale,
        rand(features) * 4 - 2,
        rand(batch, heads, frames) if frame_beta else rand(batch, frames, tokens, heads).permute(0, 3, 1, 2),
        rand(batch, frames, heads).mT,
        *((None, None) if camera else (q, k)),
    )
    state = State(rand(batch, heads, size, size) - 0.5, None if camera else rand(batch, heads, size, 1))
    return in_layout(chunk, transposed), state


def assert_same(found, expected, **tolerance):
    tolerance = tolerance or {"atol": 1e-5, "rtol": 1e-4}
    torch.testing.assert_close((found.output, *found.state), (expected.output, *expected.state), **tolerance)


def check_against_reference(scan, shape, **options):
    chunk, state = random_case(shape, **options)
    before = [None if tensor is None else tensor.clone() for tensor in (*chunk, *state)]
    for start in (None, state):
        assert_same(scan(chunk, start), plain(chunk, start))
    torch.testing.assert_close([*chunk, *state], before, atol=0, rtol=0)


def check_spread(scan, frames_hit=(0, 1, 2), values=("nan", "inf", "-inf"), device="cpu"):
    """One head for each bad value in each frame of each input, beside an untouched one."""
    places = list(itertools.product((*Chunk._fields, *State._fields), frames_hit, values))
    for camera in (False, True):
        chunk, state = random_case((1, len(places) + 1, 6, 3, 5), camera=camera, device=device)
        inputs = chunk._asdict() | state._asdict()
        for head, (name, frame, value) in enumerate(places):
            if inputs[name] is not None:
                cell = (2, frame * 5 + 1) if name in FEATURES else (frame,) if name == "decay" else (frame, 0)
                inputs[name][0, head][cell] = float(value)
        found, expected = scan(chunk, state), plain(chunk, state)
        for ours, theirs in zip((found.output, *found.state), (expected.output, *expected.state), strict=True):
            if theirs is not None:
                assert theirs[0, -1].isfinite().all() and not theirs.isfinite().all()
                ours, theirs = (tensor.where(tensor.isfinite(), torch.nan) for tensor in (ours, theirs))
                torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4, equal_nan=True)


def golden():
    """The data's tolerance, and for each case its chunks in order as (inputs, outputs by name)."""
    about, data = oracle_json("golden/gdn_scan.json"), load_file(ORACLES / "golden/gdn_scan.safetensors")
    assert about["config"]["eps"] == EPS
    cases = {}
    for case in about["cases"]:
        cases[case] = []
        while f"input.{case}.{(index := len(cases[case]))}.v" in data:
            chunk = Chunk(*(data[f"input.{case}.{index}.{name}"] for name in Chunk._fields))
            stem = f"output.{case}.{index}."
            cases[case].append((chunk, {key.removeprefix(stem): data[key] for key in data if key.startswith(stem)}))
        assert cases[case]
    return {key: about["tolerance"][key] for key in ("atol", "rtol", "equal_nan")}, cases


def check_golden(scan, transposed):
    tolerance, cases = golden()
    for chunks in cases.values():
        state = camera_state = None
        for chunk, expected in chunks:
            chunk = in_layout(chunk, transposed)
            main, state = scan(chunk, state)
            camera, camera_state = scan(chunk._replace(q=None, k=None), camera_state)
            found = {"main": main, "state_kv": state.memory, "state_z": state.normaliser}
            found |= {"camera": camera, "camera_state": camera_state.memory}
            torch.testing.assert_close(found, {name: expected[name] for name in found}, **tolerance)
