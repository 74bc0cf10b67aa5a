"""The calls that nodes make to other models."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import Context, ContextVar

from logitree.core.errors import InvalidRequestError, OverloadedError
from logitree_nodes import InputError, Request, Tensors
from logitree_nodes.runtime.node import BusyError
from logitree_nodes.runtime.turns import finish
from logitree_server.host.model import Model

Find = Callable[[str], Model]


BLOCKING = ContextVar("blocking", default=False)
"""The running call has no loop: it is on the thread of a node, which has nothing else to do."""


class NodeCalls:
    """They have a loop of their own, so that a node never waits for the server's."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._closed = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="calls", daemon=True)
        self._thread.start()

    def call(self, find: Find, name: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """One node needs no loop, which saves each step of a generation four changes of thread."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("a node that calls a model must not be quick")
        if (model := find(name)).is_ensemble or model.config.HasField("sequence_batching"):
            return self.start(find, name, inputs, outputs).result()
        token = BLOCKING.set(True)
        try:
            return finish(self._run(lambda _: model, name, inputs, outputs).__await__())
        finally:
            BLOCKING.reset(token)

    def start(
        self, find: Find, name: str, inputs: Tensors, outputs: Sequence[str]
    ) -> Future[Tensors]:
        work = self._run(find, name, inputs, outputs)
        return Context().run(asyncio.run_coroutine_threadsafe, work, self._loop)

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closed.set)
            self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closed.wait())

    async def _run(self, find: Find, name: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        try:
            return await find(name).infer(Request(inputs, outputs=outputs))
        except InvalidRequestError as error:
            refusal = InputError(error.cause)
            refusal.index = error.index
            raise refusal from None
        except OverloadedError as error:
            raise BusyError(error.cause) from None
