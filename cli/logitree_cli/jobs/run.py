"""`logitree score` and the other commands that take rows: a result for each, in order."""

import gc
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

from tqdm import tqdm

from logitree import InvalidRequestError
from logitree_cli.jobs.answerer import connected
from logitree_cli.jobs.identity import Identity
from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.plans import OneOutput, OutputForEach, Plan
from logitree_cli.jobs.requests import shards
from logitree_cli.jobs.summary import report
from logitree_cli.jobs.worker import Finished, Open, Worker
from logitree_cli.jobs.writers.opening import local_files, names_a_folder
from logitree_cli.jobs.writers.summary_file import SummaryFile, is_summary
from logitree_cli.options import JobOptions
from logitree_cli.terminal import say


class _Workers(Protocol):
    @property
    def model(self) -> Identity: ...

    def finish(
        self, shards: Sequence[shards.Shard | None], open: Open
    ) -> Generator[Finished, None, None]:
        """Writes each, and says so, in any order."""


def run(options: JobOptions) -> None:
    gc.set_threshold(20_000)  # Or each batch's rows grow old, and set off a walk of all objects.
    _check_flags(options, notices := Notices())
    corpus = _without_summary(shards.find(options, notices), options.summary)
    is_folder = names_a_folder(options.output, corpus)
    if options.ray is not None and not is_folder:
        raise InvalidRequestError("--ray needs files to read, and a folder to write: -o FOLDER/")
    with closing((OutputForEach if is_folder else OneOutput)(options, corpus, notices)) as plan:
        others = *local_files(corpus), Path(options.output) if options.output else None
        may_replace = options.overwrite or plan.may_replace
        summary = SummaryFile(options.summary, *others, overwrite=may_replace, again=is_folder)
        with _workers(options, plan, notices) as workers:
            _work(plan, workers)
    _report(options, plan, workers.model, summary, notices)


@contextmanager
def _workers(options: JobOptions, plan: Plan, notices: Notices) -> Iterator[_Workers]:
    if options.ray is not None:
        from logitree_cli.jobs.cluster import cluster

        first = plan.items.source.shards[0]
        with cluster(options, first, notices) as actors, plan.claimed(actors.model):
            yield actors
        return
    total = plan.count_rows()
    with connected(options) as answerer, plan.claimed(answerer.model):
        plan.check_rows(answerer)
        done = plan.tally.read
        with tqdm(total=total, initial=done, unit=" rows", disable=None, leave=False) as bar:
            yield Worker(options, plan.items, answerer, bar.update)


def _work(plan: Plan, workers: _Workers) -> None:
    try:
        with closing(workers.finish(plan.missing, plan.open)) as finishing:
            for finished in finishing:
                plan.add(finished)
    except BaseException as error:
        if advice := plan.advice(error):
            error.add_note(advice)
        raise


def _without_summary(corpus: shards.Corpus, summary: Path | None) -> shards.Corpus:
    """The same command may have written it into the input's folder."""
    if corpus.is_one_file or not (summary and is_summary(summary)):
        return corpus
    path = str(summary.resolve())
    others = [shard for shard in corpus.shards if shard.location.real() != path]
    return corpus._replace(shards=others or corpus.shards)


def _check_flags(options: JobOptions, notice: Notices) -> None:
    least, most = options.min_perplexity, options.max_perplexity
    if least and most and least > most:
        raise InvalidRequestError("--min-perplexity is above --max-perplexity: no row is between")
    if options.ray is not None and options.url is not None:
        raise InvalidRequestError("--ray has no --url: each actor has --model in its process")
    if options.ray and not options.files:
        raise InvalidRequestError(f"--ray has taken {options.ray}: put FILE before it")
    if options.rejects and not options.skips:
        notice("--rejects is ignored, since there is no --on-error skip")
    if (least or most) and not (options.keep_input or options.per):
        notice("To have the text of the rows that are kept, pass --keep-input")


def _report(
    options: JobOptions, plan: Plan, model: Identity, summary: SummaryFile, notices: Notices
) -> None:
    lines = [report.as_text(tally := plan.tally, options.command, column := options.group_by)]
    if options.min_perplexity or options.max_perplexity:
        lines.append(f"Rows kept: {tally.rows - tally.dropped} of {tally.rows}")
    if tally.rejected:
        lines.append(f"Bad rows skipped: {tally.rejected}, which are in {plan.rejects}")
    say(*lines)
    about = {"command": options.command, "model": model.words or None}
    summary.write(about | report.as_json(tally, column) | plan.counts() | {"notices": notices.said})
    if tally.rejected and not tally.rows:
        raise InvalidRequestError(f"every row is bad: see the causes in {plan.rejects}")
    if plan.failures:
        raise InvalidRequestError(f"shards that could not be read: {len(plan.failures)}")
