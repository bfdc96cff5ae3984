"""What counts as a letter, and which scripts put no spaces between words."""

import functools
import unicodedata
from pathlib import Path

import numpy as np

from shardmill.base.compiling import cached_bytes, kernel

_SCRIPTS_END, _IDEOGRAPHS_END = 0x20000, 0x40000
WORD = 6
# Ranges of code points, and how much of a `WORD` each of their characters is.
UNSPACED = [
    (0x0E00, 0x109F, 1),
    (0x1780, 0x17FF, 1),
    (0x3040, 0x9FFF, 3),
    (0xF900, 0xFAFF, 3),
    (0x20000, 0x323AF, 3),
]
UNSPACED_LANGUAGES = frozenset({"dz", "ja", "km", "lo", "my", "th", "wuu", "yue", "zh"})


@functools.cache
def categories() -> np.ndarray:
    """The Unicode category of each code point of the first two planes. The next two hold only ideographs."""

    def look_up() -> bytes:
        return "".join(map(unicodedata.category, map(chr, range(_SCRIPTS_END)))).encode()

    name = f"categories.{unicodedata.unidata_version}"
    return np.frombuffer(cached_bytes(Path(__file__), name, look_up), "S2")


def count_unspaced(points: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """For each text, its characters in scripts without spaces."""
    counts = np.zeros(len(bounds) - 1, np.int64)
    _count_in_ranges(points, bounds, np.array(UNSPACED, np.uint32), counts)
    return counts


@kernel
def _count_in_ranges(points: np.ndarray, bounds: np.ndarray, ranges: np.ndarray, counts: np.ndarray) -> None:
    for text in range(len(counts)):
        own, highest = points[bounds[text] : bounds[text + 1]], np.uint32(0)
        for at in range(len(own)):
            highest = max(highest, own[at])
        for number in range(len(ranges)):
            first, last, count = ranges[number, 0], ranges[number, 1], 0
            for at in range(len(own) if highest >= first else 0):
                count += (first <= own[at]) & (own[at] <= last)
            counts[text] += count


@functools.cache
def fold_table() -> np.ndarray:
    """Each code point in lower case, or 0 if it is no letter, digit or mark. UTF-8 widths are kept."""
    table, kinds = np.zeros(0x110000, np.uint32), categories()
    table[:_IDEOGRAPHS_END] = np.arange(_IDEOGRAPHS_END)
    for point in np.flatnonzero((kinds == b"Lu") | (kinds == b"Lt")).tolist():
        lower = chr(point).lower()
        if len(lower) == 1 and len(lower.encode()) == len(chr(point).encode()):
            table[point] = ord(lower)
    classes = kinds.astype("S1")
    table[:_SCRIPTS_END] *= (classes == b"L") | (classes == b"N") | (classes == b"M")
    return table
