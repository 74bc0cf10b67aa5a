"""The models that a repository will have after a load. Until all are made, none is served."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from logitree.core.errors import NotFoundError
from logitree_nodes import ModelError, Setup
from logitree_nodes.runtime.sharing import Share, SharedDevice
from logitree_server.host.ensemble import Ensemble
from logitree_server.host.hosted import USERS, Hosted
from logitree_server.host.loading import load_node
from logitree_server.host.model import Model
from logitree_server.host.names import LOGITS, steps_of
from logitree_server.host.node_calls import NodeCalls
from logitree_server.host.sources import Source
from logitree_server.host.worker import Peers, Worker


class _LoadError(ModelError):
    """Already names the model at fault, so the ensembles above it add nothing."""


@contextmanager
def naming_model(name: str) -> Iterator[None]:
    try:
        yield
    except _LoadError:
        raise
    except Exception as error:
        cause = error if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        raise _LoadError(f"cannot load model {name!r}: {cause}") from error


def cache_parts(sources: Mapping[str, Source]) -> dict[str, int]:
    """For each language model's logits, the number of those on its device."""
    devices = {
        name: _device(source)
        for name, source in sources.items()
        if name.rpartition(".")[2] == LOGITS and "cache_mb" in source.config.parameters
    }
    counts = Counter(devices.values())
    return {name: counts[device] for name, device in devices.items()}


def _device(source: Source) -> str:
    device = source.config.parameters.get("device")
    return "auto" if device is None else str(device.string_value)


class Workshop:
    """Gives each node what it needs of the host. `find` gives the model that has a name now."""

    def __init__(self, find: Callable[[str], Model], *, swappable: bool, processes: int) -> None:
        self._find, self._swappable, self._processes = find, swappable, processes
        self._calls, self._shared = NodeCalls(), defaultdict[str, SharedDevice](SharedDevice)

    def make(self, source: Source, parts: int | None) -> Worker:
        peers = Peers()
        find = partial(self._peer, peers)
        share = Share(self._shared[_device(source)], parts) if parts else Share()
        setup = Setup(
            source.folder,
            {name: value.string_value for name, value in source.config.parameters.items()},
            partial(self._calls.call, find),
            partial(self._calls.start, find),
            share,
            self._swappable,
            partial(self._setup_of, find),
        )
        return Worker(source, load_node(source.config, setup), peers, share, self._processes)

    def close(self) -> None:
        self._calls.close()

    def _setup_of(self, find: Callable[[str], Model], name: str) -> Setup | None:
        try:
            model = find(name)
        except NotFoundError:
            return None
        if len(steps := steps_of(model.config)) == 1:
            return self._setup_of(find, steps[0])
        return model.setup if isinstance(model, Worker) else None

    def _peer(self, peers: Peers, name: str) -> Model:
        with USERS:
            peers.called = True
            return peers.retired.get(name) or self._find(name)


class PendingLoad:
    """`kept` models stay as they are, and the others are made from `sources`."""

    def __init__(
        self, workshop: Workshop, kept: Mapping[str, Hosted], sources: Mapping[str, Source]
    ) -> None:
        self.models, self.made = dict(kept), list[Hosted]()
        self._workshop, self._sources = workshop, sources
        self._parts = cache_parts({**{name: x.source for name, x in kept.items()}, **sources})
        self._loading: list[str] = []

    def make_all(self) -> None:
        for name in self._sources:
            self._make(name)

    def discard(self) -> None:
        while self.made:
            self.made.pop().close()

    def _make(self, name: str) -> Hosted:
        if name in self.models:
            return self.models[name]
        if name in self._loading:
            raise ModelError(f"ensembles form a cycle: {' -> '.join([*self._loading, name])}")
        if not (source := self._sources.get(name)):
            raise ModelError(f"a step names the model {name!r}, which is not in the repository")
        self._loading.append(name)
        with naming_model(name):
            self.models[name] = model = (
                Ensemble(source, self._make)
                if source.is_ensemble
                else self._workshop.make(source, self._parts.get(name))
            )
        self.made.append(model)
        return self.models[self._loading.pop()]
