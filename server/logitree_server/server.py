"""Serves a repository on two ports until a signal stops it."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import uvicorn

from logitree_server.app import http_app
from logitree_server.host.repository import Repository
from logitree_server.protocol.grpc_service import grpc_server

_log = logging.getLogger(__name__)

_GRACE_SECONDS = 30
_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep a connection, so that they close it first.


@dataclass(frozen=True)
class Ports:
    """Bound early, so that a port in use is reported before a model is fetched and loaded."""

    http: socket.socket
    grpc: socket.socket

    @staticmethod
    def bind(host: str, http_port: int, grpc_port: int) -> "Ports":
        if http_port == grpc_port != 0:
            raise OSError(f"HTTP and gRPC cannot share port {http_port}")
        return Ports(_bind(host, http_port, "HTTP"), _bind(host, grpc_port, "gRPC"))


async def serve(repository: Repository, ports: Ports, ready: Callable[[str, str], None]) -> None:
    """Calls `ready` with the HTTP and gRPC addresses once both accept connections."""
    app = http_app(repository)
    http = _HttpServer(
        uvicorn.Config(
            app,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
    )
    grpc, grpc_address = grpc_server(repository), _address(ports.grpc)
    ports.grpc.close()  # gRPC cannot take over a socket, so this one only kept its place.
    grpc.add_insecure_port(grpc_address)
    await grpc.start()
    stopping = []

    def stop() -> None:
        if http.should_exit:
            os._exit(130)
        _log.info(
            "Stopping: running calls get %d s to finish. Ctrl-C stops at once.", _GRACE_SECONDS
        )
        http.should_exit = True
        stopping.append(asyncio.create_task(grpc.stop(_GRACE_SECONDS)))

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    ready(_address(ports.http), grpc_address)
    await http.serve([ports.http])
    await asyncio.gather(*stopping)


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `serve` handles them, for both protocols.


def _bind(host: str, port: int, purpose: str) -> socket.socket:
    try:
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
        )
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
        bound.listen()  # Until then, another server could bind it too.
    except OSError as error:
        raise OSError(
            f"cannot serve {purpose} on {host}:{port}: {error.strerror}. "
            f"Choose another --{purpose.lower()}-port or --host"
        ) from None
    return bound


def _address(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if bound.family == socket.AF_INET6 else f"{host}:{port}"
