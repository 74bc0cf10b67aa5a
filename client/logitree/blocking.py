"""Runs async code for a blocking caller, on a thread of its own, so a notebook's loop is no bar."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, Self, TypeVar

T = TypeVar("T")

_Cleanup = Callable[[], Coroutine[Any, Any, None]]


class _Thread(threading.Thread):
    pass


def check_may_block() -> None:
    if isinstance(threading.current_thread(), _Thread):
        raise RuntimeError("render() must not wait for a client: list the handle in parts()")


def check_process(
    owner: int, what: str = "this client was made", remedy: str = "make a client in each process"
) -> None:
    if os.getpid() != owner:
        raise RuntimeError(
            f"{what} before this process was forked, and would hang here: {remedy}, or start the "
            "processes with multiprocessing's spawn"
        )


class LoopThread:
    def __init__(self, cleanup: _Cleanup | None = None) -> None:
        self._loop, self._process = asyncio.new_event_loop(), os.getpid()
        thread = _Thread(target=_run, args=(self._loop, cleanup), daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _stop, self._loop, thread)

    def start(self, call: Coroutine[Any, Any, T]) -> Future[T]:
        try:
            check_process(self._process)
            if not self.close.alive:
                raise RuntimeError("the client is closed")
        except RuntimeError:
            call.close()
            raise
        return asyncio.run_coroutine_threadsafe(call, self._loop)

    def wait(self, call: Coroutine[Any, Any, T]) -> T:
        try:
            check_may_block()
        except RuntimeError:
            call.close()
            raise
        future = self.start(call)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, so that the server stops working on it.

    def iterate(self, items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        """Once this is closed or dropped, the loop closes `items`, as it does any that it ran."""
        while (item := self.wait(_next(items))) is not None:
            yield item


class Blocking:
    _loop: LoopThread

    def close(self) -> None:
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


async def _next(items: AsyncGenerator[T, None]) -> T | None:
    return await anext(items, None)


def _run(loop: asyncio.AbstractEventLoop, cleanup: _Cleanup | None) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # On exit it cancels what is left.
        runner.get_loop().run_forever()
        if cleanup:
            runner.run(cleanup())


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    loop.call_soon_threadsafe(loop.stop)
    if thread is not threading.current_thread():
        thread.join()
