"""The replicas and their proxy, and what an operator or a fault does to them."""

import os
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from logitree import Client
from tests.support import checkpoints, proxies, servers

BODY_MB = 1


def build_models(folder: Path) -> list[Path]:
    """Two repositories whose models differ in their weights alone."""

    def halve_head(weights: dict[str, Any]) -> None:
        weights["lm_head.weight"] *= 0.5

    for number, edit in enumerate((None, halve_head)):
        model = checkpoints.write_llama(folder / f"{number}/tiny", edit=edit, num_hidden_layers=1)
        servers.logitree("build", model, "--out", folder / f"{number}/built").check_returncode()
    return [folder / f"{number}/built" for number in range(2)]


class Cluster:
    def __init__(self, models: list[Path], folder: Path, stack: ExitStack) -> None:
        self._models, self._stack = models, stack
        self._folders = [shutil.copytree(models[0], folder / f"replica-{n}") for n in range(2)]
        self.replicas = [self._start(own) for own in self._folders]
        self.proxy = stack.enter_context(proxies.haproxy(self.replicas, folder))
        self.swaps, self._statuses = 0, Counter[str]()

    def swap(self) -> None:
        self.swaps += 1
        for replica, folder in zip(self.replicas, self._folders, strict=True):
            before = _fingerprint(replica)
            shutil.rmtree(folder)
            shutil.copytree(self._models[self.swaps % 2], folder)
            replica.post("/v2/repository/models/logits/load").raise_for_status()
            if _fingerprint(replica) == before:
                raise AssertionError("a load left the old model serving")

    def kill(self) -> None:
        self._statuses += _statuses(self.replicas[1])
        self.replicas[1].process.kill()
        self.replicas[1].process.wait()

    def restart(self) -> None:
        dead = self.replicas[1]
        ports = (f"--{name}-port={getattr(dead, name).split(':')[1]}" for name in ("http", "grpc"))
        self.replicas[1] = self._start(self._folders[1], *ports)

    def statuses(self) -> Counter[str]:
        """Of all that the replicas have answered."""
        return sum(map(_statuses, self.replicas), self._statuses)

    def megabytes(self) -> dict[str, float]:
        """Resident, of each process. A dead one has none."""
        running = zip(
            ("replica 1", "replica 2", "proxy"), (*self.replicas, self.proxy), strict=True
        )
        return {name: _megabytes(server.process.pid) for name, server in running}

    def _start(self, folder: Path, *flags: str) -> servers.Server:
        return self._stack.enter_context(
            servers.embedded(
                *("--model-repository", folder, "--model-control=explicit", "--threads=1"),
                *("--cache-mb=1", f"--max-body-mb={BODY_MB}", "--log-level=warning", *flags),
            )
        )


def _fingerprint(replica: servers.Server) -> str:
    with Client(replica.url()) as client:
        request = {"prompt_ids": [1], "continuation_ids": [2]}
        return client.score_batch([request]).stats.model_fingerprint


def _statuses(replica: servers.Server) -> Counter[str]:
    counted = Counter[str]()
    for key, count in replica.metrics().items():
        if key[0] == "logitree_request_seconds_count":
            counted[key[3]] += int(count)
    return counted


def _megabytes(pid: int) -> float:
    try:
        pages = Path(f"/proc/{pid}/statm").read_text().split()[1]
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return int(pages) * os.sysconf("SC_PAGESIZE") / 1e6
