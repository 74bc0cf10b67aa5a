"""The flags of `serve` and `gateway`."""

import argparse
from dataclasses import fields
from pathlib import Path

from logitree.core.fields import declared
from logitree.core.routes.rerank import Judged
from logitree_cli.arguments import values
from logitree_server.settings import Limits


def add_server_options(command: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    add = command.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--http-port", type=values.port, default=8000, help="default: 8000; 0 picks one")
    add("--grpc-port", type=values.port, default=8001, help="default: 8001; 0 picks one")
    add("--api-key", metavar="KEY", help="that callers must send (default: $LOGITREE_API_KEY)")
    add(
        "--allow-origin",
        type=values.origin,
        action="append",
        default=[],
        metavar="URL",
        help="a site whose pages may call the server, or *; may be repeated",
    )
    add(
        "--allow-host",
        type=values.host,
        action="append",
        default=[],
        metavar="NAME",
        help="a further name of a server on loopback that has no key, or *; may be repeated",
    )
    add("--tls-cert", type=Path, metavar="PEM", help="with --tls-key, turns TLS on for both ports")
    add("--tls-key", type=Path, metavar="PEM")
    add(
        "--log-level",
        choices=["debug", "info", "warning"],
        default="info",
        help="debug may show prompts",
    )
    limits = command.add_argument_group("limits")
    for limit in fields(Limits):
        flag = f"--{limit.name.replace('_', '-')}"
        about = f"{limit.metadata['about']} (default: %(default)s)"
        limits.add_argument(
            flag, type=values.positive, default=limit.default, metavar="N", help=about
        )
    return limits


def add_rerank_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("reranking", "For requests that leave that field out.")
    for name in "method", "template", "instruction", "yes_label", "no_label":
        choices = getattr((field := declared(Judged)[name]).types[0], "values", None)
        flag, shown = f"--rerank-{name.replace('_', '-')}", None if choices else "TEXT"
        group.add_argument(flag, choices=choices, metavar=shown, help=field.about)
