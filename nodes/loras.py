"""Export LoRA, Merge LoRAs and Inspect LoRA."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from comfy_api.latest import io

from ..core.errors import KilnError
from ..core.report import printable
from ..core.requirements import MEDIA
from ..core.settings.share import MAX_STRENGTH, ShareSettings
from .common import CATEGORY, NONE, advanced_inputs, report_output, setting_input, take_settings
from .host import folders, written
from .host.display import from_tensor, shown
from .host.job import job

if TYPE_CHECKING:
    from ..core.share.rewriting import Written

_PACKAGES = (*MEDIA, "safetensors")
_EXPORT_INPUTS = ("dtype", "rank", "trigger_word", "author", "license")
_SLOTS = range(1, 5)
_VISIBLE_SLOTS = 2


def _lora_input(name: str, **more: Any) -> Any:
    tooltip = "A file in the loras folders, where the runs and their checkpoints are too."
    return io.Combo.Input(name, [NONE, *folders.model_files("loras")], tooltip=tooltip, **more)


def _trained_input() -> Any:
    tooltip = "From Train LoRA or LoRA from Folder, in place of a file."
    return io.Custom("LORA_MODEL").Input("trained", optional=True, tooltip=tooltip)


def _name_input(default: str) -> Any:
    return io.String.Input(
        "name", default="", optional=True, tooltip=f"Of the new file, in output/loras. Empty: {default}."
    )


def _thumbnail_input() -> Any:
    return io.Image.Input("thumbnail", optional=True, tooltip="For LoRA browsers. Of a batch, the first is taken.")


def _file_outputs() -> list[Any]:
    tooltip = "The new file's name. It fits any LoRA list: Load LoRA's, or that of Merge LoRAs or Inspect LoRA."
    return [io.AnyType.Output(display_name="file", tooltip=tooltip), report_output()]


def _stamp(*names: str | None) -> str:
    """A name that comes over a link is None here."""
    files = [folders.model_file("loras", name) for name in names if name and name != NONE]
    return folders.stamp(*files, *(file.with_name("adapter_config.json") for file in files))


def _chosen(lora: str, trained: Any) -> Path:
    if (lora == NONE) == (trained is None):
        raise KilnError("This node takes one LoRA: choose a file as lora, or leave that at none and connect trained.")
    if trained is None:
        return folders.model_file("loras", lora)
    if not hasattr(trained, "path"):
        raise KilnError("trained does not come from a Framekiln run: save that LoRA, and choose its file as lora.")
    return Path(trained.path)


def _out(name: str, default: str) -> Path:
    return folders.named(folders.runs(), f"{name.strip().removesuffix('.safetensors') or default}.safetensors", "name")


def _result(node: str, new: "Written") -> io.NodeOutput:
    written.remember(node, [new.file])
    report = new.text(new.file.name)
    ui = shown(report, file=[printable(str(new.file))], files=folders.served([new.file]), defaults=[{"rank": new.rank}])
    return io.NodeOutput(new.file.name, report, ui=ui)


class ExportLora(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnExportLora",
            display_name="Export LoRA (Framekiln)",
            category=CATEGORY,
            description="Writes a LoRA to share: named, in 16 bits, at a lower rank if asked, with its trigger word.",
            search_aliases=["resize lora", "save lora", "lora metadata"],
            is_output_node=True,
            inputs=[
                _lora_input("lora"),
                _name_input("the run's name"),
                *(setting_input(ShareSettings, name, optional=True) for name in _EXPORT_INPUTS),
                *advanced_inputs(ShareSettings, "description", "training_metadata"),
                _trained_input(),
                _thumbnail_input(),
            ],
            hidden=[io.Hidden.unique_id],
            outputs=_file_outputs(),
        )

    @classmethod
    def fingerprint_inputs(cls, lora: str | None = None, **others: Any) -> Any:
        return _stamp(lora), written.fingerprint(cls.hidden.unique_id)

    @classmethod
    def execute(
        cls, lora: str, name: str = "", trained: Any = None, thumbnail: Any = None, **inputs: Any
    ) -> io.NodeOutput:
        settings = ShareSettings(**take_settings(inputs, ShareSettings))
        with job(*_PACKAGES) as bar:
            from ..core.share.export import export_lora
            from ..core.share.picking import name_of

            file = _chosen(lora, trained)
            picture = None if thumbnail is None else from_tensor(thumbnail)
            new = export_lora(file, _out(name, name_of(file)), settings, picture, bar, renumber=True)
        return _result(cls.hidden.unique_id, new)


def _ingredient_inputs(slot: int) -> list[Any]:
    more = {"optional": True, "advanced": slot > _VISIBLE_SLOTS}
    strength = {"default": 1.0, "min": -MAX_STRENGTH, "max": MAX_STRENGTH, "step": 0.05, "round": False}
    blocks = "Multiplied with the strength, such as 0-9=0.5, single 20-37=0, text=0. Inspect LoRA lists the blocks."
    return [
        _lora_input(f"lora_{slot}", **more | {"optional": slot > 1}),
        io.Float.Input(f"strength_{slot}", tooltip="As in Load LoRA. A negative one subtracts.", **strength, **more),
        io.String.Input(f"block_weights_{slot}", default="", tooltip=blocks, **more),
    ]


class MergeLoras(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnMergeLoras",
            display_name="Merge LoRAs (Framekiln)",
            category=CATEGORY,
            description="Writes one LoRA that does exactly what a chain of these does, with weights per block.",
            search_aliases=["combine loras", "lora block weights"],
            is_output_node=True,
            inputs=[
                *(each for slot in _SLOTS for each in _ingredient_inputs(slot)),
                _name_input("merge- and the sources' names"),
                *advanced_inputs(ShareSettings, "dtype", default="same"),
                *advanced_inputs(ShareSettings, "rank", "trigger_word", "author", "license", "description"),
                _thumbnail_input(),
            ],
            hidden=[io.Hidden.unique_id],
            outputs=_file_outputs(),
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        return _stamp(*(inputs.get(f"lora_{slot}") for slot in _SLOTS)), written.fingerprint(cls.hidden.unique_id)

    @classmethod
    def execute(cls, name: str = "", thumbnail: Any = None, **inputs: Any) -> io.NodeOutput:
        inputs.setdefault("dtype", "same")
        settings = ShareSettings(**take_settings(inputs, ShareSettings))
        with job(*_PACKAGES) as bar:
            from ..core.share.merge import Ingredient, merge_loras
            from ..core.share.picking import merge_name

            ingredients = []
            for slot in _SLOTS:
                lora, blocks = inputs.get(f"lora_{slot}", NONE), inputs.get(f"block_weights_{slot}", "")
                if lora != NONE:
                    file = folders.model_file("loras", lora)
                    ingredients.append(Ingredient(file, inputs.get(f"strength_{slot}", 1.0), blocks))
                elif blocks.strip():
                    raise KilnError(f"block_weights_{slot} has no LoRA: choose one as lora_{slot}, or empty it.")
            if not ingredients:
                raise KilnError("There is nothing to merge: choose files as lora_1 and lora_2.")
            out = _out(name, merge_name([each.lora for each in ingredients]))
            picture = None if thumbnail is None else from_tensor(thumbnail)
            new = merge_loras(ingredients, out, settings, picture, bar, renumber=True)
        return _result(cls.hidden.unique_id, new)


class InspectLora(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnInspectLora",
            display_name="Inspect LoRA (Framekiln)",
            category=CATEGORY,
            description="Shows a LoRA's model, the rank really used, where its weight sits, and its metadata.",
            search_aliases=["lora info", "lora metadata", "trigger word"],
            is_output_node=True,
            inputs=[_lora_input("lora"), _trained_input()],
            outputs=[report_output(), io.String.Output(display_name="trigger_word", tooltip="Empty if it has none.")],
        )

    @classmethod
    def fingerprint_inputs(cls, lora: str | None = None, **others: Any) -> str:
        return _stamp(lora)

    @classmethod
    def execute(cls, lora: str, trained: Any = None) -> io.NodeOutput:
        with job(*_PACKAGES) as bar:
            from ..core.share.card import TRIGGER
            from ..core.share.inspection import inspect_lora

            found = inspect_lora(_chosen(lora, trained), bar)
        report = found.text()
        return io.NodeOutput(report, printable(found.metadata.get(TRIGGER, "")), ui=shown(report))
