"""What other servers' clients send by default, and replies of any size that we give."""

import numpy as np
import pytest

from logitree import Client
from logitree.blocking import LoopThread
from logitree.transport.remote import Transport
from tests.support.checkpoints import CONTEXT, VOCABULARY

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.mark.parametrize(
    "more",
    [
        {"verbosity": None, "prediction": None, "web_search_options": None},
        {"prompt_cache_retention": "24h", "verbosity": "medium"},
        {"prediction": {"type": "content", "content": "a"}},
    ],
)
def test_nulls_and_hints_of_openais_clients(front, more):
    assert front.post("/v1/chat/completions", json=CHAT | more).status_code == 200
    assert "min_p" in front.post("/v1/chat/completions", json=CHAT | more | {"min_p": 0.5}).text


def test_a_top_n_of_0_is_all_the_documents(front):
    body = {"query": "Hi", "documents": ["a", "b"], "top_n": 0}
    assert len(front.post("/v1/rerank", json=body).json()["results"]) == 2


def test_rank_fields_are_read_in_their_own_order(server):
    fields = [f"k{n}" for n in range(1000)]
    with Client(server.url()) as client:
        found = client.rerank("Hi", [{"k9": "a", "k2": "b", "x": "c"}], rank_fields=fields)
        assert (
            found.results[0].raw_score == client.rerank("Hi", ["k2: b\nk9: a"]).results[0].raw_score
        )


def test_a_reply_of_over_32_mib_over_http(server):
    ids, rows = np.full((1, CONTEXT - 1), 5), 20
    inputs = {"prompt_ids": ids[:, :1], "continuation_ids": ids, "top_k": np.array([[VOCABULARY]])}
    inputs, replies = {name: x.repeat(rows, 0) for name, x in inputs.items()}, []
    for host in map(Transport, [server.url(), server.url("grpc")]):
        loop = LoopThread(host.close)
        replies.append(loop.wait(host.infer("score_ids", inputs, ["top_ids", "top_logprobs"])))
        loop.close()
    assert sum(x.nbytes for x in replies[0].values()) > 32 << 20
    np.testing.assert_equal(*replies)
