"""The page at `/`, and the OpenAPI description. None of it needs a key."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from logitree_server.openapi import description

_HERE = Path(__file__).parent
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{file.name}": (file.name, "text/javascript") for file in _HERE.glob("*.js")},
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

PATHS = frozenset({*_FILES, "/openapi.json"})


def page_routes() -> list[Route]:
    def route(path: str, read: Callable[[], bytes], media_type: str) -> Route:
        read = cache(read)

        async def endpoint(_: Request) -> Response:
            return Response(read(), headers=_HEADERS, media_type=media_type)

        return Route(path, endpoint)

    routes = [route(path, (_HERE / name).read_bytes, kind) for path, (name, kind) in _FILES.items()]
    return [
        *routes,
        route("/openapi.json", lambda: msgspec.json.encode(description()), "application/json"),
    ]
