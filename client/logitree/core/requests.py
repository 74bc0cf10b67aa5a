"""What all requests have, and how one is parsed. Each route declares its own from these."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Annotated, Any, Literal, Self, TypedDict

import msgspec
from msgspec import UNSET, Meta, Struct

from logitree.core.dialects import with_messages
from logitree.core.errors import InvalidRequestError
from logitree.core.fields import ANY, FLAG, IDS, TEXT, Kind, about, declared, plain
from logitree.core.long_lists import long_ids

Count = Annotated[int, Meta(ge=0)]
Text = Annotated[str, Meta(min_length=1)]

Boundary = Annotated[
    Literal["joint", "separate"], about("Whether a token may cross the end of the prompt.")
]
AddEos = Annotated[
    bool, about("Also score the model's EOS, after the continuation or each choice.", flag=True)
]
_FOR_MESSAGES = "tools", "chat_template_kwargs"
_FOR_IDS = {
    "continuation_mask": "send messages, to score the assistant's turns",
    "prompt_mask": "leave the padding out",
    "prompt_spans": "send the prompt as parts, which may be isolated",
}
_SWITCHES = "verify", "entropy", "ranks", "words"

_object_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Request(Struct, kw_only=True, dict=True):
    """For an option, null is the same as leaving it out."""

    key: Annotated[Any, about("Any JSON value, to be echoed.")] = UNSET
    cache: Annotated[bool, about("If false, the cache is neither read nor written.")] = True
    cache_salt: Annotated[str, about("Only requests with the same salt share the cache.")] = ""

    @cached_property
    def extra(self) -> dict[str, Any]:
        """Fields that mean nothing to us, such as a data set's labels."""
        return {}

    @classmethod
    def required(cls) -> list[tuple[str, ...]]:
        """One field of each of these."""
        return _required(cls)

    @classmethod
    def settings(cls) -> dict[str, Any]:
        """With their defaults, the options whose names a data set's own columns often have."""
        own = (x for x in declared(cls).values() if x.flag and x.kind is not FLAG)
        return {x.name: x.default for x in own if x.name not in chain(*cls.required())}

    @classmethod
    def standard(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Under our names. Raises for a field that would change the result elsewhere, not here."""
        return given

    @classmethod
    def parse(cls, request: object) -> Self:
        """From a mapping, or a JSON object that is still `msgspec.Raw`."""
        given = cls.standard(fields_of(request))
        missing, unknown, doubtful, needed, optional = _plan(cls, tuple(given))
        if missing:
            raise InvalidRequestError(f"{missing} is missing: {_hint(cls, missing, given)}")
        if doubtful and (data := {name for name in doubtful if _is_data(name, given)}):
            unknown = [name for name in given if name in data or name in unknown]
            optional = [field for field in optional if field[0] not in data]
        subject = _read(needed, given)
        try:
            options = _read(optional, given)
        except InvalidRequestError:
            cls(**subject)  # Rule 7: a fault of the prompt or of the ids comes before an option's.
            raise
        parsed = cls(key=given.get("key", UNSET), **subject, **options)
        parsed.extra = {name: given[name] for name in unknown}
        return parsed


class Part(Struct, forbid_unknown_fields=True):
    """Has either text or ids."""

    text: Annotated[str | None, about("A text, which is encoded alone.")] = None
    ids: Annotated[list[Count] | None, about("Token ids, in place of a text.")] = None
    isolated: Annotated[bool | None, about("If true, its tokens attend to it alone.")] = None
    type: Annotated[Literal["text"], about("As OpenAI's parts have it.")] = "text"


class Message(Struct):
    role: Annotated[str, about("Such as `user`. Other fields go to the template too.")]
    content: Annotated[
        str | list[str | dict[str, Any]] | dict[str, Any] | None,
        about("A text, parts, typed parts, or a tool's result."),
    ] = None


class Prompted(Request, kw_only=True):
    prompt: Annotated[
        str | list[str | Part] | None,
        about("What the model reads first. It may be empty.", flag=True),
    ] = None
    messages: Annotated[list[Message] | None, about("A chat, in place of `prompt`.")] = None
    tools: Annotated[
        Any, about("A list of tools' JSON schemas, for the template. Ignored without `messages`.")
    ] = None
    chat_template_kwargs: Annotated[
        Any, about("An object of variables for the chat template. Ignored without `messages`.")
    ] = None
    add_bos: Annotated[
        bool | None, about("Whether to add the start token. By default, as the tokenizer does.")
    ] = None

    def __post_init__(self) -> None:
        self.form  # noqa: B018  So that a bad prompt is refused now.

    @classmethod
    def standard(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        for name in given.keys() & _FOR_IDS:
            if isinstance(plain(name, given[name]), list | tuple):
                raise InvalidRequestError(f"{name} is for ids: with text, {_FOR_IDS[name]}")
        if "isolate" in given and plain("isolate", given["isolate"]) is False:
            raise InvalidRequestError("isolate is for tensors: leave `isolated` out of the parts")
        return with_messages(given)

    @cached_property
    def form(self) -> tuple[str, bytes]:
        """The tensor that takes the prompt, and its bytes. The nodes judge parts and messages."""
        if self.messages is None:
            if isinstance(self.prompt, list | tuple):
                return "parts", _json("prompt", self.prompt)
            return "prompt", TEXT.read("prompt", self.prompt).encode()
        if self.prompt is not None:
            raise InvalidRequestError("send either prompt or messages, not both")
        if not isinstance(variables := self.chat_template_kwargs, Mapping | None):
            raise InvalidRequestError("chat_template_kwargs must be an object")
        chat = dict(variables or {})
        if self.tools is not None:
            if chat.get("tools") is not None:
                raise InvalidRequestError("send tools once: it is in chat_template_kwargs too")
            chat["tools"] = _tools(self.tools)
        return "messages", _json("messages", chat | {"messages": self.messages})


class Continued(Prompted, kw_only=True):
    """A prompt, and text that is scored after it."""

    boundary: Boundary = "joint"
    add_eos: AddEos = False
    verify: Annotated[
        bool, about("Also score with no part isolated. Ignored unless it is true or false.")
    ] = False


class CacheOptions(TypedDict, total=False):
    """For a caller's type checker, which cannot read keywords off a request's fields."""

    cache: bool
    cache_salt: str


class PromptOptions(CacheOptions, total=False):
    tools: Sequence[Mapping[str, Any]]
    chat_template_kwargs: Mapping[str, Any]
    add_bos: bool


class ContinuedOptions(PromptOptions, total=False):
    boundary: Literal["joint", "separate"]
    add_eos: bool
    verify: bool


def fields_of(request: object) -> Mapping[str, Any]:
    if isinstance(request, msgspec.Raw) and bytes(memoryview(request)[:1]) == b"{":
        return _object_decoder.decode(request)  # Values stay raw, so `key` is echoed exactly.
    if isinstance(request, dict | Mapping):
        return request
    raise InvalidRequestError("not an object")


@lru_cache
def _required(kind: type[Request]) -> list[tuple[str, ...]]:
    own = [(x.name,) for x in msgspec.structs.fields(kind) if x.required]
    return [("prompt", "messages"), *own] if issubclass(kind, Prompted) else [*own]


_Field = tuple[str, Kind, bool]  # The last tells whether null is a fault, and not the default.


@lru_cache
def _plan(
    kind: type[Request], names: tuple[str, ...]
) -> tuple[str | None, list[str], list[str], list[_Field], list[_Field]]:
    """The rows of a file mostly have the same fields: the first that they lack, those that are not
    ours, those that may not be, and those to read first and next."""
    known, required = declared(kind), kind.required()
    missing = next((either[0] for either in required if set(either).isdisjoint(names)), None)
    needed = [name for name in dict.fromkeys(chain(*required)) if name in names]
    optional = [name for name in known if name in names and name not in (*needed, "key")]
    return (
        missing,
        [name for name in names if name not in known],
        [name for name in optional if name in (*_SWITCHES, *_FOR_MESSAGES)],
        [(name, known[name].kind, (name,) in required) for name in needed],
        [(name, known[name].kind, False) for name in optional],
    )


def _read(fields: Iterable[_Field], given: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, kind, is_required in fields:
        if kind is IDS and (ids := long_ids(given[name])):
            values[name] = ids
        elif (value := plain(name, given[name])) is not None or is_required:
            values[name] = value if kind is ANY else kind.read(name, value)
    return values


def _is_data(name: str, given: Mapping[str, Any]) -> bool:
    """A data set's own column, which happens to have an option's name."""
    if name in _SWITCHES:
        return not isinstance(plain(name, given[name]), bool | None)
    return name in _FOR_MESSAGES and plain("messages", given.get("messages")) is None


def _tools(value: object) -> list[dict[str, Any]] | None:
    """Data sets often hold them as JSON text, since their schemas fit no one column type."""
    try:
        tools = msgspec.json.decode(value or "null") if isinstance(value, str) else value
        return None if tools is None else msgspec.convert(tools, list[dict[str, Any]])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise InvalidRequestError(
            f"tools must be a list of objects, each a tool's JSON schema, not {reprlib.repr(value)}"
        ) from None


def _hint(kind: type[Request], missing: str, given: Mapping[str, Any]) -> str:
    if missing.endswith("_ids"):
        return "to score text, use /score/text"
    if f"{missing}_ids" in given and issubclass(kind, Continued):
        return "to score ids, use /score"
    if "requests" in given:
        return 'this should be one request, without {"requests": [...]} around it'
    return f"the fields are {reprlib.repr(list(given))}"


def _json(name: str, value: object) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"{name} cannot be written as JSON: {error}") from None
