"""A model that nobody here trained, google/ddpm-cifar10-32, as a stock MODEL that learns from photographs."""

import random

import natives  # noqa: F401
import numpy as np
import pytest
import skimage.data
import torch
from diffusers import UNet2DModel
from PIL import Image

# isort: split
import comfy.latent_formats
import comfy.model_base
import comfy.model_patcher
import comfy.sample
import comfy.sd
import comfy.supported_models_base
from pack.core.data.load import load_dataset
from pack.core.pipeline.training import Uncached, train_lora
from pack.core.settings.dataset import DatasetOptions
from pack.core.settings.train import TrainSettings
from pack.nodes.host.stock.encoders import StockEncoders
from pack.nodes.host.stock.model import StockModel
from pack.nodes.host.stock.tiny import load_tiny_stock
from pack.nodes.host.stock.trainable import StockTrainable


class Net(torch.nn.Module):
    dtype = torch.float32

    def __init__(self, unet):
        super().__init__()
        self.unet = unet

    def forward(self, x, timesteps, **unused):
        return self.unet(x, timesteps).sample


class Pixels(comfy.latent_formats.LatentFormat):
    latent_channels = 3


class Ddpm(comfy.supported_models_base.BASE):
    latent_format = Pixels


def cifar_model():
    try:
        unet = UNet2DModel.from_pretrained("google/ddpm-cifar10-32", low_cpu_mem_usage=False).eval()
    except OSError as error:
        pytest.skip(f"google/ddpm-cifar10-32 could not be downloaded: {error}")
    model = comfy.model_base.BaseModel(Ddpm({"disable_unet_model_creation": True}), comfy.model_base.ModelType.EPS)
    model.diffusion_model = Net(unet)
    kept = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64), 0)
    model.model_sampling.set_sigmas(((1 - kept) / kept).sqrt())
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def write_crops(folder, count=48):
    """Of a photograph of a cup of coffee, which is far redder than CIFAR-10."""
    photograph, rng, crops = Image.fromarray(skimage.data.coffee()), random.Random(0), []
    folder.mkdir()
    for number in range(count):
        left, top = rng.randrange(photograph.width - 256), rng.randrange(photograph.height - 256)
        crops.append(photograph.crop((left, top, left + 256, top + 256)))
        crops[-1].save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text("coffee")
    return np.mean(crops, axis=(0, 1, 2)) / 255


def mean_colour(encoders, patcher):
    prompt, empty = encoders.prompt(""), torch.zeros(8, 3, 32, 32)
    noise = comfy.sample.prepare_noise(empty, 0)
    latent = comfy.sample.sample(patcher, noise, 12, 1.0, "euler", "normal", prompt, prompt, empty, disable_pbar=True)
    return encoders.stock.vae.decode(latent).mean(dim=(0, 1, 2)).numpy()


@torch.inference_mode()
def test_it_learns_from_photographs(tmp_path):
    stock = StockModel(cifar_model(), load_tiny_stock()[1], comfy.sd.VAE({"pixel_space_vae": torch.tensor(1.0)}))
    encoders, wanted = StockEncoders(stock), write_crops(tmp_path / "coffee")
    options = DatasetOptions(tmp_path / "coffee", resolution=32, batch_size=2, validation_split=0.125)
    data = Uncached(lambda: load_dataset(options, stock.media), tmp_path / "cache")
    settings = TrainSettings(steps=60, rank=8, learning_rate=2e-3, schedule="cosine")
    trained = train_lora(StockTrainable(encoders), data, settings, tmp_path / "run")

    held_out = [event["validation_loss"] for event in trained.run.events() if event["event"] == "validation"]
    models = stock.patcher, stock.with_lora(trained.run.lora).patcher
    before, after = (np.linalg.norm(mean_colour(encoders, model) - wanted) for model in models)
    print(f"held-out loss {held_out}; mean colour's distance from the photographs' {before:.3f} -> {after:.3f}")
    assert held_out[-1] < held_out[0] and after < before
