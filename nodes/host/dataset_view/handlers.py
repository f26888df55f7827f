"""Reading the view's requests. Whatever touches the disk runs on a thread, so that the server keeps answering."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web

from ....core.errors import KilnError
from ....core.settings.dataset import DatasetOptions
from ....core.settings.declaring import declared
from ...common import take_settings
from .. import folders
from . import files, listing, receiving

MAX_BATCH = 100_000
_TEXT = (str, type(None))
_AS_SENT = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox"}
_FOR_GOOD = {"Cache-Control": "private, max-age=31536000, immutable"}

_decoders = ThreadPoolExecutor(3, "framekiln-thumbnails")
"""Apart from the loop's own threads, which also send the host's files."""


async def _json(work: Callable[..., Any], *arguments: Any) -> web.Response:
    text = await asyncio.to_thread(lambda: json.dumps(work(*arguments), separators=(",", ":")))
    return web.json_response(text=text, headers={"Cache-Control": "no-store"})


async def _body(request: web.Request, **kinds: Any) -> dict[str, Any]:
    try:
        body = await request.json() if request.content_type == "application/json" else None
    except (ValueError, LookupError, RecursionError):
        body = None
    return _fields(body, kinds)


def _fields(value: Any, kinds: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(name in value and isinstance(value[name], kinds[name]) for name in kinds):
        raise KilnError(f"Send a JSON object with {', '.join(kinds)}, as application/json.")
    if any(isinstance(each, list) and len(each) > MAX_BATCH for each in value.values()):
        raise KilnError(f"A request takes at most {MAX_BATCH:,} files: send fewer at a time.")
    return value


async def get_folders(request: web.Request) -> web.Response:
    return await _json(lambda: {"folders": listing.dataset_names()})


async def get_items(request: web.Request) -> web.Response:
    return await _json(lambda: listing.items(_options(request.query)))


def _options(query: Any) -> DatasetOptions:
    """`options` holds the node's widgets, of which the dataset's own are taken."""
    try:
        widgets = _fields(json.loads(query.get("options", "{}")), {})
    except (ValueError, RecursionError) as error:
        raise KilnError("options is not JSON: send an object of the node's inputs.") from error
    for about in declared(DatasetOptions).values():
        if not isinstance(widgets.get(about.public, about.kind()), int | float if about.kind is float else about.kind):
            raise KilnError(f"{about.public} is not of the kind that the node takes: correct it.")
    return DatasetOptions(folders.data_path(query.get("folder", "")), **take_settings(widgets, DatasetOptions))


async def get_check(request: web.Request) -> web.Response:
    return await _json(listing.progress_of, request.query.get("id", ""))


async def get_thumbnail(request: web.Request) -> web.Response:
    address, whole = request.query.get("file", ""), "whole" in request.query
    data = await asyncio.get_running_loop().run_in_executor(_decoders, files.thumbnail, address, whole)
    return web.Response(body=data, content_type="image/jpeg", headers=_AS_SENT | _FOR_GOOD)


async def get_clip(request: web.Request) -> web.FileResponse:
    path = await asyncio.to_thread(files.clip_file, request.query.get("file", ""))
    return web.FileResponse(path, headers=_AS_SENT | {"Content-Type": "video/mp4"})  # Players go by the content.


async def post_folder(request: web.Request) -> web.Response:
    name = (await _body(request, name=str))["name"]
    return await _json(lambda: {"folder": files.make_folder(name)})


async def post_captions(request: web.Request) -> web.Response:
    kinds = {"file": str, "text": _TEXT, "was": _TEXT}
    edits = [_fields(edit, kinds) for edit in (await _body(request, edits=list))["edits"]]
    return await _json(lambda: {"answers": files.save_captions(edits)})


async def post_left_out(request: web.Request) -> web.Response:
    edits = [_fields(edit, {"file": str, "out": bool}) for edit in (await _body(request, edits=list))["edits"]]
    return await _json(lambda: {"answers": files.set_left_out(edits)})


async def post_plan(request: web.Request) -> web.Response:
    body = await _body(request, folder=str, names=list)
    return await _json(receiving.plan, body["folder"], [str(name) for name in body["names"]])


async def post_upload(request: web.Request) -> web.Response:
    return web.json_response(await receiving.receive(request))
