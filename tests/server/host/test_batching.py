"""A small call gets the same answer in a crowd as alone."""

import asyncio
import math
import random

import numpy as np
import pytest

from logitree import InvalidRequestError
from logitree_server.host import batching
from logitree_server.host.repository import Repository

WORDS = ["The", " cat", " sat", " é", "\n", " on", " 日本", " it", "."]
COSTS = {"tokens_computed", "forward_passes", "seconds"}


@pytest.fixture(scope="module")
def models(repository):
    with Repository(repository) as loaded:
        yield loaded


@pytest.fixture
def joined(monkeypatch):
    """How many calls each batch answered."""
    counts, part = [], batching._parted

    def counting(*arguments):
        counts.append(len(parts := part(*arguments)))
        return parts

    monkeypatch.setattr(batching, "_parted", counting)
    monkeypatch.setattr(batching, "_QUICK_SECONDS", math.inf)
    return counts


def texts(draw, *shape):
    made = ["".join(draw.choices(WORDS, k=draw.randint(1, 5))) for _ in range(math.prod(shape))]
    return np.array([x.encode() for x in made], object).reshape(shape)


def ids(draw, rows):
    width = draw.choice([1, 2, 7, 300])
    return np.array([draw.choices(range(3, 90), k=width) for _ in range(rows)])


def call(model, draw):
    rows = draw.randint(1, 2)
    if model == "score_text":
        return {"prompt": texts(draw, rows, 1), "continuation": texts(draw, rows, 1)}
    if model == "choose":
        options = [b" yes", b" no", b" The cat", b" it"][: draw.randint(2, 4)]
        return {"prompt": texts(draw, rows, 1), "choices": np.array([options] * rows, object)}
    inputs = {"prompt_ids": ids(draw, rows), "continuation_ids": ids(draw, rows)}
    if draw.random() < 0.5:
        width = inputs["continuation_ids"].shape[1]
        inputs["continuation_lengths"] = np.array([[draw.randint(1, width)] for _ in range(rows)])
    return inputs


async def alone(models, model, calls, outputs=()):
    """There are enough of them for the ensemble to count as quick afterwards."""
    assert len(calls) >= batching._QUICK_CALLS
    return [await models.infer(model, inputs, outputs) for inputs in calls]


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected.keys() - COSTS:
        np.testing.assert_array_equal(found[name], expected[name], name, strict=True)


@pytest.mark.parametrize(
    ("model", "outputs"),
    [
        ("score_ids", ()),
        ("score_ids", ["sum"]),
        ("score_text", ()),
        ("score_text", ["logprobs", "tokens", "argmax_text", "top_ids"]),
        ("choose", ()),
    ],
)
def test_each_caller_gets_its_own_bits_and_shapes(models, joined, model, outputs):
    draw = random.Random(0)
    calls = [call(model, draw) for _ in range(80)]

    async def both():
        expected = await alone(models, model, calls, outputs)
        return await asyncio.gather(*(models.infer(model, x, outputs) for x in calls)), expected

    for found, expected in zip(*asyncio.run(both()), strict=True):
        assert_same(found, expected)
    assert sum(joined) > 40


def test_a_bad_call_and_an_abandoned_one_harm_no_other(models, joined):
    draw = random.Random(1)
    calls = [{"prompt_ids": ids(draw, 1), "continuation_ids": ids(draw, 1)} for _ in range(64)]
    bad = calls[0] | {"prompt_ids": np.array([[5, 10**7]])}

    async def both():
        expected = await alone(models, "score_ids", calls)
        crowd = [*calls[:5], bad, *calls[5:], calls[0]]
        tasks = [asyncio.create_task(models.infer("score_ids", x, ())) for x in crowd]
        await asyncio.sleep(0)
        tasks[-1].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True), expected

    found, expected = asyncio.run(both())
    error, abandoned = found.pop(5), found.pop()
    assert isinstance(error, InvalidRequestError) and str(error).startswith("request 0:")
    assert isinstance(abandoned, asyncio.CancelledError) and joined
    for own, reference in zip(found, expected, strict=True):
        assert_same(own, reference)


def test_no_call_waits_for_many_choices_or_shares_its_passes_with_another_salt(models, joined):
    prompt = {"prompt": np.array([[b"The"]], object)}
    few = prompt | {"choices": np.array([[b" cat", b" it"]], object)}
    padded = prompt | {"choices": np.array([[b" cat", b" it", *[b""] * 50]], object)}
    salted = [few | {"cache_salt": np.array([[b"%d" % at]], object)} for at in range(20)]

    async def crowd():
        await alone(models, "choose", [few] * 64)
        await asyncio.gather(*(models.infer("choose", x, ()) for x in [*salted, *[padded] * 20]))
        assert not joined
        await asyncio.gather(*(models.infer("choose", x, ()) for x in salted[:1] * 20))
        assert joined

    asyncio.run(crowd())
