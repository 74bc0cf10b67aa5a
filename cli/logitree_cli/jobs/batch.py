"""Some rows as one list of requests, and its results as the outcome of each row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from logitree.core.errors import InvalidRequestError, TooLargeError
from logitree_cli.jobs.outcomes import Outcome, judge
from logitree_cli.jobs.requests.items import Item


class Requests:
    """Rows mostly have the same blank requests, and each of those is made once."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._items, self.requests, self._places = items, list[Any](), list[str]()
        self._asked: list[list[int]] = []  # For each item, where its requests are.
        blanks: dict[bytes, int] = {}
        for item in items:
            own = [self._add(request, item.place) for request in item.question.requests]
            for blank in item.question.blanks:
                if (json := msgspec.json.encode(blank)) not in blanks:
                    blanks[json] = self._add(blank, f"{item.place}, made blank by --calibrate")
                own.append(blanks[json])
            self._asked.append(own)

    def outcomes(self, results: Sequence[Any]) -> list[Outcome]:
        pairs = zip(self._items, self._asked, strict=True)
        return [judge(item, [results[at] for at in own]) for item, own in pairs]

    def owner(self, request: int) -> int:
        """The first item that makes it."""
        return next(at for at, own in enumerate(self._asked) if request in own)

    @contextmanager
    def naming_rows(self) -> Iterator[None]:
        try:
            yield
        except (InvalidRequestError, TooLargeError) as error:
            if error.index is None:
                raise
            raise type(error)(f"{self._places[error.index]}: {error.cause}") from None

    def _add(self, request: object, place: str) -> int:
        self.requests.append(request)
        self._places.append(place)
        return len(self.requests) - 1
