"""`logitree score`, `choose`, `perplexity` and `generate`: a result for each row, in order."""

import asyncio
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from msgspec.structs import replace
from tqdm import tqdm

from logitree.core.errors import InvalidRequestError, TooLargeError
from logitree.core.host import Host
from logitree.core.results import Stats
from logitree_cli.connecting import connect
from logitree_cli.rows.commands import COMMANDS, Command
from logitree_cli.rows.identity import Identity, Watch
from logitree_cli.rows.output import Output, WriteError, open_output
from logitree_cli.rows.source import Item, Source


def run(arguments: Namespace) -> None:
    command = COMMANDS[arguments.command]
    source = Source(command, arguments)
    with ExitStack() as stack:
        output = open_output(arguments.output, source.path, overwrite=arguments.overwrite)
        stack.enter_context(closing(output))
        # A file is read three times, so that a bad row is found before a model is even fetched,
        # and one that the model refuses before hours of work. A pipe can be read only once.
        total = sum(1 for _ in output.checked(source.items())) if source.can_repeat else None
        # The loop runs for one batch at a time: while it does, Ctrl-C cannot end a blocking read.
        runner = stack.enter_context(asyncio.Runner())
        host = connect(arguments.model, arguments)
        stack.callback(lambda: runner.run(host.close()))
        typed = os.fsencode(arguments.model or "").decode(errors="replace")
        output.begin(arguments.command, runner.run(Identity.of(host))._replace(source=typed))
        for batch in source.batches(output.skip_done(source.items())) if total else ():
            with _naming_rows(batch):
                runner.run(command.check(host, [item.request for item in batch]))
        try:
            items = output.skip_done(output.checked(source.items()))
            _answer(command, source.batches(items), output, host, runner, total)
            output.finish()
        except BaseException as error:
            if not isinstance(error, WriteError):  # Which has its own advice.
                error.add_note(output.advice())
            raise
    print(output.tally.summary(arguments.command), file=sys.stderr)


def _answer(
    command: Command,
    batches: Iterator[list[Item]],
    output: Output,
    host: Host,
    runner: asyncio.Runner,
    total: int | None,
) -> None:
    answer = command.answering(host)

    async def of_the_model(batch: list[Item]) -> tuple[list[Any], Stats]:
        results, stats = await answer([item.request for item in batch])
        output.model = await watch.check(output.model, stats.model_fingerprint)
        return results, stats

    done, watch = output.tally.rows, Watch(host)
    with tqdm(total=total, initial=done, unit=" rows", disable=None, leave=False) as progress:
        for batch in batches:
            started = time.perf_counter()
            with _naming_rows(batch):
                results, stats = runner.run(of_the_model(batch))
            output.write(batch, results, replace(stats, seconds=time.perf_counter() - started))
            progress.update(len(batch))


@contextmanager
def _naming_rows(batch: list[Item]) -> Iterator[None]:
    try:
        yield
    except (InvalidRequestError, TooLargeError) as error:
        if error.index is None:
            raise
        raise type(error)(f"{batch[error.index].place}: {error.cause}") from None
