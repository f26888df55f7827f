"""The `command.json` of a run that a node starts, from which the command line can go on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.cache.index import Cache
from ...core.pipeline.training import Uncached
from ...core.report import Report
from ...core.settings.accel import AccelSettings
from ...core.settings.model import TINY_MODELS, VaeOptions
from ...core.settings.train import TrainSettings
from ...core.train.run.config import FILE, flags_of, lacks, write_config

_FROM_GRAPH = "its latents and conditioning came from Cache from Graph, which only a workflow can give"


@dataclass(frozen=True)
class NodeConfig:
    model: Any
    """A `Trainable`, with both experts if there are two."""
    data: Uncached | Cache
    settings: TrainSettings
    node: str | None

    def write(self, folder: Path, report: Report | None = None) -> None:
        """`report` is told what the file lacks."""
        if hasattr(self.model, "stock"):
            from .stock.origins import stock_flags

            flags, unknown = stock_flags(self.model.stock, self.node)
        else:
            flags, unknown = _family_flags(self.model.model), {}
        if isinstance(self.data, Cache):
            dataset, unknown = None, {"source": _FROM_GRAPH} | unknown
        else:
            dataset = self.data.load().options
            flags |= _cache_flags(self.data, stock=hasattr(self.model, "stock"))
        write_config(
            folder,
            dataset,
            self.settings,
            {key: value for key, value in flags.items() if value not in (None, [])},
            unknown,
        )
        if report and unknown:
            report.not_engaged[f"{FILE} by itself"] = f"it lacks {lacks(unknown)}"


def _family_flags(model: Any) -> dict[str, Any]:
    from ...core.families.opening import ASSETS

    paths = {role: spec.checkpoint.path for role, spec in model.specs.items()}
    home = paths["dit"].parent if paths["dit"].is_dir() else paths["dit"]
    flags = {"model": home.name if home.parent == ASSETS and home.name in TINY_MODELS else home}
    flags |= {role: path for role, path in paths.items() if path != home and path.is_file()}
    if outside := [each.path.parent for each in model.tokenizers.values() if not each.path.is_relative_to(home)]:
        flags["tokenizers"] = outside[0]
    flags["precision"] = model.precision
    flags["lora"] = [lora.path for lora in model.loras]
    flags["lora_strength"] = [lora.strength for lora in model.loras]
    return flags | _changed(model.accel, AccelSettings())


def _cache_flags(data: Uncached, stock: bool) -> dict[str, Any]:
    flags = {"cache_dir": data.folder, "vae_tile": data.settings.vae.tile, "relative_to": Path.cwd()}
    if stock:
        return flags
    flags |= _changed(data.settings.vae, VaeOptions())
    flags["no_cudnn"] = None if flags.pop("vae_cudnn", True) else True
    return flags | {"import_kohya": data.settings.import_foreign or None}


def _changed(settings: Any, usual: Any) -> dict[str, Any]:
    defaults = flags_of(usual)
    return {key: value for key, value in flags_of(settings).items() if value != defaults.get(key, value)}
