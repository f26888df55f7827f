"""Load Model, Load Model Folder and Apply LoRA."""

from typing import Any

from comfy_api.latest import io

from ..core.errors import KilnError
from ..core.requirements import MODELS
from ..core.settings.model import PRECISIONS
from .common import CATEGORY, NONE, KilnModel, choice, model_input, report_output
from .host import folders
from .host.display import shown
from .host.job import job
from .models import require_family

_FOLDERS = {
    "diffusion_model": "diffusion_models",
    "text_encoder": "text_encoders",
    "vae": "vae",
    "glyph_encoder": "text_encoders",
    "vision_encoder": "clip_vision",
}


def _precision() -> Any:
    return choice("precision", PRECISIONS, "auto is bf16 on a GPU that has it, fp16 on an RTX 20, and else fp32.")


def _placed(role: str, tooltip: str) -> str:
    return f"{tooltip} From models/{_FOLDERS[role]}."


def _files(names: dict[str, Any]) -> dict[str, Any]:
    chosen = {role: name for role in _FOLDERS if (name := names.get(role)) not in (None, NONE)}
    return {role: folders.model_file(_FOLDERS[role], name) for role, name in chosen.items()}


def _open(name: Any, files: dict[str, Any], precision: str) -> io.NodeOutput:
    with job(*MODELS) as bar:
        from ..core.families.opening import open_model

        homes = folders.tokenizer_homes()
        conversions = folders.caches().with_name("converted")
        model = open_model(name, files, tokenizers=homes, precision=precision, conversions=conversions, progress=bar)
        model.check([role for role in model.components if role not in model.family.optional_roles])
        return io.NodeOutput(model)


class LoadModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def file(name: str, tooltip: str) -> Any:
            return io.Combo.Input(name, folders.model_files(_FOLDERS[name]), tooltip=_placed(name, tooltip))

        def encoder(name: str, tooltip: str) -> Any:
            """The first entry is the default, so `none` comes last."""
            options = [*folders.model_files(_FOLDERS[name]), NONE]
            tooltip = f"{_placed(name, tooltip)} {NONE} takes an all-in-one checkpoint's own."
            return io.Combo.Input(name, options, tooltip=tooltip)

        def extra(name: str, tooltip: str) -> Any:
            options = [NONE, *folders.model_files(_FOLDERS[name])]
            return io.Combo.Input(name, options, tooltip=_placed(name, tooltip), optional=True)

        return io.Schema(
            node_id="FramekilnLoadModel",
            display_name="Load Model (Framekiln)",
            category=CATEGORY,
            description="Opens the single files that the stock loaders use. Weights load when a node needs them.",
            inputs=[
                file("diffusion_model", "Anima, HunyuanVideo 1.5 or SANA-WM. The family is detected."),
                encoder(
                    "text_encoder", "Qwen3 0.6B for Anima, Qwen2.5-VL 7B for HunyuanVideo 1.5, Gemma-2 2B for SANA-WM."
                ),
                encoder("vae", "The Qwen-Image VAE for Anima, HunyuanVideo 1.5's own, or LTX-2's for SANA-WM."),
                extra("glyph_encoder", "ByT5, for HunyuanVideo 1.5."),
                extra("vision_encoder", "SigLIP, for image-to-video."),
                _precision(),
            ],
            outputs=[KilnModel.Output(display_name="model")],
        )

    @classmethod
    def fingerprint_inputs(cls, **names: Any) -> str:
        return folders.stamp(*_files(names).values())

    @classmethod
    def execute(cls, precision: str = "auto", **names: Any) -> io.NodeOutput:
        files = _files(names)
        return _open(files.pop("diffusion_model"), files, precision)


class LoadModelFolder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "A folder under models/diffusers, or a tiny model that comes with Framekiln."
        return io.Schema(
            node_id="FramekilnLoadModelFolder",
            display_name="Load Model Folder (Framekiln)",
            category=CATEGORY,
            description="Opens a diffusers folder or SANA-WM's streaming release. Weights load when a node needs them.",
            inputs=[
                io.Combo.Input("folder", list(folders.model_folders()), tooltip=tooltip),
                _precision(),
                choice(
                    "text_encoder",
                    [NONE, *folders.model_files(_FOLDERS["text_encoder"])],
                    "A file in models/text_encoders, in place of the folder's own. SANA-WM's streaming release has "
                    "none, and needs Gemma-2 2B with its tokenizer.",
                ),
            ],
            outputs=[KilnModel.Output(display_name="model")],
        )

    @classmethod
    def fingerprint_inputs(cls, folder: str = "", **names: Any) -> str:
        return folders.stamp(folders.model_folders().get(folder), *_files(names).values())

    @classmethod
    def execute(cls, folder: str, precision: str = "auto", **names: Any) -> io.NodeOutput:
        if folder not in (known := folders.model_folders()):
            raise KilnError(f"{folder} is not a model folder under models/diffusers: choose a listed one.")
        return _open(known[folder], _files(names), precision)


class ApplyLora(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnApplyLora",
            display_name="Apply LoRA (Framekiln)",
            category=CATEGORY,
            description="Adds a LoRA, LoKr, LoHa or DoRA in any common naming. One that fits only in part is refused.",
            inputs=[
                model_input(),
                io.Combo.Input("lora", folders.model_files("loras"), tooltip="A file in the loras folders."),
                io.Float.Input("strength", default=1.0, min=-100, max=100, step=0.05, tooltip="1 is as trained."),
            ],
            outputs=[KilnModel.Output(display_name="model"), report_output()],
        )

    @classmethod
    def fingerprint_inputs(cls, lora: str | None = None, **others: Any) -> str:
        file = folders.model_file("loras", lora) if lora else None
        return folders.stamp(file, file and file.with_name("adapter_config.json"))

    @classmethod
    def execute(cls, model: Any, lora: str, strength: float) -> io.NodeOutput:
        require_family(model, "Load LoRA, before Use Stock Model")
        with job(*MODELS):
            model = model.with_lora(folders.model_file("loras", lora), strength)
        added = model.loras[-1]
        report = "\n".join([*added.warnings(lora), f"{lora}: {added.summary()}"])
        return io.NodeOutput(model, report, ui=shown(report))
