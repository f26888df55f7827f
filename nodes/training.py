"""Train LoRA."""

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..core.errors import KilnError
from ..core.settings.train import TrainSettings
from . import changes, runs
from .common import CATEGORY, KilnCache, KilnModel, advanced_inputs, model_input, report_output, setting_input
from .dataset import graph_cache_for, is_from_graph
from .host import folders
from .host.job import unless_unused
from .models import training_job
from .stock import ONE_EXPERT


class TrainLora(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnTrainLora",
            display_name="Train LoRA (Framekiln)",
            category=CATEGORY,
            description="Trains a LoRA into output/loras. Cancel saves, and queueing again continues.",
            is_output_node=True,
            inputs=[
                model_input(stock=True),
                KilnCache.Input("cache", tooltip="From Build Cache or Cache from Graph."),
                runs.run_name_input(),
                *(setting_input(TrainSettings, name) for name in ("steps", "rank", "learning_rate")),
                setting_input(TrainSettings, "task", optional=True),
                runs.preview_prompts_input(),
                *runs.advanced_training_inputs(),
                *runs.speed_inputs(),
                *changes.change_inputs(),
                *advanced_inputs(TrainSettings, "check_captions"),
            ],
            hidden=[io.Hidden.unique_id],
            outputs=[
                KilnModel.Output(display_name="model", tooltip="With the LoRA applied."),
                *runs.lora_and_preview_outputs(),
                io.Image.Output(display_name="loss_plot", tooltip="Training and validation loss by step."),
                report_output(),
                io.Custom("LORA_MODEL").Output(display_name="low_noise_lora", tooltip="Only with two experts."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, run_name: str | None = None, start_from: str | None = None, **others: Any) -> Any:
        return runs.run_fingerprint(run_name, start_from)

    @classmethod
    def execute(cls, model: Any, cache: Any, run_name: str, **inputs: Any) -> io.NodeOutput:
        settings = runs.take_train_settings(inputs)
        with training_job(model, cache.settings.vae) as (trainable, bar):
            data = _data(model, cache, settings)
            trained = runs.train_runs(trainable, data, settings, run_name, cls.hidden.unique_id, bar)
            (lora, *second), *values, ui = runs.outputs_of(trained)
            files = [each.lora for each in trained]
            patched = model.with_loras(files) if second else model.with_lora(files[0])
            return io.NodeOutput(patched, lora, *values, unless_unused(next(iter(second), None), ONE_EXPERT), ui=ui)


def _data(model: Any, cache: Any, settings: TrainSettings) -> Any:
    from ..core.pipeline.training import Uncached

    if not is_from_graph(cache):
        # Fills in whatever this task needs and the cache lacks. With a full cache it loads nothing.
        keeping = replace(cache.settings, prune=False)
        return Uncached(lambda: cache.dataset, cache.store.folder, keeping, folders.data_roots())
    if settings.task != "text":
        raise KilnError("With Cache from Graph the conditioning decides the task: leave task at text.")
    if settings.caption_dropout and not cache.empty_text:
        raise KilnError("caption_dropout needs something to drop to: connect empty_conditioning on Cache from Graph.")
    return graph_cache_for(model, cache)
