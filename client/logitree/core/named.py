"""One of the language models of a host that has several."""

import re
from collections.abc import AsyncGenerator, Sequence

from logitree.core.host import Host, Tensors

_NOT_IN_A_URL = re.compile(r"[/\\?#%\s]")


class Named:
    """A `Host` whose `score_ids` is the other's `NAME.score_ids`, and so on."""

    def __init__(self, host: Host, name: str) -> None:
        if not name or _NOT_IN_A_URL.search(name):
            raise ValueError(f"with a URL, model is the NAME of a served model, not {name!r}")
        self._host, self._name = host, name

    async def infer(
        self, model: str, inputs: Tensors, outputs: Sequence[str], **sequence: int
    ) -> Tensors:
        return await self._host.infer(f"{self._name}.{model}", inputs, outputs, **sequence)

    def stream(self, model: str, inputs: Tensors) -> AsyncGenerator[Tensors, None]:
        return self._host.stream(f"{self._name}.{model}", inputs)

    async def close(self) -> None:
        await self._host.close()
