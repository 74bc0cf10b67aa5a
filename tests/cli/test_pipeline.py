import math
import random
import subprocess
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

from logitree_cli.jobs.pipeline import overlapped
from logitree_cli.jobs.summary.spread import PERCENTS, Spread
from tests.support import servers
from tests.support.corpora import lines


def test_results_keep_their_order_though_later_ones_come_first():
    """Job 10 cannot end before 13 has, which is in flight beside it."""
    ended, running, most = [threading.Event() for _ in range(20)], set(), []

    def work(job):
        assert job != 10 or ended[13].wait(30)
        running.remove(job)
        ended[job].set()
        return -job

    def start(job):
        running.add(job)
        most.append(len(running))
        return threads.submit(work, job)

    with ThreadPoolExecutor(8) as threads:
        assert list(overlapped(range(20), start, 4)) == [(n, -n) for n in range(20)]
    assert max(most) <= 4


def test_it_reads_no_further_ahead_than_it_must_and_fails_in_turn():
    read = []

    def jobs():
        for job in range(50):
            read.append(job)
            yield job
        raise KeyError

    def start(job):
        (future := Future()).set_result(job)
        return future

    results = []
    with pytest.raises(KeyError):
        for job, _ in overlapped(jobs(), start, 3):
            results.append(job)
            assert read[-1] <= job + 4
    assert results == list(range(50))


def test_a_failure_ends_a_run_whose_pipe_stays_open(server):
    command = [servers.LOGITREE, "perplexity", "--url", server.url(), "--window=9999"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(lines([{"text": "Hi"}] * 300))
        process.stdin.flush()
        assert process.wait(60) == 1
        assert b"line 1: window must be" in process.stderr.read()


@pytest.mark.parametrize("seed", range(3))
def test_quantiles_are_within_half_a_percent(seed):
    own = random.Random(seed)
    values = [1 + own.lognormvariate(3, 2) for _ in range(own.choice([1, 7, 900]))]
    found = (Spread.of(values[:3]) + Spread.of([*values[3:], math.nan])).quantiles()
    exact = np.percentile(values, PERCENTS, method="inverted_cdf")
    assert list(found.values()) == pytest.approx(exact, rel=0.00502)
