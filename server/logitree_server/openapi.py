"""The OpenAPI description of the JSON routes, from the types that read and make their bodies."""

from importlib.metadata import version
from typing import Annotated, Any, Generic, TypeVar, get_origin

import msgspec
from msgspec import Meta, Struct

from logitree.core.routes import ROUTES
from logitree.core.routes.divergence import DivergenceCall, DivergenceRequest
from logitree_server import rerank
from logitree_server.openai import chat_messages, messages

T = TypeVar("T")

_WHICH = "Which of several models, by a name of /v1/models. By default, the first."


class Body(Struct, Generic[T]):
    requests: list[T]
    model: Annotated[Any, Meta(description=_WHICH)] = None


class DivergenceBody(Body[DivergenceRequest], kw_only=True):
    against: Annotated[str, Meta(description="The model to compare `model` with.")]


class Error(Struct):
    error: str


_PROMPT = {"prompt": "The capital of France is"}
_BODY: Any = Body
_RERANKING = (
    "Order documents by how well they answer a query",
    rerank.RerankBody,
    {"query": "Where is the Louvre?", "documents": ["It is in Paris.", "Bees make honey."]},
    rerank.RerankReply | list[rerank.RankedText],
)
_ROUTES: dict[str, tuple[Any, Any, Any, Any]] = {  # A summary, the body, an example and the reply.
    **{x.path: (x.__doc__, _BODY[x.request], msgspec.Raw(x.example), x.reply) for x in ROUTES},
    DivergenceCall.path: (
        DivergenceCall.__doc__,
        DivergenceBody,
        {"against": "NAME", "requests": [msgspec.Raw(DivergenceCall.example)]},
        DivergenceCall.reply,
    ),
    **dict.fromkeys(rerank.PATHS, _RERANKING),
    "/v1/completions": ("Complete", messages.CompletionRequest, _PROMPT, messages.Completion),
    "/v1/chat/completions": (
        "Answer a chat",
        chat_messages.ChatRequest,
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8},
        chat_messages.ChatCompletion,
    ),
    "/v1/models": ("List the models", None, None, messages.ModelList),
    "/tokenize": ("Encode a text", messages.TokenizeRequest, _PROMPT, messages.Tokenized),
    "/detokenize": (
        "Decode ids",
        messages.DetokenizeRequest,
        {"tokens": [5]},
        messages.Detokenized,
    ),
    "/tokenizer_info": ("Describe the tokenizer", None, None, messages.TokenizerInfo),
}
_OFTEN_DATA = "entropy", "ranks", "verify", "words"
_WITH_MESSAGES = {
    "if": {"required": ["messages"], "properties": {"messages": {"type": "array"}}},
    "then": {
        "properties": {
            "tools": {"type": ["array", "string", "null"], "items": {"type": "object"}},
            "chat_template_kwargs": {"type": ["object", "null"]},
        }
    },
}
_ERRORS = {
    "400": "The input is wrong",
    "401": "The API key is missing or wrong",
    "404": "The server has no such model",
    "413": "The body is past a limit",
    "429": "The server is busy",
    "503": "The model cannot be reached",
}


def description() -> dict[str, Any]:
    bodies = [body for _, body, _, _ in _ROUTES.values() if body]
    replies = [Error, messages.ErrorReply, rerank.RerankError]
    replies += [reply for *_, reply in _ROUTES.values()]
    references, schemas = dict[Any, Any](), dict[str, Any]()
    for kinds in bodies, replies:
        own, parts = msgspec.json.schema_components(
            kinds, ref_template="#/components/schemas/{name}"
        )
        references |= dict(zip(kinds, own, strict=True))
        schemas |= _with_null_numbers(parts) if kinds is replies else parts
    for route in ROUTES:
        _loosen(schemas[route.request.__name__])
    _loosen(schemas[rerank.RerankBody.__name__])
    return {
        "openapi": "3.1.0",
        "info": {"title": "logitree", "version": version("logitree")},
        "paths": {path: _operation(path, references) for path in _ROUTES},
        "security": [{}, {"key": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(path: str, references: dict[Any, Any]) -> dict[str, Any]:
    def content(kind: Any, **more: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": references[kind], **more}}}

    summary, body, example, reply = _ROUTES[path]
    error: type = messages.ErrorReply if path.startswith("/v1/") else Error
    error = rerank.RerankError if path in rerank.PATHS else error
    responses = {"200": {"description": "The results", **content(reply)}}
    responses |= {code: {"description": text, **content(error)} for code, text in _ERRORS.items()}
    operation = {"summary": summary, "responses": responses}
    if path == "/tokenizer_info":
        query = {"name": "model", "in": "query", "description": _WHICH}
        operation["parameters"] = [query | {"schema": {"type": "string"}}]
    if not body:
        return {"get": operation}
    if body in (messages.CompletionRequest, chat_messages.ChatRequest):
        responses["200"]["content"]["text/event-stream"] = {}
    example = {"requests": [example]} if get_origin(body) is Body else example
    return {
        "post": operation | {"requestBody": {"required": True, **content(body, example=example)}}
    }


def _loosen(request: dict[str, Any]) -> None:
    """Any option may be null, and a switch of another type is a data set's own column."""
    for name, schema in request["properties"].items():
        said = {key: schema.pop(key) for key in ("description", "default") if key in schema}
        if schema and name not in request["required"] and "anyOf" not in schema:
            schema = {"anyOf": [schema, {"type": "null"}]}
        request["properties"][name] = said if name in _OFTEN_DATA else schema | said
    if "messages" in request["properties"]:
        request |= _WITH_MESSAGES


def _with_null_numbers(schema: Any) -> Any:
    """A number that is not finite is written as null."""
    if isinstance(schema, list):
        return [_with_null_numbers(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {name: _with_null_numbers(value) for name, value in schema.items()}
    return inner | {"type": ["number", "null"]} if inner.get("type") == "number" else inner
