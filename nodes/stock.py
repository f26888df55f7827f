"""Use Stock Model, Cache from Graph and Load Tiny Stock Model."""

from typing import Any

from comfy_api.latest import io

from ..core.errors import KilnError
from ..core.report import printable
from ..core.settings.dataset import DatasetOptions
from .common import CATEGORY, NONE, KilnCache, KilnModel, advanced, advanced_inputs, choice, report_output
from .host import folders, written
from .host.display import shown
from .models import is_host_model, stock_job
from .runs import lora_file

ONE_EXPERT = "Only one expert was trained: connect low_noise_model, or leave this output unused."


def stock_inputs() -> list[Any]:
    return [
        io.Model.Input("model", tooltip="The model that you sample with, in any precision, with any LoRAs."),
        io.Clip.Input("clip", tooltip="Its text encoder, for the captions."),
        io.Vae.Input("vae", tooltip="Its VAE, for the pictures and clips."),
    ]


def companion_inputs(**more: Any) -> list[Any]:
    """What only some models need."""
    boundary = "The timestep, of 1000, from which the high-noise expert works. 0 is the model's own."
    return [
        io.ClipVision.Input("clip_vision", optional=True, tooltip="For image-to-video, if the model uses one.", **more),
        io.Vae.Input("audio_vae", optional=True, tooltip="To train the clips' sound too.", **more),
        io.Model.Input("low_noise_model", optional=True, tooltip="A second expert, as Wan 2.2 has.", **more),
        advanced(io.Int, "expert_boundary", 0, boundary, min=0, max=999),
        choice("training_adapter", [NONE, *folders.model_files("loras")], "For a turbo model. On only while training."),
    ]


def take_stock_model(model: Any, clip: Any, vae: Any, inputs: dict[str, Any]) -> Any:
    with stock_job():
        from .host.stock.model import StockModel

        vision, audio, low = (inputs.pop(name, None) for name in ("clip_vision", "audio_vae", "low_noise_model"))
        if not is_host_model(model) or not (low is None or is_host_model(low)):
            raise KilnError("This node takes ComfyUI's own MODEL: connect Load Diffusion Model or Load Checkpoint.")
        boundary, adapter = inputs.pop("expert_boundary", 0), lora_file(inputs.pop("training_adapter", NONE))
        stock = StockModel(model, clip, vae, vision, audio, low, boundary, adapter)
        stock.check()
    return stock


class UseStockModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnStockModel",
            display_name="Use Stock Model (Framekiln)",
            category=CATEGORY,
            description="Hands ComfyUI's own MODEL, CLIP and VAE to Dataset, Build Cache, Check Cache and Train LoRA.",
            inputs=[*stock_inputs(), *companion_inputs()],
            outputs=[KilnModel.Output(display_name="model")],
        )

    @classmethod
    def execute(cls, model: Any, clip: Any, vae: Any, **inputs: Any) -> io.NodeOutput:
        return io.NodeOutput(take_stock_model(model, clip, vae, inputs))


class CacheFromGraph(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnCacheFromGraph",
            display_name="Cache from Graph (Framekiln)",
            category=CATEGORY,
            description="Makes a cache for Train LoRA of the latents and conditionings that your own nodes give.",
            is_input_list=True,
            inputs=[
                io.Latent.Input("latents", tooltip="What the model is to make: a list, a batch, or a list of batches."),
                io.Conditioning.Input("conditioning", tooltip="One for each latent, or one for all."),
                io.Conditioning.Input("empty_conditioning", optional=True, tooltip="What caption dropout trains on."),
                advanced(io.String, "cache_name", "from-graph", "A folder in output/framekiln/cache."),
                *advanced_inputs(DatasetOptions, "batch_size"),
            ],
            hidden=[io.Hidden.unique_id],
            outputs=[KilnCache.Output(display_name="cache"), report_output()],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> int:
        return written.fingerprint(cls.hidden.unique_id)

    @classmethod
    def execute(cls, latents: list[Any], conditioning: list[Any], **lists: list[Any]) -> io.NodeOutput:
        inputs = {name: values[0] for name, values in lists.items() if values}
        with stock_job():
            from .host.stock.graph_cache import from_graph

            folder = folders.named_cache(inputs.get("cache_name", "").strip() or "from-graph")
            empty = inputs.get("empty_conditioning")
            cache = from_graph(folder, latents, conditioning, empty, inputs.get("batch_size", 1))
            report = f"{len(cache.pairs)} items in {folder}; {cache.write()} entries were new"
        written.remember(cls.hidden.unique_id, map(cache.store.path, cache.entries))
        return io.NodeOutput(cache, printable(report), ui=shown(report))


class LoadTinyStock(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnTinyStock",
            display_name="Load Tiny Stock Model (Framekiln)",
            category=CATEGORY,
            description="A 12 MB Flux that draws coloured shapes at 64 pixels, to try training on without a download.",
            inputs=[],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls) -> io.NodeOutput:
        from .host.stock.tiny import load_tiny_stock

        return io.NodeOutput(*load_tiny_stock())
