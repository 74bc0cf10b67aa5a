"""Parses the command line, runs a command, and turns its failure into one line."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from logitree.core.errors import LogitreeError
from logitree_cli.arguments import parse
from logitree_nodes import ModelError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Its own lines are not JSON.
    logging.basicConfig(format="%(message)s")
    for package in ("logitree_nodes", "logitree_server"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        # On demand, so that scoring against a URL does not load a server.
        import_module(f"logitree_cli.{arguments.module}").run(arguments)
    except KeyboardInterrupt as error:
        _report("interrupted", error)
        return 130
    except BrokenPipeError:  # As in `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (LogitreeError, ModelError, OSError) as error:
        _report(str(error), error)
        return 1
    return 0


def _report(message: str, error: BaseException) -> None:
    print(f"logitree: {message}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
