"""Readers' states of formats 1 and 2, and the order that their runs had.

That order shuffled all of a pool's windows together, and gave each rank its own stretch of a `packed` set. A run
keeps it while nothing changes. After any change, each pool finishes its epoch in it, and then takes today's.
"""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.reader.files import digest_of
from shardmill.reader.layouts import StoredSet
from shardmill.reader.order import Gain, Grid, Rest, Shuffle
from shardmill.reader.phases import Cursor, Phase, Share
from shardmill.reader.pools import CompressedRows, Pool, Validation
from shardmill.reader.sampling import below, keys_of, locate, permuted
from shardmill.shard_formats.release import LOCK_FILE

FORMATS = (1, 2)
# A phase's `earlier`. The second says that its refresh packed the last shard anew.
PLAIN, REPACKED = "plain", "repacked"


def history_of(state: Mapping[str, Any], contents: StoredSet, pools: Sequence[Pool]) -> list[Any]:
    """Its phases and its marks. Format 1 has one phase, with the set's own weights, and one digest for its data."""
    validating = isinstance(pools[0], Validation)
    if state["format"] == 2:
        saved, marks = json.loads(state["history"])
        phases = [Phase(*each)._replace(shares=tuple(Share(*s) for s in each[6])) for each in saved]
    elif state["data"] == contents.digest:
        if not validating:
            pools = contents.training(state["seq_len"], state["shift"], None)
        shares = tuple(Share(pool.name, pool.weight, pool.extent) for pool in pools)
        phases = [Phase(0, 0, 0, state["batch_size"], state["world_size"], state["seed"], shares)]
        marks = {pool.name: [pool.kind, *pool.mark()] for pool in pools}
    else:
        raise ShardmillError(
            "The state was saved from another release or set, whose batches differ. It is from an earlier "
            "Shardmill, so it fits only that one: load it there and save it again, or pass `start_step` to go on "
            "with this one."
        )
    if validating:  # its order has not changed
        return [[phases[-1]._replace(skipped=phases[-1].draw)], marks]
    for number, phase in enumerate(phases):
        repacked = number and _repacked(pools[0], phases[number - 1].shares[0].extent, phase.shares[0].extent)
        phases[number] = phase._replace(earlier=REPACKED if repacked else PLAIN)
    return [phases, marks]


def _repacked(pool: Pool, extent: Any, later: Any) -> bool:
    if not isinstance(pool, CompressedRows) or later[0] > len(pool.prints):
        return False
    return extent[2] != (later[2] if later[0] == extent[0] else pool.prints[extent[0] - 1])


def with_sizes(phases: list[Phase], pools: Sequence[Pool]) -> list[Phase]:
    """Such a state did not count epochs. `pools` are as they were when it was saved."""
    named, last = {pool.name: pool for pool in pools}, phases[-1]
    sizes = [named[s.pool].windows(s.extent).size if s.pool in named else 1 for s in last.shares]
    begun = next(phase.origin for phase in phases if phase.stage == last.stage)
    done, into = divmod(last.origin - begun, sum(sizes))
    shares = tuple(share._replace(size=size) for share, size in zip(last.shares, sizes, strict=True))
    return [*phases[:-1], last._replace(shares=shares, done=done, into=into)]


def outline_of(pool: Pool, mark: list[Any], extent: Any, continues: bool) -> dict[str, Any] | None:
    """Such a state knows no documents, so the one rewrite that it survives is that of a last `packed` shard."""
    if continues:
        return {"exact": False}
    if not isinstance(pool, CompressedRows) or mark[0] != pool.kind or not pool.keeps_finished(mark[1:]):
        return None
    count, files, inputs = mark[1], mark[4], mark[5]
    if count == 1:  # with no finished shard to know the set by, its lock must have only gained files
        locked = pool.contents.locked_files().values() if pool.contents.files.noted(LOCK_FILE) else []
        now = sorted([file["id"], file["start"], file["size"]] for _, file in locked)
        if not 0 < files < len(now) or digest_of(now[:files]) != inputs:
            return None
    warnings.warn(
        "A refresh packed the set's last shard anew, and a state from an earlier Shardmill does not say which "
        "documents that held. Those that this epoch has had will come once more.",
        stacklevel=2,
    )
    rows = [[each, 1] for each in [*pool.rows[: count - 1].tolist(), extent[1]]]
    return {"exact": False, "rows": rows, "unknown_from": int(pool.rows[: count - 1].sum()) * pool.width}


@dataclass(frozen=True)
class ByShard(Shuffle):
    """Shuffles the shards, and the rows within each."""

    shards: np.ndarray  # their numbers
    rows: np.ndarray

    def numbers(self, epochs: np.ndarray, places: np.ndarray) -> np.ndarray:
        distinct, nth = np.unique(epochs, return_inverse=True)
        order = np.argsort(keys_of(self.seed, self.shards, distinct[:, None])).ravel()
        found, rows = locate(self.rows[order], nth * self.windows.size + places)
        return (np.cumsum(self.rows) - self.rows)[order[found]] + self._within(order[found], epochs, rows)

    def places(self, epoch: int, numbers: np.ndarray) -> np.ndarray:
        (shards, rows), epochs = locate(self.rows, numbers), np.array([epoch])
        order = np.argsort(keys_of(self.seed, self.shards, epochs))
        before = (np.cumsum(self.rows[order]) - self.rows[order])[np.argsort(order)]
        return before[shards] + self._within(shards, epochs, rows, inverse=True)

    def _within(
        self, shards: np.ndarray, epochs: np.ndarray, rows: np.ndarray, inverse: bool = False
    ) -> np.ndarray:
        return permuted(keys_of(self.seed + 1, self.shards[shards], epochs), rows, self.rows[shards], inverse)


class EarlierCursor(Cursor):
    @property
    def stretches(self) -> int:
        return self.phase.world_size if isinstance(self.pool, CompressedRows) else 1

    def shuffled(self, since: Any, rest: Rest | None) -> Shuffle:
        pool, width = self.pool, self.pool.width
        seed, lane = self.phase.seed, self.lane if pool.name else None
        if rest:
            seed, lane = rest.shuffle.seed, rest.shuffle.lane
        if not isinstance(pool, CompressedRows):
            return Shuffle(pool.windows(self.extent, since, rest.offset if rest else None), width, seed, lane)
        first = since[0] - (self.phase.earlier == REPACKED) if since else 0
        rows = np.append(pool.rows[: self.extent[0] - 1], self.extent[1])[first:]
        grid = Grid(int(rows.sum()), width, width, int(pool.rows[:first].sum()) * width)
        return ByShard(grid, width, seed, None, pool.numbers[0] + first + np.arange(len(rows)), rows)

    def gain(self, rest: Rest) -> Gain:
        kept, added = rest.left, self.shuffled(rest.extent, rest)
        if isinstance(self.pool, CompressedRows):  # the new rows follow the others
            start = int(added.windows.bounds(np.array(0))[0])
            gone = rest.find(start, 1 << 60) if self.phase.earlier == REPACKED else np.zeros(0, np.int64)
            return Gain(kept.without(gone, gone + 1), added, _as_they_are)
        keys = keys_of(len(rest.gains), rest.shuffle.keys(np.array([rest.epoch])))
        return Gain(kept, added, _Together(keys, kept.size + added.windows.size))


def _as_they_are(places: np.ndarray, inverse: bool) -> np.ndarray:
    return places


@dataclass(frozen=True)
class _Together:
    keys: np.ndarray
    size: int

    def __call__(self, places: np.ndarray, inverse: bool) -> np.ndarray:
        return permuted(self.keys, places, self.size, inverse)


def ranks_of(phase: Phase, draws: np.ndarray) -> np.ndarray:
    """The ranks took the draws in turn. In a `flat` set, each turn began with a random rank."""
    turns, ranks = np.divmod(draws - phase.draw, phase.world_size)
    if phase.shares[0].pool:
        ranks = (ranks - below(keys_of(phase.seed + 1, turns), phase.world_size)) % phase.world_size
    return ranks
