"""Socket types and inputs that several nodes share."""

from typing import Any

from comfy_api.latest import io

from ..core.settings.declaring import declared
from ..core.settings.model import VAE_PRECISIONS, VaeOptions

CATEGORY = "framekiln"
NONE = "none"

KilnModel = io.Custom("KILN_MODEL")
KilnDataset = io.Custom("KILN_DATASET")
KilnCache = io.Custom("KILN_CACHE")

_WIDGETS = {int: io.Int, float: io.Float, bool: io.Boolean, str: io.String}


def advanced(kind: Any, name: str, default: Any, tooltip: str, **settings: Any) -> Any:
    """An input that is folded away in the page and may be left out of an API call."""
    return kind.Input(name, default=default, tooltip=tooltip, advanced=True, optional=True, **settings)


def choice(name: str, options: Any, tooltip: str) -> Any:
    """An advanced list whose first entry is the default."""
    return advanced(io.Combo, name, next(iter(options)), tooltip, options=list(options))


def setting_input(settings: type, name: str, shown_as: str = "", **more: Any) -> Any:
    """The widget of a declared setting. `more` goes to the host."""
    about = declared(settings)[name]
    unset = about.default is None
    details: dict[str, Any] = {"default": about.kind(0) if unset else about.default, "tooltip": about.help}
    if unset:
        details["tooltip"] += f" 0 is {about.unset}."
    if about.choices:
        return io.Combo.Input(shown_as or name, list(about.choices), **details | more)
    if about.kind in (int, float):
        details |= {"min": 0 if unset else about.low, "max": about.high, "step": about.step}
    if about.kind is float:
        details |= {"step": about.step or 0.01, "round": False}
    if name == "seed":
        details["control_after_generate"] = False
    return _WIDGETS[about.kind].Input(shown_as or name, **details | more)


def advanced_inputs(settings: type, *names: str, shown_as: str = "") -> list[Any]:
    return [setting_input(settings, name, shown_as, advanced=True, optional=True) for name in names]


def take_settings(inputs: dict[str, Any], settings: type) -> dict[str, Any]:
    """Removes the declared settings from `inputs`. Where a setting may be unset, 0 stands for that."""
    taken = {name: inputs.pop(name) for name in declared(settings) if name in inputs}
    return unset_zeros(taken, *(name for name in taken if declared(settings)[name].default is None))


def model_input() -> Any:
    return KilnModel.Input("model", tooltip="From Load Model or Load Model Folder.")


def report_output() -> Any:
    return io.String.Output(display_name="report", tooltip="What was done, and what was not and why.")


def vae_inputs() -> list[Any]:
    return [
        choice("vae_precision", VAE_PRECISIONS, "The VAE's number format. auto follows the model."),
        advanced(
            io.Int, "vae_tile", -1, "Tile side in pixels. 0 turns tiling off; -1 is the model's own.", min=-1, max=16384
        ),
        advanced(io.Boolean, "vae_patch_conv", False, "Convolve a few frames at a time: lossless, and less memory."),
        advanced(io.Boolean, "vae_cudnn", True, "Turn off if the VAE is very slow or runs out of memory on your card."),
    ]


def take_vae_options(inputs: dict[str, Any]) -> VaeOptions:
    """Removes the `vae_inputs` from `inputs`."""
    tile = inputs.pop("vae_tile", -1)
    precision, patched = inputs.pop("vae_precision", "auto"), inputs.pop("vae_patch_conv", False)
    return VaeOptions(precision, None if tile < 0 else tile, patched, inputs.pop("vae_cudnn", True))


def unset_zeros(inputs: dict[str, Any], *names: str) -> dict[str, Any]:
    """A widget cannot be empty, so in these 0 stands for the model's default."""
    return inputs | {name: inputs.get(name) or None for name in names}
