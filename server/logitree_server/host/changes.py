"""Works out which models a load makes afresh, and which an unload takes with it."""

from collections.abc import Collection, Iterable, Mapping

from logitree.core.errors import NotFoundError
from logitree_nodes import ModelError
from logitree_server.host.names import callees_of, first_of, language_models, owner_of, steps_of
from logitree_server.host.pending_load import naming_model
from logitree_server.host.sources import Source, Sources

Table = Mapping[str, Source]


class Families:
    """Which language model each model belongs to. The first's two sets of names are one family."""

    def __init__(self, names: Iterable[str], known: Table) -> None:
        self._owners = {*language_models(names), *language_models(known)}
        self._first = first_of({name: source.config for name, source in known.items()})

    def of(self, name: str) -> str:
        return "" if (owner := owner_of(name, self._owners)) == self._first else owner

    def named(self, owner: str, names: Iterable[str]) -> list[str]:
        """All the models of a language model, and none for any other name."""
        family = "" if owner == self._first else owner
        return [name for name in names if self.of(name) == family] if owner in self._owners else []


class Load:
    """Reads each model of the repository at most once."""

    def __init__(self, sources: Sources, loaded: Table, name: str) -> None:
        self._sources, self._loaded, self._names = sources, loaded, sources.names()
        self._read: dict[str, Source] = {}
        if name not in self._names and name not in language_models(self._names):
            raise NotFoundError(f"cannot load model {name[:100]!r}: it is not in the repository")
        with naming_model(name):
            sources.refresh(name)
        self.asked = [name] if name in self._names else self._of_language_model(name)
        self._needed = self._with_needs(self.asked)
        self.families = Families(self._names, {**loaded, **self._needed})

    def fresh(self, waiting: Table) -> dict[str, Source]:
        """`waiting` are models that come back as soon as those that they call do."""
        fresh = {name: x for name, x in self._needed.items() if x != self._loaded.get(name)}
        for family in {self.families.of(name) for name, x in self._needed.items() if x.reads_build}:
            fresh |= self._all_or_none(family)
        while more := self._rewired(fresh, waiting):
            fresh |= more
        return fresh

    def check_unchanged(self, fresh: Table) -> None:
        for name, source in fresh.items():
            with naming_model(name):
                if name in self._read and self._sources.read(name) != source:
                    raise ModelError("its files changed meanwhile: load it once they are written")

    def _of_language_model(self, owner: str) -> list[str]:
        own = {x: self._source(x) for x in self._names if owner_of(x, [owner])}
        return Families(self._names, own).named(owner, self._names)

    def _with_needs(self, names: Iterable[str]) -> dict[str, Source]:
        needed, left = dict[str, Source](), list(names)[::-1]
        while left:
            if (name := left.pop()) in self._names and name not in needed:
                needed[name] = source = self._source(name)
                left += sorted(_needs(source))
        return needed

    def _all_or_none(self, family: str) -> dict[str, Source]:
        """The nodes that read one build are swapped together, or they would mix two."""
        names = [x for x, old in self._loaded.items() if old.reads_build]
        now = {name: self._source(name) for name in names if self.families.of(name) == family}
        return now if any(source != self._loaded[name] for name, source in now.items()) else {}

    def _rewired(self, fresh: Table, waiting: Table) -> dict[str, Source]:
        """An ensemble is bound to its steps, so it is made again with them."""
        there = {*self._loaded, *fresh}
        bound = {name: x for name, x in self._loaded.items() if fresh.keys() & steps_of(x.config)}
        back = {
            name: self._source(name) if x.reads_build else x
            for name, x in waiting.items()
            if name in self._names and _needs(x) <= there
        }
        return {name: source for name, source in (bound | back).items() if name not in fresh}

    def _source(self, name: str) -> Source:
        if name not in self._read:
            with naming_model(name):
                if name not in self._names:
                    raise ModelError("its folder is gone: put it back, or unload it first")
                self._read[name] = self._sources.read(name)
        return self._read[name]


def left_unused(loaded: Table, gone: Collection[str], asked_for: Collection[str]) -> set[str]:
    """The models that were loaded only for those that go."""
    found = set(gone)
    while True:
        needs = {name: _needs(source) for name, source in loaded.items()}
        kept = {x for name, own in needs.items() if name not in found for x in own}
        loose = {x for name in found & needs.keys() for x in needs[name] if x in loaded}
        if not (more := loose - kept - found - set(asked_for)):
            return found - set(gone)
        found |= more


def stranded(loaded: Table, gone: Collection[str]) -> dict[str, str]:
    """The models that cannot run without those that go, each with one that it lacks."""
    found: dict[str, str] = {}
    while more := {
        name: min(lacks)
        for name, source in loaded.items()
        if name not in gone and name not in found and (lacks := _needs(source) & {*gone, *found})
    }:
        found |= more
    return found


def _needs(source: Source) -> set[str]:
    return {*steps_of(source.config), *callees_of(source.config).values()}
