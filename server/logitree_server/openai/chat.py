"""Answers a chat request. The nodes render its messages, as for any generation."""

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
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

_ESCAPE = re.compile(rb"\\x([89a-f][0-9a-f])")  # How a label writes a part of a character.


class ChatAnswer(Answer[ChatRequest, ChunkChoice]):
    id_prefix = "chatcmpl"

    def __init__(self, host: Host, info: ModelInfo, request: ChatRequest) -> None:
        super().__init__(host, info, request)
        self._chat: dict[str, Any] = {
            "messages": request.messages,
            "chat_template_kwargs": request.variables(),
            "tools": request.tools if request.tools and request.tool_choice != "none" else None,
        }

    async def _prepare(self) -> None:
        if self._chat["tools"] and not await _shows_tools(self._host.infer, self._chat):
            raise InvalidRequestError(
                "this model's chat template leaves out tools: describe them in a message instead"
            )

    async def _pieces(self, index: int) -> AsyncGenerator[ChunkChoice, None]:
        request = self._request
        limits = request.max_completion_tokens, request.max_tokens, self._info.context
        most = next(limit for limit in limits if limit is not None)
        pieces = self._generate(
            index, max_tokens=most, top_logprobs=request.top_logprobs, **self._chat
        )
        async with aclosing(pieces):
            async for piece in pieces:
                self._count(prompt_tokens=0 if index else piece.prompt_tokens or 0)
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


async def _shows_tools(infer: Infer, chat: dict[str, Any]) -> bool:
    """Whether the prompt's ids depend on them. A template skips what it was not written for."""
    forms = [Prompted.parse(chat | {"tools": tools}).form[1] for tools in (chat["tools"], None)]
    inputs = {"messages": to_column(forms, object), "continuation": to_column([b"."] * 2, object)}
    try:
        outputs = await infer("tokenizer", inputs, ["prompt_ids"])
    except InvalidRequestError:
        return True  # It needs them, or the generation will say what is wrong.
    return not np.array_equal(*outputs["prompt_ids"])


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
