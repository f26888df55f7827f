"""What all of our routes share."""

from aiohttp import web


def is_same_origin(request: web.Request) -> bool:
    """The host's own check is off with --enable-cors-header, and compares origins only on loopback.

    A browser's word holds behind a proxy too, but it gives none over plain HTTP. Other clients send neither header.
    """
    if site := request.headers.get("Sec-Fetch-Site"):
        return site in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is None or origin.partition("://")[2].lower() == request.host.lower()


def refusal(status: int, sentence: str) -> web.Response:
    return web.json_response({"error": sentence}, status=status)
