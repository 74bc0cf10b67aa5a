"""Gives an HTTP request one language model, which no swap changes until its reply has ended."""

from contextlib import ExitStack
from typing import cast

import msgspec
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from logitree.core import vocabulary
from logitree.core.errors import InvalidRequestError
from logitree.core.fingerprints import lenient
from logitree.core.vocabulary import ModelInfo
from logitree_server.host.catalog import Catalog
from logitree_server.host.in_process import InProcess

_HOLDS = "logitree.holds"


class Holding:
    """Around the routes, since a stream outlives its endpoint, and may never be started."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as scope[_HOLDS]:
            await self._app(scope, receive, send)


def holds(request: Request) -> ExitStack:
    return cast(ExitStack, request.scope[_HOLDS])


class Held:
    """`asked` is a body's `model`. A server of one model takes any value."""

    def __init__(self, request: Request, catalog: Catalog, asked: object) -> None:
        names = catalog.names
        if len(names) > 1 and not isinstance(asked, str | None):
            raise InvalidRequestError(f"model must be a string: one of {', '.join(names)}")
        name = asked if isinstance(asked, str) else None
        self.host = InProcess(holds(request).enter_context(catalog.hold(name)))
        self.infer = lenient(self.host.infer)
        self.name = name if name in names else next(iter(names), None)

    async def info(self) -> ModelInfo:
        """Asked each time, since a gateway is not told of a swap."""
        info = await vocabulary.model_info(self.infer)
        return info if self.name is None else msgspec.structs.replace(info, name=self.name)
