"""Reading the small text files that configure a command."""

from pathlib import Path
from typing import Any

from ..data.notes import Notes
from ..data.sources.documents import parse_json, parse_toml
from ..errors import KilnError
from ..held import patiently
from ..media.limits import Unusable
from ..media.text import read_text
from ..train.run.config import FILE

_MAX_BYTES = 1 << 20


def read_document(file: Path, notes: list[str]) -> Any:
    """JSON or TOML by the file's suffix, and otherwise its text."""
    try:
        if file.exists() and not file.is_file():
            raise Unusable("it is not a file")
        text, guess = patiently(lambda: read_text(str(file), _MAX_BYTES))
    except Unusable as error:
        raise KilnError(f"Cannot use {file} ({error}): give a UTF-8 text file within the size limit.") from error
    if guess:
        notes.append(f"{file} is not UTF-8 and was read as {guess}: check its paths and prompts.")
    if file.suffix.lower() == ".toml":
        return parse_toml(text, file)
    if file.suffix.lower() != ".json":
        return text
    document = parse_json(text, file, repeated := Notes(file.parent))
    notes += repeated.warnings()
    return document


def read_table(file: Path, notes: list[str]) -> dict[str, Any]:
    if not isinstance(table := read_document(file, notes), dict) or not table:
        raise KilnError(f"{file} holds no table of flags: give a .toml or .json file, such as a run's {FILE}.")
    return table
