"""`logitree serve`"""

import os

import uvloop

from logitree_cli.commands import serving
from logitree_cli.options import DEFAULT_MODEL, ServeOptions
from logitree_server.host import launch


def run(options: ServeOptions) -> None:
    settings, folder = serving.checked_settings(options), options.model_repository
    words = [word for word in options.models if word]
    models = launch.named(words or ([] if folder else [DEFAULT_MODEL]))
    title = ", ".join(f"{name}={model}" if name else model for name, model in models.items())
    control = options.model_control == "explicit"
    with launch.load_all(options.model_options, models, folder, control=control) as repository:
        uvloop.run(serving.serve(repository, settings, title or folder, options.log_level))
        if repository.changing:  # A load cannot be stopped, and may take minutes more.
            os._exit(0)
