"""Writes a shard a piece at a time, in its lane's files or in its own, and reads it back a block at a time."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from shardmill.base.digests import digest
from shardmill.base.store import Store
from shardmill.lanes.parts import PieceSlice
from shardmill.layouts.shards import SPAN, Block, Fingerprint, Output, Unit, Unreadable, read_array
from shardmill.reader.checksums import BlockChecksums
from shardmill.release.index import Counts, ShardContents, ShardRecord

VERSION = 2
BLOCK_TOKENS = 1 << 18
SPANS_READ = 1 << 16
ITEM_BYTES = {"mask": 1, "starts": 8, "documents": SPAN.itemsize}
PER_TOKEN = ("ids", "mask")  # the other files have an item for each document


def file_names(stem: str, masked: bool, id_bytes: int) -> dict[str, str]:
    names = {"ids": f"{stem}.u{8 * id_bytes}", "documents": f"documents/{stem}.spans"}
    return names | {"mask": f"{stem}.mask.u8", "starts": f"{stem}.starts.u64"} if masked else names


@dataclass(frozen=True)
class ShardUnit(Unit):
    runs: tuple[PieceSlice, ...]
    masked: bool
    id_bytes: int
    start: int = 0  # the tokens and the documents that come before it in its files
    first_span: int = 0

    @cached_property
    def key(self) -> str:
        shape = [self.masked, self.id_bytes, self.start, self.first_span]
        return digest("flat", VERSION, shape, list(map(tuple, self.runs)))

    def sources(self) -> list[list[tuple[int, int, int]]]:
        return [[(0, run.file, run.piece) for run in self.runs]]

    def write(self, store: Store, output: Output) -> list[ShardContents]:
        fingerprint, counts, sizes = Fingerprint(), Counts(), ITEM_BYTES | {"ids": self.id_bytes}
        sums = BlockChecksums(self.start)
        with contextlib.ExitStack() as stack:
            sinks = {
                role: stack.enter_context(
                    output.open(role, sizes[role] * (self.start if role in PER_TOKEN else self.first_span))
                )
                for role in file_names("", self.masked, self.id_bytes)
            }
            for run in self.runs:
                documents = run.documents(store)
                table, spans = documents.table, np.zeros(len(documents.table), SPAN)
                spans["start"], spans["file"], spans["piece"] = documents.bounds[:-1], run.file, run.piece
                spans["length"], spans["row"] = table["length"], table["row"]
                block = Block(documents.ids.astype(f"<u{self.id_bytes}", copy=False), documents.mask, spans)
                fingerprint.add(block)
                spans["start"] += self.start + counts.tokens
                sums.add(block.ids, block.mask, spans)
                values = {"ids": block.ids, "mask": block.mask, "starts": spans["start"], "documents": spans}
                for role, sink in sinks.items():
                    sink.write(np.asarray(values[role]))
                counts += Counts(
                    documents=len(spans), tokens=len(block.ids), trained_tokens=int(table["trained"].sum())
                )
        return [
            ShardContents(
                start=self.start,
                slots=counts.tokens,
                first_span=self.first_span,
                spans=counts.documents,
                counts=(counts,),
                fingerprint=fingerprint.value(),
                blocks=sums.text(),
            )
        ]


@dataclass(frozen=True)
class LaneUnit(Unit):
    shards: tuple[ShardUnit, ...]

    @cached_property
    def key(self) -> str:
        return digest("flat lane", [shard.key for shard in self.shards])

    @property
    def parts(self) -> tuple[ShardUnit, ...]:
        return self.shards

    def sources(self) -> list[list[tuple[int, int, int]]]:
        return [shard.sources()[0] for shard in self.shards]

    def only(self, position: int) -> ShardUnit:
        return replace(self.shards[position], start=0, first_span=0)

    def write(self, store: Store, output: Output) -> list[ShardContents]:
        return [contents for shard in self.shards for contents in shard.write(store, output)]


def read_shard(folder: Path, shard: ShardRecord, id_bytes: int) -> Iterator[Block]:
    files, position = shard.files, shard.start
    for first in range(shard.first_span, shard.first_span + shard.spans, SPANS_READ):
        count = min(SPANS_READ, shard.first_span + shard.spans - first)
        spans = read_array(folder, files["documents"], SPAN, first, count, "token_counts")
        stops = position + np.cumsum(spans["length"], dtype=np.int64)
        if not np.array_equal(spans["start"], stops - spans["length"]):
            raise Unreadable(files["documents"], "has documents that do not follow one another")
        if "starts" in files:
            _match_starts(
                read_array(folder, files["starts"], "<u8", first, count, "mask_validity"), spans, shard, first
            )
        cuts = np.flatnonzero(np.diff((stops - 1) // BLOCK_TOKENS)) + 1
        for group in np.split(spans, cuts):
            size = int(group["length"].sum())
            group["start"] -= position
            ids = read_array(folder, files["ids"], f"<u{id_bytes}", position, size, "token_counts")
            mask = (
                read_array(folder, files["mask"], "u1", position, size, "mask_validity")
                if "mask" in files
                else None
            )
            position += size
            yield Block(ids, mask, group)


def _match_starts(starts: np.ndarray, spans: np.ndarray, shard: ShardRecord, first: int) -> None:
    wrong = np.flatnonzero(starts != spans["start"])
    if len(wrong):
        cause = (
            "is not at the start of a conversation" if np.all(starts[1:] > starts[:-1]) else "is out of order"
        )
        raise Unreadable(shard.files["starts"], f"entry {first + wrong[0]:,} {cause}", "mask_validity")
