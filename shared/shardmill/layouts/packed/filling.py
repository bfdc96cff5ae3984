"""Fills one shard as tightly as it can: finds the highest level whose items fit its rows, then uses the gaps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardmill.layouts.packed.bins import SPLIT, pack, split_into_gaps
from shardmill.layouts.packed.items import joined
from shardmill.layouts.packed.mixture import NONE_SHORT, closest_to_quota, highest_level
from shardmill.layouts.packed.queue import Queue, Stock
from shardmill.layouts.packed.tasks import StoredTasks, array_digest
from shardmill.recipe.sets import PackedSpec

PACKINGS = 10
ENOUGH = 5e-4  # of a shard: no more work is spent on less
DRIFT = 5e-4  # of the set: how far filling gaps may take a lane from its share
SPARES = 256


@dataclass
class Filling:
    """A shard's items, each named by its lane and its position in that lane's queue."""

    lanes: np.ndarray
    positions: np.ndarray
    rows: np.ndarray
    fragments: np.ndarray
    gaps: np.ndarray  # of each row
    held: np.ndarray  # each lane's units, in this shard and those before
    short: int = NONE_SHORT  # the lane that ran out

    @property
    def count(self) -> int:
        return len(self.gaps)

    def arrays(self) -> list[np.ndarray]:
        numbers = (values.astype(np.int32, copy=False) for values in (self.lanes, self.positions, self.rows))
        return [*numbers, self.fragments, self.gaps, self.held, np.array([self.short])]

    def add(self, stock: Stock, position: int, row: int) -> None:
        self.lanes, self.positions = np.append(self.lanes, stock.number), np.append(self.positions, position)
        self.rows = np.append(self.rows, row)
        self.gaps[row] -= stock.lengths[position]
        self.held[stock.number] += stock.units[position]

    def chosen(self, stock: Stock) -> np.ndarray:
        return np.sort(self.positions[self.lanes == stock.number])

    def first_left(self, stock: Stock) -> int:
        chosen = self.chosen(stock)
        return int(np.count_nonzero(chosen == np.arange(len(chosen))))

    def take(self, queues: Sequence[Queue]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Takes the items out of their queues. Returns them, their rows and the fragments."""
        order = np.argsort(self.lanes.astype(np.int64) << 32 | self.positions, kind="stable")
        fragments, places = self.fragments.copy(), np.empty_like(order)
        places[order] = np.arange(len(order))
        fragments["item"] = places[fragments["item"]]
        items = [queue.take(self.chosen(queue.stock), float(self.held[queue.number])) for queue in queues]
        return joined(items), self.rows[order], fragments


def fill(tasks: StoredTasks, queues: Sequence[Queue], rows: int, spec: PackedSpec) -> Filling:
    """It has fewer than `rows` rows only if a lane ran out."""
    # Looking one epoch too far keeps the search from depending on `max_epochs`, unless that binds.
    filling = _fill(tasks, queues, rows, spec, spec.max_epochs + 1)
    for stock in (queue.stock for queue in queues):
        if filling.positions[filling.lanes == stock.number].max(initial=-1) >= stock.within(spec.max_epochs):
            return _fill(tasks, queues, rows, spec, spec.max_epochs)
    return filling


def _fill(tasks: StoredTasks, queues: Sequence[Queue], rows: int, spec: PackedSpec, epochs: int) -> Filling:
    """Only this process can draw on the lanes. The packing is a worker's."""

    def on_worker(task: Callable[..., list[np.ndarray]], inputs: object, *arguments: object) -> Filling:
        stocks = [replace(queue.stock) for queue in queues]  # without their running totals
        key = [inputs, [stock.key for stock in stocks], spec.seq_len, spec.unit, epochs]
        filled = tasks.submit(key, task, stocks, spec, epochs, *arguments)()
        lanes, positions, item_rows, fragments, gaps, held, short = filled
        return Filling(lanes, positions, item_rows, fragments, gaps, held, int(short[0]))

    goal = rows, *highest_level(queues, rows * spec.seq_len, epochs)
    filling = on_worker(_search, goal, *goal)
    # Several lanes can pass an item at the same level, which leaves a row or two to be opened here.
    while filling.count < rows and filling.short == NONE_SHORT:
        queue = queues[int(_excess(queues, filling.held).argmin())]
        position = filling.first_left(queue.stock)
        if position < queue.supply(queue.stock.totals[position], epochs):
            filling.gaps = np.append(filling.gaps, spec.seq_len)
            filling.add(queue.stock, position, filling.count - 1)
        else:
            filling.short = queue.number
    if filling.gaps.sum() > 2 * ENOUGH * filling.count * spec.seq_len:
        return on_worker(_top_up, list(map(array_digest, filling.arrays())), filling)
    return filling


def _search(
    stocks: Sequence[Stock], spec: PackedSpec, epochs: int, rows: int, level: float, short: int
) -> list[np.ndarray]:
    best = _packed(stocks, [np.zeros(0, np.int64)] * len(stocks), spec)
    low = start = math.fsum(stock.used for stock in stocks)
    high = level
    for _ in range(PACKINGS):
        found = _packed(stocks, [closest_to_quota(stock, level, epochs) for stock in stocks], spec)
        if found.count <= rows:
            low, best, found.short = level, found, short
        else:
            high, short = level, NONE_SHORT
        if high - low <= ENOUGH * (high - start) or (found.count == rows and rows * ENOUGH >= 1):
            break
        level = start + (level - start) * (rows - 0.25) / max(found.count, 1)
        if not low < level < high:
            level = (low + high) / 2
    return best.arrays()


def _packed(stocks: Sequence[Stock], chosen: list[np.ndarray], spec: PackedSpec) -> Filling:
    lengths, units, chained = (
        np.concatenate([getattr(stock, name)[own] for stock, own in zip(stocks, chosen, strict=True)])
        for name in ("lengths", "units", "chained")
    )
    lanes = np.repeat(np.arange(len(stocks), dtype=np.int32), list(map(len, chosen)))
    lengths, held = (
        lengths.astype(np.int64),
        np.bincount(lanes, units, len(stocks)) + [s.used for s in stocks],
    )
    # Every further span has a first token that is not trained, so fragments move shares of trained tokens.
    costly = spec.unit == "trained_tokens"
    most = int(_drift(held, spec) / 2) if costly else len(lengths)
    rows, fragments = split_into_gaps(lengths, chained, pack(lengths, spec.seq_len), spec.seq_len, most)
    whole = rows != SPLIT
    filled = np.bincount(np.r_[rows[whole], fragments["row"]], np.r_[lengths[whole], fragments["length"]])
    if costly:
        np.subtract.at(held, lanes[fragments["item"]], 1)
        np.add.at(held, lanes[~whole], 1)
    return Filling(
        lanes, np.concatenate(chosen), rows, fragments, spec.seq_len - filled.astype(np.int64), held
    )


def _drift(held: np.ndarray, spec: PackedSpec) -> float:
    return min(DRIFT * math.fsum(held), spec.grain)


def _excess(lanes: Sequence[Queue | Stock], held: np.ndarray) -> np.ndarray:
    return held - np.array([lane.weight for lane in lanes]) * math.fsum(held)


def _top_up(stocks: Sequence[Stock], spec: PackedSpec, epochs: int, filling: Filling) -> list[np.ndarray]:
    """Puts later items into the widest gaps, from whichever lane is furthest behind."""
    spares = []
    for stock in stocks:
        first = filling.first_left(stock)
        later = stock.spares(first, min(stock.within(epochs), first + SPARES))
        spares.append(np.setdiff1d(later, filling.chosen(stock), True))
    weights, drift = np.array([stock.weight for stock in stocks]), _drift(filling.held, spec)
    while True:
        excess, row = _excess(stocks, filling.held), int(filling.gaps.argmax())
        room = np.maximum(drift, np.abs(excess))
        for number in np.argsort(excess, kind="stable").tolist():
            stock, own = stocks[number], spares[number]
            # A unit of this lane moves its own excess up, and every other lane's down.
            limits = (room + excess) / weights
            limits[number] = (room - excess)[number] / (1 - stock.weight) if stock.weight < 1 else np.inf
            fitting = own[(stock.lengths[own] <= filling.gaps[row]) & (stock.units[own] <= limits.min())]
            if len(fitting):
                position = int(fitting[stock.lengths[fitting].argmax()])
                filling.add(stock, position, row)
                spares[number] = own[own != position]
                break
        else:
            return filling.arrays()
