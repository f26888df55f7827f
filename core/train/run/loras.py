"""Telling a run's LoRA files apart, and making way for a new one without losing the old."""

import hashlib
from pathlib import Path

from ...errors import KilnError
from ...files import change, read_bytes, unused_name, write_bytes
from ...report import Report
from ...weights.checkpoint import Checkpoint


def tensors_hash(data: bytes) -> str:
    """Of a safetensors file without its header, which a LoRA browser may edit."""
    return hashlib.sha256(memoryview(data)[8 + int.from_bytes(data[:8], "little") :]).hexdigest()


def opened(file: Path) -> Checkpoint | None:
    """None if it is missing, empty or cut short."""
    try:
        return Checkpoint.open(file)
    except KilnError:
        return None


def file_hash(file: Path) -> str | None:
    return tensors_hash(read_bytes(file)) if opened(file) else None


def spare_name(file: Path) -> Path:
    return unused_name(file.parent, file.stem, file.suffix)


def write_lora(file: Path, data: bytes, report: Report, *, outdated: bool = False) -> None:
    """Another LoRA of that name is moved aside, unless it is known to be `outdated`."""
    if not outdated and file_hash(file) not in (None, tensors_hash(data)):
        spare = spare_name(file)
        change(file, lambda: file.rename(spare))
        report.note(f"{file.name} was not the LoRA that the run had on record, so it is kept as {spare.name}.")
    write_bytes(file, data)
