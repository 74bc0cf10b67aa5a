"""Gives an HTTP request one language model, which no swap changes until its reply has ended."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass

import msgspec
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from logitree.core import vocabulary
from logitree.core.errors import InvalidRequestError, NotFoundError
from logitree.core.host import Infer
from logitree.core.vocabulary import ModelInfo
from logitree_server.host.catalog import Catalog
from logitree_server.host.in_process import InProcess
from logitree_server.host.names import LOGITS, first_of, language_models

_HOLDS = "logitree.holds"


class ModelHolds:
    """Around the routes, since a stream outlives its endpoint, and may never be started."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as scope[_HOLDS]:
            await self._app(scope, receive, send)


@dataclass(frozen=True)
class HeldModel:
    host: InProcess
    name: str | None  # A model that was served or built alone may have none.

    @property
    def infer(self) -> Infer:
        return self.host.infer

    async def info(self) -> ModelInfo:
        """Asked each time, since a swap changes it, and a gateway is not told of one."""
        info = await vocabulary.model_info(self.infer)
        ends = self.host.gives("vocabulary", "token_ends")
        return msgspec.structs.replace(info, name=self.name or info.name, has_token_ends=ends)


async def hold(request: Request, catalog: Catalog, asked: object) -> HeldModel:
    """`asked` is a body's `model`. A server of one model takes any value."""
    if not isinstance(asked, str | None):
        if len(_choices(catalog)) > 1:
            raise InvalidRequestError("model must be a string, which /v1/models lists")
        asked = None
    try:
        return _take(request, catalog, asked)
    except NotFoundError:
        if None in _choices(catalog):  # It keeps the id that it had before others were loaded.
            unnamed = _take(request, catalog, None)
            if (await unnamed.info()).name == asked:
                return unnamed
        raise


async def hold_other(request: Request, catalog: Catalog, asked: object) -> str:
    """A body's `against`, as its nodes are named. A lone model must not answer to a wrong name."""
    if not isinstance(asked, str):
        raise InvalidRequestError("against must name the other model, as /v1/models lists it")
    held = await hold(request, catalog, asked)
    if asked != (only := (await held.info()).name):
        raise NotFoundError(f"unknown model {asked[:100]!r}: there is only {only}")
    return held.name or ""


def hold_all(request: Request, catalog: Catalog) -> list[HeldModel]:
    held = []
    for name in _choices(catalog):
        with suppress(NotFoundError):  # Unloaded this moment.
            held.append(_take(request, catalog, name))
    return held


def _take(request: Request, catalog: Catalog, name: str | None) -> HeldModel:
    own = request.scope[_HOLDS].enter_context(catalog.hold(name))
    if not own.models:
        others = ", ".join(catalog.names)
        remedy = f"load it, or set model to one of {others}" if others else "load it"
        raise NotFoundError(f"the default model is not loaded: {remedy}")
    owners = language_models(model.name for model in own.models.values())
    return HeldModel(InProcess(own), owners[0] if owners else _first(catalog))


def _choices(catalog: Catalog) -> list[str | None]:
    """What `Catalog.hold` takes for each language model."""
    unnamed = catalog.models.keys() & {LOGITS, "vocabulary"} and _first(catalog) is None
    return [None, *catalog.names] if unnamed else [*catalog.names]


def _first(catalog: Catalog) -> str | None:
    return first_of({name: model.config for name, model in catalog.models.items()})
