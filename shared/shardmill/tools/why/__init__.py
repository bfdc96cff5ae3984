"""Where one record went. The release says where it is, and planning the build again says why it is not there."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from shardmill.base.errors import DamagedStore, ShardmillError
from shardmill.base.progress import Progress
from shardmill.base.workers import Workers
from shardmill.building.context import BuildContext, Settings, open_context
from shardmill.building.planner import ReleasePlanner
from shardmill.building.state import current_check
from shardmill.lanes.contents import PieceContents
from shardmill.lanes.funnel import Place
from shardmill.lanes.held_out import matching_text
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.lane import Lane
from shardmill.lanes.parts import Detail, LanePiece
from shardmill.lanes.piece import encoder_for
from shardmill.layouts.shards import SPAN, read_array
from shardmill.recipe.model import Recipe
from shardmill.release.index import INDEX_FILE, Index, SetRecord
from shardmill.tools.inspect import refusing_damage
from shardmill.tools.why.records import Record, find_records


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


def explain(recipe: Recipe, where: str, settings: Settings, progress: Progress) -> Answer:
    with open_context(recipe, settings, progress) as context:
        return context.with_workers(
            lambda workers: _Inquiry(context, context.inputs(), workers).answer(where)
        )


class _Inquiry:
    def __init__(self, context: BuildContext, inputs: Inputs, workers: Workers) -> None:
        self._context, self._inputs, self._workers = context, inputs, workers
        checked, index = current_check(context.work, context.release), context.release / INDEX_FILE
        self._current = bool(checked and checked.inputs == inputs.digest)
        self._index = Index.read(index) if index.exists() else None
        self._planned: dict[str, SetRecord] = {}

    def answer(self, where: str) -> Answer:
        recipe = self._inputs.recipe
        fates = [
            self._fate(record, name, lane)
            for record in find_records(self._inputs, where)
            for name, spec in recipe.sets.items()
            for lane in spec.weights
            if record.extent.source in recipe.sources_of(lane)
        ]
        return Answer(sorted(fates, key=lambda fate: not fate.kept), self._current)

    @cached_property
    def _planner(self) -> ReleasePlanner:
        planner = ReleasePlanner(self._inputs, self._workers, self._context.progress)
        try:
            self._planned = planner.plan(lambda *_: None)
        except DamagedStore:
            raise
        except ShardmillError as error:  # a lane that its filters left empty is worth explaining
            if not any(lane.parts for each in planner.plannings.values() for lane in each.lanes.values()):
                raise
            self._context.progress.say(f"The next build will fail. {error}")
        return planner

    def _fate(self, record: Record, name: str, lane_name: str) -> Fate:
        spans = list(self._spans(record, name, lane_name))
        kept, dropped = Fate(name, lane_name, True, spans=spans), Fate(name, lane_name, False)
        if spans and self._current:
            return kept
        target, plannings = self._inputs.recipe.target(lane_name), self._planner.plannings
        # A link has the documents of the first `flat` set that holds its target.
        layout = self._inputs.recipe.sets[name].layout
        alike = (
            n
            for n in plannings
            if self._inputs.recipe.sets[n].layout == layout and target in plannings[n].lanes
        )
        home = name if target == lane_name else next(alike)
        lane = plannings[home].lanes[target]
        part = next((part for part in lane.parts if (part.file, part.piece) == record.place[:2]), None)
        if part is None:
            return replace(dropped, reason="not_read")
        if not len(found := np.flatnonzero(part.table["row"] == record.row)):
            return _rejected(dropped, record, lane)
        # A conversation may be several documents. It is dropped if all are, for the reason of the last.
        index = int(found[-1])
        all_dropped = all(any(at in drop.indexes for drop in part.drops) for at in found)
        for reason, indexes, detail in part.drops:
            if all_dropped and index in indexes:
                fate = replace(dropped, reason=reason, filter=lane.filter_of(reason))
                return self._with_cause(fate, detail(index) if detail else Detail(), home, lane, part, index)
        if spans or not self._is_built(name, lane_name):
            return kept
        return replace(dropped, reason=part.unwritten.get(index) or _layout_reason(lane))

    def _is_built(self, name: str, lane: str) -> bool:
        """Whether the release has the lane as it is planned, so that what it lacks was left out by the layout."""
        if self._current or not self._index or name not in self._planned:
            return self._current
        built, planned = self._index.sets.get(name), self._planned[name]
        same = built and lane in built.lanes and built.lanes[lane].account == planned.lanes[lane].account
        return bool(built and same and built.spec == planned.spec)

    def _spans(self, record: Record, name: str, lane: str) -> Iterator[Span]:
        file, number, row = record.place
        if (
            not self._index
            or name not in self._index.sets
            or record.extent.locked_digest(number) not in ("", record.piece.digest)
        ):
            return
        for shard in self._index.sets[name].shards:
            if lane in shard.lanes:
                with refusing_damage():
                    path = shard.files["documents"]
                    spans = read_array(
                        self._context.release, path, SPAN, shard.first_span, shard.spans, "token_counts"
                    )
                own = (spans["file"] == file) & (spans["piece"] == number) & (spans["row"] == row)
                for span in spans[own & (spans["lane"] == shard.lanes.index(lane))]:
                    yield Span(
                        shard.index, shard.split, shard.files["ids"], int(span["start"]), int(span["length"])
                    )

    def _with_cause(
        self, fate: Fate, detail: Detail, home: str, lane: Lane, part: LanePiece, index: int
    ) -> Fate:
        reason, twin = str(fate.reason), detail.twin
        if not fate.filter and (held := reason.removeprefix("held_out_")) in self._planner.matchers:
            ids = part.store.documents(part.key).take(np.array([index])).ids
            where, text = matching_text(held, self._inputs, ids)
            return replace(fate, twin=where, held_out_text=text)
        if reason in ("duplicate", "already_in_set"):
            twin = _first_copy([lane, *self._planner.plannings[home].lanes.values()], part, index)
        elif reason.startswith("validation_") and not twin:
            twin = self._validation_twin(part.table[index])
        return replace(
            fate, value=detail.value, limit=detail.limit, detail=detail.label, twin=twin and self._named(twin)
        )

    def _validation_twin(self, row: np.void) -> Place | None:
        picks = (
            pick
            for each in self._planner.selections.values()
            for own in each.validation.values()
            for pick in own
        )
        twins = (pick for pick in picks if pick.hash == row["hash"] or pick.origin == row["origin"])
        return next((pick.part.place(pick.document) for pick in twins), None)

    def _named(self, place: Place) -> str:
        extents = (extent for own in self._inputs.extents.values() for extent in own)
        extent = next(extent for extent in extents if extent.pin.id == place[0])
        where = self._inputs.locate(extent, *place[1:])
        return where if len(self._inputs.extents) == 1 else f"{extent.source}/{where}"


def _rejected(fate: Fate, record: Record, lane: Lane) -> Fate:
    """For a record that never became a document. The store only counts those, so it is read again."""
    job = lane.jobs[record.extent.source]
    contents = PieceContents(job, record.piece, rows={record.row})
    for rejected in encoder_for(job).encode(contents.final()).rejected.values():
        contents.reject(record.row, rejected)
    details = [detail for *_, detail in contents.account.examples if detail]
    return replace(fate, reason=next(iter(contents.first_rows), "clean"), detail=next(iter(details), None))


def _first_copy(lanes: list[Lane], part: LanePiece, index: int) -> Place | None:
    """The copy that `dedup` kept. A later rule may have dropped it."""
    wanted = part.table["hash"][index]
    for other in (other for lane in lanes for other in lane.parts):
        for at in np.flatnonzero(other.table["hash"] == wanted).tolist():
            reason = next((drop.reason for drop in other.drops if at in drop.indexes), None)
            if reason is None or reason.startswith(("near_", "validation_")):
                return other.place(at)
    return None


def _layout_reason(lane: Lane) -> str:
    """A layout counts what it leaves out, and need not say which documents those are."""
    known = {drop.reason for part in lane.parts for drop in part.drops}
    for part in lane.parts:
        head = part.store.head(part.key)
        known.update(part.unwritten.values(), head[0].dropped if head else ())
    return "_or_".join(sorted((+lane.account.dropped).keys() - known)) or "not_needed"
