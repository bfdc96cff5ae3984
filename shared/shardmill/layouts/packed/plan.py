"""Plans a `packed` set. A shard never depends on later ones.

The first shards are filled in turn, each from what the one before it left. Once those have shown how many tokens a
shard holds, each later one takes that many, so workers can pack them side by side.
"""

import copy
import hashlib
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import orjson

from shardmill.base.digests import digest, draw
from shardmill.base.display import reasons
from shardmill.base.errors import ShardmillError
from shardmill.base.notes import Note
from shardmill.filters.chain import RULES_VERSION
from shardmill.lanes.job import TOKENS_VERSION
from shardmill.lanes.parts import LanePiece
from shardmill.lanes.selection import Selection
from shardmill.lanes.validation import grouped
from shardmill.layouts.base import Placed, Planning
from shardmill.layouts.packed.bins import NO_FRAGMENTS, count_rows, pack, pack_exactly
from shardmill.layouts.packed.files import VERSION, ShardUnit, shuffled_rows
from shardmill.layouts.packed.filling import Filling, fill
from shardmill.layouts.packed.items import documents_of, joined, split_texts
from shardmill.layouts.packed.mixture import NONE_SHORT, closest_to_quota, highest_level
from shardmill.layouts.packed.queue import LaneQueue, Queue, SetQueue
from shardmill.layouts.packed.tasks import StoredTasks, array_digest
from shardmill.layouts.packed.usage import LaneState, LaneUsage
from shardmill.layouts.shards import Placement
from shardmill.recipe.sets import PackedSpec
from shardmill.release.index import TokenizerRecord
from shardmill.shard_formats.packed import file_names
from shardmill.sources.pieces import READING_VERSION

SHARDS_AHEAD = 2  # that the workers tokenize for while one is planned
# More for each worker that those shards would leave idle: about two pieces at first, and eight in a large set.
FIRST_TOKENS_PER_WORKER, MOST_TOKENS_PER_WORKER = 1 << 21, 1 << 24
SHARDS_IN_TURN = 32
SIDE_BY_SIDE = 16  # the most shards that are being packed at once. The main process cannot keep up with more
# Shards hold the same number of tokens, to within `MARGIN`, only if they have many rows and those are nearly full.
MARGIN, STEADY_ROWS, STEADY_FILL = 5e-4, 2000, 0.995


def pad_id(tokenizer: TokenizerRecord) -> int | None:
    return tokenizer.special.get("pad", tokenizer.special.get("eos"))


def pipeline_sha256(spec: PackedSpec, tokenizer: TokenizerRecord) -> str:
    """Of what turns records into rows: the engine's versions of each step, the tokenizer and the set's keys."""
    keys = spec.model_dump(
        mode="json", exclude_defaults=True, exclude={"folder", "exclude_validation_of", "effort"}
    )
    steps = [READING_VERSION, TOKENS_VERSION, RULES_VERSION, VERSION, tokenizer.sha256, keys]
    return hashlib.sha256(orjson.dumps(steps, option=orjson.OPT_SORT_KEYS)).hexdigest()


def tokens_ahead(spec: PackedSpec, rows_done: int, workers: int) -> int:
    """A `mix` may never need these, so they are few until the set has shown that it is large."""
    others = max(workers - 2, 0)
    more = np.clip(
        4 * rows_done * spec.seq_len, others * FIRST_TOKENS_PER_WORKER, others * MOST_TOKENS_PER_WORKER
    )
    ahead = SHARDS_AHEAD * spec.rows_per_shard * spec.seq_len + int(more)
    return min(ahead, (spec.rows - rows_done) * spec.seq_len) if spec.rows else ahead


def _sure_tokens(filling: Filling, width: int) -> int:
    """How many tokens a later shard can take and still fit its rows, or 0 if this one does not tell."""
    slots = filling.count * width
    tokens = slots - int(filling.gaps.sum())
    return int(tokens * (1 - MARGIN)) if filling.count >= STEADY_ROWS and tokens >= STEADY_FILL * slots else 0


class _Packing(NamedTuple):
    """A shard whose items have left the queues, and which a worker is packing."""

    items: np.ndarray
    result: Callable[[], list[np.ndarray]]
    last_batch: int
    queues_before: Sequence[Queue]


class PackedPlanner:
    def __init__(self, name: str, spec: PackedSpec, planning: Planning, selection: Selection) -> None:
        self._name, self._spec, self._planning, self._selection = name, spec, planning, selection
        self._seed, lanes = planning.recipe.seed, list(planning.lanes.values())
        self._tasks = StoredTasks(planning.store, planning.workers, VERSION)
        self._usages = [LaneUsage(lane, spec.effort) for lane in lanes]
        self._queues: Sequence[Queue]
        if spec.mix:
            self._queues = mixed = [
                LaneQueue(lane, n, spec, selection, self._seed) for n, lane in enumerate(lanes)
            ]
            self._parts = [queue.parts for queue in mixed]
        else:
            whole = SetQueue(spec, selection, self._seed)
            self._queues, self._parts = [whole], whole.parts
        weights = spec.mix and list(planning.weights.values())
        self._shape = digest(self._seed, spec.seq_len, spec.rows_per_shard, spec.unit, weights)
        # The lock has the last batch that each full shard could draw on, so newer data does not change that shard.
        self._pinned = planning.previous.horizons.get(self._shape, ())
        self._latest = max(lane.last_batch for lane in lanes)
        self._last_batches: list[int] = []  # of the full shards so far

    def plan(self) -> Placed:
        self._training()
        sizes = {usage.lane.name: usage.written for usage in self._usages}
        if any(self._selection.validation.values()):
            self._validation()
        states = {usage.lane.name: usage.close() for usage in self._usages}
        total = sum(sizes.values())
        return Placed(
            horizons={self._shape: tuple(self._last_batches)},
            accounts={usage.lane.name: usage.account for usage in self._usages},
            weights={} if self._spec.mix else {lane: round(size / total, 12) for lane, size in sizes.items()},
            details={
                "lanes": {lane: state.model_dump() for lane, state in states.items()},
                "pipeline_sha256": pipeline_sha256(self._spec, self._planning.tokenizer),
                "cuts_compared": True,
            },
            notes=tuple(self._left_out(states)),
            stored=frozenset(self._tasks.keys),
        )

    def _left_out(self, states: dict[str, LaneState]) -> Iterator[Note]:
        if shares := [
            f"{1 - state.epochs:.0%} of `{lane}`" for lane, state in states.items() if state.epochs < 0.99
        ]:
            limit = "`mix` and `rows`" if self._spec.rows else "`mix`"
            text = f"Set `{self._name}` leaves out {', '.join(shares)}. Without {limit} it would take every document."
            yield Note(subject=self._name, kind="left_out", text=text)

    def _training(self) -> None:
        spec, tokens = self._spec, 0  # that the next shard is sure to hold, if that is known
        in_turn = max(SHARDS_IN_TURN, self._planning.previous.shards_in_turn)
        while True:
            if tokens:
                self._side_by_side(tokens)
            index = len(self._last_batches)
            if not (rows := self._rows_of(index)):
                return
            last_batch, before = self._last_batch_of(index), self._snapshot()
            filling = self._fill(index, rows)
            if (
                filling.count < rows and last_batch < self._latest
            ):  # older data is gone, so newer makes up for it
                self._pinned, self._queues = (), before
                continue
            done = index * spec.rows_per_shard + filling.count
            if filling.short != NONE_SHORT and filling.count < rows and (spec.rows or not done):
                short = self._queues[filling.short]
                raise self._ran_out(short, done) if isinstance(short, LaneQueue) else self._nothing_to_train()
            if filling.count:
                self._emit_training(index, *filling.take(self._queues))
            if filling.count < spec.rows_per_shard:
                return
            self._last_batches.append(last_batch)
            tokens = _sure_tokens(filling, spec.seq_len) if index + 1 >= in_turn else 0

    def _side_by_side(self, tokens: int) -> None:
        """Emits full shards of `tokens` each, until a lane runs out or the items of one do not fit its rows."""
        first, started, has_more = len(self._last_batches), deque[_Packing](), True
        for index in itertools.count(first):
            # Starting with one keeps the waste small in a set whose shards seldom fit.
            while has_more and len(started) < min(SIDE_BY_SIDE, 2 * (index - first) + 1):
                if has_more := (packing := self._start_packing(index + len(started), tokens)) is not None:
                    started.append(packing)
            if not started:
                return
            packing = started.popleft()
            if not (packed := packing.result()):
                self._queues = packing.queues_before
                return
            self._emit_training(index, packing.items, *packed)
            self._last_batches.append(packing.last_batch)

    def _start_packing(self, index: int, tokens: int) -> _Packing | None:
        """None unless the set has room for a full shard, and every lane has its quota."""
        spec, before = self._spec, self._snapshot()
        if self._rows_of(index) < spec.rows_per_shard:
            return None
        self._open_queues(index)
        # As in `fill`, one epoch more keeps the choice from depending on `max_epochs`.
        level, short = highest_level(self._queues, tokens, spec.max_epochs + 1)
        taken = []
        for queue in self._queues:
            chosen = closest_to_quota(queue.stock, level, spec.max_epochs + 1)
            if short != NONE_SHORT or chosen.max(initial=-1) >= queue.stock.within(spec.max_epochs):
                self._queues = before
                return None
            taken.append(queue.take(chosen, queue.stock.used + float(queue.stock.units[chosen].sum())))
        items = joined(taken)
        arrays = items["length"].astype(np.int64), items["chained"].copy()
        # A fragment's first token is not trained, so fragments would move shares of trained tokens.
        sizes = spec.seq_len, spec.rows_per_shard, 0 if spec.unit == "trained_tokens" else len(items)
        result = self._tasks.submit([*map(array_digest, arrays), sizes], pack_exactly, *arrays, *sizes)
        return _Packing(items, result, self._last_batch_of(index), before)

    def _rows_of(self, index: int) -> int:
        size = self._spec.rows_per_shard
        return min(size, self._spec.rows - index * size) if self._spec.rows else size

    def _last_batch_of(self, index: int) -> int:
        return min(self._pinned[index], self._latest) if index < len(self._pinned) else self._latest

    def _snapshot(self) -> list[Queue]:
        return [copy.copy(queue) for queue in self._queues]

    def _fill(self, index: int, rows: int) -> Filling:
        self._open_queues(index)
        return fill(self._tasks, self._queues, rows, self._spec)

    def _open_queues(self, index: int) -> None:
        """Gives the queues the batches that the shard may draw on, and has their lanes tokenize ahead."""
        written = sum(usage.written for usage in self._usages)
        ahead = tokens_ahead(self._spec, index * self._spec.rows_per_shard, self._planning.workers.count)
        for queue in self._queues:
            queue.allow(self._last_batch_of(index))
            if isinstance(queue, LaneQueue):
                share = self._usages[queue.number].written / written if written else queue.weight
                queue.lane.expect(share * ahead - queue.stock.token_totals[-1])

    def _emit_training(self, index: int, items: np.ndarray, rows: np.ndarray, fragments: np.ndarray) -> None:
        for number, usage in enumerate(self._usages):
            usage.add_training(items.compress(items["lane"] == number))
        self._emit(index, items, rows, fragments, self._parts)

    def _validation(self) -> None:
        size, taken, parts = self._spec.rows_per_shard, [], []
        for number, usage in enumerate(self._usages):
            runs = list(grouped(self._selection.validation.get(usage.lane.name, [])))
            pieces = {id(part): part for part, _ in runs}
            places = {key: at for at, key in enumerate(pieces)}
            own = joined([documents_of(part, indexes, places[id(part)]) for part, indexes in runs])
            own = own if usage.lane.kind == "chat" else split_texts(own, self._spec.seq_len)
            own["lane"] = number
            usage.add_validation(own)
            taken.append(own)
            parts.append(list(pieces.values()))
        items = joined(taken)
        rows = pack(items["length"].astype(np.int64), self._spec.seq_len)
        items, rows = shuffled_rows(items, rows, draw(self._seed, "validation"))
        for number in range(-(-count_rows(rows) // size)):
            inside = rows // size == number
            self._emit(-1 - number, items[inside], rows[inside] % size, NO_FRAGMENTS, parts)

    def _emit(
        self,
        index: int,
        items: np.ndarray,
        rows: np.ndarray,
        fragments: np.ndarray,
        parts: list[list[LanePiece]],
    ) -> None:
        spec, pad = self._spec, pad_id(self._planning.tokenizer)
        assert pad is not None
        placement = Placement(
            files={role: spec.place(file) for role, file in file_names(index).items()},
            lanes=tuple(self._planning.lanes),
            shards=((index, "train" if index >= 0 else "validation"),),
        )
        pieces = {
            (lane, number): (own[number].key, own[number].file, own[number].piece)
            for lane, own in enumerate(parts)
            for number in np.flatnonzero(np.bincount(items["part"][items["lane"] == lane])).tolist()
        }
        seeds = draw(self._seed, "rows", index) if index >= 0 else None, draw(self._seed, "spans", index)
        unit = ShardUnit(
            spec.seq_len, spec.dtype, pad, len(parts), pieces, items, rows.astype(np.int32), fragments, *seeds
        )
        self._planning.emit(unit, placement)

    def _nothing_to_train(self) -> ShardmillError:
        dropped = sum((lane.account.dropped for lane in self._planning.lanes.values()), Counter[str]())
        return ShardmillError(
            f"Set `{self._name}` has no document to train on in rows of {self._spec.seq_len:,}."
            f"{f' Dropped: {reasons(dropped)}.' if dropped else ''} "
            "Raise `seq_len`, lower `val_documents`, or add data."
        )

    def _ran_out(self, queue: LaneQueue, rows: int) -> ShardmillError:
        lane, spec = queue.lane, self._spec
        lane.close()  # broken records are the better explanation, if there are too many
        sources = ", ".join(f"`{source}`" for source in lane.spec.source)
        name = f"`{lane.name}`" + ("" if lane.spec.source == (lane.name,) else f" (from {sources})")
        dropped = f" Dropped: {reasons(+lane.account.dropped)}." if +lane.account.dropped else ""
        if not queue.documents:
            fix = "Raise `seq_len`, lower `val_documents`" if spec.val_documents else "Raise `seq_len`"
            return ShardmillError(
                f"Lane {name} has no document to train on in rows of {spec.seq_len:,}.{dropped} "
                f"{fix}, add data, or take the lane out of the mix."
            )
        fits = f"`rows: {rows}` would fit. Lower `rows` or" if rows else "Not one row fits. Lower"
        return ShardmillError(
            f"Lane {name} runs out: it has {queue.tokens:,} tokens in {queue.documents:,} documents, its "
            f"share is {queue.weight:.4g}, and `max_epochs` is {spec.max_epochs}. "
            f"{fits} the lane's share, raise `max_epochs`, or add data.{dropped}"
        )
