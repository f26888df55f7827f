import math
from dataclasses import replace

import pytest
import tiny_sana
import torch

from framekiln.core.families.opening import open_model
from framekiln.core.families.sana_wm import refiner
from framekiln.core.families.sana_wm.bidirectional import Bidirectional
from framekiln.core.families.sana_wm.decoding import CausalDecoder, decode_chunks
from framekiln.core.families.sana_wm.parts.roles import REFINER_TEXT_ROLES
from framekiln.core.families.sana_wm.prompt import MAX_TOKENS, encode_negative, encode_prompt
from framekiln.core.report import Report
from framekiln.core.settings.sana_wm import DIALECTS, FPS, chunks

from .sana_loading import FOV, NEGATIVE, PROMPT, make_shot, only, walked

ROUNDING = {"atol": 2e-4, "rtol": 1e-4}
ACTIONS = "w-9,lw-8,id-7"


@pytest.fixture(scope="module")
def pipeline(sana_diffusers):
    from diffusers import SanaWMPipeline

    pipeline = SanaWMPipeline.from_pretrained(sana_diffusers)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def theirs(pipeline, picture, settings):
    focal = picture.width / 2 / math.tan(math.radians(FOV) / 2)
    return pipeline(
        picture,
        PROMPT,
        negative_prompt=NEGATIVE,
        action=ACTIONS,
        intrinsics=[focal, focal, picture.width / 2, picture.height / 2],
        width=settings.width,
        height=settings.height,
        num_inference_steps=settings.steps,
        guidance_scale=settings.cfg,
        generator=torch.Generator().manual_seed(settings.seed),
    )


@pytest.mark.parametrize("cfg", [1.0, 5.0])
def test_bidirectional_video_matches_the_pipeline(sana_diffusers, whole, pipeline, picture, cfg, monkeypatch):
    """Both sides without diffusers' cast to bf16, whose rounding would hide a small mistake."""
    dialects = DIALECTS["bidirectional"]
    monkeypatch.setitem(dialects, "diffusers", replace(dialects["diffusers"], bf16_softmax=False))
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor)
    shot, report = make_shot(whole, picture, ACTIONS, mode="bidirectional", steps=4, cfg=cfg), Report()
    latent = Bidirectional(only(whole, "dit"), shot, report).run()
    expected = theirs(pipeline, picture, shot.settings)
    torch.testing.assert_close(latent, expected.latent, **ROUNDING)
    frames, _ = walked(open_model(sana_diffusers), picture, ACTIONS, negative=NEGATIVE, steps=4, cfg=cfg)
    torch.testing.assert_close(frames, torch.tensor(expected.frames), **ROUNDING)
    assert "merged GDN scan" in report.engaged and "Triton GDN kernels" in report.not_engaged


def test_bidirectional_video_matches_the_untouched_pipeline_to_bf16_rounding(whole, pipeline, picture):
    shot = make_shot(whole, picture, ACTIONS, mode="bidirectional", steps=4)
    latent, expected = Bidirectional(whole, shot, Report()).run(), theirs(pipeline, picture, shot.settings).latent
    assert (latent - expected).norm() / expected.norm() < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("text", ["", PROMPT, "far too long " * 60])
def test_text_matches_the_pipeline(whole, pipeline, text):
    from diffusers.pipelines.sana_wm.pipeline_sana_wm import DEFAULT_CHI_PROMPT

    report = Report()
    with torch.no_grad():
        wanted, mask, unwanted, negative_mask = pipeline.encode_prompt(text, text, chi_prompt=DEFAULT_CHI_PROMPT)
    torch.testing.assert_close(encode_prompt(whole, text, report), wanted[0, 0, mask[0].bool()], **ROUNDING)
    torch.testing.assert_close(
        encode_negative(whole, text, report), unwanted[0, 0, negative_mask[0].bool()], **ROUNDING
    )
    assert len(report.notes) == (2 if len(text) > MAX_TOKENS else 0)


@pytest.mark.parametrize("sizes", [(4, 3, 3), (1, 1, 2, 1), (5,)])
def test_chunked_decode_matches_the_whole_decode(streamed, sizes):
    stock, latent = tiny_sana.vae(causal=True), torch.randn(1, tiny_sana.CHANNELS, sum(sizes), 2, 3)
    raw = latent * stock.latents_std.view(-1, 1, 1, 1) + stock.latents_mean.view(-1, 1, 1, 1)
    expected = stock.decode(raw).sample
    decoder = CausalDecoder(streamed.nets["vae"].decoder)
    torch.testing.assert_close(torch.cat([decoder(piece) for piece in raw.split(sizes, 2)], 2), expected, **ROUNDING)

    pieces = list(decode_chunks(only(streamed, "vae"), latent.split(sizes, dim=2), Report()))
    assert [len(piece) for piece in pieces] == [8 * sizes[0] - 7, *(8 * size for size in sizes[1:])]
    frames = (expected[0].permute(1, 2, 3, 0) / 2 + 0.5).clamp(0, 1)
    torch.testing.assert_close(torch.cat(pieces), frames, **ROUNDING)


def test_refiner_matches_diffusers_past_its_window(streamed):
    from diffusers import FlowMatchEulerDiscreteScheduler, SanaWMLTX2Refiner

    parts = (tiny_sana.refiner_dit(), tiny_sana.connectors(), tiny_sana.tokenizer(), tiny_sana.gemma3())
    stock = SanaWMLTX2Refiner(*parts, FlowMatchEulerDiscreteScheduler())
    stock.set_progress_bar_config(disable=True)
    latent, seed = torch.randn(1, tiny_sana.CHANNELS, refiner.HISTORY + 8, 2, 3), 5
    generator = torch.Generator().manual_seed(seed ^ refiner.SEED_OFFSET)
    expected = stock(latent, PROMPT, fps=FPS, generator=generator, output_type="latent")

    prompt = refiner.encode_refiner_prompt(only(streamed, *REFINER_TEXT_ROLES), f" {PROMPT}\n")
    for pieces in ([latent], [latent[:, :, span] for span in chunks(latent.shape[2])]):
        refined = list(refiner.refine(only(streamed, "refiner"), pieces, prompt, seed, Report()))
        assert [piece.shape for piece in refined] == [piece.shape for piece in pieces]
        torch.testing.assert_close(torch.cat(refined, dim=2), expected, **ROUNDING)
