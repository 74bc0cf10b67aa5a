"""The models that a server offers, wherever they run."""

from typing import Self

from logitree.core.errors import NotFoundError
from logitree_server.host.model import Model


class Catalog:
    def __init__(self) -> None:
        self.models: dict[str, Model] = {}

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
