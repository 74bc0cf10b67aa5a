"""What a node is, and all that a host may ask of one."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from logitree_nodes.runtime.arrays import Array
from logitree_nodes.runtime.sharing import Share

Tensors = dict[str, Array]
"""Arrays by name. A BYTES tensor is an object array of `bytes`."""


class InputError(ValueError):
    """The caller sent something wrong. Hosts answer 400 or INVALID_ARGUMENT with the message."""

    index: int | None = None  # The row at fault, if it is about one.

    @property
    def cause(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return self.cause if self.index is None else f"request {self.index}: {self.cause}"


class TensorTooLargeError(InputError):
    """Its caller may never see that tensor, so the host adds the name of the model."""

    def name_model(self, name: str) -> None:
        self.args = (f"model {name!r} needs {self.cause}",)


class BusyError(Exception):
    """A limit is reached for now. Hosts answer 429 or RESOURCE_EXHAUSTED with the message."""


class ModelError(Exception):
    """A model cannot be fetched, built or loaded. The message says what to do."""


CallModel = Callable[[str, Tensors, Sequence[str]], Tensors]
"""Runs another model of the repository on these inputs, and waits for the named outputs."""


StartModel = Callable[[str, Tensors, Sequence[str]], Future[Tensors]]
"""The same without waiting. Cancelling the future ends the work, where the host can."""


def _no_host(model: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
    raise RuntimeError(f"a node needs a host to call {model!r}")


def _no_others(model: str) -> None:
    return None


@dataclass(frozen=True)
class Setup:
    """A node's version folder, and the `parameters` of its config.pbtxt."""

    folder: Path
    parameters: Mapping[str, str] = field(default_factory=dict)
    call: CallModel = _no_host
    start: StartModel | None = None  # If the host has its own.
    share: Share = field(default_factory=Share)
    swappable: bool = False  # Its files may be overwritten while it runs.
    of_node: Callable[[str], "Setup | None"] = _no_others  # Another's, by any of its names.

    def path(self, name: str, default: str = ".") -> Path:
        """A parameter that names a path, absolute or relative to the version folder."""
        return self.folder / self.parameters.get(name, default)

    def integer(self, name: str, default: int, *, least: int = 0) -> int:
        text = self.parameters.get(name, str(default))
        if not text.isdecimal() or int(text) < least:
            raise ModelError(f"parameter {name} must be an integer from {least} up, not {text!r}")
        return int(text)

    def flag(self, name: str) -> bool:
        if (text := self.parameters.get(name, "false")) not in ("true", "false"):
            raise ModelError(f"parameter {name} must be true or false, not {text!r}")
        return text == "true"


@dataclass(frozen=True)
class InSequence:
    """A request's place in a Triton sequence."""

    state: dict[str, Any]  # Empty at the start, and the node's to fill.
    end: bool


@dataclass(frozen=True)
class Request:
    """One caller's tensors, already checked against the node's config.pbtxt."""

    inputs: Tensors
    parameters: Mapping[str, str | int | float | bool] = field(default_factory=dict)
    outputs: Sequence[str] = ()  # Those that the caller wants, or empty for all.
    sequence: InSequence | None = None

    def wants(self, output: str) -> bool:
        return not self.outputs or output in self.outputs


class Reply(Future[Tensors]):
    """Where an answer goes. The host cancels it, from any thread, if the caller leaves."""

    def __init__(
        self,
        on_part: Callable[[Tensors], object] | None = None,
        caller_left: Callable[[], bool] = lambda: False,  # For a host that has to be asked.
    ) -> None:
        super().__init__()
        self._on_part, self._caller_left = on_part, caller_left
        self.made_ns, self.waited_ns = time.monotonic_ns(), 0  # Until the node took its request.

    def awaited(self) -> bool:
        if not self.done() and self._caller_left():
            self.cancel()
        return not self.done()

    def send_part(self, outputs: Tensors) -> None:
        """A response before the last one, which only a decoupled model may send."""
        if self._on_part is None:
            self.fail(InputError("this answer comes in parts: call the model on a stream"))
        elif not self.done():
            self._on_part(outputs)

    def send(self, outputs: Tensors) -> None:
        with suppress(InvalidStateError):
            self.set_result(outputs)

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, Exception):  # A Rust panic or a `sys.exit` must not end the host.
            cause, error = error, RuntimeError(repr(error))
            error.__cause__ = cause
        with suppress(InvalidStateError):
            self.set_exception(error)


class Node:
    """One model of a repository. A host calls it from one thread at a time.

    Most nodes write `infer` alone. A node that shares work between callers writes `submit` and
    `step` instead: the host submits all the requests that are waiting, then steps until the node
    is idle, and may submit more between two steps.
    """

    quick: ClassVar[bool] = False
    """Promises that `infer` answers a small request at once, so a host need not switch threads."""

    stateless: ClassVar[bool] = False
    """Set by those of our own classes that a host may copy into other processes."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def infer(self, request: Request) -> Tensors:
        raise NotImplementedError(f"{type(self).__name__} must define infer")

    def submit(self, request: Request, reply: Reply) -> None:
        reply.send(self.infer(request))

    def step(self) -> bool:
        """Do a bounded amount of submitted work, and tell whether any is left."""
        return False


class Monitored(Node):
    """A node that tells the host how it is doing."""

    healthy = True

    def readings(self) -> dict[str, float]:
        """Called from any thread."""
        return {}


def offer(node: Node, request: Request, reply: Reply) -> None:
    """Submit a request, so that whatever is wrong with it reaches its own caller alone."""
    reply.waited_ns = time.monotonic_ns() - reply.made_ns
    try:
        node.submit(request, reply)
    except BaseException as error:
        reply.fail(error)


class _Waiting(Protocol):
    @property
    def reply(self) -> Reply: ...


_W = TypeVar("_W", bound=_Waiting)


def together(work: Callable[[list[_W]], None], callers: list[_W]) -> None:
    """Work for all callers at once. If that fails, for each alone, to find whose fault it is."""
    try:
        work(callers)
        return
    except Exception as error:
        if len(callers) == 1:
            callers[0].reply.fail(error)
            return
    for caller in callers:  # Here, once the failure has let go of its memory.
        together(work, [caller])
