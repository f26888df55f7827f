"""The routes behind the panel and the reports."""

import asyncio
import logging
from typing import Any

from aiohttp import web

from ...core.errors import KilnError
from ...core.train.steering import ACTIONS
from . import live, queue, results


def add_routes() -> None:
    try:
        routes = queue.server().routes
    except (ImportError, AttributeError) as error:
        logging.warning("Framekiln cannot show panels and reports in this version of ComfyUI (%s).", error)
        return
    routes.get("/framekiln/run")(_read_run)
    routes.post(f"/framekiln/run/{{action:{'|'.join(ACTIONS)}}}")(_steer)
    routes.get("/framekiln/workflow")(_read_workflow)


async def _read_run(request: web.Request) -> web.Response:
    try:
        reply = await asyncio.to_thread(_history, request.query)
    except (KilnError, OSError) as error:
        return _refusal(400, str(error))
    training = reply["id"] is not None and reply["id"] == live.steering.run_id
    busy = queue.server().prompt_queue.get_tasks_remaining() > 0
    pending = live.steering.pending() if training else []
    return web.json_response(reply | {"busy": busy, "training": training, "pending": pending})


def _history(query: Any) -> dict[str, Any]:
    from . import history

    if "id" in query:
        return history.of_identity(query["id"], query.get("run", ""))
    return history.latest_of_name(query.get("run", query.get("name", "")), forks="run" not in query)


async def _steer(request: web.Request) -> web.Response:
    if not _is_same_origin(request):
        return _refusal(403, "A page from another origin cannot steer a run.")
    try:
        identity = (await request.json())["id"]
    except (ValueError, LookupError, TypeError, RecursionError):
        identity = None
    if request.content_type != "application/json" or not isinstance(identity, str):
        return _refusal(400, 'Send {"id": ...} as application/json, with the id that GET /framekiln/run gives.')
    try:
        live.steering.ask(identity, request.match_info["action"])
    except KilnError as error:
        return _refusal(409, str(error))
    return web.json_response({"pending": live.steering.pending()})


def _is_same_origin(request: web.Request) -> bool:
    """The host's own check is off with --enable-cors-header, and compares origins only on loopback.

    A browser's word holds behind a proxy too, but it gives none over plain HTTP. Other clients send neither header.
    """
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    origin = request.headers.get("Origin")
    return origin is None or origin.partition("://")[2].lower() == request.host.lower()


async def _read_workflow(request: web.Request) -> web.Response:
    workflow = request.query.get("id", "")
    reply = await asyncio.to_thread(results.of_workflow, workflow)
    stage = live.stage()
    return web.json_response(reply | {"stage": stage if stage and stage["workflow"] == workflow else None})


def _refusal(status: int, sentence: str) -> web.Response:
    return web.json_response({"error": sentence}, status=status)
