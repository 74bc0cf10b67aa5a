"""The HTTP application, and the one place where an error becomes a response."""

from collections.abc import Mapping

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from logitree.errors import LogitreeError, OverloadedError
from logitree_server.host.in_process import InProcess
from logitree_server.host.repository import Repository
from logitree_server.json_routes import json_routes
from logitree_server.openai.messages import error_reply
from logitree_server.openai.routes import OpenAIRoutes
from logitree_server.page import page_routes
from logitree_server.protocol.rest_routes import kserve_routes


def http_app(repository: Repository) -> Starlette:
    host = InProcess(repository)
    routes = [*json_routes(host.infer), *kserve_routes(repository), *OpenAIRoutes(host).routes]
    kinds = LogitreeError, HTTPException, ClientDisconnect, Exception
    app = Starlette(
        routes=routes + page_routes(), exception_handlers=dict.fromkeys(kinds, error_response)
    )
    app.router.redirect_slashes = False  # To curl, a redirect is an empty reply.
    return app


async def error_response(request: Request, error: Exception) -> Response:
    def response(message: str, status: int, headers: Mapping[str, str] | None = None) -> Response:
        is_openai = request.scope["path"].startswith("/v1/")
        body = (
            error_reply(message, status) if is_openai else msgspec.json.encode({"error": message})
        )
        return Response(body, status, headers, "application/json")

    match error:
        case OverloadedError():
            return response(str(error), error.http_status, {"retry-after": "1"})
        case LogitreeError():
            return response(str(error), error.http_status)
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
            if error.status_code == 404:
                message += ". Try POST /score, /score/text or /choose, or GET /openapi.json"
            return response(message, error.status_code, error.headers)
        case ClientDisconnect():
            return Response(status_code=499)  # Nobody is there to read it.
        case _:  # Starlette raises it again afterwards, and uvicorn logs it.
            return response("internal error", 500)
