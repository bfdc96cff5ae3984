"""The order of an epoch. It depends on the seed and the data alone, and a small cache can serve it.

Windows that lie together form chunks. An epoch shuffles the chunks, deals them to a number of streams, and
shuffles the windows in each chunk. Draws take the streams in turn, so only one chunk of each is open at a time.
A step's rows go to the ranks by stream, so a machine needs only its own streams' chunks.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from shardmill.reader.contents import groups
from shardmill.reader.sampling import (
    Ranges,
    Stretches,
    below,
    keys_of,
    locate,
    permuted,
    spread,
    spread_by_lane,
)

MOST_STREAMS = 1 << 10
# A stream's number with its bits reversed. Any run of draws is spread evenly over these, for any number of streams.
_PLACES = np.array([int(f"{n:010b}"[::-1], 2) for n in range(MOST_STREAMS)], np.int16)


class Windows:
    """Ranges of a pool's slots, numbered in the order in which they lie."""

    size: int
    slack = 0  # each epoch moves them all by up to this, so the tokens at a lane's ends get their turn

    def bounds(self, numbers: np.ndarray) -> np.ndarray:
        """Their starts and their stops."""
        raise NotImplementedError

    def before(self, slots: np.ndarray) -> np.ndarray:
        """How many start before each slot."""
        raise NotImplementedError


@dataclass(frozen=True)
class Grid(Windows):
    size: int
    width: int
    stride: int
    first: int = 0
    slack: int = 0
    stop: int = 1 << 62

    def bounds(self, numbers: np.ndarray) -> np.ndarray:
        starts = self.first + numbers * self.stride
        return np.stack([starts, np.minimum(starts + self.width, self.stop)])

    def before(self, slots: np.ndarray) -> np.ndarray:
        return np.clip(-((self.first - slots) // self.stride), 0, self.size)


class ListedWindows(Windows):
    def __init__(self, starts: np.ndarray, stops: np.ndarray) -> None:
        self._bounds, self.size = np.stack([starts, stops]), len(starts)

    def bounds(self, numbers: np.ndarray) -> np.ndarray:
        return self._bounds[:, numbers]

    def before(self, slots: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._bounds[0], slots)


class ChosenWindows(Windows):
    def __init__(self, windows: Windows, numbers: Ranges) -> None:
        self._windows, self._numbers, self.size = windows, numbers, numbers.size

    def bounds(self, numbers: np.ndarray) -> np.ndarray:
        return self._windows.bounds(self._numbers.at(numbers))

    def before(self, slots: np.ndarray) -> np.ndarray:
        return self._numbers.below(self._windows.before(slots))


@dataclass(frozen=True)
class Shuffle:
    """Windows in a new order in each epoch, with no regard to where they lie."""

    windows: Windows
    width: int
    seed: int
    lane: int | None  # its place among the lanes that are mixed

    def at(self, epochs: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The starts and stops of the windows at these places, and their streams."""
        bounds = self.windows.bounds(self.numbers(epochs, places)) + self.offsets(epochs)
        return np.vstack([bounds, places % MOST_STREAMS])

    def find(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """Where the epoch has the windows that may hold any of these slots."""
        slots = np.array([start - self.width + 1, stop]) - self.offsets(np.array([epoch]))
        return self.places(epoch, np.arange(*self.windows.before(slots)))

    def offsets(self, epochs: np.ndarray) -> np.ndarray:
        return below(self.keys(epochs), self.windows.slack + 1)

    def keys(self, epochs: np.ndarray) -> np.ndarray:
        return keys_of(self.seed, *([] if self.lane is None else [np.array([self.lane])]), epochs)

    def numbers(self, epochs: np.ndarray, places: np.ndarray) -> np.ndarray:
        return permuted(self.keys(epochs), places, self.windows.size)

    def places(self, epoch: int, numbers: np.ndarray) -> np.ndarray:
        return permuted(self.keys(np.array([epoch])), numbers, self.windows.size, inverse=True)


class InOrder(Shuffle):
    def numbers(self, epochs: np.ndarray, places: np.ndarray) -> np.ndarray:
        return places


class _Dealt(NamedTuple):
    """An epoch's chunks, stream after stream. One that two streams would share is cut in two."""

    places: np.ndarray
    firsts: np.ndarray  # the numbers of their first windows
    sizes: np.ndarray
    keys: np.ndarray


@dataclass(frozen=True)
class Streams(Shuffle):
    chunks: np.ndarray  # their sizes
    count: int  # a power of two
    _dealt: dict[int, _Dealt] = field(default_factory=dict)

    def numbers(self, epochs: np.ndarray, places: np.ndarray) -> np.ndarray:
        numbers, places = np.empty_like(places), Stretches(self.windows.size, self.count).at(places)
        for epoch, own in groups(epochs):
            dealt = self._deal(epoch)
            at = np.searchsorted(dealt.places, places[own], "right") - 1
            numbers[own] = dealt.firsts[at] + permuted(
                dealt.keys[at], places[own] - dealt.places[at], dealt.sizes[at]
            )
        return numbers

    def places(self, epoch: int, numbers: np.ndarray) -> np.ndarray:
        dealt = self._deal(epoch)
        order = np.argsort(dealt.firsts)
        at = order[np.searchsorted(dealt.firsts[order], numbers, "right") - 1]
        within = permuted(dealt.keys[at], numbers - dealt.firsts[at], dealt.sizes[at], inverse=True)
        return Stretches(self.windows.size, self.count).draws(dealt.places[at] + within)

    def _deal(self, epoch: int) -> _Dealt:
        if (dealt := self._dealt.get(epoch)) is None:
            key, size = int(self.keys(np.array([epoch]))[0]), self.windows.size
            order = np.argsort(keys_of(key, np.arange(len(self.chunks))))
            sizes = self.chunks[order]
            edges = np.unique(np.concatenate([np.cumsum(sizes), Stretches(size, self.count).firsts]))
            chunks, within = locate(sizes, edges[:-1])
            firsts = (np.cumsum(self.chunks) - self.chunks)[order[chunks]] + within
            dealt = _Dealt(edges[:-1], firsts, np.diff(edges), keys_of(key + 1, firsts))
            if len(self._dealt) > 1:
                self._dealt.clear()
            self._dealt[epoch] = dealt
        return dealt


def ranks_by_stream(streams: np.ndarray, global_size: int, world_size: int) -> np.ndarray:
    """The rank of each draw of some steps. Neighbouring ranks get neighbouring streams."""
    draws = np.arange(len(streams))
    order = np.argsort(draws // global_size * MOST_STREAMS + _PLACES[streams], kind="stable")
    sizes = np.minimum(global_size, len(draws) - draws // global_size * global_size)  # the last may be short
    ranks = np.empty_like(draws)
    ranks[order] = draws % global_size * world_size // sizes
    return ranks


class Gain(NamedTuple):
    """What was left of an epoch at a refresh, and what that added. The two are interleaved, each in its order."""

    kept: Ranges
    added: Shuffle
    # Another way to join them: it maps a place to one in `kept` and `added` end to end, or back.
    mix: Callable[[np.ndarray, bool], np.ndarray] | None = None

    def apart(self, places: np.ndarray) -> np.ndarray:
        if self.mix:
            return self.mix(places, False)
        new, earlier = spread([self.kept.size, self.added.windows.size], places)
        return earlier + new * self.kept.size

    def joined(self, places: np.ndarray) -> np.ndarray:
        if self.mix:
            return self.mix(places, True)
        counts, found = [self.kept.size, self.added.windows.size], []
        for new, nth in ((place >= counts[0], place) for place in places.tolist()):
            draws, nth = range(1, sum(counts) + 1), nth - new * counts[0]
            found.append(bisect.bisect(draws, nth, key=lambda end: spread_by_lane(counts, end)[new]))
        return np.array(found, np.int64)


@dataclass(frozen=True)
class Rest:
    """What is left of an epoch, in order: the places `left` of `shuffle`, joined by each of `gains` in turn."""

    shuffle: Shuffle
    epoch: int
    extent: object
    offset: int  # by which the epoch moved the windows
    left: Ranges
    gains: tuple[Gain, ...] = ()
    read: Ranges | None = None  # slots that the epoch has had, in windows of an earlier release

    @classmethod
    def whole(cls, shuffle: Shuffle, epoch: int, extent: object) -> "Rest":
        offset = int(shuffle.offsets(np.array([epoch]))[0])
        return cls(shuffle, epoch, extent, offset, Ranges.whole(shuffle.windows.size))

    def at(self, places: np.ndarray) -> np.ndarray:
        found, pending, places = (
            np.empty((3, len(places)), np.int64),
            np.arange(len(places)),
            self.left.at(places),
        )
        for gain in reversed(self.gains):
            places = gain.apart(places)
            if (new := places >= gain.kept.size).any():
                found[:, pending[new]] = gain.added.at(
                    np.full(new.sum(), self.epoch), places[new] - gain.kept.size
                )
            pending, places = pending[~new], gain.kept.at(places[~new])
        if len(pending):
            found[:, pending] = self.shuffle.at(np.full(len(places), self.epoch), places)
        return found

    def find(self, start: int, stop: int) -> np.ndarray:
        places = self.shuffle.find(self.epoch, start, stop)
        for gain in self.gains:
            added = gain.kept.size + gain.added.find(self.epoch, start, stop)
            places = gain.joined(np.append(gain.kept.places(places), added))
        return self.left.places(places)

    def grown(self, extent: object, gain: Gain) -> "Rest":
        left = Ranges.whole(gain.kept.size + gain.added.windows.size)
        return replace(self, extent=extent, left=left, gains=(*self.gains, gain))
