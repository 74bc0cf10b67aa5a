"""Limits on HTTP connections that have no request in progress, for which uvicorn has no setting.

A connection is idle until a request's headers are whole, however slowly they come.
"""

import asyncio
import os
import socket
from contextlib import suppress
from typing import Any

import httptools
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from logitree_server.settings import Limits

_HEADER_BYTES = 1 << 16


class Connections:
    """uvicorn takes `protocol` for its `http` option, and this as its application."""

    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._app, self.limits = app, limits
        self.idle: dict[_Connection, asyncio.TimerHandle] = {}  # Oldest first.

    def protocol(self, *, app_state: dict[str, Any], **others: Any) -> asyncio.Protocol:
        state = dict(app_state)  # Each of its requests gets a copy.
        state["connection"] = _Connection(self, AutoHTTPProtocol(app_state=state, **others))  # type: ignore[call-arg]
        return state["connection"]  # type: ignore[no-any-return]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        finally:
            scope["state"]["connection"].answered()

    def hang_up(self) -> None:
        for connection in list(self.idle):
            connection.hang_up()


class _Connection(asyncio.Protocol):
    """Passes all on to uvicorn's protocol. Its own parser only finds where the headers end."""

    def __init__(self, owner: Connections, inner: asyncio.Protocol) -> None:
        self._owner, self._inner, self._limits = owner, inner, owner.limits
        self._parser = httptools.HttpRequestParser(self)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)
        self._unanswered = self._idle_bytes = 0
        self._in_body = False
        self.pause_writing, self.resume_writing = inner.pause_writing, inner.resume_writing  # type: ignore[method-assign]

    def connection_made(self, transport: Any) -> None:
        self._inner.connection_made(transport)
        self._transport, self._socket = transport, transport.get_extra_info("socket")
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):  # For a reply that is not read.
            milliseconds = min(1000 * self._limits.idle_seconds, (1 << 31) - 1)
            self._socket.setsockopt(socket.IPPROTO_TCP, option, milliseconds)
        self._rest()

    def connection_lost(self, exc: Exception | None) -> None:
        self._wake()
        self._inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        in_body = self._in_body  # The rest of a refused one is read, so that its sender sees why.
        try:
            with suppress(httptools.HttpParserUpgrade):
                self._parser.feed_data(data)
        except httptools.HttpParserError:
            cause = b"this is not valid HTTP/1.1: check the URL's scheme, and that it has no space"
            return self._refuse(b"400 Bad Request", cause + b". gRPC has a port of its own")
        self._idle_bytes += 0 if self._unanswered or in_body else len(data)
        if self._idle_bytes > _HEADER_BYTES:
            cause = b"the headers are over the fixed limit of 64 KiB"
            return self._refuse(b"431 Request Header Fields Too Large", cause)
        return self._inner.data_received(data)

    def on_headers_complete(self) -> None:
        self._wake()
        self._in_body, self._unanswered = True, self._unanswered + 1

    def on_message_complete(self) -> None:
        self._in_body = False

    def answered(self) -> None:
        self._unanswered -= 1
        if not (self._unanswered or self._transport.is_closing()):
            self._rest()

    def hang_up(self) -> None:
        """TLS waits for the peer's goodbye, which a pooled connection never sends."""
        self._wake()
        if (transport := self._transport).is_closing():
            return
        impatient = transport.get_extra_info("sslcontext") and not transport.get_write_buffer_size()
        transport.close()
        if impatient:
            with suppress(OSError), socket.socket(fileno=os.dup(self._socket.fileno())) as raw:
                raw.shutdown(socket.SHUT_RD)

    def _refuse(self, status: bytes, cause: bytes) -> None:
        body = b'{"error":"%b"}' % cause
        self._transport.write(
            b"HTTP/1.1 %b\r\nconnection: close\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\n\r\n%b" % (status, len(body), body)
        )
        self._transport.close()

    def _rest(self) -> None:
        idle, loop = self._owner.idle, asyncio.get_running_loop()
        idle[self] = loop.call_later(self._limits.idle_seconds, self.hang_up)
        if len(idle) > self._limits.max_idle_connections:
            next(iter(idle)).hang_up()

    def _wake(self) -> None:
        self._idle_bytes = 0
        if timer := self._owner.idle.pop(self, None):
            timer.cancel()
