"""The flags of the commands that put servers behind something else."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from logitree_cli.arguments import values
from logitree_cli.arguments.models import MODEL_HELP, add_build_options

_GPU = re.compile(r"\d+(:\d+)?|(GPU|MIG)-[0-9a-fA-F]+(-[0-9a-fA-F]+)*", re.ASCII)
_IMAGE = re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII)


def add_gateway_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--upstream",
        required=True,
        metavar="HOST:PORT",
        help="Triton's gRPC port, after grpcs:// if it has TLS",
    )
    add("--upstream-ca-cert", type=Path, metavar="PEM", help="an authority of your own, to trust")
    add("--upstream-cert", type=Path, metavar="PEM", help="with --upstream-key, to show to Triton")
    add("--upstream-key", type=Path, metavar="PEM")
    add(
        "--model-control",
        choices=["none", "explicit"],
        default="none",
        help="explicit lets callers load and unload Triton's models (default: none)",
    )


def add_compose_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="[NAME=]MODEL", help=f"{MODEL_HELP} (default: as for serve)")
    add(
        "--gpus",
        type=_gpus,
        required=True,
        metavar="GPU,GPU,...",
        help="indices or UUIDs: a replica runs on each, and two on one that is named twice",
    )
    add(
        "--out",
        dest="output",
        type=Path,
        default=Path("logitree-replicas"),
        metavar="DIR",
        help="for compose.yaml and haproxy.cfg (default: %(default)s)",
    )
    add("--overwrite", action="store_true", help="replace those two files")
    add("--image", type=_image, metavar="NAME", help="one that is built from deploy/Dockerfile")
    add_build_options(parser)
    add("--cache-mb", type=values.count, metavar="N", help="size of each replica's prefix cache")


def _gpus(text: str) -> list[str]:
    gpus = [gpu.strip() for gpu in text.split(",")]
    if wrong := [gpu for gpu in gpus if not _GPU.fullmatch(gpu)]:
        raise ArgumentTypeError(
            f"{wrong[0][:100]!r} is not a GPU's index or UUID: `nvidia-smi -L` lists them"
        )
    return gpus


def _image(text: str) -> str:
    if not _IMAGE.fullmatch(text):
        raise ArgumentTypeError(f"must be like registry.example.com/logitree:gpu, not {text!r}")
    return text
