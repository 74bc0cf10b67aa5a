"""KServe v2 over gRPC, on tritonclient's generated stubs."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

from logitree.core.errors import MOST_GRPC_BYTES, STREAM_STATUS, NotFoundError, with_remedy
from logitree.core.offload import offload
from logitree_nodes import Request, Tensors
from logitree_server.host.catalog import Catalog
from logitree_server.host.model import Model
from logitree_server.protocol import control, grpc_messages, metadata
from logitree_server.protocol.grpc_guard import Guard, for_caller
from logitree_server.protocol.grpc_messages import BULK
from logitree_server.protocol.grpc_streams import multiplex
from logitree_server.settings import Limits


def grpc_server(catalog: Catalog, limits: Limits, guard: Guard) -> grpc.aio.Server:
    most = (1 << 31) - 1
    options = {
        "grpc.max_receive_message_length": min(limits.body_bytes, MOST_GRPC_BYTES),
        "grpc.max_connection_idle_ms": min(1000 * limits.idle_seconds, most),
        "grpc.server_handshake_timeout_ms": min(1000 * limits.idle_seconds, most),
        "grpc.so_reuseport": 0,  # Otherwise two servers share one port without a word.
    }
    server = grpc.aio.server(options=list(options.items()), interceptors=[guard])
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(_Service(catalog, limits), server)
    names = [service.full_name for service in pb.DESCRIPTOR.services_by_name.values()]
    reflection.enable_server_reflection([*names, reflection.SERVICE_NAME], server)
    return server


class _Service(service_pb2_grpc.GRPCInferenceServiceServicer):  # type: ignore[misc]
    def __init__(self, catalog: Catalog, limits: Limits) -> None:
        self._catalog, self._limits = catalog, limits

    async def ServerLive(self, _: Any, context: Any) -> Any:
        return pb.ServerLiveResponse(live=self._catalog.live)

    async def ServerReady(self, _: Any, context: Any) -> Any:
        return pb.ServerReadyResponse(ready=await self._catalog.ready())

    async def ServerMetadata(self, _: Any, context: Any) -> Any:
        return pb.ServerMetadataResponse(**metadata.server_metadata())

    async def RepositoryIndex(self, message: Any, context: Any) -> Any:
        control.check_repository(message.repository_name)
        entries = await control.index(self._catalog, ready=message.ready)
        return pb.RepositoryIndexResponse(models=entries)

    async def RepositoryModelLoad(self, message: Any, context: Any) -> Any:
        control.check_repository(message.repository_name)
        await control.load(self._catalog, message.model_name, message.parameters)
        return pb.RepositoryModelLoadResponse()

    async def RepositoryModelUnload(self, message: Any, context: Any) -> Any:
        control.check_repository(message.repository_name)
        parameters = {
            name: value.bool_param if value.HasField("bool_param") else None
            for name, value in message.parameters.items()
        }
        await control.unload(self._catalog, message.model_name, parameters)
        return pb.RepositoryModelUnloadResponse()

    async def ModelReady(self, message: Any, context: Any) -> Any:
        try:
            self._catalog.find(message.name, message.version)
        except NotFoundError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=await self._catalog.ready())

    async def ModelMetadata(self, message: Any, context: Any) -> Any:
        model = self._catalog.find(message.name, message.version)
        return pb.ModelMetadataResponse(**metadata.model_metadata(model))

    async def ModelConfig(self, message: Any, context: Any) -> Any:
        model = self._catalog.find(message.name, message.version)
        return pb.ModelConfigResponse(config=model.config)

    async def ModelStatistics(self, message: Any, context: Any) -> Any:
        return await metadata.statistics(self._catalog, message.name, message.version)

    async def ModelInfer(self, message: Any, context: Any) -> Any:
        model, request = await self._read(message)
        return await _respond(model, message, await model.infer(request))

    async def ModelStreamInfer(
        self, messages: AsyncIterator[Any], context: Any
    ) -> AsyncIterator[Any]:
        """An error is one more response, unless a header asks for a status in its place."""
        headers = dict(context.invocation_metadata() or ())
        abort = "true" in (headers.get("triton_grpc_error"), headers.get(STREAM_STATUS))
        answers = functools.partial(self._stream_answers, abort=abort)
        async with aclosing(multiplex(messages, answers, self._is_decoupled)) as responses:
            async for response in responses:
                yield response

    async def _stream_answers(self, message: Any, *, abort: bool) -> AsyncGenerator[Any, None]:
        try:
            model, request = await self._read(message)
            async with aclosing(model.stream(request)) as stream:
                async for outputs, last in stream:
                    yield _streamed(await _respond(model, message, outputs), last=last)
        except Exception as raised:
            if abort:
                raise for_caller(raised) from None
            failure = with_remedy(str(for_caller(raised)))
            yield _streamed(pb.ModelInferResponse(id=message.id), last=True, failure=failure)

    def _is_decoupled(self, message: Any) -> bool:
        model = self._catalog.models.get(message.model_name)
        return model is not None and model.decoupled

    async def _read(self, message: Any) -> tuple[Model, Request]:
        model = self._catalog.find(message.model_name, message.model_version)
        size = grpc_messages.values_in(message)
        return model, await offload(size, lambda: grpc_messages.decode(message, self._limits))


async def _respond(model: Model, message: Any, outputs: Tensors) -> Any:
    response = pb.ModelInferResponse(
        model_name=model.name, model_version=model.version, id=message.id
    )
    size = sum([x.size // (1 if x.dtype == object else BULK) for x in outputs.values()])
    return await offload(size, lambda: grpc_messages.encode(outputs, response))


def _streamed(response: Any, *, last: bool, failure: str = "") -> Any:
    response.parameters["triton_final_response"].bool_param = last
    return pb.ModelStreamInferResponse(infer_response=response, error_message=failure)
