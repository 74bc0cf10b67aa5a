"""/divergence"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from logitree.core.call import Call, Extent, to_column, utf8_size
from logitree.core.dialects import with_completion
from logitree.core.errors import InvalidRequestError
from logitree.core.fields import TEXT, about, plain
from logitree.core.host import Infer, Tensors
from logitree.core.requests import AddEos, Boundary, Prompted, PromptOptions
from logitree.core.results import Floats, Reply, Result
from logitree.core.routes.perplexity import Stride, Window, check_sizes
from logitree.core.routes.score import Continuation, Temperature, check_continuation

_PER_TOKEN = "tokens", "kl", "same_top", "logprobs", "against_logprobs"


class DivergenceRequest(Prompted, kw_only=True):
    """Has a text, as for /perplexity, or what /score/text takes."""

    text: Annotated[str | None, about("Of any length.", flag=True)] = None
    window: Window = None
    stride: Stride = None
    continuation: Continuation = None
    boundary: Boundary = "joint"
    add_eos: AddEos = False
    temperature: Temperature = 1.0

    def __post_init__(self) -> None:
        check_sizes(window=self.window, stride=self.stride)
        if self.continuation is None and self.messages is None:
            if self.prompt is not None:
                raise InvalidRequestError("continuation is missing, which only a text may lack")
            TEXT.read("text", self.text)
            if self.add_eos or self.add_bos is not None:
                name = "add_eos" if self.add_eos else "add_bos"
                raise InvalidRequestError(f"{name} is for a continuation, and the row has a text")
            return
        if self.text is not None:
            raise InvalidRequestError("continuation needs a prompt, and a text has none")
        super().__post_init__()
        check_continuation(self.continuation, self.messages)
        if self.continuation == "":
            raise InvalidRequestError("continuation is empty")

    @cached_property
    def form(self) -> tuple[str, bytes]:
        return super().form if self.text is None else ("prompt", b"")

    @classmethod
    def required(cls) -> list[tuple[str, ...]]:
        return [("text", "prompt", "messages"), ("continuation", "text", "messages")]

    @classmethod
    def standard(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """A data set may have a `text` beside its chat, or a `prompt` beside its text."""
        given = super().standard(with_completion(given))
        has = {
            x for x in ("prompt", "continuation", "messages") if plain(x, given.get(x)) is not None
        }
        is_pair = "messages" in has or has == {"prompt", "continuation"}
        spare = "text" if is_pair else "prompt" if "text" in given else None
        return {f"input_{name}" if name == spare else name: x for name, x in given.items()}


class DivergenceOptions(PromptOptions, total=False):
    window: int
    stride: int
    boundary: Literal["joint", "separate"]
    add_eos: bool
    temperature: float


class Divergence(Result, frozen=True, kw_only=True):
    token_count: Annotated[int, about("How many tokens were compared.")]
    over_ctx: Annotated[bool, about("If true, it does not fit both models, and has no tokens.")]
    mean_kl: Annotated[float | None, about("The mean of `kl`.")] = None
    tokens: Annotated[list[str] | None, about("Each token's text.")] = None
    kl: Annotated[Floats, about("At each token, KL(model ‖ against) in nats.")] = None
    same_top: Annotated[list[bool] | None, about("Whether both have the same best id.")] = None
    logprobs: Annotated[Floats, about("Each token's under `model`.")] = None
    against_logprobs: Annotated[Floats, about("Each token's under `against`.")] = None


class Divergences(Reply[Divergence], frozen=True):
    pass


class DivergenceCall(Call[DivergenceRequest]):
    """Compare two models"""

    path, model, example = "/divergence", "divergence", '{"prompt": "Hi", "continuation": " there"}'
    request, result, reply = DivergenceRequest, Divergence, Divergences
    outputs = "over_ctx", "token_count", "mean_kl", *_PER_TOKEN

    @staticmethod
    def extent(request: DivergenceRequest) -> Extent:
        prompt, scored = request.form[1], request.text or request.continuation
        return Extent(1, len(prompt), len(prompt) if scored is None else utf8_size(scored), 1)

    def output_names(self) -> list[str]:
        return [name for name in super().output_names() if name != "isolated"]

    def _fields(self, outputs: Tensors, row: int, length: int = 0) -> dict[str, Any]:
        fields = super()._fields(outputs, row, outputs["token_count"][row, 0])
        return fields | dict.fromkeys(["mean_kl", *_PER_TOKEN] * fields["over_ctx"])


def against(infer: Infer, name: str) -> Infer:
    """With the other model's name in each call for a divergence."""

    async def named(model: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        if model == DivergenceCall.model:
            rows = len(next(iter(inputs.values())))
            inputs = inputs | {"against": to_column([name.encode()] * rows, object)}
        return await infer(model, inputs, outputs)

    return named
