"""What completions and chats share: choices that are generated together, whole or as a stream."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from random import Random
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec

from logitree.core import generation
from logitree.core.errors import LogitreeError
from logitree.core.generation import Generation, GenerationRequest
from logitree.core.host import Host
from logitree.core.vocabulary import ModelInfo
from logitree_server.openai.messages import Reason, Sampling, Usage, error_reply
from logitree_server.protocol.bodies import event

R = TypeVar("R", bound=Sampling)
P = TypeVar("P")

_GENERATIONS_AT_ONCE = 32  # Half of those that run together, which leaves room for other callers.
_AS_GIVEN = (
    "temperature",
    "top_p",
    "top_k",
    "repetition_penalty",
    "stop",
    "logit_bias",
    "cache_salt",
)


class _Ready(NamedTuple, Generic[P]):
    choice: int
    piece: P


class Answer(ABC, Generic[R, P]):
    """To one request. A subclass makes each choice's pieces, and puts them in its API's shape."""

    id_prefix: ClassVar[str]

    def __init__(self, host: Host, info: ModelInfo, request: R) -> None:
        self._host, self._info, self._request = host, info, request
        self._usage, name = Usage(), f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head: dict[str, Any] = {"id": name, "created": int(time.time()), "model": info.name}

    @abstractmethod
    async def _prepare(self) -> None:
        """Runs before any choice starts."""

    @abstractmethod
    def _pieces(self, index: int) -> AsyncGenerator[P, None]:
        """At least one."""

    @abstractmethod
    def _reply(self, choices: list[list[P]]) -> object: ...

    @abstractmethod
    def _chunk(self, pieces: Sequence[P], usage: Usage | None = None) -> object: ...

    def _openings(self) -> list[P]:
        """What a stream starts with."""
        return []

    async def whole(self, max_streams: int) -> bytes:
        choices: dict[int, list[P]] = {}
        async with aclosing(self._interleaved(max_streams)) as pieces:
            async for index, piece in pieces:
                choices.setdefault(index, []).append(piece)
        return msgspec.json.encode(self._reply([choices[index] for index in sorted(choices)]))

    async def events(self, max_streams: int) -> AsyncIterator[bytes]:
        """Waits for the first piece, so that a refusal gets its status."""
        pieces = self._interleaved(max_streams)
        return self._events((await anext(pieces)).piece, pieces)

    async def _events(
        self, first: P, rest: AsyncGenerator[_Ready[P], None]
    ) -> AsyncIterator[bytes]:
        async with aclosing(rest):
            try:
                for piece in *self._openings(), first:
                    yield event(msgspec.json.encode(self._chunk([piece])))
                async for _, piece in rest:
                    yield event(msgspec.json.encode(self._chunk([piece])))
            except LogitreeError as error:
                yield event(error_reply(str(error), error.http_status))
                return
        if (options := self._request.stream_options) and options.include_usage:
            yield event(msgspec.json.encode(self._chunk([], self._usage)))
        yield event(b"[DONE]")

    async def _interleaved(self, max_streams: int) -> AsyncGenerator[_Ready[P], None]:
        await self._prepare()
        waiting = iter(range(count := self._request.choices()))
        ready = asyncio.Queue[_Ready[P] | asyncio.Task[None]]()

        async def work() -> None:
            for index in waiting:
                async with aclosing(self._pieces(index)) as own:
                    async for piece in own:
                        ready.put_nowait(_Ready(index, piece))
                await asyncio.sleep(0)  # An echo alone waits for nothing, and would hold the loop.

        workers = min(count, _GENERATIONS_AT_ONCE, max_streams)
        tasks = {asyncio.create_task(work()) for _ in range(workers)}
        for task in tasks:
            task.add_done_callback(ready.put_nowait)
        try:
            while tasks:
                if isinstance(item := await ready.get(), asyncio.Task):
                    item.result()
                    tasks.remove(item)
                else:
                    yield item
        finally:
            for task in tasks:
                task.cancel()

    async def _generate(self, number: int, **fields: Any) -> AsyncGenerator[Generation, None]:
        """`number` is its place among the `n` of its prompt, whose ids have their start."""
        fields["add_bos"] = False
        fields |= {name: getattr(self._request, name) for name in _AS_GIVEN}
        if (seed := self._request.seed) not in (None, -1):  # No two seeds share a choice's.
            fields["seed"] = Random(f"{seed} {number}").getrandbits(63) if number else seed
        async with aclosing(generation.pieces(self._host, GenerationRequest.parse(fields))) as own:
            async for piece in own:
                self._count(completion_tokens=len(piece.tokens))
                yield piece

    def _count(self, prompt_tokens: int = 0, completion_tokens: int = 0) -> None:
        self._usage.prompt_tokens += prompt_tokens
        self._usage.completion_tokens += completion_tokens
        self._usage.total_tokens += prompt_tokens + completion_tokens


def finish_reason(piece: Generation) -> Reason | None:
    return piece.finish_reason if piece.finish_reason in (None, "length") else "stop"
