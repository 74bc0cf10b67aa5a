"""The models that a server offers, wherever they run."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Self

from logitree.core.errors import InvalidRequestError, NotFoundError
from logitree_server.host.model import Model
from logitree_server.host.names import LOGITS, first_of, language_models, owner_of


class Entry(NamedTuple):
    """A line of Triton's repository index."""

    name: str
    version: str
    state: str
    reason: str = ""


class Catalog:
    """A language model's nodes and ensembles are `NAME.score_ids` and so on. Those of the first
    also have their plain names."""

    def __init__(self) -> None:
        self.models: dict[str, Model] = {}
        self._known: set[str] = set()  # A call for a model that has gone must reach no other.
        self._max_streams = math.inf
        self._views: tuple[object, dict[str, Catalog]] = None, {}  # Of these `models`, by owner.

    @property
    def names(self) -> list[str]:
        """Of the language models, from the first. There are none where all names are plain."""
        first = first_of({name: model.config for name, model in self.models.items()})
        return sorted(language_models(self.models), key=lambda name: name != first)

    @contextmanager
    def hold(self, name: str | None) -> Iterator["Catalog"]:
        """One language model under plain names, which no swap changes until it is let go."""
        models = self.models
        if self._views[0] is not models:
            self._known |= set(language_models(models))
            self._views = models, {}
        owner, views = self._meant(name, models) if name is not None else "", self._views[1]
        if owner not in views:
            own = (key for key in models if owner_of(key, self._known) == owner)
            views[owner] = Catalog()
            views[owner].models = {x.removeprefix(owner and f"{owner}."): models[x] for x in own}
        yield views[owner]

    def _meant(self, name: str, models: dict[str, Model]) -> str:
        """Clients of OpenAI's API must send some name, so a lone model answers to any."""
        if name in (names := language_models(models)):
            return name
        configs = {key: model.config for key, model in models.items()}
        unnamed = LOGITS in models and first_of(configs) is None
        if name in self._known or len(self._known) + unnamed > 1:
            there = f"there are {', '.join(names)}" if names else "none with a name is loaded"
            raise NotFoundError(f"unknown model {name[:100]!r}: {there}")
        return "" if LOGITS in models else next(iter(names), "")

    async def index(self) -> list[Entry]:
        return [Entry(name, model.version, "READY") for name, model in self.models.items()]

    async def load(self, name: str) -> None:
        raise InvalidRequestError("model control is off: serve with --model-control explicit")

    async def unload(self, name: str, dependents: bool = False) -> None:
        raise InvalidRequestError("model control is off: serve with --model-control explicit")

    def find(self, name: str, version: str = "") -> Model:
        if not (model := self.models.get(name)):
            raise NotFoundError(f"unknown model {name[:100]!r}: {self._instead_of(name)}")
        if version not in ("", model.version):
            raise NotFoundError(f"model {name!r} is served at version {model.version} only")
        return model

    def _instead_of(self, name: str) -> str:
        """Each language model has many parts, so those of one at most are listed."""
        owners, owner = self.names, name.rpartition(".")[0]
        if owner and owner not in owners and (owners or LOGITS in self.models):
            there = f"only {', '.join(owners)}" if owners else "and the one that is has no name"
            return f"no language model {owner[:100]!r} is loaded, {there}"
        own = [x for x in self.models if owner_of(x, owners) == owner_of(name, owners)]
        return f"there are {', '.join(own or [f'{x}.*' for x in owners]) or 'none'}"

    def limit_streams(self, most: int) -> None:
        """For each model, and for those that come later."""
        self._max_streams = most
        for model in self.models.values():
            model.max_streams = most

    def _offer(self, models: Mapping[str, Model]) -> None:
        """`models` is replaced as a whole and never changed, so a reader sees no half of a swap."""
        for model in models.values():
            model.max_streams = self._max_streams
        self._known |= set(language_models(models))
        self.models, self._views = dict(sorted(models.items())), (None, {})

    @property
    def live(self) -> bool:
        """If not, only a restart is likely to help."""
        return all(model.healthy for model in self.models.values())

    async def ready(self) -> bool:
        return self.live

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
