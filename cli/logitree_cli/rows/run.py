"""`logitree score`, `choose`, `perplexity` and `generate`: a result for each row, in order."""

from argparse import Namespace
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from logitree import InvalidRequestError
from logitree_cli.rows import corpus as corpora
from logitree_cli.rows.identity import Identity
from logitree_cli.rows.inputs import shards
from logitree_cli.rows.inputs.items import Items
from logitree_cli.rows.notices import Notices
from logitree_cli.rows.outputs.drafts import WriteError
from logitree_cli.rows.outputs.opening import local_files, names_a_folder, open_output
from logitree_cli.rows.outputs.stream import Output
from logitree_cli.rows.outputs.summary_file import SummaryFile, is_summary
from logitree_cli.rows.scorer import connected
from logitree_cli.rows.summary import report
from logitree_cli.rows.summary.tally import Tally
from logitree_cli.terminal import say

_CHECKED_BYTES = 1 << 26


def run(arguments: Namespace) -> None:
    _check_flags(arguments, notices := Notices())
    corpus = _without_summary(shards.find(arguments, notices), arguments.summary)
    others = *local_files(corpus), arguments.output and Path(arguments.output)
    if names_a_folder(arguments.output, corpus):
        job = corpora.Job(arguments, corpus, notices)
        summary = SummaryFile(arguments.summary, *others, overwrite=arguments.overwrite, again=True)
        done = job.run()
        counts = {"shards": done.shards, "failed_shards": done.failures}
        _report(arguments, summary, notices, done.tally, done.model, done.rejects, counts)
        if done.failures:
            raise InvalidRequestError(f"shards that could not be read: {len(done.failures)}")
        return
    if arguments.ray is not None:
        raise InvalidRequestError("--ray needs files to read, and a folder to write: -o FOLDER/")
    items = Items(arguments, corpus := shards.part(corpus, arguments.shard), notices)
    with closing(output := open_output(arguments, corpus)):
        may_replace = arguments.overwrite or output.may_replace
        summary = SummaryFile(arguments.summary, *others, overwrite=may_replace)
        _run(arguments, items, output, check_first=_is_checked_first(arguments, corpus, items))
    _report(arguments, summary, notices, output.tally, output.model, output.rejects_name, {})


def _without_summary(corpus: shards.Corpus, summary: Path | None) -> shards.Corpus:
    """The same command may have written it into the input's folder."""
    if corpus.is_one_file or not (summary and is_summary(summary)):
        return corpus
    path = str(summary.resolve())
    others = [shard for shard in corpus.shards if shard.location.real() != path]
    return corpus._replace(shards=others or corpus.shards)


def _check_flags(arguments: Namespace, notice: Notices) -> None:
    least, most = arguments.min_perplexity, arguments.max_perplexity
    if least and most and least > most:
        raise InvalidRequestError("--min-perplexity is above --max-perplexity: no row is between")
    if arguments.ray is not None and arguments.url is not None:
        raise InvalidRequestError("--ray has no --url: each actor has --model in its process")
    if arguments.ray and not arguments.files:
        raise InvalidRequestError(f"--ray has taken {arguments.ray}: put FILE before it")
    if arguments.rejects and arguments.on_error != "skip":
        notice("--rejects is ignored, since there is no --on-error skip")
    if (least or most) and not (arguments.keep_input or arguments.per):
        notice("To have the text of the rows that are kept, pass --keep-input")


def _is_checked_first(arguments: Namespace, corpus: shards.Corpus, items: Items) -> bool:
    """A small file is read three times, so that a bad row is found before a model is even fetched,
    and one that the model refuses before hours of work. All else is checked as it is read."""
    files = local_files(corpus)
    if not (items.source.can_repeat and corpus.is_one_file) or len(files) < len(corpus.shards):
        return False
    return arguments.on_error == "stop" and sum(x.stat().st_size for x in files) <= _CHECKED_BYTES


def _run(arguments: Namespace, items: Items, output: Output, *, check_first: bool) -> None:
    total = sum(1 for _ in output.checked(items.read())) if check_first else None
    with connected(arguments) as scorer:
        output.begin(arguments.command, scorer.model)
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
    arguments: Namespace,
    summary: SummaryFile,
    notices: Notices,
    tally: Tally,
    model: Identity,
    rejects: str,
    more: dict[str, Any],
) -> None:
    lines = [report.as_text(tally, arguments.command, column := arguments.group_by)]
    if arguments.min_perplexity or arguments.max_perplexity:
        lines.append(f"Rows kept: {tally.rows - tally.dropped} of {tally.rows}")
    if tally.rejected:
        lines.append(f"Bad rows skipped: {tally.rejected}, which are in {rejects}")
    say(*lines)
    about = {"command": arguments.command, "model": model.words or None}
    summary.write(about | report.as_json(tally, column) | more | {"notices": notices.said})
    if tally.rejected and not tally.rows:
        raise InvalidRequestError(f"every row is bad: see the causes in {rejects}")
