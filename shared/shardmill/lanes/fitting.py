"""Conversations as a row holds them: a long one is cut after the last whole reply that fits.

Two that differ only past the cut are one document to the model, so they are compared as they are written.
"""

from dataclasses import dataclass

import numpy as np

from shardmill.base.documents import hashes_of, sums_of
from shardmill.base.store import Store
from shardmill.filters.derived import Derived
from shardmill.filters.duplicates import SeenHashes

# `length` is 0 where no reply fits. `hash` covers the ids up to the last trained one, which is where a cut
# ends, so it is equal for a long conversation and a short one that it goes on from.
WRITTEN = np.dtype([("length", "<u4"), ("trained", "<u4"), ("hash", "<u8"), ("cut", "?")])


@dataclass(frozen=True)
class Fit:
    width: int

    def is_measured(self, key: str, store: Store) -> bool:
        return self._stored(key, store).exists()

    def read(self, key: str, store: Store) -> np.ndarray:
        return self._stored(key, store).read()[0]

    def measure(self, key: str, store: Store) -> None:
        """A worker does this for each piece, and stores the result beside it."""
        if self.is_measured(key, store):
            return
        documents = store.documents(key)
        mask, table, starts = documents.mask, documents.table, documents.bounds[:-1]
        written = np.zeros(len(table), WRITTEN)
        if mask is not None:
            ends = np.r_[0, np.flatnonzero(mask > np.r_[mask[1:], np.uint8(0)]) + 1]
            stops = ends[np.searchsorted(ends, starts + np.minimum(table["length"], self.width), "right") - 1]
            stops, fits = np.maximum(stops, starts), stops > starts
            written["cut"] = table["length"] > self.width
            written["length"] = np.where(written["cut"], stops - starts, table["length"])
            written["trained"][fits] = sums_of(mask, starts[fits], stops[fits])
            written["hash"] = hashes_of(documents.ids, starts, stops)
        self._stored(key, store).write(written)

    def _stored(self, key: str, store: Store) -> Derived:
        return Derived(store, key, f"fit-{self.width}")


class CutCopies:
    """Finds conversations that are equal as written, where one of the two was cut. The lane finds the others."""

    def __init__(self) -> None:
        self._seen, self._cut = SeenHashes(), set[int]()

    def add(self, written: np.ndarray) -> np.ndarray:
        """Returns which of them repeat an earlier one."""
        hashes, cut = written["hash"], written["cut"]
        repeated = self._seen.add(hashes)
        self._cut.update(hashes[cut & ~repeated].tolist())
        whole = np.flatnonzero(repeated & ~cut)
        repeated[whole] = [value in self._cut for value in hashes[whole].tolist()]
        return repeated
