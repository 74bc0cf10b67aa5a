"""Builds what `logitree serve` would for the same words, and loads nothing onto the device.

`logitree build` would copy the result into a repository, which takes the room of the weights again.
"""

import sys

from logitree_cli.commands.flags import parse
from logitree_server.host import launch

if __name__ == "__main__":
    arguments = parse(sys.argv[1:])
    launch.built(arguments.model_options, *arguments.models)
