"""The routes. They reach the models through `Host` alone."""

import time
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from logitree.core import vocabulary
from logitree.core.errors import InvalidRequestError, LogitreeError
from logitree.core.long_lists import LONG_BYTES, long_ids
from logitree.core.offload import offload, while_awaited
from logitree_server.host.catalog import Catalog
from logitree_server.model_holds import HeldModel, hold, hold_all
from logitree_server.openai import chat_messages, messages
from logitree_server.openai.answer import Answer
from logitree_server.openai.chat import ChatAnswer
from logitree_server.openai.completions import CompletionAnswer
from logitree_server.protocol.bodies import (
    decode_json,
    event_stream,
    json_response,
    limits_of,
    post,
    respond,
)
from logitree_server.settings import Limits, LogprobsMode

T = TypeVar("T")
R = TypeVar("R", bound=messages.Sampling)

_FIELDS, _NULL = msgspec.json.Decoder(dict[str, msgspec.Raw]), msgspec.Raw(b"null")
_ITEMS, _IDS = msgspec.json.Decoder(list[msgspec.Raw]), msgspec.json.Decoder(messages.Ids)


class OpenAIRoutes:
    def __init__(self, catalog: Catalog, mode: LogprobsMode) -> None:
        self._catalog, self._mode, self._started = catalog, mode, int(time.time())
        self.routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            post("/v1/completions", self._completions),
            post("/v1/chat/completions", self._chat),
            Route("/tokenizer_info", self._tokenizer_info),
            post("/tokenize", self._tokenize),
            post("/detokenize", self._detokenize),
        ]

    async def _models(self, request: Request) -> Response:
        cards = [await self._card(held) for held in hold_all(request, self._catalog)]
        return json_response(messages.ModelList(data=cards))

    async def _model(self, request: Request) -> Response:
        held = await hold(request, self._catalog, request.path_params["name"])
        return json_response(await self._card(held))

    async def _completions(self, request: Request, body: bytes) -> Response:
        asked = await _read(request, body, messages.CompletionRequest)
        return await self._answer(request, asked, CompletionAnswer)

    async def _chat(self, request: Request, body: bytes) -> Response:
        asked = await _read(request, body, chat_messages.ChatRequest, chat_messages.RULES)
        return await self._answer(request, asked, ChatAnswer)

    async def _answer(self, request: Request, asked: R, kind: type[Answer[R, Any]]) -> Response:
        asked.logprobs_mode = asked.logprobs_mode or self._mode
        asked.check_mode()
        held = await hold(request, self._catalog, asked.model)
        info = await held.info()
        answer, limits = kind(held.host.only(info.fingerprint), info, asked), limits_of(request)
        limits.check_requests(asked.choices())
        if asked.stream:
            return event_stream(await answer.events(limits.max_streams))
        return await respond(request, await answer.whole(limits.max_streams))

    async def _tokenizer_info(self, request: Request) -> Response:
        held = await hold(request, self._catalog, request.query_params.get("model"))
        info, decode = await held.info(), partial(vocabulary.detokenize, held.infer)
        bos, eos = [None if x is None else await decode([x]) for x in (info.bos_id, info.eos_id)]
        pad = info.special_tokens.get("pad_token")
        return json_response(
            messages.TokenizerInfo(bos, eos, pad, info.chat_template, info.context)
        )

    async def _tokenize(self, request: Request, body: bytes) -> Response:
        asked = await _read(request, body, messages.TokenizeRequest)
        text, add_start = asked.prompt.encode(), asked.add_special_tokens is not False
        held = await hold(request, self._catalog, asked.model)
        ids = (await vocabulary.tokenize(held.infer, text, add_start=add_start)).ids
        return json_response(messages.Tokenized(ids, len(ids), (await held.info()).context))

    async def _detokenize(self, request: Request, body: bytes) -> Response:
        ids, name = await offload(len(body), lambda: _tokens(body, limits_of(request)))
        held = await hold(request, self._catalog, name)
        text = await vocabulary.detokenize(held.infer, ids)
        return json_response(messages.Detokenized(text))

    async def _card(self, held: HeldModel) -> messages.ModelCard:
        info = await held.info()
        return messages.ModelCard(id=info.name, created=self._started, max_model_len=info.context)


async def _read(
    request: Request, body: bytes, kind: type[T], rules: Mapping[str, str] = messages.RULES
) -> T:
    """A null is the same as leaving a field out, even one that is unknown here."""
    decoder, limits = msgspec.json.Decoder(kind), limits_of(request)

    def read() -> T:
        if kind is messages.CompletionRequest and len(body) > LONG_BYTES:
            with suppress(LogitreeError, KeyError, msgspec.DecodeError):  # Named below.
                return cast(T, _in_pieces(body, limits))
        try:
            return decode_json(body, decoder, limits, rules)
        except InvalidRequestError:
            if b"null" not in body:
                raise
        given = {n: x for n, x in decode_json(body, _FIELDS, limits).items() if x != _NULL}
        return decode_json(msgspec.json.encode(given), decoder, limits, rules)

    return await offload(len(body), read)


def _in_pieces(body: bytes, limits: Limits) -> messages.CompletionRequest:
    """Many prompts of ids, which as lists would keep other threads out for seconds."""
    fields = decode_json(body, _FIELDS, limits)
    limits.check_list(listed := fields["prompt"])
    prompts = [array("q", _IDS.decode(x)) for x in while_awaited(_ITEMS.decode(listed))]
    rest = msgspec.json.encode(fields | {"prompt": list(map(list, prompts[:1]))})
    return replace(msgspec.json.decode(rest, type=messages.CompletionRequest), prompt=prompts)


def _tokens(body: bytes, limits: Limits) -> tuple[Sequence[int], str | None]:
    fields = decode_json(body, _FIELDS, limits)
    if ids := long_ids(fields.get("tokens")):  # The node checks their range.
        body = msgspec.json.encode(fields | {"tokens": []})
    decoder = msgspec.json.Decoder(messages.DetokenizeRequest)
    asked = decode_json(body, decoder, limits, messages.RULES)
    return asked.tokens or ids or [], asked.model
