from concurrent.futures import Future

import numpy as np
import pytest
from tokenizers import Tokenizer

from logitree_nodes import InputError, Request, Setup
from logitree_nodes.builds.store import built_model
from logitree_nodes.perplexity import Perplexity
from logitree_nodes.runtime.node import Reply, offer
from logitree_nodes.scorer import Scorer
from tests.support import checkpoints, tokenizers


def test_a_text_that_the_model_cannot_read_is_named_after_one_of_several_windows(tmp_path):
    size = tokenizers.sentencepiece().get_vocab_size()
    checkpoints.write_llama(tmp_path, vocab_size=size)
    tokenizer = Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<new>"])
    tokenizer.save(path)
    scorer = Scorer(Setup(folder := built_model(str(tmp_path))))
    node = Perplexity(Setup(folder, {}, lambda _, inputs, __: scorer.infer(Request(inputs))))
    texts = np.array([[b"The capital is Paris yes yes"], [b"Hi<new>"]], object)
    offer(node, Request({"text": texts, "window": np.full((2, 1), 2)}), reply := Reply())
    while node.step():
        pass
    with pytest.raises(InputError, match=f"^request 1: the text has '<new>', .* is {size},"):
        reply.result(timeout=0)


def test_a_caller_neither_waits_for_anothers_windows_nor_leaves_its_own_running(llama):
    calls, text = [], np.array([[b"The capital is Paris"]], object)

    def start(model, inputs, outputs):
        calls.append(Future())
        return calls[-1]

    node = Perplexity(Setup(built_model(str(llama)), start=start))
    offer(node, Request({"text": text * 2000}), long := Reply())
    while not calls:
        node.step()
    offer(node, Request({"text": text}), short := Reply())
    while len(calls) < 2:
        node.step()
    counts = dict.fromkeys(
        ["forward_passes", "tokens_requested", "tokens_computed"], np.ones((1, 1))
    )
    calls[1].set_result(counts | {"logprobs": np.full((1, 4), -0.5)})
    long.cancel()
    while node.step():
        pass
    assert (short.result(timeout=0)["sum"], calls[0].cancelled(), len(calls)) == (-2, True, 2)


def test_short_texts_are_not_padded_to_a_long_one(tmp_path):
    model, shapes = checkpoints.write_llama(tmp_path, max_position_embeddings=4096), []

    def start(_, inputs, outputs):
        shapes.append(shape := inputs["continuation_ids"].shape)
        counts = dict.fromkeys(outputs, np.ones((shape[0], 1)))
        (call := Future()).set_result(counts | {"logprobs": np.full(shape, -1.0)})
        return call

    node = Perplexity(Setup(built_model(str(model)), start=start))
    texts = np.array([*[[b"Hi"]] * 300, [b"Hi" + b" yes" * 4000], *[[b"Hi"]] * 300], object)
    offer(node, Request({"text": texts}), reply := Reply())
    while node.step():
        pass
    assert reply.result(timeout=0)["sum"][:, 0].tolist() == [*[-1] * 300, -4001, *[-1] * 300]
    assert max(rows * width for rows, width in shapes) < 600_000
