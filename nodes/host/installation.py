"""A ComfyUI on disk: its version, and getting at the packages that it needs. Imports none of them."""

import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ...core.errors import KilnError

OLDEST = "0.29.0"
"""As `requires-comfyui` in pyproject.toml."""

_PACK = Path(__file__).resolve().parents[2]
_SIGNS = ("torch", "comfy_kitchen")
"""A Python that has these is taken to have the host's requirements."""


class _Environment(NamedTuple):
    python: Path
    packages: Path
    version: str


def version_of(folder: Path) -> str:
    """Refuses what is no ComfyUI, or too old a one."""
    if not (folder / "comfy/sd.py").is_file() or not (folder / "folder_paths.py").is_file():
        raise KilnError(f"{folder} is no ComfyUI: give --comfyui the folder that holds its main.py and comfy/.")
    stamp = folder / "comfyui_version.py"
    found = re.search(rb"__version__ *= *[\"'](\d+(?:\.\d+)*)", stamp.read_bytes()) if stamp.is_file() else None
    version = found[1].decode() if found else ""
    if _numbers(version) < _numbers(OLDEST):
        raise KilnError(f"The ComfyUI in {folder} is {version or 'too old'}: update it to {OLDEST} or later.")
    return version


def reach_packages(folder: Path) -> Path | None:
    """If this Python lacks the host's packages, puts those of the host's own in front, and returns their folder.

    In front, as its torchvision and kernels are built for its PyTorch. So this must come before any import of that.
    """
    missing = next((package for package in _SIGNS if not find_spec(package)), None)
    if not missing:
        return None
    own = next(_environments(folder), None)
    if not own or own.version != sysconfig.get_python_version() or "torch" in sys.modules:
        raise lacking(folder, missing)
    before = list(sys.path)
    site.addsitedir(str(own.packages))
    first = next((place for place, entry in enumerate(before) if entry.endswith("-packages")), len(before))
    sys.path[:] = [*before[:first], *(entry for entry in sys.path if entry not in before), *before[first:]]
    return own.packages


def lacking(folder: Path, package: str) -> KilnError:
    own = next(_environments(folder), None)
    if own and str(own.packages) in sys.path:
        return KilnError(f"ComfyUI's Python lacks {package}: run {install_command(folder)}.")
    python = f'"{own.python}"' if own else "the Python that runs ComfyUI, followed by"
    return KilnError(
        f'This Python lacks {package}, which ComfyUI needs: in place of framekiln, run {python} "{_PACK}".'
    )


def install_command(folder: Path) -> str:
    own = next(_environments(folder), None)
    python = own.python if own and str(own.packages) in sys.path else sys.executable
    return f'"{python}" -m pip install -r "{folder / "requirements.txt"}"'


def _environments(folder: Path) -> Iterator[_Environment]:
    """Where comfy-cli, the manual install and the portable build keep the host's Python."""
    folder = folder.resolve()
    for home in (place / name for place in (folder, folder.parent) for name in (".venv", "venv")):
        config = home / "pyvenv.cfg"
        stated = config.is_file() and re.search(rb"^version(?:_info)? *= *(\d+\.\d+)", config.read_bytes(), re.M)
        version = stated[1].decode() if stated else ""
        layouts = {"bin/python": f"lib/python{version}/site-packages", "Scripts/python.exe": "Lib/site-packages"}
        for python, packages in layouts.items():
            if stated and (home / packages).is_dir():
                yield _Environment(home / python, home / packages, version)
    home = folder.parent / "python_embeded"
    for library in home.glob("python3??.dll"):
        yield _Environment(home / "python.exe", home / "Lib/site-packages", f"3.{library.stem[-2:]}")


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
