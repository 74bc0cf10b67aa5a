"""The flags of the commands that take rows, and of `compare`."""

import argparse
from pathlib import Path
from typing import Any

from msgspec import NODEFAULT

from logitree.core.fields import FLAG, INTEGER, NUMBER, TEXTS, declared
from logitree.core.requests import Request
from logitree_cli.commands.flags import values
from logitree_cli.commands.flags.models import MODEL_HELP, add_build_options, add_engine_options
from logitree_cli.jobs.commands import COMMANDS
from logitree_cli.jobs.readers import FORMATS

_TABLES = "JSON Lines, or .csv, .tsv, .xlsx or .parquet, with .gz or .zst to pack it"


def add_job(command: argparse.ArgumentParser, name: str) -> None:
    about = "files, folders, globs or URIs such as s3://; default, or -: standard input"
    command.add_argument("files", nargs="*", metavar="FILE", help=about)
    _add_host_options(command)
    if name == "divergence":
        about = "the model to compare --model with, named in the same way"
        command.add_argument("--against", required=True, metavar="MODEL", help=about)
    add_build_options(command)
    add_engine_options(command)
    _add_input_options(command, takes_chats="messages" in COMMANDS[name].known)
    _add_fields(command, COMMANDS[name].kinds[0])
    if name == "choose":
        _add_label_options(command)
    about = f"{_TABLES}; .arrow; or a folder, for a shard from each. An unfinished one is resumed"
    output = _add_output_options(command, about, str)
    output.add_argument("--keep-input", action="store_true", help="with every column and its type")
    for end in ("min", "max") if name in ("score", "perplexity") else ():
        about = f"write no row {'below' if end == 'min' else 'above'} it"
        output.add_argument(f"--{end}-perplexity", type=values.perplexity, metavar="X", help=about)
    if name == "score":
        output.add_argument("--per", choices=["token", "word"], help="write a row for each")
    _add_corpus_options(command)


def add_compare(command: argparse.ArgumentParser) -> None:
    command.add_argument("a", type=Path, metavar="A", help="a file or a folder of results")
    command.add_argument("others", type=Path, nargs="+", metavar="B", help="each is set against A")
    _add_output_options(command, f"for the rows that changed: {_TABLES}", Path)


def _add_host_options(command: argparse.ArgumentParser) -> None:
    about = f"{MODEL_HELP}, which needs no server; or with --url, the name of one of its models"
    command.add_argument("--model", help=about)
    command.add_argument("--url", help="a running server, as http://HOST:PORT or grpc://HOST:PORT")
    command.add_argument("--api-key", metavar="KEY", help="for --url (default: $LOGITREE_API_KEY)")
    command.add_argument("--ca-cert", type=Path, metavar="PEM", help="to trust for --url")
    command.add_argument(
        "--timeout",
        type=values.seconds,
        metavar="SECONDS",
        help="for --url: the longest wait for one batch of rows (default: none)",
    )


def _add_input_options(command: argparse.ArgumentParser, *, takes_chats: bool) -> None:
    add = command.add_argument_group("input").add_argument
    add("--format", choices=FORMATS, help="of FILE: text is one row, and lines a row for each line")
    add("--encoding", type=values.encoding, help="default: UTF-8, or Windows-1252")
    add("--no-quoting", action="store_true", help="in CSV or TSV, a quote is text like any other")
    add("--sheet", help="of a workbook that has several")
    add(
        "--column",
        type=values.renaming,
        action="append",
        metavar="FIELD=COLUMN",
        help="read a field from a column of another name, or from inside one: a.b; may be repeated",
    )
    add("--columns", type=values.names, metavar="NAME,...", help="the header of a file with none")
    add(
        "--template",
        type=values.template,
        action="append",
        metavar="FIELD=JINJA",
        help="fill a field from the row's columns: 'prompt=Review: {{ body }}'; may be repeated",
    )
    if takes_chats:
        add("--chat", action="store_true", help="make the prompt a user's message")


def _add_fields(command: argparse.ArgumentParser, request: type[Request]) -> None:
    """In the order of their declaration, on which an unfinished file's checksum depends."""
    about = "One row in place of FILE, or a value for the rows that have none."
    group = command.add_argument_group("fields", about)
    for name, field in declared(request).items():
        usual = "" if field.default in (None, NODEFAULT) else f" Default: {field.default}."
        how: dict[str, Any] = {"help": field.about + usual}
        if field.kind is INTEGER:
            how |= {"type": int if field.types[0].ge is None else values.count, "metavar": "N"}
        elif field.kind is TEXTS:
            how |= {"nargs": "+", "action": "extend", "metavar": "TEXT"}
        elif field.kind is FLAG:
            how = {"action": "store_true", "default": None, "help": field.about}
        elif name == "stop":
            how = {"action": "append", "metavar": "TEXT", "help": f"{field.about} May be repeated."}
        else:
            how["type"] = values.number if field.kind is NUMBER else str
            how["choices"] = getattr(field.types[0], "values", None)
        if field.flag:
            group.add_argument(f"--{name.replace('_', '-')}", **how)


def _add_label_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("labels").add_argument
    add(
        "--label",
        nargs="+",
        action="append",
        metavar=("NAME", "SPELLING"),
        help="in place of --choices, once for each label: --label positive ' good' ' great'",
    )
    add(
        "--gold-from",
        type=int,
        choices=[0, 1],
        help="the first choice's gold (default: the number in its column's name, or 0)",
    )
    add("--calibrate", action="store_true", help="divide by the probabilities for a blank input")
    add(
        "--blank",
        action="append",
        metavar="COLUMN",
        help="for --calibrate; may be repeated (default: all that the prompt's template reads)",
    )


def _add_corpus_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("corpus").add_argument
    add(
        "--on-error",
        choices=["stop", "skip"],
        default="stop",
        help="at a bad row; skip writes it to a file of rejects (default: stop)",
    )
    add("--rejects", metavar="PATH", help="that file, or for a folder of results their folder")
    add(
        "--in-flight",
        type=values.positive,
        metavar="N",
        help="batches that are scored at once (default: 4, or 8 with --url; for generate 1 or 2)",
    )
    add("--shard", type=values.part, metavar="I/N", help="take every Nth file, with I from 0")
    add(
        "--ray",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="run on this Ray cluster (default: $RAY_ADDRESS, or a new one on this machine)",
    )


def _add_output_options(
    command: argparse.ArgumentParser, about: str, kind: type
) -> "argparse._ArgumentGroup":
    add = (group := command.add_argument_group("output")).add_argument
    add("-o", "--output", type=kind, help=about)
    add("--overwrite", action="store_true", help="replace an existing output or summary")
    add("--summary", type=Path, metavar="FILE", help="also write the summary there, as JSON")
    add("--group-by", metavar="COLUMN", help="also summarise the rows of each of its values")
    return group
