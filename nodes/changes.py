"""The training nodes' inputs for a change of mind."""

from pathlib import Path, PurePath
from typing import Any

from ..core.errors import KilnError
from ..core.settings.declaring import declared
from ..core.settings.train import TrainSettings
from .common import NONE, choice, setting_input
from .host import folders

ON_CHANGE = "fork"


def change_inputs(folded: bool = False) -> list[Any]:
    return [
        setting_input(TrainSettings, "on_change", default=ON_CHANGE, optional=True, advanced=folded),
        choice("fork_from", [NONE, *_checkpoints()], declared(TrainSettings)["fork_from"].help),
    ]


def _checkpoints() -> list[str]:
    """The host's LoRAs that lie in a run's folder."""
    names = folders.model_files("loras")
    runs = {run for run in map(_run_name, names) if (folders.runs() / run / "settings.json").is_file()}
    return [name for name in names if _run_name(name) in runs]


def _run_name(checkpoint: str) -> str:
    return PurePath(checkpoint).parts[0]


def checkpoint_file(name: str | None) -> Path | None:
    from ..core.train.run.folder import WRITTEN_THROUGH

    if name in (None, NONE):
        return None
    if name not in _checkpoints():
        raise KilnError(f"{name} is not a checkpoint of a run in {folders.runs()}: choose a listed file.")
    folders.named(folders.runs(), _run_name(name), "run", WRITTEN_THROUGH)
    return folders.runs() / name
