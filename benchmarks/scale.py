"""How well a build uses many workers, by simulation. usage: scale.py [WORKERS...]

The main process does its real work, and so do the tasks that pack rows. Tokenizing, writing and checking are
stubs: each takes as long as it did in a real build of a quarter of the kernel corpus, and gives the same answer.
The clock is simulated, and the disk has no limit. `flat` has `files: per_shard`, since the SHA-256 of a lane in
one file cannot be shared out.
"""

import contextlib
import heapq
import itertools
import pickle
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.corpus import kernel_files
from benchmarks.harness import empty_folder, hardware
from benchmarks.speed import SETS, cold
from shardmill.base.digests import digest, draw
from shardmill.base.display import table
from shardmill.base.documents import Documents
from shardmill.base.shuffling import scramble
from shardmill.base.store import Store
from shardmill.base.workers import _keep_freed_memory, in_order, open_workers
from shardmill.building.context import Settings, Workspace
from shardmill.building.release import Outcome, build
from shardmill.layouts.shards import keep_unit
from shardmill.recipe.load import load_recipe

FILES_PER_WORKER = 2  # of 43 MB, or eleven pieces
KEYS = {"flat": {"files": "per_shard", "shard_tokens": 1 << 24}}
Call = tuple[float, Any]  # a task's seconds and its answer


class Task(Future):
    def __init__(self, workers: "SimulatedWorkers", seconds: float, answer: Any) -> None:
        super().__init__()
        self.workers, self.seconds, self.end = workers, seconds, None
        self.set_result(answer)

    def result(self, timeout: float | None = None) -> Any:
        self.workers.wait_for(self)
        return super().result()


class SimulatedWorkers:
    """Runs each task at once, off the main process's clock, and works out when a worker would have finished it."""

    def __init__(self, count: int, stubs: dict[str, Callable[..., Call]], handover: float = 0) -> None:
        """`handover` is what it costs the main process to send one task through a pipe and take its answer."""
        self.count, self._stubs, self._handover = count, stubs, handover
        self.calls: dict[str, list[Call]] = defaultdict(list)
        self.main_seconds = self._waited = 0.0
        self._free = [0.0] * count  # a heap of when each worker is free
        self._queue: list[tuple[int, int, float, Task]] = []
        self._turns, self._since = itertools.count(), None

    @property
    def now(self) -> float:
        return self.main_seconds + self._waited

    def submit(self, task: Callable[..., Any], *arguments: Any, rank: int = 1) -> Task:
        message = pickle.dumps(arguments, pickle.HIGHEST_PROTOCOL)
        with self._off_the_clock():
            stub, started = self._stubs.get(task.__name__), time.process_time()
            answer = (stub or task)(*pickle.loads(message))
            call = answer if stub else (time.process_time() - started, answer)
            self.calls[task.__name__].append(call)
            self.main_seconds += self._handover
            while self._queue and self._free[0] <= self.now:
                self._start_next()
            heapq.heappush(self._queue, (rank, next(self._turns), self.now, future := Task(self, *call)))
            if self._free[0] <= self.now:
                self._start_next()
        return future

    def submit_first(self, task: Callable[..., Any], *arguments: Any) -> Task:
        return self.submit(task, *arguments, rank=0)

    def wait_for(self, task: Task) -> None:
        with self._off_the_clock():
            while task.end is None:
                self._start_next()
            self._waited += max(0, task.end - self.now)

    def close(self) -> None:
        with self._off_the_clock():
            pass

    def _start_next(self) -> None:
        *_, submitted, task = heapq.heappop(self._queue)
        task.end = max(self._free[0], submitted) + task.seconds
        heapq.heapreplace(self._free, task.end)

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """The clock starts with the first task, so start-up is left out."""
        self.main_seconds += time.process_time() - self._since if self._since else 0
        yield
        self._since = time.process_time()


def build_on(workers: SimulatedWorkers, folder: Path) -> Outcome:
    class Simulated(Settings):
        def open_workers(self) -> SimulatedWorkers:
            return workers

    return build(load_recipe(folder / "recipes/bench.yaml"), Simulated(Workspace.at(folder)))


@dataclass
class Stubs:
    """Each is named after the task that it stands for."""

    real: dict[str, list[Call]]
    store: Store  # of the real build

    def by_name(self) -> dict[str, Callable[..., Call]]:
        self._pieces = itertools.cycle(self.real["tokenize_and_match"])
        stubs = self._cut_files, self.tokenize_and_match, self.write_unit, self._report
        return {stub.__name__: stub for stub in stubs}

    def _cut_files(self, files: list[Any], store: Store) -> Call:
        seconds, answers = self._median("_cut_files")
        return seconds, answers * len(files)

    def tokenize_and_match(self, matchers: Any, fit: Any, pieces: list[Any], store: Store) -> Call:
        calls = [self._tokenized(job, file, span, store) for job, file, _, span in pieces]
        return sum(seconds for seconds, _ in calls), [answer for _, answer in calls]

    def _tokenized(self, job: Any, file: Any, span: Any, store: Store) -> Call:
        """Stores a real piece's table under new hashes, with no tokens."""
        seconds, ((real, _),) = next(self._pieces)
        name, (account, rows) = digest(file.name, span.start), self.store.head(job.piece_key(real))
        rows = rows.copy()
        rows["hash"] = rows["origin"] = scramble(draw(name), np.arange(len(rows)))
        store.put_piece(job.piece_key(name), account, Documents(np.zeros(1, np.uint16), None, rows))
        return seconds, (name, True)

    def write_unit(self, unit: Any, store: Store, folder: Path) -> Call:
        seconds, written = self._median("write_unit")
        (scratch := folder.with_suffix(".stub")).mkdir(parents=True)
        for role in written.hashes:
            (scratch / role).touch()
        keep_unit(scratch, written, folder)
        return seconds, written

    def _report(self, *arguments: Any) -> Call:
        return self._median("_report")

    def _median(self, task: str) -> Call:
        return sorted(self.real[task], key=lambda call: call[0])[len(self.real[task]) // 2]


def handover_seconds(tasks: int = 2000) -> float:
    with contextlib.closing(open_workers(2)) as workers:
        workers.submit(int).result()
        started = time.process_time()
        sum(in_order(workers, int, [()] * tasks))
        return (time.process_time() - started) / tasks


def simulate(layout: str, counts: list[int], handover: float) -> Iterator[list[object]]:
    files, keys, source = kernel_files()[:4], KEYS.get(layout, {}), empty_folder("scale_input")
    for file in files:
        (source / file.name).symlink_to(file)
    measured, real = SimulatedWorkers(2, {}), cold("scale_real", source, layout, **keys)
    assert build_on(measured, real).verdict.passed
    stubs = Stubs(measured.calls, Workspace.at(real).store)
    for count in sorted(counts):
        for number in range(len(files), FILES_PER_WORKER * count):
            with (source / f"hole{number:05}.jsonl").open("wb") as hole:
                hole.truncate(files[0].stat().st_size)
        workers = SimulatedWorkers(count, stubs.by_name(), handover)
        index = build_on(
            workers, cold("scale", source, layout, **keys)
        ).index  # whose empty files fail a check
        work = sum(seconds for calls in workers.calls.values() for seconds, _ in calls)
        tokens, busy = index.sets["flat"].lanes["lane"].account.tokens, work / workers.now
        share = workers.main_seconds / (work + workers.main_seconds)
        yield [
            layout,
            count,
            tokens,
            f"{workers.now:.1f}",
            f"{share:.1%}",
            round(busy),
            f"{busy / count:.0%}",
        ]
    for name in ("scale", "scale_real", "scale_input"):
        shutil.rmtree(empty_folder(name))


if __name__ == "__main__":
    _keep_freed_memory()  # as a worker does, since the real tasks run here
    counts, handover = list(map(int, sys.argv[1:])) or [16, 64, 256], handover_seconds()
    header = ["Layout", "Workers", "Tokens", "Seconds", "Main's share of CPU", "Busy workers", "Efficiency"]
    rows = [row for layout in SETS for row in simulate(layout, counts, handover)]
    print(table(header, rows), hardware(), sep="\n\n")
