"""`logitree gateway`"""

from argparse import Namespace

import uvloop

from logitree_cli import serving
from logitree_server.gateway.catalog import upstream
from logitree_server.gateway.link import Link


def run(arguments: Namespace) -> None:
    settings = serving.checked_settings(arguments)
    files = arguments.upstream_ca_cert, arguments.upstream_cert, arguments.upstream_key
    link, control = Link(arguments.upstream, *files), arguments.model_control == "explicit"

    async def serve() -> None:
        async with upstream(link, control=control) as catalog:
            await serving.serve(catalog, settings, arguments.upstream, arguments.log_level)

    uvloop.run(serve())
