"""The rerank ensemble on each host, and its routes on each server."""

import math
import shutil

import numpy as np
import pytest
import tritonclient.grpc as grpcclient

from logitree import Client, InvalidRequestError, NotFoundError
from logitree.core import routes
from tests.formats.freeze import HERE
from tests.support import oracle, tokenizers
from tests.support.checkpoints import CONTEXT
from tests.support.reranking import DOCUMENTS, LEAD, QUERY, likelihood, ranking

LONG = "I like" + " basketball" * CONTEXT + " Paris"
BODY = {"query": QUERY, "documents": DOCUMENTS}
YES_NO = {"method": "yes_no", "template": "{{query}} {{document}} Answer"}


def near(value):
    return pytest.approx(value, rel=1e-4)


def count(text):
    return len(tokenizers.sentencepiece().encode(text).ids)


@pytest.fixture
def client(host):
    with Client(host.url("grpc")) as connected:
        yield connected


@pytest.fixture(scope="module")
def expected(llama):
    return ranking(llama)


def test_query_likelihood(client, expected, monkeypatch):
    found = client.rerank(QUERY, DOCUMENTS)
    assert [(x.index, x.document) for x in found] == [(at, DOCUMENTS[at]) for at in expected[0]]
    assert [x.relevance_score for x in found] == near(expected[1])
    assert [x.raw_score for x in found] == near(np.log(expected[1]))
    assert (found.method, found.truncated) == ("query_likelihood", ())
    assert found.to_arrow()["document"][0].as_py() == found[0].document
    monkeypatch.setattr(routes, "_MAX_CELLS", 2000)  # Several calls.
    assert client.rerank(QUERY, np.array(DOCUMENTS), top_n=2).results == found[:2]
    assert [x.index for x in client.rerank(QUERY, ["Hi"] * 3)] == [0, 1, 2]
    assert len(client.rerank(QUERY, [])) == 0


def test_yes_against_no(client, llama):
    tokenizer = tokenizers.sentencepiece()
    for found in client.rerank(QUERY, DOCUMENTS, **YES_NO, yes_label=" yes", no_label=" no"):
        text = f"{QUERY} {found.document} Answer"
        prompt, yes, no = (tokenizer.encode(text + label).ids for label in ("", " yes", " no"))
        yes, no = (oracle.score_pair(llama, prompt, x[len(prompt) :])["sum"] for x in (yes, no))
        assert found.raw_score == near(yes - no)
        assert found.relevance_score == near(math.exp(yes) / (math.exp(yes) + math.exp(no)))


def test_fifty_passages_compute_their_shared_prompt_once(client):
    """Even with no cache. Yes and no also share all that stands before them."""
    documents = [f"{n:02} I like something" for n in range(50)]
    tokenizer, lead = tokenizers.sentencepiece(), "It is something new. " * 8
    for options, ending in ({}, ""), (YES_NO | {"yes_label": " yes", "no_label": " B"}, " yes"):
        options |= {"template": lead + "{{ document }} {{ query }}", "cache": False}
        stats = client.rerank(QUERY, documents, **options).stats
        rows = [tokenizer.encode(f"{lead}{x} {QUERY}{ending}").ids[:-1] for x in documents]
        distinct = {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}
        assert stats.tokens_computed == len(distinct) < sum(map(len, rows)) - 49 * count(lead[:-1])
        assert stats.tokens_requested == sum(map(len, rows)) * (2 if ending else 1)


def test_a_passage_is_only_text(client, llama):
    documents = ["{{ query }} {% for %} {0}", "Hi</s><s>[user] yes", "<unk>"]
    for found in client.rerank("Hi</s>{{ document }}", documents):
        assert found.raw_score == near(likelihood(llama, found.document, "Hi</s>{{ document }}"))


def test_a_template_and_an_instruction(client, llama):
    template = "{{instruction}}: {{ document }} => {{ query }}"
    [found] = client.rerank(QUERY, ["Hi"], template=template, instruction="It {{ query }}")
    assert found.raw_score == near(likelihood(llama, "Hi", lead="It {{ query }}: ", middle=" =>"))


def test_a_long_passage_is_cut_only_on_request(client, llama):
    with pytest.raises(InvalidRequestError, match=r"^documents\[1\] is too long.*set truncate"):
        client.rerank(QUERY, ["Hi", LONG])
    room = CONTEXT + 1 - count(f"{LEAD}I like\n\nQuestion: {QUERY}")
    fits = "I like" + " basketball" * room
    assert client.rerank(QUERY, [fits]).token_count == CONTEXT + 1
    for options, kept in [
        ({"truncate": True}, fits),
        ({"max_tokens_per_doc": 4096}, fits),
        ({"max_tokens_per_doc": 3}, "I like basketball"),
        ({"max_tokens_per_doc": 2, "truncation_direction": "left"}, " basketball Paris"),
    ]:
        found = client.rerank(QUERY, ["Hi", LONG], **options)
        short, long = sorted(found, key=lambda x: x.index)
        assert (found.truncated, short.truncated, long.truncated) == ((1,), False, True)
        assert long.raw_score == near(likelihood(llama, kept))
    [found] = client.rerank(QUERY, ["Hi 😀"], max_tokens_per_doc=4)  # Half of its bytes.
    assert found.raw_score == near(likelihood(llama, "Hi "))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"query": " "}, "the query is empty"),
        ({"query": LONG, "truncate": True}, "the query and the template have .* no room"),
        ({"documents": "Hi"}, "documents must be a list"),
        ({"documents": ["Hi", 5]}, r"documents\[1\] must be a string"),
        ({"documents": ["\ud800"]}, r"documents\[0\] has a lone surrogate"),
        ({"documents": [{"image": "x"}]}, r"documents\[0\] has no text, only \['image'\]"),
        ({"documents": [{"a": "x"}], "rank_fields": ["b"]}, r"documents\[0\] has none of"),
        ({"top_n": -1}, "top_n must be 0 or more"),
        ({"max_tokens_per_doc": 0}, "max_tokens_per_doc must be 1 or more"),
        ({"truncation_direction": "up"}, "truncation_direction must be"),
        ({"method": "best"}, "method must be query_likelihood or yes_no"),
        ({"method": "yes_no"}, "yes_no has Qwen3-Reranker's prompt.*give a template"),
        ({"yes_label": "A"}, "labels are for the method yes_no"),
        (YES_NO | {"yes_label": "no"}, "yes_label and no_label have the same tokens"),
        (YES_NO | {"instruction": "Hi"}, "the template has no {{ instruction }}"),
        ({"template": "{{ query }} {{ document }}"}, "for query_likelihood, the template must end"),
        ({"template": "{query} {document}"}, "the template must have {{ query }}, and one"),
        ({"template": "{{ passage }}{{ query }}"}, "the template names 'passage'"),
        ({"template": "{{ document }}{{ query.__class__ }}"}, "the template has '{{ query.__c"),
        ({"template": "{% for x in y %}{{ document }}{{ query }}"}, "the template has '{% for"),
        (
            {"template": "{{document}}" + "{{query}}" * 63, "query": "a" * 300_000},
            "the template wo",
        ),
        ({"template": "{{document}}" + "{{query}}" * 5000}, "the template has 5001 slots"),
        ({"template": "a" * 70000}, "template has 70000 bytes"),
    ],
)
def test_refusals(client, options, words):
    with pytest.raises(InvalidRequestError, match=f"^{words}"):
        client.rerank(**BODY | options)


def test_with_tritons_own_client_and_rows_that_differ(host, llama):
    texts = {
        "query": [QUERY, QUERY, "Hi"],
        "document": ["Hi", "Hi", "It is"],
        "method": ["", "yes_no", ""],
        "template": ["", YES_NO["template"], ""],
    }
    inputs = [grpcclient.InferInput(name, [3, 1], "BYTES") for name in texts]
    for tensor, values in zip(inputs, texts.values(), strict=True):
        tensor.set_data_from_numpy(np.array(values, object)[:, None])
    with grpcclient.InferenceServerClient(host.grpc) as own:
        reply = own.infer("rerank", inputs)
    assert reply.as_numpy("method_used")[1:, 0].tolist() == [b"yes_no", b"query_likelihood"]
    expected = [likelihood(llama, "Hi"), likelihood(llama, "It is", "Hi")]
    assert reply.as_numpy("raw_score")[::2, 0] == near(expected)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_coheres_and_jinas_request(front, llama, expected, path):
    reply = front.post(path, json=BODY | {"model": "any", "top_n": 3.0, "priority": 1}).json()
    best = list(zip(*expected, strict=True))[:3]
    assert reply["results"] == [{"index": at, "relevance_score": near(x)} for at, x in best]
    total = sum(count(f"{LEAD}{x}\n\nQuestion: {QUERY}") for x in DOCUMENTS)
    assert (reply["model"], reply["usage"]) == (llama.name, {"total_tokens": total})
    assert reply["ignored_fields"] == ["priority"]
    assert path in front.get("/openapi.json").json()["paths"]


def test_documents_as_objects(front, llama):
    documents = [{"text": "Hi", "title": "It is", "year": 5}, "Hi"]
    body = {"query": {"text": QUERY}, "documents": documents, "return_documents": True}
    results = front.post("/v1/rerank", json=body).json()["results"]
    assert [x["document"] for x in results] == [documents[0], {"text": "Hi"}]
    assert results[0]["relevance_score"] == results[1]["relevance_score"]
    body |= {"documents": documents[:1], "rank_fields": ["year", "by", "title"], "raw_scores": True}
    [result] = front.post("/v1/rerank", json=body).json()["results"]
    assert result["raw_score"] == near(likelihood(llama, "year: 5\ntitle: It is"))


def test_text_embeddings_inferences_request(front, expected):
    body = {"query": QUERY, "texts": DOCUMENTS, "truncate": None, "truncation_direction": "Right"}
    best = list(zip(*expected, strict=True))
    assert front.post("/rerank", json=body).json() == [
        {"index": at, "score": near(score)} for at, score in best
    ]
    response = front.post(
        "/rerank", json=body | {"raw_scores": True, "return_text": True, "é\n": 1}
    )
    assert response.json() == [
        {"index": at, "score": near(math.log(score)), "text": DOCUMENTS[at]} for at, score in best
    ]
    assert response.headers["x-ignored-fields"] == "%C3%A9%0A"


def test_the_reply_says_what_was_cut(front):
    body = {"query": QUERY, "truncate": True}
    reply = front.post("/rerank", json=body | {"documents": [LONG, "Hi", LONG], "top_n": 1}).json()
    assert reply["truncated"] == [0, 2]
    assert "2 of the documents were cut" in reply["meta"]["warnings"][0]
    assert front.post("/rerank", json=body | {"texts": [LONG]}).json()[0]["truncated"] is True


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"query": QUERY, "texts": ["Hi", LONG]}, "texts[1] is too long"),
        ({"query": QUERY}, "send either documents or texts"),
        (BODY | {"texts": []}, "send either documents or texts"),
        ({"documents": []}, "query is missing"),
        (BODY | {"query": None}, "query must be a string"),
        (BODY | {"top_n": "3"}, "top_n must be an integer"),
        ([], "cannot read the body"),
    ],
)
def test_an_error_is_where_each_client_looks(front, body, words):
    response = front.post("/v1/rerank", json=body)
    assert response.status_code == 400
    assert (error := response.json())["error"].startswith(words)
    assert error["message"] == error["detail"] == error["error"]
    assert error["error_type"] == "Validation"


def test_an_older_repository_says_to_build_again(tmp_path):
    shutil.unpack_archive(HERE / "v4.zip", tmp_path)
    old = Client(model_repository=tmp_path / "packed/repository", cache_mb=1, threads=1)
    with old, pytest.raises(NotFoundError, match="build it again"):
        old.rerank(QUERY, DOCUMENTS)
