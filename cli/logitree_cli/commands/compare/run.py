"""`logitree compare A B`"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from logitree_cli.commands.compare.changes import change, write_changes
from logitree_cli.commands.compare.differences import CONFIDENCE, Difference, differences
from logitree_cli.commands.compare.pairs import Pair, paired
from logitree_cli.commands.compare.results import read_results
from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.readers.rows import Row
from logitree_cli.jobs.requests.groups import Groups
from logitree_cli.jobs.summary.report import aligned
from logitree_cli.jobs.writers.drafts import check_target
from logitree_cli.jobs.writers.summary_file import SummaryFile
from logitree_cli.options import CompareOptions
from logitree_cli.terminal import say

_HEADER = "rows", "A", "B", "B - A", f"{CONFIDENCE:.0%} interval", "p", "B higher", "B lower"


def run(options: CompareOptions) -> None:
    a, b, out, notices = options.a, options.b, options.output, Notices()
    if out:
        check_target(out, "-o", a, b, overwrite=options.overwrite)
    summary = SummaryFile(options.summary, a, b, out, overwrite=options.overwrite)
    pairs = paired(read_results(a), read_results(b), notices)
    groups = _grouped(pairs, Groups(column, notices)) if (column := options.group_by) else {}
    write_changes(changed := list(filter(None, map(change, pairs))), out)
    counts = {"rows": len(pairs), "changed": len(changed)}
    counts["over_ctx"] = sum(x.over_ctx or y.over_ctx for x, y in pairs)
    whole = differences(pairs)
    for name, found in whole.items():
        if lacking := len(pairs) - counts["over_ctx"] - found.rows:
            notices(f"Rows left out of {name}, since A or B has no finite one: {lacking}")
    lines = [f"A: {a}", f"B: {b}", *_counted(counts), *_table("measure", whole)]
    if groups and (main := next(iter(whole), None)):
        own = {name or "(empty)": found[main] for name, found in groups.items() if main in found}
        lines += _table(f"{main} by {column}", own)
    say(*lines)
    about = {"command": "compare", "a": str(a), "b": str(b), "confidence": CONFIDENCE}
    grouped = {"group_by": column, "groups": {x: _json(own) for x, own in groups.items()}}
    summary.write(
        about | counts | _json(whole) | (grouped if column else {}) | {"notices": notices.said}
    )


def _grouped(pairs: Sequence[Pair], groups: Groups) -> dict[str, dict[str, Difference]]:
    members = dict[str, list[Pair]]()
    for pair in pairs:
        row = Row("", {}, pair.b.copied | pair.a.copied)
        members.setdefault(groups.of(row) or "", []).append(pair)
    return {name: differences(members[name]) for name in sorted(members)}


def _counted(counts: Mapping[str, int]) -> Iterator[str]:
    yield f"Rows that changed: {counts['changed']} of {counts['rows']}"
    if counts["over_ctx"]:
        yield f"Rows left out, since they are over_ctx in A or B: {counts['over_ctx']}"


def _table(title: str, found: Mapping[str, Difference]) -> list[str]:
    rows = [[name, *_cells(difference)] for name, difference in found.items()]
    return list(aligned([[title, *_HEADER], *rows])) if rows else []


def _cells(x: Difference) -> list[str]:
    interval = "-" if math.isnan(x.stderr) else "{:+.4f} to {:+.4f}".format(*x.interval)
    p_value = "-" if math.isnan(x.p_value) else f"{x.p_value:.2g}"
    means = f"{x.a:.4f}", f"{x.b:.4f}", f"{x.difference:+.4f}"
    return [str(x.rows), *means, interval, p_value, str(x.higher), str(x.lower)]


def _json(found: Mapping[str, Difference]) -> dict[str, Any]:
    return {"measures": {name: difference._asdict() for name, difference in found.items()}}
