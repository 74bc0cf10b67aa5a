"""What a row of `choose` picks among, where that is not simply its choices."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

from logitree import InvalidRequestError


class Labels(NamedTuple):
    """The spellings are scored, and the names are reported."""

    names: Sequence[str]
    spellings: Sequence[str]
    owners: Sequence[int]  # Each spelling's label.

    @classmethod
    def of_choices(cls, choices: Sequence[str], names: Sequence[str] | None = None) -> Self:
        return cls(names or choices, choices, range(len(choices)))

    @classmethod
    def of_flags(cls, given: Sequence[Sequence[str]]) -> Self:
        """Each is a name and its spellings. A name alone is its own spelling."""
        names = [name for name, *_ in given]
        spelt = [(text, at) for at, own in enumerate(given) for text in own[1:] or own]
        labels = cls(names, [text for text, _ in spelt], [at for _, at in spelt])
        for kind, texts in ("name", map(str.strip, names)), ("spelling", labels.spellings):
            [(text, count)] = Counter(texts).most_common(1)
            if count > 1:
                raise InvalidRequestError(f"--label: the {kind} {text!r} is given twice")
        if "" in (*names, *labels.spellings):
            raise InvalidRequestError("--label: a name or a spelling is empty")
        return labels

    def find(self, word: str) -> int | None:
        """The label that has this name, or else the only one that has this spelling."""
        if word in (names := [name.strip() for name in self.names]):
            return names.index(word)
        found = {at for x, at in zip(self.spellings, self.owners, strict=True) if x.strip() == word}
        return found.pop() if len(found) == 1 else None
