"""All that the client and the JSON routes need of a host, in this process or far away."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]


class Infer(Protocol):
    async def __call__(self, model: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """Run a KServe v2 model, or raise a LogitreeError."""


class Host(Protocol):
    async def infer(
        self, model: str, inputs: Tensors, outputs: Sequence[str], **sequence: int
    ) -> Tensors:
        """An `Infer`, which also takes a sequence's parameters."""

    def stream(self, model: str, inputs: Tensors) -> AsyncGenerator[Tensors, None]:
        """The responses of a decoupled model whose outputs are text."""

    async def close(self) -> None:
        """Let go of any connection."""
