"""Which files a command reads: those that it names, and those of its folders and globs."""

import os
import re
import reprlib
from collections.abc import Iterator
from functools import cache
from pathlib import PurePosixPath
from typing import NamedTuple

from logitree import InvalidRequestError
from logitree_cli.jobs.locations import Location
from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.readers import BY_SUFFIX
from logitree_cli.jobs.readers.compression import suffixes
from logitree_cli.options import JobOptions

RECORDS = ".logitree"
"""In a folder of results. It is hidden, so `datasets`, Spark and pyarrow pass it by."""

_WILDCARD = re.compile(r"[*?[]")
_FILE_NAME = re.compile(
    r"\S+\.[A-Za-z]{2,7}|[\w.~-]*(/[\w.*-]+)+|(s3|gs|hdfs|abfss?|hf|file)://\S+"
)
# What Spark, Excel, `datasets` and we keep beside the data.
_BOOKKEEPING = re.compile(
    r"(^|/)(\.|~\$|_(SUCCESS|temporary|delta_log|(common_)?metadata)(/|$))"
    r"|\.rejects$|(^|/)cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow$"
)


class Shard(NamedTuple):
    location: Location
    name: str  # Its path below the folder that all the inputs are in.


class Corpus(NamedTuple):
    shards: list[Shard]  # None for standard input, or for a row that the flags give.
    is_one_file: bool = True  # And no folder or glob, which may well hold only one.


def find(options: JobOptions, notice: Notices) -> Corpus:
    if options.files in ([], ["-"]) or typed_prompt(options):
        return Corpus([])
    if "-" in options.files:
        raise InvalidRequestError("standard input cannot be read along with files")
    given = list(map(Location.of, options.files))
    if len(given) == 1 and given[0].exists() and not given[0].is_folder():
        return Corpus([Shard(given[0], PurePosixPath(given[0].path).name)])
    roots, found = [], list[Location]()
    for location in given:
        roots.append(root := _root(location))
        found += _files(location, root, options, notice)
    if len({root.remote and root.remote.type_name for root in roots}) > 1:
        raise InvalidRequestError("the inputs must all be on one file system")
    top = os.path.commonpath([os.path.normpath(root.path) for root in roots])
    shards: dict[str, Shard] = {}
    for location in found:
        location.check_name()
        shards.setdefault(location.real(), Shard(location, os.path.relpath(location.path, top)))
    if repeats := len(found) - len(shards):
        notice(f"Files that are named more than once, or linked to, and read once: {repeats}")
    return Corpus(list(shards.values()), is_one_file=False)


def part(corpus: Corpus, which: tuple[int, int] | None, *, may_be_empty: bool = False) -> Corpus:
    """`--shard I/N`. Files are dealt out in turn, since neighbours tend to be of one size."""
    if which is None:
        return corpus
    index, count = which
    if not ((shards := corpus.shards[index::count]) or may_be_empty):
        raise InvalidRequestError(
            f"--shard deals out whole files, and of {len(corpus.shards)} none is left for {index}"
        )
    return corpus._replace(shards=shards)


def typed_prompt(options: JobOptions) -> str | None:
    """A file's name has a suffix or a folder, so that a misspelt one is not taken for a prompt."""
    if options.command != "generate" or len(options.files) != 1:
        return None
    [word] = options.files
    is_file = word == "-" or os.path.exists(word) or _FILE_NAME.fullmatch(word)  # noqa: PTH110
    return None if is_file else str(word)


def files_with_rows(folder: Location) -> list[str]:
    return sorted(x for x in folder.files() if _has_rows(x) and not _BOOKKEEPING.search(x))


def _root(location: Location) -> Location:
    if location.exists():
        return location if location.is_folder() else location.up()
    steps = location.name.split("/")
    if (wild := next((at for at, x in enumerate(steps) if _WILDCARD.search(x)), None)) is None:
        raise FileNotFoundError(f"{location} does not exist")
    return location.up(len(steps) - wild)


def _files(
    location: Location, root: Location, options: JobOptions, notice: Notices
) -> list[Location]:
    if location != root and location.exists():
        return [location]
    output = os.path.normpath(Location.of(options.output).path) + "/" if options.output else ""
    holds_output = output and output.startswith(os.path.normpath(root.path).rstrip("/") + "/")
    if holds_output and output == os.path.normpath(root.path) + "/":
        raise FileExistsError(f"{root} is the input's folder: pick another with -o")
    names, others, results = list[str](), list[str](), dict[str, str]()
    has_records = cache(lambda folder: (root / f"{folder}/{RECORDS}").exists())
    for name, is_named in sorted(dict(_below(location, root)).items()):
        is_output = holds_output and f"{os.path.normpath((root / name).path)}/".startswith(output)
        folders = PurePosixPath(name).parents
        if is_output or _BOOKKEEPING.search(name) or _is_of_datasets(root / name):
            continue
        if not (is_named or options.format or _has_rows(name)):
            others.append(name)
        elif made := next((x for x in folders[:-1] if has_records(x)), None):
            results[name] = str(root / str(made))
        else:
            names.append(name)
    if not names:  # Then the results are what is meant.
        names = list(results)
    elif results:
        notice(
            f"Folders of results, left out unless you name them: {sorted({*results.values()})[:20]}"
        )
    if others:
        notice(f"Files of {location} in no known format, and left out: {reprlib.repr(others)}")
    if not names:
        raise FileNotFoundError(
            f"{location} has no file to read" + ": pass --format" * bool(others)
        )
    return [root / name for name in names]


def _is_of_datasets(file: Location) -> bool:
    """By what is in it too, since a shard may have such a name."""
    if not (found := re.search(r"/(state|dataset_infos?|dataset_dict)\.json$", file.path)):
        return False
    with file.open() as opened:
        start = opened.read(1 << 16).strip()
    if found[1] == "state":
        return b'"_data_files"' in start or start == b"{}"
    return not re.search(rb"\A\[|\}\s*\n\{", start)


def _below(location: Location, root: Location) -> Iterator[tuple[str, bool]]:
    """Each file's path from `root`, and whether a glob has asked for its very suffix."""
    if location == root:
        yield from ((name, False) for name in root.files())
        return
    pattern = location.path.removeprefix(root.path).lstrip("/")
    for name, is_folder in root.glob(pattern).items():
        if not is_folder:
            yield name, not pattern.endswith("*")
        else:
            yield from ((os.path.normpath(f"{name}/{x}"), False) for x in (root / name).files())


def _has_rows(name: str) -> bool:
    suffix, codec = suffixes(name)
    return suffix in (*BY_SUFFIX, ".txt") or bool(codec and not suffix[1:].isalpha())
