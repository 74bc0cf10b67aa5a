"""Reading, scoring and writing at the same time, and in order."""

import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

J = TypeVar("J")
R = TypeVar("R")

_PARTING_SECONDS = 0.5  # A reader may wait on a pipe for ever.


def overlapped(
    jobs: Iterable[J], start: Callable[[J], Future[R]], most: int
) -> Generator[tuple[J, R], None, None]:
    """Each job with its result. A thread reads and starts them, while the caller uses results.

    One job is in flight at first, and one more with each result, up to `most`. So the first result
    comes early, and a shared prefix is cached before many calls need it. A failure, of reading too,
    is raised in its turn. Jobs that are still in flight then are the caller's to cancel.
    """
    started = SimpleQueue[tuple[J, Future[R]] | BaseException | None]()
    room, stopped = threading.Semaphore(1), threading.Event()

    def read() -> None:
        try:
            for job in jobs:
                room.acquire()
                if stopped.is_set():
                    return
                started.put((job, start(job)))
            started.put(None)
        except BaseException as error:
            started.put(error)

    (reader := threading.Thread(target=read, daemon=True)).start()
    try:
        for count, found in enumerate(iter(started.get, None), 1):
            if isinstance(found, BaseException):
                raise found
            result = found[1].result()
            room.release(2 if count < most else 1)
            yield found[0], result
    finally:
        stopped.set()
        room.release()
        reader.join(_PARTING_SECONDS)
