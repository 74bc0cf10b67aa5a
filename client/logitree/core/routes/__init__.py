"""The routes that take a list of requests. One file has each one's request, result and call."""

from collections.abc import Iterator, Sequence
from typing import Any

from logitree.core.call import Call
from logitree.core.offload import while_awaited
from logitree.core.requests import Request
from logitree.core.routes.choose import ChoiceCall
from logitree.core.routes.divergence import DivergenceCall
from logitree.core.routes.perplexity import PerplexityCall
from logitree.core.routes.rerank import PairCall
from logitree.core.routes.score import IdsCall, TextCall

ROUTES: list[type[Call[Any]]] = [IdsCall, TextCall, ChoiceCall, PerplexityCall, DivergenceCall]

_MAX_ROWS = 16384
_MAX_CELLS = 1 << 22  # Keeps every padded tensor of a call far below the server's limits.

_CALLS = {route.request: route for route in ROUTES}
_CALLS[PairCall.request] = PairCall  # Its route takes other APIs' bodies.


def cut(requests: Sequence[Request]) -> Iterator[Call[Any]]:
    """As few calls as padding allows."""
    start = rows = prompt = continuation = top = widest = 0
    for at, request in enumerate(while_awaited(requests)):
        own = _CALLS[type(request)].extent(request)
        rows, widest = rows + own.rows, max(widest, own.rows)  # Choices are padded to the most.
        prompt, continuation = max(prompt, own.prompt), max(continuation, own.continuation)
        top = max(top, own.top)
        cells = max(rows * (prompt + continuation * top), (at + 1 - start) * widest)
        crowded = rows > _MAX_ROWS or cells > _MAX_CELLS
        if at > start and (crowded or type(request) is not type(requests[start])):
            yield _CALLS[type(requests[start])](start, requests[start:at])
            start, widest, (rows, prompt, continuation, top) = at, own.rows, own
    if requests:
        yield _CALLS[type(requests[start])](start, requests[start:])
