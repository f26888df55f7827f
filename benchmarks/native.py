"""The host's own models beside ours. They need the host's environment, so they run in a process that takes turns."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

COMFYUI = Path(
    os.environ.get("COMFYUI_PATH")
    or Path.home() / ("comfy" if sys.platform == "linux" else "Documents/comfy") / "ComfyUI"
)
_HOMES = [folder / name for folder in (COMFYUI, COMFYUI.parent) for name in (".venv", "venv")]
PYTHON = next((p for home in _HOMES for p in (home / "bin/python", home / "Scripts/python.exe") if p.exists()), None)


class Host:
    def __init__(self, process: subprocess.Popen[str], folder: Path) -> None:
        self._process, self._file = process, folder / "message.pt"

    def call(self, name: str, **arguments: Any) -> Any:
        """A function of the worker."""
        assert self._process.stdin and self._process.stdout
        torch.save(arguments, self._file)
        print(name, self._file, file=self._process.stdin, flush=True)
        if self._process.stdout.readline().strip() != "done":
            raise RuntimeError("The host's process failed; its error is above.")
        return torch.load(self._file, weights_only=True)


@contextmanager
def host(folder: Path, worker: str = "native_worker.py") -> Iterator[Host | None]:
    """None if there is no ComfyUI."""
    if PYTHON is None:
        print("No ComfyUI was found, so the native figures are left out: set COMFYUI_PATH.", file=sys.stderr)
        yield None
        return
    command = [str(PYTHON), "-P", str(Path(__file__).with_name(worker)), str(torch.get_num_threads())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(COMFYUI), str(Path(__file__).parent)])}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder, env=environment
    ) as process:
        yield Host(process, folder)
