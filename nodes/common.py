"""Socket types and inputs that several nodes share."""

from typing import Any

from comfy_api.latest import io

from ..core.settings.declaring import Setting, declared
from ..core.settings.model import VaeOptions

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


def setting_input(settings: type, name: str, **more: Any) -> Any:
    """The widget of a declared setting. `more` goes to the host, and with `options` makes a text a list."""
    about = declared(settings)[name]
    details: dict[str, Any] = {"default": about.default, "tooltip": about.help}
    if about.choices:
        details["options"] = list(about.choices)
    elif about.kind in (int, float):
        details |= {"min": about.low, "max": about.high, "step": about.step}
    if about.kind is float:
        details |= {"step": about.step or 0.01}
    if about.public == "seed":
        details["control_after_generate"] = False
    if about.default is None:
        details["default"] = about.kind(about.blank)
        details["tooltip"] += f" {about.blank} is {about.unset}."
        details["extra_dict"] = {"framekiln_blank": about.blank}  # The page says what it became.
        details |= {"options": [about.blank, *about.choices]} if about.choices else {"min": about.blank}
    details |= more
    widget = io.Combo if "options" in details else _WIDGETS[about.kind]
    return widget.Input(about.public, **details)


def setting_inputs(settings: type, *names: str) -> list[Any]:
    return [setting_input(settings, name) for name in names]


def advanced_inputs(settings: type, *names: str, **more: Any) -> list[Any]:
    return [setting_input(settings, name, advanced=True, optional=True, **more) for name in names]


def take_settings(inputs: dict[str, Any], settings: type) -> dict[str, Any]:
    """Removes the declared settings from `inputs`, and returns them by field. A blank becomes None."""
    taken = {}
    for name, about in declared(settings).items():
        if about.public in inputs:
            value = inputs.pop(about.public)
            taken[name] = None if about.default is None and _is_blank(value, about) else value
    return taken


def _is_blank(value: Any, about: Setting) -> bool:
    # A float widget whose blank is -1 can also stand between that and 0.
    return value < 0 if about.blank == -1 else value == about.blank


def model_input(stock: bool = False) -> Any:
    sources = "Use Stock Model, Load Model" if stock else "Load Model"
    return KilnModel.Input("model", tooltip=f"From {sources} or Load Model Folder.")


def report_output() -> Any:
    return io.String.Output(display_name="report", tooltip="What was done, and what was not and why.")


def vae_inputs() -> list[Any]:
    return advanced_inputs(VaeOptions, "precision", "tile", "patch_convolutions", "cudnn")


def take_vae_options(inputs: dict[str, Any]) -> VaeOptions:
    return VaeOptions(**take_settings(inputs, VaeOptions))
