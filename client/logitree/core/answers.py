"""Answers a list of requests on any host. The client and the JSON routes are both this."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from logitree.core import verification
from logitree.core.calls import cut
from logitree.core.calls.call import Call, read_stats
from logitree.core.errors import InvalidRequestError, TooLargeError
from logitree.core.host import Infer, Tensors
from logitree.core.offload import offload
from logitree.core.requests import Parser, Request
from logitree.core.results import Choices, Perplexities, Scores, Stats


async def score(infer: Infer, items: Sequence[object], parse: Parser) -> Scores:
    return Scores(*await run(infer, items, parse))


async def choose(infer: Infer, items: Sequence[object], parse: Parser) -> Choices:
    return Choices(*await run(infer, items, parse))


async def perplexity(infer: Infer, items: Sequence[object], parse: Parser) -> Perplexities:
    return Perplexities(*await run(infer, items, parse))


async def check(infer: Infer, items: Sequence[object], parse: Parser) -> None:
    """Raise what `score` would for a bad request, without running the model."""
    await _prepare(infer, items, parse, always_check=True)


async def run(
    infer: Infer, items: Sequence[object], parse: Parser
) -> tuple[list[Any], Stats, tuple[str, ...]]:
    """Rule 7: if any request is bad, nothing runs, and the error names the first one."""
    requests, calls = await _prepare(infer, items, parse, always_check=False)
    results, stats = await _answer(infer, calls)
    if again := verification.requests(requests, results):
        ordinary, more = await _answer(infer, list(cut(list(again.values()))))
        stats += more
        for at, result in zip(again, ordinary, strict=True):
            results[at] = verification.compared(results[at], result)
    ignored = {str(name) for request in requests for name in request.extra}
    return results, stats, tuple(sorted(ignored))


async def _answer(infer: Infer, calls: list[Call[Any, Any]]) -> tuple[list[Any], Stats]:
    results, stats = [], Stats()
    for call in calls:
        for part, outputs in await _send(infer, call, dry_run=False):
            results += await offload(part.size, partial(part.results, outputs))
            stats += read_stats(outputs)
    return results, stats


async def _prepare(
    infer: Infer, items: Sequence[object], parse: Parser, *, always_check: bool
) -> tuple[list[Request], list[Call[Any, Any]]]:
    size = sum(len(item) if isinstance(item, msgspec.Raw) else 512 for item in items)
    requests, refusal = await offload(size, lambda: _parse_until_bad(items, parse))
    calls = await offload(size, lambda: list(cut(requests)))
    if always_check or refusal or len(calls) > 1:  # A single call is checked as it starts anyway.
        for call in calls:
            await _send(infer, call, dry_run=True)
    if refusal:
        raise refusal
    return requests, calls


def _parse_until_bad(
    items: Sequence[object], parse: Parser
) -> tuple[list[Request], InvalidRequestError | None]:
    requests: list[Request] = []
    try:
        for item in items:
            requests.append(parse(item))
    except InvalidRequestError as error:
        return requests, InvalidRequestError.about(len(requests), str(error))
    return requests, None


async def _send(
    infer: Infer, call: Call[Any, Any], *, dry_run: bool
) -> list[tuple[Call[Any, Any], Tensors]]:
    """A call that is too large for this server is sent in halves."""
    inputs = await offload(call.size, call.inputs)
    if dry_run:
        inputs["dry_run"] = np.ones((len(call.requests), 1), bool)
    wanted = call.output_names()[: 1 if dry_run else None]
    try:
        return [(call, await infer(call.model, inputs, wanted))]
    except TooLargeError as error:
        if not (half := len(call.requests) // 2):
            raise TooLargeError(f"request {call.start}: {error}") from None
        first = await _send(infer, replace(call, requests=call.requests[:half]), dry_run=dry_run)
        rest = replace(call, start=call.start + half, requests=call.requests[half:])
        return first + await _send(infer, rest, dry_run=dry_run)
    except InvalidRequestError as error:
        if error.index is None and len(call.requests) > 1:
            raise
        if error.index:  # Each node names its own first bad row. A later node may know an earlier.
            await _send(infer, replace(call, requests=call.requests[: error.index]), dry_run=True)
        raise InvalidRequestError.about(call.start + (error.index or 0), error.cause) from None
