"""A container's health check, which needs no curl: python -m logitree_cli.health PORT"""

import ssl
import sys
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection


def is_ready(port: int) -> bool:
    """With TLS or without. The certificate is not for loopback, and nothing secret is sent."""
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    plain = HTTPConnection("127.0.0.1", port, timeout=8)
    for connection in plain, HTTPSConnection("127.0.0.1", port, timeout=8, context=trusting):
        with suppress(OSError, HTTPException):
            connection.request("GET", "/v2/health/ready")
            return connection.getresponse().status == 200
    return False


if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].isdecimal():
        sys.exit("give the HTTP port, as in: python -m logitree_cli.health 8000")
    sys.exit(not is_ready(int(sys.argv[1])))
