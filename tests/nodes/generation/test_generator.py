"""The generate node over the real logits node, stepped by hand."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from logitree_nodes import Request, Setup
from logitree_nodes.engine import leases
from logitree_nodes.generation import generation
from logitree_nodes.generation.sampler import Sampler
from logitree_nodes.generator import Generator
from logitree_nodes.logits import Logits
from logitree_nodes.runtime.node import Reply, offer
from tests.support import checkpoints, exports, oracle, tokenizers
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

    def whole_rows(self):
        return sum(len(call.get("last_logits", ())) for call in self.calls)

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
    monkeypatch.setattr(leases, "SECONDS", -1)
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
    assert [len(call["top_ids"]) for call in pair.calls] == [2, 2, 1, 1]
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


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 1.3, "top_k": 20, "top_p": 0.9}, {"temperature": 0.5, "top_p": 0.5}],
    ids=str,
)
def test_candidates_suffice_and_log_probabilities_are_the_models_own(llama, options):
    pair, prompt = Pair(llama), TOKENIZER.encode("Hi").ids
    [result] = pair.finish(pair.start("Hi", max_tokens=12, seed=1, top_logprobs=30, **options))
    assert not pair.whole_rows() and result["stats"]["forward_passes"] == len(pair.calls) == 12
    assert result["stats"]["tokens_computed"] == len(prompt) + 11
    rows = oracle.forward(llama, prompt + ids(result)[:-1])[len(prompt) - 1 :]
    for token, row in zip(result["logprobs"], rows, strict=True):
        listed = [token, *token["top_logprobs"]]
        wanted = (row - np.log(np.exp(row).sum()))[[token["id"], *np.argsort(-row)[:30]]]
        assert [each["logprob"] for each in listed] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("cache", [True, False])
def test_a_seed_gives_one_text_alone_in_a_batch_and_from_whole_rows(llama, monkeypatch, cache):
    pair, prompt = Pair(llama, cache_mb=0), TOKENIZER.encode("Hi")
    raised = {"logit_bias": '{"9": 11}'}
    kinds = {"temperature": 0.5}, {"temperature": 4, "top_p": 0.95}, raised, {}

    def generate(*kinds):
        common = {"max_tokens": 25, "seed": 3, "top_logprobs": 2, "cache": cache}
        results = pair.finish(*(pair.start("Hi", **common | kind) for kind in kinds))
        computed = sum(result["stats"]["tokens_computed"] for result in results)
        assert computed <= sum(result["stats"]["tokens_requested"] for result in results)
        return [result["logprobs"] for result in results]

    alone = generate(kinds[0])
    assert 0 < pair.whole_rows() < 25 < len(pair.calls)
    assert sum(call["tokens_computed"].sum() for call in pair.calls) == len(prompt) + 24
    alone += [generate(kind)[0] for kind in kinds[1:]]
    assert generate(*kinds) == alone
    monkeypatch.setattr(Sampler, "wants_row", True)
    assert generate(*kinds) == alone


def test_only_those_that_need_a_whole_row_get_one(llama):
    pair, raised = Pair(llama), {"logit_bias": '{"300": 100}', "max_tokens": 4}
    greedy = [pair.start("Hi", max_tokens=4) for _ in range(2)]
    forced, *others = pair.finish(pair.start("Hi", **raised), *greedy)
    assert [ids(result) for result in others] == [expected(llama, "Hi", 4)] * 2
    assert ids(forced) == [300] * 4 and pair.whole_rows() == 4
    assert [result["stats"]["forward_passes"] for result in others] == [4, 4]
    [forced] = pair.finish(pair.start("Hi", **raised))
    assert forced["stats"]["forward_passes"] == 4  # Alone, it skips the call for candidates.


def test_a_failed_call_for_a_whole_row_harms_no_other_generation(llama, monkeypatch):
    pair, submit = Pair(llama), Logits.submit

    def without_whole_rows(self, request, reply):
        if "input_ids" in request.inputs:
            raise MemoryError
        submit(self, request, reply)

    monkeypatch.setattr(Logits, "submit", without_whole_rows)
    failing = pair.start("Hi", logit_bias='{"300": 100}')
    results = pair.finish(*(pair.start("Hi", max_tokens=4) for _ in range(2)))
    assert isinstance(failing.exception(timeout=0), MemoryError)
    assert [ids(result) for result in results] == [expected(llama, "Hi", 4)] * 2


def test_a_few_failed_calls_for_candidates_do_not_end_their_use(llama, monkeypatch):
    pair, submit, failures = Pair(llama), Logits.submit, iter([1, 1, 0, 1, 1, 0, 0])

    def now_and_then(self, request, reply):
        if "prompt_ids" in request.inputs and next(failures):
            raise MemoryError
        submit(self, request, reply)

    monkeypatch.setattr(Logits, "submit", now_and_then)
    [result] = pair.finish(pair.start("Hi", max_tokens=7))
    assert (ids(result), pair.whole_rows()) == (expected(llama, "Hi", 7), 4)


def test_the_pieces_of_a_prompt_bring_no_candidates_and_keep_a_state_block_whole(
    tmp_path, monkeypatch
):
    checkpoints.write_llama(tmp_path, state_tokens=checkpoints.STATE)
    monkeypatch.setattr(generation, "_PROMPT_STEP", 6)
    pair, prompt = Pair(tmp_path), [20, 5, 21, 6, 22, 400, 401, 402, 20, 7]
    options = {"temperature": 1e-3, "top_k": 50, "max_tokens": 2, "logit_bias": '{"2": -99}'}
    inputs = {"parts": np.array([json.dumps([{"ids": prompt}]).encode()], object)}
    options |= {"details": True, "add_bos": False}
    offer(pair.generator, Request(inputs, options), reply := Reply())
    [result] = pair.finish(reply)
    assert ids(result) == oracle.greedy(tmp_path, prompt, 2, never=(0, 1, 2))
    assert [call["tokens_computed"].sum() for call in pair.calls] == [8, 2, 1]
    assert [call["top_ids"].shape[-1] > 50 for call in pair.calls] == [False, True, True]


def test_an_export_computes_its_text_once_for_each_token(gpt2, tmp_path):
    pair = Pair(exports.write(gpt2, tmp_path))
    [result] = pair.finish(pair.start("Hi", max_tokens=10, temperature=50, seed=1))
    assert result["stats"]["forward_passes"] == len(ids(result)) == 10
