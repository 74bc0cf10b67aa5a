"""The JSON routes. They reach the ensembles through `Infer` alone, so any host will do."""

from collections.abc import Awaitable, Callable, Sequence

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from logitree.core import answers as scoring
from logitree.core.errors import InvalidRequestError
from logitree.core.host import Infer
from logitree.core.offload import offload
from logitree.core.requests import Parser, parse_choice, parse_ids, parse_perplexity, parse_text
from logitree.core.results import Choices, Perplexities, Scores
from logitree_server.protocol.bodies import (
    decode_json,
    limits_of,
    read_body,
    respond,
    unless_abandoned,
)
from logitree_server.settings import Limits

_Answer = Callable[[Infer, Sequence[object], Parser], Awaitable[Scores | Choices | Perplexities]]

_body_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
_list_decoder = msgspec.json.Decoder(list[msgspec.Raw])


def json_routes(infer: Infer) -> list[Route]:
    def route(path: str, answer: _Answer, parse: Parser) -> Route:
        async def endpoint(request: Request) -> Response:
            body = await read_body(request)
            items, beside = await offload(len(body), lambda: _read(body, limits_of(request)))
            reply = await unless_abandoned(request, answer(infer, items, parse))
            if beside:
                ignored = tuple(sorted(beside.union(reply.ignored_fields)))
                reply = msgspec.structs.replace(reply, ignored_fields=ignored)
            return await respond(request, msgspec.json.encode(reply))

        return Route(path, endpoint, methods=["POST"])

    return [
        route("/score", scoring.score, parse_ids),
        route("/score/text", scoring.score, parse_text),
        route("/choose", scoring.choose, parse_choice),
        route("/perplexity", scoring.perplexity, parse_perplexity),
    ]


def _read(body: bytes, limits: Limits) -> tuple[list[msgspec.Raw], set[str]]:
    """The requests, and the names of any fields beside them."""
    fields = decode_json(body, _body_decoder, limits)
    try:
        limits.check_list(listed := bytes(fields.pop("requests")))
        items = _list_decoder.decode(listed)
    except (KeyError, msgspec.ValidationError):
        raise InvalidRequestError('the body must be {"requests": [...]}') from None
    return items, set(fields)
