"""Cuts each lane of a `rows` set into shards. It holds one shard's document lengths at a time, and no token.

A corpus is what one refresh added to one lane. It starts a new shard, which the lane's leftover opens.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardmill.base.display import reasons
from shardmill.base.documents import bounds_of
from shardmill.base.errors import ShardmillError
from shardmill.lanes.account import OpenAccount
from shardmill.lanes.lane import Lane
from shardmill.lanes.parts import LanePiece
from shardmill.lanes.selection import Corpus, Selection
from shardmill.lanes.validation import ValidationDocument, runs_of
from shardmill.layouts.base import Placed, Planning, ShardNumbers
from shardmill.layouts.rows.files import Grid, RowsUnit, file_names, pad_id, unk_id
from shardmill.layouts.shards import Placement
from shardmill.recipe.sets import RowsSpec
from shardmill.release.index import Split


class SizedSlice(NamedTuple):
    """Documents of one part, in order."""

    part: LanePiece
    indexes: np.ndarray
    lengths: np.ndarray

    def between(self, start: int, stop: int | None = None) -> "SizedSlice":
        return SizedSlice(self.part, self.indexes[start:stop], self.lengths[start:stop])


class Leftover(NamedTuple):
    """The documents that reach past the last whole row."""

    held: tuple[SizedSlice, ...] = ()
    skip: int = 0  # tokens of the first that lie before that row's end
    begun: bool = False  # whether a shard holds any of those


class RowsPlanner:
    def __init__(self, name: str, spec: RowsSpec, planning: Planning, selection: Selection) -> None:
        self._name, self._spec, self._planning, self._selection = name, spec, planning, selection
        self._shards, self._accounts = 0, {lane: OpenAccount() for lane in planning.lanes}
        self._unplaced: dict[str, dict[tuple[int, int], dict[int, str]]] = {
            lane: {} for lane in planning.lanes
        }

    def plan(self) -> Placed:
        """A shard is emitted as soon as it is full, so it is written while later pieces are tokenized."""
        planning, leftovers = self._planning, defaultdict[str, Leftover](Leftover)
        numbers = ShardNumbers(planning.previous)
        for corpus in self._selection.corpora:
            lane = corpus.lane
            if corpus.batch < planning.previous.old_batches:
                self._lose(lane, leftovers.pop(lane.name, Leftover()))
            indexes = (numbers[f"{corpus.name}/{number}"] for number in itertools.count())
            leftovers[lane.name] = self._cut(lane, leftovers[lane.name], self._training(corpus), indexes)
        for name, leftover in leftovers.items():
            self._lose(planning.lanes[name], leftover)
        if not (training := self._shards):
            raise self._nothing_to_train()
        countdown, validation = itertools.count(-1, -1), self._selection.validation
        for name, picks in validation.items():
            lane = planning.lanes[name]
            self._lose(lane, self._cut(lane, Leftover(), _picked(picks), countdown))
        is_new = not any(split.awaited for split in self._selection.splits.values())
        if self._shards == training and any(validation.values()) and is_new:
            raise ShardmillError(
                f"`sets.{self._name}`: the {sum(map(len, validation.values())):,} validation documents do not fill "
                f"one row of {self._spec.seq_len:,} tokens. Raise `val_documents`."
            )
        return Placed(numbers.known, accounts=self._accounts, unplaced=self._unplaced)

    def _training(self, corpus: Corpus) -> Iterator[SizedSlice]:
        for repeat in range(corpus.lane.spec.repeat):
            for part in self._selection.training(corpus.lane.name, corpus.batch):
                indexes, table = part.kept()
                if repeat:
                    self._accounts[corpus.lane.name].repeat(table["length"])
                yield SizedSlice(part, indexes, table["length"].copy())  # a view would keep the whole table

    def _cut(
        self, lane: Lane, leftover: Leftover, stretches: Iterable[SizedSlice], indexes: Iterator[int]
    ) -> Leftover:
        """Emits one stream's shards, and counts what their short rows leave out."""
        spec, stretches = self._spec, itertools.chain(leftover.held, stretches)
        for held, skip, tokens in _shardfuls(stretches, leftover.skip, spec.shard_slots):
            if tokens < spec.seq_len:
                return Leftover(tuple(held), skip, leftover.begun)
            grid = self._grid(tokens // spec.seq_len, skip, leftover.begun, index := next(indexes))
            bounds = bounds_of(np.concatenate([each.lengths for each in held])) - skip
            ended = int(np.searchsorted(bounds, grid.slots, "right")) - 1
            skip = grid.slots - int(bounds[ended])  # of a document that goes on, and is counted where it ends
            self._emit(lane, _between(held, 0, ended + bool(skip)), grid, index)
            starts, stops = grid.holes()
            inside = np.searchsorted(bounds, stops, "right") - 1 - np.searchsorted(bounds, starts)
            # The tokens of a document that is lost whole stay in the account, among those cut.
            self._accounts[lane.name].drop_counted(int(inside.clip(0).sum()), 0, "short_row")
            self._accounts[lane.name].cut["short_row"] += int((stops - starts).sum())
            hidden = ((stops == grid.slots) & (starts <= bounds[ended])).any()
            leftover = Leftover(tuple(_between(held, ended, len(bounds))), skip, bool(skip and not hidden))
        return leftover

    def _lose(self, lane: Lane, leftover: Leftover) -> None:
        account, held = self._accounts[lane.name], leftover.held
        for part, indexes, _ in held:
            own = self._unplaced[lane.name].setdefault((part.file, part.piece), {})
            own |= dict.fromkeys(indexes.tolist(), "partial_row")
        account.cut["partial_row"] += sum(int(each.lengths.sum()) for each in held) - leftover.skip
        account.drop_counted(sum(len(each.lengths) for each in held) - leftover.begun, 0, "partial_row")

    def _grid(self, rows: int, skip: int, begun: bool, index: int) -> Grid:
        if index < 0 or not self._spec.short_rows:
            return Grid(rows, self._spec.seq_len, skip, begun)
        return Grid(
            rows, self._spec.seq_len, skip, begun, self._spec.short_rows, self._planning.recipe.seed, index
        )

    def _emit(self, lane: Lane, held: list[SizedSlice], grid: Grid, index: int) -> None:
        planning = self._planning
        runs = tuple(each.part.run(each.indexes) for each in held)
        unit = RowsUnit(runs, grid, pad_id(planning.tokenizer) or 0, unk_id(planning.tokenizer))
        split: Split = "train" if index >= 0 else "validation"
        planning.emit(unit, Placement(file_names(self._spec, index), (lane.name,), ((index, split),)))
        self._shards += 1

    def _nothing_to_train(self) -> ShardmillError:
        dropped = sum((lane.account.dropped for lane in self._planning.lanes.values()), Counter[str]())
        dropped += sum((account.dropped for account in self._accounts.values()), Counter[str]())
        return ShardmillError(
            f"`sets.{self._name}`: no lane fills one training row of {self._spec.seq_len:,} tokens. Add data, "
            f"or lower `seq_len` or `val_documents`.{f' Dropped: {reasons(dropped)}.' if dropped else ''}"
        )


def _picked(picks: list[ValidationDocument]) -> Iterator[SizedSlice]:
    remaining = iter(picks)
    for run in runs_of(picks):
        own = list(itertools.islice(remaining, sum(stop - start for start, stop in run.spans)))
        yield SizedSlice(own[0].part, *np.array([(pick.document, pick.length) for pick in own]).T)


def _shardfuls(
    stretches: Iterable[SizedSlice], skip: int, size: int
) -> Iterator[tuple[list[SizedSlice], int, int]]:
    """Yields each shard's documents, how many tokens of the first one come before it, and its tokens."""
    held, tokens = list[SizedSlice](), -skip
    for stretch in stretches:
        if not len(stretch.indexes):
            continue
        ends, at = tokens + np.cumsum(stretch.lengths, dtype=np.int64), 0
        for edge in range(size, int(ends[-1]) + 1, size):
            last = int(np.searchsorted(ends, edge))
            yield [*held, stretch.between(at, last + 1)], skip, size
            over = int(ends[last]) - edge
            held, at, skip = ([], last, int(stretch.lengths[last]) - over) if over else ([], last + 1, 0)
        tokens = int(ends[-1]) % size
        if tokens:
            held.append(stretch.between(at))
    if tokens:
        yield held, skip, tokens


def _between(held: list[SizedSlice], start: int, stop: int) -> list[SizedSlice]:
    before = itertools.accumulate((len(each.indexes) for each in held), initial=0)
    return [
        each.between(max(start - at, 0), stop - at)
        for each, at in zip(held, before, strict=False)
        if start - len(each.indexes) < at < stop
    ]
