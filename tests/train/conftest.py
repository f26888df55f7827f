import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import kit
import pytest
import torch
from safetensors.torch import load_file

from framekiln.core.cache.index import Cache
from framekiln.core.families.anima.parts import dit_naming
from framekiln.core.families.hunyuan15 import names
from framekiln.core.families.opening import open_model
from framekiln.core.model.model import Model
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.run.folder import Run
from framekiln.core.train.trainer import Trainer

from .studio import LOSSES, Studio

QUICK = {"steps": 3, "rank": 4, "gradient_checkpointing": False}


class Cancelled(BaseException):
    """Like the host's own, no Exception."""


@dataclass(frozen=True)
class Trained:
    run: Run
    events: list
    report: Report

    @property
    def tensors(self):
        return load_file(self.run.lora)

    def of(self, kind, field=None):
        """From the whole log."""
        return [event[field] if field else event for event in self.run.events() if event["event"] == kind]

    def distance(self, other):
        own, others = self.tensors, other.tensors
        assert own.keys() == others.keys()
        return max((own[key] - others[key]).abs().max().item() for key in own)


@dataclass(frozen=True)
class Kiln:
    """Short runs in a test's own folder."""

    model: Model
    cache: Cache
    folder: Path

    def start(self, name="run", progress=silent, report=None, **settings):
        settings, run = TrainSettings(**QUICK | settings), Run(self.folder / name)
        return kit.training(self.model, self.cache, settings, run, report, progress)

    def train(self, name="run", progress=silent, **settings):
        report = Report()
        return Trained(Run(self.folder / name), list(self.start(name, progress, report, **settings)), report)

    def cancel(self, name="run", *, at, calls=1, signal=Cancelled, **settings):
        """At the given call of `progress` with `at` steps done."""
        seen = []

        def progress(stage, done, total):
            seen.extend([done] if (stage, done) == ("Training", at) else [])
            if len(seen) == calls:
                raise signal

        report, events = Report(), []
        with pytest.raises(signal):
            events.extend(self.start(name, progress, report, **settings))
        return Trained(Run(self.folder / name), events, report)

    def on(self, source, cache_settings=None, **options):
        return replace(self, cache=kit.cached(self.model, source, self.folder / "cache", cache_settings, **options))


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """Five pictures to train on and two held out."""
    folder, model = tmp_path_factory.mktemp("prepared"), open_model("tiny-anima")
    source = kit.pictures(folder / "pictures", 7, (32, 32))
    return model, kit.cached(model, source, folder / "cache", resolution=32, validation_split=0.3)


@pytest.fixture
def kiln(prepared, tmp_path):
    return Kiln(*prepared, tmp_path)


@pytest.fixture
def studio(tmp_path):
    return Studio(kit.pictures(tmp_path / "pictures", 7, (32, 32)).parent)


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(Trainer, "validate", lambda trainer, draws: LOSSES[trainer.step])


@pytest.fixture
def source(prepared, tmp_path):
    """A copy of the prepared pictures."""
    return Path(shutil.copytree(prepared[1].dataset.options.source, tmp_path / "pictures"))


@pytest.fixture(scope="session")
def stock_dits(tmp_path_factory):
    """By family, a file of random weights that the stock loader opens, given a text adapter of the full size."""
    from diffusers import AnimaTextConditioner, CosmosTransformer3DModel, HunyuanVideo15Transformer3DModel

    folder, files = tmp_path_factory.mktemp("dits"), {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        shape = {"num_attention_heads": 16, "attention_head_dim": 12, "num_layers": 10, "extra_pos_embed_type": None}
        anima = CosmosTransformer3DModel(**shape)
        text = AnimaTextConditioner(
            source_dim=32, model_dim=32, num_layers=1, num_attention_heads=1, target_vocab_size=8
        )
        hunyuan = HunyuanVideo15Transformer3DModel(num_attention_heads=1, num_layers=2, text_embed_dim=64)
    for family, net, naming in (("anima", anima, dit_naming), ("hunyuan15", hunyuan, names.repackaged)):
        pieces = {f"llm_adapter.{key}": [value] for key, value in text.state_dict().items() if net is anima}
        for key, value in net.state_dict().items():
            pieces.setdefault(naming(key).key, []).append(
                value.roll(len(value) // 2, 0) if naming(key).swapped else value
            )
        files[family] = kit.saved(
            {key: torch.cat(rows) for key, rows in pieces.items()}, folder / f"{family}.safetensors"
        )
    return files
