"""LoRA from Folder: Dataset, Build Cache, Train LoRA and Load LoRA in one node."""

from functools import cache
from typing import Any

from comfy_api.latest import io

from ..core.settings.cache import CacheSettings
from ..core.settings.dataset import DatasetOptions
from ..core.settings.train import TASKS, TrainSettings
from . import changes, dataset, runs
from .common import CATEGORY, advanced, advanced_inputs, choice, report_output, setting_input, take_settings
from .host import folders
from .host.job import unless_unused
from .models import training_job
from .stock import ONE_EXPERT, companion_inputs, stock_inputs, take_stock_model

_AUTO = "auto"


class LoraFromFolder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnLoraFromFolder",
            display_name="LoRA from Folder (Framekiln)",
            category=CATEGORY,
            description="Sits where a LoRA loader sits, and trains its LoRA from a folder the first time it is queued.",
            search_aliases=["train lora", "lora trainer"],
            is_output_node=True,
            inputs=[
                *stock_inputs(),
                io.String.Input("folder", default="", tooltip=dataset.DATASET_HELP),
                runs.run_name_input(),
                setting_input(DatasetOptions, "trigger_word"),
                setting_input(TrainSettings, "steps"),
                runs.preview_prompts_input(),
                advanced(
                    io.Float, "strength", 1.0, "Of the LoRA in the MODEL that goes out.", min=-10, max=10, step=0.05
                ),
                *companion_inputs(advanced=True),
                choice("task", [_AUTO, *TASKS], "auto trains image-to-video on the models that are made for it."),
                *advanced_inputs(TrainSettings, "rank", "learning_rate"),
                *advanced_inputs(DatasetOptions, "resolution", "frames", *dataset.ADVANCED_DATASET_INPUTS),
                *runs.advanced_training_inputs(),
                *advanced_inputs(DatasetOptions, "resolutions"),
                *runs.speed_inputs(),
                *changes.change_inputs(folded=True),
                *advanced_inputs(TrainSettings, "check_captions"),
            ],
            hidden=[io.Hidden.unique_id],
            outputs=[
                io.Model.Output(display_name="model", tooltip="With the LoRA applied, as Load LoRA would."),
                *runs.lora_and_preview_outputs(),
                report_output(),
                io.Model.Output(display_name="low_noise_model", tooltip="The second expert, with its own LoRA."),
            ],
        )

    @classmethod
    def fingerprint_inputs(
        cls, folder: str | None = None, run_name: str | None = None, start_from: str | None = None, **others: Any
    ) -> Any:
        data = dataset.dataset_fingerprint(folder, others.get("reference_folders", ""))
        parts = [data, runs.run_fingerprint(run_name, start_from)]
        return next((part for part in parts if isinstance(part, float)), parts)  # NaN must not hide in a list.

    @classmethod
    def execute(
        cls, model: Any, clip: Any, vae: Any, folder: str, run_name: str, strength: float = 1.0, **inputs: Any
    ) -> io.NodeOutput:
        stock, caching = take_stock_model(model, clip, vae, inputs), CacheSettings()
        if inputs.get("task", _AUTO) == _AUTO:
            inputs["task"] = stock.task
        settings = runs.take_train_settings(inputs)
        options = DatasetOptions(folders.data_path(folder), **take_settings(inputs, DatasetOptions))
        with training_job(stock, caching.vae) as (trainable, bar):
            from ..core.data.report import describe, faults
            from ..core.pipeline.training import Uncached

            read = cache(lambda: dataset.read_dataset(options, stock.media, bar))
            data = Uncached(read, folders.cache_folder(options.source), caching, folders.data_roots())
            trained = runs.train_runs(trainable, data, settings, run_name, cls.hidden.unique_id, bar)
            trained[-1].report.defaults |= dataset.supplied_defaults(options, stock.media)
            cached = trained[0].cache
            details = ["", describe(read()), "", cached.describe()]
            found = runs.outputs_of(trained, [*faults(read()), *cached.notes], details)
            patched = stock.with_loras(found.loras, strength)
        low_noise = unless_unused(patched.low_noise, ONE_EXPERT)
        return io.NodeOutput(patched.patcher, found.loras[0], found.previews, found.report, low_noise, ui=found.ui)
