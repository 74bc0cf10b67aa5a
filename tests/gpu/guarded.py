"""Gives each tensor an allocation of its own, which the interpreter's kernels may not leave."""

from types import SimpleNamespace

import numpy as np
import onnx

from logitree_nodes.backends.cuda import driver, trial
from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.cuda.nodes import Node
from logitree_nodes.backends.cuda.program import Count, Direct, Tensor, itemsize
from logitree_nodes.backends.cuda.staging import Placed, Staging
from tests.support import interpreter


class _Runner:
    """Does what `launch.c` does for a graph of one node, without ONNX Runtime's arena."""

    def __init__(self, node, lowered):
        graph = onnx.load_from_string(lowered.graph).graph
        self._node, self._outputs = node, [x.name for x in graph.output if ".out" not in x.name]
        self.inputs = [x.name for x in graph.input if not x.name.startswith(("pool.", "states."))]

    def use(self, pools):
        self._pools = pools | {f"{name}.out": pool for name, pool in pools.items()}

    def queue(self, inputs):
        node, placed = self._node, inputs | self._pools

        def known(x):
            if isinstance(x, Count) and x.of:
                return Count(placed[x.of.name].shape[0] * x.times + x.plus)
            return (
                placed[x.at.name].tensor if isinstance(x, Tensor) and hasattr(x.at, "name") else x
            )

        program = Direct(node.gpu, None)
        for at, (value, (rows, width)) in enumerate(node._outputs.items()):
            if node._updated and not at:
                placed[value.name] = placed[node._updated[0].name]
            elif value.name not in placed:
                tensor = program.new(known(rows), width, value.dtype.numpy().name)
                placed[value.name] = Placed(tensor, (known(rows).plus, width))
        for kernel, grid, arguments in node._launches:
            program._add(
                kernel, grid._replace(items=known(grid.items)), list(map(known, arguments))
            )
        return [
            SimpleNamespace(data_ptr=lambda x=x: x.tensor.address, shape=lambda x=x: x.shape)
            for x in map(placed.get, self._outputs)
        ]


def guard(monkeypatch):
    if driver.library() is not interpreter.library:
        return
    nodes, held, finished = [], [], Node.finished

    def new(program, rows, width, dtype="float32"):
        held.append(Buffer(program.gpu, rows.plus * width * itemsize(dtype)))
        return Tensor(held[-1], dtype)

    def send(staging, arrays):
        held.extend(buffers := [Buffer.of(staging._context, x) for x in arrays.values()])
        each = zip(arrays.items(), buffers, strict=True)
        return {name: Placed(Tensor(at, x.dtype.name), np.shape(x)) for (name, x), at in each}

    monkeypatch.setattr(Node, "finished", lambda node: nodes.append(node) or finished(node))
    monkeypatch.setattr(trial, "Runner", lambda lowered, _: _Runner(nodes[-1], lowered))
    monkeypatch.setattr(Direct, "new", new)
    monkeypatch.setattr(Staging, "send", send)
    monkeypatch.setattr(interpreter.memory, "strict", True)
