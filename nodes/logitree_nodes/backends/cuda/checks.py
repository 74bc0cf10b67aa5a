"""Tries kernels on the GPU, with a model's own shapes and weights, before they serve.

What they should give is their operator's standard body, as ONNX's evaluator computes it in numpy.
A token must also have the same bits alone as in a batch, where it may meet other tiles.
"""

import numpy as np
import onnx_ir as ir

from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.cuda.head import Head
from logitree_nodes.backends.cuda.metadata import AttentionMetadata
from logitree_nodes.backends.cuda.operators.base import Operator
from logitree_nodes.backends.cuda.program import Tensor
from logitree_nodes.backends.cuda.staging import Staging
from logitree_nodes.backends.cuda.trial import Trial, evaluate
from logitree_nodes.backends.cuda.weights import array_of
from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.pool import POOLS, STATES
from logitree_nodes.engine.backend import Run
from logitree_nodes.graphs.operators.matrices import capped_product
from logitree_nodes.runtime.arrays import Array
from logitree_nodes.scoring.summary import Entries, Extras, summarise

# Of the largest result. They leave room for some roundings, and none for a wrong term.
_TOLERANCES = {"float32": 5e-5, "float16": 5e-3, "bfloat16": 4e-2}
_TRIED_IDS = 2000
_FEW_TOKENS = 60  # Another order in a sum changes only some tokens' bits.


class Wrong(Exception):
    """Its text completes "its kernel ..."."""


def check(operator: Operator, form: str, device: Device) -> None:
    """A sequence goes on from the pool, a second forks from it, and a third sees moved keys."""
    trial, random = Trial(operator, form, device), np.random.default_rng(0)
    length, fork = operator.tried_tokens, operator.tried_tokens // 2
    again = min(length - fork - 1, _FEW_TOKENS)  # The first one's last, in a pass of their own.
    path, branch, other = np.split(random.permutation(length + 9), [length, length + 3])
    shifts = np.array([0, 0, 5, 5, 0, 0]) if "key_shifts" in trial.names else None
    runs = [
        Run(other, np.arange(4, 6), shifts),
        Run(path, np.arange(3, length)),
        Run(np.concatenate([path[:fork], branch]), np.arange(fork, fork + 3)),
    ]
    states = {int(other[3]): 1, int(path[2]): 1, int(path[fork - 1]): 2, int(path[-again - 1]): 3}
    rows = {
        f"rows.{at}": random.standard_normal((length + 2, width), np.float32)
        for at, width in operator.widths.items()
    }
    pools = {}
    for value in (x for x in operator.operands if x and x.name.startswith(POOLS)):
        height = 4 if value.name.startswith(STATES) else length + 9
        pool = random.standard_normal((height, value.shape[1]), np.float32)
        pool[0] = 0  # As is the state before any token.
        pools[value.name] = pool.astype(value.dtype.numpy())
    batch = trial.run(rows | pools, layout := AttentionMetadata(runs, states))
    precision = form if form in ("float16", "bfloat16") else operator.precision
    for name, expected in trial.expected(rows | pools, layout).items():
        _agree(batch[name], expected, precision)
    own = slice(length - 1 - again, length - 1)
    layout = AttentionMetadata([Run(path, np.arange(length - again, length))], states)
    for name, alone in trial.run({x: array[own] for x, array in rows.items()}, layout).items():
        _equal(alone, batch[name] if name.startswith(POOLS) else batch[name][own])


def check_head(head: Head, call: ir.Node) -> None:
    """Whole rows against their body, and then summaries against those rows."""
    attributes = {name: attribute.value for name, attribute in call.attributes.items()}
    random, count, vocabulary = np.random.default_rng(0), head.tile.rows + 2, head.vocabulary
    hidden = random.standard_normal((count, head.depth), np.float32)
    rows, tensor = np.array([0, count // 2, count - 1]), Tensor(Buffer.of(head.gpu, hidden))
    temperatures, marks = random.choice([0.7, 1], count), random.random(vocabulary, np.float32)
    targets, extras = random.integers(vocabulary, size=count), Extras(True, True, marks)
    entries = Entries(np.arange(count), targets, temperatures, np.full(count, 5), extras)
    last = entries.part(slice(-_FEW_TOKENS, None))
    last = last._replace(tops=np.ones_like(last.tops), extras=Extras())
    with Staging(head.gpu) as staging:
        logits = head.take(staging, tensor, rows)
        results = [head.summarise(staging, tensor, asked) for asked in (entries, last)]
    staging.wait()
    batch, alone = (result() for result in results)
    ids = np.unique(np.linspace(0, vocabulary - 1, _TRIED_IDS).astype(int))
    weights = [x and x.const_value and array_of(x.const_value)[ids] for x in call.inputs[1:]]
    [expected] = evaluate(capped_product, [hidden[rows], *weights, None][:3], attributes)
    _agree(logits[:, ids], expected, attributes["precision"])
    columns = entries.targets[rows], temperatures[rows], entries.tops[rows]
    right = summarise(logits, Entries(np.arange(len(rows)), *columns, entries.extras))
    for ours, theirs in zip(batch[rows].arrays, right.arrays, strict=True):
        slack = 1e-5 * (ours.dtype == float)  # Only sums have any.
        if not np.allclose(ours, theirs, slack, slack, equal_nan=True):
            raise Wrong("gives a summary that is not that of its logits")
    for ours, theirs in zip(alone.arrays, batch[-_FEW_TOKENS:].arrays, strict=False):
        _equal(ours, theirs[:, :1] if theirs.ndim > 1 else theirs)


def _agree(ours: Array, expected: Array, precision: str) -> None:
    """Where the result is within the precision's range."""
    ours, expected = ours.astype(np.float32), expected.astype(np.float32)
    within = np.abs(expected) < (6e4 if precision == "float16" else 1e38)
    error = np.abs(ours[within] - expected[within]).max(initial=0)
    if not error <= _TOLERANCES[precision] * (largest := np.abs(expected[within]).max(initial=0)):
        raise Wrong(f"differs from numpy by {error:.2g} in {largest:.2g}")


def _equal(alone: Array, in_a_batch: Array) -> None:
    if not np.array_equal(alone.astype(float), in_a_batch.astype(float), equal_nan=True):
        raise Wrong("gives a token other bits alone than in a batch")
