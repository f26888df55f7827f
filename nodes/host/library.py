"""ComfyUI as a library, for the command line: no server, no custom nodes, and nothing written into its folder.

This is the one file of `nodes` that `core` imports, and it imports the host only when `Library.opened` is entered.
"""

import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ...core.errors import KilnError, brief
from ...core.files import scratch_folder
from ...core.patching import patched
from ...core.progress import Progress
from ...core.report import Report, one_line
from ...core.requirements import TRAINING, require
from ...core.settings.model import VaeOptions
from ...core.settings.stock import StockFiles
from ...core.settings.train import TrainSettings
from . import installation

if TYPE_CHECKING:
    import torch

    from ...core.pipeline.training import Trained
    from .stock.comparing import StockSubject
    from .stock.experts import Train
    from .stock.trainable import StockTrainable

_SAVED_KINDS = ("checkpoints", "clip", "vae", "diffusion_models", "loras")
"""The app also lists the models in these folders of its output."""
_MAX_WARNING = 400


class Library:
    def __init__(self, folder: Path, files: StockFiles, vae: VaeOptions) -> None:
        """Call this before PyTorch is imported. It is quick, so that a mistake is told at once."""
        self._folder, self._files, self._vae = folder.absolute(), files, vae
        version = installation.version_of(folder)
        borrowed = installation.reach_packages(folder)
        self._report = Report({"ComfyUI": version + (f", on the packages in {borrowed}" if borrowed else "")})

    @contextmanager
    def opened(self, device: "torch.device", progress: Progress, speaks: bool = True) -> Iterator["StockTrainable"]:
        """The model as a node gets it. Of several ranks only one `speaks`."""
        require(*TRAINING)
        import torch

        with _host_warnings(speaks) as warnings, patched(sys, dont_write_bytecode=True):
            progress("Importing ComfyUI", 0, 1)
            _start(self._folder, device)
            from .stock.encoders import StockEncoders
            from .stock.loaders import load_stock
            from .stock.trainable import StockTrainable

            with torch.inference_mode():  # As the host runs every node.
                stock = load_stock(self._files, progress, self._report)
                warnings.show()
                yield StockTrainable(StockEncoders(stock, self._vae))

    def train(self, model: "StockTrainable", settings: TrainSettings, train: "Train") -> list["Trained"]:
        """One run, or one for each expert."""
        from .stock.experts import train_stock

        runs = train_stock(model, settings, train)
        for run in runs:
            run.report.engaged.update(self._report.engaged)
        return runs

    def subject(self, model: "StockTrainable") -> "StockSubject":
        from .stock.comparing import StockSubject

        return StockSubject(model.encoders)


def _start(folder: Path, device: "torch.device") -> None:
    """What the host's main.py does for a node, less dynamic VRAM. Unless asked to, the host reads no `sys.argv`."""
    import torch

    if device.type != "cpu" and device.index is not None:
        torch.accelerator.set_device_index(device.index)  # The host takes PyTorch's current device for its own.
    sys.path.insert(0, str(folder))
    try:
        from comfy.cli_args import args

        args.cpu = device.type == "cpu"
        args.disable_dynamic_vram = True
        args.models_directory = str(folder / "models")
        with scratch_folder() as scratch:  # Importing this makes an input folder under the base.
            args.base_directory = str(scratch)
            importlib.import_module("folder_paths")
        from .stock import experts, loaders  # noqa: F401
    except Exception as error:
        package = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
        if not (folder / package).exists():
            raise installation.lacking(folder, package) from error
        raise KilnError(
            f"The ComfyUI in {folder} cannot be imported ({brief(error)}): "
            f"update it and Framekiln, then run {installation.install_command(folder)}."
        ) from error
    _add_model_folders(folder)


def _add_model_folders(folder: Path) -> None:
    import folder_paths
    from utils.extra_config import load_extra_path_config

    if (extra := folder / "extra_model_paths.yaml").is_file():
        try:
            load_extra_path_config(str(extra))
        except Exception as error:
            raise KilnError(f"ComfyUI cannot read {extra} ({brief(error)}): correct it.") from error
    for kind in _SAVED_KINDS:
        folder_paths.add_model_folder_path(kind, str(folder / "output" / kind))


class _Warnings(logging.Handler):
    """Holds them back while the files load, as a refusal says in one sentence what the host says in hundreds."""

    def __init__(self, speaks: bool) -> None:
        super().__init__(logging.WARNING)
        self._speaks = speaks
        self._held: list[logging.LogRecord] | None = []

    def emit(self, record: logging.LogRecord) -> None:
        if self._held is not None:
            self._held.append(record)
        elif self._speaks:
            try:
                print(one_line(record.getMessage().strip())[:_MAX_WARNING], file=sys.stderr)
            except Exception:
                self.handleError(record)

    def show(self) -> None:
        held, self._held = self._held or [], None
        for record in held:
            self.emit(record)


@contextmanager
def _host_warnings(speaks: bool) -> Iterator[_Warnings]:
    logging.root.addHandler(handler := _Warnings(speaks))
    try:
        yield handler
    finally:
        logging.root.removeHandler(handler)
