import copy
import random

import numpy as np
import pytest
import torch
from kit import CPU

from framekiln.core.demo import shapes
from framekiln.core.families.anima import still
from framekiln.core.families.hunyuan15 import along_time
from framekiln.core.families.hunyuan15.vae_layers import lean_norms
from framekiln.core.families.opening import open_model
from framekiln.core.model import convolutions, vae
from framekiln.core.report import Report
from framekiln.core.sample.measure import psnr
from framekiln.core.settings.model import VaeOptions
from framekiln.core.weights.quantized import set_quantized_weight, to_8_bits


def scene(model, side):
    frames = shapes.clip(random.Random(0), "blue", "circle", "left", model.defaults.frames, side)
    return vae.to_signed(torch.from_numpy(np.array(frames)))


@torch.no_grad()
def test_2d_kernels_equal_diffusers_3d_ones():
    from diffusers import AutoencoderKLQwenImage

    torch.manual_seed(0)
    net, pixels = AutoencoderKLQwenImage(base_dim=8), torch.rand(1, 3, 40, 24) * 2 - 1
    latent = net.encode(pixels.unsqueeze(2)).latent_dist.mode()
    torch.testing.assert_close(still.encode(net, pixels), latent[:, :, 0])
    torch.testing.assert_close(still.decode(net, latent[:, :, 0]).clamp(-1, 1), net.decode(latent).sample[:, :, 0])


@pytest.mark.parametrize("tile", [4, 5, 7, 100])
def test_tiles_cover_everything_with_weights_that_sum_to_one(tile):
    x, seen = torch.rand(1, 2, 3, 13, 6), []

    def enlarge(piece):
        seen.append(max(piece.shape[-2:]))
        return piece.repeat_interleave(2, -1).repeat_interleave(2, -2)

    tiled = vae._tiled(enlarge, x, tile, 1, 2)
    assert max(seen) == min(tile, 13)
    torch.testing.assert_close(tiled, enlarge(x))


@pytest.mark.parametrize("name", ["tiny-anima", "tiny-hunyuan15"])
def test_tiled_coding_is_close_to_whole_coding(name):
    model = open_model(name)
    with model.use(["vae"], CPU) as loaded:
        whole, tiled = (
            vae.decode(model, loaded, vae.encode(model, loaded, scene(model, 96), options), options)
            for options in (VaeOptions(tile=0), VaeOptions(tile=64))
        )
    assert 25 < psnr(tiled, whole) < 100


@pytest.fixture(scope="module")
def deep():
    """With residual blocks, and in fp64, as in fp32 a convolution's rounding depends on its length."""
    from diffusers import AutoencoderKLHunyuanVideo15

    torch.manual_seed(0)
    net = AutoencoderKLHunyuanVideo15(latent_channels=4, block_out_channels=(8, 16, 16, 32, 32), layers_per_block=1)
    for name, parameter in net.named_parameters():
        if name.endswith("gamma"):
            parameter.data.uniform_(0.5, 1.5)
    return net.double().requires_grad_(False)


@pytest.mark.parametrize(("frames", "piece"), [(1, 1), (13, 1), (17, 2), (13, 3)])
def test_pieces_along_time_equal_diffusers_whole_pass(deep, monkeypatch, frames, piece):
    monkeypatch.setattr(along_time, "PIXELS_AT_ONCE", piece * 4 * 32 * 16)
    pixels, seen = torch.rand(1, 3, frames, 32, 16, dtype=torch.float64) * 2 - 1, []
    latent = deep.encode(pixels).latent_dist.mode()
    with (
        deep.encoder.conv_in.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[2])),
        deep.decoder.conv_out.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[2])),
    ):
        ours = along_time.encode(deep.encoder, pixels), along_time.decode(deep.decoder, latent)
    assert max(seen) <= 4 * piece and sum(seen) == 2 * frames
    torch.testing.assert_close(ours, (latent, deep.decode(latent).sample), atol=1e-10, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_lean_norm_rounds_as_diffusers_does_even_where_squares_overflow(deep, dtype):
    norm = copy.deepcopy(deep.decoder.norm_out).to(dtype)
    x = (torch.randn(1, 8, 3, 16, 16) * 1e4).to(dtype)
    x[..., 0] = 0
    with lean_norms(norm):
        ours = norm(x)
    assert torch.equal(ours, norm(x))


def test_a_failure_leaves_no_state_in_the_vae(deep):
    with deep.decoder.conv_out.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        along_time.decode(deep.decoder, torch.ones(1, 4, 2, 1, 1, dtype=torch.float64), shortest=True)
    assert not any("forward" in vars(layer) for layer in deep.modules())


@pytest.mark.parametrize(
    ("release", "cudnn", "avoided"),
    [
        ("2.8.0+cu128", 91002, False),
        ("2.9.0+cu128", 91002, True),
        ("2.9.0+cu130", 91600, True),
        ("2.9.1+cu130", 91300, True),
        ("2.9.1+cu130", 91500, False),
        ("2.10.0+cu128", 91002, True),
        ("2.11.0+cu130", 91900, False),
        ("2.9.0", 90701, False),
    ],
)
def test_which_releases_keep_conv3d_from_cudnn(release, cudnn, avoided):
    assert convolutions.avoids_cudnn(release, cudnn) == avoided


@torch.no_grad()
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("mode", "quantized"), [("zeros", False), ("reflect", False), ("zeros", True)])
def test_the_direct_call_gives_the_layers_values_and_is_undone(monkeypatch, device, mode, quantized):
    """On the CPU, only the arguments of the call are under test."""
    layer = torch.nn.Conv3d(8, 16, 3, (1, 2, 1), (0, 1, 2), padding_mode=mode).to(device, torch.bfloat16)
    if quantized:
        set_quantized_weight(layer, to_8_bits(layer.weight, torch.int8), torch.bfloat16)
    x, layouts, real = torch.randn(1, 8, 4, 9, 7).to(device, torch.bfloat16), [], torch.cudnn_convolution

    def call(x, weight, padding, stride, dilation, groups, *more, **named):
        layouts.append(x.is_contiguous(memory_format=torch.channels_last_3d))
        if x.is_cuda:
            return real(x, weight, padding, stride, dilation, groups, *more, **named)
        return torch.conv3d(x, weight, None, stride, padding, dilation, groups)

    monkeypatch.setattr(torch, "cudnn_convolution", call)
    monkeypatch.setattr(convolutions, "avoids_cudnn", lambda *_: True)
    with convolutions.convolving(layer, torch.device("cuda"), torch.bfloat16, report=(report := Report())):
        direct = layer(x)
    torch.testing.assert_close(direct, layer(x), atol=2**-6, rtol=2**-7)  # The bias is added after rounding.
    assert layouts == [True] and direct.is_contiguous() and "VAE convolutions" in report.engaged


def test_cudnn_off_on_nvidia_is_advised_against():
    with convolutions.convolving(torch.nn.Identity(), torch.device("cuda"), torch.bfloat16, False, report := Report()):
        assert "turn it back on" in report.notes[0]


def test_cudnn_is_off_for_the_call_only_even_if_it_fails():
    model, states = open_model("tiny-hunyuan15"), []

    def fail(layer, inputs):
        states.append(torch.backends.cudnn.enabled)
        raise RuntimeError

    with (
        model.use(["vae"], CPU) as loaded,
        loaded.nets["vae"].encoder.conv_in.register_forward_pre_hook(fail),
        pytest.raises(RuntimeError),
    ):
        vae.encode(model, loaded, scene(model, 32), VaeOptions(cudnn=False))
    assert [*states, torch.backends.cudnn.enabled] == [False, True]
