"""A node as a served model."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from logitree.core.errors import InvalidRequestError, OverloadedError, ServerError, UnavailableError
from logitree_nodes import InputError, ModelError, Node, Request, Tensors
from logitree_nodes.runtime.node import BusyError, Monitored, Reply, TensorTooLargeError
from logitree_nodes.runtime.runner import Runner
from logitree_nodes.runtime.sequences import Sequences
from logitree_nodes.runtime.sharing import Share
from logitree_nodes.runtime.turns import TakingTurns
from logitree_server.host.config import ModelConfig
from logitree_server.host.hosted import Hosted
from logitree_server.host.instances import Instances, has_instances
from logitree_server.host.model import OnPart
from logitree_server.host.names import callees_of
from logitree_server.host.node_calls import BLOCKING
from logitree_server.host.sources import Source
from logitree_server.host.statistics import count_wait

_log = logging.getLogger(__name__)

_SMALL_BYTES, _TURN_BYTES = 4096, 1 << 21
_METHODS = "infer", "submit", "step", "work"


class Peers:
    """Whom a node calls. Once it is replaced, it keeps to the models that were replaced with it."""

    def __init__(self) -> None:
        self.retired: Mapping[str, Hosted] = {}
        self.called = False


class Worker(Hosted):
    def __init__(
        self, source: Source, node: Node, peers: Peers, share: Share, processes: int
    ) -> None:
        super().__init__(source)
        config, self.peers, self._share = source.config, peers, share
        self.setup = node.setup
        self._earlier: list[Worker] = []  # Of its name, with sequences that may still be open.
        self._replaced = False
        self._monitored = node if isinstance(node, Monitored) else None
        self._sequences = _sequences(config)
        self._quick = node.quick and not self._sequences  # A sequence must keep its order.
        delay = config.dynamic_batching.max_queue_delay_microseconds / 1e6
        takes_turns = self.decoupled or isinstance(node, TakingTurns)
        batches = config.HasField("dynamic_batching") or takes_turns
        self._runner = Runner(node, self.name, delay if batches else None)
        methods = (getattr(type(node), name, Node.step) for name in _METHODS)
        self.is_stock = all(method.__module__.startswith("logitree_nodes.") for method in methods)
        # A turn has its own limit, and a thread would only take the interpreter from this one.
        self._small_bytes = _TURN_BYTES if self.is_stock and takes_turns else _SMALL_BYTES
        count = sum(group.count or 1 for group in config.instance_group)
        if count > 1 and not has_instances(node):
            self._runner.close()
            raise ModelError("only logitree's tokenizers may have an instance_group.count above 1")
        count = (count if count > 1 else processes) * has_instances(node)
        self._instances = Instances(node, count, self._runner.put) if count else None
        if count:
            self._small_bytes = _SMALL_BYTES

    @property
    def healthy(self) -> bool:
        monitored = self._monitored
        alive = self._runner.alive or self.successor is not None
        return alive and (not monitored or monitored.healthy)

    def readings(self) -> dict[str, float]:
        monitored = self._monitored
        return super().readings() | (monitored.readings() if monitored else {})

    @property
    def in_use(self) -> bool:
        """A sequence can go on only through a model that has taken this one's name."""
        return super().in_use or bool(self._replaced and self._sequences and self._sequences.count)

    def needs(self) -> Iterable[Hosted]:
        """An idle sequence of a tokenizer does not keep the weights."""
        return self.peers.retired.values() if self.users or self.peers.called else ()

    def retire(self, peers: Mapping[str, Hosted], heir: Hosted | None) -> None:
        """Its cache goes at once, for the heir to have. Sequences that began on it end on it."""
        self.peers.retired = peers
        self.set_parts(0)
        earlier, self._earlier = [x for x in (*self._earlier, self) if not x.successor], []
        for each in earlier:
            each._replaced = False
            if isinstance(heir, Worker) and heir._sequences:
                each._replaced = True
                heir._earlier.append(each)

    def keep_callees(self, retired: Mapping[str, Hosted]) -> None:
        """A model that it calls may be replaced later than it was."""
        names = retired.keys() & callees_of(self.config).values()
        self.peers.retired = {**{name: retired[name] for name in names}, **self.peers.retired}

    def set_parts(self, parts: int) -> None:
        if self._share.parts != parts:
            self._share.parts = parts
            self._runner.wake()

    def close(self) -> None:
        """Lets go of the node, since a caller may keep this object for as long as it likes."""
        if self._instances:
            self._instances.close()
        self._runner.close()
        self._monitored, self.peers.retired = None, {}

    async def _work(self, request: Request, on_part: OnPart | None) -> Tensors:
        if earlier := self._began_on(request):
            return await earlier._run(request, on_part)
        try:
            return dict(await self._answer(self._in_sequence(request), on_part))
        except InputError as error:
            if isinstance(error, TensorTooLargeError):
                error.name_model(self.name)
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
        reply = Reply(on_part and _on_this_loop(on_part))
        is_quick = self._quick and _is_small(request.inputs, self._small_bytes)
        if BLOCKING.get():
            if not (self.is_stock and self._runner.run_here(request, reply, steps=True)):
                self._runner.put(request, reply)
            reply.exception()
        elif is_quick and self._runner.run_here(request, reply):
            await asyncio.sleep(0)  # Or a caller with many small calls would hold the loop.
        else:
            (self._instances or self._runner).put(request, reply)
        # Cancelling the wait cancels the reply.
        outputs = reply.result() if reply.done() else await asyncio.wrap_future(reply)
        count_wait(reply.waited_ns)
        return outputs

    def _began_on(self, request: Request) -> "Worker | None":
        name = request.parameters.get("sequence_id")
        for earlier in self._earlier:
            if not earlier.successor and earlier._sequences and earlier._sequences.is_open(name):
                if request.parameters.get("sequence_start") is not True:
                    return earlier
                earlier._sequences.drop(name)
        return None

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


def _on_this_loop(on_part: OnPart) -> Callable[[Tensors], object]:
    loop = asyncio.get_running_loop()
    return lambda part: loop.call_soon_threadsafe(on_part, part)


def _sequences(config: ModelConfig) -> Sequences | None:
    if not config.HasField("sequence_batching"):
        return None
    batching = config.sequence_batching
    idle_seconds = batching.max_sequence_idle_microseconds / 1e6 or 1.0  # Triton's defaults.
    return Sequences(
        idle_seconds, batching.oldest.max_candidate_sequences or config.max_batch_size or 1
    )


def _is_small(inputs: Tensors, most: int) -> bool:
    """A text's byte may take a hundred times the work of a number's."""
    if sum([array.nbytes for array in inputs.values()]) > most:
        return False
    texts = [array for array in inputs.values() if array.dtype == object]
    return sum([array.nbytes + sum(map(len, array.flat)) for array in texts]) <= _SMALL_BYTES
