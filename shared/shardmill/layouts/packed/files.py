"""Writes one shard from its plan, and reads one back. Each costs 5 bytes of memory a slot."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from shardmill.base.digests import digest
from shardmill.base.documents import bounds_of
from shardmill.base.shuffling import permutation, scramble
from shardmill.base.store import Store
from shardmill.layouts.packed.bins import NO_FRAGMENTS, SPLIT, count_rows
from shardmill.layouts.packed.items import document_numbers
from shardmill.layouts.packed.tasks import array_digest
from shardmill.layouts.shards import Block, Unit, Unreadable, read_file, whole_block, write_block
from shardmill.recipe.sets import MOST_SLOTS
from shardmill.release.index import ShardContents, ShardRecord
from shardmill.shard_formats import packed
from shardmill.shard_formats.packed import file_names  # noqa: F401
from shardmill.shard_formats.spans import CONTINUED, SPAN, UNFINISHED

VERSION = 1
SHORT_SPAN = 64  # below this mean length, indexing each token is faster than slicing each span


@dataclass(frozen=True, eq=False)
class ShardUnit(Unit):
    width: int
    dtype: str
    pad: int
    lanes: int
    pieces: dict[tuple[int, int], tuple[str, int, int]]  # an item's lane and part -> key, file and piece
    items: np.ndarray
    rows: np.ndarray  # each item's
    fragments: np.ndarray
    row_seed: int | None  # None where the rows are in their order already
    span_seed: int

    @cached_property
    def key(self) -> str:
        plan = map(array_digest, (self.items, self.rows, self.fragments))
        shape = [self.width, self.dtype, self.pad, self.lanes, self.row_seed, self.span_seed]
        return digest("packed", VERSION, shape, list(self.pieces.items()), *plan)

    def sources(self) -> list[list[tuple[int, int, int]]]:
        return [[(lane, file, piece) for (lane, _), (_, file, piece) in self.pieces.items()]]

    def write(self, store: Store, folder: Path) -> list[ShardContents]:
        items, starts = self._placed()
        shape = int(starts[-1]) // self.width + 1, self.width
        slots, spans = shape[0] * shape[1], np.zeros(len(items), SPAN)
        spans["start"] = starts
        for name in ("length", "lane", "flags"):
            spans[name] = items[name]
        ids, mask = np.full(slots, self.pad, packed.ID_TYPES[self.dtype]), np.zeros(slots, np.uint8)
        for own in _by_part(items):
            key, file, piece = self.pieces[int(items["lane"][own[0]]), int(items["part"][own[0]])]
            documents, indexes = store.documents(key), items["document"][own]
            spans["file"][own], spans["piece"][own] = file, piece
            spans["row"][own] = documents.table["row"][indexes]
            firsts = documents.bounds[indexes] + items["offset"][own]
            for target, source in _ranges(starts[own], firsts, items["length"][own].astype(np.int64)):
                ids[target] = documents.ids[source]
                mask[target] = 1 if documents.mask is None else documents.mask[source]
        mask[starts] = 0  # or the span before would be trained to predict it
        del items, starts
        chunks = packed.encode(ids.reshape(shape), mask.reshape(shape), isal_zlib)
        return [write_block(folder, Block(ids, mask, spans), chunks, self.lanes)]

    def _placed(self) -> tuple[np.ndarray, np.ndarray]:
        """The spans in order, and their starts. Within a row the order is seeded, and padding comes last."""
        items, rows = self.items, self.rows.astype(np.int64)
        if self.row_seed is not None:
            items, rows = shuffled_rows(items, rows, self.row_seed, self.fragments)
        order = np.argsort(scramble(self.span_seed, np.arange(len(items))))
        order = order[np.argsort(rows[order], kind="stable")]
        items, rows = items.take(order), rows[order]
        before = bounds_of(items["length"])[:-1]
        return items, rows * self.width + before - before[np.searchsorted(rows, rows)]


def shuffled_rows(
    items: np.ndarray, rows: np.ndarray, seed: int, fragments: np.ndarray = NO_FRAGMENTS
) -> tuple[np.ndarray, np.ndarray]:
    """Puts the rows in seeded order, and deals each text out to its places in that order.

    Returns the spans, as items, and their rows.
    """
    whole = np.flatnonzero(rows != SPLIT)
    sources, rows = np.r_[whole, fragments["item"]], np.r_[rows[whole], fragments["row"]]
    lengths = np.r_[items["length"][whole], fragments["length"]]
    numbers = document_numbers(items)
    rows = permutation(seed, count_rows(rows))[rows]
    order = np.argsort(numbers[sources] << 32 | rows, kind="stable")
    owners, rows = numbers[sources][order], rows[order]
    # What one text has in one row becomes one span.
    firsts = np.flatnonzero((np.diff(owners, prepend=-1) != 0) | (np.diff(rows, prepend=-1) != 0))
    owners, lengths = owners[firsts], np.add.reduceat(lengths[order], firsts)
    spans, before = items.take(np.searchsorted(numbers, owners)), bounds_of(lengths)[:-1]
    offsets = spans["offset"] + before - before[np.searchsorted(owners, owners)]
    spans["offset"], spans["length"] = offsets, lengths
    spans["flags"] = CONTINUED * (offsets > 0) + UNFINISHED * (offsets + lengths < spans["whole"])
    return spans, rows[firsts]


def _by_part(items: np.ndarray) -> list[np.ndarray]:
    names = items["lane"].astype(np.int64) << 32 | items["part"]
    order = np.argsort(names, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(names[order])) + 1)


def _ranges(starts: np.ndarray, firsts: np.ndarray, lengths: np.ndarray) -> Iterator[tuple[Any, Any]]:
    """Indexes that copy each span from its first token in a piece to its start in the shard."""
    if lengths.mean() < SHORT_SPAN:
        within = np.arange(lengths.sum()) - np.repeat(bounds_of(lengths)[:-1], lengths)
        yield np.repeat(starts, lengths) + within, np.repeat(firsts, lengths) + within
    else:
        for start, first, length in zip(starts.tolist(), firsts.tolist(), lengths.tolist(), strict=True):
            yield slice(start, start + length), slice(first, first + length)


def read_shard(folder: Path, shard: ShardRecord, width: int, dtype: str) -> Block:
    file, shape = shard.files["ids"], (shard.slots // width, width)
    if shard.slots > MOST_SLOTS:
        raise Unreadable(file, f"is listed with more than the {MOST_SLOTS:,} slots that a shard can hold")
    ids, mask = read_file(
        folder, file, lambda data: packed.decode(data, shape, packed.ID_TYPES[dtype], quickly=True)
    )
    return whole_block(folder, shard, ids, mask)
