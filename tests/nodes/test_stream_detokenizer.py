import numpy as np

from logitree_nodes import Request, Setup
from logitree_nodes.runtime import turns
from logitree_nodes.runtime.node import InSequence, Reply
from logitree_nodes.stream_detokenizer import StreamDetokenizer
from tests.support import tokenizers


def test_a_long_request_gives_way_to_other_sequences_and_not_to_its_own(llama, monkeypatch):
    monkeypatch.setattr(turns, "TURN_SECONDS", 0)
    node, tokenizer = StreamDetokenizer(Setup(llama)), tokenizers.sentencepiece()
    state, replies = {}, [Reply() for _ in range(3)]
    sent = ("Hi" + " yes" * 20_000, state), ("is", state), ("Paris", {})
    for (text, own), reply in zip(sent, replies, strict=True):
        ids = np.array([tokenizer.encode(text, add_special_tokens=False).ids])
        node.submit(Request({"ids": ids}, sequence=InSequence(own, end=False)), reply)
    while not replies[2].done():
        node.step()
    assert not replies[0].done()
    while node.step():
        pass
    assert [x.result(0)["text"][0, 0].decode() for x in replies] == [sent[0][0], " is", "Paris"]
