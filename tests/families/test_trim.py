"""Our HunyuanVideo 1.5 forward against stock diffusers', on the same weights."""

import copy
from dataclasses import replace

import pytest
import torch
from kit import CPU
from torch.nn import functional

from framekiln.core.families.hunyuan15 import trim
from framekiln.core.families.hunyuan15.attention import patch_attention
from framekiln.core.families.hunyuan15.family import Hunyuan15
from framekiln.core.model.base import Loaded
from framekiln.core.report import Report

VIDEO_TOKENS = 2 * 3 * 4


@pytest.fixture(scope="module", params=[False, True], ids=["flow", "meanflow"])
def nets(request):
    from diffusers import HunyuanVideo15Transformer3DModel
    from peft import LoraConfig, inject_adapter_in_model

    torch.manual_seed(0)
    widths = {"text_embed_dim": 12, "text_embed_2_dim": 8, "image_embed_dim": 6, "attention_head_dim": 16}
    stock = HunyuanVideo15Transformer3DModel(
        9, 4, 2, num_layers=2, rope_axes_dim=(4, 6, 6), use_meanflow=request.param, **widths
    )
    inject_adapter_in_model(LoraConfig(r=2, target_modules=Hunyuan15.lora_layers, init_lora_weights=False), stock)
    ours = copy.deepcopy(stock)
    for block in ours.transformer_blocks:
        patch_attention(block.attn)
    return stock, ours


def case(seed):
    """Padding on the right, the left or scattered; equal or mixed rows; with and without glyphs and an image."""
    generator = torch.Generator().manual_seed(seed)
    batch = 1 + seed % 3

    def mask(length, least):
        rows = torch.arange(length) < torch.randint(least, length - 1, (batch, 1), generator=generator)
        rows = [rows, rows.flip(1), rows[:, torch.randperm(length, generator=generator)]][seed // 3 % 3]
        return rows[:1].expand(batch, -1).long() if seed % 5 == 0 else rows.long()

    def tokens(*shape):
        return torch.randn(batch, *shape, generator=generator)

    streams = trim.Streams(
        tokens(11, 12), mask(11, 1), tokens(7, 8), mask(7, 0) * (seed % 4 > 0), tokens(5, 6) * (seed % 2)
    )
    return tokens(4, 2, 3, 4), torch.rand(batch, generator=generator), streams, tokens(4, 1, 3, 4) if seed % 2 else None


def run_stock(net, latent, sigma, streams, start):
    extra = torch.zeros(len(latent), 5, *latent.shape[2:])
    if start is not None:
        extra[:, :4, :1], extra[:, 4, 0] = start, 1
    target = sigma / 2 * 1000 if net.config.use_meanflow else None
    context = (streams.text, streams.text_mask, target, streams.glyphs, streams.glyph_mask, streams.image)
    return net(torch.cat([latent, extra], dim=1), sigma * 1000, *context).sample


def run_ours(net, latent, sigma, streams, start, report=None, **settings):
    denoiser = Hunyuan15.denoiser(Loaded({"dit": net}, CPU, torch.float32), report or Report(), **settings)
    return denoiser(latent, sigma, denoiser.prepare_streams(streams, start), next_sigma=sigma / 2)


def gradients(net, output):
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    return torch.autograd.grad(output.square().mean(), trained, allow_unused=True, materialize_grads=True)


def close(ours, stock):
    torch.testing.assert_close(ours, stock, atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(18))
def test_outputs_and_lora_gradients_equal_stock(nets, seed):
    stock, ours = nets
    expected, plain = run_stock(stock, *case(seed)), run_ours(ours, *case(seed))
    close(plain, expected)
    close(run_ours(ours, *case(seed), reference=True), expected)
    close(plain_gradients := gradients(ours, plain), gradients(stock, expected))
    assert max(gradient.abs().max() for gradient in plain_gradients) > 1e-3
    recomputed = gradients(ours, run_ours(ours, *case(seed), checkpointing=True))
    assert all(map(torch.equal, recomputed, plain_gradients))


@pytest.fixture
def attention_calls(monkeypatch):
    calls, real = [], functional.scaled_dot_product_attention

    def spy(query, key, value, attn_mask=None, **settings):
        calls.append((key.shape[2], None if attn_mask is None else tuple(attn_mask.shape)))
        return real(query, key, value, attn_mask, **settings)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", spy)
    return calls


def test_equal_rows_run_unmasked_on_their_valid_tokens_alone(nets, attention_calls):
    latent, sigma, streams, start = case(20)
    run_ours(nets[1], latent, sigma, streams, start)
    text = int(streams.text_mask[0].sum())
    assert set(attention_calls) == {(text, None), (VIDEO_TOKENS + text, None)}


@pytest.mark.parametrize("reference", [False, True])
def test_no_mask_has_a_query_axis(nets, attention_calls, reference):
    run_ours(nets[1], *case(11), reference=reference)
    assert attention_calls and all(shape[-2] == 1 for _, shape in attention_calls)


@pytest.mark.parametrize("fault", ["a prompt has no tokens", "the glyph mask is not a 0 or 1", "midway"])
def test_doubt_takes_the_untouched_inputs_down_the_masked_path(nets, fault, monkeypatch, attention_calls):
    latent, sigma, streams, start = case(7)
    if fault.startswith("a prompt"):
        streams = replace(streams, text_mask=streams.text_mask * torch.tensor([[1], [0]]))
    elif "mask" in fault:
        streams = replace(streams, glyph_mask=streams.glyph_mask * 2)
    else:
        real = trim._used_columns
        monkeypatch.setattr(
            trim, "_used_columns", lambda name, *rest: real(name, *rest) if name == "text" else {}["midway"]
        )
    before, report = copy.deepcopy(streams), Report()
    output = run_ours(nets[1], latent, sigma, streams, start, report)
    assert attention_calls[-1][0] == VIDEO_TOKENS + streams.length
    assert fault in report.not_engaged["trim"] and "trim" not in report.engaged
    assert all(map(torch.equal, vars(before).values(), vars(streams).values()))
    close(output, run_stock(nets[0], latent, sigma, streams, start))


def test_nothing_outlives_a_forward_that_fails(nets):
    stock, ours = nets
    with ours.transformer_blocks[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        run_ours(ours, *case(0))
    close(run_ours(ours, *case(11)), run_stock(stock, *case(11)))


def test_a_backward_pass_is_not_disturbed_by_a_later_forward(nets):
    ours = nets[1]
    expected = gradients(ours, run_ours(ours, *case(11)))
    masked = run_ours(ours, *case(11), checkpointing=True)
    run_ours(ours, *case(0), checkpointing=True)
    assert all(map(torch.equal, gradients(ours, masked), expected))
