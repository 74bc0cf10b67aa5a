"""`logitree gateway`"""

from argparse import Namespace

import uvloop

from logitree_cli import serving
from logitree_server.gateway import upstream


def run(arguments: Namespace) -> None:
    settings = serving.checked_settings(arguments)

    async def serve() -> None:
        async with upstream(arguments.upstream) as catalog:
            await serving.serve(catalog, settings, arguments.upstream, arguments.log_level)

    uvloop.run(serve())
