"""Parses the command line, runs a command, and turns its failure into one line.

Ctrl-C gives a traceback until `main` runs, so all that takes time to import is imported there.
"""

import errno
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from logitree_cli import interrupts

_REMEDIES = {
    errno.EACCES: "check its owner and its mode",
    errno.EDQUOT: "free some room, or write elsewhere",
    errno.EMFILE: "raise `ulimit -n`",
    errno.ENOENT: "check the path",
    errno.ENOSPC: "free some room, or write elsewhere",
    errno.EROFS: "write elsewhere",
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(argv)
    except BrokenPipeError:  # As in `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (KeyboardInterrupt, Exception) as error:
        if not _is_interrupt(error):
            raise
        _report("interrupted", error)
        return interrupts.STATUS


def _run(argv: Sequence[str] | None) -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Its own lines are not JSON.
    with interrupts.ending_at_once():
        import logging

        from logitree.core.errors import LogitreeError
        from logitree_cli.commands.flags import parse
        from logitree_cli.terminal import LogFormatter
        from logitree_nodes import ModelError
        from logitree_server.host.heap import keep_freed_memory

        options = parse(argv)
        keep_freed_memory()
        (handler := logging.StreamHandler()).setFormatter(LogFormatter())
        logging.basicConfig(handlers=[handler])
        for package in ("logitree_nodes", "logitree_server"):
            logging.getLogger(package).setLevel(logging.INFO)
        # On demand, so that scoring against a URL does not load a server.
        command = import_module(f"logitree_cli.{options.module}")
    try:
        command.run(options)
    except (LogitreeError, ModelError, OSError, MemoryError) as error:
        if isinstance(error, BrokenPipeError) or _is_interrupt(error):
            raise
        _report(_cause(error), error)
        return 1
    return 0


def _is_interrupt(error: BaseException | None) -> bool:
    """A library may raise an error of its own in place of one."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _cause(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory: use a smaller model or --cache-mb, or shorter rows"
    if not (isinstance(error, OSError) and error.strerror):
        return str(error)
    parts = error.filename, error.strerror, _REMEDIES.get(error.errno or 0)
    return ": ".join(str(part) for part in parts if part)


def _report(message: str, error: BaseException) -> None:
    from logitree_cli.terminal import say

    say(f"logitree: {message}", *getattr(error, "__notes__", ()))
