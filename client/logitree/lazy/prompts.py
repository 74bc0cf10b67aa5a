"""Prompts that are made of parts, some of which may have no value yet."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, cast

import msgspec

from logitree.lazy.handles import Handle


class Span(msgspec.Struct, frozen=True, omit_defaults=True):
    """A text, or some ids, to be encoded alone. If `isolated`, it attends to itself alone."""

    text: str | None = None
    ids: Sequence[int] | None = None
    isolated: bool = False


class Composite(Protocol):
    """Its parts stand one after another, unless it also has `render(spans)`.

    That gets its parts once all of them have their values, and returns what stands in their place:
    a text, a span, or a list of those.
    """

    def parts(self) -> Iterable["Prompt"]: ...


Prompt: TypeAlias = str | Span | Handle[Any] | Composite | Mapping[str, Any] | Sequence["Prompt"]
"""A list of mappings that have a `role` is a chat, and each one's `content` is a prompt."""


class Joined:
    """Its parts as one span, so that tokens may cross from one to the next."""

    def __init__(self, *parts: Prompt, isolated: bool = False) -> None:
        self._parts, self._isolated = parts, isolated

    def parts(self) -> Iterable[Prompt]:
        return self._parts

    def render(self, spans: Sequence[Span]) -> Span:
        if any(span.text is None or span.isolated for span in spans):
            raise ValueError("Joined takes only texts that are not isolated")
        return Span("".join(span.text or "" for span in spans), isolated=self._isolated)


class Snapshot:
    """A prompt as it stood when it was given. Nothing here recurses, so any depth will do."""

    def __init__(self, prompt: Prompt) -> None:
        self._messages: list[Mapping[str, Any]] = []
        if isinstance(prompt, list | tuple) and any(map(_is_message, prompt)):
            if not all(map(_is_message, prompt)):
                raise TypeError("a chat is a list of messages alone, each with a role")
            self._messages = [dict(message) for message in prompt]
        contents = [_content(message.get("content")) for message in self._messages]
        is_whole = isinstance(prompt, str | Handle | None)
        self._contents = contents or [prompt if is_whole else list(_steps(prompt))]
        steps = (step for x in self._contents for step in (x if isinstance(x, list) else [x]))
        self.handles = list(dict.fromkeys(step for step in steps if isinstance(step, Handle)))

    @staticmethod
    def of(prompt: "Prompt | Snapshot") -> "Snapshot":
        return prompt if isinstance(prompt, Snapshot) else Snapshot(prompt)

    def fields(self) -> dict[str, Any]:
        """As a request has them. Every handle must have its value."""
        contents = [
            _rendered(x) if isinstance(x, list) else x.text() if isinstance(x, Handle) else x
            for x in self._contents
        ]
        if not self._messages:
            return {"prompt": contents[0]}
        pairs = zip(self._messages, contents, strict=True)
        return {"messages": [{**m, "content": x} if x is not None else m for m, x in pairs]}


class _Open:
    """A composite's parts start here."""


@dataclass(frozen=True)
class _Close:
    composite: object


_Step = Span | Handle[Any] | _Open | _Close


def _is_message(item: object) -> bool:
    return isinstance(item, Mapping) and "role" in item


def _content(content: object) -> Any:
    """Steps are a list. Objects alone are a tuple: as spans, typed parts would lose their type."""
    if isinstance(content, str | Handle | Mapping | None):
        return content
    if isinstance(content, list | tuple) and all(isinstance(item, Mapping) for item in content):
        return tuple(map(dict, content))
    return list(_steps(content))


def _steps(prompt: object) -> Iterator[_Step]:
    stack, inside = [prompt], set[int]()
    while stack:
        if isinstance(item := stack.pop(), _Close):
            inside.remove(id(item.composite))
            yield item
        elif isinstance(item, Handle):
            yield item
        elif isinstance(item, list | tuple) or callable(getattr(item, "parts", None)):
            if id(item) in inside:
                raise ValueError(f"a {type(item).__name__} is a part of itself")
            inside.add(id(item))
            parts = item if isinstance(item, list | tuple) else cast(Composite, item).parts()
            stack += [_Close(item), *reversed([parts] if isinstance(parts, str) else list(parts))]
            yield _Open()
        else:
            yield _span(item)


def _span(item: object) -> Span:
    if isinstance(item, str | Span):
        return Span(item) if isinstance(item, str) else item
    if isinstance(item, Mapping) and not _is_message(item):
        return Span(**{name: x for name, x in item.items() if name != "type" or x != "text"})
    raise TypeError(
        "a part is a text, a Span, a handle, a list of parts or an object with parts(), "
        f"not {type(item).__name__}"
    )


def _rendered(steps: list[_Step]) -> list[Span]:
    spans, starts = list[Span](), []
    for step in steps:
        if isinstance(step, _Open):
            starts.append(len(spans))
        elif isinstance(step, _Close):
            start = starts.pop()
            if hasattr(step.composite, "render"):
                made = step.composite.render(spans[start:])
                spans[start:] = map(_span, made if isinstance(made, list | tuple) else [made])
        else:
            spans.append(Span(step.text()) if isinstance(step, Handle) else step)
    return spans
