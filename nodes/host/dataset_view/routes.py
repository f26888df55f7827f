"""The dataset view's routes, and the guard before all of them."""

import asyncio
from functools import cache, partial
from types import ModuleType

from aiohttp import web

from ....core.errors import KilnError, explained
from ....core.requirements import MEDIA, require
from ..requests import is_same_origin, refusal

_ROUTES = {
    "get": ("folders", "items", "check", "thumbnail", "clip"),
    "post": ("folder", "captions", "left_out", "plan", "upload"),
}


def add_routes(routes: web.RouteTableDef) -> None:
    for method, names in _ROUTES.items():
        for name in names:
            routes.route(method.upper(), f"/framekiln/dataset/{name}")(partial(_guarded, f"{method}_{name}"))


async def _guarded(handler: str, request: web.Request) -> web.StreamResponse:
    if not is_same_origin(request):
        return refusal(403, "A page from another origin cannot use the dataset view.")
    try:
        with explained():
            return await getattr(await asyncio.to_thread(_handlers), handler)(request)
    except KilnError as error:
        return refusal(400, str(error))


@cache
def _handlers() -> ModuleType:
    """They need packages that a bare ComfyUI lacks."""
    require(*MEDIA)
    from . import handlers

    return handlers
