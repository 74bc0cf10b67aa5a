"""`logitree serve`"""

import os
from argparse import Namespace

import uvloop

from logitree_cli import serving
from logitree_cli.arguments import DEFAULT_MODEL
from logitree_server.host import launch


def run(arguments: Namespace) -> None:
    settings, folder = serving.checked_settings(arguments), arguments.model_repository
    words = [word for word in (arguments.model, *arguments.more_models) if word]
    models = launch.named(words or ([] if folder else [DEFAULT_MODEL]))
    title = ", ".join(f"{name}={model}" if name else model for name, model in models.items())
    control = arguments.model_control == "explicit"
    with launch.load_all(vars(arguments), models, folder, control=control) as repository:
        uvloop.run(serving.serve(repository, settings, title or folder, arguments.log_level))
        if repository.changing:  # A load cannot be stopped, and may take minutes more.
            os._exit(0)
