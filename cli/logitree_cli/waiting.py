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
        self._patience = min(_FIRST_LINE_SECONDS, timeout / 2) if timeout else _FIRST_LINE_SECONDS

    async def infer(
        self, model: str, inputs: Tensors, outputs: Sequence[str], **sequence: int
    ) -> Tensors:
        return await self._wait(self._host.infer(model, inputs, outputs, **sequence))

    async def stream(self, model: str, inputs: Tensors) -> AsyncGenerator[Tensors, None]:
        async with aclosing(self._host.stream(model, inputs)) as responses:
            while outputs := await self._wait(anext(responses, None)):
                yield outputs

    async def close(self) -> None:
        await self._host.close()

    async def _wait(self, answer: Awaitable[T]) -> T:
        lines = asyncio.create_task(self._remind())
        try:
            async with asyncio.timeout(self._timeout):
                return await answer
        except TimeoutError:
            raise DeadlineError(
                f"{self._url} did not answer in {self._timeout:g} s: "
                "check that it runs, or raise --timeout"
            ) from None
        finally:
            lines.cancel()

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
