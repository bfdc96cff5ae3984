"""Assigns lengths to as few rows as it can find. Long texts, which are split anyway, fill the gaps."""

import bisect
from collections.abc import Iterator

import numpy as np

from shardmill.base.shuffling import scramble

GOOD_FILL = 0.997
REPAIRS = 6
TRIES = 48  # candidates for one row, beyond those that it takes to fill it
_STRIDE = 40503  # 2^16 over the golden ratio: consecutive multiples spread evenly


def pack(lengths: np.ndarray, width: int) -> np.ndarray:
    """Each length's row. Rows are numbered from 0, and none is empty."""
    order = np.argsort(-lengths, kind="stable")
    descending = lengths[order]
    found = _best_fit(descending, width)
    # No two lengths above half a row share one.
    enough = max(np.ceil(lengths.sum() / (GOOD_FILL * width)), np.count_nonzero(2 * lengths > width))
    for attempt in range(REPAIRS):
        if count_rows(found) <= enough or descending[0] == descending[-1]:
            break
        found = _repaired(descending, found, width, attempt)
    rows = np.empty(len(lengths), np.int64)
    rows[order] = found
    return rows


def count_rows(rows: np.ndarray) -> int:
    return int(rows.max(initial=-1)) + 1


def _best_fit(descending: np.ndarray, width: int) -> np.ndarray:
    """Each length goes into the tightest gap that holds it."""
    having: dict[int, list[int]] = {}  # a gap -> the rows that have it
    # No two lengths above half a row share one, so each opens its own.
    opened = long = int(np.count_nonzero(2 * descending > width))
    for length, first, count in _runs(descending[:long]):
        having[width - length] = list(range(first, first + count))
    gaps, rows, repeats = list(having), [], []  # the gaps are distinct and ascending
    for length, _, count in _runs(descending[long:]):
        while count:
            at = bisect.bisect_left(gaps, length)
            if at == len(gaps):
                gap, row, opened = width, opened, opened + 1
            else:
                gap = gaps[at]
                row = having[gap].pop()
                if not having[gap]:
                    del gaps[at], having[gap]
            placed = min(count, gap // length)  # the gap stays the tightest for as long as it fits
            rows.append(row)
            repeats.append(placed)
            count, gap = count - placed, gap - placed * length
            if gap in having:
                having[gap].append(row)
            else:
                having[gap] = [row]
                bisect.insort(gaps, gap)
    return np.r_[np.arange(long), np.repeat(np.array(rows, np.int64), repeats)]


def _runs(values: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """The value, first position and size of each run of equal values."""
    firsts = np.flatnonzero(np.diff(values, prepend=-1))
    sizes = np.diff(firsts, append=len(values))
    return zip(values[firsts].tolist(), firsts.tolist(), sizes.tolist(), strict=True)


def _repaired(descending: np.ndarray, rows: np.ndarray, width: int, attempt: int) -> np.ndarray:
    """Packs the loose rows again, with some tight ones to draw on, and keeps the better packing."""
    filled = np.bincount(rows, descending).astype(np.int64)
    loose = filled < GOOD_FILL * width
    opened = loose | (scramble(attempt, np.arange(len(filled))) % len(filled) < 2 * np.count_nonzero(loose))
    own = opened[rows] | (attempt == 0)
    repacked = rows.copy()
    repacked[own] = len(filled) + _least_slack(descending[own], width)
    repacked = np.unique(repacked, return_inverse=True)[1]

    def cost(candidate: np.ndarray) -> tuple[int, int]:
        """Of two packings in as many rows, the one whose slack is in fewer is nearer to saving a row."""
        return count_rows(candidate), -int((np.bincount(candidate, descending).astype(np.int64) ** 2).sum())

    return min(rows, repacked, key=cost)


def _least_slack(descending: np.ndarray, width: int) -> np.ndarray:
    """Opens each row with the longest length, and fills it with the best subset of some others.

    Best fit leaves gaps when there is nothing short to put in them. Exact sums need nothing short.
    """
    left, owners = descending[::-1].tolist(), list(range(len(descending) - 1, -1, -1))
    rows, row, turn = [0] * len(left), 0, 0
    while left:
        gap, rows[owners.pop()] = width - left.pop(), row
        fitting = bisect.bisect_right(left, gap)
        if fitting:
            tried: dict[int, int] = {}  # a position in `left` -> the sums that were possible before it
            sums, limit, at = 1, (2 << gap) - 1, fitting - 1
            for _ in range(TRIES + 2 * gap // left[fitting // 2]):
                if at not in tried:
                    tried[at], sums = sums, (sums | sums << left[at]) & limit
                    if sums >> gap or len(tried) == fitting:
                        break
                turn += _STRIDE
                at = (turn & 0xFFFF) * fitting >> 16
            total, chosen = sums.bit_length() - 1, []
            for at, before in reversed(tried.items()):
                if not before >> total & 1:
                    chosen.append(at)
                    total -= left[at]
            for at in sorted(chosen, reverse=True):
                rows[owners.pop(at)] = row
                del left[at]
        row += 1
    return np.array(rows, np.int64)


# A stretch of the item `item`, in the row `row`.
FRAGMENT = np.dtype([("item", "<i8"), ("length", "<i8"), ("row", "<i8")])
NO_FRAGMENTS = np.zeros(0, FRAGMENT)
SPLIT = -1  # the row of an item that went into fragments
NARROWEST = 16


def split_into_gaps(
    lengths: np.ndarray, chained: np.ndarray, rows: np.ndarray, width: int, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Empties rows that hold only a part of a long text into at most `most` gaps, the widest first.

    Returns the items' new rows, and the fragments.
    """
    splittable = np.flatnonzero(chained & (lengths == width))
    if not len(splittable):
        return rows, NO_FRAGMENTS
    gaps = width - np.bincount(rows, lengths).astype(np.int64)
    widest = np.argsort(-gaps, kind="stable")[:most]
    widest = widest[gaps[widest] >= max(NARROWEST, width // 100)]
    spaces = list(zip(gaps[widest].tolist(), widest.tolist(), strict=True))[::-1]
    fragments: list[tuple[int, int, int]] = []
    count = min(len(splittable), int(gaps[widest].sum()) // width)
    for item in splittable[np.arange(count) * len(splittable) // max(count, 1)].tolist():
        left, own = width, []
        while left and spaces:
            gap, row = spaces.pop()
            length = min(gap, left)
            length -= left - length == 1  # a last token is never left alone
            own.append((item, length, row))
            left -= length
            if gap - length >= NARROWEST and not left:
                spaces.append((gap - length, row))
        if left:
            break
        fragments += own
    found, kept = np.array(fragments, FRAGMENT), np.ones(count_rows(rows), bool)
    kept[rows[found["item"]]] = False
    numbers = np.where(kept, kept.cumsum() - 1, SPLIT)
    found["row"] = numbers[found["row"]]
    return numbers[rows], found


def pack_exactly(
    lengths: np.ndarray, chained: np.ndarray, width: int, count: int, most: int
) -> list[np.ndarray]:
    """The items' rows and at most `most` fragments, in exactly `count` rows. Nothing, if no such packing is found."""
    rows, fragments = split_into_gaps(lengths, chained, pack(lengths, width), width, most)
    used, whole = count_rows(rows), np.flatnonzero(rows != SPLIT)
    # Each row that is left over gets one item from a row that has another.
    others = np.delete(whole, np.unique(rows[whole], return_index=True)[1])
    if not 0 <= count - used <= len(others):
        return []
    longest = others[np.argsort(-lengths[others], kind="stable")[: count - used]]
    rows[longest] = np.arange(used, count)
    return [rows.astype(np.int32), fragments]
