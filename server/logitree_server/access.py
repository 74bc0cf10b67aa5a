"""Who may call what."""

import hmac
import re
import socket
from collections.abc import Mapping
from ipaddress import ip_address

from logitree.core.errors import UnauthorizedError
from logitree_server.settings import Settings

_ADDRESS = re.compile(r"[\d.]+|\[[\da-f:.]+\]")  # No site can take one for its name.


def check_key(key: str | None, authorization: bytes) -> None:
    scheme, _, given = authorization.partition(b" ")
    if key and not (
        hmac.compare_digest(given.strip(), key.encode()) and scheme.lower() == b"bearer"
    ):
        raise UnauthorizedError("the API key is missing or wrong: send `Authorization: Bearer KEY`")


class Browsers:
    """Keeps other sites' pages from a server that has no key, since a browser would send to it.

    Such a page shows in the Origin header. If its site's name has been made to lead to this
    machine, it shows in the Host header alone.
    """

    def __init__(self, settings: Settings) -> None:
        self._origins = set(settings.allowed_origins)
        own = "localhost", "host.docker.internal", socket.gethostname(), settings.host
        self._names = {name.lower() for name in (*own, *settings.allowed_hosts)}
        self._is_open = not _is_loopback(settings.host)
        self._takes_any_host = "*" in self._names or (self._is_open and not settings.allowed_hosts)

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        host, origin = (headers.get(x, b"").decode("latin-1").lower() for x in (b"host", b"origin"))
        name = re.sub(r"\.?(:\d*)?$", "", host, count=1)
        is_known = name in self._names or name.endswith(".localhost") or _ADDRESS.fullmatch(name)
        is_neighbour = self._is_open and "." not in name  # As a service of Compose's is named.
        if name and not (self._takes_any_host or is_known or is_neighbour):
            raise ForeignError(f"the Host {name[:100]!r}", "--allow-host")
        # A proxy may have changed Host, and a page cannot set Sec-Fetch-Site.
        is_own = origin.partition("://")[2] == host != ""
        is_own |= headers.get(b"sec-fetch-site") == b"same-origin"
        if origin and not is_own and self._origins.isdisjoint([origin, "*"]):
            raise ForeignError(f"the Origin {origin[:100]!r}", "--allow-origin")


class ForeignError(UnauthorizedError):
    http_status = 403

    def __init__(self, subject: str, flag: str) -> None:
        super().__init__(
            f"{subject} is refused, so that no web page can drive a server that has no key: "
            f"name it with {flag}, or set --api-key"
        )


def _is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host, 0, 0, socket.SOCK_STREAM)
    return ip_address(min(found)[4][0]).is_loopback
