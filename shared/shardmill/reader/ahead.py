"""Looks at the windows to come: fetches their blocks in time, and lets go of those that are done with."""

import math
import os
from collections.abc import Sequence

import numpy as np

from shardmill.reader.contents import SetContents
from shardmill.reader.order import Streams
from shardmill.reader.pools import Pool, Validation
from shardmill.reader.schedule import Drawn
from shardmill.shard_formats.checksums import BLOCK_SLOTS
from shardmill.shard_formats.spans import SPAN

MOST_AHEAD, ROUNDED = 1 << 30, 1 << 20  # bytes
TOGETHER = 10  # blocks
SPARE = 1.5  # times the open chunks, since the next are fetched before those are done with


def ranks_here(world_size: int) -> int:
    """The ranks that share this machine's cache, as torchrun tells them."""
    told = os.environ.get("LOCAL_WORLD_SIZE", "")
    return min(world_size, max(1, int(told))) if told.isdecimal() else 1


class Ahead:
    def __init__(self, contents: SetContents, plans: Sequence[Drawn], world_size: int) -> None:
        """`plans` are one rank's windows, from now on."""
        self._contents = contents
        edges = np.concatenate([np.column_stack([p.slots, p.slots + p.lengths - 1]).ravel() for p in plans])
        blocks, steps = contents.block_of(edges), np.concatenate([plan.steps for plan in plans]).repeat(2)
        wanted, first = np.unique(blocks, return_index=True)
        last = np.sort(len(blocks) - 1 - np.unique(blocks[::-1], return_index=True)[1])
        self._done, self._done_at, self._dropped = blocks[last].tolist(), steps[last], 0
        # Blocks that lie together are fetched together, as soon as one of them is due.
        sizes, numbers = contents.block_sizes(wanted), np.arange(len(wanted))
        apart = (
            np.append(True, wanted[1:] > (wanted + sizes)[:-1]) | (sizes > BLOCK_SLOTS) | contents.inflated
        )
        opens = np.flatnonzero((numbers - np.maximum.accumulate(numbers * apart)) % TOGETHER == 0)
        due = np.repeat(np.minimum.reduceat(first, opens), np.diff(opens, append=len(wanted)))
        order = np.argsort(due, kind="stable")
        self._wanted, self._due, self._wanted_at, self._fetched = (
            wanted[order],
            due[order],
            steps[due[order]],
            0,
        )
        self._bytes = np.cumsum(sizes[order]) * np.dtype(contents.dtype).itemsize
        self._budget = min(MOST_AHEAD, (contents.files.cache_limit or 0) // 8 // ranks_here(world_size))
        contents.loaded = {
            first: contents.loaded[first] for first in contents.loaded.keys() & set(self._done)
        }

    def reach(self, step: int) -> None:
        done = int(self._done_at.searchsorted(step))
        for first in self._done[self._dropped : done]:
            self._contents.loaded.pop(first, None)
        self._dropped = done
        if self._fetched < len(self._wanted) and (now := int(self._wanted_at.searchsorted(step, "right"))):
            last = self._bytes.searchsorted(self._bytes[now - 1] + self._budget, "right") - 1
            soon = int(self._due.searchsorted(self._due[last], "right"))
            self._contents.fetch_ahead(self._wanted[self._fetched : soon])
            self._fetched = max(self._fetched, soon)


def least_cache(contents: SetContents, pools: Sequence[Pool], world_size: int) -> int:
    """The smallest cache, in bytes, with which a machine need not download the same blocks again and again."""
    lanes: dict[int, list[Pool]] = {}
    for pool in pools:
        lanes.setdefault(id(pool.shards), []).append(pool)
    total = sum(_open_bytes(contents, own[0], len(own), world_size) for own in lanes.values())
    return math.ceil(total / ROUNDED) * ROUNDED


def _open_bytes(contents: SetContents, pool: Pool, repeats: int, world_size: int) -> float:
    shards = [shard for shard in pool.shards if shard.train] or pool.shards
    if not shards:
        return 0
    slots, largest = sum(shard.slots for shard in shards), max(shards, key=lambda shard: shard.slots)
    per_slot = SPAN.itemsize * sum(shard.spans for shard in shards) / slots + ("mask" in largest.files)
    if largest.blocks:
        per_slot, unit = per_slot + np.dtype(contents.dtype).itemsize, BLOCK_SLOTS
    else:  # its files come whole
        unit = sum(shard.slots for shard in pool.shards if shard.files == largest.files)
        per_slot, slots = per_slot + contents.files.size(largest.files["ids"]) / unit, max(slots, unit)
    needed: float = slots
    if isinstance(pool, Validation):
        needed = min(slots, 2 * (unit + pool.width))
    elif isinstance(shuffle := pool.shuffle(pool.windows(pool.extent), 0, 0), Streams):
        streams = math.ceil(shuffle.count * ranks_here(world_size) / world_size)
        chunk = unit if contents.inflated else unit + int(shuffle.chunks.max()) * pool.width
        needed = min(slots, SPARE * repeats * streams * chunk)
    return 1.05 * needed * per_slot
