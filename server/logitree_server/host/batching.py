"""Small calls that wait for one ensemble go through its steps as one.

A row's bits never depend on its neighbours, and each caller gets tensors of its own shapes.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from logitree_nodes import Request, Tensors
from logitree_nodes.runtime.arrays import Array

_MOST_CALLS, _MOST_ROWS, _MOST_BYTES = 32, 8, 8192  # The last two are of one call.
_CROWD, _PAUSE, _LONGEST_WAIT = 2, 0.001, 0.008
# A slow model gains nothing by it, and a caller would wait for its neighbours' rows.
_QUICK_CALLS, _QUICK_SECONDS = 64, 0.25

_PADDED = {"prompt_ids": -1, "continuation_ids": -1, "choices": b""}
_OF_ROWS = {"prompt_lengths", "continuation_lengths", "prompt", "parts", "continuation", "messages"}
_OF_ROWS |= {"method", "boundary", "add_bos", "add_eos", "temperature", "cache_salt"}
_BY_TOKEN = {"logprobs", "argmax", "top_ids", "top_logprobs", "tokens", "top_tokens"}
_BY_TOKEN |= {"candidate_logprobs"}
_CUT = {*_BY_TOKEN, "continuation_ids", "scores", "probabilities"}  # To a call's own width.
_WIDTHS = "continuation_lengths"

_Waiting = tuple[Request, "asyncio.Future[Tensors | None]"]


@dataclass
class _Lane:
    """For calls with the same inputs, outputs and salts, since they share `forward_passes`."""

    running: int = 0
    waiting: list[_Waiting] = field(default_factory=list)
    timer: asyncio.TimerHandle | None = None


class Batcher:
    """A call starts at once unless another is running. Then it waits for that, and not for long."""

    def __init__(self, run: Callable[[Request], Awaitable[Tensors]], most_rows: int) -> None:
        self._run, self._most_calls = run, min(_MOST_CALLS, most_rows // _MOST_ROWS)
        self._lanes: dict[object, _Lane] = {}
        self._ended = deque([-np.inf], _QUICK_CALLS)
        self._tasks: set[asyncio.Task[None]] = set()

    async def infer(self, request: Request) -> Tensors:
        is_quick = len(self._ended) == _QUICK_CALLS
        is_quick &= time.monotonic() - self._ended[0] < _QUICK_SECONDS
        outputs = await self._in_lane(request) if is_quick and _may_join(request) else None
        if outputs is None:  # A batch that fails is run call by call, to find whose fault it is.
            outputs = await self._run(request)
        self._ended.append(time.monotonic())
        return outputs

    async def _in_lane(self, request: Request) -> Tensors | None:
        loop = asyncio.get_running_loop()
        salts = frozenset(np.ravel(request.inputs.get("cache_salt", ())))
        key = loop, frozenset(request.inputs), frozenset(request.outputs), salts
        if not (lane := self._lanes.get(key)):
            self._lanes[key] = _Lane(running=1)
            try:
                return await self._run(request)
            finally:
                self._end(key)
        lane.waiting.append((request, answer := asyncio.Future[Tensors | None]()))
        if len(lane.waiting) >= self._most_calls:
            self._start(key)
        elif not lane.timer:
            lane.timer = loop.call_later(_PAUSE, self._look, key, 0, loop.time() + _LONGEST_WAIT)
        return await answer

    def _look(self, key: object, before: int, end: float) -> None:
        """Those that wait go on waiting while more come, since gRPC hands them over one by one."""
        lane, loop = self._lanes[key], asyncio.get_running_loop()
        if (lane.running or len(lane.waiting) > before) and loop.time() < end:
            lane.timer = loop.call_later(_PAUSE, self._look, key, len(lane.waiting), end)
        else:
            self._start(key)

    def _start(self, key: object) -> None:
        lane = self._lanes[key]
        if lane.timer:
            lane.timer.cancel()
        calls, lane.waiting, lane.timer = lane.waiting, [], None
        lane.running += 1
        self._tasks.add(task := asyncio.create_task(self._answer(calls)))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._end(key))

    def _end(self, key: object) -> None:
        (lane := self._lanes[key]).running -= 1
        if 0 < len(lane.waiting) < _CROWD:
            self._start(key)
        elif not (lane.running or lane.waiting):
            del self._lanes[key]

    async def _answer(self, calls: list[_Waiting]) -> None:
        requests = [request for request, answer in calls if not answer.done()]
        answers = [answer for _, answer in calls if not answer.done()]
        parts: Sequence[Tensors | None] = [None] * len(answers)
        try:
            if len(requests) > 1:
                parts = _parted(await self._run(_joined(requests)), requests)
        except Exception:
            pass
        finally:
            for answer, part in zip(answers, parts, strict=True):
                if not answer.done():
                    answer.set_result(part)


def _may_join(request: Request) -> bool:
    inputs, size = request.inputs, 0
    for name, array in inputs.items():
        rows = array.size if array.dtype == object else len(array)  # A choice becomes a row.
        if not (name in _OF_ROWS or name in _PADDED) or rows > _MOST_ROWS:
            return False
        size += sum(map(len, array.flat)) if array.dtype == object else array.nbytes
    has_turns = "messages" in inputs and any(x.startswith("turn_") for x in request.outputs)
    is_plain = request.parameters.keys() <= {"binary_data_output"} and not has_turns
    return is_plain and 0 < size <= _MOST_BYTES


def _joined(requests: Sequence[Request]) -> Request:
    inputs, names = {}, list(requests[0].outputs)
    for name in requests[0].inputs:
        arrays = [request.inputs[name] for request in requests]
        inputs[name] = _padded(arrays, _PADDED[name]) if name in _PADDED else np.concatenate(arrays)
        if name.endswith("_ids") and (lengths := f"{name[:-4]}_lengths") not in requests[0].inputs:
            inputs[lengths] = np.repeat([x.shape[1:] for x in arrays], list(map(len, arrays)), 0)
    if inputs.keys().isdisjoint(_PADDED) and _WIDTHS not in names:
        names.append(_WIDTHS)
    return Request(inputs, outputs=names)


def _padded(arrays: Sequence[Array], filler: object) -> Array:
    shape = sum(map(len, arrays)), max(array.shape[1] for array in arrays)
    whole, start = np.full(shape, filler, arrays[0].dtype), 0
    for array in arrays:
        whole[start : (start := start + len(array)), : array.shape[1]] = array
    return whole


def _parted(outputs: Tensors, requests: Sequence[Request]) -> list[Tensors]:
    """Raises for an output that has no row for each, or whose width we cannot tell."""
    counts = [len(next(iter(request.inputs.values()))) for request in requests]
    own = {name: outputs[name] for name in requests[0].outputs if name in outputs}
    if any(len(x) != sum(counts) or (n not in _CUT and x.shape[1] > 1) for n, x in own.items()):
        raise ValueError("these outputs cannot be parted")
    parts, start = [], 0
    for request, count in zip(requests, counts, strict=True):
        rows = slice(start, start := start + count)
        given = request.inputs.get("continuation_ids", request.inputs.get("choices"))
        width = max(outputs[_WIDTHS][rows, 0].tolist()) if given is None else given.shape[1]
        parts.append({name: array[rows, : max(width, 1)] for name, array in own.items()})
    return parts
