"""The assistant's turns, and what can be asked of each position and word, on each host."""

from itertools import pairwise

import numpy as np
import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from logitree import Client, InvalidRequestError
from tests.support import oracle
from tests.support.positions import space_logprobs

CHAT = [
    {"role": "system", "content": "Hi"},
    {"role": "user", "content": "The capital is"},
    {"role": "assistant", "content": "Paris é"},
    {"role": "user", "content": "I like basketball"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Unread"},
]


@pytest.fixture
def client(host):
    with Client(host.url("grpc")) as client:
        yield client


@pytest.fixture
def encode(llama):
    return lambda text: Tokenizer.from_file(str(llama / "tokenizer.json")).encode(text).ids


def one(client, **request):
    return client.score_batch([request]).results[0]


def test_the_assistants_turns_in_one_pass(client, llama, encode):
    pieces = ["[system]Hi</s>[user]The capital is</s>[assistant]", "Paris é</s>"]
    pieces += ["[user]I like basketball</s>[assistant]", "yes</s>"]
    a, b, c, d = (len(encode("".join(pieces[:n]))) for n in (1, 2, 3, 4))
    ids = encode("".join(pieces))
    whole = oracle.score_pair(llama, ids[:1], ids[1:], banned=(0, 1, 2))
    places = np.r_[a:b, c:d]
    expected = np.array(whole["logprobs"])[places - 1]

    reply = client.score_batch([{"messages": CHAT, "top_k": 2, "cache": False}])
    [score], stats = reply.results, reply.stats
    assert (stats.forward_passes, stats.tokens_computed, score.prompt_tokens) == (1, d - 1, a)
    assert score.continuation_ids == [ids[at] for at in places]
    assert "".join(score.tokens) == "Paris é</s>yes</s>"
    assert score.logprobs == pytest.approx(expected, abs=1e-4)
    assert score.argmax == [whole["argmax"][at - 1] for at in places]
    assert [(x.message, x.token_count) for x in score.turns] == [(2, b - a), (4, d - c)]
    sums = [expected[: b - a].sum(), expected[b - a :].sum(), expected.sum()]
    assert [*(x.sum for x in score.turns), score.sum] == pytest.approx(sums, abs=1e-3)
    last = one(client, messages=CHAT[:4], continuation="yes</s>", top_k=2)
    assert (score.top_logprobs[c - d :], score.turns[1].sum) == (last.top_logprobs, last.sum)


def test_one_call_mixes_turns_with_continuations_and_what_does_not_fit(client):
    long = [*CHAT[:4], {"role": "assistant", "content": "é" * 400}]
    rows = [{"messages": CHAT, "continuation": " yes"}, {"messages": CHAT}, {"messages": long}]
    rows += [{"prompt": "Hi", "continuation": "é" * 30}, {"messages": CHAT[:3]}]
    together = client.score_batch(rows).results
    for row, score in zip(rows, together, strict=True):
        alone = one(client, **row)
        assert (alone.logprobs, alone.tokens) == (score.logprobs, score.tokens)
        assert (alone.turns, alone.argmax_text) == (score.turns, score.argmax_text)
    assert [len(x.turns or ()) for x in together] == [0, 2, 0, 0, 1]
    assert together[2].over_ctx


def test_an_isolated_part_between_two_turns(client, llama, encode):
    document = {"text": "I like basketball", "isolated": True}
    chat = [*CHAT[1:3], {"role": "user", "content": [document]}, CHAT[4]]
    before = encode("[user]The capital is</s>[assistant]Paris é</s>[user]")
    part, after = encode(document["text"])[1:], encode("</s>[assistant]")[1:]
    reply = encode("</s>[assistant]yes</s>")[1 + len(after) :]
    spans = [0] * len(before) + [1] * len(part)
    isolated, plain = (
        oracle.score_pair(llama, before + part + after, reply, x)["sum"] for x in (spans, ())
    )
    score = one(client, messages=chat, verify=True)
    assert score.isolated and score.turns[1].sum == pytest.approx(isolated, abs=1e-4)
    assert score.verification.sum == pytest.approx(score.turns[0].sum + plain, abs=1e-4)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": CHAT[:2]}, "no turn of the assistant"),
        ({"messages": CHAT, "continuation": ""}, "continuation is empty"),
        ({"prompt": "Hi"}, "continuation is missing"),
        ({"prompt": "Hi", "continuation": None, "messages": None}, "continuation must be a string"),
    ],
)
def test_refusals(client, row, cause):
    with pytest.raises(InvalidRequestError, match=f"request 1: .*{cause}"):
        client.score_batch([{"messages": CHAT}, row])


def test_entropy_and_ranks_are_for_those_who_ask(client, llama, encode):
    ids = encode("The capital is Paris é")
    entropy, ranks = oracle.positions(oracle.forward(llama, ids[:-1]), ids[1:])
    text = {"prompt": "", "continuation": "The capital is Paris é"}
    for row in text, {"prompt_ids": ids[:1], "continuation_ids": ids[1:]}:
        asked = {"entropy": True}, {"ranks": True}, {"entropy": 2.5, "words": ["The"]}
        first, second, third = reply = client.score_batch([row | x for x in asked])
        assert (first.entropy, first.ranks) == (pytest.approx(entropy, abs=1e-4), None)
        assert (second.entropy, second.ranks) == (None, ranks.tolist())
        assert (third.entropy, third.words, reply.ignored_fields) == (
            None,
            None,
            ("entropy", "words"),
        )
    long = one(client, prompt="", continuation="é" * 400, entropy=True, word_correction=True)
    assert (long.over_ctx, long.entropy, long.words) == (True, None, None)


@pytest.mark.parametrize(
    ("prompt", "continuation", "texts"),
    [
        ("", "I like  basketball,\né😀 ", ["I", "like", "basketball,", "é😀"]),
        ("I like basket", "ball is</s>new", ["ball", "is", "</s>", "new"]),
        ("Answer: ", "B", ["B"]),
        ("Hi", " \n", []),
    ],
)
def test_words_have_their_places_and_add_up(client, prompt, continuation, texts):
    score = one(client, prompt=prompt, continuation=continuation, words=True)
    assert [x.text for x in score.words] == texts
    assert [continuation[x.start : x.end] for x in score.words] == texts
    assert not texts or sum(x.logprob for x in score.words) == pytest.approx(score.sum)


def test_the_correction_moves_each_space_to_the_word_before(client, llama, encode):
    ids, text = encode("The capital isé Paris"), "The capital isé Paris"
    spaces, spaced = space_logprobs(llama, rows := oracle.forward(llama, ids))
    logprobs = oracle.score(rows[:-1], ids[1:])["logprobs"]
    bounds = [at for at, token in enumerate(ids[1:]) if token in spaced] + [len(ids) - 1]
    plain = [sum(logprobs[a:b]) for a, b in pairwise(bounds)]
    moved = [spaces[b] - spaces[a] * (a > 0) for a, b in pairwise(bounds)]
    row = {"prompt": "", "continuation": text, "ranks": True, "top_k": 1}
    before, after = client.score_batch([row | {"words": True}, row | {"word_correction": True}])
    assert [x.logprob for x in before.words] == pytest.approx(plain, abs=1e-4)
    assert [x.logprob for x in after.words] == pytest.approx(np.add(plain, moved), abs=1e-4)
    assert replace(after, i=0, words=before.words) == before
    later = one(client, prompt="The capital", continuation=" isé Paris", word_correction=True)
    assert [x.logprob for x in later.words] == [x.logprob for x in after.words[2:]]


def test_the_words_and_positions_of_turns(client):
    score = one(client, messages=CHAT, word_correction=True, entropy=True)
    assert [x.text for x in score.words] == ["Paris", "é", "</s>", "yes", "</s>"]
    assert all("".join(score.tokens)[x.start : x.end] == x.text for x in score.words)
    last = one(client, messages=CHAT[:4], continuation="yes</s>", entropy=True, words=True)
    assert score.entropy[-len(last.entropy) :] == last.entropy
    assert score.words[3].logprob == last.words[0].logprob
