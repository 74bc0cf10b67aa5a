"""The tokenizer node: from pairs of texts to pairs of id lists, or from texts to padded ids."""

from functools import cache
from pathlib import Path

from logitree_nodes.runtime import same_build
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Request, Setup, Tensors
from logitree_nodes.runtime.turns import Steps, TakingTurns
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import (
    columns,
    decode_text,
    naming_request,
    pad,
    pad_side,
    pad_with,
    require,
    to_column,
)
from logitree_nodes.text.boundary import PairEncoder, encoding_options
from logitree_nodes.text.dry_runs import DryRuns
from logitree_nodes.text.prompts import PromptReader
from logitree_nodes.text.scored import Scored, TurnEncoder
from logitree_nodes.text.whole_texts import TextsToIds, stands_alone
from logitree_nodes.text.word_cache import Neighbours
from logitree_nodes.text.words import NO_WORDS, Words, find_words


class Tokenizer(TakingTurns):
    stateless = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._encode = None if stands_alone(setup) else _Pairs(setup.path("model_dir"))
        self._texts_to_ids = TextsToIds(setup)
        self._dry_runs = DryRuns()
        self._fingerprint = self._encode.fingerprint if self._encode else ""

    def work(self, request: Request) -> Steps[Tensors]:
        inputs = request.inputs
        if "texts" in inputs or "strings" in inputs:
            outputs = yield from self._texts_to_ids(inputs)
            if request.wants("prompt_ids"):  # It named no output, and may feed all to an export.
                return outputs
        elif self._encode:
            outputs = yield from self._dry_runs.recall(inputs, self._encode(inputs))
        else:
            raise InputError("this tokenizer has no built model, so it takes texts or strings only")
        return outputs | same_build.mark(self._fingerprint, len(next(iter(outputs.values()))))


class _Pairs:
    def __init__(self, folder: Path) -> None:
        card, self._encoder = Card.read(folder), PairEncoder.load(folder)
        self.fingerprint = card.fingerprint
        self._prompts, self._turns = PromptReader(card), TurnEncoder(self._encoder, card)
        self._any_start = cache(lambda: int(card.word_marks(card.vocabulary).argmax()))

    def __call__(self, inputs: Tensors) -> Steps[Tensors]:
        if "messages" not in inputs:
            require(inputs, "continuation")
        rows, words, count = [], [], len(next(iter(inputs.values())))
        among = Neighbours(self._encoder.words)
        asked = columns(inputs, count, words=False, word_correction=False)
        for row, (wants_words, corrects) in enumerate(asked):
            with naming_request(row):
                scored = yield from self._row(inputs, row, among)
                rows.append(self._to_correct(scored) if corrects else scored)
            wanted = wants_words or corrects
            words.append(
                (yield from find_words(scored, self._turns.marker_ids)) if wanted else NO_WORDS
            )
        return _tensors(rows) | _word_tensors(words)

    def _to_correct(self, scored: Scored) -> Scored:
        """The last word ends as if another followed, unless an end marker has ended it."""
        any_start = self._any_start()
        return scored if scored.is_chat else scored.followed_by(any_start)

    def _row(self, inputs: Tensors, row: int, among: Neighbours) -> Steps[Scored]:
        options = encoding_options(inputs, row)
        raw = inputs["continuation"][row, 0] if "continuation" in inputs else b""
        if not raw and "messages" in inputs and inputs["messages"][row, 0]:
            parts, stretches, is_last = yield from self._prompts.turns(inputs, row)
            to_the_end = options["add_eos"] and is_last
            return (yield from self._turns.encode(parts, stretches, options["add_bos"], to_the_end))
        text = decode_text(raw, "continuation")
        parts = yield from self._prompts.row(inputs, row)
        split = yield from self._encoder.encode(parts, [text], **options, among=among)
        return Scored.of(split, text)


def _tensors(rows: list[Scored]) -> Tensors:
    outputs = PaddedPairs.write((row.prompt, row.continuation) for row in rows)
    scored = outputs
    if any(len(row.mask) for row in rows):
        scored = pad_side("continuation", [row.ids for row in rows])
    messages, counts = zip(*(row.turns for row in rows), strict=True)
    return outputs | {
        "prompt_spans": pad([row.spans for row in rows], 0),
        "continuation_mask": pad([row.mask for row in rows], 1),
        "prompt_overlap": to_column([row.overlap.encode() for row in rows], object),
        "scored_text": to_column([row.text.encode() for row in rows], object),
        "token_ends": pad([row.ends for row in rows]),
        "turn_messages": pad(messages),
        "turn_token_counts": pad(counts),
        # Second names, for an ensemble that both uses these and returns them.
        "prompt_lengths_copy": outputs["prompt_lengths"],
        "continuation_ids_copy": scored["continuation_ids"],
        "continuation_lengths_copy": scored["continuation_lengths"],
    }


def _word_tensors(rows: list[Words]) -> Tensors:
    texts, starts, ends, numbers = zip(*rows, strict=True)
    return {
        "word_texts": pad_with(texts, b"", object),
        "word_starts": pad(starts),
        "word_ends": pad(ends),
        "token_words": pad(numbers),
    }
