"""Models that have been replaced or unloaded, until nothing uses them."""

import threading
from collections.abc import Callable, Iterable
from functools import partial

from logitree_server.host.heap import give_back_memory
from logitree_server.host.hosted import USERS, Hosted
from logitree_server.host.worker import Worker

_SWEEP_SECONDS = 0.1


class Retirement:
    """`find` gives the model that has a name now."""

    def __init__(self, find: Callable[[str], Hosted]) -> None:
        self._find = find
        self._models: list[Hosted] = []
        self._sweeping, self._closed = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def models(self) -> list[Hosted]:
        return list(self._models)

    def add(self, models: Iterable[Hosted]) -> None:
        """Those that are idle are gone when it returns. A thread waits for the others."""
        with self._sweeping:
            self._models = [*self._models, *models]
            self._sweep()
            if self._models and not self._thread:
                self._thread = threading.Thread(target=self._watch, name="retirement", daemon=True)
                self._thread.start()

    def close(self) -> None:
        self._closed.set()
        with self._sweeping:
            models, self._models = self._models, []
            for model in models:
                model.close()

    def _watch(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            with self._sweeping:
                self._sweep()
                if not self._models:
                    self._thread = None
                    return

    def _sweep(self) -> None:
        if self._close_unused():
            give_back_memory()

    def _close_unused(self) -> bool:
        with USERS:
            used = self._used()
            unused = [model for model in self._models if model not in used]
            for model in unused:
                model.successor = partial(self._find, model.name)
        for model in unused:
            model.close()
        self._models = [model for model in self._models if model in used]
        return any(isinstance(model, Worker) for model in unused)

    def _used(self) -> set[Hosted]:
        used, reached = set[Hosted](), [model for model in self._models if model.in_use]
        while reached:
            if (model := reached.pop()) not in used:
                used.add(model)
                reached += model.needs()
        return used
