"""A lane's validation split: drawn once, and found again on every refresh.

A record is never divided, nor is a group. A split that has lost documents is filled up only with ones that no release
has trained, and is as it was again when they return.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shardmill.base.digests import draw
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import hash_of
from shardmill.base.shuffling import uniform
from shardmill.filters.duplicates import is_in
from shardmill.lanes.fitting import CutCopies
from shardmill.lanes.lane import Lane
from shardmill.lanes.parts import LanePiece

SizeUnit = Literal["tokens", "documents"]
# Of a lane that is not read whole: the pieces that are drawn from, and those that are searched for a moved document.
FEWEST_DRAWN, MOST_DRAWN, SEARCHED = 4, 64, 256
# In a lane of up to so many files, each file of at least so many records gives one before any gives two.
FEW_FILES, RECORDS_TO_SPARE = 32, 5


class ValidationDocument(NamedTuple):
    part: LanePiece
    document: int
    length: int
    hash: int
    origin: int
    row: int

    @property
    def pin(self) -> str:
        return f"{self.part.file}:{self.part.piece}:{self.document}:{self.row}:{self.hash:016x}"


def size_of(picks: Sequence[ValidationDocument], unit: SizeUnit) -> int:
    return len(picks) if unit == "documents" else sum(pick.length for pick in picks)


def take(records: Iterable[tuple[LanePiece, int]]) -> list[ValidationDocument]:
    """Sets aside the documents of these records, each named by its part and row. They keep the records' order."""
    wanted, by_part = [(part, row) for part, row in records], dict[int, tuple[LanePiece, list[int]]]()
    for part, row in wanted:
        by_part.setdefault(id(part), (part, []))[1].append(row)
    found: dict[tuple[int, int], list[ValidationDocument]] = {}
    for part, rows in by_part.values():
        indexes, table = part.kept()
        own = np.isin(table["row"], rows)
        for index, entry in zip(
            indexes[own].tolist(), table[own][["length", "hash", "origin", "row"]].tolist(), strict=True
        ):
            found.setdefault((id(part), entry[3]), []).append(ValidationDocument(part, index, *entry))
        part.set_aside(indexes[own])
    return [pick for part, row in wanted for pick in found.pop((id(part), row), ())]


def find(
    lane: Lane, pins: Sequence[str], is_in_place: Callable[[LanePiece, str], bool], is_whole: bool
) -> dict[str, tuple[LanePiece, int]]:
    """The record of each pin that the lane still has, even if a rule has dropped it.

    It is at its place, with other tokens if `is_in_place` vouches for it, or else wherever its tokens are now.
    """
    wanted, places = np.sort(np.array(list(map(hash_of, pins)), np.uint64)), dict[Any, list[str]]()
    for pin in pins:
        places.setdefault(tuple(map(int, pin.split(":")[:2])), []).append(pin)
    found: dict[str, tuple[LanePiece, int]] = {}
    copies: dict[int, list[tuple[LanePiece, int]]] = {}
    fruitless = 0
    for part in lane if pins else ():
        table, before, own = part.table, len(found), places.get((part.file, part.piece), [])
        for pin in own:
            index, row = map(int, pin.split(":")[2:-1])
            if index < len(table) and int(table["hash"][index]) == hash_of(pin):
                found[pin] = part, int(table["row"][index])
            elif is_in_place(part, pin):
                same = table["row"][table["hash"] == np.uint64(hash_of(pin))].tolist()
                if rows := [row] * bool(row) or same or table["row"][index : index + 1].tolist():
                    found[pin] = part, rows[0]
        indexes = part.still_in(np.flatnonzero(is_in(table["hash"], wanted)))
        for value, row in table[indexes][["hash", "row"]].tolist():
            copies.setdefault(value, []).append((part, row))
        fruitless = 0 if len(found) > before else fruitless + 1
        if len(found) == len(pins) or (fruitless >= SEARCHED and not is_whole):
            break
    used = {(id(part), row) for part, row in found.values()}
    for pin in pins:
        kept = copies.get(hash_of(pin), [])
        is_kept = pin in found and any(part is found[pin][0] and row == found[pin][1] for part, row in kept)
        if not is_kept and (free := [(part, row) for part, row in kept if (id(part), row) not in used]):
            found[pin] = free[0]
            used.add((id(free[0][0]), free[0][1]))
    return found


def pool_of(lane: Lane, size: int, unit: SizeUnit, is_whole: bool) -> list[LanePiece]:
    """The pieces to draw from: all, or of a sampled lane the first, which no change of its cap or share moves."""
    if is_whole:
        return list(lane)
    pool, held, files = list[LanePiece](), 0, {extent.pin.id for extent in lane.extents if extent.pin.size}
    for part in lane:
        pool.append(part)
        files.discard(part.file)
        lengths = part.kept()[1]["length"]
        held += len(lengths) if unit == "documents" else int(lengths.sum())
        if held >= size and len(pool) >= (MOST_DRAWN if files else FEWEST_DRAWN):
            break
    return pool


# A record that may be drawn. The lowest keys are taken, and equal keys together.
CANDIDATE = np.dtype([("key", "<f8"), ("size", "<i8"), ("part", "<i8"), ("row", "<i8")])


def draw_records(
    lane: Lane,
    pool: Sequence[LanePiece],
    size: int,
    unit: SizeUnit,
    tail: bool,
    seed: int,
    barred: np.ndarray | None = None,
) -> list[tuple[LanePiece, int]]:
    """Records worth at least `size`, or all that there are, in the lane's order. `barred` is sorted hashes."""
    best, files, has_groups = np.zeros(0, CANDIDATE), {part.file for part in pool}, False
    unserved = set(files) if len(files) <= FEW_FILES else set()
    order, passages, cut_copies = list(enumerate(pool)), _passages_after(pool), CutCopies()
    for position, (number, part) in enumerate(order[::-1] if tail and not lane.seeded else order):
        indexes, table = part.kept()
        if part.fit and lane.spec.dedup != "none":
            distinct = ~cut_copies.add(part.written()[indexes])
            indexes, table = indexes[distinct], table[distinct]
        if barred is not None:
            free = ~np.isin(table["row"], table["row"][is_in(table["hash"], barred)])
            indexes, table = indexes[free], table[free]
        rows, firsts, owners = np.unique(table["row"], return_index=True, return_inverse=True)
        found = np.zeros(len(rows), CANDIDATE)
        found["part"], found["row"] = number, rows
        found["size"] = np.bincount(owners, table["length"] if unit == "tokens" else None, len(rows))
        own_seed = draw(seed, "validation", part.file, part.piece)
        if (groups := part.groups()) is not None:
            groups = groups[indexes[firsts]]
            has_groups |= bool(groups.any())
            found["key"] = np.where(groups, uniform(draw(seed, "groups"), groups), uniform(own_seed, rows))
        elif tail:
            found["key"] = (position << 32) + (found["row"] if lane.seeded else (1 << 31) - found["row"])
        else:
            # Evenly spaced keys in random order give each piece its share, to within one record.
            ranks = np.argsort(np.argsort(uniform(own_seed, rows)))
            found["key"] = (ranks + uniform(own_seed, np.zeros(1))) / max(len(rows), 1)
            if part.continuous:  # nothing would mark a hole in the text, so its end is taken
                after, total = passages[part.file, part.piece]
                found["key"] = (after + len(rows) - np.arange(len(rows)) - 0.5) / total
            else:
                found["key"] += found["size"] > size  # one that alone is too much comes last
            is_inner = part.continuous and passages[part.file, part.piece][0] > 0
            if part.file in unserved and len(rows) >= RECORDS_TO_SPARE and not is_inner:
                unserved.remove(part.file)
                found["key"][found["key"].argmin()] -= 1
        best = _lowest(np.concatenate([best, found]), size)
        if tail and groups is None and best["size"].sum() >= size:
            break
    if lane.spec.group_by and barred is None:
        _check_groups(lane, has_groups, int(best["size"].sum()), size, unit)
    best.sort(order=["part", "row"])
    return [(pool[number], row) for number, row in best[["part", "row"]].tolist()]


def _passages_after(pool: Sequence[LanePiece]) -> dict[tuple[int, int], tuple[int, int]]:
    """For each piece of continuous text, the passages of its file that follow it, and all of them."""
    after, totals = {}, Counter[int]()
    for part in sorted((part for part in pool if part.continuous), key=lambda part: -part.piece):
        after[part.file, part.piece] = totals[part.file]
        totals[part.file] += len(part.kept()[0])
    return {place: (count, max(1, totals[place[0]])) for place, count in after.items()}


def _lowest(candidates: np.ndarray, size: int) -> np.ndarray:
    candidates = candidates[np.argsort(candidates["key"], kind="stable")]
    last = int(np.searchsorted(np.cumsum(candidates["size"]), size))
    return candidates if last >= len(candidates) else candidates[candidates["key"] <= candidates["key"][last]]


def _check_groups(lane: Lane, has_groups: bool, drawn: int, size: int, unit: SizeUnit) -> None:
    where, column = f"`lanes.{lane.name}.group_by`", lane.spec.group_by
    if not has_groups:
        raise ShardmillError(f"{where}: no record has a value under `{column}`. Name another column.")
    if drawn > 2 * size and 2 * drawn > getattr(lane.account, unit):
        raise ShardmillError(
            f"{where}: `{column}` has so few values that validation would take {drawn:,} of the lane's "
            f"{getattr(lane.account, unit):,} {unit}. Group by a finer column, or name a `validation` source."
        )


def grouped(picks: Sequence[ValidationDocument]) -> Iterator[tuple[LanePiece, np.ndarray]]:
    """Neighbours that are of one part, and ascend in it."""
    for _, members in itertools.groupby(picks, lambda pick: id(pick.part)):
        own = list(members)
        indexes = np.array([pick.document for pick in own])
        yield from ((own[0].part, run) for run in np.split(indexes, np.flatnonzero(np.diff(indexes) < 0) + 1))


def place_of(file: Any, piece: Any, row: Any) -> np.ndarray:
    """One number for each record of a source, equal in every lane that is made from it."""
    file, piece, row = (np.array(values, np.uint64, ndmin=1) for values in (file, piece, row))
    return (file * np.uint64(0x9E3779B97F4A7C15)) ^ (piece << np.uint64(32) | row)
