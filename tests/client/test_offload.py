import asyncio
import threading

import numpy as np
import pytest

from logitree.core.call import utf8_size
from logitree.core.offload import offload, while_awaited
from logitree.core.results import alternatives


def test_offloaded_work_ends_with_its_caller():
    begun, left, seen = threading.Event(), threading.Event(), []

    def work():
        for item in while_awaited(range(5)):
            seen.append(item)
            begun.set()
            left.wait()

    async def call():
        task = asyncio.create_task(offload(1 << 20, work))
        await asyncio.to_thread(begun.wait)
        task.cancel()
        await asyncio.wait([task])
        left.set()

    asyncio.run(call())  # Which waits for the thread.
    assert seen == [0]


@pytest.mark.parametrize("positions", [0, 1, 64, 130])
def test_alternatives_in_pieces_keep_their_places_and_lose_their_padding(positions):
    ids = np.array([[at, -1 if at % 3 else at + 1] for at in range(positions)]).reshape(-1, 2)
    texts = np.char.encode(ids.astype(str)).astype(object)
    found = [[(x.id, x.token, x.logprob) for x in row] for row in alternatives(ids, -ids, texts)]
    assert found == [[(x, str(x), -x) for x in row if x >= 0] for row in ids.tolist()]


@pytest.mark.parametrize("text", ["", "a", "aé€😀"])
def test_a_long_text_is_measured_in_bytes(text):
    assert utf8_size(text * 700_001) == len(text.encode()) * 700_001
