"""Which window each rank reads at each step, through every change of hardware, data and mixture."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardmill.migrate import reader_state
from shardmill.reader.contents import groups
from shardmill.reader.order import ranks_by_stream
from shardmill.reader.phases import DRAWS, Cursor, Phase, PoolPosition
from shardmill.reader.pools import Pool, Validation
from shardmill.reader.rewrites import place_of


class Drawn(NamedTuple):
    """Windows in the order of their draws, as columns."""

    steps: np.ndarray
    ranks: np.ndarray
    lanes: np.ndarray
    earlier: np.ndarray  # the draws that its pool gave before it
    starts: np.ndarray  # in its pool's line
    slots: np.ndarray  # in the set's
    lengths: np.ndarray

    def only(self, chosen: np.ndarray | slice) -> "Drawn":
        return Drawn(*(column[chosen] for column in self))


class Schedule:
    def __init__(self, pools: Sequence[Pool], phases: Sequence[Phase]) -> None:
        """`pools` are those of the last phase. Earlier stages may have had others."""
        self.phases, named = list(phases), {pool.name: pool for pool in pools}
        self._validating = isinstance(pools[0], Validation)
        # For each phase, by the pool's place in its shares. A pool has none from before it was last rewritten.
        self.cursors: list[dict[int, Cursor]] = []
        self._places: dict[str, PoolPosition] = {}
        begun = {share.pool: n for n, phase in enumerate(phases) for share in phase.shares if share.carried}
        for number, phase in enumerate(phases):
            if number and phase.skipped:
                self.cursors.append(self.cursors[-1])
                continue
            self._places, cursors = self.places(phase.draw), {}
            for lane, share in enumerate(phase.shares):
                if (pool := named.get(share.pool)) and number >= begun.get(share.pool, 0):
                    place = (
                        place_of(pool, phase, lane)
                        if share.carried
                        else self._places.get(pool.name, PoolPosition())
                    )
                    kind = reader_state.EarlierCursor if phase.earlier else Cursor
                    cursors[lane] = kind(pool, phase, lane, place)
            self.cursors.append(cursors)

    def places(self, draw: int) -> dict[str, PoolPosition]:
        """Where a draw of the last phase leaves each pool."""
        if not self.cursors:
            return {}
        taken, cursors = self.phases[len(self.cursors) - 1].taken(draw), self.cursors[-1]
        return self._places | {
            each.pool.name: each.place(draw, taken[lane]) for lane, each in cursors.items()
        }

    def stage(self) -> list[int]:
        """The numbers of the last stage's phases."""
        return [number for number, phase in enumerate(self.phases) if phase.stage == self.phases[-1].stage]

    def drawn(self, number: int, step: int, steps: int, end: int) -> Drawn:
        """Every rank's windows in some steps of a phase, before the draw `end`."""
        phase = self.phases[number]
        draws = np.arange(min(end, phase.draws_before(step)), min(end, phase.draws_before(step + steps)))
        lanes, earlier = phase.lanes(draws)
        starts, stops, streams, slots = np.empty((4, len(draws)), np.int64)
        for lane, own in groups(lanes):
            cursor = self.cursors[number][lane]
            starts[own], stops[own], streams[own] = cursor.at(earlier[own])
            slots[own] = cursor.pool.slots(starts[own])
        if phase.earlier:
            ranks = reader_state.ranks_of(phase, draws)
        elif self._validating or phase.world_size == 1:
            ranks = (draws - phase.draw) % phase.world_size
        else:
            ranks = ranks_by_stream(streams, phase.global_size, phase.world_size)
        at = phase.step + (draws - phase.draw) // phase.global_size
        return Drawn(at, ranks, lanes, earlier, starts, slots, stops - starts)

    def hidden(self, number: int, drawn: Drawn) -> dict[int, np.ndarray]:
        """For those of these windows that have any, the tokens that must not be trained."""
        found, cursors = {}, self.cursors[number]
        if any(cursor.hidden(0) for cursor in cursors.values()):
            for row, (lane, draw, start) in enumerate(
                zip(drawn.lanes, drawn.earlier, drawn.starts, strict=True)
            ):
                ranges = cursors[lane].hidden(draw)
                if ranges and (slots := ranges.has(start + np.arange(cursors[lane].pool.width))).any():
                    found[row] = slots
        return found

    def step_of(self, number: int, lane: int, taken: int) -> int:
        """The step that draws a pool once it has given `taken` windows. It may lie before or after the phase."""
        phase = self.phases[number]
        draws = bisect.bisect(range(phase.origin + 1, DRAWS), taken, key=lambda end: phase.taken(end)[lane])
        return phase.step + (draws - phase.skipped) // phase.global_size
