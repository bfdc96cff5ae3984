"""Writes a shard a piece at a time, in its lane's files or in its own, and reads it back a block at a time."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from shardmill.base.digests import digest
from shardmill.base.disk import writing_at
from shardmill.base.store import Store
from shardmill.lanes.parts import PieceSlice
from shardmill.layouts.shards import Block, Fingerprint, Section, Unreadable, read_array, with_valid_spans
from shardmill.release.index import Counts, ShardContents, ShardRecord
from shardmill.shard_formats import flat
from shardmill.shard_formats.checksums import BlockChecksums
from shardmill.shard_formats.spans import SPAN

VERSION = 2
BLOCK_TOKENS = 1 << 20
SPANS_READ = 1 << 16


class PlacedBlock(NamedTuple):
    """Documents of one piece, as they go into the files."""

    block: Block
    spans: np.ndarray  # the block's, with `start` counted from the beginning of the files
    trained_tokens: int


@dataclass(frozen=True)
class FlatUnit(Section):
    runs: tuple[PieceSlice, ...]
    masked: bool
    id_bytes: int
    slots: int
    start: int = 0  # the tokens and the documents that come before it in its files
    first_span: int = 0

    @cached_property
    def key(self) -> str:
        shape = [self.masked, self.id_bytes, self.start, self.first_span]
        return digest("flat", VERSION, shape, list(map(tuple, self.runs)))

    @property
    def spans(self) -> int:
        return sum(stop - start for run in self.runs for start, stop in run.spans)

    def sources(self) -> list[list[tuple[int, int, int]]]:
        return [[(0, run.file, run.piece) for run in self.runs]]

    def write(self, store: Store, folder: Path) -> list[ShardContents]:
        return [self._contents(self._written(self._read(store), folder))]

    def write_range(self, store: Store, folder: Path) -> dict[str, int]:
        for _ in self._written(self._read(store), folder):
            pass
        return {role: stop for role, (_, stop) in self._ranges().items()}

    def contents(self, store: Store) -> ShardContents:
        return self._contents(self._read(store))

    def only(self, position: int) -> "FlatUnit":
        return replace(self, start=0, first_span=0)

    def _ranges(self) -> dict[str, tuple[int, int]]:
        roles = flat.file_names("", self.masked, self.id_bytes)
        return {role: flat.byte_range(role, self.id_bytes, self) for role in roles}

    def _read(self, store: Store) -> Iterator[PlacedBlock]:
        start = self.start
        for run in self.runs:
            documents = run.documents(store)
            table, spans = documents.table, np.zeros(len(documents.table), SPAN)
            spans["start"], spans["file"], spans["piece"] = documents.bounds[:-1], run.file, run.piece
            spans["length"], spans["row"] = table["length"], table["row"]
            ids, placed = documents.ids.astype(flat.dtype_of("ids", self.id_bytes), copy=False), spans.copy()
            placed["start"] += start
            start += len(ids)
            yield PlacedBlock(Block(ids, documents.mask, spans), placed, int(table["trained"].sum()))

    def _written(self, runs: Iterable[PlacedBlock], folder: Path) -> Iterator[PlacedBlock]:
        """Passes each run on once it is written."""
        with contextlib.ExitStack() as stack:
            files = {
                role: stack.enter_context(writing_at(folder / role, start))
                for role, (start, _) in self._ranges().items()
            }
            for run in runs:
                for role, values in flat.encode(run.block.ids, run.block.mask, run.spans).items():
                    files[role](values)
                yield run

    def _contents(self, runs: Iterable[PlacedBlock]) -> ShardContents:
        fingerprint, checksums, counts = Fingerprint(), BlockChecksums(isal_zlib, self.start), Counts()
        for block, spans, trained_tokens in runs:
            fingerprint.add(block)
            checksums.add(block.ids, block.mask, spans)
            counts += Counts(documents=len(spans), tokens=len(block.ids), trained_tokens=trained_tokens)
        return ShardContents(
            start=self.start,
            slots=counts.tokens,
            first_span=self.first_span,
            spans=counts.documents,
            counts=(counts,),
            fingerprint=fingerprint.value(),
            blocks=checksums.text(),
        )


def read_shard(folder: Path, shard: ShardRecord, id_bytes: int) -> Iterator[Block]:
    def read(role: str, first: int, count: int) -> np.ndarray:
        return read_array(
            folder, shard.files[role], flat.dtype_of(role, id_bytes), first, count, check_of(role)
        )

    position = shard.start
    for first in range(shard.first_span, shard.first_span + shard.spans, SPANS_READ):
        spans = read("documents", first, min(SPANS_READ, shard.first_span + shard.spans - first))
        stops = position + np.cumsum(spans["length"], dtype=np.int64)
        if not np.array_equal(spans["start"], stops - spans["length"]):
            raise Unreadable(shard.files["documents"], "has documents that do not follow one another")
        if "starts" in shard.files:
            _match_starts(read("starts", first, len(spans)), spans, shard, first)
        for group in np.split(spans, np.flatnonzero(np.diff((stops - 1) // BLOCK_TOKENS)) + 1):
            size = int(group["length"].sum())
            group["start"] -= position
            ids = read("ids", position, size)
            mask = read("mask", position, size) if "mask" in shard.files else None
            yield with_valid_spans(Block(ids, mask, group), shard)
            position += size


def check_of(role: str) -> str:
    """The check that a fault in this kind of file fails."""
    return "mask_validity" if role in ("mask", "starts") else "token_counts"


def _match_starts(starts: np.ndarray, spans: np.ndarray, shard: ShardRecord, first: int) -> None:
    wrong = np.flatnonzero(starts != spans["start"])
    if len(wrong):
        cause = (
            "is not at the start of a conversation" if np.all(starts[1:] > starts[:-1]) else "is out of order"
        )
        raise Unreadable(shard.files["starts"], f"entry {first + wrong[0]:,} {cause}", "mask_validity")
