"""The JSON routes. They reach the ensembles through `Infer` alone, so any host will do."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from logitree.core.answers import answer
from logitree.core.call import Call
from logitree.core.errors import InvalidRequestError, NotFoundError
from logitree.core.host import Infer
from logitree.core.offload import offload, while_awaited
from logitree.core.results import Candidate, Stats
from logitree.core.routes import ROUTES
from logitree.core.routes.divergence import DivergenceCall, against
from logitree.core.vocabulary import model_info
from logitree_server.host.catalog import Catalog
from logitree_server.model_holds import hold, hold_other
from logitree_server.protocol.bodies import decode_json, limits_of, post, respond
from logitree_server.settings import Limits

_body_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
_list_decoder = msgspec.json.Decoder(list[msgspec.Raw])
_name_decoder = msgspec.json.Decoder(str | None)
_GAP = b"\xff"  # No UTF-8 has it.


def json_routes(catalog: Catalog) -> list[Route]:
    def route(call: type[Call[Any]]) -> Route:
        async def endpoint(request: Request, body: bytes) -> Response:
            items, fields = await offload(len(body), lambda: _read(body, limits_of(request)))
            held = await hold(request, catalog, name := _name(fields, "model"))
            beside = fields.keys() - (
                {"model"} if held.name and name in (None, held.name) else set()
            )
            infer = held.infer
            if call is DivergenceCall:
                other = await hold_other(request, catalog, _name(fields, "against"))
                infer, beside = against(infer, other), beside - {"against"}
            reply = await answer(infer, items, call.request.parse, call.reply)
            if not items:
                reply = msgspec.structs.replace(reply, stats=await _no_work(held.infer))
            if beside:
                ignored = tuple(sorted(beside.union(reply.ignored_fields)))
                reply = msgspec.structs.replace(reply, ignored_fields=ignored)
            size = len(body) + sum(len(x) * len(x[0]) for x in map(_top, reply.results) if x)
            encoded = await offload(size, lambda: b"".join(_pieces(reply, "results")))
            return await respond(request, encoded)

        return post(call.path, endpoint)

    return list(map(route, ROUTES))


def _top(result: object) -> list[list[Candidate]]:
    return getattr(result, "top_logprobs", None) or []


def _pieces(value: msgspec.Struct, listed: str) -> Iterator[bytes]:
    """As JSON. One call would keep other threads out for seconds, but joining these does not."""
    hollow = msgspec.structs.replace(value, **{listed: [msgspec.Raw(_GAP)]})
    head, tail = msgspec.json.encode(hollow).split(_GAP)
    yield head
    for at, item in enumerate(while_awaited(getattr(value, listed))):
        if at:
            yield b","
        yield from _pieces(item, "top_logprobs") if _top(item) else [msgspec.json.encode(item)]
    yield tail


async def _no_work(infer: Infer) -> Stats:
    """An empty body makes no call, and is the cheapest way to ask which model is served."""
    with suppress(NotFoundError):  # A repository of format 1 cannot say.
        return Stats(model_fingerprint=(await model_info(infer)).fingerprint)
    return Stats()


def _read(body: bytes, limits: Limits) -> tuple[list[msgspec.Raw], dict[str, msgspec.Raw]]:
    """The requests, and the fields beside them."""
    fields = decode_json(body, _body_decoder, limits)
    try:
        limits.check_list(listed := fields.pop("requests"))
        items = _list_decoder.decode(listed)
    except (KeyError, msgspec.ValidationError):
        raise InvalidRequestError('the body must be {"requests": [...]}') from None
    return items, fields


def _name(fields: dict[str, msgspec.Raw], field: str) -> object:
    try:
        return _name_decoder.decode(fields.get(field, b"null"))
    except msgspec.DecodeError:
        return fields[field]  # Unread, since it may be of any size.
