"""A lane's items in seeded order, epoch after epoch, and the count of what the shards take of it.

An item is a document or a part of one, no longer than a row. A queue holds one shard's worth and one window.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from shardmill.base.digests import draw
from shardmill.base.documents import bounds_of
from shardmill.base.models import Model
from shardmill.base.shuffling import scramble
from shardmill.lanes.account import OpenAccount
from shardmill.lanes.lane import Lane
from shardmill.lanes.parts import LanePiece
from shardmill.lanes.selection import Selection
from shardmill.layouts.packed.tasks import array_digest
from shardmill.layouts.shards import CONTINUED, UNFINISHED
from shardmill.recipe.sets import PackedSpec, ShareUnit

# `part` numbers the item's part within its lane, and `whole` is the length of its document.
# An item that is `chained` is one of several from one text, and must be taken in its turn.
ITEM = np.dtype(
    [
        *((name, "<u4") for name in ("part", "document", "offset", "length", "trained", "whole")),
        *((name, "<u4") for name in ("reasoning", "epoch")),
        ("lane", "<u2"),
        ("flags", "<u2"),
        ("chained", "?"),
        ("repeat", "?"),
    ]
)
NO_ITEMS = np.zeros(0, ITEM)


def joined(groups: Sequence[np.ndarray]) -> np.ndarray:
    """numpy copies records field by field, which is ten times as slow as copying their bytes."""
    return np.concatenate([np.zeros(0, np.uint8), *(group.view(np.uint8) for group in groups)]).view(ITEM)


def items_of(part: LanePiece, indexes: np.ndarray, number: int, width: int) -> np.ndarray:
    """Of the documents at `indexes`, in that order. `number` is the part's within its lane."""
    table, items = part.table[indexes], np.zeros(len(indexes), ITEM)
    items["part"], items["document"] = number, indexes
    items["whole"], items["reasoning"] = table["length"], table["reasoning"]
    sizes = part.written()[indexes] if part.fit and table["length"].max(initial=0) > width else table
    items["length"], items["trained"] = sizes["length"], sizes["trained"]
    return items if part.fit else _split(items, width)


def units_of(items: np.ndarray, unit: ShareUnit) -> np.ndarray:
    """What each item adds to its lane's share."""
    if unit == "documents":
        return np.where(items["chained"], items["length"] / items["whole"], 1.0)
    return items["length" if unit == "tokens" else "trained"].astype(np.float64)


def document_numbers(items: np.ndarray) -> np.ndarray:
    """Ascending numbers, equal for neighbours that are of one document."""
    return np.cumsum(
        (items["flags"] & CONTINUED == 0) | (np.diff(items["lane"], prepend=items["lane"][:1]) != 0)
    )


def _split(texts: np.ndarray, width: int) -> np.ndarray:
    if texts["whole"].max(initial=0) <= width:
        texts["trained"] = texts["length"] - 1
        return texts
    counts = -(-texts["whole"].astype(np.int64) // width)
    owners, bounds = np.arange(len(texts)).repeat(counts), bounds_of(counts)
    items, offsets = texts.take(owners), (np.arange(len(owners)) - bounds[owners]) * width
    whole = items["whole"].astype(np.int64)
    offsets -= whole - offsets == 1  # a last token is never left alone
    stops = np.append(offsets[1:], 0)
    stops[bounds[1:] - 1] = texts["whole"]
    items["offset"], items["length"], items["trained"] = offsets, stops - offsets, stops - offsets - 1
    items["flags"] = CONTINUED * (offsets > 0) + UNFINISHED * (stops < whole)
    items["chained"] = items["flags"] != 0
    return items


# Documents are shuffled across this many pieces, which the lane already takes in seeded order.
WINDOW = 4


def shuffled(items: np.ndarray, seed: int) -> np.ndarray:
    """The items of one text stay together and in order."""
    # The keys of different documents differ, so only a text's items need the slower, stable sort.
    order = np.argsort(
        scramble(seed, document_numbers(items)), kind="stable" if items["chained"].any() else None
    )
    return items.take(order)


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
        self._horizon = -1
        self._hold(NO_ITEMS, 0.0)

    def reveal(self, horizon: int) -> None:
        """Lets the queue see batches up to `horizon`."""
        self._horizon = max(horizon, self._horizon)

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
        self._windows: list[range] = []
        self._epoch = self._next = 0  # the window that is queued next
        self._ends: list[int] = []  # how many windows each earlier epoch covered
        self._begun = 0  # the last epoch that a shard has drawn on
        self._cached = (-1, NO_ITEMS)

    def reveal(self, horizon: int) -> None:
        """New data comes before an epoch not yet begun."""
        if horizon > self._horizon and self._epoch > self._begun:
            self._epoch, self._next = self._begun, self._ends[self._begun]
            del self._ends[self._begun :]
            self._hold(self.items[self.items["epoch"] <= self._begun], self.stock.used)
        super().reveal(horizon)

    def take(self, chosen: np.ndarray, used: float) -> np.ndarray:
        items = super().take(chosen, used)
        self._begun = max(self._begun, int(items["epoch"].max(initial=0)))
        return items

    def _advance(self, epochs: int) -> np.ndarray | None:
        if self._epoch >= epochs:
            return None
        fresh = self._next == len(self._windows) and self._open_window()
        if self._next == len(self._windows):
            if self._epoch + 1 >= epochs or not self.documents:
                return None
            self._ends.append(self._next)
            self._epoch, self._next = self._epoch + 1, 0
        items, first = self._items(self._next), self.parts[self._windows[self._next][0]]
        if fresh:
            self.documents += int(np.count_nonzero(items["offset"] == 0))
            self.tokens += int(items["length"].sum())
        items = shuffled(items, draw(self._seed, first.file, first.piece, self._epoch))
        items["epoch"], items["repeat"] = self._epoch, self._next < max(self._ends[-1:], default=0)
        self._next += 1
        return items

    def _open_window(self) -> bool:
        """A window never spans batches, so a refresh leaves the earlier ones as they were."""
        start, last_batch = len(self.parts), self._horizon
        while len(self.parts) < start + WINDOW and (
            part := self._selection.piece(self.lane.name, len(self.parts), last_batch)
        ):
            self.parts.append(part)
            last_batch = part.batch
        if len(self.parts) > start:
            self._windows.append(range(start, len(self.parts)))
        return len(self.parts) > start

    def _items(self, window: int) -> np.ndarray:
        if self._cached[0] != window:
            self._cached = window, _window(self.parts, self._windows[window], self.number, self._spec.seq_len)
        return self._cached[1]


def _window(parts: Sequence[LanePiece], numbers: Iterable[int], lane: int, width: int) -> np.ndarray:
    items = joined([items_of(parts[number], parts[number].kept()[0], number, width) for number in numbers])
    items["lane"] = lane
    return items


STEP_TOKENS = 1 << 22


class SetQueue(Queue):
    """Every document of every lane, `repeat` times. Each batch's lanes are spread evenly over that batch."""

    def __init__(self, spec: PackedSpec, selection: Selection, seed: int) -> None:
        super().__init__(0, 1.0, spec)
        self._lanes, self._seed = list(selection.lanes.values()), seed
        self.parts = [list(selection.training(lane.name)) for lane in self._lanes]
        self._batches = sorted({part.batch for parts in self.parts for part in parts})
        self._steps: Iterator[np.ndarray] = iter(())

    def _advance(self, epochs: int) -> np.ndarray | None:
        while (
            (items := next(self._steps, None)) is None and self._batches and self._batches[0] <= self._horizon
        ):
            self._steps = self._mixed(self._batches.pop(0))
        return items

    def _mixed(self, batch: int) -> Iterator[np.ndarray]:
        """Each step takes the same fraction of every lane, and shuffles it."""
        own = [[at for at, part in enumerate(parts) if part.batch == batch] for parts in self.parts]
        totals = [
            lane.spec.repeat * sum(int(parts[at].kept()[1]["length"].sum()) for at in numbers)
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
                items = _window(self.parts[lane], numbers[at : at + WINDOW], lane, self._spec.seq_len)
                items["epoch"], items["repeat"], first = epoch, epoch > 0, self.parts[lane][numbers[at]]
                yield shuffled(items, draw(self._seed, first.file, first.piece, epoch))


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


# A conversation's effort, and the fewest characters of reasoning that it takes.
EFFORTS = {"none": 0, "low": 1, "medium": 1000, "high": 4000}


class LaneState(Model):
    """Where training shards have got to in a lane. The index keeps it among the set's details."""

    epochs: float
    epoch: int  # the one under way, from 0
    documents_in_epoch: int
    effort: dict[str, int]


@dataclass
class LaneUsage:
    lane: Lane
    account: OpenAccount = field(default_factory=OpenAccount)  # what to add to the lane's
    documents: int = 0  # that were begun, repeats included
    whole: int = 0  # their tokens, before any cut
    written: int = 0
    epoch: int = 0
    in_epoch: int = 0
    effort: np.ndarray = field(default_factory=lambda: np.zeros(len(EFFORTS), np.int64))

    def enter(self, items: np.ndarray, training: bool = True) -> None:
        begun = items.compress(items["offset"] == 0)
        self.documents += len(begun)
        self.whole += int(begun["whole"].sum())
        self.written += int(items["length"].sum())
        self.account.repeat(begun["whole"][begun["repeat"]])
        if training and len(begun):
            levels = np.searchsorted(list(EFFORTS.values()), begun["reasoning"], "right") - 1
            self.effort += np.bincount(levels, minlength=len(EFFORTS))
            if (epoch := int(begun["epoch"].max())) > self.epoch:
                self.epoch, self.in_epoch = epoch, 0
            self.in_epoch += int(np.count_nonzero(begun["epoch"] == self.epoch))

    def settle(self) -> LaneState:
        selected, account = self.lane.account, self.account
        # Of all that was read, which is more than the queue has seen if validation documents lie far in.
        available = selected.documents - (self.documents - self.effort.sum())
        passes = self.effort.sum() * self.lane.fraction_read() / max(available, 1)
        documents, tokens = selected.documents + account.documents, selected.tokens + account.tokens
        account.drop_counted(documents - self.documents, tokens - self.whole, "not_needed")
        account.cut["longer_than_row" if self.lane.kind == "chat" else "end_of_set"] += (
            self.whole - self.written
        )
        return LaneState(
            epochs=round(float(passes), 6),
            epoch=self.epoch,
            documents_in_epoch=self.in_epoch,
            effort=dict(zip(EFFORTS, self.effort.tolist(), strict=True)),
        )
