"""Builds what `logitree serve` would for the same words, and loads nothing onto the device.

`logitree build` would copy the result into a repository, which takes the room of the weights again.
"""

import sys

from logitree_cli import hosting
from logitree_cli.arguments import parse

if __name__ == "__main__":
    arguments = parse(sys.argv[1:])
    hosting.built(arguments, arguments.model, arguments.device)
