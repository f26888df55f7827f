"""A run's events on their way to the page: live over the websocket, and from its log after a reload."""

import asyncio
import logging
from typing import Any

from ...core.errors import KilnError
from . import folders

MESSAGE = "framekiln.train"
ROUTE = "/framekiln/run"
_MOST_STEPS = 2000
"""Step events in a reply. A longer curve is thinned."""


def _server() -> Any:
    from server import PromptServer

    return PromptServer.instance


def announce(name: str, run: str, event: dict[str, Any], node: str | None) -> None:
    """To every client. `name` is the run name that was asked for, and `run` the folder that it led to."""
    server = _server()
    about = {"name": name, "run": run, "node": node, "prompt_id": getattr(server, "last_prompt_id", None)}
    server.send_sync(MESSAGE, about | {"event": event})


def history(name: str) -> dict[str, Any]:
    """The log of the run that was last trained under this name."""
    from ...core.train.run.folder import WRITTEN_THROUGH
    from ...core.train.run.series import series

    first, *experts = folders.run_folders(name, WRITTEN_THROUGH)
    runs = [run for folder in (first, *experts) if not folder.is_symlink() or folder == first for run in series(folder)]
    latest = max(runs, key=lambda run: run.last_logged())
    events = latest.events()
    steps = [event for event in events if event["event"] == "step"]
    kept = {event["step"] for event in steps[:: -(len(steps) // _MOST_STEPS + 1)]}
    return {
        "run": latest.folder.name,
        "title": name.strip() + latest.folder.name.removeprefix(first.name),
        "events": [event for event in events if event["event"] != "step" or event["step"] in kept],
    }


def add_route() -> None:
    """Without it the panel is still live, and only starts empty after a reload."""
    try:
        from aiohttp import web

        routes = _server().routes
    except (ImportError, AttributeError) as error:
        logging.warning("Framekiln cannot restore training panels in this version of ComfyUI (%s).", error)
        return

    @routes.get(ROUTE)
    async def read(request: Any) -> Any:
        try:
            reply = await asyncio.to_thread(history, request.query.get("name", ""))
        except (KilnError, OSError) as error:
            return web.json_response({"error": str(error)}, status=400)
        return web.json_response(reply | {"busy": _server().prompt_queue.get_tasks_remaining() > 0})
