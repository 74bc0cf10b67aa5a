"""Text work is counted in the characters that reach the library, and never timed."""

import numpy as np
import pytest

from logitree_nodes import Request, Setup
from logitree_nodes.builds.store import built_model
from logitree_nodes.choice.tokenizer import ChoiceTokenizer
from logitree_nodes.generator import Generator
from logitree_nodes.runtime.node import Reply
from logitree_nodes.tokenizer import Tokenizer
from logitree_nodes.vocabulary import Vocabulary

LONG = b"I like basketball. " * 20_000


class Counting:
    def __init__(self, tokenizer):
        self._tokenizer, self.characters = tokenizer, 0

    def __getattr__(self, name):
        def encode(texts):
            self.characters += len(texts) if name == "encode" else sum(map(len, texts))
            return found(texts)

        found = getattr(self._tokenizer, name)
        return encode if name in ("encode", "encode_batch") else found


@pytest.fixture
def counted(llama, monkeypatch):
    """Makes a node, and counts what its own tokenizer is given."""

    def make(kind):
        node = kind(Setup(built_model(str(llama))))
        encoder = (node._encode if kind is Tokenizer else node)._encoder
        monkeypatch.setattr(encoder, "tokenizer", counting := Counting(encoder.tokenizer))
        monkeypatch.setattr(encoder.words, "is_sure", False)  # Or it would remember the words.
        return node, counting

    return make


def request(**texts):
    return Request({name: np.array([row], object) for name, row in texts.items()})


def test_a_prompt_is_encoded_once_for_all_its_choices(counted):
    node, counting = counted(ChoiceTokenizer)
    choices = [b" %d" % number for number in range(200)]
    outputs = node.infer(request(prompt=[LONG[:100_000]], choices=choices))
    assert 100_000 <= counting.characters < 200_000 and outputs["prompt_ids"].size < 100_000


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        (Tokenizer, {"prompt": [LONG], "continuation": [b"a"]}),
        (ChoiceTokenizer, {"prompt": [b"a"], "choices": [b"a", LONG]}),
        (ChoiceTokenizer, {"prompt": [LONG[:200]], "choices": [b"a"] * 9999}),
        (Vocabulary, {"text": [LONG]}),
        (Generator, {"text_input": [LONG]}),
    ],
    ids=range(5),
)
def test_a_long_text_is_set_aside_and_ends_with_its_caller(counted, kind, texts):
    node, counting = counted(kind)
    node.submit(request(**texts), reply := Reply())
    assert reply.cancel()
    while node.step():
        pass
    assert counting.characters < len(LONG) // 2


def test_so_is_one_whose_words_are_remembered(llama, monkeypatch):
    node = Tokenizer(Setup(built_model(str(llama))))
    monkeypatch.setattr("logitree_nodes.runtime.turns.TURN_SECONDS", 0)
    node.submit(request(prompt=[LONG], continuation=[b" a"]), reply := Reply())
    turns = sum(1 for _ in iter(node.step, False))
    assert node._encode._encoder.words.is_sure and reply.result() and turns > len(LONG) // 10_000
