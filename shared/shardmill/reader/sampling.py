"""The arithmetic of orders. Any entry is computed directly, in either direction, so nothing is replayed."""

import base64
import functools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardmill.base.shuffling import scramble

ROUNDS = 4
_BITS = np.uint64(32)


def keys_of(seed: int, *parts: np.ndarray) -> np.ndarray:
    """One random uint64 for each combination of the parts' entries."""
    keys = scramble(seed, parts[0])
    for part in parts[1:]:
        keys = scramble(seed, keys ^ part.astype(np.uint64))
    return keys


def below(keys: np.ndarray, limits: np.ndarray | int) -> np.ndarray:
    return (keys % np.asarray(limits, np.uint64)).astype(np.int64)


def permuted(
    keys: np.ndarray, indexes: np.ndarray, counts: np.ndarray | int, inverse: bool = False
) -> np.ndarray:
    """Entry `index` of the permutation of `range(count)` that `key` names, or of its inverse.

    A Feistel network permutes a rectangle that just holds the range. A result outside the range goes
    through it again.
    """
    keys, counts = np.broadcast_to(keys, indexes.shape), np.broadcast_to(counts, indexes.shape)
    widths = np.ceil(np.sqrt(counts)).astype(np.int64)
    heights = -(-counts // widths)
    result, pending = indexes.copy(), np.arange(len(indexes))
    move, turns = (np.subtract, range(2 * ROUNDS)[::-1]) if inverse else (np.add, range(2 * ROUNDS))
    while len(pending):
        key, sides = keys[pending], (heights[pending], widths[pending])
        cell = list(np.divmod(result[pending], sides[1]))
        for turn in turns:
            axis = turn % 2
            distance = below(scramble(turn, key ^ cell[1 - axis].view(np.uint64)), sides[axis])
            cell[axis] = move(cell[axis], distance) % sides[axis]
        result[pending] = cell[0] * sides[1] + cell[1]
        pending = pending[result[pending] >= counts[pending]]
    return result


def interleave(seed: int, draws: np.ndarray, weights: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """For each draw: its lane, and how many earlier draws took that lane.

    Each lane takes its share of the draws that the lanes before it left, evenly spaced. So the shares
    hold in every stretch, not only on average.
    """
    lanes, counts = np.full(len(draws), len(weights) - 1), draws.astype(np.uint64)
    left = np.arange(len(draws))
    for lane, (share, phase) in enumerate(np.array(_shares(seed, tuple(weights)), np.uint64)):
        at = counts[left]
        earlier = _scaled(at, share, phase)
        taken = _scaled(at + np.uint64(1), share, phase) > earlier
        lanes[left[taken]], counts[left] = lane, np.where(taken, earlier, at - earlier)
        left = left[~taken]
    return lanes, counts.astype(np.int64)


def _scaled(values: np.ndarray, share: np.uint64, phase: np.uint64) -> np.ndarray:
    """(values * share + phase) >> 32, without overflow."""
    return (values >> _BITS) * share + (((values & np.uint64(2**32 - 1)) * share + phase) >> _BITS)


def draws_by_lane(seed: int, draws: int, weights: Sequence[float]) -> list[int]:
    """How many of the first `draws` of `interleave` take each lane."""
    counts = []
    for share, phase in _shares(seed, tuple(weights)):
        counts.append((draws * share + phase) >> 32)
        draws -= counts[-1]
    return [*counts, draws]


@functools.lru_cache(16)
def _shares(seed: int, weights: tuple[float, ...]) -> list[tuple[int, int]]:
    """For each lane but the last: its share of what is left, and where its spacing begins, out of 2**32."""
    phases = (scramble(seed, np.arange(len(weights) - 1)) >> _BITS).tolist()
    return [
        (min(round(weights[lane] / sum(weights[lane:]) * 2**32), 2**32 - 1), phase)
        for lane, phase in enumerate(phases)
    ]


def spread(counts: Sequence[int], draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `interleave`, but the first `sum(counts)` draws take each lane exactly its count."""
    if len(counts) == 1 or not len(draws):
        return np.zeros(len(draws), np.int64), draws
    half, (lanes, earlier) = len(counts) // 2, np.empty((2, len(draws)), np.int64)
    first, total = sum(counts[:half]), sum(counts)
    before = _even(_wide(draws, total), first, total).astype(np.int64)
    taken = _even(_wide(draws, total) + 1, first, total).astype(np.int64) > before
    lanes[taken], earlier[taken] = spread(counts[:half], before[taken])
    lanes[~taken], earlier[~taken] = spread(counts[half:], (draws - before)[~taken])
    return lanes + half * ~taken, earlier


def spread_by_lane(counts: Sequence[int], draws: int) -> list[int]:
    """How many of the first `draws` of `spread` take each lane."""
    if len(counts) == 1 or not draws:
        return [draws] * len(counts)
    half = len(counts) // 2
    before = _even(draws, sum(counts[:half]), sum(counts))
    return spread_by_lane(counts[:half], before) + spread_by_lane(counts[half:], draws - before)


def _even(draws: Any, count: int, total: int) -> Any:
    return (draws * count + total // 2) // total


def _wide(values: np.ndarray, total: int) -> np.ndarray:
    """In a type that holds their product with `total`."""
    return values if total < 1 << 31 else values.astype(object)


def locate(sizes: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With groups of these sizes end to end: each place's group, and its offset there."""
    ends = np.cumsum(sizes)
    found = np.searchsorted(ends, places, "right")
    return found, places - (ends - sizes)[found]


class Ranges:
    """Ascending whole numbers, held as the ranges that they fill."""

    def __init__(self, starts: np.ndarray, stops: np.ndarray) -> None:
        """The ranges may overlap, and be in any order."""
        starts, stops = np.sort(starts[stops > starts]), np.sort(stops[stops > starts])
        gaps = starts[1:] > stops[:-1]
        self.starts, self.stops = (
            np.append(starts[:1], starts[1:][gaps]),
            np.append(stops[:-1][gaps], stops[-1:]),
        )
        self._before = np.append(0, np.cumsum(self.stops - self.starts))
        self.size = int(self._before[-1])

    @classmethod
    def whole(cls, stop: int, start: int = 0) -> "Ranges":
        return cls(np.array([start]), np.array([stop]))

    def at(self, places: np.ndarray) -> np.ndarray:
        found = np.searchsorted(self._before, places, "right") - 1
        return self.starts[found] + places - self._before[found]

    def below(self, numbers: np.ndarray) -> np.ndarray:
        """How many are less than each of `numbers`."""
        if not self.size:
            return np.zeros_like(numbers)
        found = np.searchsorted(self.starts, numbers)
        return self._before[found] - np.maximum(0, self.stops[found - 1] - numbers) * (found > 0)

    def has(self, numbers: np.ndarray) -> np.ndarray:
        return self.below(numbers + 1) > self.below(numbers)

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """The places of those of `numbers` that are here."""
        return self.below(numbers[self.has(numbers)])

    def without(self, starts: np.ndarray, stops: np.ndarray) -> "Ranges":
        """Takes out ranges of places."""
        starts, stops = starts[stops > starts], stops[stops > starts]
        return self - Ranges(self.at(starts), self.at(stops - 1) + 1)

    def __or__(self, other: "Ranges") -> "Ranges":
        return Ranges(np.append(self.starts, other.starts), np.append(self.stops, other.stops))

    def __sub__(self, other: "Ranges") -> "Ranges":
        edges = np.unique(np.concatenate([self.starts, self.stops, other.starts, other.stops]))
        kept = self.has(edges[:-1]) & ~other.has(edges[:-1])
        return Ranges(edges[:-1][kept], edges[1:][kept])

    def text(self) -> str:
        return as_text(np.diff(np.column_stack([self.starts, self.stops]).ravel(), prepend=0).astype("<i8"))

    @classmethod
    def parse(cls, text: str) -> "Ranges":
        return cls(*np.cumsum(from_text(text, np.dtype("<i8"))).reshape(-1, 2).T)


def as_text(values: np.ndarray) -> str:
    """For a state. Each item's first byte comes first, then each one's second, since that deflates well."""
    columns = np.ascontiguousarray(values).view(np.uint8).reshape(-1, values.itemsize).T
    return base64.b64encode(zlib.compress(columns.tobytes(), 1)).decode()


def from_text(text: str, dtype: np.dtype) -> np.ndarray:
    try:
        columns = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    except zlib.error:
        raise ValueError("not an array") from None
    return np.frombuffer(columns.reshape(dtype.itemsize, -1).T.tobytes(), dtype)


class Stretches:
    """Cuts `range(size)` into one unbroken stretch for each of `count` takers, who take in turn."""

    def __init__(self, size: int, count: int) -> None:
        self._count, (self._each, self._extra) = count, divmod(size, count)
        self._used = np.arange(min(size, count))
        self.firsts = self._first(self._used)

    def at(self, draws: np.ndarray) -> np.ndarray:
        offsets, stretches = np.divmod(draws, self._count)
        return self._first(stretches) + offsets

    def draws(self, places: np.ndarray) -> np.ndarray:
        stretches = np.searchsorted(self.firsts, places, "right") - 1
        return (places - self._first(stretches)) * self._count + stretches

    def taken(self, draws: int) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops of what the first `draws` take."""
        each, extra = divmod(draws, self._count)
        return self.firsts, self.firsts + each + (self._used < extra)

    def _first(self, stretches: np.ndarray) -> np.ndarray:
        return stretches * self._each + np.minimum(stretches, self._extra)
