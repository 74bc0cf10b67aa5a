"""Forced choice on both hosts."""

import math
from collections import defaultdict
from functools import cache

import numpy as np
import pytest

from logitree import Client, InvalidRequestError
from logitree.core.routes import cut
from logitree.core.routes.choose import ChoiceRequest
from tests.support import oracle, tokenizers
from tests.support.checkpoints import CONTEXT
from tests.support.kserve import connect, strings

TOKENIZER = tokenizers.sentencepiece()
PROMPT, CHOICES = "The capital is", [" Paris", " something new", " B 🦊", " Paris"]


@pytest.fixture(params=["http", "grpc"])
def client(request, host):
    with Client(host.url(request.param)) as client:
        yield client


def total(llama, prompt_ids, ids):
    return oracle.score_pair(llama, prompt_ids, ids)["sum"]


def test_per_char_does_not_depend_on_where_the_space_stands(client):
    before = client.choose("Answer: ", ["B", "yes"], method="per_char")
    assert before.scores == client.choose("Answer:", [" B", " yes"], method="per_char").scores


@pytest.mark.parametrize("method", ["sum", "per_token", "per_char", "pmi"])
def test_each_method_against_fresh_passes(client, llama, method):
    prompt, scores = TOKENIZER.encode(PROMPT).ids, []
    for choice in CHOICES:
        ids = TOKENIZER.encode(PROMPT + choice).ids[len(prompt) :]
        own = total(llama, prompt, ids)
        scores.append(
            {
                "sum": own,
                "per_token": own / len(ids),
                "per_char": own / len(choice),
                "pmi": own - total(llama, [1], ids),
            }[method]
        )
    result = client.choose(PROMPT, CHOICES, method=method)
    assert result.scores == pytest.approx(scores, abs=5e-4)
    assert result.probabilities == pytest.approx(np.exp(scores) / np.exp(scores).sum(), abs=5e-4)
    assert (result.index, result.choice) == (np.argmax(scores), CHOICES[np.argmax(scores)])


@pytest.mark.parametrize("method", ["sum", "pmi"])
def test_a_choice_leaves_out_the_one_that_extends_it(client, llama, method):
    def apart(prompt):
        short, long = (math.exp(total(llama, prompt, ids)) for ids in (rest[:1], rest))
        assert long / short > 2e-4
        return np.log([short - long, long])

    prompt, rest = (ids := TOKENIZER.encode("Hi yes is").ids)[:2], ids[2:]
    scores = apart(prompt) - (apart([1]) if method == "pmi" else 0)
    found = client.choose("Hi", [" yes", " yes is"], method=method).scores
    assert found == pytest.approx(scores, abs=3e-5)


@pytest.mark.parametrize("method", ["sum", "pmi", "greedy"])
def test_all_options_take_one_pass(client, method):
    request = {"prompt": PROMPT, "choices": ["Positiva", "Negativa"], "method": method}
    stats = client.choose_batch([request | {"cache": False}]).stats
    assert stats.forward_passes == 1 and stats.tokens_computed < stats.tokens_requested


def test_choices_start_at_the_earliest_token_that_reaches_into_any(client, llama):
    result = client.choose("I like basket", ["ball", " is"])
    shared = TOKENIZER.encode("I like").ids
    rests = [TOKENIZER.encode(f"I like basket{c}").ids[len(shared) :] for c in ("ball", " is")]
    assert [len(ids) for ids in rests] == [1, 2] and result.prompt_overlap == " basket"
    assert result.scores == pytest.approx([total(llama, shared, ids) for ids in rests], abs=5e-4)


def test_greedy_goes_on_only_where_the_model_would(client, llama):
    """Of two options where one starts the other, either can win."""
    outcomes = set()
    for word in tokenizers.WORDS:
        ids = TOKENIZER.encode(f"{word} yes").ids
        [best] = oracle.greedy(llama, ids, 1)
        for token in (best, TOKENIZER.token_to_id("▁new")):
            longer = TOKENIZER.decode([*ids, token])[len(word) :]
            if TOKENIZER.encode(word + longer).ids == [*ids, token]:
                result = client.choose(word, [" yes", longer], method="greedy")
                assert result.index == (token == best)
                outcomes.add(result.index)
    assert outcomes == {0, 1}


def test_greedy_among_many_choices_that_start_each_other(host, llama):
    """With the top 1,024 of every row, the long one would pad these past the limit."""
    choices = [f" {number}" for number in range(1200)] + [" yes" * 60]
    prompt = TOKENIZER.encode(PROMPT).ids
    options = {tuple(TOKENIZER.encode(PROMPT + x).ids[len(prompt) :]): x for x in choices}
    following = defaultdict(set)
    for ids in options:
        for at, token in enumerate(ids):
            following[ids[:at]].add(token)

    @cache
    def steps(before):
        if not (going_on := following[before]):
            return {None: 0}
        logits = oracle.forward(llama, [*prompt, *before])[-1]
        allowed = {token: logits[token] for token in going_on}
        if before in options:
            allowed[None] = np.delete(logits, list(allowed)).max()
        return {token: logit - max(allowed.values()) for token, logit in allowed.items()}

    with Client(host.url()) as client:
        scores = client.choose(PROMPT, choices, method="greedy").scores
    expected = [sum(steps(ids[:at])[x] for at, x in enumerate([*ids, None])) for ids in options]
    assert scores == pytest.approx(expected, abs=1e-3)


def test_a_request_with_many_choices_does_not_widen_thousands_of_others():
    few, many = ({"prompt": "", "choices": ["a"] * count} for count in (1, 8000))
    calls = cut([*map(ChoiceRequest.parse, [*[few] * 1000, many])])
    assert [call.inputs()["choices"].shape for call in calls] == [(1000, 1), (1, 8000)]


def test_a_batch_of_different_widths_and_methods(client):
    requests = [
        {"prompt": PROMPT, "choices": CHOICES, "method": "pmi", "key": None},
        {"prompt": " yes" * CONTEXT, "choices": ["a", "b"]},
        {"prompt": "", "choices": [" yes"], "method": "greedy", "gold": 0},
    ]
    batch = client.choose_batch(requests)
    first, long, last = batch
    assert (first.key, first.scores) == (None, client.choose(PROMPT, CHOICES, method="pmi").scores)
    assert (long.over_ctx, long.index, long.choice, long.scores) == (True, None, None, None)
    assert (last.i, last.probabilities, batch.ignored_fields) == (2, [1.0], ("gold",))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"choices": []}, "choices is empty"),
        ({"choices": "ab"}, "choices must be a list"),
        ({"choices": ["a", ""]}, r"choices\[1\] is empty"),
        ({"choices": ["a", 1]}, r"choices\[1\] must be a string"),
        ({"method": "best"}, "method must be one of sum, per_token"),
        ({"boundary": "apart"}, "boundary must be"),
    ],
)
def test_a_bad_request_is_named(client, bad, cause):
    good = {"prompt": PROMPT, "choices": CHOICES}
    with pytest.raises(InvalidRequestError, match=f"^request 1: {cause}"):
        client.choose_batch([good, good | bad, good | {"choices": None}])


def test_the_tensors_and_any_one_of_them(host):
    inputs = {
        "prompt": np.array([[b"Hi"], [b"The capital is"]], object),
        "choices": np.array([[b" yes", b" B", b""], [b" Paris", b" new", b" It"]], object),
    }
    with connect(host) as kserve:
        outputs = kserve.infer("choose", inputs)
        for name in outputs.keys() - {"seconds", "tokens_computed", "forward_passes"}:
            np.testing.assert_array_equal(kserve.infer("choose", inputs, name)[name], outputs[name])
    assert math.isnan(outputs["scores"][0, 2])
    assert outputs["index"][:, 0].tolist() == np.nanargmax(outputs["scores"], axis=1).tolist()
    chosen = np.take_along_axis(inputs["choices"], outputs["index"], axis=1)
    assert strings(outputs["choice"]) == strings(chosen)


def test_the_json_route(server):
    request = {"prompt": PROMPT, "choices": CHOICES, "key": [1]}
    [result] = server.score(request, path="/choose")["results"]
    with Client(server.url()) as client:
        expected = client.choose(PROMPT, CHOICES)
    fields = "i", "index", "choice", "scores", "probabilities", "over_ctx", "prompt_overlap"
    assert result == {name: getattr(expected, name) for name in fields} | {"key": [1]}
