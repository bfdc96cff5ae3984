"""A batch of texts as filters see it. Words and lines are found once, for all the filters that ask."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardmill.base.documents import bounds_of
from shardmill.filters.scripts import UNSPACED
from shardmill.filters.words import (
    LINE,
    WORD,
    character_kinds,
    count_repeats,
    split_lines,
    split_words,
)

# Characters of a batch. Its words and lines then stay in the processor's cache, and the next batch reuses the memory.
BATCH = 500_000


@dataclass(frozen=True)
class Items:
    """The words or lines of all the texts, end to end."""

    values: np.ndarray
    firsts: np.ndarray  # each text's first item, and then the total

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[name]

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.firsts)

    def sum(self, values: np.ndarray) -> np.ndarray:
        """For each text, the sum of its items' `values`."""
        sums, filled = np.zeros(len(self.counts), np.int64), self.counts > 0
        sums[filled] = np.add.reduceat(values, self.firsts[:-1][filled], dtype=np.int64)
        return sums

    def repeats(self) -> np.ndarray:
        """For each text, its lines that are not blank, those that repeat an earlier one, and their characters."""
        counts, room = np.zeros((3, len(self.counts)), np.int64), 8 * int(self.counts.max(initial=0)) + 2
        count_repeats(self.values, self.firsts, np.empty(room, np.uint32), counts)
        return counts


@dataclass(eq=False)
class Texts:
    strings: list[str]
    shared: dict[Any, Any] = field(default_factory=dict)  # between a filter's `rewrite` and its `measure`

    def __len__(self) -> int:
        return len(self.strings)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.fromiter(map(len, self.strings), np.int64, len(self))

    @cached_property
    def bounds(self) -> np.ndarray:
        return bounds_of(self.lengths + 1)

    @cached_property
    def points(self) -> np.ndarray:
        """The code points, with a line feed after each text."""
        return np.frombuffer("\n".join([*self.strings, ""]).encode("utf-32-le", "surrogatepass"), np.uint32)

    @cached_property
    def words(self) -> Items:
        return self._split(split_words, WORD)

    @cached_property
    def lines(self) -> Items:
        return self._split(split_lines, LINE)

    @cached_property
    def unspaced(self) -> np.ndarray:
        """Which texts are mostly in a script that puts no spaces between words."""
        places = np.flatnonzero(self.points >= UNSPACED[0][0])
        points = self.points[places]
        found = np.logical_or.reduce([(first <= points) & (points <= last) for first, last, _ in UNSPACED])
        return 3 * np.diff(np.searchsorted(places[found], self.bounds)) > self.lengths

    def _split(self, kernel: Any, dtype: np.dtype) -> Items:
        # Untouched pages cost nothing, so there is room for an item at every character.
        values, firsts = np.empty(len(self.points) + 2, dtype), np.zeros(len(self) + 1, np.int64)
        kernel(self.points, self.bounds, character_kinds(), values, firsts)
        return Items(values[: firsts[-1]], firsts)


class Batch(NamedTuple):
    """Some of a piece's texts."""

    indexes: np.ndarray
    texts: Texts

    def only(self, wanted: np.ndarray) -> "Batch":
        if wanted.all():
            return self
        return Batch(self.indexes[wanted], Texts(list(itertools.compress(self.texts.strings, wanted))))


def batches(strings: list[str]) -> Iterator[Batch]:
    numbers = Texts(strings).bounds[:-1] // BATCH
    for start, stop in itertools.pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)), len(strings)]):
        yield Batch(np.arange(start, stop), Texts(strings[start:stop]))


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.maximum(whole, 1)
