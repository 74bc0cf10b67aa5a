"""The client's end of a `detokenize_stream` sequence."""

import secrets
from collections.abc import Sequence

import numpy as np

from logitree.blocking import LoopThread
from logitree.core.fields import IDS
from logitree.core.host import Host, Tensors


class AsyncDetokenizer:
    """Await each call before the next. The pieces join to the one-shot decode of all the ids."""

    def __init__(self, host: Host, prompt_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self._host, self._id = host, secrets.randbelow(1 << 62) + 1
        self._opening: Tensors = {"skip_special_tokens": np.array([[skip_special_tokens]], bool)}
        if prompt := IDS.read("prompt_ids", prompt_ids):
            self._opening["prompt_ids"] = np.array([prompt], np.int64)

    async def push(self, ids: Sequence[int]) -> str:
        """The text that these ids make certain."""
        return await self._send(ids, end=False)

    async def flush(self) -> str:
        """The text that was held. This ends the sequence."""
        return await self._send([], end=True)

    async def _send(self, ids: Sequence[int], *, end: bool) -> str:
        inputs = {"ids": np.array([IDS.read("ids", ids)], np.int64), **self._opening}
        outputs = await self._host.infer(
            "detokenize_stream",
            inputs,
            ["text"],
            sequence_id=self._id,
            sequence_start=bool(self._opening),
            sequence_end=end,
        )
        self._opening = {}
        return str(outputs["text"][0, 0].decode())


class Detokenizer:
    """As AsyncDetokenizer, but blocking."""

    def __init__(self, inner: AsyncDetokenizer, loop: LoopThread) -> None:
        self._inner, self._loop = inner, loop

    def push(self, ids: Sequence[int]) -> str:
        return self._loop.wait(self._inner.push(ids))

    def flush(self) -> str:
        return self._loop.wait(self._inner.flush())
