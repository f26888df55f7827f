"""A small eps-prediction model behind `Encoders` and `Trainable`. As a script it trains, and lists its imports."""

import json
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from framekiln.core.data.load import load_dataset
from framekiln.core.pipeline.training import Uncached, train_lora
from framekiln.core.settings.dataset import DatasetOptions, MediaSpec
from framekiln.core.settings.model import Defaults
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.adapter.layers import Layer
from framekiln.core.train.trainable import PredictionError, Sampled

CELL = 4


class Pixels:
    title, tile, media = "the noise predictor", 0, MediaSpec(32, size_step=CELL)

    def check(self, kinds):
        assert "start" not in kinds

    def identity(self, kind):
        return kind

    def fitting_tile(self, frames, height, width):
        return self.tile

    def encoder(self, kind, progress, report):
        return nullcontext(self.text if kind == "text" else self.latent)

    def text(self, text):
        return {"bytes": torch.tensor([0, *text.encode()]).float().histc(8, 0, 128)}

    def latent(self, pixels):
        return {"latent": functional.avg_pool2d(pixels.permute(3, 0, 1, 2) / 127.5 - 1, CELL)}


@dataclass
class NoisePredictor:
    dtype: torch.dtype = torch.float32
    gain: float = 1.0
    """Of the error, and so of the gradients."""
    name, device, encoders = "noise-predictor", torch.device("cpu"), Pixels()
    defaults = Defaults(32, 32, 32, 1, 4, 1.0, 1.0, 4, 0.02, 1.0, timestep_sampling="uniform")

    def __post_init__(self):
        self.lora_metadata = {}
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(12, 32), nn.SiLU(), nn.Linear(32, 3))
        self.net.to(self.dtype).requires_grad_(False)

    def check(self):
        assert len(self.net) == 3

    def identity(self):
        return {"identity": "seed 0", "quantization": "off", "precision": str(self.dtype)}

    def layers(self):
        return [Layer(str(n), f"net_{n}", n // 2, "linear", tuple(self.net[n].weight.shape)) for n in (0, 2)]

    def fitted(self, workload, report):
        return self, workload

    def encode_preview(self, request, progress):
        return self.encoders.text(request.prompt)

    @contextmanager
    def load(self, adapter, settings, progress, report):
        with adapter.attached(self.net):
            yield self

    fast_paths = ()

    def recover(self, error):
        return False

    def check_gradients(self, batch, level, report):
        report.note(f"Checked on {len(batch.latents)} item.")

    def review(self, lora, report):
        report.note(f"Reviewed {lora.name}.")

    def noise_in(self, noisy, levels, conditions):
        rows = torch.cat([levels[:, None], torch.stack([row["bytes"] for row in conditions]) / 10], dim=1)
        cells = noisy.movedim(1, -1)
        inputs = torch.cat([cells, rows[:, None, None, None].expand(*cells.shape[:-1], -1)], dim=-1)
        return self.net(inputs.to(self.dtype)).movedim(-1, 1).float()

    def prediction_error(self, latents, noise, levels, conditions, generator):
        angle = levels.view(-1, 1, 1, 1, 1) * torch.pi / 2
        error = self.noise_in(angle.cos() * latents + angle.sin() * noise, levels, conditions) - noise
        return PredictionError(self.gain * error)

    def preview(self, request, encoded, progress):
        shape = (1, 3, 1, request.height // CELL, request.width // CELL)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(request.seed))
        return Sampled((noise - self.noise_in(noise, torch.ones(1), [encoded]))[0].movedim(0, -1).sigmoid())


def trained(model, folder, name, **settings):
    options = DatasetOptions(folder / "pictures", validation_split=0.3)
    data = Uncached(lambda: load_dataset(options, model.encoders.media), folder / "cache")
    return train_lora(model, data, TrainSettings(**settings), folder / name)


if __name__ == "__main__":
    for name, steps in (("whole", 40), ("resumed", 15), ("resumed", 40)):
        trained(NoisePredictor(), Path(sys.argv[1]), name, steps=steps, preview_prompts=("a",), preview_width=36)
    print(json.dumps(sorted(sys.modules)))
