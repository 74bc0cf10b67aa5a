"""The HTTP application, and the one place where an error becomes a response."""

import asyncio
import logging
import re
import time
from collections.abc import Mapping

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from logitree.core.errors import LogitreeError, OverloadedError, UnauthorizedError, with_remedy
from logitree_server import logs, page, rerank
from logitree_server.access import Browsers, ForeignError, check_key
from logitree_server.host.catalog import Catalog
from logitree_server.json_routes import json_routes
from logitree_server.metrics import Metrics
from logitree_server.model_holds import ModelHolds
from logitree_server.openai.messages import error_reply
from logitree_server.openai.routes import OpenAIRoutes
from logitree_server.protocol.rest_routes import kserve_routes
from logitree_server.settings import Settings

_log = logging.getLogger(__name__)

_HEALTH = re.compile(r"/health|/v2/health/(live|ready)|/v2/models/[^/]+(/versions/[^/]+)?/ready")


def http_app(catalog: Catalog, settings: Settings, metrics: Metrics) -> ASGIApp:
    async def scrape(_: Request) -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    routes = [
        *json_routes(catalog),
        *kserve_routes(catalog),
        *OpenAIRoutes(catalog, settings.logprobs_mode).routes,
    ]
    routes += [*rerank.rerank_routes(catalog), *page.page_routes(), Route("/metrics", scrape)]
    kinds = LogitreeError, HTTPException, ClientDisconnect
    middleware = [Middleware(_Guard, settings, metrics), Middleware(ModelHolds)]
    if origins := settings.allowed_origins:  # So that those pages can read the replies too.
        cors = Middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])
        middleware.insert(0, cors)
    app = Starlette(
        routes=routes,
        exception_handlers=dict.fromkeys(kinds, error_response),
        middleware=middleware,
    )
    app.router.redirect_slashes = False  # To curl, a redirect is an empty reply.
    app.state.limits = settings.limits
    return app


class _Guard:
    """What every call goes through: its id, the key, errors of last resort, and the metrics."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._key, self._metrics = app, settings.api_key, metrics
        self._browsers = Browsers(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, status, started = dict(scope["headers"]), 0, time.monotonic()
        name = logs.begin_request(headers.get(b"x-request-id", b"").decode("latin-1"))
        is_health = _HEALTH.fullmatch(scope["path"])

        async def send_named(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", name.encode())]
            await send(message)

        try:
            if not (self._key or is_health):
                self._browsers.check(headers)
            if not (is_health or scope["path"] in page.PATHS):
                check_key(self._key, headers.get(b"authorization", b""))
            await self._app(scope, receive, send_named)
        except (Exception, asyncio.CancelledError) as error:  # The second, once the grace is over.
            if not status:
                response = await error_response(Request(scope), error)
                await response(scope, receive, send_named)
        finally:
            if not (is_health or scope["path"] == "/metrics"):
                route = scope["route"].path if "route" in scope else "none"
                self._metrics.record("http", route, str(status), started)


async def error_response(request: Request, error: BaseException) -> Response:
    def response(message: str, status: int, headers: Mapping[str, str] | None = None) -> Response:
        if (path := request.scope["path"]) in rerank.PATHS:
            body = rerank.error_reply(message, status)
        elif path.startswith("/v1/"):
            body = error_reply(message, status)
        else:
            body = msgspec.json.encode({"error": message})
        return Response(body, status, headers, "application/json")

    match error:
        case OverloadedError():
            return response(str(error), error.http_status, {"retry-after": "1"})
        case UnauthorizedError() if not isinstance(error, ForeignError):
            return response(str(error), error.http_status, {"www-authenticate": "Bearer"})
        case LogitreeError():
            return response(with_remedy(str(error)), error.http_status)
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
            if error.status_code == 404:
                message += ". Try POST /score, /score/text or /choose, or GET /openapi.json"
            return response(message, error.status_code, error.headers)
        case ClientDisconnect():
            return Response(status_code=499)  # Nobody is there to read it.
        case asyncio.CancelledError():
            return response("the server has stopped", 503)
        case _:
            _log.error("A call failed", exc_info=error)
            return response("internal error", 500)
