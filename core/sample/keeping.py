"""Keeping a finished latent whose decoding failed, in the format of ComfyUI's Save Latent and Load Latent."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..errors import KilnError, brief, is_out_of_memory
from ..files import unused_name, write_bytes

SUFFIX = ".latent"
_LATENT = "latent_tensor"
_UNSCALED = "latent_format_version_0"
"""Without a tensor of this name, ComfyUI rescales the latent as Stable Diffusion 1's."""


class UndecodedError(KilnError):
    """Sampling succeeded, and what came after it did not."""

    def __init__(self, message: str, latent: Tensor) -> None:
        super().__init__(message)
        self.latent = latent
        """Raw, as a LATENT socket carries it."""


@contextmanager
def holding(raw: Tensor) -> Iterator[None]:
    """A failure in the block becomes an `UndecodedError`. A cancel stays what it is."""
    try:
        yield
    except KilnError as error:
        raise UndecodedError(str(error), raw) from error
    except (MemoryError, OSError, RuntimeError) as error:
        message = f"Decoding failed ({brief(error)})."
        if is_out_of_memory(error):
            message = "Decoding ran out of memory: close other programs, or lower the VAE's tile size or precision."
        raise UndecodedError(message, raw) from error


@contextmanager
def keeping(stem: str, remedy: str, *folders: Path) -> Iterator[None]:
    """Saves an `UndecodedError`'s latent in the first of `folders` that takes it, and names the file in the error."""
    try:
        yield
    except UndecodedError as error:
        data = save({_LATENT: error.latent.contiguous(), _UNSCALED: torch.zeros(0)})
        for folder in folders:
            try:
                write_bytes(file := unused_name(folder, stem, SUFFIX), data)
            except KilnError as refusal:
                outcome = f"The finished latent could not be kept either. {refusal}"
            else:
                outcome = f"The finished latent is kept in {file}: {remedy}."
                break
        raise UndecodedError(f"{error} {outcome}", error.latent) from error


def read_latent(file: Path) -> Tensor:
    remedy = f"give a {SUFFIX} file that Framekiln kept, or one from ComfyUI's Save Latent"
    if not file.is_file():
        raise KilnError(f"{file} is not a file: {remedy}.")
    try:
        with safe_open(file, "pt") as stored:
            stored.get_tensor(_UNSCALED)
            return stored.get_tensor(_LATENT).float()
    except SafetensorError as error:
        raise KilnError(f"{file} holds no latent ({brief(error)}): {remedy}.") from error
