"""All that the four commands do differently, apart from their summaries."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from logitree import InvalidRequestError, Stats
from logitree.core import answers as scoring
from logitree.core import generation, requests
from logitree.core.host import Host, Tensors

if TYPE_CHECKING:
    from logitree_cli.rows.source import Item

_PROMPT = "prompt", "messages"


@dataclass(frozen=True, kw_only=True)
class Command:
    required: Sequence[Sequence[str]]
    known: frozenset[str]
    text_field: str
    parse: Callable[[Mapping[str, Any]], Any]
    # Rows in one batch are sorted to share prefixes, and the cache shares them between batches.
    batch_rows: int = 256
    batch_bytes: int = 1 << 20

    def batches(self, items: Iterable["Item"]) -> Iterator[list["Item"]]:
        batch, size = [], 0
        for item in items:
            batch.append(item)
            if (size := size + len(item.json)) > self.batch_bytes or len(batch) == self.batch_rows:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    async def check(self, host: Host, batch: Sequence[Any]) -> None:
        await scoring.check(host.infer, batch, _parsed)

    async def answer(self, host: Host, batch: Sequence[Any]) -> tuple[list[Any], Stats]:
        results, stats, _ = await scoring.run(host.infer, batch, _parsed)
        return results, stats


def _parsed(request: Any) -> Any:
    return request


@dataclass(frozen=True)
class _Prompt:
    key: Any
    inputs: Tensors
    extra: dict[str, Any]


class Generated(msgspec.Struct, kw_only=True):
    i: int = 0
    key: Any
    text: str
    finish_reason: str | None
    prompt_tokens: int | None
    token_count: int
    isolated: bool


_GENERATION_FIELDS = frozenset({"key", *_PROMPT, *generation.Sampling.__annotations__}) - {
    "top_logprobs"
}


def _parse_prompt(fields: Mapping[str, Any]) -> _Prompt:
    own: Any = {name: value for name, value in fields.items() if name in _GENERATION_FIELDS}
    if not own.keys() & _PROMPT:
        raise InvalidRequestError(f"prompt is missing: the fields are {str(list(fields))[:200]}")
    extra = {name: value for name, value in fields.items() if name not in own}
    return _Prompt(
        fields.get("key", msgspec.UNSET), generation.inputs(own, own, stream=False), extra
    )


class _Generate(Command):
    async def check(self, host: Host, batch: Sequence[_Prompt]) -> None:
        none = {"max_tokens": np.zeros(1, np.int64)}
        await self.answer(host, [replace(prompt, inputs=prompt.inputs | none) for prompt in batch])

    async def answer(self, host: Host, batch: Sequence[_Prompt]) -> tuple[list[Any], Stats]:
        calls = (generation.whole(host, prompt.inputs) for prompt in batch)
        results, stats = [], Stats()
        for at, made in enumerate(await asyncio.gather(*calls, return_exceptions=True)):
            if isinstance(made, InvalidRequestError):
                raise InvalidRequestError.about(at, str(made))
            if isinstance(made, BaseException):
                raise made
            names = "text", "finish_reason", "prompt_tokens", "isolated"
            fields = {name: getattr(made, name) for name in names}
            results.append(Generated(key=batch[at].key, token_count=len(made.tokens), **fields))
            stats += made.stats or Stats()
        return results, stats


COMMANDS = {
    "score": Command(
        required=[(*_PROMPT, "prompt_ids"), ("continuation", "continuation_ids")],
        known=requests.ID_FIELDS | requests.TEXT_FIELDS,
        text_field="continuation",
        parse=requests.parse_either,
    ),
    "choose": Command(
        required=[_PROMPT, ("choices",)],
        known=requests.CHOICE_FIELDS | {"gold"},
        text_field="prompt",
        parse=requests.parse_choice,
        batch_rows=64,
    ),
    "perplexity": Command(
        required=[("text",)],
        known=requests.PERPLEXITY_FIELDS,
        text_field="text",
        parse=requests.parse_perplexity,
        batch_bytes=1 << 16,
    ),
    "generate": _Generate(
        required=[_PROMPT],
        known=_GENERATION_FIELDS | {"gold"},
        text_field="prompt",
        parse=_parse_prompt,
        batch_rows=64,
    ),
}
