"""A generation as the tensors of a call to `generate`, and its responses as results."""

import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from logitree.core.errors import InvalidRequestError
from logitree.core.fields import ANY, TEXT, TEXTS, about, declared
from logitree.core.host import Host, Tensors
from logitree.core.requests import Count, Prompted, PromptOptions
from logitree.core.results import Candidate, Stats


class SamplingRequest(Prompted, kw_only=True):
    max_tokens: Annotated[Count, about("The context also ends the text.", flag=True)] = 20
    temperature: Annotated[float, Meta(ge=0), about("0 is greedy.", flag=True)] = 1.0
    top_k: Annotated[Count, about("Applied after the temperature. 0 is off.", flag=True)] = 0
    top_p: Annotated[float, Meta(ge=0, le=1), about("Applied last. 1 is off.", flag=True)] = 1.0
    repetition_penalty: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        about("Lowers the tokens so far. 1 is off. By default, the model's own.", flag=True),
    ] = None
    seed: Annotated[
        int | None, about("On a CPU, a seed gives one text, whoever else is calling.", flag=True)
    ] = None
    stop: Annotated[
        str | Sequence[str],
        about("The text ends before the first of these that is complete.", flag=True),
    ] = ()
    logit_bias: Annotated[
        dict[int, float] | None, about("From ids to numbers, which are added to the logits first.")
    ] = None

    def __post_init__(self) -> None:
        self.inputs  # noqa: B018  So that a bad value is refused now.

    @cached_property
    def inputs(self) -> Tensors:
        form, prompt = self.form
        stops = (TEXT if isinstance(self.stop, str) else TEXTS).read("stop", self.stop)
        texts = {
            "text_input" if form == "prompt" else form: [prompt],
            "stop": [stop.encode() for stop in ([stops] if isinstance(stops, str) else stops)],
            "logit_bias": [] if self.logit_bias is None else [_bias(self.logit_bias)],
        }
        tensors = {name: np.array(values, object) for name, values in texts.items() if values}
        for name, field in declared(type(self)).items():
            if field.kind is not ANY and (value := getattr(self, name)) != field.default:
                value = value.encode() if field.kind is TEXT else value
                tensors[name] = np.array([value], field.kind.dtype)
        return tensors | {"details": np.ones(1, bool)}


class GenerationRequest(SamplingRequest, kw_only=True):
    top_logprobs: Annotated[
        int, Meta(ge=0, le=1024), about("How many alternatives to list for each token.")
    ] = 0


class GenerationOptions(PromptOptions, total=False):
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    seed: int
    stop: str | Sequence[str]
    logit_bias: Mapping[int, float]
    top_logprobs: int


class GenerationStats(Stats, frozen=True):
    shared_passes: int = 0  # Those of its passes that served other generations too.


class Token(Struct, frozen=True, omit_defaults=True):
    id: int
    text: str
    logprob: float | None  # The model's own, before any sampling option. None if not finite.
    special: bool
    top_logprobs: list[Candidate] | None = None
    label: str | None = None  # As a candidate's `token`, where that is not `text`.


class Generation(Struct, frozen=True):
    """A whole generation, or one piece of a stream. Only the last piece has more than its token."""

    text: str
    tokens: list[Token]
    finish_reason: Literal["length", "eos_token", "stop_sequence"] | None = None
    prompt_tokens: int | None = None
    stats: GenerationStats | None = None
    isolated: bool = False


async def whole(host: Host, request: SamplingRequest) -> Generation:
    [generation] = [piece async for piece in pieces(host, request, stream=False)]
    return generation


async def pieces(
    host: Host, request: SamplingRequest, *, stream: bool = True
) -> AsyncGenerator[Generation, None]:
    inputs = request.inputs | {"stream": np.array([stream])}
    async with aclosing(host.stream("generate", inputs)) as responses:
        async for outputs in responses:
            yield _result(outputs)


def _result(outputs: Tensors) -> Generation:
    details = msgspec.json.decode(outputs["details"][0])
    tokens = details.get("logprobs") or ([details["token"]] if details.get("token") else [])
    for candidate in (c for token in tokens for c in token.get("top_logprobs", ())):
        candidate["logprob"] = math.nan if candidate["logprob"] is None else candidate["logprob"]
    text = outputs["text_output"][0].decode()
    return msgspec.convert(details | {"text": text, "tokens": tokens}, Generation)


def _bias(bias: Any) -> bytes:
    with suppress(TypeError, ValueError):  # As text, so that numpy's numbers pass.
        if isinstance(bias, Mapping) and all(map(math.isfinite, bias.values())):
            return msgspec.json.encode({str(token): float(value) for token, value in bias.items()})
    raise InvalidRequestError("logit_bias must map ids to finite numbers, such as -1e9 for a ban")
