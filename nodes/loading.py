"""Load Model, Load Model Folder and Apply LoRA."""

from typing import Any

from comfy_api.latest import io

from ..core.errors import KilnError
from ..core.families.options import PRECISIONS
from ..core.requirements import MODELS
from .common import CATEGORY, NONE, KilnModel, choice, model_input, report_output
from .host import folders
from .host.display import shown
from .host.job import job

_FOLDERS = {
    "diffusion_model": "diffusion_models",
    "text_encoder": "text_encoders",
    "vae": "vae",
    "glyph_encoder": "text_encoders",
    "vision_encoder": "clip_vision",
}


def _precision() -> Any:
    return choice("precision", PRECISIONS, "auto is bf16 on a GPU that has it, and fp32 elsewhere.")


def _open(name: Any, files: dict[str, Any], precision: str) -> io.NodeOutput:
    with job(*MODELS):
        from ..core.families.opening import open_model

        model = open_model(name, files, tokenizers=folders.tokenizer_homes(), precision=precision)
        model.check(list(model.components))
        return io.NodeOutput(model)


class LoadModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def file(name: str, tooltip: str, optional: bool = False) -> Any:
            options = [NONE] * optional + folders.model_files(_FOLDERS[name])
            return io.Combo.Input(name, options, tooltip=tooltip, optional=optional)

        return io.Schema(
            node_id="FramekilnLoadModel",
            display_name="Load Model (Framekiln)",
            category=CATEGORY,
            description="Opens the single files that the stock loaders use. Weights load when a node needs them.",
            inputs=[
                file("diffusion_model", "Anima or HunyuanVideo 1.5. The family is detected."),
                file("text_encoder", "Qwen3 0.6B for Anima, Qwen2.5-VL 7B for HunyuanVideo 1.5."),
                file("vae", "The Qwen-Image VAE for Anima, or HunyuanVideo 1.5's own."),
                file("glyph_encoder", "ByT5, for HunyuanVideo 1.5.", optional=True),
                file("vision_encoder", "SigLIP, for image-to-video.", optional=True),
                _precision(),
            ],
            outputs=[KilnModel.Output(display_name="model")],
        )

    @classmethod
    def _files(cls, names: dict[str, Any]) -> dict[str, Any]:
        chosen = {role: name for role in _FOLDERS if (name := names.get(role)) not in (None, NONE)}
        return {role: folders.model_file(_FOLDERS[role], name) for role, name in chosen.items()}

    @classmethod
    def fingerprint_inputs(cls, **names: Any) -> str:
        return folders.stamp(*cls._files(names).values())

    @classmethod
    def execute(cls, precision: str = "auto", **names: Any) -> io.NodeOutput:
        files = cls._files(names)
        return _open(files.pop("diffusion_model"), files, precision)


class LoadModelFolder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "A folder under models/diffusers, or a tiny model that comes with Framekiln."
        return io.Schema(
            node_id="FramekilnLoadModelFolder",
            display_name="Load Model Folder (Framekiln)",
            category=CATEGORY,
            description="Opens a diffusers folder. Weights load when a node needs them.",
            inputs=[io.Combo.Input("folder", list(folders.model_folders()), tooltip=tooltip), _precision()],
            outputs=[KilnModel.Output(display_name="model")],
        )

    @classmethod
    def fingerprint_inputs(cls, folder: str = "", **others: Any) -> str:
        return folders.stamp(folders.model_folders().get(folder))

    @classmethod
    def execute(cls, folder: str, precision: str = "auto") -> io.NodeOutput:
        if folder not in (known := folders.model_folders()):
            raise KilnError(f"{folder} is not a model folder under models/diffusers: choose a listed one.")
        return _open(known[folder], {}, precision)


class ApplyLora(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnApplyLora",
            display_name="Apply LoRA (Framekiln)",
            category=CATEGORY,
            description="Adds a LoRA in kohya, musubi-tuner or PEFT naming. One that matches nothing is an error.",
            inputs=[
                model_input(),
                io.Combo.Input("lora", folders.model_files("loras"), tooltip="A file in the loras folders."),
                io.Float.Input("strength", default=1.0, min=-100, max=100, step=0.05, tooltip="1 is as trained."),
            ],
            outputs=[KilnModel.Output(display_name="model"), report_output()],
        )

    @classmethod
    def fingerprint_inputs(cls, lora: str | None = None, **others: Any) -> str:
        return folders.stamp(lora and folders.model_file("loras", lora))

    @classmethod
    def execute(cls, model: Any, lora: str, strength: float) -> io.NodeOutput:
        with job(*MODELS):
            model = model.with_lora(folders.model_file("loras", lora), strength)
        report = f"{lora}: {model.loras[-1].summary()}"
        return io.NodeOutput(model, report, ui=shown(report))
