"""The scorer node: applies the rules to row summaries, or to raw logits."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from logitree_nodes.runtime import same_build
from logitree_nodes.runtime.arrays import Doubles, Floats, Ints
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Request, Setup, Tensors
from logitree_nodes.runtime.turns import STEP_CELLS, Steps, TakingTurns, full
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.summary import (
    CANDIDATES,
    EXTRAS,
    MOMENT,
    RANK,
    START_SUM,
    SUMMARY_NAMES,
    Summary,
    summarise,
)
from logitree_nodes.tensors.candidates import read_candidates
from logitree_nodes.tensors.pairs import PaddedPairs, Terms
from logitree_nodes.tensors.rows import blocks, column, naming_request, pad_numbers, to_column

_OF_EACH_ID: tuple[str, ...] = (
    "logprobs",
    "top_logprobs",
    "predicted_ids",
    "token_entropy",
    "token_ranks",
    "shares",
)
_OF_EACH_ID += ("candidate_logprobs",)


class Scorer(TakingTurns):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._card = Card.read(setup.path("model_dir"))

    def work(self, request: Request) -> Steps[Tensors]:
        same_build.check(self._card.fingerprint, inputs := request.inputs)
        logits = inputs.get("logits")
        vocabulary = self._card.vocabulary if logits is None else logits.shape[2]
        pairs = PaddedPairs.to_score(inputs)
        starts = cache(partial(self._card.word_marks, vocabulary))
        terms = yield from pairs.checked(self._card, vocabulary)
        top, has_extras = max(x.top for x in terms), any(x.options.has_extras for x in terms)
        candidates = yield from read_candidates(inputs, pairs, vocabulary)
        listed = 0 if candidates is None else candidates.shape[2]
        if logits is None:
            summary = _read_summary(inputs, pairs.shape, top, has_extras, listed)
        elif any(name in inputs for name in SUMMARY_NAMES):
            raise InputError("send logits or a row summary, not both")
        else:
            summary = yield from Summary.blank_in_steps(pairs.shape, top, has_extras, listed)
            yield from _reduce(logits, pairs, terms, starts, candidates, summary)
        outputs = yield from self._score(terms, pairs.lengths("continuation"), summary)
        outputs |= yield from self._extras(pairs, terms, summary, starts, outputs["logprobs"])
        outputs["candidate_logprobs"] = yield from _of_candidates(candidates, terms, summary)
        outputs["turn_sums"] = outputs["sum"]
        in_place = column(inputs, "keep_places", False, len(terms))
        if pairs.masks or any(in_place) or pairs.is_empty.any():
            outputs |= yield from _scored_alone(outputs, pairs, in_place)
        words = yield from _word_logprobs(inputs.get("token_words"), outputs.pop("shares"))
        predicted = outputs["predicted_ids"]
        best = {"argmax": predicted[:, :, 0], "top_ids": predicted[:, :, 1:]}
        return outputs | best | {"word_logprobs": words}

    def _extras(
        self,
        pairs: PaddedPairs,
        terms: list[Terms],
        summary: Summary,
        starts: Callable[[], Floats],
        logprobs: Doubles,
    ) -> Steps[Tensors]:
        """A token's share is what it adds to its word."""
        shape = len(terms), 0 if summary.row_extras is None else pairs.shape[1]
        entropy = yield from full(shape, np.nan, np.float64)
        ranks, shares = (yield from full(shape, -1, np.int64)), logprobs
        if summary.row_extras is not None:
            shares, start_ids = logprobs.copy(), (self._card.bos_id, self._card.eos_id)
            for row, ((prompt, ids), own) in enumerate(zip(pairs, terms, strict=True)):
                at = row, slice(len(ids))
                extras, sums = summary.row_extras[at], summary.row_exp_sum[at]
                if own.scored and own.options.entropy:
                    entropy[at] = rules.entropy(sums, extras[:, MOMENT])
                if own.scored and own.options.ranks:
                    ranks[at] = np.nan_to_num(extras[:, RANK], nan=-1)
                if own.scored and own.options.word_correction:
                    odds, first = (
                        extras[:, START_SUM] / sums,
                        len(prompt) == 1 and prompt[0] in start_ids,
                    )
                    shares[at] = rules.corrected(logprobs[at], starts()[ids] > 0, odds, first)
                yield
        return {"token_entropy": entropy, "token_ranks": ranks, "shares": shares}

    def _score(self, terms: list[Terms], lengths: Ints, summaries: Summary) -> Steps[Tensors]:
        shape, widest = summaries.row_max.shape, max(own.options.top_k for own in terms)
        logprobs = yield from full(shape, np.nan, np.float64)
        top_logprobs = yield from full((*shape, widest), np.nan, np.float64)
        predicted = yield from full((*shape, 1 + widest), -1, np.int64)
        sums, flat = np.full((len(terms), 1), np.nan), summaries.flat()
        ids, width = predicted.reshape(-1, 1 + widest), flat.top_ids.shape[1]
        for options, rows in _alike(terms, shape[1] * width):
            all_places = _places(rows * shape[1], lengths[rows])
            for at in _pieces(len(all_places), width):
                places, top_k = all_places[at], options.top_k
                scores = _logprobs(summary := flat.take(places), options)
                logprobs.reshape(-1)[places] = scores[:, 0]
                ids[places, 0] = rules.argmax(summary, self._card.banned_ids)
                if top_k:
                    top_logprobs.reshape(-1, widest)[places, :top_k] = scores[:, 1:]
                    ids[places, 1 : 1 + top_k] = summary.top_ids[:, :top_k]
                yield
            totals = rules.running_totals(logprobs[rows, : lengths[rows].max()])
            sums[rows, 0] = totals[np.arange(len(rows)), lengths[rows] - 1]
        return {
            "logprobs": logprobs,
            "sum": sums,
            "over_ctx": to_column([own.over_ctx for own in terms], bool),
            "top_logprobs": top_logprobs,
            "predicted_ids": predicted,
        }


def _scored_alone(outputs: Tensors, pairs: PaddedPairs, in_place: list[bool]) -> Steps[Tensors]:
    """Closes the gaps that the ids which are only read have left, and adds up what remains.

    A row that is `in_place` keeps them, as zeros that a trainer can multiply by its mask.
    """
    shape = pairs.shape if any(in_place) else (yield from pairs.scored_shape())
    found, turns = {}, []
    for name in _OF_EACH_ID:
        if not (whole := outputs[name]).shape[1]:
            continue
        blank = np.nan if whole.dtype.kind == "f" else -1
        found[name] = yield from full((*shape, *whole.shape[2:]), blank, whole.dtype.type)
    sums = np.full((shape[0], 1), np.nan)
    for row, (_, continuation) in enumerate(pairs):
        kept = np.flatnonzero(mask := pairs.masks.of(row, len(continuation)) * ~pairs.is_empty[row])
        for name, array in found.items():
            if stays := in_place[row] and name != "shares":
                array[row] = 0 if array.dtype.kind == "f" else -1
            array[row, kept if stays else slice(len(kept))] = outputs[name][row, kept]
        logprobs = outputs["logprobs"][row, kept]
        sums[row] = rules.total(logprobs) if len(kept) else 0
        turns.append(rules.totals_by(mask[kept], logprobs))
        yield
    return found | {"sum": sums, "turn_sums": pad_numbers(turns)}


def _of_candidates(candidates: Ints | None, terms: list[Terms], summary: Summary) -> Steps[Doubles]:
    if candidates is None or summary.row_extras is None:
        return np.empty((*summary.row_max.shape, 0))
    found = yield from full(candidates.shape, np.nan, np.float64)
    for row in np.flatnonzero([own.scored for own in terms]).tolist():
        maximum, exp_sum = summary.row_max[row, :, None], summary.row_exp_sum[row, :, None]
        logits = np.where(candidates[row] < 0, np.nan, summary.row_extras[row, :, CANDIDATES])
        found[row] = rules.logprobs(logits, maximum.astype(float), exp_sum, terms[row].options)
        yield
    return found


def _word_logprobs(token_words: Ints | None, shares: Doubles) -> Steps[Doubles]:
    if token_words is None or token_words.max(initial=-1) < 0:
        return np.full((len(shares), 1), np.nan)
    if (width := token_words.shape[1]) > shares.shape[1]:
        raise InputError(f"token_words has {width} columns, for {shares.shape[1]} scored ids")
    totals = []
    for numbers, own in zip(token_words, shares, strict=True):
        totals.append(rules.totals_by(numbers, own[:width]))
        yield
    return pad_numbers(totals)


def _alike(terms: list[Terms], width: int) -> Iterator[tuple[rules.RowOptions, Ints]]:
    """Scored rows that have the same options, a step's worth at a time."""
    for block in blocks(len(terms), width):
        rows_with = defaultdict[rules.RowOptions, list[int]](list)
        for row, own in enumerate(terms[block], block.start):
            if own.scored:
                rows_with[own.options].append(row)
        for options, rows in rows_with.items():
            yield options, np.array(rows)


def _places(starts: Ints, lengths: Ints) -> Ints:
    """The ranges that have these starts and lengths, one after another."""
    ends = lengths.cumsum()
    return np.asarray((starts - ends + lengths).repeat(lengths) + np.arange(ends[-1]))


def _pieces(length: int, width: int) -> list[slice]:
    size = max(STEP_CELLS // width, 1)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _logprobs(summary: Summary, options: rules.RowOptions) -> Doubles:
    """The target first, then the top few: [entries, 1 + top_k]."""
    logits = np.hstack([summary.target_logits[:, None], summary.top_logits[:, : options.top_k]])
    maximum, exp_sum = summary.row_max[:, None].astype(np.float64), summary.row_exp_sum[:, None]
    return rules.logprobs(logits.astype(np.float64), maximum, exp_sum, options)


def _read_summary(
    inputs: Tensors, shape: tuple[int, ...], top: int, has_extras: bool, candidates: int
) -> Summary:
    for name in SUMMARY_NAMES:
        if name not in inputs:
            raise InputError(f"send logits, or a whole row summary: {name} is missing")
        if inputs[name].shape[:2] != shape:
            raise InputError(f"{name} must have one entry per continuation id, {list(shape)}")
    summary = Summary(*(inputs[name] for name in SUMMARY_NAMES))
    if summary.top_ids.shape != summary.top_logits.shape or summary.top_ids.shape[2] < top:
        raise InputError(f"top_ids and top_logits must have the same width, at least {top}")
    if not (has_extras or candidates):
        return summary
    if np.shape(inputs.get("row_extras", ())) != (*shape, len(EXTRAS) + candidates):
        raise InputError("send row_extras too, from a logits node that was given the same options")
    return replace(summary, row_extras=inputs["row_extras"])


def _reduce(
    logits: Floats,
    pairs: PaddedPairs,
    terms: list[Terms],
    starts: Callable[[], Floats],
    candidates: Ints | None,
    into: Summary,
) -> Steps[None]:
    for row, (prompt, continuation) in enumerate(pairs):
        if not (own := terms[row]).scored:
            continue
        positions = len(prompt) - 1 + np.arange(len(continuation))
        with naming_request(row):
            extras = own.options.extras(starts)
            if positions[-1] >= logits.shape[1]:
                raise InputError(f"logits has {logits.shape[1]} rows, not {positions[-1] + 1}")
        for at in _pieces(len(continuation), logits.shape[2]):
            more = None if candidates is None else candidates[row, at].clip(0)
            entries = own.options.entries(positions[at], continuation[at], own.top, extras, more)
            into[row].put(at, summarise(logits[row], entries), own.top)
            yield
