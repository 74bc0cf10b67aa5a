import numpy as np

from logitree_nodes import Request, Setup
from logitree_nodes.runtime.node import Reply
from logitree_nodes.runtime.row_by_row import RowByRow


class Noting(RowByRow):
    def rows(self, inputs):
        for row, [text] in enumerate(inputs["text"]):
            self.done += text[:1]
            yield row
        return inputs


def test_long_texts_take_turns_and_end_with_their_caller(tmp_path):
    node, replies = Noting(Setup(tmp_path)), [Reply() for _ in range(3)]
    node.done = b""
    for text, reply in zip([b"a" * 2**20, b"b" * 2**20, b"c"], replies, strict=True):
        node.submit(Request({"text": np.array([[text]] * 3, object)}), reply)
    assert node.done == b"abccc" and replies[2].done()
    node.step()
    replies[0].cancel()
    while node.step():
        pass
    assert node.done == b"abcccabb" and len(replies[1].result(0)["text"]) == 3
