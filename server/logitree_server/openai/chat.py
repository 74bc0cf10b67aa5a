"""Answers a chat request. Its messages are rendered and encoded once, for all its choices."""

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import groupby, zip_longest
from operator import itemgetter
from typing import Any

import numpy as np

from logitree.core.call import to_column
from logitree.core.errors import InvalidRequestError
from logitree.core.generation import Token
from logitree.core.host import Host, Infer
from logitree.core.requests import Prompted
from logitree.core.vocabulary import ModelInfo
from logitree_server.openai.answer import Answer, finish_reason
from logitree_server.openai.chat_messages import (
    AssistantMessage,
    ChatChoice,
    ChatChunk,
    ChatCompletion,
    ChatLogprobs,
    ChatRequest,
    ChunkChoice,
    Delta,
    TokenLogprob,
    TopLogprob,
)
from logitree_server.openai.messages import Usage

_Parts = list[dict[str, Any]]

_ESCAPE = re.compile(rb"\\x([89a-f][0-9a-f])")  # How a label writes a part of a character.


class ChatAnswer(Answer[ChatRequest, ChunkChoice]):
    id_prefix = "chatcmpl"

    def __init__(self, host: Host, info: ModelInfo, request: ChatRequest) -> None:
        super().__init__(host, info, request)
        self._parts: _Parts = []

    async def _prepare(self) -> None:
        request, infer = self._request, self._host.infer
        chat = {"messages": request.messages, "chat_template_kwargs": request.variables()}
        tools = request.tools if request.tools and request.tool_choice != "none" else None
        self._parts = await _encoded(infer, chat | {"tools": tools})
        if (length := sum(len(part["ids"]) for part in self._parts)) > self._info.context:
            raise InvalidRequestError(
                f"the messages have {length} tokens, and the model takes {self._info.context}"
            )
        self._count(prompt_tokens=length)

    async def _pieces(self, index: int) -> AsyncGenerator[ChunkChoice, None]:
        request = self._request
        limits = request.max_completion_tokens, request.max_tokens, self._info.context
        most = next(limit for limit in limits if limit is not None)
        pieces = self._generate(
            index, prompt=self._parts, max_tokens=most, top_logprobs=request.top_logprobs
        )
        async with aclosing(pieces):
            async for piece in pieces:
                tokens = piece.tokens[:-1] if piece.finish_reason == "eos_token" else piece.tokens
                logprobs = await _logprobs(self._host.infer, tokens) if request.logprobs else None
                yield ChunkChoice(index, Delta(piece.text), logprobs, finish_reason(piece))

    def _openings(self) -> list[ChunkChoice]:
        """In order, since OpenAI's client takes a choice's place from when it first sees it."""
        return [ChunkChoice(at, Delta("", "assistant")) for at in range(self._request.choices())]

    def _reply(self, choices: list[list[ChunkChoice]]) -> ChatCompletion:
        return ChatCompletion(**self._head, choices=list(map(_joined, choices)), usage=self._usage)

    def _chunk(self, pieces: Sequence[ChunkChoice], usage: Usage | None = None) -> ChatChunk:
        return ChatChunk(**self._head, choices=list(pieces), usage=usage)


def _joined(pieces: list[ChunkChoice]) -> ChatChoice:
    last, message = pieces[-1], AssistantMessage(content="".join(x.delta.content for x in pieces))
    tokens = [token for piece in pieces if piece.logprobs for token in piece.logprobs.content]
    logprobs = ChatLogprobs(tokens) if last.logprobs else None
    return ChatChoice(last.index, message, logprobs, last.finish_reason)


async def _encoded(infer: Infer, chat: dict[str, Any]) -> _Parts:
    """The node takes pairs, so the chat gets a continuation, which is of no account."""
    given = {
        "messages": Prompted.parse(chat).form[1],
        "continuation": b"a",
        "boundary": b"separate",
    }
    inputs = {name: to_column([value], object) for name, value in given.items()}
    try:
        outputs = await infer("tokenizer", inputs, ["prompt_ids", "prompt_spans"])
    except InvalidRequestError as error:
        raise InvalidRequestError(error.cause) from None
    ids, spans = outputs["prompt_ids"][0].tolist(), outputs["prompt_spans"][0].tolist()
    runs = groupby(zip_longest(ids, spans[: len(ids)], fillvalue=0), itemgetter(1))
    return [{"ids": [token for token, _ in run], "isolated": span > 0} for span, run in runs]


async def _logprobs(infer: Infer, tokens: list[Token]) -> ChatLogprobs:
    content = []
    for token in tokens:
        listed = [(x.id, x.token or "", x.logprob) for x in token.top_logprobs or ()]
        entries = [(token.id, token.text if token.label is None else token.label, token.logprob)]
        own, *others = await _with_bytes(infer, [*entries, *listed])
        content.append(TokenLogprob(own.token, own.logprob, own.bytes, others))
    return ChatLogprobs(content)


async def _with_bytes(
    infer: Infer, entries: list[tuple[int, str, float | None]]
) -> list[TopLogprob]:
    r"""A vocabulary may have the four letters `\xff` too. Those decode, and the byte does not."""
    doubtful, partial = [token for token, label, _ in entries if "\\x" in label], set()
    if doubtful:
        outputs = await infer("vocabulary", {"text_ids": to_column(doubtful, np.int64)}, ["text"])
        texts = zip(doubtful, outputs["text"][:, 0], strict=True)
        partial = {token for token, text in texts if "\ufffd" in text.decode()}
    return [
        TopLogprob(label, logprob, list(_unescaped(label) if token in partial else label.encode()))
        for token, label, logprob in entries
    ]


def _unescaped(label: str) -> bytes:
    return _ESCAPE.sub(lambda found: bytes([int(found[1], 16)]), label.encode())
