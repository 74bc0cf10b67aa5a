"""What trainers ask for: EOS, a teacher's scores at other ids, and their own padded tensors."""

import numpy as np
import pytest

from logitree import Client, InvalidRequestError
from tests.support import oracle, tokenizers
from tests.support.kserve import connect

EOS, PAD = 2, -100
CHAT = [{"role": "user", "content": "The capital is"}, {"role": "assistant", "content": "Paris"}]


@pytest.fixture
def client(host):
    with Client(host.url("grpc")) as client:
        yield client


def encode(text):
    return tokenizers.sentencepiece().encode(text).ids


def log_softmax(rows, temperature=1.0):
    return rows / temperature - np.logaddexp.reduce(rows / temperature, axis=1, keepdims=True)


def test_eos_is_scored_once_after_a_continuation_and_each_choice(client, llama):
    prompt, choices = "The capital is", [" Paris", " Paris yes", " no</s>"]
    start = encode(prompt)
    own = [[*encode(prompt + x.removesuffix("</s>"))[len(start) :], EOS] for x in choices]
    sums = [oracle.score_pair(llama, start, ids)["sum"] for ids in own]
    assert client.choose(prompt, choices, add_eos=True).scores == pytest.approx(sums, abs=1e-4)
    for choice, ids, total in zip(choices, own, sums, strict=True):
        score = client.score(prompt, choice, add_eos=True, words=True)
        assert (score.continuation_ids, score.tokens[-1]) == (ids, "</s>")
        assert score.sum == pytest.approx(total, abs=1e-4) and score.words[-1].text == "</s>"
    assert client.score(CHAT, add_eos=True).sum == client.score(CHAT).sum
    with pytest.raises(InvalidRequestError, match="add_eos is for text"):
        client.score(start, [5], add_eos=True)


def test_candidates_have_the_teachers_logprobs(client, llama):
    prompt, ids, lists = [1, 30, 31], [40, 41, 42], [[7, 40, 399], [0], [42, 42]]
    rows = log_softmax(oracle.forward(llama, prompt + ids)[2:-1], 0.7)
    plain = {"prompt_ids": prompt, "continuation_ids": ids, "temperature": 0.7, "ranks": True}
    masked = plain | {"continuation_mask": [1, 0, 1], "candidate_ids": lists[::2]}
    before = client.score_batch([plain])[0]  # So that the cache has these rows' summaries.
    score, without, gapped = client.score_batch([plain | {"candidate_ids": lists}, plain, masked])
    for found, row, own in zip(score.candidate_logprobs, rows, lists, strict=True):
        assert found == pytest.approx(row[own], abs=1e-4)
    assert score.candidate_logprobs[0][1] == score.logprobs[0] == before.logprobs[0]
    assert (score.ranks, without.candidate_logprobs) == (before.ranks, None)
    assert gapped.candidate_logprobs == score.candidate_logprobs[::2]

    turn = client.score(CHAT, top_k=3)
    best = [[x.id for x in place] for place in turn.top_logprobs]
    again = client.score(CHAT, candidate_ids=best).candidate_logprobs
    assert again == [[x.logprob for x in place] for place in turn.top_logprobs]


@pytest.mark.parametrize(
    ("lists", "cause"),
    [
        ([[5]], "each of the 2 scored positions and no other, but has them for 1"),
        ([[5]] * 3, "but has them for 3"),
        ([[5], [400]], "has 400, outside"),
        ([[5], []], r"candidate_ids\[1\] must have some ids"),
        ([[5], [-1]], r"candidate_ids\[1\] must have some ids from 0, and has -1"),
        ([5, 6], r"candidate_ids\[0\] must be a list of integers"),
    ],
)
def test_bad_candidates(client, lists, cause):
    good = {"prompt_ids": [1], "continuation_ids": [40, 41]}
    with pytest.raises(InvalidRequestError, match=f"request 1: .*{cause}"):
        client.score_batch([good, good | {"candidate_ids": lists}])


def test_a_trainers_batch_goes_in_as_it_is(host, llama):
    prompts = np.array([[PAD, PAD, 1, 30], [1, 30, 31, 32], [PAD] * 4, [PAD, 1, 33, 34]])
    ids = np.array([[40, 41, *[PAD] * 398], [42, 43, 44, 45, *[PAD] * 396], *[[PAD] * 400] * 2])
    mask = np.int64(ids >= 0)
    mask[1, 1] = 0  # As a tool's result is.
    inputs = {"prompt_ids": prompts, "prompt_mask": np.int64(prompts >= 0)}
    inputs |= {"continuation_ids": ids, "continuation_mask": mask}
    more = {"keep_places": np.ones((4, 1), bool), "candidate_ids": np.stack([ids, ids * 0 + 9], 2)}
    with connect(host) as kserve:
        packed = kserve.infer("score_ids", inputs)
        placed = kserve.infer("score_ids", inputs | more)

    expected = np.zeros((*ids.shape, 2))
    for row in 0, 1:
        prompt, own = prompts[row][prompts[row] >= 0].tolist(), ids[row][ids[row] >= 0].tolist()
        rows = log_softmax(oracle.forward(llama, prompt + own)[len(prompt) - 1 : -1])
        expected[row, : len(own)] = np.c_[rows[np.arange(len(own)), own], rows[:, 9]]
    expected *= mask[:, :, None]
    np.testing.assert_allclose(placed["logprobs"], expected[:, :, 0], atol=1e-4)
    np.testing.assert_allclose(placed["candidate_logprobs"], expected, atol=1e-4)
    np.testing.assert_allclose(placed["sum"][:, 0], expected[:, :, 0].sum(axis=1), atol=1e-4)
    assert not placed["over_ctx"].any() and (packed["sum"] == placed["sum"]).all()
    assert packed["logprobs"][1].tolist() == placed["logprobs"][1, [0, 2, 3]].tolist()
    assert np.isnan(packed["logprobs"][2:]).all()
    assert placed["tokens_requested"][:, 0].tolist() == [3, 7, 0, 0]


def test_a_padded_row_as_json(client):
    plain = client.score([1, 30], [40])
    masks = {"prompt_mask": [0, 1, 1], "continuation_mask": [1, 0]}
    score = client.score([0, 1, 30], [40, 0], **masks, keep_places=True)
    assert (score.logprobs, score.prompt_tokens) == ([plain.sum, 0], 2)
    nothing = client.score([1], [40], continuation_mask=[0])
    assert (nothing.logprobs, nothing.sum, nothing.turns) == ([], 0, [])


def test_numeric_choices_have_their_mean(client):
    rating = client.choose("Rating:", [" 1", " 2.5", " -3"])
    assert rating.expected == pytest.approx(np.dot(rating.probabilities, [1, 2.5, -3]))
    for others in [" 1", " two"], [" 1", " nan"], [" 1", " 1,000"]:
        assert client.choose("Rating:", others).expected is None
