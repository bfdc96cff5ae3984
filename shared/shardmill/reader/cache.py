"""A folder of downloaded parts, which any number of processes share and which stays under a limit.

A part's room is counted before its first byte is written. It is downloaded into `<key>.<size>.partial`, under a
kernel lock that ends with the process, and renamed once it is right. Whoever finds a partial file unlocked goes on
from its end. The parts that were used longest ago make room.
"""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from shardmill.base.errors import ShardmillError
from shardmill.base.mapping import mapped

DEFAULT_LIMIT = 20 << 30
_NAME = re.compile(r"[0-9a-f]{32,}\.(\d+)(\.partial)?")
_COUNT = 20  # digits of the bytes that are counted


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardmill")


def too_small(limit: int, least: int) -> ShardmillError:
    return ShardmillError(
        f"`cache_limit` is {limit:,} bytes, too small to hold what is read at one time. Give at least {least:,}."
    )


class Cache:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder / "parts", limit
        with self._explained():
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._counter() as counter:
                if _count(counter) > self._room:  # an earlier run had a higher limit
                    _set_count(counter, self._evict(0))

    @property
    def _room(self) -> int:
        return self.limit - _COUNT

    def read(self, key: str, size: int, download: Callable[[BinaryIO], None]) -> memoryview:
        """`download` completes a file that holds the part's first bytes, and raises unless it is then right."""
        path = f"{self.folder}/{key}.{size}"
        if size > self._room:
            raise too_small(self.limit, size + _COUNT)
        with self._explained():
            while True:
                with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
                    if os.fstat(file.fileno()).st_size == size:
                        _touch(path)
                        return mapped(file.fileno(), size)
                    os.unlink(path)
                with self.claimed([(key, size)]) as (claim,):
                    if claim:
                        download(claim)
                        self.keep([claim])
                        return mapped(claim.fileno(), size)
                try:  # to wait for the process that is downloading it
                    with open(f"{path}.partial", "rb", buffering=0) as file:
                        fcntl.flock(file, fcntl.LOCK_SH)
                        fcntl.flock(file, fcntl.LOCK_UN)
                except FileNotFoundError:
                    time.sleep(0 if os.path.exists(path) else 0.02)  # other downloads fill the cache

    def has(self, key: str, size: int) -> bool:
        """Also marks the part as used just now."""
        return _touch(f"{self.folder}/{key}.{size}")

    @contextlib.contextmanager
    def claimed(self, entries: Sequence[tuple[str, int]]) -> Iterator[list[BinaryIO | None]]:
        """A partial file for each key and size, or None if it is here, is being downloaded, or has no room."""
        with contextlib.ExitStack() as stack:
            claims: list[BinaryIO | None] = [None] * len(entries)
            with self._counter() as counter:
                for number, (key, size) in enumerate(entries):
                    partial = f"{self.folder}/{key}.{size}.partial"
                    if os.path.exists(partial.removesuffix(".partial")):
                        continue
                    if os.path.exists(partial) or self._reserve(counter, size):
                        file = stack.enter_context(open(partial, "a+b", buffering=0))
                        if _try_lock(file.fileno()):
                            stack.callback(
                                fcntl.flock, file, fcntl.LOCK_UN
                            )  # a map or a fork would hold it on
                            claims[number] = file
            yield claims

    def keep(self, claims: Sequence[BinaryIO]) -> None:
        """For partial files that are whole and right."""
        with self._counter():  # a file that is renamed during a scan could go uncounted
            for file in claims:
                os.rename(file.name, file.name.removesuffix(".partial"))

    def discard(self, key: str, size: int) -> None:
        with self._explained():
            (self.folder / f"{key}.{size}").unlink(missing_ok=True)

    def _reserve(self, counter: int, size: int) -> bool:
        if (total := _count(counter)) + size > self._room:
            total = self._evict(size)
        fits = total + size <= self._room
        _set_count(counter, total + size * fits)
        return fits

    def _evict(self, wanted: int) -> int:
        """Counts the folder anew, and makes some room to spare so that it need not soon again."""
        found = []
        for entry in os.scandir(self.folder):
            if name := _NAME.fullmatch(entry.name):
                with contextlib.suppress(FileNotFoundError):
                    found.append((entry.stat().st_mtime_ns, entry.path, int(name[1])))
        total = sum(size for _, _, size in found)
        if total + wanted <= self._room:
            return total
        for _, path, size in sorted(found):
            if total + wanted <= self._room - self._room // 32:
                break
            with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
                if not path.endswith(".partial") or _try_lock(file.fileno()):
                    os.unlink(path)
                    total -= size
        return total

    @contextlib.contextmanager
    def _counter(self) -> Iterator[int]:
        """The file that counts the bytes, locked. A kill can only leave the count too high."""
        descriptor = os.open(f"{self.folder}/count", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ShardmillError(
                f"The cache in {self.folder.parent} cannot be used: {error.strerror}. Give another `cache`, or "
                "a `cache_limit` that its disk can hold."
            ) from None


def _count(counter: int) -> int:
    """Without a count, it is taken as too high, which has the folder counted."""
    text = os.pread(counter, _COUNT, 0)
    return int(text) if text.isdigit() else 1 << 62


def _set_count(counter: int, total: int) -> None:
    os.pwrite(counter, b"%0*d" % (_COUNT, total), 0)


def _touch(path: str) -> bool:
    """Whether it is there."""
    try:
        with contextlib.suppress(PermissionError):  # another user's
            os.utime(path)
    except FileNotFoundError:
        return False
    return True


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
