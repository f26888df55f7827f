"""An upload, streamed to disk. Its form has the fields of the host's own /upload/image."""

import asyncio
from dataclasses import asdict
from typing import Any

from aiohttp import BodyPartReader, web

from ....core.curate.archives import MAX_ZIP_BYTES, unpack
from ....core.curate.uploads import MAX_BYTES, Inbox, Receipt, check_size, occupant, require_room, with_companions
from ....core.errors import KilnError
from ....core.files import sweep_partials
from ....core.media.types import suffix_of
from ....core.paths import MAX_PATH_LENGTH
from .. import folders

_FIELDS = ("subfolder", "name", "overwrite")
_OVERWRITE = {"true": True, "1": True, "false": False, "0": False}
_BLOCK = 1024**2
_FORM_BYTES = 64 * 1024
_USAGE = "Send multipart/form-data with subfolder, optionally name and overwrite, and then the file as image."


def inbox_of(folder: str) -> Inbox:
    return Inbox(folders.data_path(folder), folders.editable_roots())


def plan(folder: str, names: list[str]) -> dict[str, Any]:
    """What would become of these files, so that the page can ask before it sends any."""
    inbox, receipt = inbox_of(folder), Receipt()
    sweep_partials(inbox.folder)
    places = inbox.plan(names, receipt)
    present = [name for name, path in places.items() if occupant(path)]
    return {"not_taken": receipt.not_taken, "present": present, "tied": sorted(with_companions(present, places))}


async def receive(request: web.Request) -> dict[str, Any]:
    fields, part = await _form(request)
    name, overwrite = fields.get("name") or part.filename or "", _OVERWRITE.get(fields.get("overwrite", ""))
    inbox, receipt = await asyncio.to_thread(inbox_of, fields.get("subfolder", "")), Receipt()
    is_zip = suffix_of(name) == ".zip"
    if not is_zip and not await asyncio.to_thread(inbox.plan, [name], receipt):
        raise KilnError(f"{name[:200]} was not taken: {receipt.not_taken[name].rstrip('.')}.")
    limit = MAX_ZIP_BYTES if is_zip else MAX_BYTES[suffix_of(name)]
    declared = max(0, (request.content_length or 0) - _FORM_BYTES)
    check_size(name, declared, limit)
    require_room(inbox.folder, declared, name)
    with inbox.staging(name, limit) as staged:
        while block := await part.read_chunk(_BLOCK):
            await asyncio.to_thread(staged.write, block)
        if is_zip:
            await asyncio.to_thread(staged.close)
            receipt = await asyncio.to_thread(unpack, staged.path, name[:200], inbox, overwrite)
        else:
            await asyncio.to_thread(inbox.admit, staged, name, bool(overwrite), receipt)
    return asdict(receipt)


async def _form(request: web.Request) -> tuple[dict[str, str], BodyPartReader]:
    if request.content_type != "multipart/form-data":
        raise KilnError(_USAGE)
    fields: dict[str, str] = {}
    try:
        reader = await request.multipart()
        while isinstance(part := await reader.next(), BodyPartReader):
            if part.name == "image":
                return fields, part
            if part.name not in _FIELDS or part.name in fields:
                break
            value = b""
            while len(value) <= 4 * MAX_PATH_LENGTH and (block := await part.read_chunk()):
                value += block
            if not part.at_eof():
                break
            fields[part.name] = value.decode()
    except ValueError as error:
        raise KilnError(_USAGE) from error
    raise KilnError(_USAGE)
