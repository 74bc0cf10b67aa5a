"""uvicorn's HTTP protocol, with limits on connections that have no request in progress."""

import asyncio
import os
import socket
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from logitree_server.settings import Limits

_HEADER_BYTES = 1 << 16


def limited_protocol(limits: Limits) -> type[asyncio.Protocol]:
    idle: dict[Any, asyncio.TimerHandle] = {}  # Oldest first.

    class Protocol(HttpToolsProtocol):
        """A connection is idle until a request's headers are whole, however slowly they come."""

        _idle_bytes, _in_body = 0, False

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._socket = transport.get_extra_info("socket")
            if option := getattr(socket, "TCP_USER_TIMEOUT", None):  # For a reply that is not read.
                milliseconds = min(1000 * limits.idle_seconds, (1 << 31) - 1)
                self._socket.setsockopt(socket.IPPROTO_TCP, option, milliseconds)
            self._rest()

        def connection_lost(self, exc: Exception | None) -> None:
            self._wake()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            # The rest of a refused body is read, so that its sender sees why.
            in_body = self._in_body
            super().data_received(data)
            self._idle_bytes += len(data) if self in idle and not in_body else 0
            if self._idle_bytes > _HEADER_BYTES and not self.transport.is_closing():
                cause = b"the headers are over the fixed limit of 64 KiB"
                self._refuse(b"431 Request Header Fields Too Large", cause)

        def send_400_response(self, msg: str) -> None:
            cause = b"this is not valid HTTP/1.1: check the URL's scheme, and that it has no space"
            self._refuse(b"400 Bad Request", cause + b". gRPC has a port of its own")

        def _refuse(self, status: bytes, cause: bytes) -> None:
            body = b'{"error":"%b"}' % cause
            self.transport.write(
                b"HTTP/1.1 %b\r\nconnection: close\r\ncontent-type: application/json\r\n"
                b"content-length: %d\r\n\r\n%b" % (status, len(body), body)
            )
            self.transport.close()

        def on_headers_complete(self) -> None:
            self._wake()
            self._in_body = True
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._in_body = False
            super().on_message_complete()

        def on_response_complete(self) -> None:
            if not (self.pipeline or self.transport.is_closing()):
                self._rest()
            super().on_response_complete()

        def shutdown(self) -> None:
            self._hang_up() if self in idle else super().shutdown()

        def _hang_up(self) -> None:
            """TLS waits for the peer's goodbye, which a pooled connection never sends."""
            if self.transport.is_closing():
                return
            impatient = self.scheme == "https" and not self.transport.get_write_buffer_size()
            self.transport.close()
            if impatient:
                with suppress(OSError), socket.socket(fileno=os.dup(self._socket.fileno())) as raw:
                    raw.shutdown(socket.SHUT_RD)

        def _rest(self) -> None:
            self._wake()
            idle[self] = self.loop.call_later(limits.idle_seconds, self._hang_up)
            if len(idle) > limits.max_idle_connections:
                idle.pop(oldest := next(iter(idle))).cancel()
                oldest._hang_up()

        def _wake(self) -> None:
            self._idle_bytes = 0
            if timer := idle.pop(self, None):
                timer.cancel()

    return Protocol
