"""Items in the order in which shards take them. A queue holds about one shard's worth at a time.

`copy.copy` of a queue is a snapshot, which gives the same items whatever is taken from the original afterwards.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.base.digests import draw
from shardmill.base.documents import bounds_of
from shardmill.lanes.lane import Lane
from shardmill.lanes.parts import LanePiece
from shardmill.lanes.selection import Selection
from shardmill.layouts.packed.items import NO_ITEMS, documents_of, joined, shuffled, split_texts, units_of
from shardmill.layouts.packed.tasks import array_digest
from shardmill.recipe.sets import PackedSpec

# Documents are shuffled across this many pieces, which the lane already takes in seeded order.
WINDOW = 4


@dataclass
class Stock:
    """What filling a shard needs to know of a queue. It is small enough to send to a worker."""

    number: int
    weight: float
    used: float  # what the shards so far hold, in the set's unit
    lengths: np.ndarray
    units: np.ndarray
    epochs: np.ndarray
    chained: np.ndarray

    @cached_property
    def totals(self) -> np.ndarray:
        return np.r_[0, self.units.cumsum()]

    @cached_property
    def token_totals(self) -> np.ndarray:
        return bounds_of(self.lengths)

    @property
    def key(self) -> list[object]:
        return [
            self.weight,
            self.used,
            *map(array_digest, (self.lengths, self.units, self.epochs, self.chained)),
        ]

    def within(self, epochs: int) -> int:
        """How many items are of the first `epochs` epochs."""
        return int(self.epochs.searchsorted(np.uint32(min(epochs, 0xFFFFFFFF))))

    def spares(self, first: int, stop: int) -> np.ndarray:
        """The items from `first` that may be taken out of turn: none repeats before its epoch is over."""
        own = self.epochs[first:stop]
        return np.arange(first, stop)[(own == own[:1]) & ~self.chained[first:stop]]


class Queue:
    """Items in the order in which shards take them. A subclass says where they come from."""

    def __init__(self, number: int, weight: float, spec: PackedSpec) -> None:
        self.number, self.weight, self._spec = number, weight, spec
        self._last_batch = -1
        self._hold(NO_ITEMS, 0.0)

    def allow(self, last_batch: int) -> None:
        """Lets the queue draw on the batches up to this one."""
        self._last_batch = max(last_batch, self._last_batch)

    def supply(self, units: float, epochs: int) -> int:
        """Queues `units` if the lane has them. Returns how many items are of the first `epochs` epochs."""
        added, held = [], self.stock.totals[-1]
        while held <= units and (items := self._advance(epochs)) is not None:
            added.append(items)
            held += units_of(items, self._spec.unit).sum()
        if added:
            self._hold(joined([self.items, *added]), self.stock.used)
        return self.stock.within(epochs)

    def take(self, chosen: np.ndarray, used: float) -> np.ndarray:
        """`chosen` is ascending. `used` is what the shards hold with them."""
        items, left = self.items.take(chosen), np.ones(len(self.items), bool)
        left[chosen] = False
        self._hold(self.items.compress(left), used)
        return items

    def _hold(self, items: np.ndarray, used: float) -> None:
        lengths, units = items["length"].astype(np.int32), units_of(items, self._spec.unit)
        self.items = items
        epochs = items["epoch"].copy() if self._spec.mix else np.zeros(len(items), np.uint32)
        self.stock = Stock(self.number, self.weight, used, lengths, units, epochs, items["chained"].copy())

    def _advance(self, epochs: int) -> np.ndarray | None:
        raise NotImplementedError


class LaneQueue(Queue):
    """One lane of a `mix`, read only as far as its share needs."""

    def __init__(self, lane: Lane, number: int, spec: PackedSpec, selection: Selection, seed: int) -> None:
        super().__init__(number, selection.weights[lane.name] or 0.0, spec)
        self.lane, self.parts, self._selection, self._seed = lane, list[LanePiece](), selection, seed
        self.documents = self.tokens = 0  # fit for training, among the parts so far
        self._windows: list[range] = []  # snapshots share this and `parts`, which only grow
        self._opened = 0  # how many of the windows this queue has reached
        self._epoch = self._next = 0  # the window that is queued next
        self._ends: tuple[int, ...] = ()  # how many windows each earlier epoch covered
        self._begun = 0  # the last epoch that a shard has drawn on

    def allow(self, last_batch: int) -> None:
        """New data comes before an epoch not yet begun."""
        if last_batch > self._last_batch and self._epoch > self._begun:
            self._epoch, self._next = self._begun, self._ends[self._begun]
            self._ends = self._ends[: self._begun]
            self._hold(self.items[self.items["epoch"] <= self._begun], self.stock.used)
        super().allow(last_batch)

    def take(self, chosen: np.ndarray, used: float) -> np.ndarray:
        items = super().take(chosen, used)
        self._begun = max(self._begun, int(items["epoch"].max(initial=0)))
        return items

    def _advance(self, epochs: int) -> np.ndarray | None:
        if self._epoch >= epochs:
            return None
        fresh = self._next == self._opened and self._open_window()
        if self._next == self._opened:
            if self._epoch + 1 >= epochs or not self.documents:
                return None
            self._ends += (self._next,)
            self._epoch, self._next = self._epoch + 1, 0
        numbers = self._windows[self._next]
        items = _window(
            self.parts, numbers, self.lane, self.number, self._epoch, self._seed, self._spec.seq_len
        )
        if fresh:
            self.documents += int(np.count_nonzero(items["offset"] == 0))
            self.tokens += int(items["length"].sum())
        items["repeat"] = self._next < max(self._ends[-1:], default=0)
        self._next += 1
        return items

    def _open_window(self) -> bool:
        """A window never spans batches, so a refresh leaves the earlier ones as they were."""
        if self._opened == len(self._windows):
            start, last_batch = len(self.parts), self._last_batch
            while len(self.parts) < start + WINDOW and (
                part := self._selection.piece(self.lane.name, len(self.parts), last_batch)
            ):
                self.parts.append(part)
                last_batch = part.batch
            if len(self.parts) == start:
                return False
            self._windows.append(range(start, len(self.parts)))
        if self.parts[self._windows[self._opened][0]].batch > self._last_batch:
            return False
        self._opened += 1
        return True


def _window(
    parts: Sequence[LanePiece],
    numbers: Sequence[int],
    lane: Lane,
    number: int,
    epoch: int,
    seed: int,
    width: int,
) -> np.ndarray:
    """The items of the lane's parts that have these numbers, with the documents in this epoch's order."""
    items, first = (
        joined([documents_of(parts[at], parts[at].kept()[0], at) for at in numbers]),
        parts[numbers[0]],
    )
    items["lane"], items["epoch"] = number, epoch
    items = shuffled(items, draw(seed, first.file, first.piece, epoch))
    return items if lane.kind == "chat" else split_texts(items, width)


STEP_TOKENS = 1 << 22


class SetQueue(Queue):
    """Every document of every lane, `repeat` times. Each batch's lanes are spread evenly over that batch."""

    def __init__(self, spec: PackedSpec, selection: Selection, seed: int) -> None:
        super().__init__(0, 1.0, spec)
        self._lanes, self._seed = list(selection.lanes.values()), seed
        self.parts = [list(selection.training(lane.name)) for lane in self._lanes]
        self._batches = sorted({part.batch for parts in self.parts for part in parts})
        (self._steps,) = itertools.tee(iter(list[np.ndarray]()), 1)

    def _advance(self, epochs: int) -> np.ndarray | None:
        self._steps = copy.copy(self._steps)  # a snapshot keeps its own place in the `tee`
        while (items := next(self._steps, None)) is None and self._batches:
            if self._batches[0] > self._last_batch:
                break
            (self._steps,), self._batches = itertools.tee(self._mixed(self._batches[0]), 1), self._batches[1:]
        return items

    def _mixed(self, batch: int) -> Iterator[np.ndarray]:
        """Each step takes the same fraction of every lane, and shuffles it."""
        own = [[at for at, part in enumerate(parts) if part.batch == batch] for parts in self.parts]
        totals = [
            lane.spec.repeat * sum(parts[at].kept_tokens() for at in numbers)
            for lane, parts, numbers in zip(self._lanes, self.parts, own, strict=True)
        ]
        count = -(-sum(totals) // min(STEP_TOKENS, self._spec.rows_per_shard * self._spec.seq_len))
        lanes = [
            _in_steps(self._epochs(lane, own[lane]), total, count)
            for lane, total in enumerate(totals)
            if total
        ]
        for step, groups in enumerate(zip(*lanes, strict=True)):
            yield shuffled(joined(groups), draw(self._seed, "step", batch, step))

    def _epochs(self, lane: int, numbers: list[int]) -> Iterator[np.ndarray]:
        for epoch in range(self._lanes[lane].spec.repeat):
            for at in range(0, len(numbers), WINDOW):
                own, width = numbers[at : at + WINDOW], self._spec.seq_len
                items = _window(self.parts[lane], own, self._lanes[lane], lane, epoch, self._seed, width)
                items["repeat"] = epoch > 0
                yield items


def _in_steps(windows: Iterator[np.ndarray], total: int, count: int) -> Iterator[np.ndarray]:
    """Deals the documents, of `total` tokens before any cut, into `count` groups of about one size."""
    held, step, before = list[np.ndarray](), 0, 0
    for items in windows:
        ends = before + np.cumsum(np.where(items["offset"] == 0, items["whole"], 0), dtype=np.int64)
        steps = np.minimum(((ends - items["whole"] / 2) / total * count).astype(np.int64), count - 1)
        before, at = int(ends[-1]) if len(ends) else before, 0
        while len(steps) and step < steps[-1]:
            stop = int(np.searchsorted(steps, step, "right"))
            yield joined([*held, items[at:stop]])
            held, step, at = [], step + 1, stop
        held.append(items[at:])
    yield joined(held)
    yield from itertools.repeat(NO_ITEMS, count - step - 1)
