"""The upstream server's models, as they come and go."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from logitree.core.errors import InvalidRequestError, UnavailableError
from logitree_nodes import ModelError
from logitree_server.gateway.link import Link
from logitree_server.gateway.model import ASKING_SECONDS, Remote, is_gone
from logitree_server.host.catalog import Catalog, Entry
from logitree_server.host.model import Model

_log = logging.getLogger(__name__)

_PAUSE_SECONDS = 2  # Triton tells nobody of a change.


@asynccontextmanager
async def upstream(link: Link, *, control: bool) -> AsyncIterator[Catalog]:
    async with link.channel() as channel:
        kind = _Controlled if control else _Upstream
        catalog = kind(GRPCInferenceServiceStub(channel))
        try:
            await catalog.refresh()
        except grpc.RpcError as error:
            raise UnavailableError(
                f"cannot list the models of {link.address}. --upstream is the gRPC port of a "
                "running Triton with no key. With TLS it starts with grpcs://, and may need "
                f"--upstream-ca-cert or --upstream-cert. gRPC says: {error.details()}"
            ) from None
        following = asyncio.create_task(catalog.follow())
        try:
            yield catalog
        finally:
            following.cancel()


class _Upstream(Catalog):
    def __init__(self, stub: Any) -> None:
        super().__init__()
        self._stub = stub
        self._refreshing = asyncio.Lock()  # So that an older list never replaces a newer one.
        self._unusable = set[str]()

    async def ready(self) -> bool:
        try:
            reply = await self._stub.ServerReady(pb.ServerReadyRequest(), timeout=ASKING_SECONDS)
        except grpc.RpcError:
            return False
        return bool(reply.ready)

    async def follow(self) -> None:
        """While it is away its models stay listed, so that callers get 503 and try again."""
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            with suppress(grpc.RpcError):
                await self.refresh()

    async def refresh(self) -> None:
        async with self._refreshing:
            asked = pb.RepositoryIndexRequest(ready=True)
            index = await self._stub.RepositoryIndex(asked, timeout=ASKING_SECONDS)
            by_age = sorted(index.models, key=lambda entry: (entry.name, int(entry.version)))
            newest = {entry.name: entry.version for entry in by_age}
            found = {name: await self._model(name, version) for name, version in newest.items()}
            self._offer({name: model for name, model in found.items() if model})

    async def _model(self, name: str, version: str) -> Model | None:
        """A swap may change a config and keep its version."""
        try:
            asked = pb.ModelConfigRequest(name=name)
            config = (await self._stub.ModelConfig(asked, timeout=ASKING_SECONDS)).config
        except grpc.RpcError as error:
            if is_gone(error.details()):
                return None
            raise
        if (known := self.models.get(name)) and (known.version, known.config) == (version, config):
            return known
        try:
            return Remote(config, version, self._stub)
        except ModelError as error:
            if name not in self._unusable:
                self._unusable.add(name)
                _log.warning("Model %r is left out, since %s", name, error)
            return None


class _Controlled(_Upstream):
    """Its callers run the upstream server, so they read that one's own words."""

    async def index(self) -> list[Entry]:
        call = self._stub.RepositoryIndex(pb.RepositoryIndexRequest(), timeout=ASKING_SECONDS)
        entries = (await self._answered(call)).models
        return [Entry(own.name, own.version, own.state, own.reason) for own in entries]

    async def load(self, name: str) -> None:
        asked = pb.RepositoryModelLoadRequest(model_name=name)
        await self._answered(self._stub.RepositoryModelLoad(asked))
        await self._answered(self.refresh())

    async def unload(self, name: str, dependents: bool = False) -> None:
        asked = pb.RepositoryModelUnloadRequest(model_name=name)
        asked.parameters["unload_dependents"].bool_param = dependents
        await self._answered(self._stub.RepositoryModelUnload(asked))
        await self._answered(self.refresh())

    async def _answered(self, call: Awaitable[Any]) -> Any:
        try:
            return await call
        except grpc.RpcError as error:
            # Triton's status says little: it has UNAVAILABLE for model control that is off.
            if error.code().name != "DEADLINE_EXCEEDED" and await self._is_live():
                raise InvalidRequestError(f"the upstream server says: {error.details()}") from None
            raise UnavailableError("the upstream server does not answer") from None

    async def _is_live(self) -> bool:
        with suppress(grpc.RpcError):
            await self._stub.ServerLive(pb.ServerLiveRequest(), timeout=ASKING_SECONDS)
            return True
        return False
