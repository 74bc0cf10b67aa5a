"""Parses a request, once, into a typed value. What depends on the model is left to the nodes."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from logitree.core.errors import InvalidRequestError
from logitree.core.fields import Fields

_COMMON = frozenset({"key", "cache", "cache_salt"})
ID_FIELDS = _COMMON | {"prompt_ids", "continuation_ids", "temperature", "top_k"}
_PROMPT_FIELDS = _COMMON | {
    "prompt",
    "messages",
    "chat_template_kwargs",
    "boundary",
    "add_bos",
    "verify",
}
TEXT_FIELDS = _PROMPT_FIELDS | {"continuation", "temperature", "top_k"}
CHOICE_FIELDS = _PROMPT_FIELDS | {"choices", "method"}
PERPLEXITY_FIELDS = _COMMON | {"text", "window", "stride"}


@dataclass(frozen=True, kw_only=True)
class _Request:
    key: Any
    cache: bool
    cache_salt: bytes
    extra: dict[str, Any]  # Fields that mean nothing to us, such as a data set's labels.


@dataclass(frozen=True, kw_only=True)
class IdsRequest(_Request):
    prompt: NDArray[np.int64]
    continuation: NDArray[np.int64]
    temperature: float
    top_k: int


@dataclass(frozen=True, kw_only=True)
class _Prompted(_Request):
    form: str  # The tensor that takes the prompt: prompt, or, as JSON, parts or messages.
    prompt: bytes
    verify: bool
    isolate: bool = True
    boundary: bytes
    add_bos: bool | None


@dataclass(frozen=True, kw_only=True)
class TextRequest(_Prompted):
    continuation: bytes
    temperature: float
    top_k: int


@dataclass(frozen=True, kw_only=True)
class ChoiceRequest(_Prompted):
    choices: list[bytes]
    method: bytes


@dataclass(frozen=True, kw_only=True)
class PerplexityRequest(_Request):
    text: bytes
    window: int  # 0 for the default, as is `stride`.
    stride: int


Request = IdsRequest | TextRequest | ChoiceRequest | PerplexityRequest
Parser = Callable[[object], Request]
"""Takes a mapping, or a JSON value that is still `msgspec.Raw`."""


def parse_ids(request: object) -> IdsRequest:
    """Checks in the order of rule 7."""
    fields, names = Fields(request), ("prompt_ids", "continuation_ids")
    for name in names:
        if name not in fields.raw:
            raise InvalidRequestError(f"{name} is missing: to score text, use /score/text")
    prompt, continuation = lists = [fields.ids(name) for name in names]
    for name, ids in zip(names, lists, strict=True):
        if not len(ids):
            raise InvalidRequestError(f"{name} is empty")
    return IdsRequest(
        prompt=prompt, continuation=continuation, **_reading(fields), **_common(fields, ID_FIELDS)
    )


def parse_text(request: object) -> TextRequest:
    fields = Fields(request)
    return TextRequest(
        **_prompted(fields, "continuation"),
        continuation=fields.text("continuation"),
        **_reading(fields),
        **_common(fields, TEXT_FIELDS),
    )


def parse_either(request: object) -> IdsRequest | TextRequest:
    fields = Fields(request).raw
    return parse_ids(fields) if "prompt_ids" in fields else parse_text(fields)


def parse_choice(request: object) -> ChoiceRequest:
    fields = Fields(request)
    prompted, choices = _prompted(fields, "choices"), fields.texts("choices")
    if not choices:
        raise InvalidRequestError("choices is empty")
    if b"" in choices:
        raise InvalidRequestError(f"choices[{choices.index(b'')}] is empty")
    method = fields.text("method", "sum")
    return ChoiceRequest(
        **prompted, choices=choices, method=method, **_common(fields, CHOICE_FIELDS)
    )


def parse_perplexity(request: object) -> PerplexityRequest:
    fields = Fields(request)
    if "text" not in fields.raw:
        raise InvalidRequestError(
            f"text is missing: the fields are {reprlib.repr(list(fields.raw))}"
        )
    sizes: dict[str, Any] = {name: fields.integer(name, 0) for name in ("window", "stride")}
    for name, size in sizes.items():
        if size < 1 and fields.value(name) is not None:
            raise InvalidRequestError(f"{name} must be 1 or more, not {size}")
    return PerplexityRequest(
        text=fields.text("text"), **sizes, **_common(fields, PERPLEXITY_FIELDS)
    )


def read_prompt(fields: Fields) -> tuple[str, bytes]:
    prompt, variables = fields.value("prompt"), fields.value("chat_template_kwargs")
    if (messages := fields.value("messages")) is None:
        if isinstance(prompt, list | tuple):
            return "parts", fields.json("prompt")
        return "prompt", fields.text("prompt")
    if prompt is not None:
        raise InvalidRequestError("send either prompt or messages, not both")
    if not isinstance(variables, Mapping | None):
        raise InvalidRequestError("chat_template_kwargs must be an object")
    chat = {**(variables or {}), "messages": messages}
    return "messages", Fields({"messages": chat}).json("messages")


def _prompted(fields: Fields, partner: str) -> dict[str, Any]:
    for name in (partner,) if "messages" in fields.raw else ("prompt", partner):
        if name not in fields.raw:
            hint = f"the fields are {reprlib.repr(list(fields.raw))}"
            if f"{name}_ids" in fields.raw:
                hint = "to score ids, use /score"
            elif "requests" in fields.raw:
                hint = 'this should be one request, without {"requests": [...]} around it'
            raise InvalidRequestError(f"{name} is missing: {hint}")
    form, prompt = read_prompt(fields)
    return {
        "form": form,
        "prompt": prompt,
        "verify": fields.value("verify") is True,
        "boundary": fields.text("boundary", "joint"),
        "add_bos": fields.flag("add_bos"),
    }


def _reading(fields: Fields) -> dict[str, Any]:
    return {"temperature": fields.number("temperature", 1.0), "top_k": fields.integer("top_k", 0)}


def _common(fields: Fields, known: frozenset[str]) -> dict[str, Any]:
    if "verify" in fields.raw and not isinstance(fields.value("verify"), bool | None):
        known -= {"verify"}  # A data set's own column.
    if "chat_template_kwargs" in fields.raw and fields.value("messages") is None:
        known -= {"chat_template_kwargs"}
    return {
        "key": fields.raw.get("key", msgspec.UNSET),
        "cache": fields.flag("cache") is not False,
        "cache_salt": fields.text("cache_salt", ""),
        "extra": {name: value for name, value in fields.raw.items() if name not in known},
    }
