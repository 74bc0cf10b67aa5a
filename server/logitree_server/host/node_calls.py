"""The calls that nodes make to other models."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from logitree.core.errors import InvalidRequestError, OverloadedError
from logitree.core.host import Infer
from logitree_nodes import InputError, Tensors
from logitree_nodes.runtime.node import BusyError


class NodeCalls:
    """They have a loop of their own, so that a node never waits for the server's."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._closed = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="calls", daemon=True)
        self._thread.start()

    def call(self, infer: Infer, model: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        if threading.current_thread() is self._thread:
            raise RuntimeError("a node that calls a model must not be quick")
        return self.start(infer, model, inputs, outputs).result()

    def start(
        self, infer: Infer, model: str, inputs: Tensors, outputs: Sequence[str]
    ) -> Future[Tensors]:
        return asyncio.run_coroutine_threadsafe(
            self._run(infer, model, inputs, outputs), self._loop
        )

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closed.set)
            self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closed.wait())

    async def _run(
        self, infer: Infer, model: str, inputs: Tensors, outputs: Sequence[str]
    ) -> Tensors:
        try:
            return await infer(model, inputs, outputs)
        except InvalidRequestError as error:
            refusal = InputError(error.cause)
            refusal.index = error.index
            raise refusal from None
        except OverloadedError as error:
            raise BusyError(error.cause) from None
