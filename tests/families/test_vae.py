import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from kit import CPU

from framekiln.core.demo import shapes
from framekiln.core.families.anima import still
from framekiln.core.families.opening import open_model
from framekiln.core.model import vae
from framekiln.core.sample.measure import psnr
from framekiln.core.settings.model import VaeOptions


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


def test_patched_convolutions_are_lossless_smaller_and_undone():
    model, frames = open_model("tiny-hunyuan15"), []
    pixels = scene(model, 32).repeat(1, 1, 2, 1, 1)[:, :, :17]
    with model.use(["vae"], CPU) as staged:
        # In fp32 a convolution's rounding depends on its length and on the processor.
        loaded = replace(staged, nets={"vae": copy.deepcopy(staged.nets["vae"]).double()}, dtype=torch.float64)
        first = loaded.nets["vae"].encoder.conv_in.conv
        with first.register_forward_pre_hook(lambda layer, inputs: frames.append(inputs[0].shape[2])):
            patched = vae.encode(model, loaded, pixels, VaeOptions(patch_convolutions=True))
            whole = vae.encode(model, loaded, pixels, VaeOptions())
    assert frames == [6, 6, 6, 6, 3, 19]
    torch.testing.assert_close(patched, whole, atol=1e-7, rtol=1e-6)


def test_cudnn_is_off_for_the_call_only_even_if_it_fails():
    model, states = open_model("tiny-hunyuan15"), []

    def fail(layer, inputs):
        states.append(torch.backends.cudnn.enabled)
        raise RuntimeError

    with (
        model.use(["vae"], CPU) as loaded,
        loaded.nets["vae"].encoder.register_forward_pre_hook(fail),
        pytest.raises(RuntimeError),
    ):
        vae.encode(model, loaded, scene(model, 32), VaeOptions(cudnn=False))
    assert [*states, torch.backends.cudnn.enabled] == [False, True]
