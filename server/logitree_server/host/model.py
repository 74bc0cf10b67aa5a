"""A served model: its tensors, and the checks that every call to it goes through."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tritonclient.grpc import model_config_pb2

from logitree.core.errors import InvalidRequestError, OverloadedError, ServerError
from logitree_nodes import ModelError, Request, Tensors
from logitree_server.host.config import ModelConfig
from logitree_server.host.datatypes import DTYPES
from logitree_server.host.statistics import Statistics, Timing, computing
from logitree_server.host.tensor_spec import TensorSpec, mismatch_of

OnPart = Callable[[Tensors], None]


class Model(ABC):
    def __init__(self, config: ModelConfig, version: str) -> None:
        self.config, self.version = config, version
        self.name: str = config.name
        self.max_batch_size: int = config.max_batch_size
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.inputs = {tensor.name: self._spec(tensor) for tensor in config.input}
        self.outputs = {tensor.name: self._spec(tensor) for tensor in config.output}
        self._required = {name for name, spec in self.inputs.items() if not spec.optional}
        self.is_ensemble = config.platform == "ensemble"
        self.max_streams = math.inf  # Of a decoupled model's calls.
        self._active, self._statistics = 0, Statistics()

    @property
    def healthy(self) -> bool:
        return True

    def readings(self) -> dict[str, float]:
        """For the metrics. A name that ends in _total only grows."""
        calls, seconds = self._statistics.totals()
        return {
            "model_calls_active": self._active,
            "model_calls_total": calls,
            "model_seconds_total": seconds,
        }

    async def statistics(self) -> Any:
        """Triton's `ModelStatistics`. The protocol gives it its name and version."""
        return self._statistics.message()

    async def infer(self, request: Request) -> Tensors:
        """The outputs that the request wants, less any that the model chose not to produce."""
        began = time.monotonic_ns()
        return await self._counted(self._checked(request), None, began)

    async def stream(self, request: Request) -> AsyncGenerator[tuple[Tensors, bool], None]:
        """Each response, and whether it is the last. Only a decoupled model has several."""
        if not self.decoupled:
            yield await self.infer(request), True
            return
        began = time.monotonic_ns()
        request, parts = self._checked(request), asyncio.Queue[Tensors | None]()
        task = asyncio.create_task(self._counted(request, parts.put_nowait, began))
        task.add_done_callback(lambda _: parts.put_nowait(None))
        try:
            while (part := await parts.get()) is not None:
                yield self._results(part, request.outputs), False
            yield task.result(), True
        finally:
            task.cancel()

    @abstractmethod
    async def _run(self, request: Request, on_part: OnPart | None) -> Tensors: ...

    async def _counted(self, request: Request, on_part: OnPart | None, began: int) -> Tensors:
        """As on Triton, a call that the checks refuse is not the model's, and does not count."""
        if self.decoupled and self._active >= self.max_streams:
            raise OverloadedError.because(f"{self._active} streams are open (--max-streams)")
        timing = Timing(self.is_ensemble)
        self._active += 1
        try:
            with computing(timing, began):
                produced = await self._run(request, on_part)
            computed, results = time.monotonic_ns(), self._results(produced, request.outputs)
        except BaseException:
            self._statistics.failed(time.monotonic_ns() - began)
            raise
        finally:
            self._active -= 1
        ended = time.monotonic_ns()
        timing.compute_output += 0 if timing.of_ensemble else ended - computed
        self._statistics.succeeded(self._rows(request), ended - began, timing)
        return results

    def _rows(self, request: Request) -> int:
        return max(map(len, request.inputs.values()), default=1) if self.max_batch_size else 1

    def _checked(self, request: Request) -> Request:
        inputs, specs = dict(request.inputs), self.inputs
        is_known = inputs.keys() <= specs.keys() and self.outputs.keys() >= set(request.outputs)
        if not (is_known and inputs.keys() >= self._required and _fit(inputs, specs)):
            inputs |= {name: specs[name].converted(inputs[name]) for name in inputs.keys() & specs}
            self._check(inputs, request.outputs)
        self._check_rows(inputs)
        return Request(inputs, request.parameters, request.outputs or list(self.outputs))

    def _results(self, produced: Tensors, wanted: Sequence[str]) -> Tensors:
        results = {name: produced[name] for name in wanted if name in produced}
        for name in () if _fit(results, self.outputs) else results:
            results[name] = self.outputs[name].converted(results[name])
            if mismatch := self.outputs[name].mismatch(results[name]):
                raise ServerError(f"output {name!r} of model {self.name!r} {mismatch}")
        return results

    def _spec(self, tensor: Any) -> TensorSpec:
        stored = model_config_pb2.DataType.Name(tensor.data_type)
        datatype = "BYTES" if stored == "TYPE_STRING" else stored.removeprefix("TYPE_")
        if datatype not in DTYPES:
            raise ModelError(f"the embedded host does not implement {stored}, of {tensor.name!r}")
        batch = (-1,) if self.max_batch_size else ()
        return TensorSpec(datatype, (*batch, *tensor.dims), getattr(tensor, "optional", False))

    def _check(self, inputs: Tensors, outputs: Sequence[str]) -> None:
        for kind, names, known in ("input", inputs, self.inputs), ("output", outputs, self.outputs):
            if unknown := [name for name in names if name not in known]:
                raise InvalidRequestError(
                    f"model {self.name!r} has no {kind} {unknown[0][:100]!r}, "
                    f"only {', '.join(known)}"
                )
        for name, spec in self.inputs.items():
            if name not in inputs and not spec.optional:
                raise InvalidRequestError(f"model {self.name!r} needs the input {name!r}")
            if name in inputs and (mismatch := spec.mismatch(inputs[name])):
                raise InvalidRequestError(f"input {name!r} of model {self.name!r} {mismatch}")

    def _check_rows(self, inputs: Tensors) -> None:
        if self.max_batch_size and inputs:
            if len(sizes := set(map(len, inputs.values()))) > 1:
                rows = {name: len(array) for name, array in inputs.items()}
                raise InvalidRequestError(f"the inputs differ in batch size: {rows}")
            if not 1 <= (size := sizes.pop()) <= self.max_batch_size:
                raise InvalidRequestError(
                    f"the batch size is {size}, and must be from 1 to {self.max_batch_size}"
                )


def _fit(tensors: Tensors, specs: Mapping[str, TensorSpec]) -> bool:
    """As they are. Nearly all do, and a call meets a hundred of them on its way."""
    for name, array in tensors.items():
        if type(array) is not np.ndarray or mismatch_of(specs[name], array.dtype, array.shape):
            return False
    return True
