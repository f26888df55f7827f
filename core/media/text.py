"""Reading text files in whichever encoding an editor chose. The system's code page plays no part."""

import codecs
import os
import re
from typing import NamedTuple

from .limits import Unusable

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY = re.compile(r"[\x00-\x08\x0e-\x19]")
# Double-byte encodings accept much Western text by accident, so each must also yield a run of its own script.
_LEGACY = (
    ("cp932", "Shift-JIS", re.compile(r"[\u3041-\u30ff][\u3041-\u30ff\u4e00-\u9fff]|[\u4e00-\u9fff][\u3041-\u30ff]")),
    ("gb2312", "GB 2312", re.compile(r"[\u4e00-\u9fff]{2}")),
)


class Text(NamedTuple):
    content: str
    """Without byte-order mark, and with LF line ends."""
    guess: str
    """The encoding that was assumed, if the file is not UTF-8 and declares none."""


def read_text(path: str, limit: int) -> Text:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > limit:
            raise Unusable(f"too large: {size:,} bytes, and the limit is {limit:,}")
        return decode_text(file.read(size))


def decode_text(data: bytes) -> Text:
    declared = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    try:
        content, guess = (data.decode(declared), "") if declared else _decode_unmarked(data)
    except UnicodeError as error:
        raise Unusable(f"not text: it is not valid {(declared or 'utf-16').upper()}") from error
    if _BINARY.search(content):
        raise Unusable("not text: it holds binary data, or mixes encodings")
    content = content.replace("\ufeff", "").rstrip("\x1a")
    return Text(content.replace("\r\n", "\n").replace("\r", "\n"), guess)


def _decode_unmarked(data: bytes) -> tuple[str, str]:
    if b"\0" in data:
        little_endian = data[1::2].count(0) >= data[::2].count(0)
        return data.decode("utf-16-le" if little_endian else "utf-16-be"), "UTF-16"
    try:
        return data.decode("utf-8"), ""
    except UnicodeError:
        for encoding, name, script in _LEGACY:
            content = data.decode(encoding, "replace")
            if "\ufffd" not in content and script.search(content):
                return content, name
    return data.decode("cp1252", "replace"), "Windows-1252"
