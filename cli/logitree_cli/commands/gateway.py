"""`logitree gateway`"""

import uvloop

from logitree_cli.commands import serving
from logitree_cli.options import GatewayOptions
from logitree_server.gateway.catalog import upstream
from logitree_server.gateway.link import Link


def run(options: GatewayOptions) -> None:
    settings = serving.checked_settings(options)
    files = options.upstream_ca_cert, options.upstream_cert, options.upstream_key
    link, control = Link(options.upstream, *files), options.model_control == "explicit"

    async def serve() -> None:
        async with upstream(link, control=control) as catalog:
            await serving.serve(catalog, settings, options.upstream, options.log_level)

    uvloop.run(serve())
