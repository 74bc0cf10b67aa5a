"""What the language models on one device have in common: its threads, and a budget for caches."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fcntl import LOCK_EX, LOCK_UN, flock


class SharedDevice:
    """For the models of one process."""

    def __init__(self) -> None:
        self.auto_bytes: int | None = None  # What `auto` came to, before any cache had taken room.
        self._next, self._turn = threading.Lock(), threading.Lock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Whoever waits holds the first lock, so that a busy model cannot take turn after turn."""
        with self._next:
            self._turn.acquire()
        try:
            yield
        finally:
            self._turn.release()


class SharedByProcesses(SharedDevice):
    """For Triton's models, which are processes with one parent. Its folders in /proc are locks
    that no other server takes, and that a model lets go of even if it is killed."""

    def __init__(self) -> None:
        super().__init__()
        parent = f"/proc/{os.getppid()}"
        self._locks = [os.open(path, os.O_RDONLY) for path in (parent, f"{parent}/task")]

    @contextmanager
    def turn(self) -> Iterator[None]:
        waiting, turn = self._locks
        flock(waiting, LOCK_EX)
        flock(turn, LOCK_EX)
        flock(waiting, LOCK_UN)
        try:
            yield
        finally:
            flock(turn, LOCK_UN)


@dataclass
class Share:
    """One model's. The host may change `parts` from any thread, and then steps the node."""

    shared: SharedDevice = field(default_factory=SharedDevice)
    parts: int = 1  # That the budget is cut into. With 0, this model gets none.

    def of(self, budget: int) -> int:
        return budget // parts if (parts := self.parts) else 0
