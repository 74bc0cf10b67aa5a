"""`logitree score`, `choose`, `perplexity` and `generate`: a result for each row, in order."""

from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from logitree import InvalidRequestError
from logitree_cli.jobs import corpus as corpora
from logitree_cli.jobs.identity import Identity
from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.requests import shards
from logitree_cli.jobs.requests.items import Items
from logitree_cli.jobs.scorer import connected
from logitree_cli.jobs.summary import report
from logitree_cli.jobs.summary.tally import Tally
from logitree_cli.jobs.writers.drafts import WriteError
from logitree_cli.jobs.writers.opening import local_files, names_a_folder, open_output
from logitree_cli.jobs.writers.stream import Output
from logitree_cli.jobs.writers.summary_file import SummaryFile, is_summary
from logitree_cli.options import JobOptions
from logitree_cli.terminal import say

_CHECKED_BYTES = 1 << 26


def run(options: JobOptions) -> None:
    _check_flags(options, notices := Notices())
    corpus = _without_summary(shards.find(options, notices), options.summary)
    others = *local_files(corpus), Path(options.output) if options.output else None
    if names_a_folder(options.output, corpus):
        job = corpora.Job(options, corpus, notices)
        summary = SummaryFile(options.summary, *others, overwrite=options.overwrite, again=True)
        done = job.run()
        counts = {"shards": done.shards, "failed_shards": done.failures}
        _report(options, summary, notices, done.tally, done.model, done.rejects, counts)
        if done.failures:
            raise InvalidRequestError(f"shards that could not be read: {len(done.failures)}")
        return
    if options.ray is not None:
        raise InvalidRequestError("--ray needs files to read, and a folder to write: -o FOLDER/")
    items = Items(options, corpus := shards.part(corpus, options.shard), notices)
    with closing(output := open_output(options, corpus)):
        may_replace = options.overwrite or output.may_replace
        summary = SummaryFile(options.summary, *others, overwrite=may_replace)
        _run(options, items, output, check_first=_is_checked_first(options, corpus, items))
    _report(options, summary, notices, output.tally, output.model, output.rejects_name, {})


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


def _is_checked_first(options: JobOptions, corpus: shards.Corpus, items: Items) -> bool:
    """A small file is read three times, so that a bad row is found before a model is even fetched,
    and one that the model refuses before hours of work. All else is checked as it is read."""
    files = local_files(corpus)
    if not (items.source.can_repeat and corpus.is_one_file) or len(files) < len(corpus.shards):
        return False
    return not options.skips and sum(x.stat().st_size for x in files) <= _CHECKED_BYTES


def _run(options: JobOptions, items: Items, output: Output, *, check_first: bool) -> None:
    total = sum(1 for _ in output.checked(items.read())) if check_first else None
    with connected(options) as scorer:
        output.begin(options.command, scorer.model)
        scorer.model = output.model
        for batch in items.batches(output.skip_done(items.read())) if total else ():
            scorer.check(batch)
        try:
            batches = items.batches(output.skip_done(output.checked(items.read())))
            bar = tqdm(
                total=total, initial=output.tally.read, unit=" rows", disable=None, leave=False
            )
            with bar, closing(scorer.answers((None, batch) for batch in batches)) as answers:
                for _, answered in answers:
                    output.model = scorer.model
                    output.write(answered)
                    bar.update(len(answered.entries))
            output.finish()
        except BaseException as error:
            if not isinstance(error, WriteError):  # Which has its own advice.
                error.add_note(output.advice())
            raise


def _report(
    options: JobOptions,
    summary: SummaryFile,
    notices: Notices,
    tally: Tally,
    model: Identity,
    rejects: str,
    more: dict[str, Any],
) -> None:
    lines = [report.as_text(tally, options.command, column := options.group_by)]
    if options.min_perplexity or options.max_perplexity:
        lines.append(f"Rows kept: {tally.rows - tally.dropped} of {tally.rows}")
    if tally.rejected:
        lines.append(f"Bad rows skipped: {tally.rejected}, which are in {rejects}")
    say(*lines)
    about = {"command": options.command, "model": model.words or None}
    summary.write(about | report.as_json(tally, column) | more | {"notices": notices.said})
    if tally.rejected and not tally.rows:
        raise InvalidRequestError(f"every row is bad: see the causes in {rejects}")
