"""Reading text files in whichever encoding an editor chose. The system's code page plays no part."""

import os
import re
from typing import NamedTuple

import chardet

from .limits import Unusable, check_bytes

# Some tools fill a file up with NULs, and DOS ended it with Ctrl-Z.
_PADDING = "\0\x1a\r\n"
_BINARY = re.compile(r"[\x00-\x08\x0e-\x19]")
_CERTAIN = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")


class Text(NamedTuple):
    content: str
    """Without byte-order mark or padding, and with LF line ends."""
    guess: str
    """The encoding that was assumed, if the file is not UTF-8 and declares none."""


def read_text(path: str, limit: int) -> Text:
    with open(path, "rb") as file:
        return decode_text(file.read(check_bytes(os.fstat(file.fileno()).st_size, limit)))


def decode_text(data: bytes) -> Text:
    examined = len(data.rstrip(_PADDING.encode())) or 1
    # With DOS and old Mac code pages in the running, one curly apostrophe makes English text Czech.
    encoding = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=examined)["encoding"]
    if not encoding:
        raise Unusable("not text: it holds binary data")
    content = data.decode(encoding, "replace").replace("\ufeff", "").rstrip(_PADDING)
    if is_binary(content):
        raise Unusable("not text: it holds binary data, or mixes encodings")
    return Text(content.replace("\r\n", "\n").replace("\r", "\n"), "" if encoding.lower() in _CERTAIN else encoding)


def is_binary(text: str) -> bool:
    return bool(_BINARY.search(text))
