"""A run is a list of phases, within each of which nothing changes. They are all that a checkpoint needs of its order.

The windows that all ranks take are counted as draws. A phase says which pool each draw takes, and a cursor which
window. Neither depends on the batch size or the ranks, which only say where one step ends and who gets which row.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardmill.reader.order import Gain, Rest, Shuffle
from shardmill.reader.pools import Pool
from shardmill.reader.sampling import Ranges, Stretches, draws_by_lane, interleave, spread, spread_by_lane

DRAWS = 1 << 62  # training ends only where int64 would overflow


class Share(NamedTuple):
    pool: str
    weight: float
    extent: Any
    size: int = 0  # the windows of a whole epoch
    left: int = 0  # the windows that the current epoch has not yet read
    carried: list[Any] | None = None  # what is left of that epoch, if the pool was rewritten


class Phase(NamedTuple):
    stage: int
    step: int  # its first. Each stage counts from 0
    draw: int  # its first, counted over all stages
    batch_size: int
    world_size: int
    seed: int
    shares: tuple[Share, ...]
    # A phase that only changes the batch size or the ranks goes on with the order of the one before it. That order
    # began `skipped` draws earlier, and `shares`, `done` and `into` describe that earlier draw.
    skipped: int = 0
    done: int = 0  # the stage's epochs before it. What an earlier stage left is epoch -1
    into: int = 0  # the draws of the epoch that is under way
    earlier: str = ""  # set if it has the order of `migrate/reader_state.py`

    @property
    def global_size(self) -> int:
        return self.batch_size * self.world_size

    @property
    def origin(self) -> int:
        return self.draw - self.skipped

    @property
    def counted(self) -> bool:
        """Whether an epoch is every window of every pool once. Otherwise pools are drawn by weight."""
        return not self.earlier and (len(self.shares) == 1 or not self.shares[0].weight)

    def draws_before(self, step: int) -> int:
        return self.draw + (step - self.step) * self.global_size

    def resized(self, step: int, draw: int, batch_size: int, world_size: int) -> "Phase":
        shares = tuple(share._replace(carried=None) for share in self.shares)
        sizes: Any = {"batch_size": batch_size, "world_size": world_size}
        return self._replace(step=step, draw=draw, skipped=draw - self.origin, shares=shares, **sizes)

    def lanes(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each draw: its pool, and how many the phase took of that before."""
        if not self.counted:
            lanes, earlier = interleave(self.seed + 2, draws, self._weights)
            return lanes, earlier - np.array(draws_by_lane(self.seed + 2, self.origin, self._weights))[lanes]
        sizes, left, draws = self._sizes, self._left, draws - self.origin
        (lanes, earlier), early = np.empty((2, len(draws)), np.int64), draws < sum(left)
        lanes[early], earlier[early] = spread(left, draws[early])
        epochs, places = np.divmod(draws[~early] - sum(left), sum(sizes))
        lanes[~early], places = spread(sizes, places)
        earlier[~early] = np.array(left)[lanes[~early]] + epochs * np.array(sizes)[lanes[~early]] + places
        return lanes, earlier

    def taken(self, draw: int) -> list[int]:
        """The windows that it takes of each pool before `draw`."""
        if not self.counted:
            before, after = (draws_by_lane(self.seed + 2, end, self._weights) for end in (self.origin, draw))
            return [b - a for a, b in zip(before, after, strict=True)]
        epochs, draws = self.position(draw)
        if epochs < 0:
            return spread_by_lane(self._left, draws)
        taken = spread_by_lane(self._sizes, draws)
        return [share.left + epochs * share.size + n for share, n in zip(self.shares, taken, strict=True)]

    def position(self, draw: int) -> tuple[int, int]:
        """Which of its whole epochs the draw is in, or -1 for the one that was under way, and how far in."""
        draws = draw - self.origin
        return (-1, draws) if draws < self._unfinished else divmod(draws - self._unfinished, sum(self._sizes))

    def progress(self, draw: int) -> tuple[int, int]:
        """`done` and `into` at a draw."""
        epochs, draws = self.position(draw)
        return (self.done, self.into + draws) if epochs < 0 else (self._first_whole + epochs, draws)

    def end(self, epochs: int | None) -> int:
        """The draw at which the stage has had that many epochs."""
        if epochs is None:
            return DRAWS
        whole = epochs - self._first_whole
        return (
            max(self.draw, self.origin + self._unfinished + whole * sum(self._sizes))
            if whole >= 0
            else self.draw
        )

    @property
    def _unfinished(self) -> int:
        """By weight, an epoch is as many windows as the pools hold together."""
        return sum(self._left) if self.counted else self.into and max(0, sum(self._sizes) - self.into)

    @property
    def _first_whole(self) -> int:
        return self.done + bool(self._unfinished or self.into)

    @property
    def _weights(self) -> list[float]:
        return [share.weight for share in self.shares]

    @property
    def _sizes(self) -> list[int]:
        return [share.size for share in self.shares]

    @property
    def _left(self) -> list[int]:
        return [share.left for share in self.shares]


class PoolPosition(NamedTuple):
    """Where a run stands in a pool."""

    rest: Rest | None = None
    epoch: int = 0  # the next to begin


class Cursor:
    """One pool in one phase: the rest of an epoch if there is one, and then whole epochs."""

    def __init__(self, pool: Pool, phase: Phase, lane: int, place: PoolPosition) -> None:
        self.pool, self.phase, self.lane, self.extent = pool, phase, lane, phase.shares[lane].extent
        self.shuffle, (rest, self.epoch) = self.shuffled(None, None), place
        if rest and rest.extent != self.extent:
            rest = rest.grown(self.extent, self.gain(rest))
        elif not rest and phase.counted and phase.shares[lane].left:  # it joins an epoch of the other pools
            rest, self.epoch = Rest.whole(self.shuffle, self.epoch, self.extent), self.epoch + 1
        self.rest, self.left, self.size = rest, rest.left.size if rest else 0, self.shuffle.windows.size
        self._of_rest, self._of_whole = (Stretches(size, self.stretches) for size in (self.left, self.size))

    @property
    def stretches(self) -> int:
        """The parts of an epoch that draws take in turn."""
        return 1

    def shuffled(self, since: Any, rest: Rest | None) -> Shuffle:
        """The pool's windows, or those that it has gained since `rest` was begun."""
        windows = self.pool.windows(self.extent, since, rest.offset if rest else None)
        return self.pool.shuffle(windows, self.phase.seed, self.lane)

    def gain(self, rest: Rest) -> Gain:
        return Gain(rest.left, self.shuffled(rest.extent, rest))

    def at(self, draws: np.ndarray) -> np.ndarray:
        """The starts, stops and streams of the windows that its draws take."""
        found, early = np.empty((3, len(draws)), np.int64), draws < self.left
        if self.rest and early.any():
            found[:, early] = self.rest.at(self._of_rest.at(draws[early]))
        if not early.all():
            epochs, places = np.divmod(draws[~early] - self.left, self.size)
            found[:, ~early] = self.shuffle.at(self.epoch + epochs, self._of_whole.at(places))
        return found

    def hidden(self, draw: int) -> Ranges | None:
        """The slots that a draw must not train."""
        return self.rest.read if self.rest and self.rest.read and draw < self.left else self.pool.hidden

    def epochs(self, draws: int) -> int:
        """The whole epochs that the first `draws` have begun."""
        return max(0, -(-(draws - self.left) // self.size))

    def draws(self, start: int, stop: int, epochs: int) -> Iterator[int]:
        """The draws that may read these slots, in the rest of the current epoch and in `epochs` whole ones."""
        if self.rest:
            yield from self._of_rest.draws(self.rest.find(start, stop)).tolist()
        for later in range(epochs):
            places = self.shuffle.find(self.epoch + later, start, stop)
            yield from (self.left + later * self.size + self._of_whole.draws(places)).tolist()

    def place(self, draw: int, taken: int) -> PoolPosition:
        """The pool's position at the run's `draw`. In counted epochs, all pools begin their next epoch together."""
        if self.phase.counted:
            epochs, inside = self.phase.position(draw)
        else:
            epochs, inside = (-1, taken) if taken < self.left else divmod(taken - self.left, self.size)
        if epochs < 0:
            rest = self.rest and replace(self.rest, left=self.rest.left.without(*self._of_rest.taken(taken)))
            return PoolPosition(rest, self.epoch)
        if not inside:
            return PoolPosition(None, self.epoch + epochs)
        rest = Rest.whole(self.shuffle, self.epoch + epochs, self.extent)
        left = rest.left.without(*self._of_whole.taken(taken - self.left - epochs * self.size))
        return PoolPosition(replace(rest, left=left), rest.epoch + 1)
