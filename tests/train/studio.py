"""Quick runs of the noise predictor through the whole pipeline, and what to read off their folders."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load, save

from framekiln.core.data.load import load_dataset
from framekiln.core.pipeline.training import Uncached, train_lora
from framekiln.core.settings.dataset import DatasetOptions
from framekiln.core.settings.train import TrainSettings
from framekiln.core.weights.checkpoint import Checkpoint

from .noise_predictor import NoisePredictor

LOSSES = [1.0, 0.9, 0.5, 0.7, 0.6, 0.8, 0.4, 0.9, 0.9]
"""Of validation, by step."""


@dataclass(frozen=True)
class Studio:
    folder: Path

    def train(self, name="run", data="pictures", *, fork=False, **settings):
        model, options = NoisePredictor(), DatasetOptions(self.folder / data, validation_split=0.3)
        dataset = Uncached(lambda: load_dataset(options, model.encoders.media), self.folder / "cache")
        more = {name: settings.pop(name) for name in settings.keys() & {"on_event", "steering", "in_series"}}
        settings = TrainSettings(**{"steps": 3, "save_every": 1, "on_change": "fork" if fork else "refuse"} | settings)
        return train_lora(model, dataset, settings, self.folder / name, **more)

    def other_data(self):
        (shutil.copytree(self.folder / "pictures", self.folder / "other") / "0.txt").write_text("a dog")
        return "other"


def contents(folder, pattern="*"):
    return {file: file.read_bytes() for file in folder.rglob(pattern) if file.is_file() and file.name != ".lock"}


def step_of(file):
    return int(Checkpoint.open(file).metadata["ss_steps"])


def claimed_best(trained):
    return [int(step) for step in re.findall(r"best\.safetensors is step (\d+),", " ".join(trained.report.notes))]


def as_released(run):
    """Without what the first release did not write."""
    for name in ("best.json", "dataset.json"):
        (run.folder / name).unlink(missing_ok=True)
    file, state = run.folder / "settings.json", run.folder / "resume.state"
    record = json.loads(file.read_bytes())
    file.write_text(json.dumps({key: record[key] for key in ("format", "started", "model", "data", "settings")}))
    header = Checkpoint.open(state).metadata
    state.write_bytes(save(load(state.read_bytes()), {key: header[key] for key in ("format", "step", "crc32", "lora")}))
    return run
