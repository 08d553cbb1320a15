"""Search on a real Dask scheduler, with worker processes on this machine."""

import os
import re
import signal
import socket
import threading

import distributed
import numpy as np
import pytest

import satura
from satura.errors import OptionError
from satura.search.measured import cluster, tuner

X, Y = np.random.default_rng(0).standard_normal((2, 200, 200), np.float32)


@pytest.fixture
def local():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(processes=True, **settings) as started:
        yield started


@pytest.mark.slow
def test_the_search_outlives_a_worker_that_is_killed(local, monkeypatch):
    run, steps = cluster.Cluster.run, []

    def watched(self, batches):
        if len(steps) == 1:
            threading.Timer(0.1, os.kill, (local.workers[0].pid, signal.SIGKILL)).start()
        steps.append(run(self, batches))
        return steps[-1]

    monkeypatch.setattr(cluster.Cluster, "run", watched)
    monkeypatch.setattr(tuner.Tuner, "is_over", property(lambda self: len(steps) == 3))
    fast = satura.compile(lambda x, y: x @ y, X, Y, budget=120, cluster=local.scheduler_address)
    np.testing.assert_allclose(fast(X, Y), X @ Y, atol=1e-3)
    assert [[bool(result.seconds) for result in results] for results in steps] == [[True, True]] * 3
    assert int(re.search(r"(\d+) timed", fast.explain())[1]) > 8


def test_workers_of_other_hardware_are_refused(local, monkeypatch):
    monkeypatch.setattr(cluster, "hardware_key", lambda _: "a processor of the future")
    with pytest.raises(OptionError, match=r"no worker .*a processor of the future"):
        satura.compile(lambda x, y: x @ y, X, Y, cluster=local.scheduler_address)


def test_an_address_with_no_scheduler_is_named(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.5)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(OptionError, match="not a Dask scheduler that answers"):
            satura.compile(lambda x, y: x @ y, X, Y, cluster=f"127.0.0.1:{ours.getsockname()[1]}")


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["workers", "scheduler"])
def test_this_machine_takes_over_from_a_cluster_that_is_lost(local, monkeypatch, lost):
    run, steps = cluster.Cluster.run, []

    def watched(self, batches):
        if len(steps) == 1 and lost == "workers":
            for worker in local.workers.values():
                os.kill(worker.pid, signal.SIGKILL)
        elif len(steps) == 1:
            local.sync(local.scheduler.close)
        steps.append(run(self, batches))
        return steps[-1]

    monkeypatch.setattr(cluster.Cluster, "run", watched)
    monkeypatch.setattr(tuner.Tuner, "is_over", property(lambda self: len(steps) == 3))
    with pytest.warns(RuntimeWarning, match="goes on on this machine"):
        fast = satura.compile(lambda x, y: x @ y, X, Y, budget=300, cluster=local.scheduler_address)
    np.testing.assert_allclose(fast(X, Y), X @ Y, atol=1e-3)
    assert [[bool(result.seconds) for result in results] for results in steps] == [[True] * 2, [False] * 2, [True]]
