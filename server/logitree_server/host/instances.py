"""Copies of a tokenizer node in processes of their own, as `instance_group` asks on Triton.

They start with the first large call, and the node itself answers whatever they cannot.
"""

import logging
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from logitree_nodes import InputError, Node, Request, Setup
from logitree_nodes.runtime.card import CARD_FILE, TOKENIZER_FILE
from logitree_nodes.runtime.disk import stamp
from logitree_nodes.runtime.node import Reply

_log = logging.getLogger(__name__)

# Less is not worth the copying. More takes turns in the node, where it can be cancelled.
_LEAST_BYTES, _MOST_BYTES = 1 << 13, 1 << 22

_Process = subprocess.Popen[bytes] | None


class Instances:
    def __init__(self, node: Node, count: int, otherwise: Callable[[Request, Reply], None]) -> None:
        setup, self._otherwise = node.setup, otherwise
        self._recipe = type(node), setup.folder, dict(setup.parameters), _stamps(setup)
        self._calls = SimpleQueue[tuple[Request, Reply] | None]()
        self._threads = [threading.Thread(target=self._serve, daemon=True) for _ in range(count)]
        self._unstarted, self._is_ready = list(self._threads), False

    def put(self, request: Request, reply: Reply) -> None:
        texts = [array for array in request.inputs.values() if array.dtype == object]
        copies = max([1, *(array.shape[-1] for array in texts)])  # Each choice gets its prompt.
        size = sum(sum(map(len, array.flat)) for array in texts if array.size < _MOST_BYTES)
        suits = size >= _LEAST_BYTES and size * copies <= _MOST_BYTES
        while suits and self._unstarted:
            with suppress(IndexError):  # Calls come on several threads.
                self._unstarted.pop().start()
        if suits and self._is_ready:
            self._calls.put((request, reply))
        else:
            self._otherwise(request, reply)

    def close(self) -> None:
        self._unstarted, self._is_ready = [], False
        for _ in self._threads:
            self._calls.put(None)

    def _serve(self) -> None:
        process = self._start()
        for request, reply in iter(self._calls.get, None):
            if reply.done():
                continue
            try:
                outcome = _ask(process, request)
            except Exception:
                self._otherwise(request, reply)
                _stop(process)
                process = self._start() if self._is_ready else None
            else:
                reply.fail(outcome) if isinstance(outcome, InputError) else reply.send(outcome)
        _stop(process)

    def _start(self) -> _Process:
        """In a session of its own, so that Ctrl-C is the server's alone. It ends with its input."""
        pipe, command, process = subprocess.PIPE, [sys.executable, "-P", "-m", __name__], None
        with suppress(Exception):
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
            if _ask(process, self._recipe):
                self._is_ready = True
                return process
        self._is_ready = False
        _stop(process)
        _log.warning("Tokenizing in the server's process, since no other can load it")
        return None


def has_instances(node: Node) -> bool:
    """A user's subclass may keep a state, and a tokenizer with no build may read any file."""
    is_stateless = vars(type(node)).get("stateless", False)
    return bool(is_stateless) and (node.setup.path("model_dir") / CARD_FILE).exists()


def _stamps(setup: Setup) -> list[tuple[int, ...]]:
    return [stamp(setup.path("model_dir") / name) for name in (CARD_FILE, TOKENIZER_FILE)]


def _ask(process: _Process, message: object) -> Any:
    if not (process and process.stdin and process.stdout):
        raise EOFError
    pickle.dump(message, process.stdin, pickle.HIGHEST_PROTOCOL)
    process.stdin.flush()
    return pickle.load(process.stdout)


def _stop(process: _Process) -> None:
    if process:
        with suppress(OSError), process:
            process.kill()


def _answer_calls() -> None:
    def send(message: object) -> None:
        pickle.dump(message, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
        sys.stdout.buffer.flush()

    kind, folder, parameters, stamps = pickle.load(sys.stdin.buffer)
    node = kind(setup := Setup(Path(folder), parameters))
    send(_stamps(setup) == stamps)  # An update may have replaced its files since the server's load.
    while True:
        try:
            send(node.infer(pickle.load(sys.stdin.buffer)))
        except InputError as error:
            send(error)


if __name__ == "__main__":
    with suppress(Exception):  # The node meets the same fault, and the server's log has it.
        _answer_calls()
