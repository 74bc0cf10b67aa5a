"""`--ray`: the shards are the rows of a Ray data set. Ray places the actors, and retries."""

import logging
import os
import socket
from argparse import Namespace
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from copy import copy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from logitree import InvalidRequestError, LogitreeError, RayScorer, ServerError, UnavailableError
from logitree_cli.rows.identity import Identity
from logitree_cli.rows.inputs.items import Items
from logitree_cli.rows.inputs.shards import Corpus, Shard
from logitree_cli.rows.notices import Notices
from logitree_cli.rows.outputs.folder import Folder
from logitree_cli.rows.scorer import Scorer
from logitree_cli.rows.worker import Finished, Worker

_OPTIONS = "precision", "weights", "context", "base", "device", "cache_mb", "threads"
_CORES = 8  # Of one actor. A pass has too little work for many more.
_CONNECT_SECONDS = 10


class _Report(msgspec.Struct):
    """An actor's failure comes back as a value, since Ray would add pages of its own to it."""

    notices: list[str]
    finished: Finished | None = None
    failure: str = ""
    is_bad_input: bool = False


class ShardScorer(RayScorer):
    """Its rows are shards, which it reads and writes as a single process does."""

    def __init__(
        self, arguments: Namespace, first: Shard, shards: Sequence[Shard], folder: Folder
    ) -> None:
        super().__init__(arguments.model, **{name: getattr(arguments, name) for name in _OPTIONS})
        self.scorer = Scorer(arguments, self._host, self._loop)
        self._shards, self._notices = shards, Notices()
        items = Items(arguments, Corpus([first], is_one_file=False), self._notices)
        self._worker = Worker(arguments, items, folder, self.scorer)

    def __call__(self, batch: Mapping[str, Any], model: Identity | None = None) -> dict[str, Any]:
        self.scorer.model = model or self.scorer.model
        reports = (self._report(self._shards[at]) for at in batch["shard"])
        return {"report": [msgspec.json.encode(report).decode() for report in reports]}

    def _report(self, shard: Shard) -> _Report:
        try:
            [finished] = self._worker.finish([shard])
        except (LogitreeError, OSError) as error:
            return _Report([], None, str(error), isinstance(error, InvalidRequestError))
        return _Report(self._notices.said, finished)


def _identify(arguments: Namespace, first: Shard, folder: Folder) -> Identity | str:
    if not first.location.exists():
        return f"a node of the cluster cannot see {first.location}: all need the same file system"
    try:
        with closing(actor := ShardScorer(arguments, first, [], folder)):
            return actor.scorer.model
    except (LogitreeError, OSError) as error:
        return str(error)


class _Cluster:
    def __init__(self, arguments: Namespace, first: Shard, folder: Folder, notice: Notices) -> None:
        import ray

        self._arguments, self._first, self._folder, self._notice = arguments, first, folder, notice
        self._needs, self._actors = actors_for(
            [x["Resources"] for x in ray.nodes() if x["Alive"]], arguments
        )
        # One model is loaded first, so that a wrong name fails once, and a build is made once.
        probe = ray.remote(max_calls=1, **self._needs)(_identify)
        if isinstance(found := ray.get(probe.remote(arguments, first, folder)), str):
            raise UnavailableError(found)
        self.model: Identity = found

    def finish(self, shards: Sequence[Shard]) -> Generator[Finished, None, None]:
        for row in self._reports(shards) if shards else ():
            report = msgspec.json.decode(row["report"], type=_Report)
            for notice in report.notices:
                self._notice(notice)
            if not report.finished:
                raise (InvalidRequestError if report.is_bad_input else ServerError)(report.failure)
            yield report.finished

    def _reports(self, shards: Sequence[Shard]) -> Iterator[dict[str, Any]]:
        import ray.data

        size = min(self._actors, len(shards))
        rows = [{"shard": at} for at in range(len(shards))]
        reports = ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
            ShardScorer,
            batch_size=1,
            fn_constructor_args=(self._arguments, self._first, shards, self._folder),
            fn_args=(self.model,),
            # With one shard at a time, none waits behind a long one while another actor is idle.
            compute=ray.data.ActorPoolStrategy(
                min_size=1, initial_size=size, max_size=size, max_tasks_in_flight_per_actor=1
            ),
            **self._needs,
        )
        yield from reports.iter_rows()


def actors_for(
    nodes: Sequence[Mapping[str, float]], arguments: Namespace
) -> tuple[dict[str, int], int]:
    """What one actor takes, and how many fit on nodes with these resources."""
    cores = [int(node.get("CPU", 0)) for node in nodes]
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    if ":" in (device := arguments.device or "auto"):
        raise InvalidRequestError(f"Ray gives each actor its GPU, so --device cannot be {device}")
    if device != "cpu" and gpus:
        return {"num_gpus": 1, "num_cpus": 0}, gpus
    if device == "cuda":
        raise InvalidRequestError("the cluster has no GPU: leave out --device, or add a node")
    group = arguments.threads or min([_CORES, *filter(None, cores)])
    if not (count := sum(own // group for own in cores)):
        raise InvalidRequestError(f"no node of the cluster has {group} CPUs: lower --threads")
    return {"num_cpus": group}, count


@contextmanager
def cluster(
    arguments: Namespace, corpus: Corpus, folder: Folder, notices: Notices
) -> Iterator[_Cluster]:
    if not find_spec("ray"):
        raise UnavailableError("--ray needs Ray: in logitree's folder, run pip install '.[ray]'")
    address = arguments.ray or os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":  # Ray reads these as it is imported. The first keeps it on loopback.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray.data

    try:
        _join(address)
        yield _Cluster(_from_anywhere(arguments), corpus.shards[0], folder, notices)
    except ray.exceptions.RayError as error:
        raise UnavailableError(f"Ray has given up: {str(error).strip().splitlines()[-1]}") from None
    finally:
        ray.shutdown()


def _join(address: str) -> None:
    import ray.data

    own = {"include_dashboard": False} if address == "local" else {}
    host, _, port = address.rpartition(":")
    try:
        if port.isdecimal() and "/" not in host:  # Ray would wait a quarter of an hour for it.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
    except (OSError, ValueError) as error:
        raise UnavailableError(f"cannot join the Ray cluster at {address}: {error}") from None
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _from_anywhere(arguments: Namespace) -> Namespace:
    """With absolute paths, since an actor runs in a folder of its own."""
    own = copy(arguments)
    for name in "model", "base", "weights":
        if (path := getattr(own, name)) and Path(path).exists():
            setattr(own, name, str(Path(path).absolute()))
    return own
