"""A reranking prompt with slots. Any caller may send one, so it is filled in and never run."""

import re
import reprlib
from collections.abc import Mapping
from typing import NamedTuple

from logitree_nodes.runtime.node import InputError
from logitree_nodes.tensors.rows import MAX_TEXT_BYTES

MAX_TEMPLATE_BYTES = 1 << 16
_MOST_SLOTS = 64  # Each multiplies the work for every document.

_SLOTS = "query", "document", "instruction"
_SLOT, _CODE = re.compile(r"\{\{\s*(\w+)\s*\}\}"), re.compile(r"\{[{%].{0,30}", re.DOTALL)
_MOST_CHARACTERS = 2 * MAX_TEXT_BYTES


class Filled(NamedTuple):
    text: str
    slots: list[tuple[int, int]]  # Where each value starts and ends in it.


class RerankTemplate:
    def __init__(self, source: str) -> None:
        pieces = _SLOT.split(source)
        self.source, self._texts, self.names = source, pieces[::2], pieces[1::2]
        allowed = "{{ query }}, {{ document }} and {{ instruction }}"
        if code := next(filter(None, map(_CODE.search, self._texts)), None):
            raise InputError(f"the template has {code[0]!r}, and may hold only text, {allowed}")
        if unknown := [name for name in self.names if name not in _SLOTS]:
            raise InputError(f"the template names {reprlib.repr(unknown[0])}: it may use {allowed}")
        if self.names.count("document") != 1 or "query" not in self.names:
            raise InputError("the template must have {{ query }}, and one {{ document }}")
        if (count := len(self.names)) > _MOST_SLOTS:
            raise InputError(f"the template has {count} slots, and the limit is {_MOST_SLOTS}")

    @property
    def ends_in_query(self) -> bool:
        return self.names[-1] == "query" and not self._texts[-1]

    def fill(self, values: Mapping[str, str]) -> Filled:
        if sum(len(values[name]) for name in self.names) > _MOST_CHARACTERS:
            raise InputError(f"the template would write over {_MOST_CHARACTERS} characters")
        pieces, slots, end = [self._texts[0]], [], len(self._texts[0])
        for name, after in zip(self.names, self._texts[1:], strict=True):
            slots.append((end, end + len(values[name])))
            pieces += [values[name], after]
            end += len(values[name]) + len(after)
        return Filled("".join(pieces), slots)
