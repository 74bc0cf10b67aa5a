import asyncio
import threading
from pathlib import Path
from types import SimpleNamespace

from logitree_nodes import Node, Request, Setup
from logitree_nodes.runtime.node import Reply
from logitree_nodes.runtime.runner import Runner
from logitree_server.host.node_calls import NodeCalls


def test_cancelling_a_call_ends_the_models_work():
    began, ended = threading.Event(), threading.Event()

    async def infer(request):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    call = (calls := NodeCalls()).start(lambda _: SimpleNamespace(infer=infer), "score_ids", {}, [])
    assert began.wait(60) and call.cancel() and ended.wait(60)
    calls.close()


class Counting(Node):
    """Each request takes as many steps as it says."""

    def __init__(self):
        super().__init__(Setup(Path()))
        self.left, self.threads = {}, {}

    def submit(self, request, reply):
        self.left[reply] = request.parameters["steps"]

    def step(self):
        for reply in list(self.left):
            self.threads.setdefault(reply, set()).add(threading.current_thread())
            self.left[reply] -= 1
            if not self.left[reply] or reply.done():
                del self.left[reply]
                reply.send({})
        return bool(self.left)


def test_a_caller_steps_an_idle_node_itself_until_another_comes():
    runner = Runner(node := Counting(), "counting")
    assert runner.run_here(Request({}, {"steps": 3}), alone := Reply(), steps=True)
    assert alone.done() and node.threads[alone] == {threading.current_thread()}

    endless, newcomer = Reply(), Reply()
    threading.Timer(0.05, runner.put, [Request({}, {"steps": 2}), newcomer]).start()
    while not runner.run_here(Request({}, {"steps": -1}), endless, steps=True):
        pass
    assert newcomer.result(60) == {} and not endless.done()
    runner.close()
    assert endless.cancelled()
