"""What `logitree serve` and `logitree gateway` have in common."""

import os
import signal
import sys

from logitree import InvalidRequestError
from logitree_cli.options import ServerOptions
from logitree_cli.terminal import say, shown
from logitree_server import logs, server
from logitree_server.host.catalog import Catalog
from logitree_server.settings import Settings

_EXAMPLE = '{"requests": [{"prompt": "The capital of France is", "continuation": " Paris"}]}'


def checked_settings(options: ServerOptions) -> Settings:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Until it serves, it has no work to end.
    key = (options.api_key or os.environ.get("LOGITREE_API_KEY", "")).strip()
    if options.api_key is not None and not options.api_key.strip():
        raise InvalidRequestError("--api-key is empty")
    if not key and os.environ.get("LOGITREE_API_KEY"):
        say("LOGITREE_API_KEY is only white space, so callers need no key")
    if not (key.isascii() and key.isprintable()):
        raise InvalidRequestError(
            "the API key must be printable ASCII: change --api-key or LOGITREE_API_KEY"
        )
    if bool(options.tls_cert) != bool(options.tls_key):
        raise InvalidRequestError("TLS needs both --tls-cert and --tls-key")
    settings = Settings(
        host=options.host,
        http_port=options.http_port,
        grpc_port=options.grpc_port,
        limits=options.limits,
        api_key=key or None,
        allowed_origins=options.allow_origin,
        allowed_hosts=options.allow_host,
        tls=(options.tls_cert, options.tls_key) if options.tls_cert and options.tls_key else None,
        logprobs_mode=options.logprobs_mode,
    )
    server.check(settings)
    return settings


async def serve(catalog: Catalog, settings: Settings, name: object, log_level: str) -> None:
    def announce(http: str, grpc: str) -> None:
        example = f"{http}/v2/health/ready"
        if "score_text" in catalog.models:
            example = f"{http}/score/text -H 'Content-Type: application/json' -d '{_EXAMPLE}'"
            example += ' -H "Authorization: Bearer $LOGITREE_API_KEY"' * bool(settings.api_key)
        print(
            shown(f"Serving {name} at {http} and {grpc}.")
            + " Open the first in a browser, or try:\n"
        )
        print(f"curl {example}\n", flush=True)

    with logs.structured(log_level):
        await server.serve(catalog, settings, announce)
