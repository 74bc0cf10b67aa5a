"""`logitree score`, `choose`, `perplexity` and `generate`: a result for each row, in order."""

import asyncio
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

from msgspec.structs import replace
from tqdm import tqdm

from logitree.core.host import Host
from logitree.core.results import Stats
from logitree_cli.connecting import connect
from logitree_cli.rows.batch import Batch
from logitree_cli.rows.commands import COMMANDS, Command
from logitree_cli.rows.identity import Identity, Watch
from logitree_cli.rows.inputs.items import Item, Items
from logitree_cli.rows.notices import Notices
from logitree_cli.rows.outputs.drafts import WriteError
from logitree_cli.rows.outputs.file import open_output
from logitree_cli.rows.outputs.layout import Layout
from logitree_cli.rows.outputs.stream import Output
from logitree_cli.rows.outputs.summary_file import SummaryFile
from logitree_cli.rows.summary import report


def run(arguments: Namespace) -> None:
    command, notices = COMMANDS[arguments.command], Notices()
    path = (items := Items(command, arguments, notices)).source.path
    output = open_output(
        arguments.output, path, Layout(per=arguments.per), overwrite=arguments.overwrite
    )
    with closing(output):
        may_replace = arguments.overwrite or output.may_replace
        summary = SummaryFile(arguments.summary, path, arguments.output, overwrite=may_replace)
        _run(command, arguments, items, output)
    tally, column = output.tally, arguments.group_by
    print(report.as_text(tally, arguments.command, column), file=sys.stderr)
    about = {"command": arguments.command, "model": output.model.words or None}
    summary.write(about | report.as_json(tally, column) | {"notices": notices.said})


def _run(command: Command, arguments: Namespace, items: Items, output: Output) -> None:
    with ExitStack() as stack:
        # A file is read three times, so that a bad row is found before a model is even fetched,
        # and one that the model refuses before hours of work. A pipe can be read only once.
        total = sum(1 for _ in output.checked(iter(items))) if items.source.can_repeat else None
        # The loop runs for one batch at a time: while it does, Ctrl-C cannot end a blocking read.
        runner = stack.enter_context(asyncio.Runner())
        host = connect(arguments.model, arguments)
        stack.callback(lambda: runner.run(host.close()))
        typed = os.fsencode(arguments.model or "").decode(errors="replace")
        output.begin(arguments.command, runner.run(Identity.of(host))._replace(source=typed))
        for batch in items.batches(output.skip_done(iter(items))) if total else ():
            with (asked := Batch(batch)).naming_rows():
                runner.run(command.check(host, asked.requests))
        try:
            left = output.skip_done(output.checked(iter(items)))
            _answer(command, items.batches(left), output, host, runner, total)
            output.finish()
        except BaseException as error:
            if not isinstance(error, WriteError):  # Which has its own advice.
                error.add_note(output.advice())
            raise


def _answer(
    command: Command,
    batches: Iterator[list[Item]],
    output: Output,
    host: Host,
    runner: asyncio.Runner,
    total: int | None,
) -> None:
    answer = command.answering(host)

    async def of_the_model(requests: list[Any]) -> tuple[list[Any], Stats]:
        results, stats = await answer(requests)
        output.model = await watch.check(output.model, stats.model_fingerprint)
        return results, stats

    done, watch = output.tally.rows, Watch(host)
    with tqdm(total=total, initial=done, unit=" rows", disable=None, leave=False) as progress:
        for batch in batches:
            started = time.perf_counter()
            with (asked := Batch(batch)).naming_rows():
                results, stats = runner.run(of_the_model(asked.requests))
            stats = replace(stats, seconds=time.perf_counter() - started)
            output.write(batch, asked.outcomes(results), stats)
            progress.update(len(batch))
