"""Loads a paged model's graphs, with the fused operators that prove right on the device."""

import re
from collections.abc import Mapping
from pathlib import Path

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.memory import Memory
from logitree_nodes.backends.session import Session, cause, in_place
from logitree_nodes.graphs.graph import Body
from logitree_nodes.graphs.paged.lowering import Trial, lower
from logitree_nodes.runtime.arrays import Array

# The check of the block tables would wait for the GPU in every layer.
_SETTINGS = {"session.paged_attention.skip_input_sanitizer": "1"}
_NO_KERNEL = re.compile(
    "assigned to the default CPU EP|Could not find an implem|Failed to find kernel"
)


def load(path: Path, device: Device, page_tokens: int) -> tuple[Session, set[str]]:
    """With the names of the operators that are fused wherever the graph has them."""
    if not device.plan.fused:
        return Session(path, device), set()
    memory = Memory(device)
    alone = {"session.disable_cpu_ep_fallback": "1"} if device.kind != "cpu" else {}

    def run(graph: bytes, inputs: Mapping[str, Array]) -> list[Array]:
        session = Session(graph, device, settings=_SETTINGS | alone)
        pools = {
            name: memory.filled(array.shape, array.dtype.name, float(array.flat[0]))
            for name, array in inputs.items()
            if name.startswith("pool.")
        }
        results = [name for name in session.outputs if name.startswith("result.")]
        return session.run({**inputs, **pools}, *results, into=in_place(pools))

    def judge(trial: Trial, body: Body) -> str | None:
        try:
            results = run(*trial.graph(body))
        except Exception as error:  # ONNX Runtime's errors have no common base.
            return "has no kernel" if _NO_KERNEL.search(str(error)) else f"fails ({cause(error)})"
        return trial.fault(results)

    graph, fused = lower(path, judge, page_tokens)
    weights = {"session.model_external_initializers_file_folder_path": str(path.parent)}
    return Session(graph, device, settings=_SETTINGS | weights), fused
