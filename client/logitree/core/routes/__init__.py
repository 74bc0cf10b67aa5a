"""The routes that take a list of requests. One file has each one's request, result and call."""

from collections.abc import Iterator, Sequence
from typing import Any

from logitree.core.call import Call, Extent
from logitree.core.offload import while_awaited
from logitree.core.requests import Request
from logitree.core.routes.choose import ChoiceCall
from logitree.core.routes.perplexity import PerplexityCall
from logitree.core.routes.rerank import PairCall
from logitree.core.routes.score import IdsCall, TextCall

ROUTES: list[type[Call[Any]]] = [IdsCall, TextCall, ChoiceCall, PerplexityCall]

_MAX_ROWS = 16384
_MAX_CELLS = 1 << 22  # Keeps every padded tensor of a call far below the server's limits.

_CALLS = {route.request: route for route in ROUTES}
_CALLS[PairCall.request] = PairCall  # Its route takes other APIs' bodies.


def cut(requests: Sequence[Request]) -> Iterator[Call[Any]]:
    """As few calls as padding allows."""
    start, so_far, widest = 0, Extent(0, 0, 0, 0), 0
    for at, request in enumerate(while_awaited(requests)):
        own = _CALLS[type(request)].extent(request)
        so_far = Extent(so_far.rows + own.rows, *map(max, so_far[1:], own[1:]))
        widest = max(widest, own.rows)  # Each request's choices are padded to the most of any.
        cells = max(so_far.cells, (at + 1 - start) * widest)
        crowded = so_far.rows > _MAX_ROWS or cells > _MAX_CELLS
        if at > start and (crowded or type(request) is not type(requests[start])):
            yield _CALLS[type(requests[start])](start, requests[start:at])
            start, so_far, widest = at, own, own.rows
    if requests:
        yield _CALLS[type(requests[start])](start, requests[start:])
