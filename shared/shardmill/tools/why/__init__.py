"""Where one record went. The release has the answer. If it is missing or out of date, the next one is planned."""

import contextlib
import os
import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from shardmill.base.errors import DamagedStore, ShardmillError
from shardmill.base.lock import Lock
from shardmill.base.progress import Progress
from shardmill.base.workers import Workers
from shardmill.building.context import BuildContext, Settings, open_context
from shardmill.building.planner import ReleasePlanner
from shardmill.building.state import last_check
from shardmill.filters.redaction import redacted
from shardmill.lanes.contents import PieceContents
from shardmill.lanes.fates import KEPT, NO_RECORD, VALIDATION, FatesRecord, read_fate
from shardmill.lanes.funnel import Place
from shardmill.lanes.held_out import matching_text
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.piece import encoder_for, jobs_of
from shardmill.layouts import layout_of
from shardmill.layouts.report import SHORT_ROW
from shardmill.layouts.shards import read_spans
from shardmill.recipe.model import Recipe
from shardmill.release.index import INDEX_FILE, SetRecord
from shardmill.release.recipe import ResolvedRecipe
from shardmill.tools.inspect import OpenRelease, refusing_damage
from shardmill.tools.why.records import Record, find_places, find_records, no_record

ROWS_SEARCHED = 10  # on either side of a line with no record
_NOT_IN_THE_TEXT = ("not_read", "not_needed", "over_cap", "removed", "partial_row")


@dataclass(frozen=True)
class Span:
    shard: int
    split: str
    file: str
    offset: int  # in tokens, from the start of the file's ids
    tokens: int


@dataclass(frozen=True)
class Fate:
    """What became of a record in one lane of one set."""

    set: str
    lane: str
    kept: bool
    reason: str | None = None
    spans: list[Span] = field(default_factory=list)  # several if it was split, or used in several epochs
    filter: str | None = None
    value: float | None = None  # what the rule measured, or the similarity to the twin
    limit: float | None = None
    detail: str | None = None
    twin: str | None = None  # the record or held-out text that it matched
    held_out_text: str | None = None


@dataclass(frozen=True)
class Answer:
    fates: list[Fate]  # those that keep it first
    current: bool  # if the release is not, the fates are those of the next build

    def __post_init__(self) -> None:
        self.fates.sort(key=lambda fate: not fate.kept)


def explain_release(folder: Path, where: str) -> Answer:
    """Needs nothing but the release."""
    if not (fates := _look_up(folder, where)):
        raise ShardmillError(
            f"The release alone does not tell what became of {where}. Check the file's name and the line, or "
            "give the recipe, whose sources can be read."
        )
    return Answer(fates, True)


def explain(recipe: Recipe, where: str, settings: Settings, progress: Progress) -> Answer:
    with open_context(recipe, settings, progress) as context:
        inputs, checked = None, last_check(context.work)
        with contextlib.suppress(ShardmillError):  # the sources or the tokenizer are not at hand
            inputs = checked and context.inputs(may_train=False)
        is_current = checked.inputs == inputs.digest if checked and inputs else _seems_current(context, where)
        if is_current and not inputs and (fates := _look_up(context.release, where)):
            return Answer(fates, True)
        if not is_current:
            progress.say(
                "The release is missing or out of date, so this does the first steps of the next build."
            )
        inputs = inputs if inputs and is_current else context.inputs()  # which may train the tokenizer
        records = find_records(inputs, where)
        fates = _look_up(context.release, where, [each.place for each in records]) if is_current else []
        fates = fates or context.with_workers(partial(_planned, context, inputs, records, is_current))
        return Answer([_with_texts(fate, records, inputs) for fate in fates], is_current)


def _look_up(folder: Path, where: str, places: list[Place] | None = None) -> list[Fate]:
    """Without `places`, the lock must tell them. Empty if it cannot, or if the release has no fates."""
    release, fates = OpenRelease(folder), []
    lock, lanes = (
        release.lock,
        [(each, *lane) for each in release.index.sets.values() for lane in each.lanes.items()],
    )
    for place in places or find_places(lock, where):
        for record, name, lane in lanes:
            if place[0] not in lock.files or lane.fates is None:
                return []
            if lock.files[place[0]][0] in lane.sources:
                fate, shards = _stored(folder, lock, record.name, name, lane.fates, place)
                if fate.reason == NO_RECORD:
                    raise _no_record(folder, lane.fates, where, place)
                if fate.reason == "short_row" and fate.reason in lane.account.cut:
                    fate = replace(fate, detail=SHORT_ROW)
                fate = replace(fate, filter=lane.funnel.filters.get(str(fate.reason)))
                fates.append(_placed(fate, _spans(folder, record, name, place, shards), record))
    return fates


def _no_record(folder: Path, fates: FatesRecord, where: str, place: Place) -> ShardmillError:
    name, _, line = where.rpartition(":")
    rows = range(max(1, place[2] - ROWS_SEARCHED), place[2] + ROWS_SEARCHED)
    found = (row for row in rows if (fate := read_fate(folder, fates, (*place[:2], row))) and fate.name)
    return no_record(name, int(line), (int(line) + row - place[2] for row in found))


def _seems_current(context: BuildContext, where: str) -> bool:
    """Without the store: the release has this recipe. A file that is here is under a source's path, and no newer."""
    built, path = ResolvedRecipe.in_release(context.release), where.rpartition(":")[0] or where
    if built is None or built.changes_to(ResolvedRecipe.of(context.recipe)):
        return False
    if not os.path.isfile(path):
        return True
    patterns = [
        spec.base / os.path.expanduser(each) for spec in context.recipe.sources.values() for each in spec.path
    ]
    roots = tuple(os.path.realpath(pattern).partition("*")[0] for pattern in patterns)
    is_older = os.path.getmtime(path) <= os.path.getmtime(context.release / INDEX_FILE)
    return is_older and os.path.realpath(path).startswith(roots)


def _stored(
    folder: Path, lock: Lock, name: str, lane: str, record: FatesRecord, place: Place
) -> tuple[Fate, list[int]]:
    """With the shards that may hold the record."""
    if (found := read_fate(folder, record, place)) is None:
        return Fate(name, lane, False, "not_read"), []
    if found.name in (KEPT, VALIDATION):
        return Fate(name, lane, True), found.shards
    value, limit, label, twin = found.detail
    source = f"{lock.files[twin[0]][0]}/" if twin and len(lock.sources) > 1 else ""
    named = twin and source + lock.locate(*twin)
    return Fate(
        name, lane, False, found.name, value=value, limit=limit, detail=label, twin=named
    ), found.shards


def _placed(fate: Fate, spans: list[Span], record: SetRecord) -> Fate:
    if spans:
        return Fate(fate.set, fate.lane, True, spans=spans)
    return replace(fate, kept=False, reason=layout_of(record).unplaced) if fate.kept else fate


def _spans(folder: Path, record: SetRecord, lane: str, place: Place, shards: list[int] | None) -> list[Span]:
    found = []
    for shard in record.shards:
        if lane in shard.lanes and (shards is None or shard.index in shards):
            with refusing_damage():
                spans = read_spans(folder, shard)
            own = (spans["file"] == place[0]) & (spans["piece"] == place[1]) & (spans["row"] == place[2])
            own &= spans["lane"] == shard.lanes.index(lane)
            for start, length in spans[own][["start", "length"]].tolist():
                found.append(Span(shard.index, shard.split, shard.files["ids"], start, length))
    return found


def _planned(
    context: BuildContext, inputs: Inputs, records: list[Record], is_current: bool, workers: Workers
) -> list[Fate]:
    """The fates that a build would store. A kept record has its spans if the release has its piece."""
    planner = ReleasePlanner(inputs, workers, context.progress)
    try:
        planner.plan(lambda *_: None)
    except DamagedStore:
        raise
    except ShardmillError as error:  # a lane that its filters left empty is worth explaining
        if not any(lane.parts for each in planner.plannings.values() for lane in each.lanes.values()):
            raise
        context.progress.say(f"The next build will fail. {error}")
    built = OpenRelease(context.release).index.sets if (context.release / INDEX_FILE).exists() else {}
    lock, fates = inputs.new_lock({}, {}), []
    with tempfile.TemporaryDirectory(dir=inputs.store.root) as scratch:
        for (name, lane), (stored, _) in planner.write_fates(Path(scratch)).items():
            for record in (each for each in records if each.extent.source in inputs.recipe.sources_of(lane)):
                fate = _stored(Path(scratch), lock, name, lane, stored, record.place)[0]
                fate = replace(fate, filter=planner.lane(name, lane).filter_of(str(fate.reason)))
                is_unchanged = record.extent.locked_digest(record.number) in ("", record.piece.digest)
                if fate.kept and name in built and is_unchanged:
                    spans = _spans(context.release, built[name], lane, record.place, None)
                    fate = _placed(fate, spans, built[name]) if spans or is_current else fate
                fates.append(fate)
    return fates


def _with_texts(fate: Fate, records: list[Record], inputs: Inputs) -> Fate:
    """Reads a dropped record again, to quote it or the held-out text that it matched. No release holds those."""
    if fate.kept or fate.filter or fate.twin or fate.detail or fate.reason in _NOT_IN_THE_TEXT:
        return fate
    recipe, held_out = inputs.recipe, str(fate.reason).removeprefix("held_out_")
    record = next(each for each in records if each.extent.source in recipe.sources_of(fate.lane))
    job = jobs_of(recipe.target(fate.lane), inputs, recipe.sets[fate.set].split_at)[record.extent.source]
    contents = PieceContents(job, record.piece, rows={record.row})
    encoded = encoder_for(job).encode(contents.final())
    if held_out in inputs.held_out:
        twin, text = matching_text(held_out, inputs, np.asarray(encoded.ids))
        return replace(fate, twin=twin, held_out_text=redacted(text, job.redact))
    details = [
        *(detail for *_, detail in contents.account.examples),
        *(r.detail for r in encoded.rejected.values()),
    ]
    return replace(fate, detail=next(filter(None, details), None))
