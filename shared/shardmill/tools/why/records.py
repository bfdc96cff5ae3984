"""From FILE:LINE to the record."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardmill.base.display import listed
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import Lock, PinnedFile
from shardmill.lanes.funnel import Place
from shardmill.lanes.inputs import Inputs
from shardmill.sources.files import LocalFile
from shardmill.sources.formats.base import Piece, PieceRange
from shardmill.sources.pieces import by_bytes, cut_file, known_digest, read_piece
from shardmill.sources.pinning import Extent


@dataclass(frozen=True)
class Record:
    extent: Extent
    number: int  # of its piece
    piece: Piece
    row: int
    value: Any  # as the file has it, or `Rejected`

    @property
    def place(self) -> Place:
        return self.extent.pin.id, self.number, self.row


def no_record(name: str, line: int, others: Iterable[int]) -> ShardmillError:
    """`others` are lines near it at which records do start."""
    there = "That line is blank, a header, or inside an earlier record."
    if re.search(r"\.(warc|wet)\b", name):
        there = "A crawl's records are all counted, and that one is no page, but a request or the like."
    nearest = min(others, key=lambda other: (abs(other - line), other), default=None)
    hint = f" The nearest is {name}:{nearest}." if nearest else ""
    return ShardmillError(f"No record starts at {name}:{line}. {there}{hint}")


def _parsed(where: str) -> tuple[str, int | None]:
    name, colon, digits = where.rpartition(":")
    return (name, int(digits)) if colon and digits.isdecimal() and len(digits) < 19 else (where, None)


def _named(files: Collection[tuple[str, str]], name: str) -> list[tuple[str, str]]:
    """The sources and files that have this name in the lock, with `source/` or not, or a name that ends so."""
    exact = [key for key in files if name in (key[1], "/".join(key))]
    return exact or [key for key in files if key[1].endswith(f"/{name}")]


def find_places(lock: Lock, where: str) -> list[Place]:
    """From the lock alone. Empty unless it names one file, and has counted that file's lines up to this one."""
    (name, line), files = _parsed(where), dict[tuple[str, str], list[PinnedFile]]()
    for source, pin in lock.files.values():
        files.setdefault((source, pin.name), []).append(pin)
    named = _named(files, name)
    if not named:  # a path that ends with the lock's name, of which the longest fits best
        ends = [key for key in files if name.endswith(f"/{key[1]}")]
        named = [key for key in ends if len(key[1]) == max(len(each[1]) for each in ends)]
    if len({(files[key][0].size, files[key][0].pieces[:1]) for key in named}) > 1:
        return []
    places = [_place_at(sorted(files[key], key=lambda pin: pin.start), line) for key in named]
    return [place for place in places if place] if all(places) else []


def _place_at(pins: list[PinnedFile], line: int | None) -> Place | None:
    if line is None:
        return None
    before = 0
    for pin in pins:
        for position, piece in enumerate(pin.pieces):
            if pin.unit == "byte" and piece.number != position:
                return None
            before = before if pin.unit == "byte" else piece.start
            if before < line <= before + piece.rows:
                return pin.id, piece.number, line - before
            before += piece.rows
        if pin.unit == "byte" and len(pin.pieces) < (pin.piece_count or 1):
            return None
    return None


def find_records(inputs: Inputs, where: str) -> list[Record]:
    """The record as each source that reads the file has it. A file of one record needs no line."""
    name, line = _parsed(where)
    files = _files_named(inputs, name)
    if not files:
        names = list(dict.fromkeys(extent.file.name for own in inputs.extents.values() for extent in own))
        raise ShardmillError(
            f"No source of the recipe reads `{name}`. Give FILE:LINE, with one of: {listed(names, 5)}."
        )
    return [_record_at(inputs, extents, line) for extents in files]


def is_as_released(inputs: Inputs, record: Record) -> bool:
    """Whether what the release read of the file is unchanged up to the record, so that its line means the same."""
    file = record.extent.file
    extents = [each for each in inputs.extents[record.extent.source] if each.file.name == file.name]
    for extent, number, span, _, _ in _pieces(inputs, extents):
        locked = extent.locked_digest(number)
        if locked == "":  # a fetched lock may lack the digest
            if inputs.lock.files[extent.pin.id][1].size != extent.pin.size:
                return False
        elif locked and locked != (
            known_digest(file, span, inputs.store) or read_piece(file, span, inputs.store).digest
        ):
            return False
        if (extent.pin.id, number) == record.place[:2]:
            break
    return True


def _files_named(inputs: Inputs, name: str) -> list[list[Extent]]:
    """A path comes before a name in the lock."""
    files: dict[tuple[str, str], list[Extent]] = {}
    for source, extents in inputs.extents.items():
        for extent in extents:
            files.setdefault((source, extent.file.name), []).append(extent)
    if os.path.isfile(name):
        local = ((own, file) for own in files.values() if isinstance(file := own[0].file, LocalFile))
        if found := [own for own, file in local if os.path.samefile(file.path, name)]:
            return found
    named = _named(files, name)
    if len({files[key][0].file.version for key in named}) > 1:
        choices = listed(["/".join(key) for key in named], 5)
        raise ShardmillError(f"Several files are named `{name}`. Give its path, or one of: {choices}.")
    return [files[key] for key in named]


def _record_at(inputs: Inputs, extents: list[Extent], line: int | None) -> Record:
    file, total, near = extents[0].file, 0, list[int]()
    for extent, number, span, before, rows in _pieces(inputs, extents):
        total = before + rows
        if line is None or before < line <= total:
            piece = read_piece(file, span, inputs.store)
            records = dict(piece.records())
            if line is None and (len(records) != 1 or len(extents) > 1 or extent.pin.piece_count > 1):
                raise ShardmillError(
                    f"{file.name} has several records. Give FILE:LINE, such as {file.name}:1."
                )
            if (row := next(iter(records)) if line is None else line - before) in records:
                return Record(extent, number, piece, row, records[row])
            near += [before + row for row in records]
    if line and line <= total:
        raise no_record(file.name, line, near)
    raise ShardmillError(f"There is no {file.name}:{line or 1}. Its lines or rows count from 1 to {total:,}.")


def _pieces(inputs: Inputs, extents: list[Extent]) -> Iterator[tuple[Extent, int, PieceRange, int, int]]:
    """Each piece with the lines or rows before it, and its own. The lock saves reading those that it knows."""
    store, before = inputs.store, 0
    spans = cut_file(extents[0].file, extents[0].reading, store)
    for extent in map(replace, sorted(extents, key=lambda extent: extent.pin.start)):
        known = {piece.digest: piece.rows for piece in extent.pin.pieces}
        for number, span in enumerate(extent.own(spans)):
            if not by_bytes(spans):
                yield extent, number, span, span.start, span.stop - span.start
                continue
            rows = known.get(known_digest(extent.file, span, store) or "")
            rows = read_piece(extent.file, span, store).rows if rows is None else rows
            yield extent, number, span, before, rows
            before += rows
