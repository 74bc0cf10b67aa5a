"""The command line's commands and flags."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from logitree.embedded import ModelOptions
from logitree_cli.arguments import values
from logitree_cli.arguments.deploy import add_compose_options, add_gateway_options
from logitree_cli.arguments.models import (
    MODEL_HELP,
    add_build_options,
    add_engine_options,
    add_more_models,
    add_source_options,
)
from logitree_cli.arguments.rows import add_compare_options, add_row_options
from logitree_cli.arguments.servers import add_rerank_options, add_server_options
from logitree_cli.rows.commands import COMMANDS
from logitree_cli.terminal import say, shown

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["eval"]:
        return argparse.Namespace(module="eval", rest=argv[1:])
    arguments = (parser := _parser()).parse_args(argv)
    if getattr(arguments, "url", None) is not None:
        for name in ModelOptions.__annotations__:
            if getattr(arguments, name, None) is not None:
                parser.error(
                    f"--{name.replace('_', '-')} needs --model, and no --url: a server has its own"
                )
    elif hasattr(arguments, "url"):
        if arguments.model is None:
            parser.error("one of the arguments --model --url is required")
        for name in ("api_key", "ca_cert", "timeout"):
            if getattr(arguments, name) is not None:
                say(f"--{name.replace('_', '-')} is ignored, since it is for --url")
    if getattr(arguments, "overwrite", False) and not (arguments.output or arguments.summary):
        say("--overwrite is ignored, since there is no --output")
    if (getattr(arguments, "threads", None) or 0) > (cores := os.cpu_count() or math.inf):
        say(f"--threads is above the {cores} processors that there are, which slows the model")
    return arguments


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(shown(message))


class _Last(argparse.Action):
    """A flag with one value. It may be repeated, so that a script can override its own."""

    _given = False

    def __call__(self, _: Any, found: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if self._given and getattr(found, self.dest) != value:
            used = "" if self.dest == "api_key" else f": {value}"
            say(f"{flag} is given more than once, and only the last is used{used}")
        self._given = True
        setattr(found, self.dest, value)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="logitree", description="How likely is a text under a language model?")
    parser.add_argument("--version", action="version", version=f"logitree {version('logitree')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        own.set_defaults(module=name)
        own.register("action", None, _Last)
        return own

    serve = command("serve", "serve models over gRPC and HTTP")
    serve.add_argument(
        "model", nargs="?", metavar="[NAME=]MODEL", help=f"{MODEL_HELP} (default: {DEFAULT_MODEL})"
    )
    add_more_models(serve)
    serve.add_argument(
        "--model-repository",
        type=Path,
        metavar="DIR",
        help="serve this repository, with MODEL in place of its own if one is given",
    )
    serve.add_argument(
        "--model-control",
        choices=["none", "explicit"],
        default="none",
        help="explicit lets callers load, swap and unload models (default: none)",
    )
    add_build_options(serve)
    add_engine_options(serve)
    add_rerank_options(serve)
    add_server_options(serve).add_argument(
        "--max-queued-tokens",
        type=values.positive,
        metavar="N",
        help="tokens that wait for the model (default: 33554432)",
    )

    gateway = command("gateway", "serve all of logitree's routes in front of Triton")
    add_gateway_options(gateway)
    add_server_options(gateway)
    add_compose_options(command("compose", "write a compose file and a proxy for a list of GPUs"))

    build = command("build", "write a model repository for logitree or Triton")
    build.add_argument("model", metavar="[NAME=]MODEL", help=MODEL_HELP)
    add_more_models(build)
    build.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new or empty folder"
    )
    build.add_argument(
        "--update",
        action="store_true",
        help="DIR is a repository: add these models to it, or replace those of the same names",
    )
    build.add_argument(
        "--device",
        metavar="auto|cpu|cuda[:N]",
        default="auto",
        help="what to lay the weights out for; either build runs on both (default: auto)",
    )
    add_build_options(build)

    inspect = command("inspect", "say whether a model is supported, and what it takes")
    inspect.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_source_options(inspect)

    for name, rows in COMMANDS.items():
        add_row_options(command(name, rows.about), name)
    add_compare_options(command("compare", "compare two result files for the same rows"))
    command("eval", "run lm-evaluation-harness, with --model logitree among its models")
    return parser
