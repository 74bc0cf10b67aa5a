"""/score and /score/text"""

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, compress
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
from msgspec import Meta, Struct

from logitree.core.call import Call, Extent, utf8_size
from logitree.core.dialects import with_completion
from logitree.core.errors import InvalidRequestError
from logitree.core.fields import IDS, TEXT, about, plain
from logitree.core.host import Tensors
from logitree.core.offload import while_awaited
from logitree.core.requests import Continued, ContinuedOptions, Count, Request, Text, fields_of
from logitree.core.results import Candidate, Floats, Reply, Result, Verification, alternatives

_Ids = Annotated[Sequence[Count], Meta(min_length=1)]
Temperature = Annotated[float, Meta(gt=0), about("Divides the logits.", flag=True)]
_TopK = Annotated[
    int, Meta(ge=0, le=1024), about("How many alternatives to list at each position.", flag=True)
]
_Entropy = Annotated[bool, about("Also give each position's entropy.", flag=True)]
_Ranks = Annotated[bool, about("Also give each token's rank.", flag=True)]

Continuation = Annotated[
    Text | None,
    about("What is scored. Mind its leading space. By default, the assistant's turns.", flag=True),
]
_Candidates = Annotated[
    Sequence[Sequence[Count]] | None, about("For each scored position, up to 1,024 ids to score.")
]
_OF_WORDS = "word_texts", "word_starts", "word_ends", "word_logprobs"
_OF_POSITIONS = {"entropy": "token_entropy", "ranks": "token_ranks"}  # Inputs have those names.
_OF_TURNS = "turn_sums", "turn_messages", "turn_token_counts"


class IdsRequest(Request, kw_only=True):
    prompt_ids: Annotated[_Ids, about("What the model reads first.")]
    continuation_ids: Annotated[_Ids, about("What is scored.")]
    continuation_mask: Annotated[
        Sequence[Count] | None, about("For each id, 0 to skip it, or N to score it in turn N.")
    ] = None
    prompt_spans: Annotated[
        Sequence[Count] | None, about("For each id read, 0 or the number of its isolated part.")
    ] = None
    prompt_mask: Annotated[Sequence[Count] | None, about("For each id, 0 if it is padding.")] = None
    keep_places: Annotated[
        bool, about("Give a value for each id, which is 0 where `continuation_mask` is.")
    ] = False
    temperature: Temperature = 1.0
    top_k: _TopK = 0
    candidate_ids: _Candidates = None
    entropy: _Entropy = False
    ranks: _Ranks = False

    def __post_init__(self) -> None:
        for name in "prompt_ids", "continuation_ids":
            if not (ids := getattr(self, name)):
                raise InvalidRequestError(f"{name} is empty")
            if not isinstance(ids, array):  # A list takes five times the room.
                setattr(self, name, array("q", ids))
        for side in "prompt", "continuation":
            mask, length = getattr(self, f"{side}_mask"), len(getattr(self, f"{side}_ids"))
            if mask is not None and len(mask) != length:
                raise InvalidRequestError(
                    f"{side}_mask has {len(mask)} numbers, for {length} {side}_ids"
                )
        self.candidate_ids = _read_candidates(self.candidate_ids)
        if len(self.prompt_spans or ()) > len(self.prompt_ids) + length:
            raise InvalidRequestError("prompt_spans has more numbers than there are ids")

    @classmethod
    def standard(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if plain("add_eos", given.get("add_eos")) is True:
            raise InvalidRequestError("add_eos is for text: put its id at the end of the ids")
        for side in "prompt", "continuation":  # In a tensor, they cut the padding off.
            if (length := plain(name := f"{side}_lengths", given.get(name))) is not None:
                ids = plain(f"{side}_ids", given.get(f"{side}_ids"))
                if isinstance(ids, Sequence) and length not in (len(ids), [len(ids)]):
                    raise InvalidRequestError(f"{name} is for tensors: send the ids unpadded")
        return given


class TextRequest(Continued, kw_only=True):
    """Has a prompt and a continuation, or messages with or without one."""

    continuation: Continuation = None
    temperature: Temperature = 1.0
    top_k: _TopK = 0
    candidate_ids: _Candidates = None
    entropy: _Entropy = False
    ranks: _Ranks = False
    words: Annotated[bool, about("Also give each word's place and score.", flag=True)] = False
    word_correction: Annotated[
        bool, about("Give `words`, and count each space towards the word before it.", flag=True)
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.words |= self.word_correction
        self.candidate_ids = _read_candidates(self.candidate_ids)
        check_continuation(self.continuation, self.messages)

    @classmethod
    def required(cls) -> list[tuple[str, ...]]:
        return [("prompt", "messages"), ("continuation", "messages")]

    @classmethod
    def standard(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return super().standard(with_completion(given))


def check_continuation(continuation: str | None, messages: object) -> None:
    if messages is None:
        TEXT.read("continuation", continuation)
    elif continuation == "":  # In a tensor, that stands for none.
        raise InvalidRequestError(
            "continuation is empty: leave it out to score the assistant's turns"
        )


def _read_candidates(given: object) -> list[Sequence[int]] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple):
        raise InvalidRequestError("candidate_ids must have a list of ids for each scored position")
    lists = [IDS.read(f"candidate_ids[{at}]", ids) for at, ids in enumerate(while_awaited(given))]
    for at, ids in enumerate(lists):  # A tensor could not tell these from its padding.
        if not ids or min(ids) < 0:
            has = min(ids) if ids else "none"
            raise InvalidRequestError(
                f"candidate_ids[{at}] must have some ids from 0, and has {has}"
            )
    return [array("q", ids) for ids in lists]


def _widest(request: IdsRequest | TextRequest) -> int:
    return max(request.top_k, 1, *map(len, request.candidate_ids or ()))


class ScoreOptions(ContinuedOptions, total=False):
    continuation_mask: Sequence[int]
    prompt_spans: Sequence[int]
    prompt_mask: Sequence[int]
    keep_places: bool
    candidate_ids: Sequence[Sequence[int]]
    temperature: float
    top_k: int
    entropy: bool
    ranks: bool
    words: bool
    word_correction: bool


class Turn(Struct, frozen=True, kw_only=True):
    message: Annotated[int, about("Its index in `messages`, or its number in `continuation_mask`.")]
    sum: Annotated[float, about("The total of its `logprobs`.")]
    token_count: Annotated[int, about("How many of `tokens` are its own, with its end marker.")]


class Word(Struct, frozen=True, kw_only=True):
    text: Annotated[str, about("Without the white space around it.")]
    start: Annotated[int, about("In characters of the continuation, or of the turns' `tokens`.")]
    end: Annotated[int, about("Just past its last character.")]
    logprob: Annotated[float, about("The total of its tokens, with any correction.")]


class Score(Result, frozen=True, kw_only=True):
    prompt_tokens: Annotated[int, about("How many tokens were read before the scored ones.")]
    continuation_ids: Annotated[list[int], about("The tokens that were scored.")]
    over_ctx: Annotated[bool, about("If true, it does not fit, and has no scores or predictions.")]
    logprobs: Annotated[Floats, about("Each token's natural log-probability.")] = None
    argmax: Annotated[list[int] | None, about("The best id at each position.")] = None
    sum: Annotated[float | None, about("The total of `logprobs`.")] = None
    tokens: Annotated[list[str] | None, about("For text: each scored token's text.")] = None
    argmax_text: Annotated[str | None, about("For text: what `argmax` spells.")] = None
    prompt_overlap: Annotated[
        str | None, about("For text: the end of the prompt that the scored tokens cover.")
    ] = None
    top_logprobs: Annotated[
        list[list[Candidate]] | None, about("With `top_k`: each position's alternatives.")
    ] = None
    isolated: Annotated[bool, about("True if some part attended to itself alone.")] = False
    verification: Annotated[Verification | None, about("With `verify`.")] = None
    turns: Annotated[
        list[Turn] | None, about("For `messages` with no continuation, or a mask: the turns.")
    ] = None
    entropy: Annotated[Floats, about("If asked for: each position's entropy, in nats.")] = None
    ranks: Annotated[list[int] | None, about("If asked for: each token's rank, from 1.")] = None
    words: Annotated[list[Word] | None, about("If asked for: the scored text's words.")] = None
    candidate_logprobs: Annotated[
        list[list[float]] | None, about("With `candidate_ids`: one for each of those.")
    ] = None


class Scores(Reply[Score], frozen=True):
    pass


def parse_either(request: object) -> IdsRequest | TextRequest:
    fields = fields_of(request)
    return IdsRequest.parse(fields) if "prompt_ids" in fields else TextRequest.parse(fields)


R = TypeVar("R", bound=IdsRequest | TextRequest)


class _ScoreCall(Call[R]):
    result, reply = Score, Scores
    outputs: ClassVar[tuple[str, ...]] = "over_ctx", "logprobs", "argmax", "sum"
    top_outputs: tuple[str, ...] = "top_ids", "top_logprobs"

    def inputs(self) -> Tensors:
        tensors, lists = super().inputs(), [x.candidate_ids or () for x in self.requests]
        if any(lists):
            shape = len(lists), max(map(len, lists)), max(map(len, chain(*lists)))
            tensors["candidate_ids"] = padded = np.full(shape, -1, np.int64)
            for row, own in zip(padded, while_awaited(lists), strict=True):
                for place, ids in zip(row, own, strict=False):
                    place[: len(ids)] = ids
        return tensors

    def output_names(self) -> list[str]:
        wants_top = any(request.top_k for request in self.requests)
        asked = [
            output
            for name, output in _OF_POSITIONS.items()
            if any(getattr(request, name) for request in self.requests)
        ]
        asked += ["candidate_logprobs"] * any(request.candidate_ids for request in self.requests)
        return [*super().output_names(), *self.top_outputs * wants_top, *asked]

    def _fields(self, outputs: Tensors, row: int, length: int = 0) -> dict[str, Any]:
        fields = super()._fields(outputs, row, length)
        if fields["over_ctx"]:
            return fields | dict.fromkeys(["logprobs", "argmax", "sum", "argmax_text"])
        if self.requests[row].top_k:
            own = (outputs[name][row, :length] for name in self.top_outputs)
            fields["top_logprobs"] = alternatives(*own)
        if lists := self.requests[row].candidate_ids:
            each = zip(lists, outputs["candidate_logprobs"][row], strict=False)
            fields["candidate_logprobs"] = [values[: len(ids)].tolist() for ids, values in each]
        for name, output in _OF_POSITIONS.items():
            if getattr(self.requests[row], name):
                fields[name] = outputs[output][row, :length].tolist()
        return fields


class IdsCall(_ScoreCall[IdsRequest]):
    """Score ids"""

    path, model, request = "/score", "score_ids", IdsRequest
    example = '{"prompt_ids": [1], "continuation_ids": [2]}'

    @staticmethod
    def extent(request: IdsRequest) -> Extent:
        sizes = len(request.prompt_ids), len(request.continuation_ids)
        return Extent(1, *sizes, _widest(request))

    def output_names(self) -> list[str]:
        has_masks = any(request.continuation_mask for request in self.requests)
        has_spans = any(request.prompt_spans for request in self.requests)
        return [*super().output_names(), *["turn_sums"] * has_masks, *["isolated"] * has_spans]

    def _fields(self, outputs: Tensors, row: int, length: int = 0) -> dict[str, Any]:
        ids, mask = (request := self.requests[row]).continuation_ids, request.continuation_mask
        ids = list(compress(ids, mask) if mask and not request.keep_places else ids)
        fields = super()._fields(outputs, row, len(ids))
        if mask and not fields["over_ctx"]:
            counts = sorted(Counter(filter(None, mask)).items())
            turns = zip(counts, outputs["turn_sums"][row].tolist(), strict=False)
            fields["turns"] = [Turn(message=at, sum=x, token_count=n) for (at, n), x in turns]
        read = sum(request.prompt_mask) if request.prompt_mask else len(request.prompt_ids)
        return fields | {"prompt_tokens": read, "continuation_ids": ids}


class TextCall(_ScoreCall[TextRequest]):
    """Score texts"""

    path, model, request = "/score/text", "score_text", TextRequest
    example = '{"prompt": "The capital of France is", "continuation": " Paris"}'
    outputs = (
        *_ScoreCall.outputs,
        *("prompt_lengths", "continuation_ids", "continuation_lengths"),
        *("tokens", "argmax_text", "prompt_overlap"),
    )
    top_outputs = *_ScoreCall.top_outputs, "top_tokens"

    @staticmethod
    def extent(request: TextRequest) -> Extent:
        prompt, text = request.form[1], request.continuation
        scored = len(prompt) if text is None else utf8_size(text)
        return Extent(1, len(prompt), scored, _widest(request))

    def output_names(self) -> list[str]:
        """Turns come first, so that a dry run too finds a repository that lacks them."""
        has_turns = any(request.continuation is None for request in self.requests)
        has_words = any(request.words for request in self.requests)
        return [*_OF_TURNS * has_turns, *super().output_names(), *_OF_WORDS * has_words]

    def _fields(self, outputs: Tensors, row: int, length: int = 0) -> dict[str, Any]:
        fields = super()._fields(outputs, row, outputs["continuation_lengths"][row, 0])
        if self.requests[row].continuation is None and not fields["over_ctx"]:
            fields["turns"] = _turns(outputs, row)
        if self.requests[row].words and not fields["over_ctx"]:
            fields["words"] = _words(outputs, row)
        return fields | {"prompt_tokens": int(outputs["prompt_lengths"][row, 0])}


def _turns(outputs: Tensors, row: int) -> list[Turn]:
    columns = zip(*(outputs[name][row].tolist() for name in _OF_TURNS), strict=True)
    return [Turn(message=at, sum=total, token_count=n) for total, at, n in columns if at >= 0]


def _words(outputs: Tensors, row: int) -> list[Word]:
    columns = zip(*(outputs[name][row].tolist() for name in _OF_WORDS), strict=True)
    return [
        Word(text=text.decode(), start=start, end=end, logprob=logprob)
        for text, start, end, logprob in while_awaited(list(columns))
        if start >= 0
    ]
