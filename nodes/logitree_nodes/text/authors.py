"""Which of a chat's text a template writes for which of the assistant's messages.

A second copy of the template reports each turn of its loops, and leaves a mark wherever the author
changes. So one rendering finds all the turns, whatever the template does to earlier ones.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from logitree_nodes.text.dialects import Message
from logitree_nodes.text.messages import random_mark

TRACER = "logitree_tracer"  # The variable that takes the reports.


class Stretch(NamedTuple):
    """Characters of the text."""

    message: int
    start: int
    end: int
    generated: bool = False  # It is inside `{% generation %}`.


class Reporting(NodeTransformer):
    """Makes the template's second copy."""

    def __init__(self) -> None:
        self._numbers, self._loops = count(), list[nodes.Const]()

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        if not (
            node.find(nodes.Output) or node.find(nodes.CallBlock)
        ):  # It only looks something up.
            return [node]
        self._loops.append(nodes.Const(next(self._numbers)))
        self.generic_visit(node)
        loop = self._loops.pop()
        node.body.insert(0, _report("enter", loop, _value(node.target)))
        return [node, _report("leave", loop)]

    def visit_Assign(self, node: nodes.Assign) -> list[nodes.Node]:
        """A loop over numbers picks its message by itself."""
        return [node, *(_report("pick", loop, _value(node.target)) for loop in self._loops[-1:])]

    def visit_Scope(self, node: nodes.Scope) -> list[nodes.Node]:
        """As which `{% generation %}` is parsed, and `{% autoescape %}`."""
        self.generic_visit(node)
        if node.find(nodes.ScopedEvalContextModifier):
            return [node]
        return [_report("generate", nodes.Const(1)), node, _report("generate", nodes.Const(0))]


def _report(event: str, *arguments: nodes.Expr) -> nodes.Output:
    method = nodes.Getattr(nodes.Name(TRACER, "load"), event, "load")
    return nodes.Output([nodes.Call(method, list(arguments), [], None, None)])


def _value(target: nodes.Node) -> nodes.Expr:
    return nodes.Name(target.name, "load") if isinstance(target, nodes.Name) else nodes.Const(None)


class Tracer:
    """Each report gives the text to write, which is empty unless the author has changed."""

    def __init__(self, followed: Sequence[int]) -> None:
        """It follows the messages of these indices, which have one role."""
        self._stem, self._followed = random_mark(), followed

    def variables(self, given: dict[str, Any]) -> dict[str, Any]:
        """Starts a rendering."""
        messages: list[Message] = given["messages"]
        self._role = messages[self._followed[0]]["role"]
        self._authors = dict.fromkeys(map(id, messages), -1)
        self._authors |= {id(messages[at]): at for at in self._followed}
        self._loops: dict[int, int] = {}  # The author in each open loop, outermost first.
        self._copies: dict[int, Iterator[int]] = {}
        self._generated, self._last = 0, (-1, 0)
        return given | {TRACER: self}

    def enter(self, loop: int, item: object) -> str:
        self._loops.pop(loop, None)
        is_alike = isinstance(item, dict) and item.get("role") == self._role
        if is_alike and not self._loops and id(item) not in self._authors:
            # A template that rebuilds the messages keeps their order.
            self._loops[loop] = next(self._copies.setdefault(loop, iter(self._followed)), -1)
        return self.pick(loop, item)

    def pick(self, loop: int, value: object) -> str:
        if id(value) in self._authors:
            self._loops.setdefault(loop, self._authors[id(value)])
        return self._mark()

    def leave(self, loop: int) -> str:
        self._loops.pop(loop, None)
        self._copies.pop(loop, None)
        return self._mark()

    def generate(self, inside: int) -> str:
        self._generated = inside
        return self._mark()

    def read(self, marked: str) -> tuple[str, list[Stretch]]:
        """The text without the marks, and what in it belongs to those messages."""
        first, *rest = re.split(rf"{self._stem}(\d{{8}})(\d)", marked)
        stretches, end = list[Stretch](), len(first)
        for number, flag, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            if text and int(number):
                stretches.append(Stretch(int(number) - 1, end, end + len(text), flag == "1"))
            end += len(text)
        return first + "".join(rest[2::3]), stretches

    def _mark(self) -> str:
        before, self._last = self._last, (next(reversed(self._loops.values()), -1), self._generated)
        author, generated = self._last
        return "" if self._last == before else f"{self._stem}{author + 1:08d}{generated}"
