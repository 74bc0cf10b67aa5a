"""Answers a list of requests on any host. The client, the routes and the command are all this."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import msgspec
import numpy as np

from logitree.core.call import Call, read_stats
from logitree.core.errors import InvalidRequestError, TooLargeError
from logitree.core.fingerprints import TwoModelsError, of_one_model
from logitree.core.host import Infer, Tensors
from logitree.core.offload import offload, while_awaited
from logitree.core.requests import Continued, Request
from logitree.core.results import Reply, Stats, Verification
from logitree.core.routes import cut

T = TypeVar("T", bound=Reply[Any])

_RESTARTS = 2  # A swap takes one. Behind replicas that differ, no number would do.


async def answer(
    infer: Infer, items: Sequence[object], parse: Callable[[object], Request], reply: type[T]
) -> T:
    """Rule 7: if any request is bad, nothing runs, and the error names the first one."""
    requests: list[Request] = []
    size = sum(len(item) if isinstance(item, msgspec.Raw) else 512 for item in items)
    try:
        await offload(size, lambda: requests.extend(map(parse, while_awaited(items))))
    except InvalidRequestError as error:
        await check(infer, requests)  # The nodes may refuse an earlier one.
        raise InvalidRequestError.about(len(requests), str(error)) from None
    ignored = {str(name) for request in requests for name in request.extra}
    return reply(*await run(infer, requests), tuple(sorted(ignored)))


async def check(infer: Infer, requests: Sequence[Request]) -> None:
    """Raise what `run` would for a bad request, without running the model."""
    for call in await _calls(requests):
        await _send(infer, call, dry_run=True)


async def run(infer: Infer, requests: Sequence[Request]) -> tuple[list[Any], Stats]:
    """One model gives all the results: if it is swapped between two calls, they start over."""
    for _ in range(_RESTARTS):
        with suppress(TwoModelsError):
            return await _run_once(infer, requests)
    return await _run_once(infer, requests)


async def _run_once(infer: Infer, requests: Sequence[Request]) -> tuple[list[Any], Stats]:
    calls = await _calls(requests)
    for call in calls if len(calls) > 1 else ():  # A single call is checked as it starts anyway.
        await _send(infer, call, dry_run=True)
    results, stats = await _results(infer, calls)
    asked = (at for at, x in enumerate(requests) if isinstance(x, Continued) and x.verify)
    if again := [at for at in asked if not results[at].over_ctx]:
        calls = await _calls([requests[at] for at in again])
        ordinary, more = await _results(infer, calls, isolate=False)
        stats = of_one_model([stats, more])
        for at, result in zip(again, ordinary, strict=True):
            results[at] = _verified(results[at], result)
    return results, stats


async def _calls(requests: Sequence[Request]) -> list[Call[Any]]:
    return await offload(512 * len(requests), lambda: list(cut(requests)))


async def _results(infer: Infer, calls: list[Call[Any]], **flags: bool) -> tuple[list[Any], Stats]:
    results, stats = [], list[Stats]()
    for call in calls:
        for part, outputs in await _send(infer, call, **flags):
            results += await offload(part.size, partial(part.results, outputs))
            stats = [of_one_model([*stats, read_stats(outputs)])]  # So that it stops early.
    return results, of_one_model(stats)


async def _send(infer: Infer, call: Call[Any], **flags: bool) -> list[tuple[Call[Any], Tensors]]:
    """`flags` are inputs for every row. A call that is too large for the server goes in halves."""
    inputs = await offload(call.size, call.inputs)
    inputs |= {name: np.full((len(call.requests), 1), flag) for name, flag in flags.items()}
    wanted = call.output_names()[: 1 if "dry_run" in flags else None]
    try:
        return [(call, await infer(call.model, inputs, wanted))]
    except TooLargeError as error:
        if not (half := len(call.requests) // 2):
            raise TooLargeError.about(call.start, str(error)) from None
        first = await _send(infer, replace(call, requests=call.requests[:half]), **flags)
        rest = replace(call, start=call.start + half, requests=call.requests[half:])
        return first + await _send(infer, rest, **flags)
    except InvalidRequestError as error:
        if error.index is None and len(call.requests) > 1:
            raise
        if error.index:  # Each node names its own first bad row. A later node may know an earlier.
            await _send(infer, replace(call, requests=call.requests[: error.index]), dry_run=True)
        raise InvalidRequestError.about(call.start + (error.index or 0), error.cause) from None


def _verified(result: Any, ordinary: Any) -> Any:
    """With the result of the same ids under ordinary attention, and how far the two differ."""
    values, total = ("logprobs", "sum") if hasattr(result, "logprobs") else ("scores", "index")
    theirs = {name: getattr(ordinary, name) for name in (values, total)}
    with np.errstate(invalid="ignore"):
        differences = np.subtract(getattr(result, values), theirs[values])
    found = Verification(
        **theirs, differences=differences.tolist(), largest_difference=float(abs(differences).max())
    )
    return msgspec.structs.replace(result, verification=found)
