"""The repetition rules of MassiveText: Rae et al. 2021, "Scaling Language Models", table A1."""

import numpy as np

from shardmill.base.compiling import helper, kernel
from shardmill.filters.texts import Items, Texts, share
from shardmill.recipe.filters import GopherRepetition

ENGLISH = True
LONGEST_TOP, LONGEST = 4, 10
_MIX = np.uint64(0x9E3779B97F4A7C15)
_RUN = np.dtype([("hash", "<u8"), ("start", "<u4"), ("slot", "<u4")])
_SLOT = np.dtype([("hash", "<u8"), ("count", "<u4"), ("seen", "<u4")])


def measure(texts: Texts, options: GopherRepetition) -> dict[str, np.ndarray]:
    measures, lines = {}, texts.lines.where(texts.lines["stop"] > texts.lines["start"])
    for name, items in (("paragraph", _paragraphs(texts.lines)), ("line", lines)):
        repeated = items.repeats()
        measures[f"repeated_{name}s"] = share(items.sum(repeated), items.counts)
        measures[f"repeated_{name}_chars"] = share(items.sum(items["length"] * repeated), texts.lengths)
    words, characters = texts.words, np.zeros((LONGEST + 1, len(texts)), np.int64)
    most = int(words.counts.max(initial=0))
    _count_runs(words.values, words.firsts, np.empty(most, _RUN), np.empty(4 * most + 2, _SLOT), characters)
    for size in range(2, LONGEST + 1):
        name = "top" if size <= LONGEST_TOP else "repeated"
        measures[f"{name}_{size}gram_chars"] = share(characters[size], texts.lengths)
    return measures


def _paragraphs(lines: Items) -> Items:
    """Runs of lines between blank ones."""
    filled = lines["stop"] > lines["start"]
    opens = filled & ~(np.roll(filled, 1) & (np.diff(lines.owners, prepend=-1) == 0))
    starts, paragraphs = np.flatnonzero(opens), lines.where(opens)
    if len(starts):
        places = (np.arange(len(filled)) - starts[np.cumsum(opens) - 1]).astype(np.uint64)
        paragraphs["hash"][:] = np.add.reduceat(lines["hash"] * filled * _MIX**places, starts)
        paragraphs["length"][:] = np.add.reduceat((lines["length"] + 1) * filled, starts) - 1
    return paragraphs


@kernel
def _count_runs(
    all_words: np.ndarray, firsts: np.ndarray, runs: np.ndarray, slots: np.ndarray, characters: np.ndarray
) -> None:
    """A run of words can repeat only if the one that is a word shorter does, so few are left after pairs."""
    for text in range(len(firsts) - 1):
        words = all_words[firsts[text] : firsts[text + 1]]
        count = len(words)
        for at in range(count):
            runs[at].hash, runs[at].start = words[at].hash, at
        for size in range(2, min(LONGEST, len(words)) + 1):
            count = _lengthen(words, size, runs[:count], slots)
            if size <= LONGEST_TOP:
                start, most = 0, 1
                for run in runs[:count]:
                    if slots[run.slot].count > most:
                        start, most = run.start, slots[run.slot].count
                characters[size, text] = most * (_length(words, start, size) + size - 1)
                continue
            counted = 0  # no word counts twice
            for run in runs[:count]:
                if run.start >= counted:
                    if slots[run.slot].seen:
                        characters[size, text] += _length(words, run.start, size)
                        counted = run.start + size
                    slots[run.slot].seen = 1


@helper
def _lengthen(words: np.ndarray, size: int, runs: np.ndarray, slots: np.ndarray) -> int:
    """Adds a word to each run, counts equal ones, and moves those that repeat to the front."""
    count, bits = len(runs), 1
    while count and runs[count - 1].start + size > len(words):
        count -= 1
    while 1 << bits < 2 * count:
        bits += 1
    for slot in slots[: 1 << bits]:
        slot.count, slot.seen = 0, 0
    for run in runs[:count]:
        run.hash = ((run.hash ^ run.hash >> np.uint64(29)) * _MIX + words[run.start + size - 1].hash) * _MIX
        at = np.int64(run.hash >> np.uint64(64 - bits))
        while slots[at].count and slots[at].hash != run.hash:
            at = (at + 1) & ((1 << bits) - 1)
        slots[at].hash, slots[at].count, run.slot = run.hash, slots[at].count + 1, at
    kept = 0
    for number in range(count):
        runs[kept] = runs[number]
        kept += slots[runs[number].slot].count > 1
    return kept


@helper
def _length(words: np.ndarray, start: int, size: int) -> int:
    total = 0
    for at in range(start, start + size):
        total += words[at].length
    return total
