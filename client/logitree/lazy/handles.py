"""Results that are not ready yet. Each runs as a task of its own, so a chain needs no stack."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future, InvalidStateError, as_completed
from contextlib import suppress
from typing import Any, Generic, TypeVar

from logitree.blocking import check_may_block
from logitree.core.errors import DependencyError, HandleCancelledError, InvalidRequestError
from logitree.core.generation import Generation
from logitree.core.routes.choose import Choice

T = TypeVar("T", Generation, Choice)

Start = Callable[[Coroutine[Any, Any, None]], Future[None]]
"""Runs a coroutine on a blocking client's own loop."""


class Handle(Generic[T]):
    """A generation or a choice, which runs once, when its value is first needed."""

    def __init__(
        self, needs: Sequence["Handle[Any]"], work: Callable[[], Awaitable[T]], start: Start | None
    ) -> None:
        self._plan: tuple[Sequence[Handle[Any]], Callable[[], Awaitable[T]]] | None = needs, work
        self._start, self._lock = start, threading.Lock()
        self._value: Future[T] = Future()
        self._value.set_running_or_notify_cancel()  # So that no waiter's leaving can cancel it.
        self._task: Future[None] | None = None

    def result(self, timeout: float | None = None) -> T:
        """Runs all that it depends on. After a `TimeoutError` the work goes on."""
        if not self.done():
            if not self._start:
                raise RuntimeError("this handle is an AsyncClient's: await it")
            check_may_block()
        return self._begun().result(timeout)

    def text(self) -> str:
        """What it stands for in a prompt: the generated text, or the choice."""
        if isinstance(value := self.result(), Generation):
            return value.text
        if value.choice is None:
            cause = "its prompt is too long for the model" if value.over_ctx else "none is possible"
            raise InvalidRequestError(f"no choice was made, since {cause}")
        return value.choice

    def done(self) -> bool:
        """Whether it has a value, has failed or was cancelled. Asking starts nothing."""
        return self._value.done()

    def cancel(self) -> bool:
        """Fails it and all that depend on it, unless it is done. Those that it needs go on."""
        with self._lock:
            self._plan = None
        cancelled = self._fail(HandleCancelledError("the handle was cancelled"))
        if cancelled and self._task:
            self._task.cancel()
        return cancelled

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self._begun()).__await__()

    def __str__(self) -> str:
        raise TypeError("a handle is no text yet: make it a part of a list, or ask for its text()")

    def _begun(self) -> Future[T]:
        with self._lock:
            if self._plan:
                run, self._plan = self._run(*self._plan), None
                try:
                    self._task = (self._start or _on_this_loop)(run)
                except RuntimeError as error:
                    run.close()
                    self._fail(HandleCancelledError(str(error)))
                else:
                    self._task.add_done_callback(self._ended)
        return self._value

    async def _run(self, needs: Sequence["Handle[Any]"], work: Callable[[], Awaitable[T]]) -> None:
        try:
            await finish(needs)
            value = await work()
        except Exception as error:
            self._fail(error)
        else:
            with suppress(InvalidStateError):
                self._value.set_result(value)

    def _ended(self, task: Future[None]) -> None:
        if task.cancelled():
            self._fail(HandleCancelledError("the client was closed"))

    def _fail(self, error: Exception) -> bool:
        with suppress(InvalidStateError):
            self._value.set_exception(error)
            return True
        return False


async def finish(handles: Sequence[Handle[Any]]) -> None:
    """Runs the handles of a prompt at the same time, and raises as soon as one has no text."""

    async def text_of(handle: Handle[Any]) -> None:
        try:
            await handle
            handle.text()
        except Exception as error:
            cause = error.__cause__ if isinstance(error, DependencyError) else error
            raise DependencyError(f"a part of the prompt failed: {cause}") from cause

    await asyncio.gather(*map(text_of, handles))


def results(handles: Sequence[Handle[Any]]) -> list[Any]:
    """Of blocking handles, which run at the same time."""
    if not all(isinstance(handle, Handle) for handle in handles):
        raise TypeError("gather takes handles, one in each argument")
    check_may_block()
    for value in as_completed([handle._begun() for handle in handles]):
        value.result()
    return [handle.result() for handle in handles]


def _on_this_loop(call: Coroutine[Any, Any, None]) -> Future[None]:
    return asyncio.run_coroutine_threadsafe(call, asyncio.get_running_loop())
