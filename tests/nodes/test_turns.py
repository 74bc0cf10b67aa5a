import numpy as np

from logitree_nodes import Request, Setup
from logitree_nodes.runtime import turns
from logitree_nodes.runtime.node import Reply


class Noting(turns.TakingTurns):
    done = b""

    def work(self, request):
        for at, [text] in enumerate(request.inputs["text"]):
            if at:
                yield
            self.done += text
        return request.inputs


def test_large_calls_take_turns_and_end_with_their_caller(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "TURN_SECONDS", 0)
    node, replies = Noting(Setup(tmp_path)), [Reply() for _ in range(3)]
    for texts, reply in zip([[b"a"] * 3, [b"b"] * 3, [b"c"]], replies, strict=True):
        node.submit(Request({"text": np.array(texts, object)[:, None]}), reply)
    assert node.done == b"abc" and replies[2].done()
    node.step()
    replies[0].cancel()
    while node.step():
        pass
    assert node.done == b"abcabb" and len(replies[1].result(0)["text"]) == 3


def test_a_subclass_that_wraps_infer_is_still_called(tmp_path):
    class Wrapping(Noting):
        def infer(self, request):
            return super().infer(request) | {"more": np.ones(1)}

    Wrapping(Setup(tmp_path)).submit(Request({"text": np.array([[b"a"]])}), reply := Reply())
    assert reply.result(0).keys() == {"text", "more"}
