"""From the tensors of a call to the logits node to its sequences, and from those to its outputs."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import groupby, repeat
from typing import NamedTuple

import numpy as np

from logitree_nodes.engine.radix_tree import ID_BYTES, Scope
from logitree_nodes.engine.sequence import HiddenRows, Question, Seq
from logitree_nodes.runtime.arrays import Bools, Floats, Ints
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Request, Tensors
from logitree_nodes.runtime.turns import Steps, full
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.forks import Ending, endings
from logitree_nodes.scoring.summary import Summary
from logitree_nodes.tensors.candidates import read_candidates
from logitree_nodes.tensors.pairs import PaddedPairs, Terms
from logitree_nodes.tensors.rows import (
    as_ids,
    check_cells,
    column,
    naming_request,
    read_mask,
    read_spans,
    to_column,
)

_MOST_ALIKE = 64  # Rows of one sequence. A pass takes a position for all of them, or for none.


class Call(NamedTuple):
    seqs: list[Seq]
    rows: list[int]  # Of each sequence. Its tokens count for that one, which is its first.
    requested: Ints  # By row.
    results: Steps[Tensors]  # To be run once all the sequences are done.

    def counts(self) -> Tensors:
        computed, isolated = [0] * len(self.requested), [False] * len(self.requested)
        for row, seq in zip(self.rows, self.seqs, strict=True):
            computed[row] += seq.tokens_computed
            isolated[row] = seq.spans is not None
        return {
            "isolated": to_column(isolated, bool),
            "tokens_requested": self.requested[:, None],
            "tokens_computed": to_column(computed, np.int64),
        }


def of_pairs(inputs: Tensors, card: Card) -> Steps[Call]:
    """Neighbouring rows that feed the same ids, as one-token choices do, are one sequence."""
    pairs = PaddedPairs.to_score(inputs)
    terms = yield from pairs.checked(card, card.vocabulary)
    kinds, (count, width) = set(terms), pairs.shape
    top, has_extras = max(x.top for x in kinds), any(x.options.has_extras for x in kinds)
    candidates = yield from read_candidates(inputs, pairs, card.vocabulary)
    listed = 0 if candidates is None else candidates.shape[2]
    summary = yield from Summary.blank_in_steps(pairs.shape, top, has_extras, listed)
    candidates = None if candidates is None else candidates.clip(0).reshape(-1, listed)
    shared = as_ids(inputs["continuation_ids"]).reshape(-1), (yield from _wanted(pairs, terms))
    questions: dict[Terms, Question | HiddenRows]
    if gives_hidden := "give_hidden" in inputs and inputs["give_hidden"].any():
        hidden, receiver = yield from _hidden(pairs, shared[1], card)
        questions = dict.fromkeys(kinds, receiver)
    else:
        questions = {x: _question(x, *shared, summary.flat(), candidates, card) for x in kinds}
    lengths, leases = pairs.lengths("continuation"), _leases(inputs, count)
    is_scored = np.array([own.scored for own in terms])
    read, fed = pairs.lengths("prompt") * is_scored, rules.fed_of(lengths) * is_scored
    ids = pairs.packed("prompt", read), pairs.packed("continuation", fed)
    has_spans = "prompt_spans" in inputs and bool(inputs["prompt_spans"].any())
    seqs, rows, before = list[Seq](), list[int](), None
    each = zip(*ids, _scopes(inputs, leases), terms, leases, strict=True)
    for row, now in enumerate(each):
        prompt, rest, scope, own, lease = now
        if not own.scored:
            continue
        if now == before and not has_spans and len(seqs[-1].places) < _MOST_ALIKE:
            seqs[-1].places.append(row * width)
            continue
        size = len(rest) // ID_BYTES + 1
        seq = Seq(prompt, rest, scope, questions[own], size, [row * width], lease=lease)
        if has_spans:  # They reach into the continuation only beside a mask.
            is_masked = pairs.masks and not pairs.masks.of(row, size).all()
            spanned = seq.length if is_masked else len(prompt) // ID_BYTES
            _isolate(seq, inputs, "prompt_spans", row, spanned, card)
        seqs.append(_offset(seq, card))
        rows.append(row)
        before = now
        yield
    ends = list[Ending]()
    if not gives_hidden and "choice_set" in inputs and inputs["choice_set"].any():
        sets = (inputs["choice_set"][:, 0] * is_scored).tolist()
        ends = yield from endings(sets, [continuation for _, continuation in pairs])
        of_row = {place // width: seq for seq in seqs for place in seq.places}
        for end in ends:
            seq = of_row[end.row]
            rest = seq.rest[: end.place * ID_BYTES]
            seqs.append(Seq(seq.prompt, rest, seq.scope, end, 1, [0], seq.spans, seq.rotary))
            rows.append(end.row)
            yield

    def results() -> Steps[Tensors]:
        for end in ends:
            end.write(summary)
            yield
        return {"hidden": hidden} if gives_hidden else summary.tensors()

    return Call(seqs, rows, as_ids(read + fed), results())


def of_ids(request: Request, card: Card) -> Steps[Call]:
    """Masked ids are left out, so padding may be on either side. Their rows are NaN."""
    inputs, mask, whole = request.inputs, read_mask(request.inputs), request.wants("logits")
    shape = len(mask), mask.shape[1] if whole else 1, card.vocabulary
    check_cells("logits" if whole else "last_logits", *shape)
    leases = _leases(inputs, len(mask))
    logits, seqs = (yield from full(shape, np.nan, np.float32)), []
    for row, scope in enumerate(_scopes(inputs, leases)):
        with naming_request(row):
            ids = _fed(as_ids(inputs["input_ids"][row, mask[row]]), card)
        output = logits[row, : len(ids)]
        seq = Seq(ids.tobytes(), b"", scope, output, len(output), [0], lease=leases[row])
        _isolate(seq, inputs, "input_spans", row, len(ids), card)
        seqs.append(_offset(seq, card))
        yield

    def results() -> Steps[Tensors]:
        if not whole:
            return {"last_logits": logits}
        last = np.empty_like(logits[:, :1])
        for row, places in enumerate(map(np.flatnonzero, mask)):
            last[row] = logits[row, seqs[row].length - 1]
            if len(places) and places[-1] >= len(places):
                logits[row, places] = logits[row, : len(places)].copy()
                logits[row, ~mask[row]] = np.nan
            yield
        return {"logits": logits, "last_logits": last}

    return Call(seqs, [*range(len(seqs))], np.array([seq.length for seq in seqs]), results())


def _question(
    terms: Terms,
    targets: Ints,
    wanted: Bools | None,
    summaries: Summary,
    candidates: Ints | None,
    card: Card,
) -> Question:
    if terms.options.has_extras:
        card.check_extras()
    extras = terms.options.extras(lambda: card.word_marks(card.vocabulary))
    return Question(targets, wanted, summaries, terms.options, terms.top, extras, candidates)


def _hidden(
    pairs: PaddedPairs, wanted: Bools | None, card: Card
) -> Steps[tuple[Floats, HiddenRows]]:
    """[B, scored ids, hidden size], and what fills it."""
    card.check_hidden()
    is_read = np.ones(pairs.shape, bool) if wanted is None else wanted.reshape(pairs.shape)
    width = int((numbers := is_read.cumsum(axis=1)).max())
    check_cells("hidden", *(shape := (len(numbers), width, card.hidden_size)))
    hidden = yield from full(shape, np.nan, np.float32)
    places = (numbers - 1 + width * np.arange(len(numbers))[:, None]).reshape(-1)
    return hidden, HiddenRows(wanted, hidden.reshape(-1, card.hidden_size), places)


def _wanted(pairs: PaddedPairs, terms: Sequence[Terms]) -> Steps[Bools | None]:
    """The continuation ids whose rows go through the head, unless all do."""
    if not pairs.masks:
        return None
    wanted = np.zeros(pairs.shape, bool)
    for row, length in enumerate(pairs.lengths("continuation").tolist()):
        wanted[row, :length] = scored = pairs.masks.of(row, length) > 0
        if terms[row].options.word_correction:  # It reads the row after a word's last token too.
            wanted[row, 1:length] |= scored[:-1]
        yield
    return wanted.reshape(-1)


def _offset(seq: Seq, card: Card) -> Seq:
    if offset := card.offset(seq.length):
        seq.scope = seq.scope._replace(offset=offset)
    return seq


def _isolate(seq: Seq, inputs: Tensors, name: str, row: int, length: int, card: Card) -> None:
    with naming_request(row):
        if (spans := read_spans(inputs, name, row, length)) is not None:
            card.check_isolation()
            seq.spans, seq.rotary = spans, card.rotary


def _fed(ids: Ints, card: Card) -> Ints:
    rules.check_input("input_ids", ids, card)
    if len(ids):
        return ids
    if card.start_id is None:
        raise InputError("all of input_ids is masked, and this model has no BOS or EOS")
    return np.array([card.start_id], np.int64)


def _leases(inputs: Tensors, rows: int) -> list[bytes]:
    return [name and _digest(name) for name in column(inputs, "lease", b"", rows)]


def _scopes(inputs: Tensors, leases: list[bytes]) -> Iterator[Scope]:
    """Rows that opt out of the cache share only within their call, or else their lease."""
    call, rows = object(), len(leases)
    options = column(inputs, "cache", True, rows), column(inputs, "cache_salt", b"", rows), leases
    for (cache, salt, lease), alike in groupby(zip(*options, strict=True)):
        yield from repeat(Scope(_digest(salt), None if cache else lease or call), len([*alike]))


def _digest(name: bytes) -> bytes:
    """A name that is kept may be of any size."""
    return sha256(name).digest()
