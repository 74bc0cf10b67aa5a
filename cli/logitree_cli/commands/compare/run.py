"""`logitree compare A B ...`"""

from collections.abc import Sequence
from typing import Any

from logitree_cli.commands.compare import report
from logitree_cli.commands.compare.changes import change, has_changed, write_changes
from logitree_cli.commands.compare.differences import CONFIDENCE, differences
from logitree_cli.commands.compare.matches import Match, inputs_of, letter, matched
from logitree_cli.commands.compare.report import Found
from logitree_cli.commands.compare.results import read_results
from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.readers.rows import Row
from logitree_cli.jobs.requests.groups import Groups
from logitree_cli.jobs.writers.drafts import check_target
from logitree_cli.jobs.writers.summary_file import SummaryFile
from logitree_cli.options import CompareOptions
from logitree_cli.terminal import say


def run(options: CompareOptions) -> None:
    paths, out, notices = [options.a, *options.others], options.output, Notices()
    for folder in paths:
        for target in filter(None, [out, options.summary]):
            if folder.resolve() in target.resolve().parents:
                raise FileExistsError(f"{target} is among the results of {folder}: write elsewhere")
    if out:
        check_target(out, "-o", *paths, overwrite=options.overwrite)
    summary = SummaryFile(options.summary, *paths, out, overwrite=options.overwrite)
    matches = matched(list(map(read_results, paths)), notices)
    groups = _grouped(matches, Groups(column, notices)) if (column := options.group_by) else {}
    write_changes(changed := list(filter(None, map(change, matches))), out)
    whole, over_ctx = differences(matches), sum(any(x.over_ctx for x in own) for own in matches)
    for name, found in whole.items():
        if lacking := len(matches) - over_ctx - found[0].rows:
            notices(f"Rows left out of {name}, since a run has no finite one: {lacking}")
    if "mean_kl" in whole and any(x.higher or x.lower for x in whole.get("perplexity", ())):
        notices("The runs' references differ, since their `perplexity` does")
    lines = [f"{letter(at)}: {path}" for at, path in enumerate(paths)]
    lines += [f"Rows that changed: {len(changed)} of {len(matches)}"]
    lines += [f"Rows left out, since they are over_ctx in a run: {over_ctx}"] * bool(over_ctx)
    say(*lines, *report.tables(whole, groups, column))

    def against_a(at: int) -> dict[str, Any]:
        own = {"b": str(paths[at]), "changed": sum(has_changed(x[0], x[at]) for x in matches)}
        grouped = {name: _measures(found, at) for name, found in groups.items()}
        return own | _measures(whole, at) | ({"groups": grouped} if column else {})

    about = {"command": "compare", "a": str(options.a), "confidence": CONFIDENCE}
    about |= {"rows": len(matches), "over_ctx": over_ctx} | ({"group_by": column} if column else {})
    b, *others = map(against_a, range(1, len(paths)))
    summary.write(about | b | {"others": others, "notices": notices.said})


def _grouped(matches: Sequence[Match], groups: Groups) -> dict[str, Found]:
    members = dict[str, list[Match]]()
    for match in matches:
        members.setdefault(groups.of(Row("", {}, inputs_of(match))) or "", []).append(match)
    return {name: differences(members[name]) for name in sorted(members)}


def _measures(found: Found, run: int) -> dict[str, Any]:
    return {"measures": {name: own[run - 1]._asdict() for name, own in found.items()}}
