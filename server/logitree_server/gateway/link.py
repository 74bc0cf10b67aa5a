"""The connection to the upstream server."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from logitree.core.errors import InvalidRequestError

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.enable_http_proxy", 0),
]


@dataclass(frozen=True)
class Link:
    address: str
    ca_cert: Path | None = None
    cert: Path | None = None
    key: Path | None = None

    def channel(self) -> Any:
        if self.address.startswith(("http://", "https://")):
            raise InvalidRequestError("--upstream is a gRPC port: HOST:PORT, or grpcs://HOST:PORT")
        if self.address.startswith("grpcs://"):
            target = self.address.removeprefix("grpcs://")
            return grpc.aio.secure_channel(target, self._credentials(), _OPTIONS)
        if self.ca_cert or self.cert or self.key:
            raise InvalidRequestError("a certificate is for TLS: start --upstream with grpcs://")
        return grpc.aio.insecure_channel(self.address.removeprefix("grpc://"), _OPTIONS)

    def _credentials(self) -> Any:
        if bool(self.cert) != bool(self.key):
            raise InvalidRequestError("pass both --upstream-cert and --upstream-key, or neither")
        held = [path and path.read_bytes() for path in (self.ca_cert, self.key, self.cert)]
        self._check()
        return grpc.ssl_channel_credentials(*held)

    def _check(self) -> None:
        """Of a file that it cannot use, gRPC says only that there is no connection."""
        try:
            context = ssl.create_default_context(cafile=self.ca_cert)
        except ssl.SSLError:
            raise OSError(f"--upstream-ca-cert {self.ca_cert} has no PEM certificate") from None
        try:
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError:
            raise OSError(
                f"cannot use --upstream-cert {self.cert} with --upstream-key {self.key}: both must "
                "be PEM, and the key the certificate's own, with no password"
            ) from None
