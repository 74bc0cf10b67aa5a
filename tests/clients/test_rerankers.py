"""Other people's clients, unchanged. Each is imported in its test, since only these need them."""

import pytest

from tests.support.reranking import DOCUMENTS, QUERY, ranking

pytestmark = pytest.mark.clients


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def best(llama):
    order, scores = ranking(llama)
    return [(DOCUMENTS[order[at]], pytest.approx(scores[at], rel=1e-4)) for at in range(3)]


def test_cohere(server, best):
    import cohere

    asked = {"model": "rerank-v3.5", "query": QUERY, "top_n": 3}
    second = cohere.ClientV2("any", base_url=server.url())
    reply = second.rerank(documents=DOCUMENTS, **asked)
    assert [(DOCUMENTS[x.index], x.relevance_score) for x in reply.results] == best
    assert not reply.meta.warnings
    assert second.rerank(documents=DOCUMENTS, max_tokens_per_doc=2, **asked).meta.warnings
    with pytest.raises(cohere.BadRequestError) as refusal:
        second.rerank(documents=["Hi " * 400], **asked)
    assert refusal.value.body["message"].startswith("documents[0] is too long")
    first, objects = cohere.Client("any", base_url=server.url()), [{"text": x} for x in DOCUMENTS]
    reply = first.rerank(documents=objects, return_documents=True, **asked)
    assert [(x.document.text, x.relevance_score) for x in reply.results] == best


def test_langchains_cohere_reranker(server, best):
    from langchain_cohere import CohereRerank
    from langchain_core.documents import Document

    reranker = CohereRerank(model="any", cohere_api_key="any", base_url=server.url(), top_n=3)
    found = reranker.compress_documents([Document(text) for text in DOCUMENTS], QUERY)
    assert [(x.page_content, x.metadata["relevance_score"]) for x in found] == best


def test_llamaindexs_tei_reranker(server, best):
    from llama_index.core.schema import NodeWithScore, TextNode
    from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

    nodes = [NodeWithScore(node=TextNode(text=text)) for text in DOCUMENTS]
    reranker = TextEmbeddingInference(top_n=3, base_url=server.url())
    found = reranker.postprocess_nodes(nodes, query_str=QUERY)
    assert [(x.text, x.score) for x in found] == best
