"""What became of each record of a lane in a set, as a release stores it.

A lane's file has a block for each piece that was read: a `<u2` for each row, which indexes the fates' names, then
`CAUSE` entries, then the `<i4` indexes of the shards that draw on the piece. A table of `PIECE` entries ends it.
"""

import hashlib
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import NonNegativeInt

from shardmill.base.errors import ShardmillError
from shardmill.base.models import InsidePath, Model
from shardmill.filters.duplicates import is_in
from shardmill.lanes.funnel import Place
from shardmill.lanes.parts import CAUSE, NO_TWIN, Detail, LanePiece, detail_of
from shardmill.lanes.validation import ValidationDocument

NO_RECORD, KEPT, VALIDATION = "", "kept", "validation"
PIECE = np.dtype(
    [
        ("file", "<u4"),
        ("piece", "<u4"),
        ("offset", "<u8"),
        *((n, "<u4") for n in ("rows", "causes", "shards")),
    ]
)
# The drops whose twin is an earlier document with the same tokens, or else a validation document.
COPIES, VALIDATION_COPIES = ("duplicate", "already_in_set"), ("validation_copy", "validation_of_other_set")


class FatesRecord(Model):
    """The index's entry for a lane's file."""

    file: InsidePath
    pieces: NonNegativeInt
    names: tuple[str, ...]


class StoredFate(NamedTuple):
    name: str  # `KEPT`, `VALIDATION`, the reason for a drop, or `NO_RECORD`
    detail: Detail
    shards: list[int]  # that draw on the record's piece


class Twins:
    """Finds the originals of a set's exact copies. Dropping them needed only their hashes."""

    def __init__(self, parts: Sequence[LanePiece], validation: Iterable[ValidationDocument]) -> None:
        picks = list(validation)[::-1]
        self._picks = {value: pick for pick in picks for value in (pick.origin, pick.hash)}
        copies = (part.table["hash"][d.indexes] for part in parts for d in part.drops if d.reason in COPIES)
        self._wanted = np.sort(np.concatenate([np.zeros(0, np.uint64), *copies]))
        self._places = np.full((len(self._wanted), 3), NO_TWIN, np.uint32)
        for part in reversed(parts) if len(self._wanted) else ():
            # A later rule may have dropped the copy that stayed.
            earlier = [
                drop.indexes for drop in part.drops if not drop.reason.startswith(("near_", "validation_"))
            ]
            table = np.delete(part.table, np.concatenate([part.removed[:0], *earlier]))[::-1]
            table = table[is_in(table["hash"], self._wanted)]
            at = np.searchsorted(self._wanted, table["hash"])
            self._places[at, :2], self._places[at, 2] = (part.file, part.piece), table["row"]

    def of(self, reason: str, table: np.ndarray) -> np.ndarray:
        if reason in COPIES:
            return self._places[np.searchsorted(self._wanted, table["hash"])]
        picks = (
            self._picks.get(own) or self._picks.get(origin)
            for own, origin in table[["hash", "origin"]].tolist()
        )
        return np.array(
            [(p.part.file, p.part.piece, p.row) if p else (NO_TWIN,) * 3 for p in picks], np.uint32
        )


def write_fates(
    path: Path,
    name: str,
    parts: Sequence[LanePiece],
    twins: Twins,
    shards: Mapping[tuple[int, int], Sequence[int]],
    unplaced: Mapping[tuple[int, int], Mapping[int, str]],
) -> tuple[FatesRecord, str]:
    """Returns the entry for the file `name`, and its SHA-256. `shards` and `unplaced` are by file and piece."""
    names, entries, total = {NO_RECORD: 0, KEPT: 1, VALIDATION: 2}, [], hashlib.sha256()
    offset = 0
    with path.open("wb") as file:
        for part in sorted(parts, key=lambda part: (part.file, part.piece)):
            place = part.file, part.piece
            if part.whole_rows is None or len(part.removed) or place in unplaced:
                codes, causes = _of_piece(part, twins, unplaced.get(place, {}), names)
            else:  # all are kept, so the piece need not be read again
                codes, causes = b"\0\0" + b"\1\0" * part.whole_rows, b""
            own = sorted(set(shards.get(place, ())))
            entries.append((*place, offset, len(codes) // 2, len(causes) // CAUSE.itemsize, len(own)))
            total.update(block := codes + causes + struct.pack(f"<{len(own)}i", *own))
            offset += file.write(block)
        total.update(block := np.array(entries, PIECE).tobytes())
        file.write(block)
    return FatesRecord(file=name, pieces=len(entries), names=tuple(names)), total.hexdigest()


def _of_piece(
    part: LanePiece, twins: Twins, unplaced: Mapping[int, str], names: dict[str, int]
) -> tuple[bytes, bytes]:
    """A conversation in several documents is kept if any is. Else it has the last reason that dropped one."""
    account, table = part.head()
    rejected, causes = account.rejected, []
    rows, last = table["row"], max([0, *(own[-1] for own in rejected.values())])
    codes = np.zeros(max(last, int(rows.max(initial=0))) + 1, "<u2")
    for reason, own in rejected.items():
        codes[own] = names.setdefault(reason, len(names))
    left = np.ones(len(table), bool)
    for drop in part.drops:
        codes[rows[drop.indexes]], left[drop.indexes] = names.setdefault(drop.reason, len(names)), False
        if drop.causes:
            causes.append(drop.causes())
        elif drop.reason in COPIES + VALIDATION_COPIES:
            causes.append(found := part.blank_causes(drop.indexes))
            found["twin"] = twins.of(drop.reason, table[drop.indexes])
    for index, reason in unplaced.items():
        codes[rows[index]], left[index] = names.setdefault(reason, len(names)), False
    kept = np.ones(len(table), bool)
    kept[part.removed] = False
    codes[rows[left]] = np.where(kept[left], names[KEPT], names[VALIDATION])
    return codes.tobytes(), b"".join(each.tobytes() for each in causes)


def read_fate(folder: Path, record: FatesRecord, place: Place) -> StoredFate | None:
    """None if the lane did not read the record's piece. It reads the table and one block."""
    path, (file, piece, row) = folder / record.file, place
    try:
        table = np.fromfile(path, PIECE, offset=path.stat().st_size - record.pieces * PIECE.itemsize)
        for *_, offset, rows, count, shards in table[
            (table["file"] == file) & (table["piece"] == piece)
        ].tolist():
            block = np.dtype(
                [("codes", "<u2", (rows,)), ("causes", CAUSE, (count,)), ("shards", "<i4", (shards,))]
            )
            found = np.fromfile(path, block, 1, offset=offset)[0]
            causes = found["causes"][found["causes"]["row"] == row]
            name = record.names[found["codes"][row]] if row < rows else NO_RECORD
            detail = detail_of(causes[-1]) if len(causes) and name not in (KEPT, VALIDATION) else Detail()
            return StoredFate(name, detail, found["shards"].tolist())
    except (OSError, ValueError, IndexError):
        raise ShardmillError(
            f"{record.file} is missing or damaged. Build or fetch the release again."
        ) from None
    return None
