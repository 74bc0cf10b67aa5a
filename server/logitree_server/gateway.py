"""Another server's models, reached over gRPC and served as if they were our own."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from logitree.core.errors import (
    STREAM_STATUS,
    InvalidRequestError,
    LogitreeError,
    ServerError,
    UnavailableError,
    from_status,
    from_stream,
)
from logitree.core.offload import offload
from logitree_nodes import Request, Tensors
from logitree_server.host.catalog import Catalog
from logitree_server.host.config import ModelConfig
from logitree_server.host.model import Model, OnPart
from logitree_server.protocol import grpc_messages

_log = logging.getLogger(__name__)

_CHANNEL = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.enable_http_proxy", 0),
]
_ASKING_SECONDS = 5


class _Upstream(Catalog):
    def __init__(self, stub: Any) -> None:
        super().__init__()
        self._stub = stub

    async def ready(self) -> bool:
        try:
            reply = await self._stub.ServerReady(pb.ServerReadyRequest(), timeout=_ASKING_SECONDS)
        except grpc.RpcError:
            return False
        return bool(reply.ready)


@asynccontextmanager
async def upstream(address: str) -> AsyncIterator[Catalog]:
    """The models are those that it has now."""
    async with grpc.aio.insecure_channel(address.removeprefix("grpc://"), _CHANNEL) as channel:
        catalog = _Upstream(stub := GRPCInferenceServiceStub(channel))
        try:
            index = await stub.RepositoryIndex(
                pb.RepositoryIndexRequest(ready=True), timeout=_ASKING_SECONDS
            )
            for entry in sorted(index.models, key=lambda entry: int(entry.version)):
                reply = await stub.ModelConfig(
                    pb.ModelConfigRequest(name=entry.name), timeout=_ASKING_SECONDS
                )
                catalog.models[entry.name] = _Remote(reply.config, entry.version, stub)
        except grpc.RpcError as error:
            raise UnavailableError(
                f"cannot list the models of {address} ({error.code().name}): "
                "--upstream is the gRPC port of a running Triton, with no TLS and no key"
            ) from None
        yield catalog


class _Remote(Model):
    def __init__(self, config: ModelConfig, version: str, stub: Any) -> None:
        super().__init__(config, version)
        self._stub = stub

    async def _run(self, request: Request, on_part: OnPart | None) -> Tensors:
        size = sum(array.size for array in request.inputs.values())
        message = await offload(size, lambda: grpc_messages.encode_request(self.name, request))
        with self._translating_errors():
            if not self.decoupled:
                return grpc_messages.decode_response(await self._stub.ModelInfer(message))
            call = self._stub.ModelStreamInfer([message], metadata=[(STREAM_STATUS, "true")])
            try:
                return await self._last_response(call, on_part)
            finally:
                call.cancel()

    async def _last_response(self, call: Any, on_part: OnPart | None) -> Tensors:
        async for streamed in call:
            if streamed.error_message:
                raise self._passed_on(from_stream(streamed.error_message))
            outputs = grpc_messages.decode_response(response := streamed.infer_response)
            if response.parameters["triton_final_response"].bool_param:
                return outputs
            if not on_part:
                raise InvalidRequestError("this answer comes in parts: call the model on a stream")
            on_part(outputs)
        raise UnavailableError("the upstream server ended the stream early")

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            error = from_status(failure.code().name, failure.details() or "")
            raise self._passed_on(error) from None

    def _passed_on(self, error: LogitreeError) -> LogitreeError:
        if not isinstance(error, ServerError | UnavailableError):
            return error
        # Its own words may hold a stack, a path or an address.
        _log.error("Model %r failed upstream with %s", self.name, error.grpc_status)
        _log.debug("%s", error)
        return type(error)(f"model {self.name!r} failed upstream")
