"""Taking paths and the names of the user and the machine out of text that came from elsewhere."""

import getpass
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from ..report import escaped

# A folder's name may hold spaces and quotes, so everything from a line's first slash to its last one goes.
_PATH = re.compile(
    r"""
    # From an opening quote, or from the start of the word,
    (?: (?<=['"]) (?<!\w.) [^'"\s/\\] [^'"/\\\n]* | [^\s'"(\[=/\\]* )
    # over all the folders,
    [/\\] (?: .* [/\\] )?
    # to the end of the file's name.
    .*? (?: \.\w{1,12} (?= [\s'":,)\]] ) | (?= ['"] (?!\w) | [:,]\s | \)?\.?$ ) )
    """,
    re.VERBOSE | re.MULTILINE,
)
_VARIABLES = ("USER", "USERNAME", "LOGNAME", "USERDOMAIN", "COMPUTERNAME", "HOSTNAME")


def anonymous(text: str) -> str:
    text = _PATH.sub("<path>", text)
    if names := sorted(_names(), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, names))})(?![^\W_])", "<name>", text, flags=re.I)
    return escaped(text)


def _names() -> set[str]:
    machine = platform.node()
    names = {machine, machine.partition(".")[0], *(os.environ.get(variable, "") for variable in _VARIABLES)}
    with suppress(OSError, KeyError, ImportError, RuntimeError):  # A container's user may have neither.
        names.add(Path.home().name)
        names.add(getpass.getuser())
    return names - {""}
