import asyncio
import threading

from logitree_server.host.node_calls import NodeCalls


def test_cancelling_a_call_ends_the_models_work():
    began, ended = threading.Event(), threading.Event()

    async def infer(model, inputs, outputs):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    call = (calls := NodeCalls()).start(infer, "score_ids", {}, [])
    assert began.wait(60) and call.cancel() and ended.wait(60)
    calls.close()
