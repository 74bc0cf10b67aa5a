"""Which output `-o` names."""

import sys
from argparse import Namespace
from pathlib import Path, PurePath

from logitree_cli.rows.inputs.shards import Corpus
from logitree_cli.rows.locations import Location
from logitree_cli.rows.outputs import rejects
from logitree_cli.rows.outputs.drafts import ELSEWHERE, WriteError, is_stream
from logitree_cli.rows.outputs.file import File
from logitree_cli.rows.outputs.formats import WRITTEN, Format
from logitree_cli.rows.outputs.layout import Layout
from logitree_cli.rows.outputs.stream import Output
from logitree_cli.rows.outputs.whole import Whole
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


def open_output(arguments: Namespace, corpus: Corpus) -> Output:
    target = None if arguments.output is None else Location.of(arguments.output)
    if target and target.remote:
        return _remote(target, arguments, corpus)
    path = Path(target.path if "://" in target.name else target.name) if target else None
    output = _local(path, arguments, corpus)
    if arguments.on_error == "skip":
        usual = f"{path if isinstance(output, File) else 'logitree'}{rejects.SUFFIX}"
        others = path, arguments.summary, *local_files(corpus)
        may_replace = arguments.overwrite or output.is_resumed
        output.rejects = rejects.Rejects(
            Path(arguments.rejects or usual), *others, may_replace=may_replace
        )
    return output


def _local(path: Path | None, arguments: Namespace, corpus: Corpus) -> Output:
    lines = Layout.of(arguments, Format())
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
        return File(path, _layout(path, arguments), overwrite=arguments.overwrite)


def _remote(target: Location, arguments: Namespace, corpus: Corpus) -> Output:
    if target.path in (shard.location.path for shard in corpus.shards):
        raise FileExistsError(f"{target} is the input file: {ELSEWHERE}")
    if target.exists() and not arguments.overwrite:
        raise FileExistsError(f"{target} exists: pass --overwrite to replace it")
    refused = Location.of(arguments.rejects) if arguments.rejects else target.plus(rejects.SUFFIX)
    return Whole(_layout(PurePath(target.path), arguments), target, refused)


def _layout(path: PurePath, arguments: Namespace) -> Layout:
    return Layout.of(arguments, Format.of(path, keep_types=arguments.keep_input))
