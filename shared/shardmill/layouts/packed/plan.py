"""Plans a `packed` set shard by shard. A shard never depends on later ones."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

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
from shardmill.layouts.packed.bins import NO_FRAGMENTS, count_rows, pack
from shardmill.layouts.packed.files import VERSION, ShardUnit, file_names, shuffled_rows
from shardmill.layouts.packed.mixture import NONE_SHORT, Filling, fill
from shardmill.layouts.packed.queue import LaneQueue, LaneState, LaneUsage, Queue, SetQueue, items_of, joined
from shardmill.layouts.packed.tasks import Tasks
from shardmill.layouts.shards import Placement
from shardmill.recipe.sets import PackedSpec
from shardmill.release.index import TokenizerRecord
from shardmill.sources.pieces import READING_VERSION

SHARDS_AHEAD = 2  # that the workers tokenize for while one is planned
TOKENS_PER_WORKER = 1 << 21  # two pieces or so, for each worker that those shards would leave idle


def pad_id(tokenizer: TokenizerRecord) -> int | None:
    return tokenizer.special.get("pad", tokenizer.special.get("eos"))


def pipeline_sha256(spec: PackedSpec, tokenizer: TokenizerRecord) -> str:
    """Of what turns records into rows: the engine's versions of each step, the tokenizer and the set's keys."""
    keys = spec.model_dump(mode="json", exclude_defaults=True, exclude={"folder", "exclude_validation_of"})
    steps = [READING_VERSION, TOKENS_VERSION, RULES_VERSION, VERSION, tokenizer.sha256, keys]
    return hashlib.sha256(orjson.dumps(steps, option=orjson.OPT_SORT_KEYS)).hexdigest()


def tokens_ahead(spec: PackedSpec, rows_done: int, workers: int) -> int:
    ahead = SHARDS_AHEAD * spec.rows_per_shard * spec.seq_len + max(workers - 2, 0) * TOKENS_PER_WORKER
    return min(ahead, (spec.rows - rows_done) * spec.seq_len) if spec.rows else ahead


class PackedPlanner:
    def __init__(self, name: str, spec: PackedSpec, planning: Planning, selection: Selection) -> None:
        self._name, self._spec, self._planning, self._selection = name, spec, planning, selection
        self._seed, lanes = planning.recipe.seed, list(planning.lanes.values())
        self._tasks, self._usages = (
            Tasks(planning.store, planning.workers),
            [LaneUsage(lane) for lane in lanes],
        )
        self._mixed = [
            LaneQueue(lane, n, spec, selection, self._seed) for n, lane in enumerate(lanes) if spec.mix
        ]
        self._queues: Sequence[Queue] = self._mixed
        self._parts = [queue.parts for queue in self._mixed]
        if not spec.mix:
            whole = SetQueue(spec, selection, self._seed)
            self._queues, self._parts = [whole], whole.parts

    def plan(self) -> Placed:
        horizons = self._training()
        sizes = {usage.lane.name: usage.written for usage in self._usages}
        if any(self._selection.validation.values()):
            self._validation()
        states = {usage.lane.name: usage.settle() for usage in self._usages}
        total = sum(sizes.values())
        return Placed(
            horizons=horizons,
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

    def _training(self) -> dict[str, tuple[int, ...]]:
        spec, planning, done = self._spec, self._planning, 0
        # A shard's horizon is the last batch that it could see. Planning a full shard again within the
        # horizon in the lock gives the same shard, whatever data has arrived since.
        shape = digest(
            self._seed,
            spec.seq_len,
            spec.rows_per_shard,
            spec.unit,
            spec.mix and list(planning.weights.values()),
        )
        pinned, horizons = list(planning.previous.horizons.get(shape, ())), []
        latest = max(lane.last_batch for lane in planning.lanes.values())
        for index in itertools.count():
            rows = min(spec.rows_per_shard, spec.rows - done) if spec.rows else spec.rows_per_shard
            horizon = min(pinned[index], latest) if index < len(pinned) else latest
            filling = self._fill(rows, horizon, done)
            if filling.count < rows and horizon < latest:
                pinned, horizon = [], latest
                filling = self._fill(rows, horizon, done)
            done += filling.count
            if filling.short != NONE_SHORT and filling.count < rows and (spec.rows or not done):
                raise (
                    self._ran_out(self._mixed[filling.short], done) if spec.mix else self._nothing_to_train()
                )
            if filling.count:
                self._emit_training(index, filling)
            if filling.count == spec.rows_per_shard:
                horizons.append(horizon)
            if filling.count < rows or done == spec.rows:
                break
        return {shape: tuple(horizons)}

    def _fill(self, rows: int, horizon: int, done: int) -> Filling:
        written = sum(usage.written for usage in self._usages)
        ahead = tokens_ahead(self._spec, done, self._planning.workers.count)
        for each in self._queues:
            each.reveal(horizon)
        for queue in self._mixed:
            share = self._usages[queue.number].written / written if written else queue.weight
            queue.lane.expect(share * ahead - queue.stock.token_totals[-1])
        return fill(self._tasks, self._queues, rows, self._spec)

    def _emit_training(self, index: int, filling: Filling) -> None:
        taken, rows, fragments = filling.take(self._queues)
        items = joined(taken)
        for number, usage in enumerate(self._usages):
            usage.enter(items.compress(items["lane"] == number))
        self._emit(index, items, rows, fragments, self._parts)

    def _validation(self) -> None:
        size, taken, parts = self._spec.rows_per_shard, [], []
        for number, usage in enumerate(self._usages):
            runs = list(grouped(self._selection.validation.get(usage.lane.name, [])))
            pieces = {id(part): part for part, _ in runs}
            places = {key: at for at, key in enumerate(pieces)}
            own = joined(
                [items_of(part, indexes, places[id(part)], self._spec.seq_len) for part, indexes in runs]
            )
            own["lane"] = number
            usage.enter(own, training=False)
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
