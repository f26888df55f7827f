"""Unpacking a zip into a dataset folder. Whatever can be refused is, before the first file is written."""

import io
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from ..data.notes import counted
from ..errors import KilnError, brief
from ..media.types import suffix_of
from .uploads import MAX_BYTES, Inbox, Receipt, check_size, occupant, parts_of, require_room, with_companions

MAX_ZIP_BYTES = 16 * 1024**3
MAX_MEMBERS = 100_000
MAX_UNPACKED_BYTES = 64 * 1024**3
MAX_EXPANSION = 100
ANY_EXPANSION_BYTES = 64 * 1024**2
"""A few plain BMPs or captions may well shrink a hundred times."""

_MAX_DIRECTORY_BYTES = 32 * 1024**2
_BLOCK = 1024**2
_ENCRYPTED = 0x1


class _BoundedFile(io.BufferedReader):
    """ZipFile reads a zip's list of files whole, however long it claims to be."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > _MAX_DIRECTORY_BYTES:
            raise BadZipFile(f"it lists far over {MAX_MEMBERS:,} files")
        return super().read(size)


def unpack(file: Path, label: str, inbox: Inbox, overwrite: bool | None) -> Receipt:
    """With `overwrite` None, any clash keeps the whole zip out, so that the user can be asked."""
    receipt = Receipt()
    with _opened(file, label) as archive:
        members = _members(archive, label, receipt)
        places = inbox.plan(members, receipt)
        _check_sizes({name: members[name] for name in places}, file.stat().st_size, label, inbox.folder)
        if not overwrite:
            receipt.clashes = [name for name, path in places.items() if _differs(members[name], occupant(path))]
            if receipt.clashes and overwrite is None:
                return receipt
            receipt.clashes = sorted(with_companions(receipt.clashes, places))
        for name in sorted(places.keys() - receipt.clashes):
            try:
                with inbox.staging(name, members[name].file_size) as staged, archive.open(members[name]) as packed:
                    while block := packed.read(_BLOCK):
                        staged.write(block)
                    inbox.admit(staged, name, bool(overwrite), receipt)
            except (BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError) as error:
                receipt.not_taken[name] = f"damaged in {label} ({brief(error)})"
            except KilnError as error:
                raise KilnError(f"{label} stopped after {counted(len(receipt.added), 'whole file')}. {error}") from None
    return receipt


@contextmanager
def _opened(file: Path, label: str) -> Iterator[ZipFile]:
    with _BoundedFile(io.FileIO(file)) as bounded:
        try:
            archive = None
            with suppress(UnicodeDecodeError):  # macOS writes UTF-8 names without saying so.
                archive = ZipFile(bounded, metadata_encoding="utf-8")
            archive = archive or ZipFile(bounded)
        except (BadZipFile, ValueError, OSError, NotImplementedError) as error:
            raise KilnError(f"{label} cannot be read as a zip ({brief(error)}): zip the folder again.") from error
        with archive:
            yield archive


def _members(archive: ZipFile, label: str, receipt: Receipt) -> dict[str, ZipInfo]:
    if len(archive.infolist()) > MAX_MEMBERS:
        raise KilnError(f"{label} holds over {MAX_MEMBERS:,} files: split it.")
    members: dict[str, ZipInfo] = {}
    for member in archive.infolist():
        if (name := member.filename).endswith(("/", "\\")):
            continue
        try:
            parts_of(name)
        except KilnError:
            raise KilnError(f"{label} holds {name[:200]!r}, a path that leads out: zip the folder again.") from None
        if member.flag_bits & _ENCRYPTED:
            raise KilnError(f"{label} has a password: zip the folder again without one.")
        # zipfile unpacks the other methods without a bound on their size, or not at all.
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise KilnError(f"{label} is not compressed with Deflate: unpack it yourself, and drop the folder.")
        if stat.S_ISLNK(member.external_attr >> 16):
            receipt.not_taken[name] = "a link"
        elif members.setdefault(name, member) is not member:
            receipt.not_taken[name] = "a second file of this name"
    return members


def _check_sizes(members: dict[str, ZipInfo], packed: int, label: str, folder: Path) -> None:
    total = sum(member.file_size for member in members.values())
    if total > min(MAX_UNPACKED_BYTES, max(ANY_EXPANSION_BYTES, MAX_EXPANSION * packed)):
        raise KilnError(
            f"{label} would unpack to {total:,} bytes, over {MAX_EXPANSION} times its size or over "
            f"{MAX_UNPACKED_BYTES // 1024**3} GiB: unpack it yourself, and drop the folder."
        )
    for name, member in members.items():
        check_size(f"{name} in {label}", member.file_size, MAX_BYTES[suffix_of(name)])
    require_room(folder, total, label)


def _differs(member: ZipInfo, present: Path | None) -> bool:
    if present is None:
        return False
    if not present.is_file() or present.stat().st_size != member.file_size:
        return True
    checksum = 0
    with present.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum != member.CRC
