"""The bodies of chat requests and replies."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from logitree.core.errors import InvalidRequestError
from logitree_server.openai import messages
from logitree_server.openai.messages import Count, Reason, Sampling, TopCount, Usage

_NO_GRAMMAR = "generation cannot be constrained here. /choose picks among given texts"
_TEXT_ONLY = "must be left out: the model reads and writes text alone"
RULES = messages.RULES | {
    "logprobs": "must be true or false: top_logprobs takes the number of alternatives",
    "top_logprobs": messages.RULES["logprobs"],
    "tool_choice": f'must be "auto" or "none": {_NO_GRAMMAR}',
    "parallel_tool_calls": f"must be true, or be left out: {_NO_GRAMMAR}",
    "response_format": f'must be {{"type": "text"}}, or be left out: {_NO_GRAMMAR}',
    "functions": "must be left out: send tools in its place",
    "function_call": "must be left out: send tools in its place",
    "reasoning_effort": "must be left out: set the template's variable in chat_template_kwargs",
    "verbosity": "must be left out: ask for it in a message",
    "modalities": _TEXT_ONLY,
    "audio": _TEXT_ONLY,
    "store": "must be false, or be left out: no reply is stored",
    "service_tier": 'must be "auto" or "default": there is one tier',
}


class TextFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text"]


class ChatRequest(Sampling, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    # Labels and hints, which change no reply.
    metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prediction: dict[str, Any] | None = None
    safety_identifier: str | None = None
    # Clients send these at their defaults, and no other value is implemented.
    audio: None = None
    function_call: None = None
    functions: None = None
    modalities: list[Literal["text"]] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: None = None
    response_format: TextFormat | None = None
    service_tier: Literal["auto", "default"] | None = None
    store: bool | None = None
    verbosity: Literal["medium"] | None = None

    def __post_init__(self) -> None:
        for name, refused in ("parallel_tool_calls", False), ("store", True):
            if getattr(self, name) is refused:
                raise InvalidRequestError(f"{name} {RULES[name]}")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise InvalidRequestError("max_tokens and max_completion_tokens differ: send one")
        for at, tool in enumerate(self.tools or ()):
            if tool.get("type") != "function" or not isinstance(own := tool.get("function"), dict):
                raise InvalidRequestError(
                    f'tools[{at}] must be {{"type": "function", "function": {{...}}}}'
                )
            if own.get("strict"):
                raise InvalidRequestError(f"tools[{at}].function.strict is set, but {_NO_GRAMMAR}")
        for at, message in enumerate(self.messages):
            _check_text(message, f"messages[{at}]")

    def variables(self) -> dict[str, Any]:
        """For the template. As OpenAI's, a last message of the assistant's is closed by default."""
        variables = dict(self.chat_template_kwargs or {})
        for name in "add_generation_prompt", "continue_final_message":
            if (own := getattr(self, name)) is not None and variables.setdefault(name, own) != own:
                raise InvalidRequestError(f"send {name} once: it is in chat_template_kwargs too")
        goes_on = variables.get("continue_final_message")
        if variables.setdefault("add_generation_prompt", not goes_on) and goes_on:
            raise InvalidRequestError(
                "add_generation_prompt and continue_final_message are both set: choose one"
            )
        return variables


def _check_text(message: dict[str, Any], name: str) -> None:
    """A template would skip these, or print them."""
    if message.get("audio") is not None:
        raise InvalidRequestError(f"{name}.audio {_TEXT_ONLY}")
    if message.get("function_call") is not None:
        raise InvalidRequestError(f"{name}.function_call must be left out: send tool_calls")
    for at, part in enumerate(parts if isinstance(parts := message.get("content"), list) else ()):
        if isinstance(part, dict) and part.get("type") in ("image_url", "input_audio", "file"):
            raise InvalidRequestError(f"{name}.content[{at}], of type {part['type']}, {_TEXT_ONLY}")


class TopLogprob(Struct):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class Delta(Struct, omit_defaults=True):
    content: str
    role: Literal["assistant"] | None = None


class ChunkChoice(Struct):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None = None
    finish_reason: Reason | None = None


class ChatChunk(Struct, kw_only=True):
    id: str
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: Usage | None


class AssistantMessage(Struct, kw_only=True):
    role: Literal["assistant"] = "assistant"
    content: str
    refusal: None = None


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Reason | None


class ChatCompletion(Struct, kw_only=True):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
