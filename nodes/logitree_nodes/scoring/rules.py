"""The scoring rules, numbered as in docs/scoring.md. Rules 6 and 8 concern JSON alone."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Bools, Doubles, Floats, Ints
from logitree_nodes.runtime.card import Card, StateTokens
from logitree_nodes.runtime.node import InputError
from logitree_nodes.scoring import portable_math
from logitree_nodes.scoring.summary import NO_EXTRAS, Entries, Extras, Summary

BANNED_NAMES = ("<unk>", "<s>", "</s>", "<pad>")
MAX_TOP_K = 1024


class RowOptions(NamedTuple):
    """Each is an optional [B,1] tensor. tools/write_options.py puts them in the configs."""

    temperature: float = 1.0
    top_k: int = 0
    dry_run: bool = False
    entropy: bool = False
    ranks: bool = False
    word_correction: bool = False

    def check(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise InputError(f"temperature must be finite and above 0, not {self.temperature}")
        if not 0 <= self.top_k <= MAX_TOP_K:
            raise InputError(f"top_k must be from 0 to {MAX_TOP_K}, not {self.top_k}")

    @property
    def has_extras(self) -> bool:
        return self.entropy or self.ranks or self.word_correction

    def extras(self, word_starts: Callable[[], Floats]) -> Extras:
        if not self.has_extras:
            return NO_EXTRAS
        return Extras(self.entropy, self.ranks, word_starts() if self.word_correction else None)

    def entries(
        self,
        rows: Ints,
        targets: Ints,
        top: int,
        extras: Extras = NO_EXTRAS,
        candidates: Ints | None = None,
    ) -> Entries:
        """What these options ask of the reducer."""
        temperatures, tops = np.full(len(rows), self.temperature), np.full(len(rows), top)
        return Entries(rows, targets, temperatures, tops, extras, candidates)


def fed_of(continuation_lengths: Ints) -> Ints:
    """Rule 1: how many of its ids a pass reads after the prompt. Each id has a row to score it."""
    return continuation_lengths - 1


def logprobs(logits: Doubles, maximum: Doubles, exp_sum: Doubles, options: RowOptions) -> Doubles:
    """Rule 2: the log-softmax of some logits of a row, in float64."""
    with np.errstate(all="ignore"):
        return (logits - maximum) / options.temperature - portable_math.log(exp_sum)


def entropy(exp_sum: Doubles, moment: Doubles) -> Doubles:
    """Of the distribution that rule 2 reads, in nats."""
    with np.errstate(all="ignore"):
        return portable_math.log(exp_sum) - moment / exp_sum


def corrected(logprobs: Doubles, starts_word: Bools, start_odds: Doubles, first: bool) -> Doubles:
    """Pimentel and Meister (2024): a space tells that a word has ended, so the probability that
    one comes belongs to the word before it. `first` if no word stands before these tokens."""
    moved = np.where(starts_word, portable_math.log(start_odds), 0)
    moved[0] = 0 if first else moved[0]
    with np.errstate(all="ignore"):
        return np.asarray(logprobs - moved + np.append(moved[1:], 0))


def argmax(summary: Summary, banned_ids: Sequence[int]) -> Ints:
    """Rule 3: the best id of each row that is not banned. The top ids put the lowest tie first."""
    if not banned_ids:
        return summary.top_ids[:, 0]
    allowed = np.ones(summary.top_ids.shape, dtype=bool)
    for banned in banned_ids:
        allowed &= summary.top_ids != banned
    best: Ints = summary.top_ids[np.arange(len(allowed)), allowed.argmax(axis=1)]
    return np.where(allowed.any(axis=1), best, -1)


def total(logprobs: Doubles) -> float:
    return float(running_totals(logprobs)[-1])


def running_totals(logprobs: Doubles) -> Doubles:
    """Rule 4: strictly left to right, which neither `np.sum` nor Python's `sum` is."""
    with np.errstate(all="ignore"):
        return np.add.accumulate(logprobs, axis=-1)


def totals_by(numbers: Ints, logprobs: Doubles) -> Doubles:
    """Rule 4 for each turn or word, in the order of their numbers. Below 0 is none."""
    groups = np.unique(numbers[numbers >= 0], return_inverse=True)[1]
    return np.asarray(np.bincount(groups, logprobs[numbers >= 0]), float)


def fits(prompt_length: int, continuation_length: int, context: int) -> bool:
    """Rule 5: the last id is never fed, so it needs no position."""
    return prompt_length + continuation_length <= context + 1


def check(prompt: Ints, continuation: Ints, vocabulary: int, state: StateTokens | None) -> None:
    """Rule 7: raise for the first thing that is wrong with a request's ids."""
    for name, ids in ("prompt_ids", prompt), ("continuation_ids", continuation):
        if not len(ids):
            raise InputError(f"{name} is empty")
    check_range("prompt_ids", prompt, vocabulary + (state.count if state else 0))
    check_range("continuation_ids", continuation, vocabulary)
    if state:
        _check_state_blocks(np.concatenate([prompt, continuation]), vocabulary, state)


def are_plain(prompt: Ints, continuations: Sequence[Ints], card: Card) -> bool:
    """Rule 7, at a glance, for ids that a tokenizer gave: if so, `check` would pass them all."""
    largest = np.concatenate([prompt, *continuations]).view(np.uint64).max()  # Or one below 0.
    return bool(largest < card.vocabulary) and not card.state_tokens


def check_input(name: str, ids: Ints, card: Card) -> None:
    """Rules 5, 7 and 9, for ids that are only fed. Here too many is an error."""
    if len(ids) > card.context:
        raise InputError(f"{name} has {len(ids)} tokens, and the model takes {card.context}")
    check_range(name, ids, card.embeddings)
    if state := card.state_tokens:
        _check_state_blocks(ids, card.vocabulary, state)


def check_range(name: str, ids: Ints, limit: int) -> None:
    if (outside := (ids < 0) | (ids >= limit)).any():
        at = outside.argmax()
        raise InputError(f"{name}[{at}] is {ids[at]}, outside [0, {limit})")


def _check_state_blocks(ids: Ints, vocabulary: int, state: StateTokens) -> None:
    """Rule 9: state ids stand as one whole block, right after the end token that closes a reply."""
    block = list(range(vocabulary, vocabulary + state.count))
    in_turn = in_reply = False
    block_start = block_end = 0  # Where the latest closing allows a block.
    marks = ids >= vocabulary
    for marker in state.end_id, state.user_id, state.assistant_id:
        marks |= ids == marker
    for at, token in zip(np.flatnonzero(marks).tolist(), ids[marks].tolist(), strict=True):
        if token >= vocabulary:
            if not block_start <= at < block_end or ids[block_start] < vocabulary:
                raise InputError(f"the state id at position {at} does not follow a closed reply")
            if at == block_start and ids[at:block_end].tolist() != block:
                raise InputError(
                    f"the state block at position {at} is not the ids "
                    f"{block[0]} to {block[-1]} in order"
                )
        elif token == state.end_id:
            if in_reply:
                block_start, block_end = at + 1, at + 1 + state.count
            in_turn = in_reply = False
        elif token == state.user_id:
            in_turn, in_reply = True, False
        elif token == state.assistant_id and in_turn:
            in_reply = True
