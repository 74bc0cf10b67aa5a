"""The two ways to judge a document, their prompts, and which one a model gets."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from logitree_nodes.relevance.template import RerankTemplate
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError

LIKELIHOOD, YES_NO = "query_likelihood", "yes_no"
SETTINGS = "method", "template", "instruction", "yes_label", "no_label"

# Qwen3-Reranker's is that of its model card, to the character.
_QWEN3_TASK = "Judge whether the Document meets the requirements based on the Query"
_USUAL = {
    YES_NO: {
        "template": (
            f"<|im_start|>system\n{_QWEN3_TASK} and the Instruct provided. "
            'Note that the answer can only be "yes" or "no".'
            "<|im_end|>\n<|im_start|>user\n"
            "<Instruct>: {{ instruction }}\n<Query>: {{ query }}\n<Document>: {{ document }}"
            "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        ),
        "instruction": "Given a web search query, retrieve relevant passages that answer the query",
        "yes_label": "yes",
        "no_label": "no",
    },
    LIKELIHOOD: {
        "template": "{{ instruction }}\n\nPassage: {{ document }}\n\nQuestion: {{ query }}",
        "instruction": "Write a question that the passage answers.",
    },
}


class Judge(NamedTuple):
    method: str
    template: RerankTemplate
    instruction: str
    labels: tuple[str, ...]  # Yes and no, or none.


def usual_method(card: Card) -> str:
    """A Qwen3-Reranker's config is that of any Qwen3, so only these two can tell."""
    is_named = re.search(r"qwen3[\W_]*reranker", card.name, re.IGNORECASE)
    return YES_NO if is_named or _QWEN3_TASK in (card.chat_template or "") else LIKELIHOOD


def judge(
    asked: Mapping[str, str], standing: Mapping[str, str], has_token: Callable[[str], bool]
) -> Judge:
    """A request's settings come first, then the server's if they are for its method."""
    if (method := asked.get("method", standing["method"])) not in _USUAL:
        raise InputError(f"method must be {LIKELIHOOD} or {YES_NO}")
    given = {**(standing if method == standing["method"] else {}), **asked}
    settings = _USUAL[method] | given
    template = RerankTemplate(settings["template"])
    if "instruction" in asked and "instruction" not in template.names:
        raise InputError("the template has no {{ instruction }}: add it, or leave instruction out")
    if method == LIKELIHOOD:
        if not template.ends_in_query:
            raise InputError(
                f"for {LIKELIHOOD}, the template must end in {{{{ query }}}}, which is scored: "
                f"remove what follows it, or set method to {YES_NO}"
            )
        if given.keys() & {"yes_label", "no_label"}:
            raise InputError(f"labels are for the method {YES_NO}: set it, or leave them out")
        return Judge(method, template, settings["instruction"], ())
    if "template" not in given and not has_token("<|im_start|>"):
        raise InputError(
            f"{YES_NO} has Qwen3-Reranker's prompt, whose <|im_start|> this model lacks: "
            "give a template"
        )
    labels = settings["yes_label"], settings["no_label"]
    return Judge(method, template, settings["instruction"], labels)


def scores(sums: Sequence[float], token_count: int) -> tuple[float, float]:
    """The raw score and its place in [0, 1]: from the query's sum, or from those of yes and no."""
    if len(sums) == 1:
        return (mean := sums[0] / token_count), math.exp(min(mean, 0))
    odds = math.exp(-abs(raw := sums[0] - sums[1]))
    return raw, (1 if raw >= 0 else odds) / (1 + odds)
