"""The routes. They reach the models through `Host` alone."""

import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from logitree.core import vocabulary
from logitree.core.errors import LogitreeError
from logitree.core.host import Host
from logitree.core.long_lists import long_ids
from logitree.core.offload import offload
from logitree.core.vocabulary import ModelInfo
from logitree_server.openai import messages
from logitree_server.openai.completions import Completer
from logitree_server.openai.messages import Completion, CompletionChoice
from logitree_server.protocol.bodies import (
    decode_json,
    event,
    event_stream,
    json_response,
    limits_of,
    read_body,
    respond,
    unless_abandoned,
)
from logitree_server.settings import Limits

T = TypeVar("T")


class OpenAIRoutes:
    def __init__(self, host: Host) -> None:
        self._host, self._started = host, int(time.time())
        self._known_info: ModelInfo | None = None
        self.routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/tokenizer_info", self._tokenizer_info),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            Route("/detokenize", self._detokenize, methods=["POST"]),
        ]

    async def _models(self, _: Request) -> Response:
        return json_response(messages.ModelList(data=[await self._card()]))

    async def _model(self, _: Request) -> Response:
        return json_response(await self._card())

    async def _completions(self, request: Request) -> Response:
        asked, info = await _read(request, messages.CompletionRequest), await self._info()
        limits_of(request).check_requests(len(asked.prompts()) * (asked.n or 1))
        completer = Completer(self._host, info, asked)
        name = f"cmpl-{secrets.token_hex(12)}"
        reply = partial(Completion, id=name, created=int(time.time()), model=info.name)
        pieces = completer.pieces(limits_of(request).max_streams)
        if asked.stream:
            first = await unless_abandoned(request, anext(pieces))  # A refusal gets its status.
            wanted = asked.stream_options and asked.stream_options.include_usage
            return event_stream(_events(reply, first, pieces, completer.usage if wanted else None))
        choices = await unless_abandoned(request, _joined(pieces))
        return await respond(
            request, msgspec.json.encode(reply(choices=choices, usage=completer.usage))
        )

    async def _tokenizer_info(self, _: Request) -> Response:
        info, decode = await self._info(), partial(vocabulary.detokenize, self._host.infer)
        bos, eos = [None if x is None else await decode([x]) for x in (info.bos_id, info.eos_id)]
        pad = info.special_tokens.get("pad_token")
        return json_response(
            messages.TokenizerInfo(bos, eos, pad, info.chat_template, info.context)
        )

    async def _tokenize(self, request: Request) -> Response:
        asked = await _read(request, messages.TokenizeRequest)
        text, add_start = asked.prompt.encode(), asked.add_special_tokens
        call = vocabulary.tokenize(self._host.infer, text, add_start=add_start)
        ids = (await unless_abandoned(request, call)).ids
        return json_response(messages.Tokenized(ids, len(ids), (await self._info()).context))

    async def _detokenize(self, request: Request) -> Response:
        body = await read_body(request)
        ids = await offload(len(body), lambda: _tokens(body, limits_of(request)))
        text = await unless_abandoned(request, vocabulary.detokenize(self._host.infer, ids))
        return json_response(messages.Detokenized(text))

    async def _card(self) -> messages.ModelCard:
        info = await self._info()
        return messages.ModelCard(id=info.name, created=self._started, max_model_len=info.context)

    async def _info(self) -> ModelInfo:
        self._known_info = self._known_info or await vocabulary.model_info(self._host.infer)
        return self._known_info


async def _read(request: Request, kind: type[T]) -> T:
    body, decoder = await read_body(request), msgspec.json.Decoder(kind)
    return await offload(
        len(body), lambda: decode_json(body, decoder, limits_of(request), messages.RULES)
    )


def _tokens(body: bytes, limits: Limits) -> Sequence[int]:
    fields = decode_json(body, msgspec.json.Decoder(dict[str, msgspec.Raw]), limits)
    if ids := long_ids(fields.get("tokens")):  # The node checks their range.
        body = msgspec.json.encode(fields | {"tokens": []})
    decoder = msgspec.json.Decoder(messages.DetokenizeRequest)
    return decode_json(body, decoder, limits, messages.RULES).tokens or ids or []


async def _joined(pieces: AsyncGenerator[CompletionChoice, None]) -> list[CompletionChoice]:
    choices: dict[int, CompletionChoice] = {}
    async with aclosing(pieces):
        async for piece in pieces:
            if (whole := choices.setdefault(piece.index, piece)) is not piece:
                whole.text, whole.finish_reason = whole.text + piece.text, piece.finish_reason
                for name in messages.Logprobs.__struct_fields__ if piece.logprobs else ():
                    getattr(whole.logprobs, name).extend(getattr(piece.logprobs, name))
    return [choices[index] for index in sorted(choices)]


async def _events(
    reply: Callable[..., Completion],
    first: CompletionChoice,
    rest: AsyncGenerator[CompletionChoice, None],
    usage: messages.Usage | None,
) -> AsyncIterator[bytes]:
    async with aclosing(rest):
        try:
            yield event(msgspec.json.encode(reply(choices=[first])))
            async for piece in rest:
                yield event(msgspec.json.encode(reply(choices=[piece])))
        except LogitreeError as error:
            yield event(messages.error_reply(str(error), error.http_status))
            return
    if usage:
        yield event(msgspec.json.encode(reply(choices=[], usage=usage)))
    yield event(b"[DONE]")
