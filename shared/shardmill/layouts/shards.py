"""Shards in memory and on disk.

A block is a stretch of a shard, with the spans that say whose tokens it holds. A unit is one task's worth of
release files, written once under the hash of what goes into it.
"""

import contextlib
import os
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from xxhash import xxh3_128

from shardmill.base.digests import file_sha256
from shardmill.base.disk import scratch_name, write_ahead
from shardmill.base.documents import sums_of
from shardmill.base.errors import ShardmillError
from shardmill.base.models import Stored
from shardmill.base.store import Store
from shardmill.release.index import Counts, ShardContents, ShardRecord, Split

# A documents file is an array of these, with no header: one for each unbroken span of one document.
# `start` counts slots from the beginning of the ids, row after row. `lane` indexes the shard's lanes.
# `file`, `piece` and `row` lead through the lock to the record.
SPAN = np.dtype(
    [
        ("start", "<u8"),
        ("length", "<u4"),
        ("lane", "<u2"),
        ("flags", "<u2"),
        ("file", "<u4"),
        ("piece", "<u4"),
        ("row", "<u4"),
    ]
)
CONTINUED = 1  # the document began in an earlier span
UNFINISHED = 2  # the document goes on in a later span, or its end was cut
HEADLESS = 4  # this is the document's first span, but its beginning was cut


class Unreadable(Exception):
    def __init__(self, file: str, cause: str, check: str = "token_counts") -> None:
        super().__init__(file, cause, check)
        self.file, self.cause, self.check = file, cause, check


@dataclass(frozen=True)
class Block:
    ids: np.ndarray  # one-dimensional
    mask: np.ndarray | None
    spans: np.ndarray  # `start` counts from the beginning of the block

    @cached_property
    def starts(self) -> np.ndarray:
        return self.spans["start"].astype(np.int64)

    @cached_property
    def stops(self) -> np.ndarray:
        return self.starts + self.spans["length"]

    @cached_property
    def trained(self) -> np.ndarray:
        return self.stops - self.starts if self.mask is None else sums_of(self.mask, self.starts, self.stops)

    def counts(self, lanes: int) -> list[Counts]:
        columns = [self.spans["flags"] & CONTINUED == 0, self.spans["length"], self.trained]
        sums = [
            np.bincount(self.spans["lane"], column, lanes).astype(np.int64).tolist() for column in columns
        ]
        return [
            Counts.model_construct(documents=d, tokens=t, trained_tokens=r)
            for d, t, r in zip(*sums, strict=True)
        ]


class Fingerprint:
    """A fast hash of one shard, however it is cut into blocks. It finds which shard of a file changed."""

    def __init__(self, blocks: Sequence[Block] = ()) -> None:
        self._hashes = [xxh3_128() for _ in range(3)]
        self._slots = 0
        for block in blocks:
            self.add(block)

    def add(self, block: Block) -> None:
        spans = block.spans.copy()
        spans["start"] += self._slots
        self._slots += len(block.ids)
        for total, values in zip(self._hashes, (block.ids, block.mask, spans), strict=True):
            if values is not None:
                total.update(np.ascontiguousarray(values).view(np.uint8).data)

    def value(self) -> str:
        return xxh3_128(b"".join(total.digest() for total in self._hashes)).hexdigest()


def read_array(
    folder: Path, file: str, dtype: np.dtype | str, first: int, count: int, check: str
) -> np.ndarray:
    """`count` items of a headerless file."""
    size = np.dtype(dtype).itemsize
    try:
        if (folder / file).stat().st_size < (first + count) * size:
            raise Unreadable(file, "is shorter than the index says", check)
        return np.fromfile(folder / file, dtype, count, offset=first * size)
    except OSError as error:
        raise Unreadable(file, f"cannot be read: {error.strerror}", check) from None


RECORD_FILE = "unit.json"


class Sink:
    """Writes on a thread, while the caller makes the next chunk."""

    def __init__(self, file: BinaryIO, thread: ThreadPoolExecutor) -> None:
        self._file, self._thread = file, thread
        self._pending: deque[Future[None]] = deque()

    def write(self, data: bytes | memoryview | np.ndarray) -> None:
        """`data` must not change afterwards."""
        if isinstance(data, np.ndarray):
            data = np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
        self._pending.append(self._thread.submit(write_ahead, self._file, data))
        self.wait(2)

    def wait(self, left: int = 0) -> None:
        while len(self._pending) > left:
            self._pending.popleft().result()


@dataclass(frozen=True)
class Output:
    folder: Path
    ends: dict[str, int] = field(default_factory=dict)  # where the writing of each role stopped

    @contextlib.contextmanager
    def open(self, role: str, offset: int = 0) -> Iterator[Sink]:
        """Other workers may be writing other ranges of the file."""
        descriptor = os.open(self.folder / role, os.O_WRONLY | os.O_CREAT, 0o666)
        with open(descriptor, "wb") as file, ThreadPoolExecutor(1) as thread:
            file.seek(offset)
            yield (sink := Sink(file, thread))
            sink.wait()
            self.ends[role] = file.tell()


class Unit:
    """Picklable. It holds no names, so a renamed or linked lane shares its files."""

    @property
    def key(self) -> str:
        """Covers everything that decides the bytes, the layout's own version included."""
        raise NotImplementedError

    def sources(self) -> list[list[tuple[int, int, int]]]:
        """For each of its shards, the lane's number, file and piece of each piece that it draws on."""
        raise NotImplementedError

    def write(self, store: Store, output: Output) -> list[ShardContents]:
        """Writes one file for each role, and returns what each of its shards holds."""
        raise NotImplementedError

    @property
    def parts(self) -> Sequence["Unit"]:
        """Units that each write a range of this one's files, if it is large enough for several workers.

        A layout may emit a part ahead of its unit, placed with no shards, so that writing starts early.
        """
        return ()

    def only(self, position: int) -> "Unit":
        """The unit that writes one of this unit's shards alone."""
        return self


class Written(Stored):
    # Of what the disk held. The shards' fingerprints are of what was meant to be written.
    hashes: dict[str, str]
    shards: tuple[ShardContents, ...]
    parts: tuple[str, ...] = ()  # their keys


@dataclass(frozen=True)
class Placement:
    """Where a unit's files and shards go in a set."""

    files: dict[str, str]  # role -> path in the release
    lanes: tuple[str, ...]
    shards: tuple[tuple[int, Split], ...]

    def only(self, position: int) -> Self:
        return replace(self, shards=self.shards[position : position + 1])

    def records(self, written: Written) -> list[ShardRecord]:
        return [
            ShardRecord(**dict(contents), index=index, split=split, lanes=self.lanes, files=self.files)
            for contents, (index, split) in zip(written.shards, self.shards, strict=True)
        ]


def written_unit(folder: Path) -> Written | None:
    try:
        written = Written.read(folder / RECORD_FILE)
    except ShardmillError:
        return None
    return written if all((folder / role).is_file() for role in written.hashes) else None


def write_unit(unit: Unit, store: Store, folder: Path) -> Written:
    scratch = scratch_name(folder)
    scratch.mkdir(parents=True)
    try:
        shards = tuple(unit.write(store, Output(scratch)))
        hashes = {file.name: file_sha256(file) for file in sorted(scratch.iterdir())}
        written = Written(hashes=hashes, shards=shards, parts=tuple(part.key for part in unit.parts))
        keep_unit(scratch, written, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return written


def keep_unit(scratch: Path, written: Written, folder: Path) -> None:
    (scratch / RECORD_FILE).write_bytes(written.to_json())
    shutil.rmtree(folder, ignore_errors=True)
    scratch.rename(folder)
