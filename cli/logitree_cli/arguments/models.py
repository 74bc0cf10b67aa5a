"""The flags that say how a model is built and run."""

import argparse

from logitree_cli.arguments import values

MODEL_HELP = "a Hugging Face id or a folder, of a model or a LoRA, or an .onnx file"


def add_more_models(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "more_models",
        nargs="*",
        default=[],
        metavar="MORE",
        help="further [NAME=]MODEL, where NAME is by default the last part of MODEL",
    )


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
        metavar="auto|safetensors|onnx|FILE.onnx",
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
