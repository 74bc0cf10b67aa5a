"""What every gRPC call goes through: its id, the key, the limit on streams, and the metrics."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any

import grpc

from logitree.core.errors import (
    LogitreeError,
    OverloadedError,
    ServerError,
    UnavailableError,
    with_remedy,
)
from logitree_server import logs
from logitree_server.access import check_key
from logitree_server.metrics import Metrics
from logitree_server.settings import Settings

_log = logging.getLogger(__name__)

_HEALTH = {"ServerLive", "ServerReady", "ModelReady"}
_SILENT_SECONDS = 1  # Enough for a message that was on its way at the signal.


def for_caller(error: Exception) -> LogitreeError:
    if isinstance(error, LogitreeError):
        return error
    _log.error("A gRPC call failed", exc_info=error)
    return ServerError("internal error")


class Guard(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics, self._streams = settings, metrics, 0
        self._stopping, self._reads = False, set[asyncio.Timeout]()

    def stop(self) -> None:
        """From now on, a stream whose caller is silent ends once its running calls have."""
        self._stopping = True
        for read in self._reads:
            read.reschedule(asyncio.get_running_loop().time() + _SILENT_SECONDS)

    async def intercept_service(self, find: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if not (handler := await find(details)):
            return None
        method, headers = details.method.rpartition("/")[2], dict(details.invocation_metadata or ())
        watch = partial(self._watching, method, headers.get("x-request-id", ""))
        try:
            if method not in _HEALTH:
                check_key(self._settings.api_key, headers.get("authorization", "").encode())
        except LogitreeError as error:  # As a stream, so that its message is never read.
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, watch, error))
        if handler.unary_unary:
            return handler._replace(unary_unary=partial(_unary, watch, handler.unary_unary))
        if handler.stream_stream:
            return handler._replace(
                stream_stream=partial(self._stream, watch, handler.stream_stream)
            )
        return handler

    async def _stream(
        self, watch: Any, method: Any, messages: Any, context: Any
    ) -> AsyncIterator[Any]:
        async with watch(context):
            if self._streams >= (most := self._settings.limits.max_streams):
                # Python's client loses a status that comes while it is still writing.
                with suppress(TimeoutError):
                    await asyncio.wait_for(anext(aiter(messages), None), timeout=1)
                raise OverloadedError.because(f"{most} streams are open (--max-streams)")
            self._streams += 1
            cut = asyncio.Event()
            try:
                async with aclosing(method(self._until_silent(messages, cut), context)) as stream:
                    async for response in stream:
                        yield response
            finally:
                self._streams -= 1
            if cut.is_set():  # With OK, a caller would take what it sent since for answered.
                raise UnavailableError("the server is stopping")

    async def _until_silent(self, messages: Any, cut: asyncio.Event) -> AsyncIterator[Any]:
        unread = aiter(messages)
        while True:
            try:
                async with asyncio.timeout(_SILENT_SECONDS if self._stopping else None) as read:
                    self._reads.add(read)
                    message = await anext(unread, None)
            except TimeoutError:
                cut.set()
                return
            finally:
                self._reads.discard(read)
            if message is None:
                return
            yield message

    @asynccontextmanager
    async def _watching(self, method: str, given_id: str, context: Any) -> AsyncIterator[None]:
        status, started = "CANCELLED", time.monotonic()
        trailers = (("x-request-id", logs.begin_request(given_id)),)
        context.set_trailing_metadata(trailers)
        try:
            yield
            status = "OK"
        except NotImplementedError:
            await context.abort(grpc.StatusCode[status := "UNIMPLEMENTED"], f"there is no {method}")
        except Exception as raised:
            status = (error := for_caller(raised)).grpc_status
            await context.abort(grpc.StatusCode[status], with_remedy(str(error)), trailers)
        finally:
            if method not in _HEALTH:
                self._metrics.record("grpc", method, status, started)


async def _unary(watch: Any, method: Any, message: Any, context: Any) -> Any:
    async with watch(context):
        return await method(message, context)


async def _refuse(watch: Any, error: Exception, _: Any, context: Any) -> None:
    async with watch(context):
        raise error
