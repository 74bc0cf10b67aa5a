"""A served model: its tensors, and the checks that every call to it goes through."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from tritonclient.grpc import model_config_pb2

from logitree.core.errors import InvalidRequestError, OverloadedError, ServerError
from logitree_nodes import ModelError, Request, Tensors
from logitree_server.host.config import ModelConfig
from logitree_server.host.datatypes import DTYPES
from logitree_server.host.tensor_spec import TensorSpec

OnPart = Callable[[Tensors], None]


class Model(ABC):
    def __init__(self, config: ModelConfig, version: str) -> None:
        self.config, self.version = config, version
        self.name: str = config.name
        self.max_batch_size: int = config.max_batch_size
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.inputs = {tensor.name: self._spec(tensor) for tensor in config.input}
        self.outputs = {tensor.name: self._spec(tensor) for tensor in config.output}
        self.max_streams = math.inf  # Of a decoupled model's calls.
        self._active, self._calls, self._seconds = 0, 0, 0.0

    @property
    def healthy(self) -> bool:
        return True

    def readings(self) -> dict[str, float]:
        """For the metrics. A name that ends in _total only grows."""
        return {
            "model_calls_active": self._active,
            "model_calls_total": self._calls,
            "model_seconds_total": self._seconds,
        }

    async def infer(self, request: Request) -> Tensors:
        """The outputs that the request wants, less any that the model chose not to produce."""
        request = self._checked(request)
        return self._results(await self._counted(request, None), request.outputs)

    async def stream(self, request: Request) -> AsyncGenerator[tuple[Tensors, bool], None]:
        """Each response, and whether it is the last. Only a decoupled model has several."""
        if not self.decoupled:
            yield await self.infer(request), True
            return
        request, parts = self._checked(request), asyncio.Queue[Tensors | None]()
        task = asyncio.create_task(self._counted(request, parts.put_nowait))
        task.add_done_callback(lambda _: parts.put_nowait(None))
        try:
            while (part := await parts.get()) is not None:
                yield self._results(part, request.outputs), False
            yield self._results(task.result(), request.outputs), True
        finally:
            task.cancel()

    @abstractmethod
    async def _run(self, request: Request, on_part: OnPart | None) -> Tensors: ...

    async def _counted(self, request: Request, on_part: OnPart | None) -> Tensors:
        if self.decoupled and self._active >= self.max_streams:
            raise OverloadedError.because(f"{self._active} streams are open (--max-streams)")
        started = time.monotonic()
        self._active += 1
        try:
            return await self._run(request, on_part)
        finally:
            elapsed = time.monotonic() - started
            self._active -= 1
            self._calls += 1
            self._seconds += elapsed

    def _checked(self, request: Request) -> Request:
        inputs = {
            name: self.inputs[name].converted(array) if name in self.inputs else array
            for name, array in request.inputs.items()
        }
        self._check(inputs, request.outputs)
        return Request(inputs, request.parameters, request.outputs or list(self.outputs))

    def _results(self, produced: Tensors, wanted: Sequence[str]) -> Tensors:
        results = {
            name: self.outputs[name].converted(produced[name])
            for name in wanted
            if name in produced
        }
        for name, array in results.items():
            if mismatch := self.outputs[name].mismatch(array):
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
        if self.max_batch_size and inputs:
            rows = {name: len(array) for name, array in inputs.items()}
            if len(sizes := set(rows.values())) > 1:
                raise InvalidRequestError(f"the inputs differ in batch size: {rows}")
            if not 1 <= (size := sizes.pop()) <= self.max_batch_size:
                raise InvalidRequestError(
                    f"the batch size is {size}, and must be from 1 to {self.max_batch_size}"
                )
