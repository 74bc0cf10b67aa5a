"""One JSON object for each line of the log, with the id of the request that it is about."""

import logging
import os
import queue
import random
import re
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import msgspec

_request_id = ContextVar[str | None]("request_id", default=None)
_SAFE_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_MOST_WAITING, _PAUSE = 10_000, 0.02
_names = random.Random()  # They are no secret.


def begin_request(given: str) -> str:
    """The caller's own id, if it is plain enough to be repeated in a header."""
    _request_id.set(name := given if _SAFE_ID.fullmatch(given) else _names.randbytes(8).hex())
    return name


def request_id() -> str:
    return _request_id.get() or ""


@contextmanager
def structured(level: str) -> Iterator[None]:
    root, handler = logging.getLogger(), _Handler(with_messages=level == "debug")
    before, root.handlers = root.handlers, [handler]
    logging.getLogger("logitree_server").setLevel(level.upper())
    try:
        yield
    finally:
        root.handlers = before
        handler.stop()


class _Handler(logging.Handler):
    """Writes from a thread, so a pipe that nobody reads costs lines, and never stops the server."""

    def __init__(self, *, with_messages: bool) -> None:
        super().__init__()
        self._with_messages, self._lost = with_messages, 0
        self._lines = queue.SimpleQueue[bytes]()
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _MOST_WAITING:
            self._lost += 1
            return
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "message": record.getMessage().strip(),
            "request_id": _request_id.get(),
            "stack": record.exc_info and record.exc_info[1] and self._stack(record.exc_info[1]),
            "lines_lost": self._lost or None,
            **getattr(record, "fields", {}),
        }
        self._lost = 0
        self._lines.put(
            msgspec.json.encode({k: v for k, v in line.items() if v is not None}) + b"\n"
        )

    def stop(self) -> None:
        self._lines.put(b"")
        self._thread.join(timeout=2)

    def _stack(self, error: BaseException) -> str:
        """An exception's message may quote a prompt, unless it comes from the model's runtime."""
        kind = type(error)
        is_safe = kind.__module__.startswith("onnxruntime") or isinstance(error, MemoryError)
        if self._with_messages:
            return "".join(traceback.format_exception(error))
        frames = "".join(traceback.format_tb(error.__traceback__))
        return f"{frames}{kind.__name__}: {error}" if is_safe else frames + kind.__name__

    def _write(self) -> None:
        """With a pause, since waking for each line would take the interpreter from its call."""
        lines = [b"\n"]
        while all(lines):
            lines = [self._lines.get()]
            lines += [self._lines.get() for _ in range(self._lines.qsize())]
            with suppress(OSError):
                data = memoryview(b"".join(lines))
                while data:
                    data = data[os.write(2, data) :]
            time.sleep(_PAUSE)
