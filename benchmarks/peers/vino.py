"""OpenVINO, used as well as its API allows.

A call takes a tree of sequences under a mask, with the keys and values of the calls before, so that
a prefix is computed once. Only scored rows get logits, which the graph reduces itself.
"""

from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from benchmarks.peers.converted import converted
from benchmarks.peers.packing import Pack, Pair, packs
from benchmarks.peers.timing import WARM_UP, timed

_HINTS = {"float32": "f32", "bfloat16": "bf16"}


def types(has_bfloat16: bool) -> list[str]:
    return ["float32", "bfloat16"] if has_bfloat16 else ["float32"]


def offer(pairs: list[Pair]) -> dict[str, Any]:
    return {"sharing": True, "settings": {"tokens": [256, 512, 1024]}}


def score(setup: dict[str, str], pairs: list[Pair], tokens: int) -> dict[str, Any]:
    request = _load(setup["model"], setup["dtype"], setup["scratch"])
    return timed(partial(_sums, request, tokens), pairs)


def _sums(request: openvino.InferRequest, tokens: int, pairs: list[Pair]) -> list[float]:
    layers, _, heads, _, size = request.model_inputs[-1].partial_shape.get_min_shape()
    past = np.zeros((layers, 2, heads, 0, size), np.float32)
    totals, path = np.zeros(len(pairs)), []
    for tree in packs(pairs, tokens):
        past, path = past.take(np.array(path[: tree.kept], int), 3), tree.paths[-1]
        mask, reads = _mask(tree), np.array(tree.reads)
        for part in np.array_split(np.arange(len(tree.ids)), max(len(tree.ids) // tokens, 1)):
            start, end = part[0], part[-1] + 1
            read, targets, owners = reads[(start <= reads[:, 0]) & (reads[:, 0] < end)].T
            rows, read = np.unique(read - start, return_inverse=True)
            inputs = tree.ids[start:end], tree.positions[start:end], rows, read, targets
            inputs = [*map(np.array, inputs), mask[part, : tree.kept + end], past]
            outputs = request.infer(inputs, share_inputs=True, share_outputs=True)
            np.add.at(totals, owners, outputs[0])
            past = np.concatenate([past, outputs[1]], 3)
    return totals.tolist()


def _mask(tree: Pack) -> np.ndarray:
    """[ids, cells]: 0 where the cell is the token's own or comes before it on its path."""
    seen = np.zeros((len(tree.ids), tree.kept + len(tree.ids)), bool)
    for path in map(np.array, tree.paths):
        seen[np.ix_(path[path >= tree.kept] - tree.kept, path)] = True
    return np.where(np.tril(seen, tree.kept), np.float32(0), np.float32(-1e30))


@cache
def _load(model: str, dtype: str, scratch: str) -> openvino.InferRequest:
    folder = converted(Path(scratch, "openvino"), partial(_convert, model))
    settings = dict.fromkeys(["INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION"], _HINTS[dtype])
    compiled = openvino.Core().compile_model(folder / "model.xml", "CPU", settings)
    _sums(request := compiled.create_infer_request(), 256, WARM_UP)
    return request


def _convert(model: str, folder: Path) -> None:
    from benchmarks.peers.traced import traceable  # torch takes seconds to import.

    module, example, shapes = traceable(model)
    graph = openvino.convert_model(module, example_input=example, input=shapes)
    openvino.save_model(graph, folder / "model.xml", compress_to_fp16=False)
