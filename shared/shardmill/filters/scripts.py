"""What counts as a letter, and which scripts put no spaces between words."""

import functools
import unicodedata

import numpy as np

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
    return np.frombuffer("".join(map(unicodedata.category, map(chr, range(_SCRIPTS_END)))).encode(), "S2")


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
