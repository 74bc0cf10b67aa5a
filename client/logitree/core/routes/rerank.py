"""The `rerank` model, whose rows are a query with one document. `core/ranking.py` orders them."""

from typing import Annotated, Literal

from msgspec import Meta

from logitree.core.call import Call, Extent
from logitree.core.fields import about
from logitree.core.requests import Request
from logitree.core.results import Reply, Result

Method = Literal["query_likelihood", "yes_no"]

_USUAL_PROMPT = 400  # The length of the longest that the nodes have.


class Judged(Request, kw_only=True):
    """How a document is judged."""

    method: Annotated[Method | None, about("By default, as the model needs.")] = None
    template: Annotated[
        str | None, about("The prompt, with `{{ query }}` and `{{ document }}` in it.")
    ] = None
    instruction: Annotated[str | None, about("What stands for `{{ instruction }}`.")] = None
    yes_label: Annotated[str | None, about("For `yes_no`, in place of `yes`.")] = None
    no_label: Annotated[str | None, about("For `yes_no`, in place of `no`.")] = None
    truncate: Annotated[bool, about("Cut a document that is too long for the model.")] = False
    max_tokens_per_doc: Annotated[
        Annotated[int, Meta(ge=1)] | None, about("Cut each document to this, and to what fits.")
    ] = None
    truncation_direction: Annotated[
        Literal["right", "left"], about("The end of a document that a cut removes.")
    ] = "right"


class PairRequest(Judged, kw_only=True):
    query: Annotated[str, about("What is searched for.")]
    document: Annotated[str, about("What may answer it.")]


class Relevance(Result, frozen=True, kw_only=True):
    relevance_score: Annotated[float, about("From 0 to 1.")]
    raw_score: Annotated[float, about("The query's mean log-probability, or the log-odds of yes.")]
    truncated: Annotated[bool, about("True if the document was cut.")]
    token_count: Annotated[int, about("Of the prompt, with the query and the document.")]
    method_used: Annotated[str, about("The request's method, or else the model's.")]


class Relevances(Reply[Relevance], frozen=True):
    pass


class PairCall(Call[PairRequest]):
    model, request, result, reply = "rerank", PairRequest, Relevance, Relevances
    outputs = "truncated", "relevance_score", "raw_score", "token_count", "method_used"

    @staticmethod
    def extent(request: PairRequest) -> Extent:
        own = request.query, request.document, request.template, request.instruction
        return Extent(2, _USUAL_PROMPT + sum(len(text) for text in own if text), 0, 0)
