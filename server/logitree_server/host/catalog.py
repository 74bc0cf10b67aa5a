"""The models that a server offers, wherever they run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from logitree.core.errors import InvalidRequestError, NotFoundError
from logitree_server.host.model import Model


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

    @property
    def names(self) -> list[str]:
        """Of the language models. There are none where all names are plain."""
        suffix = ".logits"
        return [name.removesuffix(suffix) for name in self.models if name.endswith(suffix)]

    @contextmanager
    def hold(self, name: str | None) -> Iterator["Catalog"]:
        """One language model under plain names, which no swap changes until it is let go."""
        if name is not None and name not in self.names and len(self.names) > 1:
            raise NotFoundError(f"unknown model {name[:100]!r}: there are {', '.join(self.names)}")
        prefix, held = f"{name}." if name in self.names else "", Catalog()
        held.models = {
            key.removeprefix(prefix): model
            for key, model in self.models.items()
            if key.startswith(prefix)
        }
        yield held

    async def index(self) -> list[Entry]:
        return [Entry(name, model.version, "READY") for name, model in self.models.items()]

    async def load(self, name: str) -> None:
        raise InvalidRequestError("model control is off: serve with --model-control explicit")

    async def unload(self, name: str, dependents: bool = False) -> None:
        raise InvalidRequestError("model control is off: serve with --model-control explicit")

    def find(self, name: str, version: str = "") -> Model:
        if name not in self.models:
            raise NotFoundError(f"unknown model {name[:100]!r}: there are {', '.join(self.models)}")
        if version not in ("", (model := self.models[name]).version):
            raise NotFoundError(f"model {name!r} is served at version {model.version} only")
        return model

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
