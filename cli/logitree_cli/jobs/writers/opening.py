"""Which output `-o` names."""

import sys
from pathlib import Path, PurePath

from logitree_cli.jobs.locations import Location
from logitree_cli.jobs.requests.shards import Corpus
from logitree_cli.jobs.writers import rejects
from logitree_cli.jobs.writers.atomic import AtomicOutput
from logitree_cli.jobs.writers.drafts import ELSEWHERE, WriteError, is_stream
from logitree_cli.jobs.writers.file import File
from logitree_cli.jobs.writers.formats import WRITTEN, Format
from logitree_cli.jobs.writers.layout import Layout
from logitree_cli.jobs.writers.stream import Output
from logitree_cli.options import JobOptions
from logitree_nodes.runtime.disk import try_writing, writing


def names_a_folder(output: str | None, corpus: Corpus) -> bool:
    """A name with no suffix of ours is a folder for a corpus, and JSON Lines for one file."""
    if output is None or not corpus.shards:
        return False
    if (location := Location.of(output)).exists():
        return location.is_folder()
    if output.partition("?")[0].endswith("/"):
        return True
    kind = Format.of(location.path)
    return not (corpus.is_one_file or kind.codec or kind.suffix in WRITTEN)


def local_files(corpus: Corpus) -> list[Path]:
    return [Path(shard.location.path) for shard in corpus.shards if not shard.location.remote]


def open_output(options: JobOptions, corpus: Corpus) -> Output:
    target = None if options.output is None else Location.of(options.output)
    if target and target.remote:
        return _remote(target, options, corpus)
    path = Path(target.path if "://" in target.name else target.name) if target else None
    output = _local(path, options, corpus)
    if options.skips:
        usual = f"{path if isinstance(output, File) else 'logitree'}{rejects.SUFFIX}"
        others = path, options.summary, *local_files(corpus)
        may_replace = options.overwrite or output.is_resumed
        output.rejects = rejects.Rejects(
            Path(options.rejects or usual), *others, may_replace=may_replace
        )
    return output


def _local(path: Path | None, options: JobOptions, corpus: Corpus) -> Output:
    lines = Layout.of(options, Format())
    if path is None:
        if not sys.stdout:
            raise WriteError("standard output is closed: name a file with -o")
        return Output(lines)
    with writing(path, ELSEWHERE, WriteError):
        if is_stream(path):
            return Output(lines, path.open("ab"))
        if path.exists() and any(map(path.samefile, local_files(corpus))):
            raise FileExistsError(f"{path} is the input file: {ELSEWHERE}")
        try_writing(path)
        return File(path, _layout(path, options), overwrite=options.overwrite)


def _remote(target: Location, options: JobOptions, corpus: Corpus) -> Output:
    if target.path in (shard.location.path for shard in corpus.shards):
        raise FileExistsError(f"{target} is the input file: {ELSEWHERE}")
    if target.exists() and not options.overwrite:
        raise FileExistsError(f"{target} exists: pass --overwrite to replace it")
    refused = Location.of(options.rejects) if options.rejects else target.plus(rejects.SUFFIX)
    output = AtomicOutput(_layout(PurePath(target.path), options), target, refused)
    output.draft  # noqa: B018  So that a store that refuses it does so before the work.
    return output


def _layout(path: PurePath, options: JobOptions) -> Layout:
    # A trainer would take a chat that is JSON text for a plain text.
    for_trainer = options.command == "choose" and bool(options.fields.get("add_eos"))
    keep_types = options.keep_input or for_trainer or options.command == "divergence"
    return Layout.of(options, Format.of(path, keep_types=keep_types))
