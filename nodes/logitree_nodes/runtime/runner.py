"""Runs a node on a thread of its own, and hands it the requests of all callers."""

import queue
import threading
import time
from pathlib import Path

from logitree_nodes.runtime.node import Node, Reply, Request, Setup, offer

_Item = tuple[Request | None, Reply] | None  # No request: it is submitted. None stops the thread.
_NO_NODE = Node(Setup(Path()))


class Runner:
    """With a `batch_delay`, even of 0 seconds, all that is queued is submitted before a step."""

    def __init__(self, node: Node, name: str, batch_delay: float | None = 0.0) -> None:
        self._node, self._delay = node, batch_delay
        self._queue: queue.SimpleQueue[_Item] = queue.SimpleQueue()
        self._unanswered: set[Reply] = set()
        self._submitted: set[Reply] = set()
        self._closed = False
        self._turn = threading.Lock()  # Held by whichever thread is in the node.
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def put(self, request: Request | None, reply: Reply) -> None:
        self._unanswered.add(reply)
        reply.add_done_callback(self._unanswered.discard)
        self._queue.put((request, reply))
        if self._closed:
            reply.cancel()

    def wake(self) -> None:
        """For a step with no request."""
        (reply := Reply()).cancel()
        self._queue.put((None, reply))

    def run_here(self, request: Request, reply: Reply, *, steps: bool = False) -> bool:
        """Submit on the caller's thread if the node is free, and tell whether it was.

        A caller that would only wait also `steps` the node, for as long as no other has come.
        """
        if free := not self._closed and self._turn.acquire(blocking=False):
            self._submit(request, reply)
            busy = not reply.done()
            while steps and busy and not (reply.done() or self._unanswered or self._closed):
                busy = self._step()
            self._turn.release()
            if busy or not reply.done():
                self.put(None, reply)
        return free

    def close(self) -> None:
        """Waits for the current step, since Python cannot exit safely in the middle of one."""
        self._closed = True
        self._queue.put(None)
        self._thread.join()
        for reply in list(self._unanswered):  # Another node's step may be waiting for one.
            reply.cancel()
        with self._turn:
            self._node = _NO_NODE

    def _work(self) -> None:
        busy = False
        while None not in (items := self._arrivals(busy)):
            with self._turn:
                for request, reply in filter(None, items):
                    if request and not reply.done():
                        self._submit(request, reply)
                busy = self._step()

    def _submit(self, request: Request, reply: Reply) -> None:
        offer(self._node, request, reply)
        if not reply.done():
            self._submitted.add(reply)
            reply.add_done_callback(self._submitted.discard)

    def _step(self) -> bool:
        try:
            return self._node.step()
        except BaseException as error:
            for reply in list(self._submitted):
                reply.fail(error)
            return False

    def _arrivals(self, busy: bool) -> list[_Item]:
        """What has been queued. A busy node does not wait, so newcomers join between its steps."""
        items = [] if busy else [self._queue.get()]
        if self._delay is not None:
            if items and self._delay:
                time.sleep(self._delay)
            items += [self._queue.get() for _ in range(self._queue.qsize())]
        return items
