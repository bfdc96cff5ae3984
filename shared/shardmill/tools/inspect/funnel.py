"""Each lane's way from records to documents, with examples of what was dropped.

A release has only the examples' places. Their text is read from the local sources, where the build left a note.
"""

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from shardmill.base.digests import stamp
from shardmill.base.display import Table
from shardmill.base.errors import Rejected, ShardmillError
from shardmill.base.reasons import REASONS, meaning
from shardmill.base.store import Store
from shardmill.building.context import Workspace
from shardmill.filters.redaction import redacted
from shardmill.lanes.funnel import DroppedExample, Histogram, Place
from shardmill.lanes.records import value_at
from shardmill.lanes.screening import origin_key
from shardmill.recipe.source import Reading
from shardmill.release.index import INDEX_FILE, LaneRecord
from shardmill.sources.files import LocalFile
from shardmill.sources.pieces import cut_file, read_piece
from shardmill.sources.pinning import Extent
from shardmill.tools.inspect import OpenRelease

CHARACTERS = 240


@dataclass(frozen=True)
class Example:
    where: str
    cause: str
    text: str | None  # None without the local source, and for a withheld lane


@dataclass(frozen=True)
class Step:
    reason: str
    filter: str | None
    dropped: int
    left: int
    examples: list[Example]


@dataclass(frozen=True)
class Scores:
    histogram: Histogram
    examples: list[Example]  # the nearest on either side of each bound, from the lowest score up


def funnel_table(steps: list[Step]) -> Table:
    read = steps[0].left + steps[0].dropped
    rows = [(step.reason, step.dropped, step.left, f"{step.left / read:.1%}") for step in steps]
    return Table(["reason", "dropped", "remain", "share"], [("records read", "", read, "100.0%"), *rows])


def _place_among_rules(reason: str, lane: LaneRecord) -> tuple[int, int]:
    """`REASONS` are in the order of the rules. An unknown reason comes first."""
    meanings, filters = [None, *map(meaning, REASONS)], list(lane.funnel.filters)
    if reason in filters:
        return meanings.index(meaning("<filter>_<rule>")), filters.index(reason)
    is_broken = reason == "short_row" and reason not in lane.account.cut  # a table's row, and not a shard's
    return meanings.index(meaning("long_row" if is_broken else reason)), 0


def measured(value: float | None, limit: float | None, label: str | None, twin: str | None) -> str:
    """What decided a drop, in words."""
    if twin:
        return f"Matches {twin}" + (f", with a similarity of {value:.3g}." if value else ".")
    if value is None or limit is None:
        return label or ""
    shown = _told_from(value, limit)
    likeliest = f" The likeliest language is `{label}`." if label else ""
    return f"Measured {shown}, {'under' if value < limit else 'over'} the limit of {limit:,g}.{likeliest}"


def _told_from(value: float, limit: float) -> str:
    """With as many digits as it takes to tell it from the limit."""
    digits = next((n for n in range(3, 6) if f"{value:.{n}g}" != f"{limit:.{n}g}"), 6)
    return f"{value:,.0f}" if value >= 1000 else f"{value:.{digits}g}"


def shortened(text: str) -> str:
    line = text[:CHARACTERS].replace("\n", "↵")
    return line + "…" * (len(text) > CHARACTERS)


class Funnels:
    def __init__(self, release: OpenRelease, examples: int) -> None:
        self._release, self._examples = release, examples
        self._records: dict[tuple[int, int], dict[int, str]] = {}

    def of(self, lane: LaneRecord) -> list[Step]:
        account, steps, left = lane.account, [], lane.account.records
        for reason in sorted(account.dropped, key=lambda reason: _place_among_rules(reason, lane)):
            left -= account.dropped[reason]
            own = [each for each in lane.funnel.examples if each.reason == reason][: self._examples]
            examples = [self._example(each, lane) for each in own]
            steps.append(
                Step(reason, lane.funnel.filters.get(reason), account.dropped[reason], left, examples)
            )
        return steps

    def scores(self, lane: LaneRecord) -> list[Scores]:
        found = []
        for histogram in lane.funnel.histograms:
            sides: dict[tuple[float | None, bool], list[DroppedExample]] = {}
            for each in (each for each in lane.funnel.examples if each.reason == histogram.name):
                sides.setdefault((each.limit, _passes(each.value, histogram)), []).append(each)
            chosen = {each.place: each for own in sides.values() for each in own[: self._examples]}
            examples = []
            for each in sorted(chosen.values(), key=lambda each: each.value or 0):
                verdict = "Kept" if _passes(each.value, histogram) else "Dropped"
                examples.append(
                    replace(
                        self._example(each, lane),
                        cause=f"{verdict}, with a score of {_told_from(each.value or 0, each.limit or 0)}.",
                    )
                )
            found.append(Scores(histogram, examples))
        return found

    def _example(self, example: DroppedExample, lane: LaneRecord) -> Example:
        where, twin = self._named(example.place), example.twin and self._named(example.twin)
        text = None if lane.withheld else self._text(example.place)
        return Example(where, measured(example.value, example.limit, example.label, twin), text)

    def _named(self, place: Place) -> str:
        try:
            return self._release.lock.locate(*place)
        except (KeyError, StopIteration):
            raise ShardmillError(f"{INDEX_FILE} names a record that is not in the lock.") from None

    def _text(self, place: Place) -> str | None:
        file, piece, row = place
        if (file, piece) not in self._records:
            self._records[file, piece] = {}
            with contextlib.suppress(OSError, ShardmillError):
                self._records[file, piece] = dict(self._read(file, piece))
        return self._records[file, piece].get(row)

    def _read(self, file_id: int, number: int) -> Iterator[tuple[int, str]]:
        """Nothing, unless the file is as the build found it."""
        (source, pin), store = self._release.lock.files[file_id], self._store()
        origin = store.memo(origin_key(self._release.index.name, source, file_id, pin.pieces[0].digest))
        if not origin:
            return
        path, used = Path(os.fsdecode(origin["path"].encode("latin-1"))), origin["used"]
        if stamp(status := path.stat()) != origin["version"]:
            return
        file = LocalFile(
            pin.name, status.st_size, origin["version"], path, used=None if used is None else tuple(used)
        )
        extent = Extent(source, file, Reading.model_validate(origin["reading"]), pin)
        for span in extent.own(cut_file(file, extent.reading, store))[number : number + 1]:
            if (piece := read_piece(file, span, store)).digest == extent.locked_digest(number):
                for row, record in piece.records():
                    yield row, shortened(_shown(record, origin["field"], origin.get("redact", ())))

    def _store(self) -> Store:
        """That of the working folder in whose `out` the release is."""
        above = self._release.folder.parents
        depth = 2 if self._release.index.sample else 1
        return Workspace.at(
            above[depth] if len(above) > depth and above[depth - 1].name == "out" else "."
        ).store


def _passes(score: float | None, histogram: Histogram) -> bool:
    """Scores are compared in single precision."""
    low, value, high = np.array([histogram.min, score, histogram.max], np.float32)  # None becomes NaN
    return not (value < low or value > high)


def _shown(record: Any, field: str | None, redact: Collection[str]) -> str:
    if isinstance(record, Rejected):
        record = f"({record.detail or record.reason})"
    record = redacted(record, redact)
    text = record if isinstance(record, str) else value_at(record, field or "text")
    if isinstance(text, str):
        return text
    try:
        return orjson.dumps(record).decode()
    except TypeError:
        return repr(record)
