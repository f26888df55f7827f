"""Parsing TOML, JSON, YAML and CSV files, with errors that say where and why."""

import csv
import io
import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from ...errors import KilnError, brief
from ...held import patiently
from ...media.limits import Unusable
from ...media.text import read_text
from ..notes import Notes
from .scan import Scanner

_LINE_NUMBER = re.compile(r"at line ([0-9]+)")
_MAX_YAML_KEYS = 10_000
_MAX_TITLE_ROWS = 20


def read_document(path: Path, limit: int, scanner: Scanner, notes: Notes) -> str:
    file = scanner.file_at(path)
    try:
        if file.problem:
            raise Unusable(file.problem)
        content, guess = patiently(lambda: read_text(file.path, limit))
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


class _YamlLoader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.repeated: list[str] = []

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        self.repeated += [key for key, count in keys.items() if count > 1]
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Merges of merges double at each level."""
        super().flatten_mapping(node)
        if len(node.value) > _MAX_YAML_KEYS:
            raise ValueError(f"a table has over {_MAX_YAML_KEYS:,} keys")


# YAML 1.1 takes 1e-4 for text, and ai-toolkit takes it for a number.
_YamlLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[0-9][0-9.]*[eE][-+]?[0-9]+$"), "0123456789")


def parse_yaml(text: str, path: Path, notes: Notes) -> Any:
    try:
        loader = _YamlLoader(text)
        document = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        line = "".join(text.split("\n")[number : number + 1])
        remedy = "replace the tab with spaces" if "\t" in line else _remedy(line)
        if ":\xa0" in text:  # It makes its key plain text, so the error comes on a later line.
            remedy = _remedy("\xa0")
        raise KilnError(
            f"{path} is not valid YAML at line {number + 1} ({str(error.problem)[:200]}): {remedy}."
        ) from error
    except Exception as error:  # PyYAML lets through whatever the constructor of a date or a tagged value raises.
        raise KilnError(f"{path} is not valid YAML ({_cause(error)}): correct it.") from error
    for key in loader.repeated:
        notes.name(f"Key given twice in {path.name}, where the last one counts", key)
    return document


def parse_csv(text: str, path: Path, is_key: Callable[[str], bool]) -> list[dict[str, str]]:
    """The rows under the header, which is the first row with a column that `is_key`. It also shows the delimiter."""
    lines = list(islice(io.StringIO(text), _MAX_TITLE_ROWS))
    for skipped, line in enumerate(lines):
        for delimiter in ",;\t|":
            if any(is_key(cell.strip().strip('"')) for cell in line.split(delimiter)):
                return _csv_rows(text, path, skipped, delimiter)
    raise KilnError(f"{path} has no header that names a column of files: start it with the line file_name,text.")


def _csv_rows(text: str, path: Path, skipped: int, delimiter: str) -> list[dict[str, str]]:
    reader = csv.reader(
        islice(io.StringIO(text), skipped, None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = []
    line = skipped + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        if twice := [name for name, count in Counter(header).items() if name and count > 1]:
            raise KilnError(f"{path} has two columns named {twice[0][:64]!r}: rename one.")
        # A spreadsheet leaves nameless columns at the end, and pandas one at the start.
        width = max(index for index, name in enumerate(header, 1) if name)
        line += 1
        for cells in reader:
            if "".join(cells[width:]).strip():
                raise KilnError(f"Line {line} of {path} has more cells than the header: put its caption in quotes.")
            if "".join(cells).strip() and [cell.strip() for cell in cells] != header:
                rows.append({name: cell for name, cell in zip(header, cells, strict=False) if name})
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        remedy = "close its quotes, and double those within a caption"
        raise KilnError(f"{path} is not valid CSV at line {line} ({error}): {remedy}.") from error
    return rows


def _cause(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else brief(error)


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
