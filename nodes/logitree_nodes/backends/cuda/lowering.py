"""From a build's graphs to those that CUDA runs.

An operator whose kernels pass their check becomes launches. Any other keeps its standard body.
"""

import gc
import logging
from pathlib import Path

import onnx_ir as ir
from tqdm import tqdm

from logitree_nodes.backends.cuda import checks
from logitree_nodes.backends.cuda.driver import OutOfMemory
from logitree_nodes.backends.cuda.gpu import DoesNotFit, Gpu
from logitree_nodes.backends.cuda.head import Head
from logitree_nodes.backends.cuda.operators import OPERATORS
from logitree_nodes.backends.cuda.operators.base import Operator
from logitree_nodes.backends.cuda.rewriting import Rewriter
from logitree_nodes.backends.cuda.runner import Runner
from logitree_nodes.backends.cuda.weights import Weights
from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.session import cause
from logitree_nodes.runtime.card import HEAD_FILE, TRUNK_FILE
from logitree_nodes.runtime.node import ModelError

_log = logging.getLogger(__name__)

Chosen = dict[ir.Node, Operator]


def lower(folder: Path, gpu: Gpu, device: Device) -> tuple[Runner, Runner, Head | None]:
    """The trunk and the head. With a `Head`, that graph ends before the logits."""
    models, weights = {x: ir.load(folder / x) for x in (TRUNK_FILE, HEAD_FILE)}, Weights(gpu)
    chosen = operators_of(models[TRUNK_FILE], gpu, weights)
    chosen |= operators_of(models[HEAD_FILE], gpu, weights)
    outputs = models[TRUNK_FILE].graph.outputs  # No kernel lets a NaN spread, so nobody looks.
    outputs.remove(next(value for value in outputs if value.name == "checksum"))
    with tqdm(desc="Compiling and checking kernels", total=1, unit=" operators") as progress:
        head = _proven_head(models[HEAD_FILE].graph, gpu, weights, device)
        progress.update()
        chosen = _proven(chosen, gpu.passed, device, progress)
    forms = {call: result_form(call, chosen) for call in chosen}
    lowered = {}
    for name, model in models.items():
        rewriter = Rewriter(model)
        for call in [call for call in model.graph if call in chosen]:
            rewriter.replace(chosen[call], forms[call])
        lowered[name] = rewriter.finished()
    weights.forget()  # What only the checks have used makes room, though cycles may hold it.
    gc.collect()
    trunk, rest = (Runner(graph, device, folder / name) for name, graph in lowered.items())
    return trunk, rest, head


def operators_of(model: ir.Model, gpu: Gpu, weights: Weights) -> Chosen:
    return {
        call: OPERATORS[call.op_type](call, len(body.inputs), gpu, weights)
        for call in model.graph
        if (body := model.functions.get(call.op_identifier())) and call.op_type in OPERATORS
    }


def head_of(call: ir.Node, gpu: Gpu, weights: Weights, room_bytes: int) -> Head:
    _, matrix, bias, *_ = *call.inputs, None
    assert matrix
    found = weights.matrix(matrix, call.attributes.get_string("precision", ""))
    return Head(gpu, found, weights.tensor(bias), call.attributes.get_float("cap", 0.0), room_bytes)


def _proven(chosen: Chosen, passed: set[object], device: Device, progress: tqdm) -> Chosen:
    """When one gives way, its neighbours hand it float32, and those are new kernels to check."""
    while due := {
        (operator.variant, form): operator
        for call, operator in chosen.items()
        if (operator.variant, form := result_form(call, chosen)) not in passed
    }:
        progress.total += len(due)
        for (variant, form), operator in due.items():
            if operator.call in chosen:
                try:
                    checks.check(operator, form, device)
                    passed.add((variant, form))
                except Exception as error:
                    give_way(operator.title, error, operator.gpu)
                    chosen = {call: x for call, x in chosen.items() if x.group != operator.group}
            progress.update()
    return chosen


def result_form(call: ir.Node, chosen: Chosen) -> str:
    """That which all its readers take, if it can give it. So most rows never exist in float32."""
    result = call.outputs[0]
    wanted = {
        chosen[reader].takes if reader in chosen and not place else "float32"
        for reader, place in result.uses()
    }
    is_agreed = len(wanted) == 1 and not result.is_graph_output()
    return form if is_agreed and chosen[call].gives(form := wanted.pop()) else "float32"


def _proven_head(graph: ir.Graph, gpu: Gpu, weights: Weights, device: Device) -> Head | None:
    """The graph then ends with the rows that go into it."""
    call = graph[-1]
    tensors = [x.const_value for x in call.inputs if x and x.const_value]
    variant = repr([*((x.dtype, x.shape) for x in tensors), *call.attributes.values()])
    try:
        head = head_of(call, gpu, weights, device.profile.logits_bytes)
        if variant not in gpu.passed:
            checks.check_head(head, call)
        gpu.passed.add(variant)
    except Exception as error:
        give_way("The head", error, gpu)
        return None
    rows = call.inputs[0]
    assert rows
    rows.dtype = ir.DataType.FLOAT
    graph.outputs.clear()
    graph.outputs.append(rows)
    return head


def give_way(title: str, error: Exception, gpu: Gpu) -> None:
    """Compilers and runtimes have errors with no common base."""
    if isinstance(error, OutOfMemory):
        raise error
    if gpu.is_lost():
        raise ModelError(
            f"{title} has a kernel that spoilt the GPU for this process ({cause(error)}): set "
            "LOGITREE_ISA=onnx to run without the kernels"
        ) from error
    fault = error if isinstance(error, checks.Wrong | DoesNotFit) else f"fails ({cause(error)})"
    _log.warning("%s runs as its slower standard body, since its kernel %s", title, fault)
