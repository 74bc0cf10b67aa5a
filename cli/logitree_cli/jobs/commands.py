"""All that the commands on rows do differently, apart from their summaries."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import msgspec
from msgspec.structs import replace

from logitree import Choice, Divergence, InvalidRequestError, Perplexity, Score, Stats
from logitree.core import answers, generation
from logitree.core.errors import TooLargeError
from logitree.core.fields import declared
from logitree.core.fingerprints import of_one_model
from logitree.core.generation import SamplingRequest
from logitree.core.host import Host
from logitree.core.requests import Request
from logitree.core.routes.choose import ChoiceRequest
from logitree.core.routes.divergence import DivergenceRequest
from logitree.core.routes.perplexity import PerplexityRequest
from logitree.core.routes.score import IdsRequest, TextRequest, parse_either

SIDES = "chosen", "rejected"
"""The fields of a preference, which `choose` takes in place of `choices`."""

Answer = Callable[[Sequence[Any]], Awaitable[tuple[list[Any], Stats]]]


@dataclass(frozen=True)
class Command:
    about: str
    kinds: Sequence[type[Request]]  # That a row may be. The flags are those of the first.
    parse: Callable[[object], Any]
    result: type[msgspec.Struct]
    text_field: str
    takes_gold: bool = False
    # Rows in one batch are sorted to share prefixes, and the cache shares them between batches.
    batch_rows: int = 256
    batch_bytes: int = 1 << 20
    in_flight: int = 4  # Batches.

    @cached_property
    def known(self) -> frozenset[str]:
        return frozenset(["gold"] * self.takes_gold).union(*map(declared, self.kinds))

    @cached_property
    def required(self) -> list[tuple[str, ...]]:
        return [sum(x, ()) for x in zip(*(kind.required() for kind in self.kinds), strict=True)]

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.kinds[0].settings()

    def takes(self, field: str) -> bool:
        return field in self.known or (field in SIDES and "choices" in self.known)

    async def check(self, host: Host, batch: Sequence[Any]) -> None:
        await answers.check(host.infer, batch)

    def answering(self, host: Host) -> Answer:
        return partial(answers.run, host.infer)


class Generated(msgspec.Struct, kw_only=True):
    i: int = 0
    key: Any
    text: str
    finish_reason: str | None
    prompt_tokens: int | None
    token_count: int
    isolated: bool


class _Generate(Command):
    async def check(self, host: Host, batch: Sequence[SamplingRequest]) -> None:
        await self._answer(host, [replace(request, max_tokens=0) for request in batch])

    def answering(self, host: Host) -> Answer:
        return partial(self._answer, host)

    async def _answer(
        self, host: Host, batch: Sequence[SamplingRequest]
    ) -> tuple[list[Any], Stats]:
        calls = (generation.whole(host, request) for request in batch)
        results, stats = [], []
        for at, made in enumerate(await asyncio.gather(*calls, return_exceptions=True)):
            if isinstance(made, InvalidRequestError | TooLargeError):
                raise type(made).about(at, str(made))
            if isinstance(made, BaseException):
                raise made
            names = "text", "finish_reason", "prompt_tokens", "isolated"
            fields = {name: getattr(made, name) for name in names}
            results.append(Generated(key=batch[at].key, token_count=len(made.tokens), **fields))
            stats.append(made.stats or Stats())
        return results, of_one_model(stats)


COMMANDS = {
    "score": Command(
        "score each row's continuation after its prompt",
        [TextRequest, IdsRequest],
        parse_either,
        Score,
        text_field="continuation",
    ),
    "choose": Command(
        "pick the likeliest of each row's choices",
        [ChoiceRequest],
        ChoiceRequest.parse,
        Choice,
        text_field="prompt",
        takes_gold=True,
        batch_rows=64,
    ),
    "perplexity": Command(
        "score each row's text, in rolling windows",
        [PerplexityRequest],
        PerplexityRequest.parse,
        Perplexity,
        text_field="text",
        batch_bytes=1 << 16,
    ),
    "divergence": Command(
        "compare two models on each row, token by token",
        [DivergenceRequest],
        DivergenceRequest.parse,
        Divergence,
        text_field="text",
        batch_bytes=1 << 16,
    ),
    "generate": _Generate(
        "continue each row's prompt, or one given in place of FILE",
        [SamplingRequest],
        SamplingRequest.parse,
        Generated,
        text_field="prompt",
        takes_gold=True,
        batch_rows=64,
        in_flight=1,  # Each of its rows is a call.
    ),
}
