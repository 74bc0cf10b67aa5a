"""The bodies of requests and replies, but for those of chats."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from logitree.core.errors import InvalidRequestError
from logitree_server.settings import LogprobsMode

_Id = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Ids = Annotated[list[_Id], Meta(min_length=1)]
_Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
_Zero = Annotated[float, Meta(ge=0, le=0)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]

Count = _Id
TopCount = Annotated[int, Meta(ge=0, le=1024)]
Reason = Literal["length", "stop"]

_FIXED = "This limit is fixed"
_ONLY = "or be left out: no other value is implemented"
RULES = {
    "n": f"must be an integer from 1 to 128. {_FIXED}",
    "logprobs": f"must be an integer from 0 to 1024. {_FIXED}",
    "prompt_logprobs": f"must be an integer from 0 to 1024. {_FIXED}",
    "stop": f"must be a string of 1 to 1024 characters, or a list of up to 256. {_FIXED}",
    "logit_bias": 'must be an object from ids to numbers, such as {"464": -100}',
    "best_of": f"must be 1, {_ONLY}",
    "frequency_penalty": f"must be 0, {_ONLY}",
    "presence_penalty": f"must be 0, {_ONLY}",
    "suffix": f"must be empty, {_ONLY}",
}
"""What a caller is told of a bad value, where the field's type would say too little."""


class StreamOptions(Struct):
    include_usage: bool | None = None


class Sampling(Struct, forbid_unknown_fields=True, kw_only=True):
    """What a request for completions and one for a chat both have."""

    model: str | None = None  # Which of several. A server of one takes any name.
    max_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Count | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    seed: _Int64 | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=256)] | None = None
    logit_bias: dict[_Id, float] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    user: str | None = None
    logprobs_mode: LogprobsMode | None = None  # By default, the server's.
    # Clients send these at their defaults, and no other value is implemented.
    frequency_penalty: _Zero | None = None
    presence_penalty: _Zero | None = None

    def choices(self) -> int:
        return self.n or 1

    def check_mode(self) -> None:
        """A generated token's logprobs are always raw, which must not pass for processed."""
        as_raw = self.temperature in (None, 0, 1) and self.top_p in (None, 1) and not self.top_k
        is_asked = getattr(self, "logprobs", None) is not None and self.max_tokens != 0
        if self.logprobs_mode == "processed_logprobs" and is_asked and not as_raw:
            raise InvalidRequestError(
                "processed_logprobs is implemented for a prompt's tokens alone: ask for "
                "prompt_logprobs in place of logprobs, or set logprobs_mode to raw_logprobs"
            )


class CompletionRequest(Sampling, kw_only=True):
    prompt: str | Annotated[list[str | _Id | Ids], Meta(min_length=1)]
    echo: bool | None = None
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    # As the penalties.
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None

    def __post_init__(self) -> None:
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("a stream has no prompt_logprobs: use echo with logprobs")

    def choices(self) -> int:
        return len(self.prompts()) * (self.n or 1)

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        ids = [item for item in self.prompt if isinstance(item, int)]
        if ids and len(ids) < len(self.prompt):
            raise InvalidRequestError("prompt must be a text, a list of ids, or a list of those")
        return [ids] if ids else [item for item in self.prompt if not isinstance(item, int)]


class Logprobs(Struct):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] = []
    text_offset: list[int] = []


class RankedLogprob(Struct):
    logprob: float | None
    rank: int
    decoded_token: str | None


PromptLogprobs = list[dict[int, RankedLogprob] | None]


class CompletionChoice(Struct, omit_defaults=True):
    index: int
    text: str
    logprobs: Logprobs | None
    finish_reason: Reason | None
    prompt_logprobs: PromptLogprobs | None = None


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0


class Completion(Struct, kw_only=True):
    id: str
    object: Literal["text_completion"] = "text_completion"
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage | None = None


class ModelCard(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "logitree"
    max_model_len: int


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class TokenizeRequest(Struct, forbid_unknown_fields=True):
    prompt: str
    add_special_tokens: bool | None = True
    model: str | None = None


class Tokenized(Struct):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeRequest(Struct, forbid_unknown_fields=True):
    tokens: list[_Id]
    model: str | None = None


class Detokenized(Struct):
    prompt: str


class TokenizerInfo(Struct):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
    model_max_length: int


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class ErrorReply(Struct):
    error: ErrorDetail


def error_reply(message: str, status: int) -> bytes:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return msgspec.json.encode(ErrorReply(ErrorDetail(message, kind)))
