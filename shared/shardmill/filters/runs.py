"""Cuts held-out texts into the runs of words that count as a match.

Text is reduced to its letters, so that case, spacing, punctuation and token boundaries cannot hide a match.
Unspaced scripts are counted by characters: two Chinese or Japanese characters make a word, and so do six of Khmer,
Thai, Lao, Burmese or Tibetan.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from shardmill.base.documents import bounds_of
from shardmill.filters.scripts import UNSPACED, WORD, fold_table

# A text that is too short for a run is matched whole, if it has these many words, and bytes that are no digits.
FEWEST_WORDS, FEWEST_BYTES = 5, 8
LONGEST_INSTRUCTION = 100  # words. What many texts share beyond that is a passage, and stays held out


class Runs(NamedTuple):
    """Ranges of words."""

    starts: np.ndarray
    stops: np.ndarray

    def where(self, chosen: np.ndarray) -> "Runs":
        return Runs(self.starts[chosen], self.stops[chosen])


@functools.cache
def _weights() -> np.ndarray:
    table = np.zeros(0x110000, np.uint8)
    for first, last, weight in UNSPACED:
        table[first : last + 1] = weight
    return table


class Words(NamedTuple):
    """A batch of texts. In an unspaced script, each character is a word of less than full weight."""

    letters: np.ndarray  # of all the texts, end to end
    offsets: np.ndarray  # each word's place in `letters`, and then their length
    weights: np.ndarray
    firsts: np.ndarray  # each text's first word, and then the total

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        points = np.frombuffer(" ".join(["", *texts]).encode("utf-32-le", "surrogatepass"), "<u4")
        points = fold_table()[points]
        is_letter, own = points != 0, _weights()[points]
        spaced = is_letter & (own == 0)
        starts = np.flatnonzero((own[1:] != 0) | (spaced[1:] & ~spaced[:-1])) + 1
        widths = (np.uint8(1) + (points >= 0x80) + (points >= 0x800) + (points >= 0x10000)) * is_letter
        return cls(
            np.frombuffer(points[is_letter].tobytes().decode("utf-32-le").encode(), np.uint8),
            bounds_of(widths)[np.append(starts, len(points))].astype(np.int32),
            np.where(own[starts], own[starts], np.uint8(WORD)),
            np.searchsorted(starts, bounds_of(np.array([len(text) + 1 for text in texts], np.int64))),
        )

    @property
    def texts(self) -> Runs:
        return Runs(self.firsts[:-1], self.firsts[1:])

    def text_of(self, words: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.firsts, words, "right") - 1

    def runs(self, words: int, least_bytes: int) -> Runs:
        """One run from each word on: `words` words, or more where they have under `least_bytes` of letters."""
        weights, starts = bounds_of(self.weights), np.arange(len(self.weights))
        stops = np.maximum(
            np.searchsorted(weights, weights[:-1] + words * WORD),
            np.searchsorted(self.offsets, self.offsets[:-1] + least_bytes),
        )
        return Runs(starts, stops).where(stops <= np.repeat(self.firsts[1:], np.diff(self.firsts)))

    def matched(self, runs: Runs, common: np.ndarray, words: int) -> Runs:
        """What counts as a match, given which of `runs` many texts share.

        The words of common runs are an instruction, and are cut out. Each stretch that is left is matched by its
        runs, or whole if it has none. A text with no such stretch is matched whole, with its instruction.
        """
        cut, weights = self._covered(runs.where(common)), bounds_of(self.weights)
        shared = self._stretches(cut)
        passages = weights[shared.stops] - weights[shared.starts] > LONGEST_INSTRUCTION * WORD
        cut &= ~self._covered(shared.where(passages))
        cut_before, digits = bounds_of(cut), bounds_of(self.letters <= ord("9"))

        def lacking(stretches: Runs, found: np.ndarray) -> Runs:
            """Those that are long enough, and in which none of `found` starts."""
            starts, stops = stretches
            first, last = self.offsets[starts], self.offsets[stops]
            return stretches.where(
                (np.searchsorted(found, starts) == np.searchsorted(found, stops))
                & (weights[stops] - weights[starts] >= min(words, FEWEST_WORDS) * WORD)
                & (last - first - (digits[last] - digits[first]) >= FEWEST_BYTES)
            )

        runs = runs.where(cut_before[runs.starts] == cut_before[runs.stops])
        runs = _merged(runs, lacking(self._stretches(~cut), runs.starts))
        return _merged(runs, lacking(self.texts, runs.starts))

    def _covered(self, runs: Runs) -> np.ndarray:
        opened, closed = (np.bincount(edges, minlength=len(self.offsets)) for edges in runs)
        return np.cumsum(opened - closed)[:-1] > 0

    def _stretches(self, chosen: np.ndarray) -> Runs:
        """The longest runs of chosen words within each text."""
        edges = np.diff(chosen, prepend=False, append=False)
        edges[self.firsts] = True
        places = np.flatnonzero(edges)
        return Runs(places[:-1], places[1:]).where(chosen[places[:-1]])


def _merged(runs: Runs, more: Runs) -> Runs:
    places = np.searchsorted(runs.starts, more.starts)
    return Runs(np.insert(runs.starts, places, more.starts), np.insert(runs.stops, places, more.stops))
