"""A node as a served model."""

import asyncio
import logging
from dataclasses import replace

from logitree.core.errors import InvalidRequestError, OverloadedError, ServerError, UnavailableError
from logitree_nodes import InputError, Node, Request, Tensors
from logitree_nodes.runtime.node import BusyError, Monitored, Reply
from logitree_nodes.runtime.runner import Runner
from logitree_nodes.runtime.sequences import Sequences
from logitree_nodes.runtime.turns import TakingTurns
from logitree_server.host.config import ModelConfig
from logitree_server.host.model import Model, OnPart

_log = logging.getLogger(__name__)

_SMALL_BYTES = 4096


class Worker(Model):
    def __init__(self, config: ModelConfig, version: str, node: Node) -> None:
        super().__init__(config, version)
        self._monitored = node if isinstance(node, Monitored) else None
        self._sequences = _sequences(config)
        self._quick = node.quick and not self._sequences  # A sequence must keep its order.
        delay = config.dynamic_batching.max_queue_delay_microseconds / 1e6
        takes_turns = self.decoupled or isinstance(node, TakingTurns)
        batches = config.HasField("dynamic_batching") or takes_turns
        self._runner = Runner(node, self.name, delay if batches else None)

    @property
    def healthy(self) -> bool:
        return self._runner.alive and (not self._monitored or self._monitored.healthy)

    def readings(self) -> dict[str, float]:
        return super().readings() | (self._monitored.readings() if self._monitored else {})

    def close(self) -> None:
        self._runner.close()

    async def _run(self, request: Request, on_part: OnPart | None) -> Tensors:
        try:
            return dict(await self._answer(self._in_sequence(request), on_part))
        except InputError as error:
            if error.index is None:
                raise InvalidRequestError(str(error)) from None
            raise InvalidRequestError.about(error.index, error.cause) from None
        except BusyError as error:
            raise OverloadedError.because(str(error)) from None
        except Exception as error:
            _log.exception("Model %r failed", self.name)
            # If the fault is this server's, the call may go to another replica.
            broken = not self.healthy or isinstance(error, UnavailableError)
            kind = UnavailableError if broken else ServerError
            raise kind(f"model {self.name!r} failed with {type(error).__name__}") from None

    async def _answer(self, request: Request, on_part: OnPart | None) -> Tensors:
        loop = asyncio.get_running_loop()
        reply = Reply(on_part and (lambda part: loop.call_soon_threadsafe(on_part, part)))
        if self._quick and _is_small(request.inputs) and self._runner.run_here(request, reply):
            await asyncio.sleep(0)  # Or a caller with many small calls would hold the loop.
            if reply.done():
                return reply.result()
        else:
            self._runner.put(request, reply)
        return await asyncio.wrap_future(reply)  # Cancelling this cancels the reply.

    def _in_sequence(self, request: Request) -> Request:
        if not self._sequences:
            return request
        name = request.parameters.get("sequence_id")
        start, end = (request.parameters.get(f"sequence_{at}", False) for at in ("start", "end"))
        if not name or not (isinstance(start, bool) and isinstance(end, bool)):
            raise InputError(
                f"model {self.name!r} needs a sequence_id that is not 0 or empty, "
                "and sequence_start and sequence_end must be true or false"
            )
        return replace(request, sequence=self._sequences.enter(name, start=start, end=end))


def _sequences(config: ModelConfig) -> Sequences | None:
    if not config.HasField("sequence_batching"):
        return None
    batching = config.sequence_batching
    idle_seconds = batching.max_sequence_idle_microseconds / 1e6 or 1.0  # Triton's defaults.
    return Sequences(
        idle_seconds, batching.oldest.max_candidate_sequences or config.max_batch_size or 1
    )


def _is_small(inputs: Tensors) -> bool:
    if (size := sum(array.nbytes for array in inputs.values())) > _SMALL_BYTES:
        return False
    texts = (text for array in inputs.values() if array.dtype == object for text in array.flat)
    return size + sum(map(len, texts)) <= _SMALL_BYTES
