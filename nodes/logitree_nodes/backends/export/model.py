"""A user's own ONNX model, which takes padded ids and gives every row's logits."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnxruntime import OrtValue

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.reducer import make_reducer
from logitree_nodes.backends.onnx.session import Port, Session
from logitree_nodes.runtime import digests
from logitree_nodes.runtime.arrays import Array, Floats, Ints
from logitree_nodes.runtime.card import EXPORT_FILE, GRAPH_FILES
from logitree_nodes.runtime.node import ModelError

_log = logging.getLogger(__name__)

_PROBES = np.array([[1, 2, 3], [1, 2, 0]])
_PROBE_TOLERANCE = 1e-2  # Of the logits' spread.


class Export:
    def __init__(self, folder: Path, device: Device) -> None:
        digests.check(folder, *GRAPH_FILES)
        self._session = Session(folder / EXPORT_FILE, device)
        self.reducer = make_reducer(device, self._session.outputs["logits"].dtype)
        shape = self._session.inputs["input_ids"].shape or [None, None]
        self.fixed_batch, self.fixed_width = (n if isinstance(n, int) else None for n in shape)
        first, second = map(self._probe, _PROBES)
        if np.abs(first - second).max() > _PROBE_TOLERANCE * first.std():
            _log.warning(
                "This model's logits change with later tokens, so its scores are not exact: "
                "it is not causal, or it quantises its activations"
            )
        self.vocabulary = first.shape[1]
        self.head_rows = device.profile.head_rows(self.vocabulary)

    def logits(self, sequences: Sequence[Ints]) -> OrtValue:
        """[batch, width, vocabulary]. Padding is on the right, where a causal model ignores it."""
        shape = self.fixed_batch or len(sequences), self.fixed_width or max(map(len, sequences))
        ids, mask = np.zeros((2, *shape), np.int64)
        mask[:, 0] = 1  # A row with nothing to attend to could make NaN.
        for row, sequence in enumerate(sequences):
            ids[row, : len(sequence)], mask[row, : len(sequence)] = sequence, 1
        known: dict[str, Array] = {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": np.tile(np.arange(shape[1]), (shape[0], 1)),
            "cache_position": np.arange(shape[1]),
            "use_cache_branch": np.array([False]),
        }
        inputs = {}
        for name, port in self._session.inputs.items():
            array = known[name] if name in known else self._no_past(port, shape[0])
            inputs[name] = array.astype(port.dtype)
        return self._session.run_on_device(inputs, "logits")

    def _probe(self, ids: Ints) -> Floats:
        """The rows before the last token."""
        try:
            logits = self.logits([ids])
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise ModelError(f"the ONNX model cannot run on three tokens: {error}") from None
        if logits.shape()[:-1] != [self.fixed_batch or 1, self.fixed_width or len(ids)]:
            raise ModelError(
                f"the ONNX model gives logits of shape {logits.shape()} for three tokens, and "
                "logitree needs a row for each"
            )
        return self.reducer.take(logits, np.arange(len(ids) - 1))

    def _no_past(self, port: Port, batch: int) -> Array:
        """Of the sizes that vary, the batch comes first, and then the past's length."""
        varying = iter([] if self.fixed_batch else [batch])
        past = np.zeros([n if isinstance(n, int) else next(varying, 0) for n in port.shape])
        if past.size:
            raise ModelError(f"its past has the fixed shape {port.shape}, and so cannot be empty")
        return past
