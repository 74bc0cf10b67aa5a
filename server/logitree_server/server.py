"""Serves a catalog on two ports until a signal stops it."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import uvicorn

from logitree_server.app import http_app
from logitree_server.host.catalog import Catalog
from logitree_server.metrics import Metrics
from logitree_server.protocol.connections import Connections
from logitree_server.protocol.grpc_guard import Guard
from logitree_server.protocol.grpc_service import grpc_server
from logitree_server.settings import Settings

_log = logging.getLogger(__name__)


def check(settings: Settings) -> None:
    """Before a model is fetched. The ports close again, so that no caller waits for it to load."""
    if settings.http_port == settings.grpc_port != 0:
        raise OSError(f"HTTP and gRPC cannot share port {settings.http_port}: change --grpc-port")
    with ExitStack() as stack:
        for port, purpose in (settings.http_port, "HTTP"), (settings.grpc_port, "gRPC"):
            stack.enter_context(_bind(settings.host, port, purpose))
    if settings.tls:
        _check_tls(*settings.tls)


def _check_tls(chain: Path, key: Path) -> None:
    """OpenSSL's errors do not say which of the two files is at fault."""
    for flag, path, mark in ("cert", chain, "CERTIFICATE"), ("key", key, "PRIVATE KEY"):
        try:
            held = path.read_bytes()
        except OSError as error:
            raise OSError(f"cannot read --tls-{flag} {path}: {error.strerror}") from None
        if f"{mark}-----".encode() not in held:
            raise OSError(f"--tls-{flag} {path} must be PEM, with a line that has BEGIN {mark}")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except ssl.SSLError as error:
        cause = (error.reason or "damaged, or with a password").lower().replace("_", " ")
        raise OSError(
            f"cannot use --tls-cert {chain} with --tls-key {key} ({cause}): "
            "the key must be the certificate's own, and have no password"
        ) from None


async def serve(catalog: Catalog, settings: Settings, ready: Callable[[str, str], None]) -> None:
    """Calls `ready` with the HTTP and gRPC URLs once both accept connections."""
    limits, metrics, secure = settings.limits, Metrics(catalog), "s" if settings.tls else ""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # The usual 1,024 open files would be the lowest limit of all.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    catalog.limit_streams(limits.max_streams)
    guard = Guard(settings, metrics)
    connections = Connections(http_app(catalog, settings, metrics), limits)
    http, rpc = _http_server(connections, settings), grpc_server(catalog, limits, guard)
    listening = _bind(settings.host, settings.http_port, "HTTP")
    # gRPC cannot take a socket over.
    with _bind(settings.host, settings.grpc_port, "gRPC") as free:
        grpc_address = _address(free)
    _add_port(rpc, grpc_address, settings.tls)
    await rpc.start()
    gc.freeze()  # What is loaded stays, and walking it would stall each large reply.
    gc.set_threshold(2000)  # As from Python 3.13. A pass on a GPU makes thousands of objects.
    stopping = []

    def stop() -> None:
        if http.should_exit:
            os._exit(130)
        _log.info("Stopping: running calls get %d s. Ctrl-C stops at once.", limits.grace_seconds)
        http.should_exit = True
        guard.stop()
        connections.hang_up()
        stopping.append(asyncio.create_task(rpc.stop(limits.grace_seconds)))

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    ready(f"http{secure}://{_address(listening)}", f"grpc{secure}://{grpc_address}")
    await http.serve([listening])
    await asyncio.gather(*stopping, *http.server_state.tasks)


def _add_port(rpc: grpc.aio.Server, address: str, tls: tuple[Path, Path] | None) -> None:
    try:
        if tls:
            chain, key = (path.read_bytes() for path in tls)
            rpc.add_secure_port(address, grpc.ssl_server_credentials([(key, chain)]))
        else:
            rpc.add_insecure_port(address)
    except RuntimeError:  # All that gRPC says, whatever the cause.
        remedy = "--tls-key must be an RSA or ECDSA key" if tls else "choose another --grpc-port"
        raise OSError(f"cannot serve gRPC on {address}: {remedy}") from None


def _http_server(connections: Connections, settings: Settings) -> uvicorn.Server:
    chain, key = settings.tls or (None, None)
    config = uvicorn.Config(
        connections,
        http=connections.protocol,  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=settings.limits.idle_seconds,
        timeout_graceful_shutdown=settings.limits.grace_seconds,
        ssl_certfile=chain,
        ssl_keyfile=key,
    )
    return _HttpServer(config)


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
        bound.listen(2048)  # Until then, another server could bind it too.
    except UnicodeError:
        raise OSError(f"--host must be an address or a host's name, not {host!r}") from None
    except OSError as error:
        raise OSError(
            f"cannot serve {purpose} on {host}:{port}: {error.strerror}. "
            f"Choose another --{purpose.lower()}-port or --host"
        ) from None
    return bound


def _address(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if bound.family == socket.AF_INET6 else f"{host}:{port}"
