"""How the text after a flag is read."""

import argparse
import math
import re

_GPU = re.compile(r"\d+(:\d+)?|(GPU|MIG)-[0-9a-fA-F]+(-[0-9a-fA-F]+)*", re.ASCII)
_IMAGE = re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")
    return int(text)


def positive(text: str) -> int:
    if not count(text):
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a number such as 0.5, not {text!r}") from None


def seconds(text: str) -> float:
    if not 0 < (seconds := number(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be above 0: leave it out for no limit")
    return seconds


def perplexity(text: str) -> float:
    if not 0 < (bound := number(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be above 0: leave it out for no bound")
    return bound


def part(text: str) -> tuple[int, int]:
    index, _, parts = text.partition("/")
    if not (index.isdecimal() and parts.isdecimal() and int(index) < int(parts)):
        raise argparse.ArgumentTypeError(
            f"must be I/N with I from 0 to N - 1, as in 0/8, not {text!r}"
        )
    return int(index), int(parts)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding") from None
    return name


def renaming(text: str) -> tuple[str, str]:
    field, _, column = text.partition("=")
    if not (field and column):
        raise argparse.ArgumentTypeError(f"must be like prompt=question, not {text!r}")
    return column, field


def port(text: str) -> int:
    if count(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, not {text}")
    return int(text)


def origin(text: str) -> str:
    """As a browser writes it, with no port if that is the usual one."""
    if not re.fullmatch(r"\*|[a-z][a-z+.-]*://[^/\s*]+", own := text.lower().removesuffix("/")):
        raise argparse.ArgumentTypeError(f"must be like https://example.com, not {text!r}")
    return own.removesuffix(":443" if own.startswith("https:") else ":80")


def host(text: str) -> str:
    if not (found := re.fullmatch(r"(\*|[\w.-]+)(:\d+)?", text)):
        raise argparse.ArgumentTypeError(f"must be a name such as example.com, not {text!r}")
    return found[1].removesuffix(".")


def template(text: str) -> tuple[str, str]:
    field, equals, source = text.partition("=")
    if not (equals and field.isidentifier()):
        raise argparse.ArgumentTypeError(
            f"must be like 'prompt=Review: {{{{ body }}}}', not {text[:100]!r}"
        )
    return field, source


def gpus(text: str) -> list[str]:
    gpus = [gpu.strip() for gpu in text.split(",")]
    if wrong := [gpu for gpu in gpus if not _GPU.fullmatch(gpu)]:
        raise argparse.ArgumentTypeError(
            f"{wrong[0][:100]!r} is not a GPU's index or UUID: `nvidia-smi -L` lists them"
        )
    return gpus


def image(text: str) -> str:
    if not _IMAGE.fullmatch(text):
        raise argparse.ArgumentTypeError(
            f"must be like registry.example.com/logitree:gpu, not {text!r}"
        )
    return text
