"""A repository behind the client's `Host` interface."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from logitree.core.fingerprints import FINGERPRINT
from logitree_nodes import Request, Tensors
from logitree_server.host.catalog import Catalog


class InProcess:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def infer(
        self, model: str, inputs: Tensors, outputs: Sequence[str], **sequence: int
    ) -> Tensors:
        found = self._catalog.find(model)
        known = [name for name in outputs if name != FINGERPRINT or name in found.outputs]
        return await found.infer(Request(inputs, sequence, known))

    def gives(self, model: str, output: str) -> bool:
        return output in self._catalog.find(model).outputs

    async def stream(self, model: str, inputs: Tensors) -> AsyncGenerator[Tensors, None]:
        async with aclosing(self._catalog.find(model).stream(Request(inputs))) as responses:
            async for outputs, _ in responses:
                yield outputs

    async def close(self) -> None:
        self._catalog.close()
