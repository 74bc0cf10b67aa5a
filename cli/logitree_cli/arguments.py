"""The command line's commands and flags."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec import NODEFAULT

from logitree.core.fields import INTEGER, NUMBER, TEXTS, declared
from logitree.core.requests import Request
from logitree.files import FORMATS
from logitree_cli.rows.commands import COMMANDS
from logitree_server.settings import Limits

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODEL_HELP = "a Hugging Face id or a folder, of a model or a LoRA, or an .onnx file"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["eval"]:
        return argparse.Namespace(module="eval", rest=argv[1:])
    arguments = (parser := _parser()).parse_args(argv)
    if getattr(arguments, "url", None) is not None:
        for name in ("precision", "weights", "context", "base", "device", "cache_mb", "threads"):
            if getattr(arguments, name) is not None:
                parser.error(f"--{name.replace('_', '-')} needs --model: a server has its own")
    elif hasattr(arguments, "url"):
        for name in ("api_key", "ca_cert", "timeout"):
            if getattr(arguments, name) is not None:
                _notice(f"--{name.replace('_', '-')} is ignored, since it is for --url")
    if getattr(arguments, "overwrite", False) and not arguments.output:
        _notice("--overwrite is ignored, since there is no --output")
    if (getattr(arguments, "threads", None) or 0) > (cores := os.cpu_count() or math.inf):
        _notice(f"--threads is above the {cores} processors that there are, which slows the model")
    return arguments


def _notice(message: str) -> None:
    print(message, file=sys.stderr)


class _Last(argparse.Action):
    """A flag with one value. It may be repeated, so that a script can override its own."""

    _given = False

    def __call__(self, _: Any, found: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if self._given and getattr(found, self.dest) != value:
            used = "" if self.dest == "api_key" else f": {value}"
            _notice(f"{flag} is given more than once, and only the last is used{used}")
        self._given = True
        setattr(found, self.dest, value)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="logitree", description="How likely is a text under a language model?"
    )
    parser.add_argument("--version", action="version", version=f"logitree {version('logitree')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        own.set_defaults(module=name)
        own.register("action", None, _Last)
        return own

    serve = command("serve", "serve a model over gRPC and HTTP")
    serve.add_argument(
        "model", nargs="?", metavar="MODEL", help=f"{_MODEL_HELP} (default: {DEFAULT_MODEL})"
    )
    serve.add_argument(
        "--model-repository",
        type=Path,
        metavar="DIR",
        help="serve this repository, with MODEL in place of its own if one is given",
    )
    _add_build_options(serve)
    _add_engine_options(serve)
    _add_server_options(serve).add_argument(
        "--max-queued-tokens",
        type=_positive,
        metavar="N",
        help="tokens that wait for the model (default: 33554432)",
    )

    gateway = command("gateway", "serve all of logitree's routes in front of Triton")
    gateway.add_argument(
        "--upstream", required=True, metavar="HOST:PORT", help="Triton's gRPC port"
    )
    _add_server_options(gateway)

    build = command("build", "write a model repository for logitree or Triton")
    build.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    build.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new or empty folder"
    )
    build.add_argument(
        "--device",
        metavar="auto|cpu|cuda[:N]",
        default="auto",
        help="what to lay the weights out for; either build runs on both (default: auto)",
    )
    _add_build_options(build)

    inspect = command("inspect", "say whether a model is supported, and what it takes")
    inspect.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    _add_source_options(inspect)

    for name, rows in COMMANDS.items():
        _add_row_options(own := command(name, rows.about))
        _add_fields(own, rows.kinds[0])
        if "choices" in rows.known:
            own.add_argument(
                "--gold-from",
                type=int,
                choices=[0, 1],
                help="the first choice's gold (default: the number in its column's name, or 0)",
            )
    command("eval", "run lm-evaluation-harness, with --model logitree among its models")
    return parser


def _add_server_options(command: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    add = command.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--http-port", type=_port, default=8000, help="default: 8000; 0 picks one")
    add("--grpc-port", type=_port, default=8001, help="default: 8001; 0 picks one")
    add("--api-key", metavar="KEY", help="that callers must send (default: $LOGITREE_API_KEY)")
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
        limits.add_argument(flag, type=_positive, default=limit.default, metavar="N", help=about)
    return limits


def _add_fields(command: argparse.ArgumentParser, request: type[Request]) -> None:
    """In the order of their declaration, on which an unfinished file's checksum depends."""
    about = "One row in place of FILE, or a value for the rows that have none."
    group = command.add_argument_group("fields", about)
    for name, field in declared(request).items():
        usual = "" if field.default in (None, NODEFAULT) else f" Default: {field.default}."
        how: dict[str, Any] = {"help": field.about + usual}
        if field.kind is INTEGER:
            how |= {"type": int if field.types[0].ge is None else _count, "metavar": "N"}
        elif field.kind is TEXTS:
            how |= {"nargs": "+", "action": "extend", "metavar": "TEXT"}
        elif name == "stop":
            how = {"action": "append", "metavar": "TEXT", "help": f"{field.about} May be repeated."}
        else:
            how["type"] = _number if field.kind is NUMBER else str
            how["choices"] = getattr(field.types[0], "values", None)
        if field.flag:
            group.add_argument(f"--{name.replace('_', '-')}", **how)


def _add_row_options(command: argparse.ArgumentParser) -> None:
    command.set_defaults(module="rows.run")
    command.add_argument("file", nargs="?", metavar="FILE", help="default, or -: standard input")
    where = command.add_mutually_exclusive_group(required=True)
    where.add_argument("--model", help=f"{_MODEL_HELP}; needs no server")
    where.add_argument("--url", help="a running server, as http://HOST:PORT or grpc://HOST:PORT")
    command.add_argument("--api-key", metavar="KEY", help="for --url (default: $LOGITREE_API_KEY)")
    command.add_argument("--ca-cert", type=Path, metavar="PEM", help="to trust for --url")
    command.add_argument(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help="for --url: the longest wait for one batch of rows (default: none)",
    )
    command.add_argument(
        "-o",
        "--output",
        type=Path,
        help="JSON Lines, or .csv, .tsv, .xlsx or .parquet; an unfinished one is resumed",
    )
    command.add_argument("--overwrite", action="store_true", help="replace an existing output file")
    command.add_argument(
        "--format", choices=FORMATS, help="of FILE: text is one row, and lines a row for each line"
    )
    command.add_argument("--encoding", type=_encoding, help="default: UTF-8, or Windows-1252")
    command.add_argument(
        "--no-quoting", action="store_true", help="in CSV or TSV, a quote is text like any other"
    )
    command.add_argument("--sheet", help="of a workbook that has several")
    command.add_argument(
        "--column",
        type=_renaming,
        action="append",
        default=[],
        metavar="FIELD=COLUMN",
        help="read a field from a column of another name; may be repeated",
    )
    _add_build_options(command)
    _add_engine_options(command)


def _add_build_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--precision",
        choices=["float32", "bfloat16", "float16", "int16"],
        help="of the weight products: bfloat16 and float16 are for a GPU, int16 for a CPU "
        "(default: float32)",
    )
    _add_source_options(command)


def _add_source_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--base", metavar="MODEL", help="to merge a LoRA into (default: the one that it names)"
    )
    command.add_argument(
        "--weights",
        metavar="auto|safetensors|onnx|FILE.onnx",
        help="which of the model's weights to use (default: safetensors of a known family)",
    )
    command.add_argument(
        "--context", type=_count, metavar="N", help="a shorter context, which takes less GPU memory"
    )


def _add_engine_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--device",
        metavar="auto|cpu|cuda[:N]|webgpu[:N]",
        help="default: the first CUDA GPU, if one can be used",
    )
    command.add_argument(
        "--cache-mb",
        type=_count,
        metavar="N",
        help="size of the prefix cache (default: 1024, or half a CUDA GPU's free memory; 0: off)",
    )
    command.add_argument(
        "--threads",
        type=_count,
        metavar="N",
        help="threads for the model (default: one per core)",
    )


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")
    return int(text)


def _positive(text: str) -> int:
    if not _count(text):
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a number such as 0.5, not {text!r}") from None


def _seconds(text: str) -> float:
    if not 0 < (seconds := _number(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be above 0: leave it out for no limit")
    return seconds


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding") from None
    return name


def _renaming(text: str) -> tuple[str, str]:
    field, _, column = text.partition("=")
    if not (field and column):
        raise argparse.ArgumentTypeError(f"must be like prompt=question, not {text!r}")
    return column, field


def _port(text: str) -> int:
    if _count(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, not {text}")
    return int(text)
