"""`--per token` and `--per word`: a score as a row for each."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Any
from unicodedata import normalize

from msgspec import Struct

from logitree import Candidate, InvalidRequestError, Score


class Position(Struct):
    """The fields that such a row may have."""

    i: int
    position: int
    message: int
    token: str
    token_id: int
    word: str
    start: int
    end: int
    logprob: float
    surprisal: float
    entropy: float
    rank: int
    top_logprobs: list[Candidate]
    over_ctx: bool


def rows(score: Score, per: str, continuation: str | None) -> Iterator[dict[str, Any]]:
    if score.over_ctx:
        return iter([{"over_ctx": True}])
    return _tokens(score) if per == "token" else _words(score, continuation)


def _tokens(score: Score) -> Iterator[dict[str, Any]]:
    messages = _messages(score)
    for at, logprob in enumerate(score.logprobs or ()):
        yield {
            "position": at,
            "message": _at(messages, at),
            "token": _at(score.tokens, at),
            "token_id": score.continuation_ids[at],
            **_figures(score, logprob, at),
            "top_logprobs": _at(score.top_logprobs, at),
        }


def _words(score: Score, continuation: str | None) -> Iterator[dict[str, Any]]:
    """A word has the entropy and the rank of its first token, where nothing of it is known yet."""
    messages = _messages(score)
    is_needed = messages or score.entropy or score.ranks
    firsts = _first_tokens(score, continuation) if is_needed else None
    for at, word in enumerate(score.words or ()):
        first = firsts[at] if firsts else 0
        place = {"position": at, "message": _at(messages, first)}
        own = {"word": word.text, "start": word.start, "end": word.end}
        yield place | own | _figures(score, word.logprob, first)


def _first_tokens(score: Score, continuation: str | None) -> list[int]:
    """Each word's is the one after the token in which the word before it ends."""
    lengths = map(len, score.tokens or ())
    _, *token_ends = accumulate(lengths, initial=-len(score.prompt_overlap or ""))
    word_ends = [word.end for word in score.words or ()]
    if continuation is not None and len(continuation) != token_ends[-1]:
        pieces = map(slice, [0, *word_ends], [*word_ends, None])
        *word_ends, whole = accumulate(len(normalize("NFC", continuation[x])) for x in pieces)
        if whole != token_ends[-1]:
            raise InvalidRequestError(
                "the tokenizer changes this text's length, so its words cannot be given their "
                "tokens' entropy or rank: leave those out, or pass --per token"
            )
    return [0, *(bisect_left(token_ends, end) + 1 for end in word_ends[:-1])]


def _figures(score: Score, logprob: float, token: int) -> dict[str, Any]:
    return {
        "logprob": logprob,
        "surprisal": -logprob / math.log(2),
        "entropy": _at(score.entropy, token),
        "rank": _at(score.ranks, token),
    }


def _messages(score: Score) -> list[int]:
    """A mask's turns may take turns, so only a chat's say which each token is in."""
    turns = score.turns if score.tokens and score.turns else ()
    return [turn.message for turn in turns for _ in range(turn.token_count)]


def _at(values: list[Any] | None, index: int) -> Any:
    return values[index] if values else None
