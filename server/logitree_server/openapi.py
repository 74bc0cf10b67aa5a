"""The OpenAPI description of the JSON routes. Replies are described by the types that make them."""

from importlib.metadata import version
from typing import Annotated, Any, Generic, Literal, TypeVar, get_origin

import msgspec
from msgspec import Meta, Struct

from logitree import Choices, Perplexities, Scores
from logitree_server.openai import messages

T = TypeVar("T")

_Id = Annotated[int, Meta(ge=0)]
_Ids = Annotated[list[_Id], Meta(min_length=1)]
_Text = Annotated[str, Meta(min_length=1)]
_Size = Annotated[int, Meta(ge=1)]


class Part(Struct, forbid_unknown_fields=True):
    """Has either text or ids."""

    text: str | None = None
    ids: list[_Id] | None = None
    isolated: bool | None = None
    type: Literal["text"] = "text"


class Message(Struct):
    role: str
    content: str | list[str | Part] | None = None


class _Request(Struct, kw_only=True):
    key: Any = None
    cache: bool | None = True
    cache_salt: str | None = ""


class _Prompted(_Request, kw_only=True):
    prompt: str | list[str | Part] | None = None
    messages: list[Message] | None = None
    chat_template_kwargs: Annotated[Any, Meta(description="Ignored without messages")] = None
    boundary: Literal["joint", "separate"] | None = "joint"
    add_bos: bool | None = None
    verify: Annotated[Any, Meta(description="Ignored unless it is true or false")] = False


class IdsRequest(_Request, kw_only=True):
    prompt_ids: _Ids
    continuation_ids: _Ids
    temperature: Annotated[float, Meta(gt=0)] | None = 1
    top_k: Annotated[int, Meta(ge=0, le=1024)] | None = 0


class TextRequest(_Prompted, kw_only=True):
    """Has either prompt or messages."""

    continuation: _Text
    temperature: Annotated[float, Meta(gt=0)] | None = 1
    top_k: Annotated[int, Meta(ge=0, le=1024)] | None = 0


class ChoiceRequest(_Prompted, kw_only=True):
    """Has either prompt or messages."""

    choices: Annotated[list[_Text], Meta(min_length=1)]
    method: Literal["sum", "per_token", "per_char", "pmi", "greedy"] | None = "sum"


class PerplexityRequest(_Request, kw_only=True):
    text: str
    window: _Size | None = None
    stride: _Size | None = None


class Body(Struct, Generic[T]):
    requests: list[T]


class Error(Struct):
    error: str


_PROMPT = {"prompt": "The capital of France is"}
_ROUTES: dict[str, tuple[str, Any, Any, Any]] = {  # A summary, the body, an example and the reply.
    "/score": ("Score ids", Body[IdsRequest], {"prompt_ids": [1], "continuation_ids": [2]}, Scores),
    "/score/text": ("Score texts", Body[TextRequest], _PROMPT | {"continuation": " Paris"}, Scores),
    "/choose": ("Pick a choice", Body[ChoiceRequest], _PROMPT | {"choices": [" Paris"]}, Choices),
    "/perplexity": ("Score whole texts", Body[PerplexityRequest], {"text": "Hi"}, Perplexities),
    "/v1/completions": ("Complete", messages.CompletionRequest, _PROMPT, messages.Completion),
    "/v1/models": ("Name the model", None, None, messages.ModelList),
    "/tokenize": ("Encode a text", messages.TokenizeRequest, _PROMPT, messages.Tokenized),
    "/detokenize": (
        "Decode ids",
        messages.DetokenizeRequest,
        {"tokens": [5]},
        messages.Detokenized,
    ),
    "/tokenizer_info": ("Describe the tokenizer", None, None, messages.TokenizerInfo),
}
_WITH_MESSAGES = {
    "if": {"required": ["messages"], "properties": {"messages": {"type": "array"}}},
    "then": {"properties": {"chat_template_kwargs": {"type": ["object", "null"]}}},
}
_ERRORS = {
    "400": "The input is wrong",
    "401": "The API key is missing or wrong",
    "413": "The body is past a limit",
    "429": "The server is busy",
    "503": "The model cannot be reached",
}


def description() -> dict[str, Any]:
    bodies = [body for _, body, _, _ in _ROUTES.values() if body]
    replies = [Error, messages.ErrorReply, *(reply for *_, reply in _ROUTES.values())]
    references, schemas = dict[Any, Any](), dict[str, Any]()
    for kinds in bodies, replies:
        own, parts = msgspec.json.schema_components(
            kinds, ref_template="#/components/schemas/{name}"
        )
        references |= dict(zip(kinds, own, strict=True))
        schemas |= _with_null_numbers(parts) if kinds is replies else parts
    for kind in TextRequest, ChoiceRequest:
        schemas[kind.__name__] |= _WITH_MESSAGES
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
    error = messages.ErrorReply if path.startswith("/v1/") else Error
    responses = {"200": {"description": "The results", **content(reply)}}
    responses |= {code: {"description": text, **content(error)} for code, text in _ERRORS.items()}
    operation = {"summary": summary, "responses": responses}
    if not body:
        return {"get": operation}
    if body is messages.CompletionRequest:
        responses["200"]["content"]["text/event-stream"] = {}
    example = {"requests": [example]} if get_origin(body) is Body else example
    return {
        "post": operation | {"requestBody": {"required": True, **content(body, example=example)}}
    }


def _with_null_numbers(schema: Any) -> Any:
    """A number that is not finite is written as null."""
    if isinstance(schema, list):
        return [_with_null_numbers(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {name: _with_null_numbers(value) for name, value in schema.items()}
    return inner | {"type": ["number", "null"]} if inner.get("type") == "number" else inner
