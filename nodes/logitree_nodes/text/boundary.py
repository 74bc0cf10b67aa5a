"""Where a prompt's ids end and its continuation's begin, and what stands before them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple, TypedDict
from weakref import WeakValueDictionary

from tokenizers import Tokenizer

from logitree_nodes.runtime.card import TOKENIZER_FILE, Card
from logitree_nodes.runtime.node import InputError, Tensors
from logitree_nodes.tensors.rows import check_cells
from logitree_nodes.text.parts import Part
from logitree_nodes.text.tokenizer_file import automatic_bos, load_tokenizer

_ADD_BOS = {-1: None, 0: False, 1: True}
_IN_USE: "WeakValueDictionary[object, PairEncoder]" = WeakValueDictionary()


class EncodingOptions(TypedDict):
    joint: bool
    add_bos: bool | None


def encoding_options(inputs: Tensors, row: int) -> EncodingOptions:
    boundary = inputs["boundary"][row, 0] if "boundary" in inputs else b"joint"
    add_bos = int(inputs["add_bos"][row, 0]) if "add_bos" in inputs else -1
    if boundary not in (b"joint", b"separate"):
        raise InputError('boundary must be "joint" or "separate"')
    if add_bos not in _ADD_BOS:
        raise InputError(f"add_bos must be 1, 0 or -1 (as the tokenizer would), not {add_bos}")
    return {"joint": boundary == b"joint", "add_bos": _ADD_BOS[add_bos]}


@dataclass(frozen=True)
class Split:
    prompt: list[int]
    continuation: list[int]
    overlap: str  # The end of the prompt's text that the first scored token covers.
    spans: Sequence[int] = ()  # Of the prompt's first ids: 0, or the number of an isolated part.


Prompt = str | Sequence[Part]


class _Lead(NamedTuple):
    """A prompt, encoded up to the plain text that ends it."""

    ids: list[int]
    spans: list[int]
    text: str


class PairEncoder:
    def __init__(self, tokenizer: Tokenizer, *, bos_id: int | None, eos_id: int | None) -> None:
        automatic = automatic_bos(tokenizer)
        self.adds_bos = automatic is not None
        self._bos_id = bos_id if automatic is None else automatic
        self._start_id = eos_id if self._bos_id is None else self._bos_id
        self.tokenizer = tokenizer
        # It adds the special tokens, which is done here, and trims spaces out of the offsets.
        self.tokenizer.post_processor = None

    @staticmethod
    def load(folder: Path) -> "PairEncoder":
        """The nodes of one process share it, since a tokenizer takes tens of megabytes."""
        card, path = Card.read(folder), folder / TOKENIZER_FILE
        digest = path.is_file() and hashlib.sha256(path.read_bytes()).digest()
        key = digest, card.bos_id, card.eos_id
        if not (encoder := _IN_USE.get(key)):
            encoder = PairEncoder(load_tokenizer(path), bos_id=card.bos_id, eos_id=card.eos_id)
        return _IN_USE.setdefault(key, encoder)

    def encode(
        self, prompt: Prompt, continuation: str, *, joint: bool = True, add_bos: bool | None = None
    ) -> Split:
        return self._continue(self._lead(prompt), continuation, joint, add_bos)

    def encode_choices(
        self, prompt: Prompt, choices: Sequence[str], *, joint: bool, add_bos: bool | None
    ) -> list[Split]:
        """All start at the earliest token that reaches into any, so they cover the same text."""
        lead, splits = self._lead(prompt), []
        check_cells(len(choices), len(lead.ids) + len(lead.text) // 4)  # Before each is encoded.
        for at, choice in enumerate(choices):
            try:
                splits.append(self._continue(lead, choice, joint, add_bos))
            except InputError as error:
                raise InputError(str(error).replace("continuation", f"choices[{at}]")) from None
        shared: list[int] = list(commonprefix([split.prompt for split in splits]))
        if not shared:  # One choice swallows the whole prompt, so they all need a start.
            shared = self.encode_prompt("").prompt
            splits = [
                split if split.prompt == shared else replace(split, prompt=shared + split.prompt)
                for split in splits
            ]
        overlap = max((split.overlap for split in splits), key=len)
        return [
            Split(shared, split.prompt[len(shared) :] + split.continuation, overlap, split.spans)
            for split in splits
        ]

    def encode_prompt(self, prompt: Prompt, *, add_bos: bool | None = None) -> Split:
        lead = self._lead(prompt)
        return self._start(Split(lead.ids + self.ids(lead.text), [], "", lead.spans), add_bos)

    def _lead(self, prompt: Prompt) -> _Lead:
        parts = [Part(prompt)] if isinstance(prompt, str) else [p for p in prompt if p.content]
        lead = _Lead([], [], "")
        if parts and isinstance(text := parts[-1].content, str) and not parts[-1].isolated:
            lead, parts = _Lead([], [], text), parts[:-1]
        for number, (content, isolated) in enumerate(parts, 1):
            lead.ids.extend(ids := self.ids(content) if isinstance(content, str) else content)
            lead.spans.extend([number * isolated] * len(ids))
        if lead.ids[:1] == [self._bos_id]:
            lead.spans[0] = 0  # It stands before all the parts, even if the first one brings it.
        return lead

    def _continue(self, lead: _Lead, continuation: str, joint: bool, add_bos: bool | None) -> Split:
        if not continuation:
            raise InputError("continuation is empty")
        if joint:
            split = self._split_joint(lead.text, continuation)
        else:
            split = Split(self.ids(lead.text), self.ids(continuation), "")
        if not split.continuation:
            raise InputError("continuation has no tokens: the tokenizer discards all of its text")
        whole = Split(lead.ids + split.prompt, split.continuation, split.overlap, lead.spans)
        return self._start(whole, add_bos)

    def ids(self, text: str) -> list[int]:
        # The batch methods release the GIL, which keeps the server answering during a long text.
        ids: list[int] = self.tokenizer.encode_batch_fast([text])[0].ids
        return ids

    def _split_joint(self, prompt: str, continuation: str) -> Split:
        text, join = prompt + continuation, len(prompt)
        encoding = self.tokenizer.encode_batch([text])[0]
        ids, offsets = encoding.ids, encoding.offsets
        first = next((at for at, (_, end) in enumerate(offsets) if end > join), len(ids))
        if first == len(ids) or offsets[first][0] > join:
            # No offset covers the continuation's first character. A normaliser dropped it, or
            # merged it into the prompt, as NFC does with an accent: then the prompt's ids changed.
            pairs = zip(ids[:first], self.ids(prompt), strict=False)
            first = next((at for at, (ours, alone) in enumerate(pairs) if ours != alone), first)
        overlap = prompt[offsets[first][0] :] if first < len(ids) else ""
        return Split(ids[:first], ids[first:], overlap)

    def _start(self, split: Split, add_bos: bool | None) -> Split:
        add_bos = self.adds_bos if add_bos is None else add_bos
        if add_bos and self._bos_id is None:
            raise InputError("add_bos is set, but this model has no BOS token")
        if split.prompt and (not add_bos or split.prompt[0] == self._bos_id):
            return split
        if self._start_id is None:
            raise InputError("the prompt is empty, and this model has no BOS or EOS to start from")
        continuation = split.continuation
        whole_text = not (split.prompt or split.overlap)
        if whole_text and len(continuation) > 1 and continuation[0] == self._bos_id:
            continuation = continuation[1:]  # It brings its own BOS.
        return Split(
            [self._start_id, *split.prompt], continuation, split.overlap, [0, *split.spans]
        )
