"""The assistant's turns, and what can be asked of each position and word, on each host."""

import numpy as np
import pytest
from tokenizers import Tokenizer

from logitree import Client, InvalidRequestError
from tests.support import oracle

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
