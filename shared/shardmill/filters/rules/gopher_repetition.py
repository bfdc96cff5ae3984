"""The repetition rules of MassiveText: Rae et al. 2021, "Scaling Language Models", table A1."""

from typing import Any

import numpy as np

from shardmill.base.compiling import helper, inlined, kernel
from shardmill.filters.texts import Items, Texts, share
from shardmill.recipe.filters import GopherRepetition

ENGLISH = True
LONGEST_TOP, LONGEST = 4, 10
_MIX = np.uint64(0x9E3779B97F4A7C15)
# `first` is the earliest equal run, by its place in the list, and only that one has a `count`.
_RUN = np.dtype([("hash", "<u8"), ("start", "<u4"), ("first", "<u4"), ("count", "<u4"), ("seen", "<u4")])


def measure(texts: Texts, options: GopherRepetition) -> dict[str, np.ndarray]:
    lines, words, measures = texts.lines, texts.words, {}
    paragraphs = Items(np.empty_like(lines.values), np.zeros_like(lines.firsts))
    _join_paragraphs(lines.values, lines.firsts, paragraphs.values, paragraphs.firsts)
    for name, items in (("paragraph", paragraphs), ("line", lines)):
        count, repeated, characters = items.repeats()
        measures[f"repeated_{name}s"] = share(repeated, count)
        measures[f"repeated_{name}_chars"] = share(characters, texts.lengths)
    most, characters = int(words.counts.max(initial=0)), np.zeros((LONGEST + 1, len(texts)), np.int64)
    room = np.empty(most + 1, _RUN), np.empty(16 * most + 2, np.uint32)
    _count_runs(words.values, words.firsts, *room, characters)
    for size in range(2, LONGEST + 1):
        name = "top" if size <= LONGEST_TOP else "repeated"
        measures[f"{name}_{size}gram_chars"] = share(characters[size], texts.lengths)
    return measures


@kernel
def _join_paragraphs(
    lines: np.ndarray, firsts: np.ndarray, paragraphs: np.ndarray, own_firsts: np.ndarray
) -> None:
    """Makes one line of each run of lines between blank ones."""
    count = 0
    for text in range(len(firsts) - 1):
        is_open = False
        for line in lines[firsts[text] : firsts[text + 1]]:
            if is_open and line.start < line.stop:
                last = paragraphs[count - 1]
                last.hash, last.length = _joined(last.hash, line.hash), last.length + 1 + line.length
            elif line.start < line.stop:
                paragraphs[count], count = line, count + 1
            is_open = line.start < line.stop
        own_firsts[text + 1] = count


@kernel
def _count_runs(
    all_words: np.ndarray, firsts: np.ndarray, runs: np.ndarray, slots: np.ndarray, characters: np.ndarray
) -> None:
    """A run of words can repeat only if the two that are a word shorter do, so few are left after pairs.

    `runs` is used from 1, so that 0 can stand for none.
    """
    for text in range(len(firsts) - 1):
        words = all_words[firsts[text] : firsts[text + 1]]
        count = len(words) - 1
        for at in range(count):
            run = runs[at + 1]
            run.hash, run.start = _joined(words[at].hash, words[at + 1].hash), at
        for size in range(2, LONGEST + 1):
            if count < 1:
                # Any run is then the most frequent, and the first is taken.
                if size <= min(LONGEST_TOP, len(words)):
                    characters[size, text] = _length(words, 0, size) + size - 1
                continue
            _count_equal(runs, count, slots)
            if size <= LONGEST_TOP:
                start, most = 0, 1
                for run in runs[1 : count + 1]:
                    if run.count > most:
                        start, most = run.start, run.count
                characters[size, text] = most * (_length(words, start, size) + size - 1)
            else:
                counted = 0  # no word counts twice
                for run in runs[1 : count + 1]:
                    if run.start >= counted:
                        if runs[run.first].seen:
                            characters[size, text] += _length(words, run.start, size)
                            counted = run.start + size
                        runs[run.first].seen = 1
            count = _lengthen(runs, count)


@helper
def _count_equal(runs: np.ndarray, count: int, slots: np.ndarray) -> None:
    """The table is sparse, and a new run takes the same branch as a known one, so that few are mispredicted."""
    bits = 1
    while 1 << bits < 8 * count:
        bits += 1
    slots[: 1 << bits] = 0
    for number in range(np.uint64(1), np.uint64(count + 1)):
        run = runs[number]
        at = run.hash >> np.uint64(64 - bits)
        runs[0].hash = run.hash
        while runs[slots[at]].hash != run.hash:
            at = (at + np.uint64(1)) & np.uint64((1 << bits) - 1)
        first = np.uint32(slots[at] + number * np.uint64(slots[at] == 0))
        slots[at], run.first, run.count, run.seen = first, first, 0, 0
        runs[first].count += 1


@helper
def _lengthen(runs: np.ndarray, count: int) -> Any:
    """Joins the neighbours that both repeat, moves them to the front, and returns their number."""
    for number in range(np.uint64(1), np.uint64(count + 1)):
        runs[number].seen = runs[runs[number].first].count > 1
    kept = np.uint64(1)
    for number in range(np.uint64(1), np.uint64(count)):
        run, following, longer = runs[number], runs[number + np.uint64(1)], runs[kept]
        both = run.seen & following.seen & np.uint32(following.start == run.start + 1)
        longer.hash, longer.start = _joined(run.hash, following.hash), run.start
        kept += np.uint64(both)
    return np.int64(kept) - 1


@inlined
def _joined(first: Any, second: Any) -> Any:
    return ((first ^ first >> np.uint64(29)) * _MIX + second) * _MIX


@helper
def _length(words: np.ndarray, start: int, size: int) -> int:
    total = 0
    for at in range(start, start + size):
        total += words[at].length
    return total
