"""Parsing TOML, JSON and JSONL files, with errors that say where and why."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from ...errors import KilnError
from ...media.limits import Unusable
from ...media.text import read_text
from ..notes import Notes
from .scan import Scanner

_LINE_NUMBER = re.compile(r"at line ([0-9]+)")


def read_document(path: Path, limit: int, scanner: Scanner, notes: Notes) -> str:
    file = scanner.file_at(path)
    try:
        if file.problem:
            raise Unusable(file.problem)
        content, guess = read_text(file.path, limit)
    except Unusable as error:
        raise KilnError(f"Cannot use {path} ({error}): give a UTF-8 text file within the size limit.") from error
    except OSError as error:
        raise KilnError(f"Cannot read {path} ({error.strerror}): check its permissions.") from error
    if guess:
        notes.name(f"File is not UTF-8 and was read as {guess}; check it and save it as UTF-8", path)
    if not content.strip():
        raise KilnError(f"{path} is empty: give a dataset config or a metadata file.")
    return content


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        where = _LINE_NUMBER.search(str(error))
        line = text.split("\n")[int(where[1]) - 1] if where else text.rpartition("\n")[2]
        raise KilnError(f"{path} is not valid TOML ({_cause(error)}): {_remedy(line)}.") from error


def parse_json(text: str, path: Path, notes: Notes, first_line: int = 1) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                notes.name(f"Key given twice in {path.name}, where the last one counts", key)
            values[key] = value
        return values

    try:
        return json.loads(text, object_pairs_hook=table)
    except json.JSONDecodeError as error:
        where = f"line {first_line + error.lineno - 1}, column {error.colno}"
        trailing_comma = text[: error.pos].rstrip().endswith(",") and text[error.pos : error.pos + 1] in ("}", "]")
        nearby = text[max(0, error.pos - 1) : error.pos + 3]
        remedy = "remove the comma before it" if trailing_comma else _remedy(nearby)
        raise KilnError(f"{path} is not valid JSON at {where} ({error.msg}): {remedy}.") from error
    except (ValueError, RecursionError) as error:
        raise KilnError(f"{path} is not valid JSON ({_cause(error)}): correct it.") from error


def _cause(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:200]


def _remedy(nearby: str) -> str:
    if "```" in nearby:
        return "remove the ``` lines around it"
    if nearby.lstrip().startswith(("//", "/*", "#")):
        return "remove the comment"
    if "\\" in nearby:
        return "write / in paths, or double each backslash"
    if re.search("[“”‘’]", nearby):
        return "use straight quotes"
    if "\xa0" in nearby:
        return "replace the non-breaking spaces with plain ones"
    return "correct that line"
