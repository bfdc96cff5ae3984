"""Decodes khmer-nltk's word CRF: text to character clusters, clusters to scores, scores to words.

A cluster costs four hash look-ups, since a run of clusters has one row of weights for all its features.
Scores are added in crfsuite's order, so they are the same doubles and ties fall the same way.
numba's cache notices edits only to this file, so every constant that the compiled code reads is here.
"""

import numpy as np

from khmer_assets.segmenter.compiling import compiled

# What a feature looks at. The first four are the text of 1 to 4 clusters.
ONE, TWO, THREE, FOUR, TYPE, FOREIGN, FIRST, LAST = range(8)
# The model's name for each feature, what it looks at, and where that starts from the cluster being labelled.
FEATURES = (
    ("kcc", ONE, 0), ("t", TYPE, 0), ("ns", FOREIGN, 0),
    ("kcc[-1]", ONE, -1), ("kcc[-1]t", TYPE, -1), ("kcc[-1:0]", TWO, -1), ("ns-1", FOREIGN, -1),
    ("BOS", FIRST, 0),
    ("kcc[-2]", ONE, -2), ("kcc[-2]t", TYPE, -2), ("kcc[-2:-1]", TWO, -2), ("kcc[-2:0]", THREE, -2),
    ("kcc[-3]", ONE, -3), ("kcc[-3]t", TYPE, -3), ("kcc[-3:0]", FOUR, -3), ("kcc[-3:-1]", THREE, -3),
    ("kcc[-3:-2]", TWO, -3),
    ("kcc[+1]", ONE, 1), ("kcc[+1]t", TYPE, 1), ("kcc[+1:0]", TWO, 0), ("ns+1", FOREIGN, 1),
    ("EOS", LAST, 0),
    ("kcc[+2]", ONE, 2), ("kcc[+2]t", TYPE, 2), ("kcc[+1:+2]", TWO, 1), ("kcc[0:+2]", THREE, 0),
    ("ns+2", FOREIGN, 2),
    ("kcc[+3]", ONE, 3), ("kcc[+3]t", TYPE, 3), ("kcc[+2:+3]", TWO, 2), ("kcc[+1:+3]", THREE, 1),
    ("kcc[0:+3]", FOUR, 0),
)  # fmt: skip
REACH = 3
VIEWS = np.array([view for _, view, _ in FEATURES])
# A feature's place in its row of weights.
SLOTS = np.array([np.count_nonzero(VIEWS[:at] == view) for at, view in enumerate(VIEWS)])
_OFFSETS = np.array([(REACH + offset) * 8 + view for _, view, offset in FEATURES])

# The weights begin with rows of eight at fixed places: zeros, the three flags, then each type of cluster.
ROW = 8
FOREIGN_ROW, FIRST_ROW, LAST_ROW, TYPE_ROWS = range(ROW, 5 * ROW, ROW)
LONGEST = 40  # characters; the model knows no longer text, and no type of a longer cluster
TYPES = ("NS", "C", "W", "S", "D", *(f"K{length}" for length in range(2, LONGEST + 1)))

SPACE, NEWLINE, BREAK, COENG = 0x20, 0x0A, 0x200B, 0x17D2
_TYPE_BITS, _KHMER, _ATTACHES, _DIGIT, _BLANK = 7, 8, 16, 32, 64


def _traits() -> np.ndarray:
    """One byte for each character up to the last that matters, and one for all the rest."""
    traits = np.zeros(0x3002, np.uint8)
    traits[0x1780:0x1800] = _KHMER | _ATTACHES
    traits[0x1780:0x17B4] = _KHMER | TYPES.index("C")  # consonants and independent vowels
    traits[0x17B4:0x17C9] |= TYPES.index("W")  # dependent vowels
    traits[0x17C9:0x17D1] |= TYPES.index("D")  # diacritics
    traits[COENG] |= TYPES.index("S")
    traits[[*b",.? ", 0x17D4, 0x17D5, *range(0x17D7, 0x17DC), *range(0x19E0, 0x1A00)]] = _KHMER  # signs
    traits[0x17E0:0x17EA] = _KHMER | _DIGIT
    traits[0x30:0x3A] = _DIGIT
    traits[[code for code in range(len(traits)) if chr(code).isspace()]] |= _BLANK
    return traits


_TRAITS = _traits()
# A text's hash is a polynomial in BASE, so the hash of a run of clusters follows from theirs.
BASE = np.uint64(0x9E3779B97F4A7C15)
_MIX = np.uint64(0xD6E8FEB86659FD93)
PREFIX, TERM = 1, 2


@compiled
def _trait(code: int) -> int:
    return _TRAITS[min(code, len(_TRAITS) - 1)]


@compiled
def _place(table: np.ndarray, key: np.uint64) -> int:
    """Where the key is in an open-addressed table of (key, value), or where it would go. No value is 0."""
    at = np.int64((key * _MIX) >> np.uint64(36)) & (len(table) - 1)
    while table[at, 1] and table[at, 0] != key:
        at = (at + 1) & (len(table) - 1)
    return at  # type: ignore[return-value]


@compiled
def fill_table(table: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
    for number in range(len(keys)):
        at = _place(table, keys[number])
        table[at, 0], table[at, 1] = keys[number], values[number]


@compiled
def _find_clusters(line: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> int:
    count, before, was = 0, BREAK, 0
    for at in range(len(line)):
        code = np.int64(line[at])
        trait = _trait(code)
        if code != BREAK:
            if before in (BREAK, SPACE) or code == SPACE:
                joins = False
            elif was & trait & _DIGIT:
                joins = True
            elif was & _KHMER:
                joins = before == COENG or trait & _ATTACHES != 0
            else:
                joins = not trait & _KHMER
            if not joins:
                starts[count] = at
                count += 1
            stops[count - 1] = at + 1
        before, was = code, trait  # type: ignore[assignment]
    return count


@compiled
def _find_rows(
    line: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    table: np.ndarray,
    rows: np.ndarray,
    runs: np.ndarray,
) -> None:
    """Gives each cluster, after REACH empty ones, the row of weights for each view that starts at it."""
    count = len(starts)
    rows[: (count + 2 * REACH) * 8] = 0
    for at in range(count):
        value, power, position, length = np.uint64(0), np.uint64(1), starts[at], stops[at] - starts[at]
        while position < stops[at] and line[position]:  # crfsuite reads a feature only as far as a NUL
            value, power, position = value * BASE + np.uint64(line[position]), power * BASE, position + 1
        runs[at, 0], runs[at, 1], runs[at, 2] = value, power, position < stops[at]
        own, kind = (at + REACH) * 8, _trait(line[starts[at]]) & _TYPE_BITS
        if length <= LONGEST:
            rows[own + TYPE] = TYPE_ROWS + ROW * (kind if length == 1 else length + 3)
        rows[own + FOREIGN] = 0 if kind else FOREIGN_ROW
    rows[REACH * 8 + FIRST], rows[(count - 1 + REACH) * 8 + LAST] = FIRST_ROW, LAST_ROW
    for at in range(count):
        value, ended = np.uint64(0), False
        for view in range(min(FOUR + 1, count - at)):
            if not ended:
                value, ended = value * runs[at + view, 1] + runs[at + view, 0], runs[at + view, 2] != 0
            rows[(at + REACH) * 8 + view] = table[_place(table, value * BASE + np.uint64(view)), 1]


@compiled
def _label(rows: np.ndarray, weights: np.ndarray, moves: np.ndarray, opens: np.ndarray) -> None:
    """Viterbi over the model's two labels, of which the first opens a word."""
    first = second = 0.0
    for at in range(len(opens)):
        opening = going_on = 0.0
        for feature in range(len(_OFFSETS)):
            row = np.uint64(rows[np.uint64(at * 8 + _OFFSETS[feature])]) + np.uint64(SLOTS[feature])
            opening, going_on = opening + weights[row, 0], going_on + weights[row, 1]
        if at:
            a, b, c, d = first + moves[0, 0], second + moves[1, 0], first + moves[0, 1], second + moves[1, 1]
            opening, going_on = opening + max(a, b), going_on + max(c, d)
            opens[at] = (b > a) + 2 * (d > c)  # each label's best predecessor, until the way back
        first, second = opening, going_on
    label = int(second > first)
    for at in range(len(opens) - 1, 0, -1):
        opens[at], label = 1 - label, (opens[at] >> label) & 1
    opens[0] = 1


@compiled
def _keep_terms(
    line: np.ndarray, starts: np.ndarray, stops: np.ndarray, terms: np.ndarray, opens: np.ndarray
) -> None:
    """Makes a word of each leftmost, longest term that the model split. `terms` holds their prefixes too."""
    at = 0
    while at < len(opens):
        value, end = np.uint64(0), at + 1
        for last in range(at, len(opens)):
            for position in range(starts[last], stops[last]):
                value = value * BASE + np.uint64(line[position])
            found = terms[_place(terms, value), 1]
            if not found:
                break
            if found == TERM:
                end = last + 1
        split = False
        for inner in range(at + 1, end):
            split, opens[inner] = split or opens[inner] != 0, 0
        if split:
            opens[at] = opens[end % len(opens)] = 1
        at = end


@compiled
def _write(
    line: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    opens: np.ndarray,
    gap: int,
    out: np.ndarray,
    size: int,
) -> int:
    """Appends the words that are not blank, with one `gap` between them, even where a word holds one."""
    begin, word, blank = size, size, True
    for at in range(len(opens)):
        if opens[at]:
            size = word = word if blank else size
            blank = True
            if size > begin and out[size - 1] != gap:
                out[size] = gap
                size += 1
        for position in range(starts[at], stops[at]):
            code = line[position]
            blank = blank and _trait(code) & _BLANK != 0
            if code != gap or (size > begin and out[size - 1] != gap):
                out[size] = code
                size += 1
    size = word if blank else size
    return size - 1 if size > begin and out[size - 1] == gap else size


@compiled
def split_words(
    text: np.ndarray,
    table: np.ndarray,
    weights: np.ndarray,
    moves: np.ndarray,
    terms: np.ndarray,
    longest: int,
    gap: int,
) -> np.ndarray:
    """Takes code points, with a NEWLINE after each line. Returns each line's words, with a BREAK after it."""
    starts, stops = np.empty(longest, np.int64), np.empty(longest, np.int64)
    rows, runs = np.empty((longest + 2 * REACH) * 8, np.uint32), np.empty((longest, 3), np.uint64)
    opens, out = np.empty(longest, np.uint8), np.empty(2 * len(text), np.uint32)
    begin = size = 0
    for end in range(len(text)):
        if text[end] == NEWLINE:
            line = text[begin:end]
            count = _find_clusters(line, starts, stops)
            if count:
                _find_rows(line, starts[:count], stops, table, rows, runs)
                _label(rows, weights, moves, opens[:count])
                if len(terms) > 1:
                    _keep_terms(line, starts, stops, terms, opens[:count])
                size = _write(line, starts, stops, opens[:count], gap, out, size)
            out[size] = BREAK
            begin, size = end + 1, size + 1
    return out[:size]
