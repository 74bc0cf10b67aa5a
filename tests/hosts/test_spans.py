"""Parts and messages, through the client, on each host."""

import numpy as np
import pytest
from tokenizers import Tokenizer

from logitree import Client, InvalidRequestError, Span
from tests.support import oracle

FIRST, SECOND = "I like basketball", "It is something new"


@pytest.fixture(params=["grpc", "http"])
def client(host, request):
    with Client(host.url(request.param)) as client:
        yield client


@pytest.fixture
def alone(llama):
    tokenizer = Tokenizer.from_file(str(llama / "tokenizer.json"))
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def laid_out(*pieces):
    """From pairs of ids and whether they are isolated, to all the ids and their spans."""
    spans = [number * isolated for number, (ids, isolated) in enumerate(pieces, 1) for _ in ids]
    return [token for ids, _ in pieces for token in ids], spans


def test_plain_parts_are_encoded_alone_and_scored_exactly(client, alone):
    score = client.score(["I like basket", "ball", Span(ids=[7, 8]), "It is some"], "thing")
    ids = [1, *alone("I like basket"), *alone("ball"), 7, 8, *alone("It is something")]
    assert (score.prompt_overlap, score.isolated) == (" some", False)
    assert score.logprobs == client.score(ids[:-1], ids[-1:], cache=False).logprobs


def test_isolated_parts_in_scoring_choice_and_generation(client, llama, alone):
    prompt = [Span(FIRST, isolated=True), Span(SECOND, isolated=True), "The capital is"]
    pieces = ([1], 0), (alone(FIRST), 1), (alone(SECOND), 1), (alone("The capital is"), 0)
    (ids, spans), paris = laid_out(*pieces), alone("Paris")
    expected, ordinary = (oracle.score_pair(llama, ids, paris, s)["sum"] for s in (spans, ()))
    assert abs(expected - ordinary) > 0.01

    score = client.score(prompt, " Paris", verify=True)
    assert (score.sum, score.isolated) == (pytest.approx(expected, abs=1e-4), True)
    assert score.verification.sum == pytest.approx(ordinary, abs=1e-4)
    assert score.verification.differences == [score.sum - score.verification.sum]

    choice = client.choose(prompt, [" Paris", " yes"], verify=True)
    assert (choice.scores[0], choice.isolated) == (score.sum, True)
    assert choice.verification.scores[0] == score.verification.sum

    generated = client.generate(prompt, temperature=0, max_tokens=6, logit_bias={2: -99})
    greedy = oracle.greedy(llama, ids, 6, never=(0, 1, 2), spans=spans)
    assert ([token.id for token in generated.tokens], generated.isolated) == (greedy, True)


def test_after_an_isolated_part_the_continuation_is_encoded_alone(client, llama, alone):
    score = client.score(["Hi", Span("I like basket", isolated=True)], "ball")
    ids, spans = laid_out(([1, *alone("Hi")], 0), (alone("I like basket"), 1))
    assert (score.continuation_ids, score.prompt_overlap) == (alone("ball"), "")
    expected = oracle.score_pair(llama, ids, alone("ball"), spans)["sum"]
    assert score.sum == pytest.approx(expected, abs=1e-4)


def test_bos_stands_once_before_all_parts(client):
    bare, own = (client.score([Span(t, isolated=True), "Hi"], " yes") for t in ("It", "<s>It"))
    assert (own.prompt_tokens, own.logprobs) == (bare.prompt_tokens, bare.logprobs)


def test_preloaded_documents_cost_nothing_in_any_order(client, alone, request):
    documents, salt = [Span(text, isolated=True) for text in (FIRST, SECOND)], request.node.name
    client.preload(documents, cache_salt=salt)
    row = {"prompt": [*reversed(documents), "Hi"], "continuation": " yes", "cache_salt": salt}
    warm, cold = client.score_batch([row]), client.score_batch([row | {"cache": False}])
    assert warm.stats.tokens_computed == len(alone("Hi"))
    assert warm.results == cold.results


def test_messages_are_the_templates_text_with_one_bos(client):
    messages = [{"role": "system", "content": " Hi "}, {"role": "user", "content": FIRST}]
    text = f"[system]Hi</s>[user]{FIRST}</s>[assistant]"
    assert client.score(messages, " yes") == client.score(text, " yes")
    assert client.choose(messages, [" yes", " B"]) == client.choose(text, [" yes", " B"])
    assert client.generate(messages, seed=1).tokens == client.generate(text, seed=1).tokens


def test_a_document_that_is_in_the_system_prompt_too(client, llama, alone):
    system = {"role": "system", "content": FIRST}
    score = client.score([system, {"role": "user", "content": Span(FIRST, isolated=True)}], " yes")
    before, after = alone(f"<s>[system]{FIRST}</s>[user]"), alone("</s>[assistant]")
    ids, spans = laid_out((before, 0), (alone(FIRST), 1), (after, 0))
    expected = oracle.score_pair(llama, ids, alone("yes"), spans)["sum"]
    assert (score.prompt_tokens, score.sum) == (len(ids), pytest.approx(expected, abs=1e-4))


def test_one_call_mixes_the_forms_and_names_a_bad_one(client):
    rows = [
        {"prompt": "Hi", "continuation": " yes"},
        {"prompt": [{"ids": np.array([5, 6]), "isolated": True}], "continuation": " yes"},
        {"messages": [{"role": "user", "content": "Hi"}], "continuation": " yes"},
        {"prompt": "", "continuation": " yes"},
    ]
    together = [score.sum for score in client.score_batch(rows)]
    assert together == [client.score_batch([row]).results[0].sum for row in rows]
    for part, cause in ({"ids": [400]}, "is 400, outside"), ({"txt": "a"}, "unknown field `txt`"):
        with pytest.raises(InvalidRequestError, match=f"request 4: .*{cause}"):
            client.score_batch([*rows, {"prompt": [part], "continuation": " yes"}])


def test_as_json(server):
    parts = [{"text": FIRST, "isolated": True}, "Hi"]
    row = {"prompt": parts, "continuation": " yes", "verify": True}
    [result] = server.score(row, path="/score/text")["results"]
    assert result["isolated"] and result["verification"]["largest_difference"] > 0
    body = {"parts": parts, "details": True}
    assert server.post("/v2/models/generate/generate", json=body).json()["details"]["isolated"]
