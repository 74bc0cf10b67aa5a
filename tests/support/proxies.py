"""Real proxies with the configs that are shipped, moved to loopback and free ports."""

import re
import socket
import socketserver
import struct
import threading
from contextlib import contextmanager

from tests.support import servers


class Names(socketserver.BaseRequestHandler):
    """Answers DNS questions from `server.addresses`, as Docker does for its containers."""

    def handle(self):
        query, channel = self.request
        end = query.index(0, 12)
        name, wants_ipv4 = query[13:end].decode(), query[end + 1 : end + 3] == b"\0\1"
        address, answer = self.server.addresses.get(name), b""
        if address and wants_ipv4:
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(address)
        flags = 0x8180 if address else 0x8183
        head = query[:2] + struct.pack("!5H", flags, 1, bool(answer), 0, 0)
        channel.sendto(head + query[12 : end + 5] + answer, self.client_address)


@contextmanager
def _name_server(addresses):
    with socketserver.UDPServer(("127.0.0.1", 0), Names) as names:
        names.addresses = addresses
        threading.Thread(target=names.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield names.server_address[1]
        finally:
            names.shutdown()


@contextmanager
def haproxy(replicas, folder, addresses=None, edit=str):
    """It finds replica-N in `addresses`, which may change while it runs."""
    config, ports = edit((servers.ROOT / "deploy/haproxy.cfg").read_text()), servers.free_ports(2)
    addresses = {} if addresses is None else addresses
    for number, replica in enumerate(replicas, 1):
        for usual, own in (8000, replica.http), (8001, replica.grpc):
            addresses[name := f"replica-{number}"], port = own.split(":")
            config = config.replace(f"{name}:{usual} ", f"{name}:{port} ")
        line = rf"(?m)^(    server {name} .* check port) 8000"
        config = re.sub(line, rf"\1 {replica.http.split(':')[1]}", config)
    for usual, port in zip((8000, 8001), ports, strict=True):
        config = config.replace(f"bind :{usual}", f"bind 127.0.0.1:{port}")
    with _name_server(addresses) as names:
        config = config.replace("parse-resolv-conf", f"nameserver own 127.0.0.1:{names}")
        (path := folder / "haproxy.cfg").write_text(config)
        with _proxy(["haproxy", "-db", "-f", path], config, ports) as proxy:
            found, ready = "administratively READY", config.count("\n    server ")
            servers.wait(proxy.process, proxy.log, lambda: proxy.output.count(found) >= ready)
            yield proxy


@contextmanager
def _proxy(command, config, ports):
    assert not re.search(r"(?m)^[^#]*\b800[01]\b", config), "a port that the tests do not own"
    with servers.running(command) as (process, log):
        servers.wait(process, log, lambda: all(map(servers.listens, ports)))
        yield servers.Server(*(f"127.0.0.1:{port}" for port in ports), process, log)
