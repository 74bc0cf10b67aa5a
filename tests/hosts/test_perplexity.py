import math

import pytest
from tokenizers import Tokenizer

from logitree import Client, InvalidRequestError
from tests.support import oracle
from tests.support.checkpoints import CONTEXT

TEXT = "".join(f"I like basketball {n}, é 🦊. " for n in range(50))


@pytest.fixture
def client(host):
    with Client(host.url("grpc")) as client:
        yield client


@pytest.mark.parametrize(("window", "stride"), [(CONTEXT, CONTEXT), (100, 30)])
def test_every_window_starts_with_one_bos(client, llama, window, stride):
    ids = Tokenizer.from_file(str(llama / "tokenizer.json")).encode(TEXT).ids[1:]
    ends = [*range(window, len(ids), stride), len(ids)]
    total = sum(
        oracle.score_pair(llama, [1, *ids[max(end - window, 0) : start]], ids[start:end])["sum"]
        for start, end in zip([0, *ends], ends, strict=False)
    )
    options = {} if window == CONTEXT else {"window": window, "stride": stride}
    result = client.perplexity(TEXT, **options)
    assert len(ends) > 2 and result.token_count == len(ids)
    assert result.sum == pytest.approx(total, rel=1e-6)
    assert result.perplexity == pytest.approx(math.exp(-total / len(ids)), rel=1e-5)
    assert result.bits_per_byte == pytest.approx(
        -total / math.log(2) / len(TEXT.encode()), rel=1e-6
    )


def test_a_batch_has_the_bits_of_its_texts_alone(client):
    rows = [{"text": text, "window": 64, "cache": False} for text in (TEXT * 5, "Hi", "", TEXT)]
    together = client.perplexity_batch(rows).results
    assert [r.sum for r in together] == [client.perplexity_batch([r]).results[0].sum for r in rows]
    assert together[1].sum == client.score("", "Hi").sum
    assert together[2].token_count == 0 and math.isnan(together[2].perplexity)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"window": CONTEXT + 1}, "window must be from 1 to this model's 320"),
        ({"window": 8, "stride": 9}, "stride must be from 1 to the window"),
        ({"stride": 0}, "stride must be 1 or more"),
        ({"text": 5}, "text must be a string"),
    ],
)
def test_bad_requests(client, options, cause):
    with pytest.raises(InvalidRequestError, match=f"request 1: {cause}"):
        client.perplexity_batch([{"text": "Hi"}, {"text": "Hi"} | options])
