"""Tokenizers, from folders on this machine only."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import KilnError
from ..files import read_bytes
from ..wording import advice

_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "spiece.model", "tokenizer_config.json")


@dataclass(frozen=True, eq=False)
class TokenizerFolder:
    names: tuple[str, ...]
    """What the folder may be called."""
    parents: tuple[Path, ...]
    """Where to look for it, in order."""

    @cached_property
    def path(self) -> Path:
        for folder in (parent / name for parent in self.parents for name in self.names):
            if any((folder / file).is_file() for file in _FILES[:-1]):
                return folder
        searched = f" in {' or '.join(map(str, dict.fromkeys(self.parents)))}" if self.parents else ""
        remedy = advice(
            nodes=f"put the text encoder's tokenizer.json and tokenizer_config.json in models/text_encoders/"
            f"{self.names[-1]}",
            command="pass --tokenizers with your ComfyUI folder, or with a folder that holds it",
        )
        raise KilnError(f"No tokenizer folder named {' or '.join(self.names)} was found{searched}: {remedy}.")

    @cached_property
    def digest(self) -> str:
        files = (self.path / name for name in _FILES)
        return hashlib.sha256(b"".join(read_bytes(file) for file in files if file.is_file())).hexdigest()

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        path = self.path
        try:
            # The encoders have no length limit, so the tokenizer's warning about one would mislead.
            return AutoTokenizer.from_pretrained(
                path, local_files_only=True, trust_remote_code=False, model_max_length=1 << 30
            )
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise KilnError(f"The tokenizer in {path} does not load ({error}): restore its files.") from error
