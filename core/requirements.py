"""Saying what to install, before a missing or old package fails somewhere deep."""

import importlib
import sys
from pathlib import Path

from .errors import KilnError, brief

REQUIREMENTS = Path(__file__).resolve().parents[1] / "requirements.txt"
MEDIA = ("numpy", "pillow", "av", "chardet", "natsort", "pyyaml")
MODELS = ("safetensors", "transformers", "diffusers", "einops")
TRAINING = (*MEDIA, "safetensors", "filelock")
"""With `MODELS` besides for our own families."""
OLDEST_TORCH = "2.6"
"""The first with `torch.accelerator`. It is not in requirements.txt, where pip could replace the user's own build."""

_MODULES = {"pillow": "PIL", "pyyaml": "yaml"}


def require(*packages: str) -> None:
    """A job that needs safetensors handles tensors, and so needs PyTorch too."""
    from packaging.version import Version

    if "safetensors" in packages:
        require_torch()
    minimum = dict(line.split(">=") for line in REQUIREMENTS.read_text(encoding="utf-8").split())
    problems = {}
    for package in packages:
        module = _MODULES.get(package, package)
        try:
            found = importlib.import_module(module).__version__
        except ImportError as error:
            problems[package] = "is not installed" if error.name == module else f"fails to import ({error})"
        else:
            if Version(Version(found).base_version) < Version(minimum[package]):
                problems[package] = f"{found} is too old"
    if problems:
        causes = " and ".join(f"{package} {problem}" for package, problem in problems.items())
        wanted = " ".join(f'"{package}>={minimum[package]}"' for package in problems)
        raise KilnError(f'{causes}: run "{sys.executable}" -m pip install {wanted} and start again.')


def require_torch() -> None:
    from packaging.version import Version

    try:
        import torch
    except (ImportError, OSError) as error:
        problem = "is not installed" if getattr(error, "name", "") == "torch" else f"fails to import ({brief(error)})"
    else:
        if Version(torch.__version__).release >= Version(OLDEST_TORCH).release:
            return
        problem = f"{torch.__version__} is too old"
    raise KilnError(
        f"PyTorch {problem}, and Framekiln needs {OLDEST_TORCH} or later: "
        f'install the build for your GPU into "{sys.executable}", as pytorch.org or ComfyUI\'s README describes.'
    )
