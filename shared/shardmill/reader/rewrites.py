"""Goes on with an epoch in a pool whose documents have moved: after a removal, or a new last `packed` shard.

A state holds an outline of each pool, which names the record of each span. The outline and the phases tell which
tokens of each record the epoch has read, and so which slots of the new release count as read. The rest of the epoch
is the new windows that hold any unread slot, and only those slots are trained.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.base.numbers import natural
from shardmill.reader.order import ChosenWindows, Rest
from shardmill.reader.phases import Phase, PoolPosition
from shardmill.reader.pools import ChatLane, CompressedRows, Pool
from shardmill.reader.sampling import Ranges, as_text, from_text, keys_of
from shardmill.shard_formats.spans import SPAN

OUTLINED = 1 << 20  # the spans of a set, up to which a state holds them all. Each takes 2 to 5 bytes
AT_ONCE = 1 << 21  # windows
RECORD_SLOTS = 1 << 36


def outline_of(pool: Pool) -> dict[str, Any]:
    """Past `OUTLINED` spans, a `packed` set keeps only those of its last shard, and other sets keep none."""
    outline = pool.outline() | {"removed": pool.contents.removed}
    if sum(shard.spans for shard in pool.contents.shards if shard.train) <= OUTLINED:
        first = 0
    elif isinstance(pool, CompressedRows):
        first = len(pool.shards) - 1
    else:
        return outline
    if not any(shard.train and shard.spans for shard in pool.shards):
        return outline
    spans = _spans(pool, first)
    spans["start"][1:] -= spans["start"][:-1] + spans["length"][:-1]
    return outline | {"first": first, "spans": as_text(spans)}


def _spans(pool: Pool, first: int) -> np.ndarray:
    """The spans of the training shards from `first` on. `start` is in the pool's line, and `lane` a name's hash."""
    shards = [shard for shard in pool.shards if shard.train]
    at, found = sum(shard.slots for shard in shards[:first]), [np.zeros(0, SPAN)]
    for shard, spans in zip(
        shards[first:], pool.contents.entries(shards[first:], "documents", SPAN), strict=True
    ):
        found.append(spans := spans.copy())
        spans["start"] = spans["start"].astype(np.int64) + (at - shard.start)
        names = [0 if pool.name else zlib.crc32(lane.encode()) % (1 << 16) for lane in shard.lanes]
        spans["lane"], at = np.array(names)[spans["lane"]], at + shard.slots
    return np.concatenate(found)


class Rewrite:
    """How a pool that was as `outline` says became `pool`. Unless it is `known`, no epoch can go on."""

    def __init__(self, pool: Pool, outline: Mapping[str, Any], mark: list[Any], continues: bool) -> None:
        self.pool, self._moves, starts = pool, None, None
        self._unknown_from = outline.get("unknown_from")
        whole = outline.get("first") == 0
        last = "spans" in outline and isinstance(pool, CompressedRows) and pool.keeps_finished(mark)
        if continues or self._unknown_from is not None:
            self.known = True
        elif whole or last:
            old = from_text(outline["spans"], SPAN).copy()
            old["start"] = np.cumsum(old["start"] + old["length"]) - old["length"]
            self._moves = _Moves(old, _spans(pool, natural(outline["first"])))
            self.known = self._moves.same_records
            if isinstance(pool, ChatLane):
                starts = old["start"].astype(np.int64)
                starts = np.append(starts[starts < mark[0]], mark[0])
        else:  # too large to follow each record, so the epoch keeps its slots
            self.known = pool.contents.removed > outline["removed"] and not isinstance(pool, ChatLane)
        self.earlier = pool.as_it_was(outline, starts)

    def carried(self, place: PoolPosition) -> list[Any]:
        """What `place_of` needs, in plain JSON values."""
        if not (rest := place.rest):
            return [place.epoch]
        read = self._read(rest)
        if self._unknown_from is not None:
            read -= Ranges.whole(1 << 62, self._unknown_from)
        if self._moves:
            read = self._moves.carry(read, sum(shard.slots for shard in self.pool.shards if shard.train))
        windows, left = self.pool.windows(self.pool.extent, None, rest.offset), Ranges.whole(0)
        for first in range(0, windows.size, AT_ONCE):
            numbers = np.arange(first, min(windows.size, first + AT_ONCE))
            starts, stops = self.pool.own(bounds := windows.bounds(numbers))
            starts = np.maximum(starts, bounds[0] + self.pool.shift)
            numbers = numbers[read.below(stops) - read.below(starts) < stops - starts]
            left |= Ranges(numbers, numbers + 1)
        return [place.epoch, rest.offset, read.text(), left.text()]

    def _read(self, rest: Rest) -> Ranges:
        """In the earlier line."""
        pool, unread = self.earlier, Ranges.whole(0)
        for first in range(0, rest.left.size, AT_ONCE):
            unread |= Ranges(*pool.own(rest.at(np.arange(first, min(rest.left.size, first + AT_ONCE)))[:2]))
        windows = pool.windows(rest.extent, None, rest.offset)
        end = int(pool.own(windows.bounds(np.array([windows.size - 1])))[1, 0])
        return Ranges.whole(end) - unread | (rest.read or Ranges.whole(0))


def place_of(pool: Pool, phase: Phase, lane: int) -> PoolPosition:
    """Where a phase begins in a pool that was rewritten before it."""
    share = phase.shares[lane]
    epoch, *more = share.carried or []
    if not more:
        return PoolPosition(None, natural(epoch))
    offset, read, left = more
    windows = ChosenWindows(pool.windows(share.extent, None, natural(offset)), Ranges.parse(left))
    shuffle = pool.shuffle(windows, phase.seed, lane)
    rest = Rest(
        shuffle, natural(epoch - 1), share.extent, offset, Ranges.whole(windows.size), (), Ranges.parse(read)
    )
    return PoolPosition(rest, epoch)


class _Moves:
    """Where the tokens of each record were, and where they are."""

    def __init__(self, old: np.ndarray, new: np.ndarray) -> None:
        both = np.concatenate([old, new])
        keys = keys_of(0, *(both[name] for name in ("lane", "file", "piece", "row")))
        records = np.split(np.unique(keys, return_inverse=True)[1], [len(old)])
        self.same_records = _agree(old, new, *records)
        # The spans before the first difference have not moved.
        count = min(len(old), len(new))
        same = int(np.argmax(np.append(old[:count] != new[:count], True)))
        self._unmoved = (
            int(old["start"][same - 1] + old["length"][same - 1]) if same else int(old["start"][0])
        )
        self._old, self._new = (
            _by_record(s[same:], r[same:]) for s, r in zip((old, new), records, strict=True)
        )

    def carry(self, read: Ranges, slots: int) -> Ranges:
        """The new slots of what was read. Padding counts as read."""
        (old, old_at, old_lengths), (new, new_at, new_lengths) = self._old, self._new
        moved = _moved(_moved(read, old, old_at, old_lengths), new_at, new, new_lengths)
        padding = Ranges.whole(slots, self._unmoved) - Ranges(new, new + new_lengths)
        return read - Ranges.whole(1 << 62, self._unmoved) | moved | padding


def _agree(old: np.ndarray, new: np.ndarray, old_records: np.ndarray, new_records: np.ndarray) -> bool:
    """Whether the records that both have are as long in both. After an edit, a line number is another record's."""
    count, sides = len(old) + len(new), ((old, old_records), (new, new_records))
    totals = [np.bincount(records, spans["length"], count) for spans, records in sides]
    cut = [np.bincount(records, spans["flags"], count) > 0 for spans, records in sides]
    lengths = [(records << 32 | spans["length"])[spans["flags"] == 0] for spans, records in sides]
    common, alike = (totals[0] > 0) & (totals[1] > 0), totals[0] == totals[1]
    alike[np.intersect1d(lengths[0], lengths[1]) >> 32] = True
    edited = common & ~alike & ~cut[0] & ~cut[1]
    return bool(common.any() and not edited.any() and 2 * (common & alike).sum() >= common.sum())


def _by_record(spans: np.ndarray, records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each span's start, its start in a line that has each record's spans end to end, and its length.

    The parts of a conversation may be packed in any order, so they go by length.
    """
    lengths = spans["length"].astype(np.int64)
    order = np.lexsort([lengths * (spans["flags"] == 0), records])
    records, lengths = records[order], lengths[order]
    before = np.cumsum(lengths) - lengths
    places = records * RECORD_SLOTS + before - before[np.searchsorted(records, records)]
    return spans["start"][order].astype(np.int64), places, lengths


def _moved(ranges: Ranges, starts: np.ndarray, targets: np.ndarray, lengths: np.ndarray) -> Ranges:
    """What lies in `ranges` of some spans, once each span is moved from its start to its target."""
    order = np.argsort(starts)
    starts, targets, spans = starts[order], targets[order], Ranges(starts, starts + lengths)
    edges = np.unique(np.concatenate([ranges.starts, ranges.stops, starts, spans.stops]))
    kept = ranges.has(edges[:-1]) & spans.has(edges[:-1])
    firsts, stops = edges[:-1][kept], edges[1:][kept]
    distances = (targets - starts)[np.searchsorted(starts, firsts, "right") - 1]
    return Ranges(firsts + distances, stops + distances)
