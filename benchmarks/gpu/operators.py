"""Time by operator, from ONNX Runtime's profiler.

As a program, this drives the logits node alone: python -m ... FOLDER SHAPE serve MODEL FLAGS
"""

import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import onnxruntime as ort

from benchmarks.gpu import calls, checkpoints
from benchmarks.gpu.document import CheckError, Document
from benchmarks.gpu.model import Model

Event = dict[str, Any]

_WORKLOADS = "documents", "few-shot"
_RESULT = "events.json"
_ROWS = 20
_LAUNCHES = "Launch", "Update"  # Their names start with that of the operator that they carry out.
_HOLDERS = "Loop", "If", "Scan"  # Their time is that of their bodies' nodes, which have events.


def report(document: Document, model: Model) -> None:
    with document.section(f"Profile, in the shapes of {model.shape.title}"):
        folder = model.folder / "profile"
        # Or a node's time would be that of its launch, and a copy to the host would get the rest.
        model.run(__name__, folder, model.name, variables={"CUDA_LAUNCH_BLOCKING": "1"})
        document.add(
            "",
            f"One call in {model.precisions[0]}, to the logits node alone. On CUDA an "
            "operator's time includes launching its kernels and waiting for them, so the call is "
            "slower than a server's, and small operators look larger than they are. "
            "The CUDA head's kernels run outside the graphs, so their time is part of the rest.",
        )
        for name, call in json.loads((folder / _RESULT).read_text()).items():
            _tabulate(document, name, call)


def _tabulate(document: Document, workload: str, call: dict[str, Any]) -> None:
    micros, counts = Counter(), Counter()
    for event in call["events"]:
        if event["cat"] == "Node" and (operator := event["args"].get("op_name")) not in _HOLDERS:
            if operator in _LAUNCHES:
                operator = event["name"].partition(";")[0]
            micros[event["graph"], operator] += event["dur"]
            counts[event["graph"], operator] += 1
    if not (total := micros.total()):
        raise CheckError(f"the profiler recorded nothing of {workload}")
    document.add(
        "",
        f"**{workload}**: {call['computed']:,} computed tokens in {call['passes']} passes took "
        f"{1000 * call['seconds']:.1f} ms, of which the operators took {total / 1000:.1f} ms.",
    )
    document.table("graph", "operator", "runs", "ms", "share")
    for key, own in micros.most_common(_ROWS):
        document.row(*key, counts[key], f"{own / 1000:.2f}", f"{own / total:.1%}")


def _profile_every_session(folder: Path) -> list[tuple[str, ort.InferenceSession]]:
    """The list fills as sessions start. A graph with no file is named after its first output."""
    sessions = []

    class Profiled(ort.InferenceSession):
        def __init__(self, path_or_bytes: Any, sess_options: Any = None, *rest: Any, **named: Any):
            options = sess_options or ort.SessionOptions()
            options.enable_profiling = True
            options.profile_file_prefix = str(folder / str(len(sessions)))
            super().__init__(path_or_bytes, options, *rest, **named)
            has_file = not isinstance(path_or_bytes, bytes)
            name = Path(path_or_bytes).stem if has_file else f"for {self.get_outputs()[0].name}"
            sessions.append((name, self))

    ort.InferenceSession = Profiled
    return sessions


def _events(graph: str, session: ort.InferenceSession) -> list[Event]:
    """With their times in nanoseconds since the epoch."""
    start = session.get_profiling_start_time_ns()
    events = json.loads(Path(session.end_profiling()).read_text())
    return [event | {"graph": graph, "at": start + 1000 * event["ts"]} for event in events]


def _record(folder: Path, shape: str, words: list[str]) -> None:
    folder.mkdir()
    sessions = _profile_every_session(folder)

    # Only now, in case one of them takes the class by its name.
    from logitree_cli.commands.flags import parse
    from logitree_nodes.logits import Logits
    from logitree_nodes.runtime.node import Reply, Request, Setup
    from logitree_server.host import launch

    arguments = parse(words)
    parameters = {name: str(value) for name, value in arguments.model_options.items()}
    node = Logits(Setup(launch.built(arguments.model_options, *arguments.models), parameters))
    work, recorded = calls.built_in(checkpoints.SHAPES[shape]), {}
    for name in _WORKLOADS * 2:  # The first turn warms up, and the second replaces it.
        request, reply = Request(calls.salted(calls.packed(work[name]))), Reply()
        start = time.time_ns()
        node.submit(request, reply)
        while node.step() or not reply.done():
            pass
        end, outputs = time.time_ns(), reply.result()
        recorded[name] = {
            "span": (start, end),
            "seconds": (end - start) / 1e9,
            "computed": int(outputs["tokens_computed"].sum()),
            "passes": int(outputs["forward_passes"][0, 0]),
        }
    events = [event for graph, session in sessions for event in _events(graph, session)]
    for call in recorded.values():
        start, end = call["span"]
        call["events"] = [event for event in events if start <= event["at"] < end]
    (folder / _RESULT).write_text(json.dumps(recorded))


if __name__ == "__main__":
    _record(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
