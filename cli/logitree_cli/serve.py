"""`logitree serve`"""

from argparse import Namespace

import uvloop

from logitree_cli import hosting, serving
from logitree_cli.arguments import DEFAULT_MODEL


def run(arguments: Namespace) -> None:
    settings, folder = serving.checked_settings(arguments), arguments.model_repository
    model = arguments.model or (None if folder else DEFAULT_MODEL)
    with hosting.load(arguments, model, folder) as repository:
        uvloop.run(serving.serve(repository, settings, model or folder, arguments.log_level))
