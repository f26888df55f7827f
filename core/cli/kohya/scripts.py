"""Which training script a TOML was written for. The file does not say, and the scripts' defaults differ."""

from dataclasses import dataclass

from .keys import Keys

MUSUBI, SD_SCRIPTS = "musubi-tuner", "sd-scripts"


@dataclass(frozen=True)
class Script:
    trainer: str
    name: str = ""
    """Empty for Stable Diffusion's, and where nothing in the file tells."""
    marks: tuple[str, ...] = ()
    """Keys that only it has."""
    sampling: str | None = None
    """The default of timestep_sampling."""
    shift: float = 1.0
    """The default of discrete_flow_shift."""
    limits: bool = True
    """Whether it obeys min_timestep and max_timestep."""
    weights: bool = True
    """Whether it weights the loss when model_prediction_type is raw."""


_OF_SD_SCRIPTS = (
    Script(SD_SCRIPTS, "anima", ("qwen3", "llm_adapter_path"), "sigmoid", limits=False),
    Script(SD_SCRIPTS, "sd3", ("clip_g", "training_shift"), "sigma"),
    Script(SD_SCRIPTS, "lumina", ("gemma2",), "shift", 6.0, limits=False, weights=False),
    Script(SD_SCRIPTS, "hunyuan_image", ("byt5",), "sigma", 5.0, limits=False, weights=False),
    Script(SD_SCRIPTS, "flux", ("ae", "t5xxl"), "sigma", 3.0, limits=False, weights=False),
)
_OF_MUSUBI = ("wan", "hv_1_5", "qwen_image", "framepack", "flux_2", "zimage", "kandinsky", "krea2", "hidream_o1")


def script_of(keys: Keys) -> Script:
    name = str(keys.left.get("network_module", "")).rpartition(".")[2].removeprefix("lora").removeprefix("_")
    if keys.has("dit") or name in (*_OF_MUSUBI, "ideogram4"):
        return Script(MUSUBI, name, sampling="ideogram4_shift" if name == "ideogram4" else "sigma")
    by_name = (script for script in _OF_SD_SCRIPTS if script.name == name)
    by_marks = (script for script in _OF_SD_SCRIPTS if any(map(keys.has, script.marks)))
    return next(by_name, None) or next(by_marks, Script(SD_SCRIPTS))
