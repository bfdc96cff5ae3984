"""Cuts each lane of a `rows` set into shards. It holds one shard's document lengths at a time, and no token.

A corpus is what one refresh added to one lane. It starts a new shard, which opens with the documents that reached
past the lane's last whole row.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from shardmill.base.display import reasons
from shardmill.base.errors import ShardmillError
from shardmill.lanes.account import OpenAccount
from shardmill.lanes.parts import LanePiece, PieceSlice
from shardmill.lanes.selection import Corpus, Selection
from shardmill.lanes.validation import ValidationDocument, grouped
from shardmill.layouts.base import Placed, Planning, ShardNumbers
from shardmill.layouts.rows.files import RowsUnit, file_names, pad_id, unk_id
from shardmill.layouts.rows.placement import RowGrid
from shardmill.layouts.shards import Placement
from shardmill.recipe.sets import RowsSpec
from shardmill.release.index import Split

Held = tuple[LanePiece, np.ndarray, np.ndarray]  # a piece, and the indexes and lengths of some in it
Cut = tuple[RowGrid, tuple[PieceSlice, ...], int]  # with the documents that cover it, and its index


class LaneStream:
    """A lane's documents end to end. It holds those that are not yet wholly in a shard."""

    def __init__(self, spec: RowsSpec, seed: int) -> None:
        self.account, self.unplaced = OpenAccount(), dict[tuple[int, int], dict[int, str]]()
        self._spec, self._seed, self._held = spec, seed, list[Held]()
        self._tokens, self._skip, self._begun = 0, 0, False  # the last two are as in `RowGrid`

    def shards(self, documents: Iterable[Held], indexes: Iterator[int]) -> Iterator[Cut]:
        """Gives each shard as soon as it is full, and at the end one of the whole rows that are left."""
        for piece, own, lengths in documents:
            if len(own):
                self._held.append((piece, own, lengths))
                self._tokens += int(lengths.sum(dtype=np.int64))
            while self._tokens >= self._spec.shard_slots:
                yield self._shard(self._spec.rows_per_shard, next(indexes))
        if self._tokens >= self._spec.seq_len:
            yield self._shard(self._tokens // self._spec.seq_len, next(indexes))

    def end(self) -> None:
        """Leaves out the partial row."""
        for piece, own, _ in self._held:
            unplaced = self.unplaced.setdefault((piece.file, piece.piece), {})
            unplaced |= dict.fromkeys(own.tolist(), "partial_row")
        self.account.cut["partial_row"] += self._tokens
        self.account.drop_counted(sum(len(own) for _, own, _ in self._held) - self._begun, 0, "partial_row")
        self._held, self._tokens, self._skip, self._begun = [], 0, 0, False

    def _shard(self, rows: int, index: int) -> Cut:
        grid = RowGrid(rows, self._spec.seq_len, self._skip, self._begun)
        if index >= 0 and self._spec.short_rows:
            grid = replace(grid, short_rows=self._spec.short_rows, seed=self._seed, index=index)
        # No document is empty, so a shard has at most one for each slot.
        taken = grid.take(np.concatenate([lengths[: grid.slots] for *_, lengths in self._held]))
        covering = _split(self._held, taken.ended + bool(taken.skip))[0]
        self._held, self._skip, self._begun = _split(self._held, taken.ended)[1], taken.skip, taken.begun
        self._tokens -= grid.slots
        # The tokens of a document that is lost whole stay in the account, among those cut.
        self.account.drop_counted(taken.lost_documents, 0, "short_row")
        self.account.cut["short_row"] += taken.lost_tokens
        return grid, tuple(piece.run(own) for piece, own, _ in covering), index


def _split(held: list[Held], count: int) -> tuple[list[Held], list[Held]]:
    """The first `count` documents, and the others."""
    first, rest = [], []
    for piece, own, lengths in held:
        if count > 0:
            first.append((piece, own[:count], lengths[:count]))
        if count < len(own):
            rest.append((piece, own[count:], lengths[count:]))
        count = max(0, count - len(own))
    return first, rest


def plan_rows(name: str, spec: RowsSpec, planning: Planning, selection: Selection) -> Placed:
    """A shard is emitted as soon as it is full, so it is written while later pieces are tokenized."""
    streams = {lane: LaneStream(spec, planning.recipe.seed) for lane in planning.lanes}
    numbers, emitted = ShardNumbers(planning.previous), Counter[str]()

    def emit(lane: str, documents: Iterable[Held], indexes: Iterator[int]) -> None:
        for grid, runs, index in streams[lane].shards(documents, indexes):
            split: Split = "train" if index >= 0 else "validation"
            unit = RowsUnit(runs, grid, pad_id(planning.tokenizer) or 0, unk_id(planning.tokenizer))
            planning.emit(unit, Placement(file_names(spec, index), (lane,), ((index, split),)))
            emitted[split] += 1

    for corpus in selection.corpora:
        stream = streams[corpus.lane.name]
        if corpus.name in planning.previous.standalone:
            stream.end()
        indexes = (numbers[f"{corpus.name}/{number}"] for number in itertools.count())
        emit(corpus.lane.name, _training(corpus, selection, stream.account), indexes)
    for stream in streams.values():
        stream.end()
    if not emitted["train"]:
        accounts = [
            *(lane.account for lane in planning.lanes.values()),
            *(s.account for s in streams.values()),
        ]
        dropped = sum((account.dropped for account in accounts), Counter[str]())
        raise ShardmillError(
            f"`sets.{name}`: no lane fills one training row of {spec.seq_len:,} tokens. Add data, "
            f"or lower `seq_len` or `val_documents`.{f' Dropped: {reasons(dropped)}.' if dropped else ''}"
        )
    countdown, validation = itertools.count(-1, -1), selection.validation
    for lane, picks in validation.items():
        emit(lane, _validation(picks), countdown)
        streams[lane].end()
    is_new = not any(split.awaited for split in selection.splits.values())
    if not emitted["validation"] and any(validation.values()) and is_new:
        raise ShardmillError(
            f"`sets.{name}`: the {sum(map(len, validation.values())):,} validation documents do not fill "
            f"one row of {spec.seq_len:,} tokens. Raise `val_documents`."
        )
    return Placed(
        numbers.known,
        accounts={lane: stream.account for lane, stream in streams.items()},
        unplaced={lane: stream.unplaced for lane, stream in streams.items()},
    )


def _training(corpus: Corpus, selection: Selection, account: OpenAccount) -> Iterator[Held]:
    for repeat in range(corpus.lane.spec.repeat):
        for piece in selection.training(corpus.lane.name, corpus.batch):
            indexes, table = piece.kept()
            if repeat:
                account.repeat(table["length"])
            yield piece, indexes, table["length"].copy()  # a view would keep the whole table


def _validation(picks: list[ValidationDocument]) -> Iterator[Held]:
    lengths = (pick.length for pick in picks)
    for piece, indexes in grouped(picks):
        yield piece, indexes, np.fromiter(lengths, np.int64, len(indexes))
