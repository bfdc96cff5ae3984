import os
import time

import pytest

from shardmill.base.workers import LocalWorkers, NoWorkers, Pickled, usable_cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 48),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({}, 48),
    ],
)
def test_a_container_gets_a_worker_for_each_core_of_its_quota(tmp_path, monkeypatch, files, cores):
    """The host has 64 cores, of which the process may run on 48."""
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("shardmill.base.workers.CGROUP", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(48)), raising=False)
    assert usable_cores() == cores


def test_closing_ends_the_workers_though_a_signal_left_a_lock_held(monkeypatch):
    monkeypatch.setattr("shardmill.base.workers.CLOSING_SECONDS", 0.1)
    workers = LocalWorkers(1)
    worker, future = workers.submit(os.getpid).result(), workers.submit(time.sleep, 60)
    with future._condition:
        workers.close()
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_a_task_gets_the_value_of_an_argument_that_was_pickled_once():
    shared = Pickled({"a": [1, 2]})
    for workers in (LocalWorkers(1), NoWorkers()):
        assert workers.submit(list, [shared, shared]).result() == [{"a": [1, 2]}] * 2
        workers.close()
