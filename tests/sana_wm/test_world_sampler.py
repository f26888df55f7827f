import shutil
from dataclasses import replace

import pytest
import tiny_sana
import torch
from PIL import Image

from framekiln.core.accel import compile as compiling
from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.families.sana_wm.parts import folders
from framekiln.core.families.sana_wm.refiner import encode_refiner_prompt
from framekiln.core.families.sana_wm.streaming import stream
from framekiln.core.report import Report
from framekiln.core.settings.accel import AccelSettings, StepCacheSettings
from framekiln.core.weights.quantized import is_quantized
from framekiln.core.world.walk import walk

from .sana_loading import PROMPT, make_shot, planned, walked

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model(sana_streaming):
    return open_model(sana_streaming)


@pytest.fixture(scope="module")
def other(sana_diffusers):
    return open_model(sana_diffusers)


@pytest.fixture(scope="module")
def plain(model, picture):
    return walked(model, picture, "lw-48")[0]


def accelerated(model, **settings):
    return replace(model, accel=AccelSettings(**settings))


def error(found, expected):
    return ((found - expected).norm() / (expected - expected.mean()).norm()).item()


@pytest.mark.parametrize("refine", [False, True])
def test_streaming_is_the_library_s_stream_handed_over_chunk_by_chunk(model, streamed, picture, refine):
    events, pieces = [], []
    plan = planned(model, picture, "lw-48", refine=refine)

    def take(frames):
        pieces.append(frames)
        events.append("chunk")

    result = walk(plan, take, progress=lambda stage, done, total: stage == "Sampling" and events.append(done))
    prompt = encode_refiner_prompt(streamed, PROMPT) if refine else None
    expected = list(stream(streamed, make_shot(streamed, picture, "lw-48"), Report(), refiner_prompt=prompt))
    torch.testing.assert_close(pieces, expected, atol=0, rtol=0)
    passes = [event for event in events if event != "chunk"]
    assert passes == sorted(passes) and events.index("chunk") < events.index(5)
    assert (result.frames, result.steps) == (49, 8) and ("refiner" in result.report.engaged) == refine
    assert "checked against its reference" in result.report.engaged["merged GDN scan"]
    assert not model.components["refiner_text_encoder"].loaded


def test_the_bidirectional_mode_refines_tiles_and_takes_a_causal_vae(model, other, picture):
    options = {"steps": 2, "width": 160}
    base, result = walked(other, picture, "w-16", **options)
    assert base.shape == (17, 64, 160, 3) and "causal decode" in result.report.not_engaged
    assert error(walked(other, picture, "w-16", refine=True, **options)[0], base) > 0.01
    tiled, result = walked(other, picture, "w-16", vae_tile=128, **options)
    assert 0 < error(tiled, base) < 1 and "VAE tiles" in result.report.engaged
    frames, result = walked(model, picture, "w-40", mode="bidirectional", vae_tile=64, **options)
    assert len(frames) == 41 and "causal decode" in result.report.engaged and "VAE tiles" in result.report.not_engaged
    assert "seems to be the streaming model" in result.describe()
    assert "131x75 start picture was cropped to fill 160x64, which cut 30% of it off the top" in result.describe()


@pytest.mark.parametrize("method", ["forecast", "magcache"])
def test_the_step_cache_calibrates_and_then_skips_blocks(other, picture, tmp_path, method):
    options, calls = {"steps": 16, "cfg": 2.0, "profiles": tmp_path}, []
    full, _ = walked(other, picture, "w-8", **options)
    cached = replace(other, step_cache=StepCacheSettings(method, budget=10))
    first, result = walked(cached, picture, "w-8", **options)
    assert torch.equal(first, full) and "calibrate" in result.report.not_engaged[method]
    with other.use(["dit"], CPU) as loaded:
        block = loaded.nets["dit"].blocks[0]
    with block.register_forward_pre_hook(lambda *args: calls.append(args)):
        second, result = walked(cached, picture, "w-8", **options)
    assert len(calls) == result.computed_steps <= 10 and method in result.report.engaged
    fewer, _ = walked(other, picture, "w-8", **options | {"steps": result.computed_steps // 2})
    assert 0 < error(second, full) < error(fewer, full)


def test_the_adaptive_step_cache_skips_in_its_first_run(other, picture):
    options = {"steps": 16, "cfg": 2.0}
    full, _ = walked(other, picture, "w-8", **options)
    ours, result = walked(
        replace(other, step_cache=StepCacheSettings("adaptive", budget=10)), picture, "w-8", **options
    )
    fewer, _ = walked(other, picture, "w-8", **options | {"steps": 10})
    assert result.computed_steps == 10 and 0 < error(ours, full) < error(fewer, full)


def test_what_does_not_apply_to_streaming_is_reported_and_changes_nothing(model, picture, plain, tmp_path):
    asked = replace(accelerated(model, cfg_parallel="on", attention="sage"), step_cache=StepCacheSettings(budget=2))
    frames, result = walked(asked, picture, "lw-48", steps=9, negative="blur", profiles=tmp_path)
    assert torch.equal(frames, plain) and not list(tmp_path.iterdir())
    assert {"forecast", "CFG parallel", "sage attention", "negative, steps"} <= result.report.not_engaged.keys()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offload_is_exact(model, picture, device):
    options = {"refine": True, "device": device}
    fresh = replace(accelerated(model, offload_blocks=2, offload_text_encoder=True), prompts={})
    frames, result = walked(fresh, picture, **options)
    assert torch.equal(frames, walked(model, picture, **options)[0])
    roles = ("dit", "refiner", "text_encoder", "refiner_text_encoder")
    assert {f"{role} offload" for role in roles} <= result.report.engaged.keys()


def test_the_off_tier_runs_the_plain_scan(model, picture, plain):
    frames, result = walked(accelerated(model, tier="off"), picture, "lw-48")
    assert 0 < error(frames, plain) < 1e-4
    assert "fast GDN scans" in result.report.not_engaged and "merged GDN scan" not in result.report.engaged


def test_compiled_blocks_carry_their_state_and_keep_the_fast_scan(sana_streaming, picture, plain, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        compiling, "_compile", lambda function, *_: torch.compile(function, dynamic=False, backend=backend)
    )
    frames, result = walked(accelerated(open_model(sana_streaming), tier="max"), picture, "lw-48")
    torch.compiler.reset()
    assert graphs and error(frames, plain) < 1e-4
    assert {"compile", "merged GDN scan"} <= result.report.engaged.keys()
    assert "merged GDN scan" not in result.report.not_engaged and "fused QKV" in result.report.not_engaged


@pytest.mark.parametrize(
    ("setting", "scheme", "roles"),
    [
        ("quantize", "int8", ["dit", "refiner"]),
        ("quantize", "fp8_compute", ["dit", "refiner"]),
        ("quantize", "int4", ["dit", "refiner"]),
        ("quantize_text_encoder", "int8", ["text_encoder", "refiner_text_encoder", "refiner_connectors"]),
        ("quantize_vae", "int8", ["vae"]),
    ],
)
def test_quantization_reaches_its_parts_and_stays_close(sana_streaming, model, picture, setting, scheme, roles):
    quantized = accelerated(open_model(sana_streaming), **{setting: scheme})
    frames, result = walked(quantized, picture, refine=True)
    assert {name for name in result.report.engaged if "quantization" in name} == {f"{r} quantization" for r in roles}
    assert 0 < error(frames, walked(model, picture, refine=True)[0]) < (0.3 if scheme == "int4" else 0.1)
    if "dit" in roles:
        with quantized.use(["dit"], CPU) as loaded:
            block = loaded.nets["dit"].blocks[0]
        assert all(
            map(is_quantized, (block.attn.qkv, block.attn.k_proj_cam, block.mlp.point_conv.conv, block.mlp.t_conv))
        )
        assert not any(map(is_quantized, (block.attn.beta_proj, block.attn.gate_proj, block.mlp.depth_conv.conv)))


def test_a_remembered_prompt_loads_no_text_encoder_and_a_cut_one_always_says_so(sana_streaming, model, picture):
    expected, _ = walked(model, picture, refine=True)
    fresh = replace(open_model(sana_streaming), prompts=model.prompts)
    stages = set()
    frames, _ = walked(fresh, picture, refine=True, progress=lambda stage, *_: stages.add(stage))
    assert torch.equal(frames, expected) and "Loading SANA-WM DiT" in stages and "Gemma" not in str(stages)
    for _ in range(2):
        assert "too long" in walked(fresh, picture, prompt="on and " * 99)[1].describe()


def test_a_cancel_leaves_nothing_behind(model, picture, plain):
    def cancel(stage, done, total):
        if (stage, done) == ("Sampling", 7):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        walked(accelerated(model, offload_blocks=1), picture, "lw-48", progress=cancel)
    assert torch.equal(walked(model, picture, "lw-48")[0], plain)


def test_an_overflow_in_the_vae_is_an_error(sana_streaming, picture):
    model = open_model(sana_streaming)
    with model.use(["vae"], CPU) as loaded:
        loaded.nets["vae"].decoder.conv_out.conv.bias[0] = torch.inf
    with pytest.raises(KilnError, match="VAE gave NaN"):
        walked(model, picture)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"actions": "w-10"}, "at least 25"),
        ({"width": 80}, "multiple of 32"),
        ({"dialect": "diffusers"}, "dialect for the streaming mode"),
        ({"refine": True}, "without the SANA-WM refiner.*refiner_diffusers"),
        ({"vae_tile": 8}, "tile size"),
        ({"picture": Image.new("RGB", (2, 900))}, "2x900"),
    ],
)
def test_mistakes_are_refused_before_any_weights_load(picture, options, cause):
    model = open_model("tiny-sana-wm")
    with pytest.raises(KilnError, match=cause):
        planned(model, **{"picture": picture} | options)
    assert not any(component.loaded for component in model.components.values())


def test_another_family_is_named(picture):
    with pytest.raises(KilnError, match="tiny-anima is Anima, which takes no camera path"):
        planned(open_model("tiny-anima"), picture)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [("gemma3_12b/model.safetensors", "holds no .safetensors"), ("gemma3_12b/tokenizer.json", "No tokenizer folder")],
)
def test_half_a_refiner_stops_only_a_run_that_refines(sana_streaming, picture, plain, tmp_path, lost, cause):
    folder = shutil.copytree(sana_streaming, tmp_path / "release")
    (folder / lost).unlink()
    model = open_model(folder)
    model.check(["dit", "vae", "text_encoder"])
    assert torch.equal(walked(model, picture, "lw-48")[0], plain)
    with pytest.raises(KilnError, match=cause):
        planned(model, picture, refine=True)


def test_the_release_takes_gemma_from_a_file_and_lone_files_open(sana_streaming, picture, plain, tmp_path):
    folder = shutil.copytree(sana_streaming, tmp_path / "release", ignore=shutil.ignore_patterns("gemma-2*"))
    with pytest.raises(KilnError, match=r"without the Gemma-2.*gemma-2-2b-it.*--text-encoder"):
        planned(open_model(folder), picture)
    files = tiny_sana.single_files(tmp_path)
    for model in (open_model(folder, {"text_encoder": files["text_encoder"]}), open_model(files.pop("dit"), files)):
        assert torch.equal(walked(model, picture, "lw-48")[0], plain)


@pytest.mark.parametrize("writable", [True, False])
def test_the_pickle_is_converted_once_and_never_changed(sana_streaming, picture, tmp_path, monkeypatch, writable):
    def refuse(folder):
        raise KilnError(f"Cannot write {folder}")

    def snapshot():
        return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()}

    folder, ours, stages = shutil.copytree(sana_streaming, tmp_path / "release"), tmp_path / "ours", []
    (folder / folders.CONVERTED).unlink()
    if not writable:  # Permissions do not bind root.
        monkeypatch.setattr(folders, "require_writable", refuse)
    before = snapshot()
    with pytest.raises(KilnError, match="which convert it"):
        open_model(folder)
    target = open_model(folder, conversions=ours).spec("dit").checkpoint.path
    assert target.parent == (folder / "sana_dit" if writable else ours)
    assert {file: facts for file, facts in snapshot().items() if file != target} == before

    again = open_model(folder, conversions=ours, progress=lambda *call: stages.append(call))
    assert not stages and planned(again, picture).report.engaged["converted checkpoint"] == str(target)
