"""A server as a command waits for it: never in silence, and no longer than `--timeout`."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import aclosing
from typing import TypeVar

from tqdm import tqdm

from logitree.core.host import Host, Tensors
from logitree.transport.retries import DeadlineError

T = TypeVar("T")

_FIRST_LINE_SECONDS = 5.0


class Waiting:
    def __init__(self, host: Host, url: str, timeout: float | None) -> None:
        self._host, self._url, self._timeout = host, url, timeout
        self._calls, self._most_calls = 0, 1
        self._patience = min(_FIRST_LINE_SECONDS, timeout / 2) if timeout else _FIRST_LINE_SECONDS

    async def infer(
        self, model: str, inputs: Tensors, outputs: Sequence[str], **sequence: int
    ) -> Tensors:
        self._calls += 1
        self._most_calls = max(self._most_calls, self._calls)
        try:
            return await self._wait(self._host.infer(model, inputs, outputs, **sequence))
        finally:
            self._calls -= 1

    async def stream(self, model: str, inputs: Tensors) -> AsyncGenerator[Tensors, None]:
        async with aclosing(self._host.stream(model, inputs)) as responses:
            while outputs := await self._wait(anext(responses, None)):
                yield outputs

    async def close(self) -> None:
        await self._host.close()

    async def _wait(self, answer: Awaitable[T]) -> T:
        tasks = [asyncio.create_task(self._remind())]
        try:
            async with asyncio.timeout(None) as limit:
                if self._timeout:
                    tasks.append(asyncio.create_task(self._expire(limit, self._timeout)))
                return await answer
        except TimeoutError:
            each = f" for each of {self._most_calls} calls" * (self._most_calls > 1)
            raise DeadlineError(
                f"{self._url} did not answer in {self._timeout:g} s{each}: "
                "check that it runs, or raise --timeout"
            ) from None
        finally:
            for task in tasks:
                task.cancel()

    async def _expire(self, limit: asyncio.Timeout, timeout: float) -> None:
        """Calls in flight take turns at the server, so each may wait for the time of all."""
        turns = 0
        while turns < self._most_calls:
            await asyncio.sleep(timeout)
            turns += 1
        limit.reschedule(0)

    async def _remind(self) -> None:
        """Each line doubles the wait for the next, so a server that is only slow costs a few."""
        waited = 0.0
        while True:
            await asyncio.sleep((due := self._patience) - waited)
            if (waited := due) == self._patience:  # Or a call beside this one has said it.
                self._patience *= 2
                limit = f"{self._timeout:g} s" if self._timeout else "not set"
                line = f"Waiting for {self._url}: no answer in {due:g} s (--timeout is {limit})"
                tqdm.write(line, file=sys.stderr)
