"""One piece of a lane: which of its documents are still in, and why the others are not."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardmill.base.documents import Documents
from shardmill.base.errors import DamagedStore
from shardmill.base.store import PieceAccount, Store
from shardmill.filters.derived import Derived
from shardmill.lanes.account import OpenAccount
from shardmill.lanes.fitting import Fit
from shardmill.lanes.funnel import Place


class PieceSlice(NamedTuple):
    """Some documents of one piece, as a shard's recipe names them."""

    key: str
    file: int  # the lock's id
    piece: int
    spans: tuple[tuple[int, int], ...]  # ascending ranges of document indexes

    def documents(self, store: Store) -> Documents:
        return store.documents(self.key).take(np.concatenate([np.arange(a, b) for a, b in self.spans]))


class TableCache:
    """A lane's latest tables. Planning asks for each several times, and reading one checks its sum."""

    BYTES = 16 << 20

    def __init__(self, store: Store) -> None:
        self._store, self._size = store, 0
        self._tables: OrderedDict[str, np.ndarray] = OrderedDict()

    def get(self, key: str, known: np.ndarray | None = None) -> np.ndarray:
        if key not in self._tables:
            self._tables[key] = self._store.table(key) if known is None else known
            self._size += self._tables[key].nbytes
        self._tables.move_to_end(key)
        while self._size > self.BYTES and len(self._tables) > 1:
            self._size -= self._tables.popitem(last=False)[1].nbytes
        return self._tables[key]


class Detail(NamedTuple):
    """What decided a drop."""

    value: float | None = None  # what the rule measured, or the similarity to the twin
    limit: float | None = None
    label: str | None = None
    twin: Place | None = None


# `Detail` as it is stored, with the record's row. NaN and `NO_TWIN` stand for none.
CAUSE = np.dtype([("row", "<u4"), ("value", "<f4"), ("limit", "<f8"), ("label", "S8"), ("twin", "<u4", (3,))])
NO_TWIN = 0xFFFFFFFF


def detail_of(cause: np.void) -> Detail:
    value, limit = (None if np.isnan(cause[key]) else float(cause[key]) for key in ("value", "limit"))
    file, piece, row = cause["twin"].tolist()
    twin = None if file == NO_TWIN else (file, piece, row)
    return Detail(value and float(f"{value:.6g}"), limit, cause["label"].decode() or None, twin)


class Drop(NamedTuple):
    reason: str
    indexes: np.ndarray
    causes: Callable[[], np.ndarray] | None  # one for each record. They are read when needed, to save memory


@dataclass
class LanePiece:
    """Holds only what was taken out, so a lane's memory does not grow with its documents."""

    key: str
    file: int
    piece: int
    batch: int
    store: Store
    account: OpenAccount
    tables: TableCache
    all_tokens: int  # of its documents, before any is taken out
    continuous: bool = False  # its documents are passages of one text, and so never copies
    groups_name: str | None = None  # of what is stored beside the piece, as is `fit`
    fit: Fit | None = None
    whole_rows: int | None = None  # its rows, if each is one document
    removed: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))
    drops: list[Drop] = field(default_factory=list)

    @property
    def table(self) -> np.ndarray:
        return self.tables.get(self.key)

    def kept_tokens(self) -> int:
        return int(self.kept()[1]["length"].sum()) if len(self.removed) else self.all_tokens

    def head(self) -> tuple[PieceAccount, np.ndarray]:
        """Its account and its table, from the store."""
        if (head := self.store.head(self.key)) is None:
            raise DamagedStore("A piece is missing from the store. Build again to remake it.")
        self.tables.get(self.key, head[1])
        return head

    def blank_causes(self, indexes: np.ndarray) -> np.ndarray:
        causes = np.zeros(len(indexes), CAUSE)
        causes["row"], causes["twin"] = self.table["row"][indexes], NO_TWIN
        causes["value"] = causes["limit"] = np.nan
        return causes

    def groups(self) -> np.ndarray | None:
        """The hash of each document's `group_by` value."""
        return Derived(self.store, self.key, self.groups_name).read()[0] if self.groups_name else None

    def written(self) -> np.ndarray:
        """Its conversations as a row holds them."""
        assert self.fit
        return self.fit.read(self.key, self.store)

    def kept(self) -> tuple[np.ndarray, np.ndarray]:
        """The indexes of the documents that are still in, and their rows of the piece's table."""
        table = self.table
        if not len(self.removed):
            return np.arange(len(table)), table
        indexes = np.delete(np.arange(len(table)), self.removed)
        return indexes, table[indexes]

    def set_aside(self, indexes: np.ndarray) -> None:
        """Takes documents out of the part but not out of the account."""
        self.removed = np.concatenate([self.removed, indexes.astype(np.uint32)])

    def still_in(self, indexes: np.ndarray) -> np.ndarray:
        return indexes[~np.isin(indexes, self.removed)] if len(self.removed) else indexes

    def drop(self, indexes: np.ndarray, reason: str, causes: Callable[[], np.ndarray] | None = None) -> None:
        if len(indexes):
            self.drops.append(Drop(reason, indexes.astype(np.uint32), causes))
            self.set_aside(indexes)
            self.account.drop(self.table["length"][indexes], reason)

    def run(self, indexes: np.ndarray) -> PieceSlice:
        """`indexes` ascend."""
        if not len(indexes):
            return PieceSlice(self.key, self.file, self.piece, ())
        starts, stops = [int(indexes[0])], [int(indexes[-1]) + 1]
        if stops[0] - starts[0] != len(indexes):
            gaps = np.flatnonzero(indexes[1:] != indexes[:-1] + 1)
            starts, stops = starts + indexes[gaps + 1].tolist(), (indexes[gaps] + 1).tolist() + stops
        return PieceSlice(self.key, self.file, self.piece, tuple(zip(starts, stops, strict=True)))
