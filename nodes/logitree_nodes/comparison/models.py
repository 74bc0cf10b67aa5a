"""The two language models of a divergence, as their nodes' folders describe them."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from logitree_nodes.backends.selection import device_again
from logitree_nodes.runtime import same_build
from logitree_nodes.runtime.card import CARD_FILE, Card
from logitree_nodes.runtime.disk import reading, stamp
from logitree_nodes.runtime.node import InputError, Setup
from logitree_nodes.text.boundary import PairEncoder

if TYPE_CHECKING:
    from logitree_nodes.backends.projections import Projections


class Served(NamedTuple):
    """Two are equal while a model's build stays the same."""

    logits_model: str
    build: Path
    tokenizer: Path
    card_stamp: tuple[int, ...]

    @staticmethod
    def find(setup: Setup, logits_model: str, tokenizer_model: str) -> "Served":
        logits, tokenizer = map(setup.of_node, (logits_model, tokenizer_model))
        if not (logits and tokenizer):
            name = logits_model.rpartition(".")[0][:100]
            raise InputError(f"no language model is loaded under the name {name!r}")
        with reading(card := logits.path("model_dir") / CARD_FILE):
            return Served(logits_model, card.parent, tokenizer.path("model_dir"), stamp(card))


class Couple:
    """Both are projected where the first one runs."""

    def __init__(self, ours: Served, theirs: Served, logits: Setup) -> None:
        self.served, self._setup = (ours, theirs), logits
        self.cards = first, second = Card.read(ours.build), Card.read(theirs.build)
        for card in self.cards:
            card.check_hidden()
        if difference := _difference(self.cards, ours.tokenizer, theirs.tokenizer):
            raise InputError(
                f"{first.name} and {second.name} cannot be compared token by token, since their "
                f"vocabularies differ: {difference}. Compare their bits_per_byte instead"
            )
        self.card = msgspec.structs.replace(first, context=min(first.context, second.context))
        self.fingerprint = f"{first.fingerprint}:{second.fingerprint}"
        device = device_again(logits.parameters.get("device", "auto"), logits.integer("threads", 0))
        self._device = replace(device, swappable=logits.swappable)

    @cached_property
    def projections(self) -> "Projections":
        from logitree_nodes.backends import projections  # It takes a second to import.

        builds = [
            projections.Build(x.build, y) for x, y in zip(self.served, self.cards, strict=True)
        ]
        loaded = projections.load_projections(builds[0], builds[1], self._device)
        for folder, card in builds:
            same_build.check(card.fingerprint, same_build.mark(Card.read(folder).fingerprint, 1))
        return loaded

    def turn(self) -> AbstractContextManager[None]:
        """On a CPU, only one model's threads are at work at a time."""
        return self._setup.share.shared.turn() if self._device.kind == "cpu" else nullcontext()


def _difference(cards: tuple[Card, Card], *tokenizers: Path) -> str | None:
    """An id that only one has a name for is none, since fine-tunes give names to spare ids."""
    if cards[0].vocabulary != cards[1].vocabulary:
        return f"one has {cards[0].vocabulary} ids, and the other {cards[1].vocabulary}"
    ours, theirs = (
        {token: name for name, token in PairEncoder.load(x).tokenizer.get_vocab().items()}
        for x in tokenizers
    )
    token = min((x for x in ours.keys() & theirs.keys() if ours[x] != theirs[x]), default=None)
    return None if token is None else f"id {token} is {ours[token]!r} and {theirs[token]!r}"
