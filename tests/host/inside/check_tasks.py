"""Each task from files on disk, against the conditioning that the host's own nodes make of the same pictures."""

import json
import os
from dataclasses import replace
from pathlib import Path

import av
import pytest
import stand_ins
import torch
from PIL import Image
from stock_cases import build, seeded
from task_files import CAPTION, SIDE, pixels, train, watched, write_clip, write_picture

# isort: split
import comfy.sample
import comfy.supported_models
import comfy.utils
import node_helpers
from comfy_extras import nodes_audio, nodes_edit_model, nodes_flux, nodes_hunyuan, nodes_lt, nodes_qwen, nodes_wan
from pack.core.errors import KilnError
from pack.nodes.host.stock.model import StockModel

CASES = json.loads(Path(os.environ["STOCK_MODELS"]).read_text(encoding="utf-8"))
HAS_H3 = hasattr(comfy.supported_models, "MiniMaxH3")
VAES = {
    "Flux": (16, 8),
    "Flux2": (128, 16),
    "QwenImage": (16, 8, 4),
    "Krea2": (16, 8, 4),
    "WAN21_T2V": (16, 8, 4),
    "WAN21_I2V": (16, 8, 4),
    "WAN22_T2V": (48, 16, 4),
    "HunyuanVideo": (16, 8, 4),
    "HunyuanVideo15": (32, 16, 4),
    "LTXV": (128, 32, 8),
    "LTXAV": (128, 32, 8),
    "MiniMaxH3": (24, 16, 17),
}
SIZE = {"width": SIDE, "height": SIDE, "length": 9, "batch_size": 1}


@pytest.fixture(autouse=True)
def as_in_a_node():
    with torch.inference_mode():
        yield


def stock_model(case, file="model.safetensors", **companions):
    spec = CASES[case]
    patcher = build(spec)
    patcher.cached_patcher_init = None, (file,)
    clip = stand_ins.seeing_clip(spec["text"][-1], masked="attention_mask" in spec["options"])
    return StockModel(patcher, clip, stand_ins.vae(*VAES[spec["class"]]), **companions)


def text(stock):
    return stock.clip.encode_from_tokens_scheduled(stock.clip.tokenize(CAPTION))


def hosts_call(stock, conditioning, latent, **options):
    """What the host's sampler gives the model."""
    conditioning, samples = node_helpers.conditioning_set_values(conditioning, options), latent["samples"]
    arguments = 1, 1.0, "euler", "simple", conditioning, conditioning, samples
    with watched(stock.patcher) as calls:
        noise = comfy.sample.prepare_noise(samples, 0)
        comfy.sample.sample(stock.patcher, noise, *arguments, noise_mask=latent.get("noise_mask"), seed=0)
    return calls["sampling"][0]


def leaves(value, path=""):
    if isinstance(value, dict):
        return {key: leaf for name, item in value.items() for key, leaf in leaves(item, f"{path}/{name}").items()}
    if isinstance(value, list | tuple):
        return leaves(dict(enumerate(value)), path)
    return leaves(vars(value), path) if type(value).__module__.startswith("comfy") else {path: value}


def assert_same_conditioning(found, expected):
    found, expected = (leaves(call | {"x": call["x"].shape, "sigma": None}) for call in (found, expected))
    found, expected = ({path: leaf for path, leaf in each.items() if leaf is not None} for each in (found, expected))
    if len(found.get("/c_crossattn", ())) and "/latent_shapes/1/0" not in expected:
        found, expected = ({p: v for p, v in each.items() if "latent_shapes" not in p} for each in (found, expected))
    assert found.keys() == expected.keys()
    for path, value in expected.items():
        assert torch.allclose(found[path], value, atol=1e-6) if torch.is_tensor(value) else found[path] == value, path


def check(stock, folder, conditioning, latent, **settings):
    """Trains, and compares what the step and the preview gave the model with the host's."""
    with watched(stock.patcher) as calls:
        trained = train(stock, folder, **settings)
    step, expected = calls["training"][-1], hosts_call(stock, conditioning, latent, **stock.recipe.options)
    assert_same_conditioning(step, expected)
    assert_same_conditioning(calls["sampling"][-1], hosts_call(stock, conditioning, latent))
    if "noise_mask" in latent:
        streams = latent["samples"].unbind() if latent["samples"].is_nested else [latent["samples"]]
        ours, hosts = (
            comfy.utils.unpack_latents(call["x"], [each.shape for each in streams])[0] for call in (step, expected)
        )
        assert torch.allclose(ours[:, :, 0], hosts[:, :, 0], atol=1e-6), "the start frame is given without noise"
    lora = comfy.utils.load_torch_file(str(trained.run.lora))
    assert len(stock.with_lora(lora).patcher.patches) == len(lora) // 3
    assert any(value.any() for key, value in lora.items() if "lora_up" in key)
    return trained


def preview_of(trained):
    return [event for event in trained.run.events() if event["event"] == "preview"][-1]


def reference_latents(stock, references):
    conditioning = text(stock)
    for image in references:
        (conditioning,) = nodes_edit_model.ReferenceLatent.execute(conditioning, {"samples": stock.vae.encode(image)})
    return conditioning


def qwen_edit(stock, references):
    return nodes_qwen.TextEncodeQwenImageEdit.execute(stock.clip, CAPTION, stock.vae, *references)[0]


def qwen_edit_plus(stock, references):
    return nodes_qwen.TextEncodeQwenImageEditPlus.execute(stock.clip, CAPTION, stock.vae, *references)[0]


def at_time_zero(stock, references):
    method = nodes_flux.FluxKontextMultiReferenceLatentMethod
    return method.execute(qwen_edit_plus(stock, references), "index_timestep_zero")[0]


def write_pair(folder, references):
    write_picture(folder / "data/a.png", pixels(0), CAPTION)
    for number, image in enumerate(references):
        write_picture(folder / f"data/references/a_{number}.png", image)


@pytest.mark.parametrize(
    ("case", "file", "count", "nodes"),
    [
        ("Flux", "flux1-dev-kontext_fp8_scaled", 1, reference_latents),
        ("Flux2 Klein", "flux-2-klein-base-4b", 2, reference_latents),
        ("Qwen-Image", "qwen_image_edit_fp8_e4m3fn", 1, qwen_edit),
        ("Qwen-Image", "qwen_image_edit_2509_fp8_e4m3fn", 2, qwen_edit_plus),
        ("Qwen-Image 2511, reference", "qwen_image_edit_2511_bf16", 1, at_time_zero),
        ("Krea 2", "krea2_raw_bf16", 1, at_time_zero),
    ],
)
def test_edits(tmp_path, case, file, count, nodes):
    stock, references = stock_model(case, f"{file}.safetensors"), [pixels(1 + number) for number in range(count)]
    if nodes is not reference_latents:  # These nodes enlarge a reference to a megapixel.
        stock = replace(stock, vae=stand_ins.vae(16, 32, 4))
    write_pair(tmp_path, references)
    trained = check(stock, tmp_path, nodes(stock, references), {"samples": stock.vae.encode(pixels(0)) * 0})
    assert Image.open(trained.run.folder / preview_of(trained)["file"]).size == ((count + 1) * SIDE, SIDE)


@pytest.mark.parametrize(("case", "seen_by_text"), [("Flux2 Klein", False), ("Qwen-Image", True)])
def test_another_reference_is_encoded_again(tmp_path, case, seen_by_text):
    stock = stock_model(case)
    stock = replace(stock, vae=stand_ins.vae(16, 32, 4)) if seen_by_text else stock
    found = []
    for seed in (1, 2):
        write_pair(tmp_path, [pixels(seed)])
        found += train(stock, tmp_path, run=f"run {seed}", preview_prompts=()).cache.entries
    before, after = found
    assert before.latents == after.latents and (before.texts != after.texts) == seen_by_text
    assert (before.starts != after.starts) != seen_by_text


def wan(stock, start):
    seen = stock.clip_vision and stock.clip_vision.encode_image(start, crop=False)
    node = nodes_wan.WanImageToVideo
    return node.execute(text(stock), [], stock.vae, **SIZE, start_image=start, clip_vision_output=seen).args[::2]


def wan_5b(stock, start):
    return text(stock), nodes_wan.Wan22ImageToVideoLatent.execute(stock.vae, **SIZE, start_image=start)[0]


def ltx(stock, start):
    return nodes_lt.LTXVImgToVideo.execute(text(stock), [], start, stock.vae, **SIZE, strength=1.0).args[::2]


def hunyuan15(stock, start):
    seen, node = stock.clip_vision.encode_image(start), nodes_hunyuan.HunyuanVideo15ImageToVideo
    return node.execute(text(stock), [], stock.vae, **SIZE, start_image=start, clip_vision_output=seen).args[::2]


def hunyuan(stock, start):
    seen = stock.clip_vision.encode_image(start, crop=False)
    (prompt,) = nodes_hunyuan.TextEncodeHunyuanVideo_ImageToVideo.execute(stock.clip, seen, CAPTION, 2)
    node = nodes_hunyuan.HunyuanImageToVideo
    return node.execute(prompt, stock.vae, **SIZE, guidance_type="v2 (replace)", start_image=start).args


@pytest.mark.parametrize(
    ("case", "vision_width", "nodes"),
    [
        ("Wan 2.1 i2v", 1280, wan),
        ("Wan 2.2 14B i2v", 0, wan),
        ("Wan 2.2 5B i2v", 0, wan_5b),
        ("LTX-Video i2v", 0, ltx),
        ("HunyuanVideo 1.5 i2v", 8, hunyuan15),
        ("HunyuanVideo 1", 8, hunyuan),
    ],
)
def test_image_to_video(tmp_path, case, vision_width, nodes):
    vision = stand_ins.clip_vision(vision_width, projected=nodes is hunyuan) if vision_width else None
    stock, clip = stock_model(case, "i2v.safetensors", clip_vision=vision), pixels(0, 9)
    write_clip(tmp_path / "data/a.mkv", clip, stock.media.fps)
    trained = check(stock, tmp_path, *nodes(stock, clip[:1]), frames=9, task="image-to-video")
    assert Image.open(trained.run.folder / preview_of(trained)["file"]).n_frames > 1


def test_a_missing_clip_vision_is_named_before_anything_is_encoded(tmp_path):
    with pytest.raises(KilnError, match="connect clip_vision"):
        train(stock_model("Wan 2.1 i2v"), tmp_path, task="image-to-video")
    assert not (tmp_path / "cache").exists()


SOUND_MODELS = ["LTX-2 AV", *["MiniMax H3"] * HAS_H3]


def with_sound(case, monkeypatch):
    """The model, and the shortest clip length that has a few latent frames."""
    if case == "MiniMax H3":
        return stock_model(case, audio_vae=stand_ins.h3_audio_vae(monkeypatch)), 22
    return stock_model(case, audio_vae=stand_ins.ltx_audio_vae()), 9


@pytest.mark.parametrize("case", SOUND_MODELS)
def test_image_to_video_with_sound(tmp_path, monkeypatch, case):
    stock, frames = with_sound(case, monkeypatch)
    clip, fps, rate = pixels(0, frames), stock.media.fps, stock.media.sound_rate
    samples = torch.rand(2, round(frames / fps * rate), generator=seeded(0)) - 0.5
    write_clip(tmp_path / "data/a.mkv", clip, fps, samples.numpy(), rate)
    if case == "MiniMax H3":
        from comfy_extras.nodes_minimax_h3 import MiniMaxH3ImageToVideo

        conditioning, latent = MiniMaxH3ImageToVideo.execute(
            stock.clip, stock.vae, CAPTION, SIDE, SIDE, frames, clip[:1]
        ).args
    else:
        from comfy_extras.nodes_lt_audio import LTXVEmptyLatentAudio

        conditioning, latent = ltx(stock, clip[:1])
        (silence,) = LTXVEmptyLatentAudio.execute(frames, fps, 1, stock.audio_vae)
        (latent,) = nodes_lt.LTXVConcatAVLatent.execute(latent, silence)
    trained = check(stock, tmp_path, conditioning, latent, frames=frames, task="image-to-video")

    # VAE Encode Audio would crop both ends of any other length.
    whole = torch.nn.functional.pad(samples, (0, -samples.shape[1] % stock.audio_vae.downscale_ratio))
    (hosts,) = nodes_audio.VAEEncodeAudio.execute(stock.audio_vae, {"waveform": whole[None], "sample_rate": rate})
    ours = trained.cache.store.read(trained.cache.entries[0].sounds[0])["sound"]
    assert ours.shape == latent["samples"].unbind()[1].shape[1:]
    assert torch.allclose(ours, hosts["samples"][0][tuple(map(slice, ours.shape))], atol=1e-4)
    with av.open(trained.run.folder / preview_of(trained)["with_sound"]) as file:
        heard = list(file.decode(audio=0))
    assert sum(frame.samples / frame.sample_rate for frame in heard) == pytest.approx(frames / fps, abs=0.1)
    assert any(frame.to_ndarray().any() for frame in heard)


@pytest.mark.parametrize("case", SOUND_MODELS)
@pytest.mark.parametrize("item", ["still", "no track", "silent track", "sound"])
def test_only_a_clip_with_sound_has_a_loss_for_sound(tmp_path, monkeypatch, case, item):
    from pack.nodes.host.stock.network import StockNetwork

    stock, frames = with_sound(case, monkeypatch)
    samples = (torch.rand(2, 48_000, generator=seeded(0)) - 0.5).numpy() * (item == "sound")
    if item == "still":
        write_picture(tmp_path / "data/a.png", pixels(0), CAPTION)
    else:
        track = (samples, 48_000) if item != "no track" else ()
        write_clip(tmp_path / "data/a.mkv", pixels(0, frames), stock.media.fps, *track)
    errors, predict = [], StockNetwork.prediction_error
    monkeypatch.setattr(StockNetwork, "prediction_error", lambda *given: errors.append(predict(*given)) or errors[-1])
    trained = train(stock, tmp_path, frames)
    assert errors and all((error.sound is not None) == (item == "sound") for error in errors)
    assert ("only the picture is trained: a.mkv" in str(trained.cache.notes)) == ("track" in item)


@pytest.mark.parametrize("case", SOUND_MODELS)
def test_output_preservation_holds_the_sound_too(tmp_path, monkeypatch, case):
    from pack.core.pipeline.training import train_lora
    from pack.nodes.host.stock.network import StockNetwork
    from task_files import brief, data_in, trainable

    stock, frames = with_sound(case, monkeypatch)
    samples = (torch.rand(2, 48_000, generator=seeded(0)) - 0.5).numpy()
    write_clip(tmp_path / "data/a.mkv", pixels(0, frames), stock.media.fps, samples, 48_000)
    errors, predict = [], StockNetwork.prediction_error
    monkeypatch.setattr(StockNetwork, "prediction_error", lambda *given: errors.append(predict(*given)) or errors[-1])
    data = data_in(tmp_path, stock, frames=frames, trigger_word="circle", class_word="square")
    settings = brief(steps=2, learning_rate=0.01, preview_prompts=())
    events = train_lora(trainable(stock), data, settings, tmp_path / "run").run.events()
    picture, sound = ((own - base).square().mean().item() for base, own in zip(*errors[-2:], strict=True))
    fresh, trained = (event["preservation_loss"] for event in events if event["event"] == "step")
    assert errors[-1].sound.numel() > 1 and fresh < 1e-10 < sound
    assert trained == pytest.approx(picture + sound, rel=1e-5)


if HAS_H3:

    def test_sound_with_its_own_shift_has_the_networks_own_error(monkeypatch):
        from comfy.ldm.minimax.model import time_shift_sigma
        from pack.nodes.host.stock import conditioning, objective

        stock, generator = stock_model("MiniMax H3"), seeded(0)
        model, seen, forward = stock.patcher.model, [], stock.net._forward
        streams, noises = (
            [torch.randn(1, *s, generator=generator) for s in CASES["MiniMax H3"]["latent"]] for _ in "ab"
        )
        monkeypatch.setattr(
            stock.net, "_forward", lambda x, *a, **k: seen.append((x[1], *forward(x, *a, **k))) or list(seen[0][1:])
        )
        row = objective.noised_row(
            model, streams, noises, torch.tensor([0.8]), conditioning.to_entry(text(stock), ""), {}
        )
        error = objective.stream_errors(model, row, objective.denoiser(model, [row], {})())[1]
        ((given, _, velocity),) = seen
        assert torch.allclose(given, torch.lerp(streams[1], noises[1], time_shift_sigma(0.8, 12.0, 3.0)), atol=1e-5)
        assert torch.allclose(error, velocity - (noises[1] - streams[1]), atol=1e-4)
