"""One model of the upstream server."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import grpc
from tritonclient.grpc import service_pb2 as pb

from logitree.core.errors import (
    STREAM_STATUS,
    InvalidRequestError,
    LogitreeError,
    NotFoundError,
    ServerError,
    UnavailableError,
    from_status,
    from_stream,
)
from logitree.core.offload import offload
from logitree_nodes import Request, Tensors
from logitree_server import logs
from logitree_server.host.config import ModelConfig
from logitree_server.host.model import Model, OnPart
from logitree_server.protocol import grpc_messages

_log = logging.getLogger(__name__)

ASKING_SECONDS = 5
_GONE = re.compile(r"Request for unknown model|requested model .*is not available")
_ID = re.compile(r"\[request id: [^\]]*\] ")  # Triton's, in an error. Callers have a header for it.


def is_gone(message: str | None) -> bool:
    """Triton's status for a model that it has unloaded is that of a server that is down."""
    return bool(_GONE.match(message or ""))


class Remote(Model):
    def __init__(self, config: ModelConfig, version: str, stub: Any) -> None:
        super().__init__(config, version)
        self._stub = stub

    async def statistics(self) -> Any:
        """The upstream server's own, which has an ensemble's steps, and all of its callers."""
        asked = pb.ModelStatisticsRequest(name=self.name, version=self.version)
        with suppress(NotFoundError), self._translating_errors():
            return (await self._stub.ModelStatistics(asked, timeout=ASKING_SECONDS)).model_stats[0]
        return pb.ModelStatistics()  # It has just gone.

    async def _run(self, request: Request, on_part: OnPart | None) -> Tensors:
        size = sum(array.size for array in request.inputs.values())
        message = await offload(size, lambda: grpc_messages.encode_request(self.name, request))
        message.id = logs.request_id()  # Triton logs this, and a proxy the header.
        headers = [("x-request-id", message.id)]
        with self._translating_errors():
            if not self.decoupled:
                response = await self._stub.ModelInfer(message, metadata=headers)
                return grpc_messages.decode_response(response)
            headers.append((STREAM_STATUS, "true"))
            call = self._stub.ModelStreamInfer([message], metadata=headers)
            try:
                return await self._last_response(call, on_part)
            finally:
                call.cancel()

    async def _last_response(self, call: Any, on_part: OnPart | None) -> Tensors:
        async for streamed in call:
            if streamed.error_message:
                raise self._passed_on(from_stream(_ID.sub("", streamed.error_message, 1)))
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
            message = _ID.sub("", failure.details() or "", 1)
            status = "NOT_FOUND" if is_gone(message) else failure.code().name
            raise self._passed_on(from_status(status, message)) from None

    def _passed_on(self, error: LogitreeError) -> LogitreeError:
        if not isinstance(error, ServerError | UnavailableError):
            return error
        # Its own words may hold a stack, a path or an address.
        _log.error("Model %r failed upstream with %s", self.name, error.grpc_status)
        _log.debug("%s", error)
        return type(error)(f"model {self.name!r} failed upstream")
