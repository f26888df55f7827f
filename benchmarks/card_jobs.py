"""Whole jobs at full size, as the nodes and the command run them, and what a card counts meanwhile."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image
from stand_in_card import CUDA, GIB, family_model

from framekiln.core.data.load import load_dataset
from framekiln.core.families.opening import open_model
from framekiln.core.model import vae
from framekiln.core.model.model import Model
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.pipeline.training import Uncached, train_lora
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.sample.decoding import decode_all
from framekiln.core.sample.sampler import sample
from framekiln.core.settings.accel import AccelSettings
from framekiln.core.settings.dataset import DatasetOptions
from framekiln.core.settings.model import VaeOptions
from framekiln.core.settings.request import Request
from framekiln.core.settings.train import TrainSettings

Figures = dict[str, Any]
PROMPT = "A fox crosses a frozen river at dawn, and its breath hangs in the cold air"
SIZES = {"hunyuan15": (848, 480)}
FAMILIES = ("anima", "hunyuan15")


@dataclass(frozen=True)
class Jobs:
    card: Any
    """The stand-in, or a real one."""
    folder: Path

    def decode(self) -> Figures:
        """With the tile that the sampler picks for this card."""
        model, (width, height), frames = self._model("hunyuan15"), SIZES["hunyuan15"], 121
        latent = torch.zeros(1, *model.family.latent_shape(model.spec("vae"), frames, height, width))
        with self.card.counting() as counts:
            (pixels,) = decode_all(model, latent, VaeOptions(), CUDA, report := Report())
        assert pixels.shape == (frames, height, width, 3)
        return _held(counts) | {"report": report.lines()}

    def decode_error(self) -> Figures:
        """Of a small clip in fp32 and in pieces, against diffusers' decoder on the whole of it."""
        from diffusers import AutoencoderKLHunyuanVideo15

        model = open_model("tiny-hunyuan15")
        spec = model.spec("vae")
        whole = AutoencoderKLHunyuanVideo15.from_config(spec.config).eval()
        whole.load_state_dict(spec.load(torch.float32, torch.device("cpu")).state_dict())
        latent = torch.randn(1, *model.family.latent_shape(spec, 33, 64, 96), generator=torch.manual_seed(0))
        expected = whole.decode(model.to_raw(latent)).sample[0].permute(1, 2, 3, 0).add(1).div(2).clamp(0, 1)
        with model.use(["vae"], CUDA, precision="fp32") as loaded, torch.backends.cudnn.flags(True, allow_tf32=False):
            found = vae.decode(model, loaded, latent, VaeOptions(tile=0, patch_convolutions=True))
        return {"error": (found - expected).abs().max().item()}

    def second_prompt(self, name: str, prompt: str, frames: int) -> Figures:
        model = self._model(name)
        self._sample(model, Request(PROMPT, steps=1, frames=frames))
        with self.card.counting() as counts:
            self._sample(model, Request(prompt or PROMPT, seed=1, steps=1, frames=frames))
        moved = {way: getattr(counts, way) / GIB for way in ("up", "down", "read")}
        return {"moved_gib": sum(moved.values()), **moved}

    def guided_step(self, quantize: str, triton: bool = True) -> Figures:
        """Anima's second, so that nothing is prepared or tried in it."""
        from framekiln.kernels.int8 import launch

        with ExitStack() as step, patch.object(launch, "has_triton", lambda: triton):
            counted = []

            def progress(stage: str, done: int, total: int) -> None:
                step.close()
                if (stage, done) == ("Sampling", 1):
                    counted.append(step.enter_context(self.card.counting()))

            model = self._model("anima", quantize=quantize)
            report = sample(model, Request(PROMPT, steps=3), CUDA, progress=progress).report
        (counts,) = counted
        return {"traffic_gb": counts.traffic / 1e9, "launches": counts.launches, "report": report.lines()}

    def sampling(self, name: str) -> Figures:
        """At the model's default size, from the prompt to the pixels."""
        with self.card.counting() as counts:
            report = self._sample(self._model(name), Request(PROMPT, steps=1))
        return _held(counts) | {"engaged": report.engaged, "report": report.lines()}

    def training(self, name: str, preview: bool = False, steps: int = 3) -> Figures:
        """From the model's files to a saved LoRA, caching included. The syncs are those of the last step."""
        previews = (f"{PROMPT} --s 1" + " --f 5" * (name == "hunyuan15"),) * preview
        settings = TrainSettings(steps=steps, rank=32, preview_prompts=previews)
        counted = []
        with self.card.counting() as counts, ExitStack() as step, self._trainable(name) as model:

            def on_event(run: object, event: dict[str, Any]) -> None:
                step.close()
                if event["event"] == "step":
                    counted.append(step.enter_context(self.card.counting()))
                assert event["event"] != "skipped" and "reason" not in event, event

            options = self._dataset(name)
            data = Uncached(lambda: load_dataset(options, model.encoders.media), self.folder / "cache")
            report = train_lora(model, data, settings, self.folder / "run", on_event=on_event).report
        last = counted[settings.steps - 2]
        waits = {"syncs": last.sync_sites.total(), "sync_sites": last.sync_sites, "step_peak_gib": last.peak / GIB}
        return _held(counts) | waits | {"engaged": report.engaged, "report": report.lines()}

    def _model(self, name: str, **settings: Any) -> Model:
        return replace(family_model(name, self.folder), accel=AccelSettings(**settings))

    def _sample(self, model: Model, request: Request) -> Report:
        from framekiln.nodes.host.job import device_job

        with device_job() as (device, bar):
            return sample(model, request, device, progress=bar).report

    @contextmanager
    def _trainable(self, name: str) -> Iterator[Any]:
        if name in FAMILIES:
            from framekiln.nodes.host.job import device_job

            with device_job() as (device, _):
                yield FamilyTrainable(self._model(name), device)
            return
        from card_stock import stock_files

        from framekiln.nodes.host.stock.encoders import StockEncoders
        from framekiln.nodes.host.stock.loaders import load_stock
        from framekiln.nodes.host.stock.trainable import StockTrainable

        yield StockTrainable(StockEncoders(load_stock(stock_files(name, self.folder), silent, Report())))

    def _dataset(self, name: str) -> DatasetOptions:
        """One picture of 1024 px, or one clip of 33 frames at 480p."""
        (source := self.folder / "data").mkdir()
        (source / "0.txt").write_text(PROMPT)
        if name not in SIZES:
            Image.new("RGB", (1024, 1024), "gray").save(source / "0.png")
            return DatasetOptions(source, resolution=1024)
        first, *rest = (Image.new("L", SIZES[name], shade) for shade in range(40))
        first.save(source / "0.png", save_all=True, append_images=rest, duration=1000 / 24)
        return DatasetOptions(source, resolution=640, frames=33)


def _held(counts: Any) -> Figures:
    sizes = {"peak_gib": counts.peak, "ram_gib": counts.ram_peak, "pinned_gib": counts.pinned_peak}
    return {name: None if size is None else size / GIB for name, size in sizes.items()}
