"""Where a server is, and whose word to take for that."""

import logging
import ssl
from pathlib import Path
from urllib.parse import urlsplit

_log = logging.getLogger(__name__)

_DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": 8001, "grpcs": 8001}


def split(url: str, *, has_key: bool) -> tuple[str, str]:
    """The scheme, and the rest with its port."""
    try:
        parts = urlsplit(url)
        port, _ = parts.port, (parts.hostname or "").encode("idna")
    except ValueError:
        raise ValueError(f"the URL needs a valid host, and a port up to 65535: {url!r}") from None
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        raise ValueError(
            f"the URL must start with http://, https://, grpc:// or grpcs://, not {url!r}"
        )
    path, is_grpc = parts.path.rstrip("/"), parts.scheme.startswith("grpc")
    if path.endswith(("/score", "/score/text", "/v1", "/completions")) or (path and is_grpc):
        raise ValueError(f"the URL must be the server's, without the route: {url!r}")
    if parts.username is not None and (has_key or is_grpc):
        raise ValueError("a login in the URL works only over HTTP, with no API key: leave it out")
    if parts.query or parts.fragment:
        _log.warning("What follows ? or # in the URL is ignored")
    return parts.scheme, parts.netloc + ("" if port else f":{_DEFAULT_PORTS[parts.scheme]}") + path


def trusting(ca_cert: str | Path, scheme: str) -> ssl.SSLContext:
    if not scheme.endswith("s"):
        _log.warning("%s is ignored, since %s:// has no TLS: use %ss://", ca_cert, scheme, scheme)
    try:
        return ssl.create_default_context(cafile=ca_cert)
    except ssl.SSLError as error:
        message = f"{ca_cert} has no certificate to trust: it must be PEM, with BEGIN CERTIFICATE"
        raise ssl.SSLError(error.errno, message) from None
    except OSError as error:
        raise type(error)(f"cannot read the CA certificate {ca_cert}: {error.strerror}") from None
