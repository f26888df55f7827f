import runpy
from dataclasses import replace

import pytest
import tiny_sana
import torch
from oracles import REPO

from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.families.sana_wm.bidirectional import Bidirectional
from framekiln.core.families.sana_wm.decoding import CausalDecoder
from framekiln.core.families.sana_wm.denoiser import Dit
from framekiln.core.families.sana_wm.footprint import decoder_state, dit_at_work
from framekiln.core.families.sana_wm.streaming import Stream, stream_latents
from framekiln.core.model.memory import GB
from framekiln.core.report import Report
from framekiln.core.settings.accel import AccelSettings
from framekiln.core.world import memory
from framekiln.core.world.text import encode_for_refiner, encode_prompts
from framekiln.core.world.walk import walk

from .sana_loading import make_shot, planned

CPU = torch.device("cpu")
HARNESS = runpy.run_path(str(REPO / "benchmarks" / "harness.py"))


@pytest.fixture(scope="module")
def wider(tmp_path_factory, sana_diffusers):
    """Real heads and the real share of softmax blocks, and a VAE whose needs are of the DiT's order."""
    folder = tmp_path_factory.mktemp("wider")
    for name in ("text_encoder", "tokenizer", "refiner"):
        (folder / name).symlink_to(sana_diffusers / name)
    sizes = {"num_layers": 4, "softmax_every_n": 4, "hidden_size": 224, "linear_head_dim": 112}
    tiny_sana.dit(**sizes).save_pretrained(folder / "transformer")
    tiny_sana.vae(causal=False, decoder_block_out_channels=(32, 64, 128)).save_pretrained(folder / "vae")
    return folder


@pytest.mark.parametrize(
    ("actions", "options"),
    [
        ("w-72", {"mode": "streaming", "width": 64, "height": 1024}),
        ("w-48", {"mode": "streaming", "width": 96, "height": 1280}),
        ("w-24", {"mode": "streaming", "width": 128, "height": 1152, "refine": True}),
        ("w-16", {"steps": 1, "width": 64, "height": 1280}),
        ("w-32", {"steps": 1, "width": 96, "height": 1024}),
        ("w-32", {"steps": 1, "width": 96, "height": 2048, "vae_tile": 1024}),
    ],
)
def test_the_estimate_is_within_a_fifth_of_the_measured_peak(wider, picture, actions, options):
    """Weights are left out on both sides: they are counted exactly, and would flatter the rest.

    Frames are tall because PyTorch's CPU convolution unfolds a short input 27 times over, as it does at no real size.
    """
    plan = planned(open_model(wider), picture.resize((16, 128)), actions, device=HARNESS["DEVICE"], **options)
    for encode in (encode_prompts, encode_for_refiner)[: 1 + plan.workload.refine]:
        encode(plan, lambda *_: None)
    with plan.model.use([*plan.workload.denoisers, "vae"], plan.device):
        pass
    phases = memory.estimate(plan.model, plan.workload, plan.device).values()
    on_cpu = plan.device == CPU  # Elsewhere the weights come to the device within the measured call.
    expected = max(phase.total - phase.weights * on_cpu for phase in phases)
    measured = HARNESS["peak_bytes"](lambda: walk(plan, lambda frames: None))
    assert expected == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize(
    "options", [{"mode": "streaming", "width": 384}, {"mode": "bidirectional", "width": 256, "steps": 1}]
)
def test_so_is_the_dit_s_share_which_the_vae_s_hides_above(wider, picture, options):
    model, device = open_model(wider), HARNESS["DEVICE"]
    with model.use(["dit", "vae", "text_encoder"], device, precision="fp32") as loaded:
        shot = make_shot(loaded, picture, "w-48", height=256, **options)
        streaming = shot.settings.streaming
        measured = HARNESS["peak_bytes"](
            lambda: (
                list(stream_latents(loaded, shot, Report()))
                if streaming
                else Bidirectional(loaded, shot, Report()).run()
            )
        )
    latent = (tiny_sana.CHANNELS, 4 if streaming else 7, *shot.start.latent.shape[3:])
    footprint = model.family.footprint(model.spec("dit"), latent, True, device, torch.float32)
    expected = dit_at_work(footprint.stream * (1 if streaming else 2), 4, streaming=streaming)
    expected += len(loaded.nets["dit"].blocks) * footprint.kept_per_block * 4 * streaming
    assert expected == pytest.approx(measured, rel=0.2)


def test_the_carried_state_is_counted_to_the_byte(sana_streaming, streamed, picture):
    model, shot = open_model(sana_streaming), make_shot(streamed, picture, "w-72")
    walk = Stream(Dit(streamed, [shot.prompt], shot.settings.switches), shot.start.track(shot.camera))
    decoder = CausalDecoder(streamed.nets["vae"].decoder)
    for frames in (4, 3, 3):
        decoder(walk.advance(torch.randn(1, tiny_sana.CHANNELS, frames, 2, 3)))
    footprint = model.family.footprint(model.spec("dit"), (8, 4, 2, 3), True, CPU, torch.float32)
    normaliser = tiny_sana.DIT_CONFIG["hidden_size"] * 4
    assert 2 * footprint.kept_per_block * 4 + normaliser == walk.nbytes
    assert decoder_state(model.spec("vae"), 6, 4) == decoder.nbytes


def test_a_preset_offloads_no_more_than_it_must_or_says_what_to_change(wider, picture, monkeypatch):
    model = replace(open_model(wider), accel=AccelSettings(memory="8GB"))
    workload = planned(model, picture, mode="streaming").workload

    def needs(blocks):
        offloaded = replace(model, accel=AccelSettings(offload_blocks=blocks))
        return memory.estimate(offloaded, workload, CPU)["stream"].total

    assert needs(4) < needs(3) < needs(0)
    for limit, blocks in ((needs(0), 0), (needs(3), 3), (needs(4), 4)):
        monkeypatch.setattr(memory, "budget", lambda *_, limit=limit: limit)
        assert planned(model, picture, mode="streaming").model.accel.offload_blocks == blocks
    with pytest.raises(KilnError, match="8GB leaves: turn refine off, or lower the resolution"):
        planned(model, picture, mode="streaming", refine=True, width=256)
    report = planned(replace(model, accel=AccelSettings()), picture, mode="streaming", width=256).report
    assert any("lower the resolution" in note for note in report.notes)


def test_a_long_video_is_decoded_in_the_largest_tile_that_fits(wider, picture):
    model = replace(open_model(wider), accel=AccelSettings(memory="8GB"))
    plan = planned(model, picture, "w-400", width=1280, height=704, cfg=1)
    larger = replace(plan.workload, vae_tile=memory._TILES[memory._TILES.index(plan.workload.vae_tile) - 1])
    assert memory.estimate(model, plan.workload, CPU)["VAE"].total <= 7 * GB
    assert memory.estimate(model, larger, CPU)["VAE"].total > 7 * GB
