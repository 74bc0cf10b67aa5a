"""What a reranker should give, from the numpy model and a tokenizer that logitree has not seen."""

import math

from tests.support import oracle, tokenizers

QUERY = "The capital is?"
DOCUMENTS = ["I like basketball", "", "The capital is Paris", "Hi é 😀", "something new"]
LEAD = "Write a question that the passage answers.\n\nPassage: "


def likelihood(model, document, query=QUERY, lead=LEAD, middle="\n\nQuestion:"):
    """The query's mean log-probability. Its first token has the space before it."""
    tokenizer = tokenizers.sentencepiece()
    tokenizer.encode_special_tokens = True
    prompt = tokenizer.encode(lead + document + middle).ids
    whole = tokenizer.encode(f"{lead}{document}{middle} {query}").ids
    assert whole[: len(prompt)] == prompt
    return oracle.score_pair(model, prompt, whole[len(prompt) :])["sum"] / len(whole[len(prompt) :])


def ranking(model, documents=DOCUMENTS):
    """The indices, best first, and their scores."""
    scores = [math.exp(likelihood(model, document)) for document in documents]
    order = sorted(range(len(scores)), key=lambda at: -scores[at])
    return order, [scores[at] for at in order]
