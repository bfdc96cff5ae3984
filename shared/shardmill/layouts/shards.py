"""Shards in memory and on disk.

A block is a stretch of a shard, with the spans that say whose tokens it holds. A unit is one task's worth of
release files, written once under the hash of what goes into it.
"""

import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from xxhash import xxh3_128

from shardmill.base.digests import digest, file_sha256
from shardmill.base.disk import scratch_name, writing_at
from shardmill.base.documents import sums_of
from shardmill.base.errors import ShardmillError
from shardmill.base.mapping import mapped_file
from shardmill.base.models import Stored
from shardmill.base.store import Store
from shardmill.release.index import Counts, ShardContents, ShardRecord, Split
from shardmill.shard_formats import Malformed
from shardmill.shard_formats.spans import CONTINUED, SPAN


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

    @cached_property
    def gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """The start and stop of each stretch outside the spans. Ids cannot tell padding where PAD is EOS."""
        starts, stops = np.append(0, self.stops), np.append(self.starts, len(self.ids))
        return starts[stops > starts], stops[stops > starts]

    @cached_property
    def padding(self) -> np.ndarray:
        """The slots in the gaps."""
        starts, sizes = self.gaps[0], self.gaps[1] - self.gaps[0]
        return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())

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
    folder: Path, file: str, dtype: np.dtype | str, first: int, count: int, check: str = "token_counts"
) -> np.ndarray:
    """`count` items of a headerless file."""
    size = np.dtype(dtype).itemsize
    try:
        if (folder / file).stat().st_size < (first + count) * size:
            raise Unreadable(file, "is shorter than the index says", check)
        return np.fromfile(folder / file, dtype, count, offset=first * size)
    except OSError as error:
        raise Unreadable(file, f"cannot be read: {error.strerror}", check) from None


def read_spans(folder: Path, shard: ShardRecord) -> np.ndarray:
    return read_array(folder, shard.files["documents"], SPAN, shard.first_span, shard.spans)


T = TypeVar("T")


def read_file(folder: Path, file: str, decode: Callable[[memoryview], T]) -> T:
    try:
        return decode(mapped_file(folder / file))
    except FileNotFoundError:
        raise Unreadable(file, "is missing") from None
    except OSError as error:
        raise Unreadable(file, f"cannot be read: {error.strerror}") from None
    except Malformed as error:
        raise Unreadable(file, str(error)) from None


def whole_block(folder: Path, shard: ShardRecord, ids: np.ndarray, mask: np.ndarray | None) -> Block:
    """For a shard that has its files to itself."""
    spans, file = read_spans(folder, shard), shard.files["documents"]
    if (folder / file).stat().st_size != spans.nbytes:
        raise Unreadable(file, "is longer than the index says")
    return with_valid_spans(Block(ids, mask, spans), shard)


def with_valid_spans(block: Block, shard: ShardRecord) -> Block:
    """Refuses spans that whoever reads the block could not rely on."""
    edges = np.concatenate([[0], np.column_stack([block.starts, block.stops]).ravel(), [len(block.ids)]])
    known = block.spans["lane"].max(initial=0) < len(shard.lanes)
    if not known or (edges[1:] < edges[:-1]).any() or (block.spans["length"] == 0).any():
        raise Unreadable(
            shard.files["documents"], "has spans that overlap, are empty or lie outside the shard"
        )
    return block


def write_block(folder: Path, block: Block, chunks: Iterable[Any], lanes: int) -> ShardContents:
    """Writes a shard that is one block. `chunks` are its file of ids, as its format encodes it."""
    for role, contents in {"ids": chunks, "documents": [block.spans]}.items():
        with writing_at(folder / role) as write:
            for chunk in contents:
                write(chunk)
    return ShardContents(
        slots=len(block.ids),
        spans=len(block.spans),
        counts=tuple(block.counts(lanes)),
        fingerprint=Fingerprint([block]).value(),
    )


RECORD_FILE = "unit.json"


class Unit:
    """Picklable. It holds no names, so a renamed or linked lane shares its files."""

    @property
    def key(self) -> str:
        """Covers everything that decides the bytes, the layout's own version included."""
        raise NotImplementedError

    def sources(self) -> list[list[tuple[int, int, int]]]:
        """For each of its shards, the lane's number, file and piece of each piece that it draws on."""
        raise NotImplementedError

    def write(self, store: Store, folder: Path) -> list[ShardContents]:
        """Writes one file for each role into `folder`, and returns what each of its shards holds."""
        raise NotImplementedError

    def only(self, position: int) -> "Unit":
        """The unit that writes one of this unit's shards alone."""
        return self


class Section(Unit):
    """A range of files that other tasks write too."""

    def write_range(self, store: Store, folder: Path) -> dict[str, int]:
        """Writes it at its place in the files, and returns where it ends in each."""
        raise NotImplementedError

    def contents(self, store: Store) -> ShardContents:
        """What `write` would return, with nothing written."""
        raise NotImplementedError


@dataclass(frozen=True)
class JoinedUnit(Unit):
    """Shards that follow one another in the same files, which several workers write side by side.

    The `parts` cover the same bytes as the shards, in smaller steps. A layout may emit each of them ahead of the unit,
    placed with no shards, so that writing keeps up with tokenizing.
    """

    shards: tuple[Section, ...]
    parts: tuple[Section, ...]

    @cached_property
    def key(self) -> str:
        return digest("flat lane", [shard.key for shard in self.shards])

    def sources(self) -> list[list[tuple[int, int, int]]]:
        return [shard.sources()[0] for shard in self.shards]

    def only(self, position: int) -> Unit:
        return self.shards[position].only(0)

    def write(self, store: Store, folder: Path) -> list[ShardContents]:
        return [contents for shard in self.shards for contents in shard.write(store, folder)]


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
        shards = tuple(unit.write(store, scratch))
        hashes = {file.name: file_sha256(file) for file in sorted(scratch.iterdir())}
        parts = tuple(part.key for part in unit.parts) if isinstance(unit, JoinedUnit) else ()
        written = Written(hashes=hashes, shards=shards, parts=parts)
        keep_unit(scratch, written, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return written


def keep_unit(scratch: Path, written: Written, folder: Path) -> None:
    (scratch / RECORD_FILE).write_bytes(written.to_json())
    shutil.rmtree(folder, ignore_errors=True)
    scratch.rename(folder)
