"""The flags that say how a model is built and run, and those of the commands that serve it."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import get_args

from logitree.core.fields import declared
from logitree.core.routes.rerank import Judged
from logitree_cli.commands.flags import values
from logitree_cli.options import DEFAULT_MODEL
from logitree_server.settings import Limits, LogprobsMode

MODEL_HELP = "a Hugging Face id or a folder, of a model or a LoRA, or an .onnx or .gguf file"


def add_build_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--precision",
        choices=["float32", "bfloat16", "float16", "int16"],
        help="of the weight products: bfloat16 and float16 are for a GPU, int16 for a CPU "
        "(default: float32)",
    )
    command.add_argument(
        "--chat-template", metavar="FILE", help="a Jinja template, in place of the model's own"
    )
    add_source_options(command)


def add_source_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--base", metavar="MODEL", help="to merge a LoRA into (default: the one that it names)"
    )
    command.add_argument(
        "--weights",
        metavar="auto|safetensors|onnx|FILE",
        help="which of the model's weights to use (default: safetensors of a known family)",
    )
    command.add_argument(
        "--context",
        type=values.count,
        metavar="N",
        help="a shorter context, which takes less GPU memory",
    )


def add_engine_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--device",
        metavar="auto|cpu|cuda[:N]|webgpu[:N]",
        help="default: the first CUDA GPU, if one can be used",
    )
    command.add_argument(
        "--cache-mb",
        type=values.count,
        metavar="N",
        help="size of the prefix cache, for all models together "
        "(default: 1024, or half a CUDA GPU's free memory; 0: off)",
    )
    command.add_argument(
        "--threads",
        type=values.count,
        metavar="N",
        help="threads for the model (default: one per core)",
    )
    command.add_argument(
        "--text-processes",
        type=values.count,
        metavar="N",
        help="that tokenize large calls (default: with a GPU one for four cores, up to 4; else 0)",
    )


def add_serve(command: argparse.ArgumentParser) -> None:
    _add_models(command, "*", f" (default: {DEFAULT_MODEL})")
    command.add_argument(
        "--model-repository",
        type=Path,
        metavar="DIR",
        help="serve this repository, with MODEL in place of its own if one is given",
    )
    add_build_options(command)
    add_engine_options(command)
    _add_rerank_options(command)
    _add_server_options(command, "load, swap and unload models").add_argument(
        "--max-queued-tokens",
        type=values.positive,
        metavar="N",
        help="tokens that wait for the model (default: 33554432)",
    )


def add_gateway(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--upstream",
        required=True,
        metavar="HOST:PORT",
        help="Triton's gRPC port, after grpcs:// if it has TLS",
    )
    add("--upstream-ca-cert", type=Path, metavar="PEM", help="an authority of your own, to trust")
    add("--upstream-cert", type=Path, metavar="PEM", help="with --upstream-key, to show to Triton")
    add("--upstream-key", type=Path, metavar="PEM")
    _add_server_options(command, "load and unload Triton's models")


def add_compose(command: argparse.ArgumentParser) -> None:
    _add_models(command, "*", " (default: as for serve)")
    add = command.add_argument
    add(
        "--gpus",
        type=values.gpus,
        required=True,
        metavar="GPU,GPU,...",
        help="indices or UUIDs: a replica runs on each, and two on one that is named twice",
    )
    add(
        "--out",
        type=Path,
        default=Path("logitree-replicas"),
        metavar="DIR",
        help="for compose.yaml and haproxy.cfg (default: %(default)s)",
    )
    add("--overwrite", action="store_true", help="replace those two files")
    add("--image", type=values.image, metavar="NAME", help="one built from deploy/Dockerfile")
    add_build_options(command)
    add("--cache-mb", type=values.count, metavar="N", help="size of each replica's prefix cache")


def add_build(command: argparse.ArgumentParser) -> None:
    _add_models(command, "+")
    add = command.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add(
        "--update",
        action="store_true",
        help="DIR is a repository: add these models to it, or replace those of the same names",
    )
    add(
        "--device",
        metavar="auto|cpu|cuda[:N]",
        default="auto",
        help="what to lay the weights out for; either build runs on both (default: auto)",
    )
    add_build_options(command)


def add_inspect(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_source_options(command)


def add_cache(command: argparse.ArgumentParser) -> None:
    actions = command.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="show each build's size, last use and source")
    prune = actions.add_parser("prune", help="remove the builds whose source is gone")
    prune.add_argument("--days", type=values.count, help="and those not used for so many days")


def _add_models(command: argparse.ArgumentParser, count: str, default: str = "") -> None:
    about = f"{MODEL_HELP}{default}. With several, NAME is by default the last part of MODEL"
    command.add_argument("models", nargs=count, metavar="[NAME=]MODEL", help=about)


def _add_server_options(
    command: argparse.ArgumentParser, control: str
) -> "argparse._ArgumentGroup":
    add = command.add_argument
    add(
        "--model-control",
        choices=["none", "explicit"],
        default="none",
        help=f"explicit lets callers {control} (default: none)",
    )
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--http-port", type=values.port, default=8000, help="default: 8000; 0 picks one")
    add("--grpc-port", type=values.port, default=8001, help="default: 8001; 0 picks one")
    add("--api-key", metavar="KEY", help="that callers must send (default: $LOGITREE_API_KEY)")
    add(
        "--allow-origin",
        type=values.origin,
        action="append",
        metavar="URL",
        help="a site whose pages may call the server, or *; may be repeated",
    )
    add(
        "--allow-host",
        type=values.host,
        action="append",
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
    add(
        "--logprobs-mode",
        choices=get_args(LogprobsMode),
        default="raw_logprobs",
        help="processed_logprobs scores an OpenAI prompt at its request's temperature",
    )
    limits = command.add_argument_group("limits")
    for limit in fields(Limits):
        flag = f"--{limit.name.replace('_', '-')}"
        about = f"{limit.metadata['about']} (default: %(default)s)"
        limits.add_argument(
            flag, type=values.positive, default=limit.default, metavar="N", help=about
        )
    return limits


def _add_rerank_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("reranking", "For requests that leave that field out.")
    for name in "method", "template", "instruction", "yes_label", "no_label":
        choices = getattr((field := declared(Judged)[name]).types[0], "values", None)
        flag, shown = f"--rerank-{name.replace('_', '-')}", None if choices else "TEXT"
        group.add_argument(flag, choices=choices, metavar=shown, help=field.about)
