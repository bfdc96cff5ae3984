"""Where tasks run. A task is a module-level function with picklable arguments.

`ProcessPoolExecutor` gives up when one worker dies, and it and loky leave workers behind when the parent
is killed or start each from a fresh import, which under Dagster costs seconds. This pool does not.
"""

import contextlib
import ctypes
import gc
import itertools
import math
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from shardmill.base.errors import ShardmillError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


def serve(connection: "Connection", parent: int) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends us
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()
        _keep_freed_memory()
        gc.set_threshold(100_000)  # a piece's records are many objects, and all die together
        while True:
            connection.send_bytes(_answer(connection.recv_bytes()))
    finally:
        os._exit(0)


def _answer(message: bytes) -> bytes:
    try:
        task, arguments = pickle.loads(message)
        return pickle.dumps((task(*arguments), None), pickle.HIGHEST_PROTOCOL)
    except BaseException as error:
        portable = isinstance(error, ShardmillError) or (isinstance(error, OSError) and error.errno)
        return pickle.dumps((None, error if portable else RuntimeError(traceback.format_exc())))


def _keep_freed_memory() -> None:
    """glibc hands large arrays back to the kernel, and the next piece would fault every page in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_max = -1, -4
        mallopt(trim_threshold, 256 << 20)  # room for a `packed` shard of the default size
        mallopt(mmap_max, 0)


def _leave_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


T = TypeVar("T")
ATTEMPTS = 3
CGROUP = Path("/sys/fs/cgroup")
CLOSING_SECONDS = 5
_START = (
    "import sys; fd, parent, *sys.path = sys.argv[1:]; from multiprocessing.connection import Connection;"
    "from shardmill.base.workers import serve; serve(Connection(int(fd)), int(parent))"
)


class _Process:
    def __init__(self, fork: bool) -> None:
        from multiprocessing.connection import Pipe  # a small build does without

        self.connection, theirs = Pipe()
        parent = os.getpid()
        if fork:
            self.pid = os.fork()
            if self.pid == 0:
                gc.freeze()
                self.connection.close()
                serve(theirs, parent)
        else:
            descriptor = theirs.fileno() + 1
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-c", _START, str(descriptor), str(parent), *sys.path],
                {"OPENBLAS_NUM_THREADS": "1", **os.environ},
                file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), descriptor)],
                setsigmask=[signal.SIGINT],
            )
        theirs.close()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def reap(self) -> None:
        self.kill()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
        self.connection.close()


class LocalWorkers:
    """Starts with the first task, so that a build with nothing to do starts no process."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._tasks: queue.PriorityQueue[tuple[int, int, tuple[Future, bytes] | None]] = queue.PriorityQueue()
        self._turns = itertools.count()
        self._processes: list[_Process] = []
        self._threads: list[threading.Thread] = []
        self._guard = threading.Lock()
        self._closed = False

    def submit(self, task: Callable[..., T], *arguments: Any) -> "Future[T]":
        return self._queue(1, task, arguments)

    def submit_first(self, task: Callable[..., T], *arguments: Any) -> "Future[T]":
        return self._queue(0, task, arguments)

    def _queue(self, rank: int, task: Callable[..., T], arguments: tuple[Any, ...]) -> "Future[T]":
        future: Future[T] = Future()
        with self._guard:
            if self._closed:
                future.cancel()
                return future
            if not self._processes:
                self._start()
        self._tasks.put(
            (rank, next(self._turns), (future, pickle.dumps((task, arguments), pickle.HIGHEST_PROTOCOL)))
        )
        return future

    def close(self) -> None:
        with self._guard:
            self._closed = True
            for process in self._processes:
                process.kill()
                self._tasks.put((2, next(self._turns), None))
        # A signal that stops the caller inside a queue's or a future's lock can leave a thread waiting for ever.
        deadline = time.monotonic() + CLOSING_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        while self._processes:
            self._processes.pop().reap()

    def _start(self) -> None:
        # A fork inherits the imports and the compiled tokenizer, but is safe only without threads.
        fork = sys.platform == "linux" and threading.active_count() == 1
        for _ in range(self.count):
            self._processes.append(_Process(fork))
        for slot in range(self.count):
            thread = threading.Thread(target=self._feed, args=(slot,), daemon=True)
            thread.start()
            self._threads.append(thread)

    def _feed(self, slot: int) -> None:
        while (item := self._tasks.get()[2]) is not None:
            future, message = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._run(slot, message))
                except BaseException as error:
                    future.set_exception(error)

    def _run(self, slot: int, message: bytes) -> Any:
        for _ in range(ATTEMPTS):
            connection = self._processes[slot].connection
            try:
                connection.send_bytes(message)
                result, error = pickle.loads(connection.recv_bytes())
            except (EOFError, OSError):
                self._replace(slot)
                continue
            if error is not None:
                raise error
            return result
        raise ShardmillError(
            f"A worker process died {ATTEMPTS} times on the same task, probably for lack of memory. "
            "Use fewer workers or a smaller `piece_bytes`. Finished work is kept."
        )

    def _replace(self, slot: int) -> None:
        with self._guard:
            if self._closed:
                raise ShardmillError("The build was stopped.")
            dead, self._processes[slot] = self._processes[slot], _Process(fork=False)
            dead.reap()


class Pickled:
    """An argument of many tasks, pickled only once. The task gets the value itself."""

    def __init__(self, value: object) -> None:
        self._reduced = pickle.loads, (pickle.dumps(value, pickle.HIGHEST_PROTOCOL),)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class NoWorkers:
    """Runs each task at once, in the caller's process, on a copy of its arguments as a worker would."""

    count = 1

    def submit(self, task: Callable[..., T], *arguments: Any) -> "Future[T]":
        future: Future[T] = Future()
        try:
            future.set_result(task(*pickle.loads(pickle.dumps(arguments, pickle.HIGHEST_PROTOCOL))))
        except Exception as error:
            future.set_exception(error)
        return future

    submit_first = submit

    def close(self) -> None:
        pass


class Workers(Protocol):
    count: int

    def submit(self, task: Callable[..., T], *arguments: Any) -> "Future[T]": ...

    def submit_first(self, task: Callable[..., T], *arguments: Any) -> "Future[T]":
        """Goes ahead of the tasks that are waiting, for a caller that can do nothing until it is done."""

    def close(self) -> None: ...


def open_workers(count: int | None = None, scheduler: str | None = None, shared_folder: str = ".") -> Workers:
    if scheduler:
        from shardmill.base.cluster import ClusterWorkers

        return ClusterWorkers(scheduler, shared_folder)

    return LocalWorkers(count or usable_cores())


def usable_cores() -> int:
    """Within the process's affinity and its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups 2 and 1
        with contextlib.suppress(OSError, ValueError):  # no such file, or the quota is `max`
            quota, period = (int(word) for name in files for word in (CGROUP / name).read_text().split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def in_order(workers: Workers, task: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> Iterator[T]:
    """Like `map`, with a bounded number of calls under way."""
    pending: deque[Future[T]] = deque()
    for arguments in calls:
        pending.append(workers.submit(task, *arguments))
        if len(pending) > 8 * workers.count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
