"""Loads every model of a repository, and finds them by name."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from logitree_nodes import ModelError, Request, Tensors
from logitree_server.host.catalog import Catalog
from logitree_server.host.config import read_config
from logitree_server.host.ensemble import Ensemble
from logitree_server.host.loading import load_node
from logitree_server.host.model import Model
from logitree_server.host.node_calls import NodeCalls
from logitree_server.host.worker import Worker


class _LoadError(ModelError):
    """Already names the model at fault, so the ensembles above it add nothing."""


class Repository(Catalog):
    """`overrides` replace the value of a parameter in every model that declares it."""

    def __init__(self, folder: Path, overrides: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self._folder, self._overrides = folder.absolute(), overrides or {}
        self._loading: list[str] = []
        self._calls = NodeCalls(self.infer)
        if not any(folder.glob("*/config.pbtxt")):
            raise ModelError(f"{folder} is not a model repository: it has no */config.pbtxt")
        try:
            for path in sorted(folder.iterdir()):
                if path.is_dir() and not path.name.startswith("."):
                    self._load(path.name)
            declared = {name for model in self.models.values() for name in model.config.parameters}
            if unused := self._overrides.keys() - declared:
                raise ModelError(f"no model in {folder} has the parameter {min(unused)}")
        except BaseException:
            self.close()
            raise

    async def infer(self, model: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        return await self.find(model).infer(Request(inputs, outputs=outputs))

    def close(self) -> None:
        for model in self.models.values():
            if isinstance(model, Worker):
                model.close()
        self._calls.close()

    def _load(self, name: str) -> Model:
        if name in self.models:
            return self.models[name]
        if name in self._loading:
            raise ModelError(f"ensembles form a cycle: {' -> '.join([*self._loading, name])}")
        if not (self._folder / name).is_dir():
            raise ModelError(f"a step names the model {name!r}, which is not in the repository")
        self._loading.append(name)
        try:
            self.models[name] = self._create(self._folder / name)
        except _LoadError:
            raise
        except Exception as error:
            cause = error if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
            raise _LoadError(f"cannot load model {name!r}: {cause}") from error
        return self.models[self._loading.pop()]

    def _create(self, folder: Path) -> Model:
        config = read_config(folder)
        for name in self._overrides.keys() & set(config.parameters):
            config.parameters[name].string_value = self._overrides[name]
        versions = [path.name for path in folder.iterdir() if path.name.isdecimal()]
        version = max(versions, key=int, default="1")
        if config.platform == "ensemble":
            return Ensemble(config, version, self._load)
        return Worker(config, version, load_node(config, folder / version, self._calls))
