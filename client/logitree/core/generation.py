"""A generation as the tensors of a call to `generate`, and its responses as results."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import msgspec
import numpy as np

from logitree.core.errors import InvalidRequestError
from logitree.core.fields import Fields
from logitree.core.host import Host, Tensors
from logitree.core.requests import read_prompt
from logitree.core.results import Generation


class Sampling(TypedDict, total=False):
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    top_logprobs: int
    seed: int
    stop: str | Sequence[str]
    logit_bias: Mapping[int, float]
    add_bos: bool
    cache: bool
    cache_salt: str
    chat_template_kwargs: Mapping[str, Any]


def inputs(prompt: Mapping[str, Any], options: Sampling, *, stream: bool) -> Tensors:
    """`prompt` has the field `prompt` or `messages`."""
    fields = Fields({**prompt, **options})
    form, text = read_prompt(fields)
    values: dict[str, Any] = {
        "text_input" if form == "prompt" else form: text,
        "stream": stream,
        "details": True,
    }
    for name in (name for name in options if fields.value(name) is not None):
        match name:
            case "max_tokens" | "top_k" | "top_logprobs" | "seed":
                values[name] = np.int64(fields.integer(name, 0))
            case "temperature" | "top_p":
                values[name] = fields.number(name, 0)
            case "add_bos" | "cache":
                values[name] = fields.flag(name)
            case "logit_bias":
                values[name] = _bias(fields.value(name))
            case "stop" | "cache_salt":
                single = name != "stop" or isinstance(fields.value(name), str)
                values[name] = fields.text(name) if single else fields.texts(name)
    return {
        name: np.array(value, object if isinstance(value, bytes | list) else None).reshape(-1)
        for name, value in values.items()
        if not isinstance(value, list) or value
    }


async def whole(host: Host, inputs: Tensors) -> Generation:
    [outputs] = [outputs async for outputs in host.stream("generate", inputs)]
    return result(outputs)


def result(outputs: Tensors) -> Generation:
    details = msgspec.json.decode(outputs["details"][0])
    tokens = details.get("logprobs") or ([details["token"]] if details.get("token") else [])
    for candidate in (c for token in tokens for c in token.get("top_logprobs", ())):
        candidate["logprob"] = math.nan if candidate["logprob"] is None else candidate["logprob"]
    text = outputs["text_output"][0].decode()
    return msgspec.convert(details | {"text": text, "tokens": tokens}, Generation)


def _bias(bias: object) -> bytes:
    try:  # As text, so that numpy's numbers pass, and the server judges the rest.
        if isinstance(bias, Mapping) and all(map(math.isfinite, bias.values())):
            return msgspec.json.encode({str(token): float(value) for token, value in bias.items()})
    except (TypeError, ValueError):
        pass
    raise InvalidRequestError("logit_bias must map ids to finite numbers, such as -1e9 for a ban")
