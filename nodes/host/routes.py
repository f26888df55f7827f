"""The routes behind the panel and the reports."""

import asyncio
import logging
from typing import Any

from aiohttp import web

from ...core.errors import KilnError
from ...core.train.steering import ACTIONS
from . import live, queue, results
from .dataset_view import routes as dataset_view
from .requests import is_same_origin, refusal


def add_routes() -> None:
    try:
        routes = queue.server().routes
    except (ImportError, AttributeError) as error:
        logging.warning("Framekiln cannot show panels and reports in this version of ComfyUI (%s).", error)
        return
    routes.get("/framekiln/run")(_read_run)
    routes.post(f"/framekiln/run/{{action:{'|'.join(ACTIONS)}}}")(_steer)
    routes.get("/framekiln/workflow")(_read_workflow)
    dataset_view.add_routes(routes)


async def _read_run(request: web.Request) -> web.Response:
    try:
        reply = await asyncio.to_thread(_history, request.query)
    except (KilnError, OSError) as error:
        return refusal(400, str(error))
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
    if not is_same_origin(request):
        return refusal(403, "A page from another origin cannot steer a run.")
    try:
        identity = (await request.json())["id"]
    except (ValueError, LookupError, TypeError, RecursionError):
        identity = None
    if request.content_type != "application/json" or not isinstance(identity, str):
        return refusal(400, 'Send {"id": ...} as application/json, with the id that GET /framekiln/run gives.')
    try:
        live.steering.ask(identity, request.match_info["action"])
    except KilnError as error:
        return refusal(409, str(error))
    return web.json_response({"pending": live.steering.pending()})


async def _read_workflow(request: web.Request) -> web.Response:
    workflow = request.query.get("id", "")
    reply = await asyncio.to_thread(results.of_workflow, workflow)
    stage = live.stage()
    return web.json_response(reply | {"stage": stage if stage and stage["workflow"] == workflow else None})
