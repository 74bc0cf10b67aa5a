"""/rerank, as Cohere, Jina and text-embeddings-inference have it. The body says which is meant."""

import secrets
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
from msgspec import UNSET, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from logitree.core.errors import InvalidRequestError
from logitree.core.fields import about
from logitree.core.offload import offload
from logitree.core.ranking import Ranked, Ranking, RerankRequest, rank
from logitree.core.results import Stats
from logitree_server.host.catalog import Catalog
from logitree_server.model_holds import hold
from logitree_server.protocol.bodies import decode_json, limits_of, post, respond
from logitree_server.settings import Limits

PATHS = "/rerank", "/v1/rerank", "/v2/rerank"

_Documents = list[str | dict[str, Any]] | None
_ERROR_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy"}
_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])


class RerankBody(RerankRequest, kw_only=True):
    """Has either documents or texts."""

    documents: Annotated[_Documents, about("Texts, or objects with a `text`.")] = None
    texts: Annotated[_Documents, about("The same, for text-embeddings-inference's reply.")] = None
    model: Annotated[str | None, about("Which of several. A server of one takes any name.")] = None
    return_documents: Annotated[bool, about("Give each result its document.")] = False
    return_text: Annotated[bool, about("The same.")] = False
    raw_scores: Annotated[bool, about("Give the scores before they are put into [0, 1].")] = False

    @property
    def echoes(self) -> bool:
        return self.return_documents or self.return_text

    @property
    def ignored(self) -> list[str]:
        return sorted([*self.extra, *["key"] * (self.key is not UNSET)])


class RerankResult(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    raw_score: float | None = None
    document: dict[str, Any] | None = None
    truncated: bool = False


class RerankUsage(Struct):
    total_tokens: int


class RerankReply(Struct, omit_defaults=True):
    id: str
    model: str
    results: list[RerankResult]
    usage: RerankUsage
    meta: dict[str, Any]
    stats: Stats
    method: str | None = None
    truncated: tuple[int, ...] = ()
    ignored_fields: tuple[str, ...] = ()


class RankedText(Struct, omit_defaults=True):
    index: int
    score: float
    text: Any = None
    truncated: bool = False


class RerankError(Struct):
    """The same words, where each of the three APIs has them."""

    error: str
    message: str
    detail: str
    error_type: str


def error_reply(message: str, status: int) -> bytes:
    kind = _ERROR_TYPES.get(status, "Validation")
    return msgspec.json.encode(RerankError(message, message, message, kind))


def rerank_routes(catalog: Catalog) -> list[Route]:
    async def endpoint(request: Request, body: bytes) -> Response:
        asked = await offload(len(body), lambda: _read(body, limits_of(request)))
        name = "documents" if asked.texts is None else "texts"
        held = await hold(request, catalog, asked.model)
        ranking = await rank(held.infer, asked, getattr(asked, name), name)
        model = (await held.info()).name if asked.texts is None else None
        reply = await offload(len(body), lambda: _written(asked, ranking, model))
        if model is None and asked.ignored:  # A list has no room for them.
            return await respond(request, reply, {"x-ignored-fields": _header(asked.ignored)})
        return await respond(request, reply)

    return [post(path, endpoint) for path in PATHS]


def _read(body: bytes, limits: Limits) -> RerankBody:
    fields = decode_json(body, _decoder, limits)
    for name in fields.keys() & {"documents", "texts", "rank_fields"}:
        limits.check_list(fields[name])
    if ((asked := RerankBody.parse(fields)).documents is None) == (asked.texts is None):
        raise InvalidRequestError("send either documents or texts, as a list of strings")
    return asked


def _written(asked: RerankBody, ranking: Ranking, model: str | None) -> bytes:
    if model is None:
        return msgspec.json.encode([_ranked_text(asked, own) for own in ranking])
    meta: dict[str, Any] = {"tokens": {"input_tokens": ranking.token_count}}
    if ranking.truncated:  # Where Cohere's client looks.
        meta["warnings"] = [f"{len(ranking.truncated)} of the documents were cut: see `truncated`"]
    reply = RerankReply(
        f"rerank-{secrets.token_hex(12)}",
        model,
        [_result(asked, own) for own in ranking],
        RerankUsage(ranking.token_count),
        meta,
        ranking.stats,
        ranking.method,
        ranking.truncated,
        tuple(asked.ignored),
    )
    return msgspec.json.encode(reply)


def _result(asked: RerankBody, own: Ranked) -> RerankResult:
    document = {"text": own.document} if isinstance(own.document, str) else own.document
    raw, shown = own.raw_score if asked.raw_scores else None, document if asked.echoes else None
    return RerankResult(own.index, own.relevance_score, raw, shown, own.truncated)


def _ranked_text(asked: RerankBody, own: Ranked) -> RankedText:
    score = own.raw_score if asked.raw_scores else own.relevance_score
    return RankedText(own.index, score, own.document if asked.echoes else None, own.truncated)


def _header(names: list[str]) -> str:
    return ",".join(quote(name[:50]) for name in names[:20])[:1000]
