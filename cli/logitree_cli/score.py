"""`logitree score`"""

import asyncio
import io
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

import msgspec
from tqdm import tqdm

from logitree import scoring
from logitree.errors import InvalidRequestError
from logitree.infer import Infer
from logitree.jsonl import read_lines
from logitree.requests import Request, parse_either
from logitree.results import Score
from logitree.transport import Transport
from logitree_cli.tally import Tally

FORMAT_VERSION = 1
"""Of the rows that are written."""

# Rows in one batch are sorted to share prefixes, and the cache shares them between batches.
_BATCH_ROWS, _BATCH_BYTES = 256, 1 << 20
_OWN_FIELDS = {"format_version", *Score.__struct_fields__}

_Batch = dict[int, Request]  # By line number.


def run(arguments: Namespace) -> None:
    source = None if arguments.file == "-" else Path(arguments.file)
    _check_paths(source, arguments.output, overwrite=arguments.overwrite)
    # A file is read three times, so that a bad line is found before a model is even fetched, and
    # one that the model refuses before hours of work. A pipe can be read only once.
    total = sum(map(len, _batches(source))) if source and source.is_file() else None
    with ExitStack() as stack:
        # The loop runs for one batch at a time: while it does, Ctrl-C cannot end a blocking read.
        runner = stack.enter_context(asyncio.Runner())
        infer = _connect(arguments, stack, runner)
        for batch in _batches(source) if total else ():
            with _naming_lines(batch):
                runner.run(scoring.check(infer, list(batch.values()), _parsed))
        tally, file = Tally(), None
        try:
            with tqdm(total=total, unit=" rows", disable=None, leave=False) as progress:
                for batch in _batches(source):
                    with _naming_lines(batch):
                        scores = runner.run(scoring.score(infer, list(batch.values()), _parsed))
                    # Opened only now, so that a run that cannot start destroys nothing.
                    file = file or _open(arguments.output, stack)
                    rows = zip(batch.values(), scores, strict=True)
                    file.writelines([_flat(*row, tally.rows) for row in rows])
                    file.flush()
                    tally.add(scores)
                    progress.update(len(batch))
        except BaseException as error:
            error.add_note(f"Rows written before it stopped: {tally.rows}")
            raise
    print(tally, file=sys.stderr)


def _check_paths(source: Path | None, output: Path | None, *, overwrite: bool) -> None:
    if source and not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    if output and output.is_file():
        if source and output.samefile(source):
            raise FileExistsError(f"{output} is the input file")
        if not overwrite:
            raise FileExistsError(f"{output} exists: pass --overwrite to replace it")
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise NotADirectoryError(f"{output} must name a file in a folder that exists")


def _batches(source: Path | None) -> Iterator[_Batch]:
    """At least one, so that an empty input still gives an output file."""
    batch, size = _Batch(), 0
    file = source.open("rb") if source else cast(io.BufferedReader, sys.stdin.buffer)
    for number, value in read_lines(file):
        try:
            batch[number] = parse_either(value)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"line {number}: {error}") from None
        size += len(value)
        if len(batch) == _BATCH_ROWS or size > _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    yield batch


def _parsed(request: object) -> Request:
    return cast(Request, request)


@contextmanager
def _naming_lines(batch: _Batch) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        if error.index is None:
            raise
        raise InvalidRequestError(f"line {list(batch)[error.index]}: {error.cause}") from None


def _connect(arguments: Namespace, stack: ExitStack, runner: asyncio.Runner) -> Infer:
    if arguments.model:
        from logitree_cli import hosting

        return stack.enter_context(hosting.load(arguments, arguments.model)).infer
    try:
        transport = Transport(arguments.url, timeout=None)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None
    stack.callback(lambda: runner.run(transport.close()))
    return transport


def _open(path: Path | None, stack: ExitStack) -> BinaryIO:
    return stack.enter_context(path.open("wb")) if path else sys.stdout.buffer


def _flat(request: Request, score: Score, rows_before: int) -> bytes:
    """The result, and the row's other fields. One that has a result's name becomes `input_name`."""
    row = {
        name: value for name, value in msgspec.structs.asdict(score).items() if value is not None
    }
    if not score.isolated:
        del row["isolated"]
    row["i"] += rows_before
    if score.key is msgspec.UNSET:
        del row["key"]
    for name, value in request.extra.items():
        while name in _OWN_FIELDS or name in row:
            name = f"input_{name}"
        row[name] = value
    return msgspec.json.encode(row | {"format_version": FORMAT_VERSION}) + b"\n"
