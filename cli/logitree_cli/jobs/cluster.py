"""`--ray`: an actor on each device takes one whole shard after another."""

import logging
import os
import socket
import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from logitree import InvalidRequestError, LogitreeError, RayScorer, ServerError, UnavailableError
from logitree_cli.jobs.answerer import Answerer
from logitree_cli.jobs.connecting import models_of
from logitree_cli.jobs.identity import Identity
from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.requests.items import Items
from logitree_cli.jobs.requests.shards import Corpus, Shard
from logitree_cli.jobs.worker import Finished, Open, Worker
from logitree_cli.options import JobOptions

_CORES = 8  # Of one actor. A pass has too little work for many more.
_CONNECT_SECONDS = 10
_PLACING_SECONDS = 30
_MOST_TRIES = 9  # More than one node has GPUs.


class _Report(NamedTuple):
    """An actor's failure comes back as a value, since Ray would add pages of its own to it."""

    notices: list[str]
    finished: Finished | None = None
    failure: str = ""
    is_bad_input: bool = False


class _Actor:
    """It reads and writes shards as a single process does."""

    def is_placed(self) -> None:
        pass

    def start(self, options: JobOptions, first: Shard) -> Identity | str:
        """Its model, or why it has none."""
        if not first.location.exists():
            return f"a node cannot see {first.location}: all need the same file system"
        try:
            self._model, self._notices = (
                RayScorer(models_of(options), **options.model_options),
                Notices(),
            )
            self._answerer = Answerer(options, self._model._host, self._model._loop)
        except Exception as error:  # A node's drivers may fail in any way.
            return str(error) or type(error).__name__
        items = Items(options, Corpus([first], is_one_file=False), self._notices)
        self._worker = Worker(options, items, self._answerer)
        return self._answerer.model

    def finish(self, shard: Shard, open: Open, model: Identity) -> _Report:
        self._answerer.model = model
        try:
            [finished] = self._worker.finish([shard], open)
        except (LogitreeError, OSError) as error:
            return _Report([], None, str(error), isinstance(error, InvalidRequestError))
        return _Report(self._notices.said, finished)

    def stand_by(self) -> None:
        """One that cannot start keeps its place, so that Ray puts no other there."""
        threading.Event().wait()


class _Cluster:
    """Ray Data's pool would give up on a long shard, and not replace an actor that is lost."""

    def __init__(self, options: JobOptions, first: Shard, notice: Notices) -> None:
        import ray

        self._start, self._notice = (options, first), notice
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        needs, self._places = actors_for(nodes, options)
        self._new_actor = ray.remote(**needs)(_Actor).remote
        self._calls: dict[Any, tuple[Any, Shard | None]] = {}  # Each actor's one call.
        self._failed: dict[Any, str] = {}  # Why each that stands by could not start.
        self._waiting, self._losses = deque[Shard](), 0
        self._first_actor, self.model = self._start_first()

    def finish(self, shards: Sequence[Shard | None], open: Open) -> Generator[Finished, None, None]:
        """An actor that is lost is replaced, by one that waits until the cluster has room."""
        self._waiting += filter(None, shards)
        self._assign(self._first_actor, open)
        while self._waiting or any(shard for _, shard in self._calls.values()):
            starting = sum(not shard for _, shard in self._calls.values()) - len(self._failed)
            for _ in range(min(len(self._waiting) - starting, self._places - len(self._calls))):
                self._start_one()
            if len(self._failed) == self._places:
                raise UnavailableError(next(iter(self._failed.values())))
            actor, answer = self._next_answer()
            if answer is not None:
                self._assign(actor, open)
            if isinstance(answer, _Report):
                self._losses = 0
                yield self._finished(answer)

    def _start_first(self) -> tuple[Any, Identity]:
        """One starts alone, so that a build is made once. If it cannot, the fault may be its
        node's, so others are tried for as long as the cluster has room for them."""
        import ray

        while len(self._failed) < min(self._places, _MOST_TRIES):
            placed = self._start_one()
            if self._failed and not ray.wait([placed], timeout=_PLACING_SECONDS)[0]:
                break
            actor, answer = self._next_answer()
            if answer is not None:
                return actor, answer
        raise UnavailableError(next(iter(self._failed.values())))

    def _start_one(self) -> Any:
        """Gives a call that ends as soon as it has a place."""
        placed = (actor := self._new_actor()).is_placed.remote()
        self._calls[actor.start.remote(*self._start)] = actor, None
        return placed

    def _assign(self, actor: Any, open: Open) -> None:
        import ray

        if not self._waiting:
            ray.kill(actor)
            return
        shard = self._waiting.popleft()
        self._calls[actor.finish.remote(shard, open, self.model)] = actor, shard

    def _next_answer(self) -> tuple[Any, Any]:
        """An actor with its model or its report, or with None if it is lost or cannot start."""
        import ray

        [call], _ = ray.wait(list(self._calls))
        actor, shard = self._calls.pop(call)
        try:
            if not isinstance(answer := ray.get(call), str):
                return actor, answer
            self._calls[standing := actor.stand_by.remote()] = actor, None
            self._failed[standing] = answer
            self._notice(f"An actor cannot start: {answer}")
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
            ray.kill(actor)
            self._failed.pop(call, None)
            self._waiting += [shard] if shard else []
            # One that dies as it starts holds up nothing while others are at work.
            self._losses += bool(shard) or not any(own for _, own in self._calls.values())
            if self._losses > self._places + _MOST_TRIES:
                raise
        return actor, None

    def _finished(self, report: _Report) -> Finished:
        for notice in report.notices:
            self._notice(notice)
        if not report.finished:
            raise (InvalidRequestError if report.is_bad_input else ServerError)(report.failure)
        return report.finished


def actors_for(
    nodes: Sequence[Mapping[str, float]], options: JobOptions
) -> tuple[dict[str, int], int]:
    """What one actor takes, and how many fit on nodes with these resources."""
    cores = [int(node.get("CPU", 0)) for node in nodes]
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    if ":" in (device := options.model_options.get("device", "auto")):
        raise InvalidRequestError(f"Ray gives each actor its GPU, so --device cannot be {device}")
    if device != "cpu" and gpus:
        return {"num_gpus": 1, "num_cpus": 0}, gpus
    if device == "cuda":
        raise InvalidRequestError("the cluster has no GPU: leave out --device, or add a node")
    group = options.model_options.get("threads") or min([_CORES, *filter(None, cores)])
    if not (count := sum(own // group for own in cores)):
        raise InvalidRequestError(f"no node of the cluster has {group} CPUs: lower --threads")
    return {"num_cpus": group}, count


@contextmanager
def cluster(options: JobOptions, first: Shard, notices: Notices) -> Iterator[_Cluster]:
    if not find_spec("ray"):
        raise UnavailableError("--ray needs Ray: in logitree's folder, run pip install '.[ray]'")
    address = options.ray or os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":  # Ray reads these as it is imported. The first keeps it on loopback.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        _join(address)
        yield _Cluster(_from_anywhere(options), first, notices)
    except ray.exceptions.RayError as error:
        raise UnavailableError(f"Ray has given up: {str(error).strip().splitlines()[-1]}") from None
    finally:
        ray.shutdown()


def _join(address: str) -> None:
    import ray

    own = {"include_dashboard": False} if address == "local" else {}
    host, _, port = address.rpartition(":")
    try:
        if port.isdecimal() and "/" not in host:  # Ray would wait a quarter of an hour for it.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
    except (OSError, ValueError) as error:
        raise UnavailableError(f"cannot join the Ray cluster at {address}: {error}") from None


def _from_anywhere(options: JobOptions) -> JobOptions:
    """With absolute paths, since an actor runs in a folder of its own."""

    def absolute(path: Any) -> Any:
        return str(Path(path).absolute()) if Path(path).exists() else path

    paths = "base", "weights", "chat_template"
    own: Any = {n: absolute(x) if n in paths else x for n, x in options.model_options.items()}
    model, against = absolute(options.model), options.against and absolute(options.against)
    return replace(options, model=model, against=against, model_options=own)
