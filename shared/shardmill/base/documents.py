"""A batch of tokenized documents, as flat arrays."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_intdigest

# One row a document. `row` counts from 1 within the piece, and `reasoning` is in characters. `hash`
# covers the ids. `origin` covers the source's conversation, so it is equal in every lane made from it.
# A conversation may become several documents, its parts. They are consecutive, and share `row` and `origin`.
TABLE = np.dtype(
    [
        ("length", "<u4"),
        ("trained", "<u4"),
        ("row", "<u4"),
        ("reasoning", "<u4"),
        ("hash", "<u8"),
        ("origin", "<u8"),
    ]
)


@dataclass(frozen=True)
class Documents:
    ids: np.ndarray
    mask: np.ndarray | None  # None for text, where every token is trained
    table: np.ndarray

    @cached_property
    def bounds(self) -> np.ndarray:
        return bounds_of(self.table["length"])

    def take(self, chosen: np.ndarray) -> "Documents":
        """The documents at the ascending indexes `chosen`."""
        if len(chosen) == len(self.table):
            return self
        # Neighbours are copied as one slice, so dropping a few documents costs one pass.
        runs = np.flatnonzero(np.diff(chosen, prepend=-2, append=-2) != 1)
        starts, stops = self.bounds[chosen[runs[:-1]]], self.bounds[chosen[runs[1:] - 1] + 1]
        mask = None if self.mask is None else gather(self.mask, starts, stops)
        return Documents(gather(self.ids, starts, stops), mask, self.table[chosen])


def bounds_of(lengths: np.ndarray) -> np.ndarray:
    """Each document's first offset, and then the total."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=bounds[1:])
    return bounds


def gather(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    slices = [values[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
    return slices[0] if len(slices) == 1 else np.concatenate([values[:0], *slices])


def hashes_of(ids: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    view = np.ascontiguousarray(ids).data
    spans = zip(starts.tolist(), stops.tolist(), strict=True)
    return np.array([xxh3_64_intdigest(view[a:b]) for a, b in spans], np.uint64)


def sums_of(mask: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The trained tokens of each span. They are counted 64 at a time, since `reduceat` widens the whole mask."""
    bits, words = np.packbits(mask, bitorder="little"), np.zeros(len(mask) // 64 + 1, "<u8")
    words.view(np.uint8)[: len(bits)] = bits
    totals = bounds_of(np.bitwise_count(words))

    def before(slots: np.ndarray) -> np.ndarray:
        word, lower = slots >> 6, (np.uint64(1) << (slots & 63).astype(np.uint64)) - np.uint64(1)
        return totals[word] + np.bitwise_count(words[word] & lower)

    return before(stops) - before(starts)


def last_parts(rows: np.ndarray) -> np.ndarray:
    """The index of each record's last document, from a table's `row`."""
    return np.flatnonzero(np.diff(rows.astype(np.int64), append=-1))


def with_other_parts(rows: np.ndarray, indexes: np.ndarray) -> np.ndarray:
    """The ascending indexes of all documents of the records that have one at `indexes`."""
    return np.flatnonzero(np.isin(rows, rows[indexes]))
