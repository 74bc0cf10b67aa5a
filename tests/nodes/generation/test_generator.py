"""The generate node over the real logits node, stepped by hand."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from logitree_nodes import Request, Setup
from logitree_nodes.engine import leases
from logitree_nodes.generator import Generator
from logitree_nodes.runtime.node import Reply, offer
from tests.support import checkpoints, oracle, tokenizers
from tests.support.engine import Engine

TOKENIZER = tokenizers.sentencepiece()


class Pair:
    def __init__(self, checkpoint, max_running=64, **parameters):
        self.engine, self.calls = Engine(checkpoint, **parameters), []
        folder = self.engine.logits.setup.folder
        self.generator = Generator(Setup(folder, {"max_running": str(max_running)}, self._call))

    def _call(self, model, inputs, outputs):
        offer(self.engine.logits, Request(inputs, outputs=outputs), reply := Reply())
        self.engine.drain()
        self.calls.append(reply.result())
        return reply.result()

    def start(self, prompt, **parameters):
        parameters = {"temperature": 0, "details": True, "logit_bias": '{"2": -99}'} | parameters
        inputs = {"text_input": np.array([prompt.encode()], object)}
        offer(self.generator, Request(inputs, parameters), reply := Reply())
        return reply

    def finish(self, *replies):
        while self.generator.step():
            pass
        return [json.loads(reply.result(timeout=0)["details"][0]) for reply in replies]


def ids(details):
    return [token["id"] for token in details["logprobs"]]


def expected(checkpoint, prompt, count):
    return oracle.greedy(checkpoint, TOKENIZER.encode(prompt).ids, count, never=(0, 1, 2))


def test_concurrent_generations_share_passes_and_their_prefix(llama):
    pair, prompts = Pair(llama), [f"I like basketball{word}" for word in (" is", " It", " new")]
    results = pair.finish(*(pair.start(prompt, max_tokens=7) for prompt in prompts))
    assert [ids(result) for result in results] == [expected(llama, p, 7) for p in prompts]
    assert sum(call["forward_passes"][0, 0] for call in pair.calls) == 7
    shared = len(TOKENIZER.encode("I like basketball"))
    assert sum(result["stats"]["tokens_computed"] for result in results) == shared + 3 * 7


@pytest.mark.parametrize("cache", [True, False])
def test_no_token_is_computed_twice_with_the_cache_off(llama, cache):
    pair = Pair(llama, cache_mb=0)
    reply = pair.start("The capital is", max_tokens=30, cache=cache)
    for _ in range(10):
        pair.generator.step()
        pair.engine.score([([7] * 100, [8])])
    [result] = pair.finish(reply)
    assert result["stats"]["tokens_computed"] == result["stats"]["tokens_requested"]


def test_a_lease_that_is_not_renewed_ends(llama, monkeypatch):
    monkeypatch.setattr(leases, "_SECONDS", -1)
    pair = Pair(llama, cache_mb=0)
    pair.finish(pair.start("The capital is", max_tokens=1))
    pair.engine.score([([7], [8])])
    prompt = TOKENIZER.encode("The capital is").ids
    assert pair.engine.score([(prompt, [8])])["tokens_computed"] == len(prompt)


def test_generations_that_overflow_the_pool_are_only_slower(llama):
    pair, prompts = Pair(llama, cache_mb=0, pass_tokens=16), [f"{n} yes" * 40 for n in range(6)]
    results = pair.finish(*(pair.start(prompt, max_tokens=3) for prompt in prompts))
    assert [ids(result) for result in results] == [expected(llama, p, 3) for p in prompts]
    assert any(r["stats"]["tokens_computed"] > r["stats"]["tokens_requested"] for r in results)


def test_a_long_prompt_goes_in_pieces_while_others_run_and_a_hang_up_ends_it(tmp_path):
    pair = Pair(checkpoints.write_llama(tmp_path, max_position_embeddings=2000))
    long, short = pair.start(" yes" * 1900), pair.start("Hi", max_tokens=2)
    pair.generator.step(), pair.generator.step()
    assert short.done() and not long.done()
    long.cancel()
    assert not pair.generator.step() and len(pair.calls) == 2
    [result] = pair.finish(pair.start(" yes" * 1900, max_tokens=2))
    assert ids(result) == expected(tmp_path, " yes" * 1900, 2)


def test_those_past_the_limit_wait_their_turn(llama):
    pair = Pair(llama, max_running=2)
    results = pair.finish(*(pair.start("Hi", max_tokens=2) for _ in range(3)))
    assert [len(call["last_logits"]) for call in pair.calls] == [2, 2, 1, 1]
    assert [ids(result) for result in results] == [expected(llama, "Hi", 2)] * 3


def test_every_end_token_of_the_generation_config_ends_the_text(tmp_path):
    checkpoints.write_llama(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 300]}')
    pair = Pair(tmp_path)
    [result] = pair.finish(pair.start("Hi", logit_bias='{"300": 100}'))
    assert (ids(result), result["finish_reason"]) == ([300], "eos_token")


def test_a_banned_id_past_the_logits_is_no_bar(tmp_path):
    checkpoints.write_llama(tmp_path, vocab_size=TOKENIZER.get_vocab_size())
    tokenizer = Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.save(path)
    assert tokenizer.token_to_id("<pad>") == TOKENIZER.get_vocab_size()
    pair = Pair(tmp_path)
    [result] = pair.finish(pair.start("Hi", max_tokens=3))
    assert ids(result) == expected(tmp_path, "Hi", 3)
