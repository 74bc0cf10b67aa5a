import asyncio
import threading

from logitree.core.offload import offload, while_awaited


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
