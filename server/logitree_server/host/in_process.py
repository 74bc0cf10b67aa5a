"""A repository behind the client's `Host` interface."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from logitree.core.fingerprints import FINGERPRINT
from logitree_nodes import Request, Tensors
from logitree_nodes.runtime import same_build
from logitree_server.host.catalog import Catalog
from logitree_server.host.model import Model


class InProcess:
    def __init__(self, catalog: Catalog, fingerprint: str = "") -> None:
        self._catalog, self._fingerprint = catalog, fingerprint

    def only(self, fingerprint: str) -> "InProcess":
        """For the calls of one reply, which then fail if a node has another model."""
        return InProcess(self._catalog, fingerprint)

    async def infer(
        self, model: str, inputs: Tensors, outputs: Sequence[str], **sequence: int
    ) -> Tensors:
        found = self._catalog.find(model)
        known = [name for name in outputs if name != FINGERPRINT or name in found.outputs]
        return await found.infer(Request(self._marked(found, inputs), sequence, known))

    def gives(self, model: str, output: str) -> bool:
        return output in self._catalog.find(model).outputs

    async def stream(self, model: str, inputs: Tensors) -> AsyncGenerator[Tensors, None]:
        found = self._catalog.find(model)
        async with aclosing(found.stream(Request(self._marked(found, inputs)))) as responses:
            async for outputs, _ in responses:
                yield outputs

    async def close(self) -> None:
        self._catalog.close()

    def _marked(self, model: Model, inputs: Tensors) -> Tensors:
        if not (self._fingerprint and same_build.NAME in model.inputs):
            return inputs
        rows = len(next(iter(inputs.values()))) if model.max_batch_size else 1
        return inputs | same_build.mark(self._fingerprint, rows)
