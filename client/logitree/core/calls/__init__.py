"""Requests as the tensors of calls to the ensembles, and their outputs as results."""

from collections.abc import Iterator, Sequence
from typing import Any

from logitree.core.calls.call import Call, Extent
from logitree.core.calls.choices import ChoiceCall
from logitree.core.calls.perplexities import PerplexityCall
from logitree.core.calls.scores import IdsCall, TextCall
from logitree.core.requests import (
    ChoiceRequest,
    IdsRequest,
    PerplexityRequest,
    Request,
    TextRequest,
)

_MAX_ROWS = 16384
_MAX_CELLS = 1 << 22  # Keeps every padded tensor of a call far below the server's limits.

_CALLS: dict[type, type[Call[Any, Any]]] = {
    IdsRequest: IdsCall,
    TextRequest: TextCall,
    ChoiceRequest: ChoiceCall,
    PerplexityRequest: PerplexityCall,
}


def cut(requests: Sequence[Request]) -> Iterator[Call[Any, Any]]:
    """As few calls as padding allows."""
    start, so_far = 0, Extent(0, 0, 0, 0)
    for at, request in enumerate(requests):
        own = _CALLS[type(request)].extent(request)
        so_far = Extent(so_far.rows + own.rows, *map(max, so_far[1:], own[1:]))
        crowded = so_far.rows > _MAX_ROWS or so_far.cells > _MAX_CELLS
        if at > start and (crowded or type(request) is not type(requests[start])):
            yield _CALLS[type(requests[start])](start, requests[start:at])
            start, so_far = at, own
    if requests:
        yield _CALLS[type(requests[start])](start, requests[start:])
