"""Tells which spans belong together: the parts of a split document, and the passages of a continuous text."""

from typing import NamedTuple

import numpy as np

from shardmill.base.shuffling import uniform
from shardmill.release.index import SetRecord, ShardRecord
from shardmill.shard_formats.spans import CONTINUED, HEADLESS, UNFINISHED

# Flags that an export adds to its copy of the spans.
PASSAGE = 1 << 14  # of a continuous text
FOLLOWS = 1 << 15  # it goes on from the span before it
RUN_TOKENS = 1 << 20  # of a continuous text, with no other document between them
OPEN_DOCUMENTS = 1 << 17
PLACE = ["lane", "file", "piece", "row"]


class Marker:
    """Marks the spans of one stream of a set, given in order, and numbers their lanes as the set does."""

    def __init__(self, record: SetRecord) -> None:
        self._record, self._last = record, (-1, -1, -1, -1)
        self._ends_short: dict[tuple[str, ...], bool] = {}  # whether the last shard of these lanes did

    def mark(self, shard: ShardRecord, spans: np.ndarray) -> np.ndarray:
        lanes, spans = self._record.lanes, spans.copy()
        spans["lane"] = np.array([list(lanes).index(name) for name in shard.lanes])[spans["lane"]]
        # `packed` has shuffled the passages, so each is a document.
        if self._record.spec.packs_rows or not len(spans):
            return spans
        flags = spans["flags"]
        # Where a short row divides a document, the tokens between its parts are gone.
        after_gap = (flags & CONTINUED != 0) & (
            (spans["start"] > 0) | self._ends_short.get(shard.lanes, False)
        )
        self._ends_short[shard.lanes] = int(spans["start"][-1] + spans["length"][-1]) < shard.slots
        flags[after_gap] ^= CONTINUED | HEADLESS
        for number, lane in enumerate(lanes.values()):
            if lane.continuous:
                flags[(spans["lane"] == number) & np.isin(spans["file"], lane.continuous)] |= PASSAGE
        chosen = np.flatnonzero((flags & (PASSAGE | CONTINUED) != 0) & (flags & HEADLESS == 0))
        pairs = zip(spans[PLACE][chosen - 1].tolist(), spans[PLACE][chosen].tolist(), strict=True)
        for at, (before, own) in zip(chosen.tolist(), pairs, strict=True):
            before = before if at else self._last
            if before == own if flags[at] & CONTINUED else before[:2] == own[:2] and before < own:
                flags[at] |= FOLLOWS
        self._last = spans[PLACE][-1].item()
        return spans


class Numbered(NamedTuple):
    """For each span: its document, and for a passage the tokens before it and the runs of its whole text."""

    numbers: np.ndarray
    offsets: np.ndarray
    runs: np.ndarray

    def draws(self, seed: int) -> np.ndarray:
        """From 0 to 1, and equal within a run. A text's runs are evenly spaced, in their order."""
        return (self.offsets // RUN_TOKENS + uniform(seed, self.numbers)) / self.runs


class Numbering:
    """Numbers documents in the order of their marked spans. Spans that belong together share a number."""

    def __init__(self, runs: dict[int, int]) -> None:
        """`runs` has those of each continuous text, once a numbering has been through all of the spans."""
        self._count, self._open, self._runs = 0, dict[tuple[int, ...], int](), runs
        self._text = self._offset = 0

    def of(self, spans: np.ndarray) -> Numbered:
        numbers = np.arange(self._count, self._count + len(spans))
        offsets, runs = np.zeros_like(numbers), np.ones_like(numbers)
        self._count += len(spans)
        parts = np.flatnonzero(spans["flags"] & (CONTINUED | UNFINISHED | PASSAGE))
        for at, (_, length, lane, flags, *record) in zip(parts.tolist(), spans[parts].tolist(), strict=True):
            if flags & PASSAGE:
                if not flags & FOLLOWS:
                    self._text, self._offset = int(numbers[at]), 0
                self._runs[self._text] = max(self._runs.get(self._text, 1), 1 + self._offset // RUN_TOKENS)
                numbers[at], offsets[at], runs[at] = self._text, self._offset, self._runs[self._text]
                self._offset += length
                continue
            if flags & CONTINUED:
                numbers[at] = self._open.pop((lane, *record), numbers[at])
            if flags & UNFINISHED:
                self._open[lane, *record] = int(numbers[at])
        if len(self._open) > 2 * OPEN_DOCUMENTS:  # one whose end was cut never closes
            self._open = dict(list(self._open.items())[-OPEN_DOCUMENTS:])
        return Numbered(numbers, offsets, runs)
