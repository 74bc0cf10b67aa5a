"""A model that may be replaced while it is in use."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable

from logitree_nodes import Request, Tensors
from logitree_server.host.model import Model, OnPart
from logitree_server.host.sources import Source

USERS = threading.RLock()
"""Guards each model's `users` and `successor`, so no call starts on one that is closing."""


class Hosted(Model):
    is_stock = False
    """It runs only our own code, in which a row's results depend on that row alone."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.config, source.folder.name)
        self.source = source
        self.users = 0  # Running calls, and holds.
        self.successor: Callable[[], Hosted] | None = None  # Set once it takes no more calls.

    @property
    def in_use(self) -> bool:
        return self.users > 0

    def needs(self) -> Iterable["Hosted"]:
        """The models that its running calls may still call."""
        return ()

    def close(self) -> None:
        pass

    @abstractmethod
    async def _work(self, request: Request, on_part: OnPart | None) -> Tensors: ...

    async def _run(self, request: Request, on_part: OnPart | None) -> Tensors:
        with USERS:
            if not (successor := self.successor):
                self.users += 1
        if successor:  # Its caller found it just before a swap, and nothing has run yet.
            model = successor()
            return await model._run(model._checked(request), on_part)
        try:
            return await self._work(request, on_part)
        finally:
            with USERS:
                self.users -= 1
