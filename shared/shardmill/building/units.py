"""A release's units: those already written are reused, and the others go to the workers."""

import contextlib
import hashlib
import shutil
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from shardmill.base.disk import flush, scratch_name
from shardmill.base.store import Store
from shardmill.base.workers import Workers
from shardmill.layouts.shards import (
    JoinedUnit,
    Placement,
    Section,
    Unit,
    Written,
    keep_unit,
    write_unit,
    written_unit,
)
from shardmill.release.index import ShardContents, ShardRecord

HASHED_AT_ONCE = 1 << 20


class _GrowingFiles:
    """The files of a `JoinedUnit`, while workers write its parts.

    A file's SHA-256 cannot be shared out, so a thread reads each part back as soon as those before it are written.
    """

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.parts: dict[str, Future[dict[str, int]]] = {}  # by key
        self.shards: list[Future[ShardContents]] = []
        self._pending: deque[Future[dict[str, int]]] = deque()
        self._hashes: dict[str, tuple[Any, int]] = {}  # by role, with the bytes that each has taken
        self._thread, self._jobs = ThreadPoolExecutor(1), list[Future[None]]()
        scratch.mkdir(parents=True)

    def add(self, key: str, writing: Future[dict[str, int]]) -> None:
        """Parts come in the order of their bytes."""
        self.parts[key] = writing
        self._pending.append(writing)
        writing.add_done_callback(self._wake)

    def unhashed(self) -> Written:
        """Waits for the bytes, but not for their hashes, so that the checks run beside the hashing."""
        for part in self.parts.values():
            part.result()
        return Written(
            hashes={}, shards=tuple(each.result() for each in self.shards), parts=tuple(self.parts)
        )

    def hashed(self) -> Written:
        written = self.unhashed()
        self._wake(None)
        for job in self._jobs:  # each, since the system reports a failed flush only once
            job.result()
        return written.but(
            hashes={role: total.hexdigest() for role, (total, _) in sorted(self._hashes.items())}
        )

    def close(self) -> None:
        self._pending.clear()
        self._thread.shutdown(cancel_futures=True)

    def _wake(self, _: object) -> None:
        with contextlib.suppress(RuntimeError):  # the build was stopped
            self._jobs.append(self._thread.submit(self._hash_finished_parts))

    def _hash_finished_parts(self) -> None:
        if not (self._pending and self._pending[0].done()):
            return
        while self._pending and self._pending[0].done():
            for role, end in self._pending[0].result().items():
                total, done = self._hashes.get(role) or (hashlib.sha256(), 0)
                with (self.scratch / role).open("rb", buffering=0) as file:
                    file.seek(done)
                    while chunk := file.read(min(HASHED_AT_ONCE, end - done)):
                        total.update(chunk)
                        done += len(chunk)
                self._hashes[role] = total, done
            self._pending.popleft()
        # Or the release's own flush would find all of a large lane still in the disk's cache.
        flush(self.scratch / role for role in self._hashes)


class ShardCache:
    def __init__(self, work: Path, store: Store, workers: Workers) -> None:
        self._folder, self._store, self._workers = work / "units", store, workers
        self._units: dict[str, Written | Future[Written] | _GrowingFiles] = {}
        # By set and file, as is the next: parts that came ahead of their unit.
        self._waiting: dict[str, list[Section]] = {}
        self._growing: dict[str, _GrowingFiles] = {}
        self._writing: deque[Future[Any]] = deque()
        self._placed: list[tuple[str, str, Placement]] = []
        self._stored = {folder.name for folder in self._folder.glob("[!.]*")}  # by earlier builds
        self.reused: set[str] = set()

    def close(self) -> None:
        for files in self._growing.values():
            files.close()

    def add(self, name: str, unit: Unit, placement: Placement) -> None:
        key, path = unit.key, f"{name}/{placement.files['ids']}"
        if isinstance(unit, Section) and not placement.shards:
            # While its parts are known, the unit may be there already, so they wait.
            self._waiting.setdefault(path, []).append(unit)
            if path in self._growing or key not in self._known_parts:
                self._write_parts(self._waiting.pop(path), path)
            return
        self._placed.append((name, key, placement))
        if key in self._units:
            return
        if (
            key in self._stored
            and path not in self._growing
            and (written := written_unit(self._folder / key))
        ):
            self._units[key] = written
            self.reused.add(key)
        elif isinstance(unit, JoinedUnit) and (path in self._growing or len(unit.parts) > 1):
            self._write_parts(unit.parts, path)
            self._units[key] = files = self._growing[path]
            first = self._workers.submit_first
            files.shards = [self._limited(first(shard.contents, self._store)) for shard in unit.shards]
        else:
            # In its turn: ahead of the pieces, it would hold back the last ones, whose shards must follow them.
            writing = self._workers.submit(write_unit, unit, self._store, self._folder / key)
            self._units[key] = self._limited(writing)

    def shards(self, name: str) -> tuple[ShardRecord, ...]:
        placed = [(key, placement) for each, key, placement in self._placed if each == name]
        return tuple(shard for key, placement in placed for shard in placement.records(self._written(key)))

    def files(self) -> dict[str, Path]:
        """Where each of the release's data files is, once it is written."""
        folders = {}
        for key, unit in self._units.items():
            self._written(key)
            folders[key] = unit.scratch if isinstance(unit, _GrowingFiles) else self._folder / key
        return {path: folders[key] / role for _, key, at in self._placed for role, path in at.files.items()}

    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each data file. From here on, the units are kept for later builds."""
        for key, unit in self._units.items():
            if isinstance(unit, _GrowingFiles):
                self._units[key] = written = unit.hashed()
                keep_unit(unit.scratch, written, self._folder / key)
        return {
            path: self._written(key).hashes[role]
            for _, key, at in self._placed
            for role, path in at.files.items()
        }

    def fresh_files(self) -> set[str]:
        return {path for _, key, at in self._placed if key not in self.reused for path in at.files.values()}

    def discard_reused(self, paths: set[str] | None = None) -> bool:
        """Deletes the reused units that hold any of `paths`, or all of them. Says if there were any."""
        holders = {
            key for _, key, at in self._placed if paths is None or paths.intersection(at.files.values())
        }
        for key in holders & self.reused:
            shutil.rmtree(self._folder / key, ignore_errors=True)
        return bool(holders & self.reused)

    def discard_others(self) -> None:
        for folder in self._folder.iterdir():
            if folder.name not in self._units:
                shutil.rmtree(folder, ignore_errors=True)

    @cached_property
    def _known_parts(self) -> set[str]:
        units = (written_unit(self._folder / key) for key in self._stored)
        return {key for written in units if written for key in written.parts}

    def _write_parts(self, parts: Sequence[Section], path: str) -> None:
        if path not in self._growing:
            self._growing[path] = _GrowingFiles(scratch_name(self._folder / "lane"))
        files = self._growing[path]
        for part in parts:
            if part.key not in files.parts:
                self._known_parts.add(part.key)
                # Ahead of the pieces to tokenize, so that the hashing has less left at the end.
                writing = self._workers.submit_first(part.write_range, self._store, files.scratch)
                files.add(part.key, self._limited(writing))

    def _limited(self, future: Future[Any]) -> Future[Any]:
        """Waiting keeps a planner that outruns the workers from holding every unit in memory."""
        self._writing.append(future)
        while len(self._writing) > 4 * self._workers.count:
            self._writing.popleft().result()
        return future

    def _written(self, key: str) -> Written:
        unit = self._units[key]
        if isinstance(unit, _GrowingFiles):
            return unit.unhashed()
        return unit.result() if isinstance(unit, Future) else unit


def remove_leftovers(work: Path) -> None:
    """Removes the half-written units of a build that died, which may be as large as a lane."""
    for folder in (work / "units").glob(".*"):
        shutil.rmtree(folder, ignore_errors=True)
