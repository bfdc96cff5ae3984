"""What a build would read, tokenize and reuse, and the disk it would need. Nothing is tokenized to find out.

It reads the first piece of each source, and hashes local pieces that the store has no note of, up to a limit.
"""

import itertools
import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardmill.base.disk import locked
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import PinnedPiece
from shardmill.base.lock_changes import describe_changes
from shardmill.base.progress import Progress
from shardmill.base.workers import Workers
from shardmill.building.context import BuildContext, Settings
from shardmill.building.earlier_recipes import edits_since
from shardmill.building.hub_limits import BYTES_PER_TOKEN, EXPANSION, ID_BYTES, hub_notes
from shardmill.building.kept import History
from shardmill.building.planner import ReleasePlanner
from shardmill.building.rollback import ROLLBACK_STANDS, rollback_stands
from shardmill.building.state import current_check
from shardmill.lanes.detection import broken_start
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.job import Job
from shardmill.lanes.lane import Lane
from shardmill.lanes.order import COPIED_BYTES_MIXED, PieceRef, is_spread, slots
from shardmill.lanes.piece import jobs_of
from shardmill.layouts import LAYOUTS
from shardmill.layouts.base import Layout, Planning
from shardmill.recipe.model import Recipe
from shardmill.release.index import INDEX_FILE
from shardmill.sources.computed import GeneratedFile, LoadedFile
from shardmill.sources.files import LocalFile
from shardmill.sources.formats import is_cheap_to_cut
from shardmill.sources.formats.detection import COMPRESSED, format_by_name
from shardmill.sources.pieces import cut_file, known_digest, known_spans, read_piece
from shardmill.sources.pinning import Extent

LOCAL_BYTES_READ = 256 << 20  # of one lane
SMALL_FILE = 16 << 20


@dataclass
class Forecast:
    files: int = 0
    size: int = 0  # of all the lane's files
    read_bytes: int = 0
    copied_bytes: int = 0  # into the store: downloads, and files that cannot be read by range
    new_pieces: int = 0
    new_tokens: int = 0  # always an estimate
    reused_pieces: int = 0
    reused_tokens: int = 0
    estimated: bool = False  # whether the counts of pieces and bytes are estimates too

    @property
    def tokens(self) -> int:
        return self.new_tokens + self.reused_tokens


class Forecaster:
    def __init__(self, lane: str, inputs: Inputs) -> None:
        self._inputs, self._store, self._spec = inputs, inputs.store, inputs.recipe.lanes[lane]
        groups = [inputs.extents[source] for source in self._spec.source if inputs.extents[source]]
        self._extents = sorted(itertools.chain(*groups), key=lambda extent: extent.pin.batch)
        self._allowance = LOCAL_BYTES_READ
        self._found, self._reused_bytes, self._wanted = Forecast(), 0, math.inf  # of the forecast under way
        self.detected = all(self._cut(group[0], first=True) for group in groups)
        self.jobs = jobs_of(lane, inputs) if self.detected else self._guessed_jobs(lane, groups)

    def forecast(self, lane: Lane, wanted: float, at_a_time: int, workers: Workers) -> Forecast:
        """The set reads the lane, `at_a_time` pieces together, until it has `wanted` tokens."""
        self._set_jobs, seeded = lane.jobs, lane.seeded  # a set's `long: split` changes a lane's tokens
        cap = self._spec.max_tokens or math.inf
        files = {(e.source, e.file.name): e.file for e in self._extents}.values()
        found = Forecast(len(files), sum(file.size for file in files if not isinstance(file, GeneratedFile)))
        self._found, self._reused_bytes, self._wanted = found, 0, min(wanted, cap)
        downloads: dict[int, int] = {}
        steps = self._steps(self._inputs.recipe.seed if seeded else None, workers)
        for step in steps:
            if found.tokens >= cap or (
                found.tokens >= wanted and (found.new_pieces + found.reused_pieces) % at_a_time == 0
            ):
                found.estimated |= found.new_pieces > 0 or wanted < cap
                if seeded and found.new_pieces and is_spread(self._extents):
                    self._sample_more(itertools.chain([step], steps), found.new_pieces - len(downloads))
                break
            extent, before = step.extent if isinstance(step, PieceRef) else step, found.read_bytes
            self._take_piece(step) if isinstance(step, PieceRef) else self._take_uncut(step)
            if found.read_bytes > before:
                downloads[extent.pin.id] = (extent.file if seeded else extent.file.in_full()).to_download
        found.copied_bytes += sum(downloads.values())
        return found

    def warnings(self) -> Iterator[str]:
        for source, job in self.jobs.items() if self.detected else ():
            extent, spec = self._inputs.extents[source][0], self._inputs.recipe.sources[source]
            if spec.max_broken <= 0.5 and (
                text := broken_start(job, extent.file, extent.reading, self._store)
            ):
                yield f"Source `{source}`: {text}"

    def _sample_more(self, steps: Iterator[PieceRef | Extent], count: int) -> None:
        """Counts the copies of up to `count` more files, from each of which a spread sample takes a piece."""
        for extent in itertools.islice((step for step in steps if isinstance(step, Extent)), max(count, 0)):
            if self._found.copied_bytes < COPIED_BYTES_MIXED:
                self._take_uncut(extent)

    def _steps(self, seed: int | None, workers: Workers) -> Iterator[PieceRef | Extent]:
        for _, members in itertools.groupby(self._extents, lambda extent: extent.pin.batch):
            batch = [(extent, self._cut(extent)) for extent in members]
            yield from slots([extent for extent, cut in batch if cut], seed, self._store, workers)
            yield from (extent for extent, cut in batch if not cut)

    def _cut(self, extent: Extent, first: bool = False) -> bool:
        """Cuts the file if that costs little. Says whether its pieces are known."""
        file = extent.file
        if known_spans(file, extent.reading, self._store) is None:
            if is_cheap_to_cut(file.name) or isinstance(file, GeneratedFile):
                # Cutting Parquet copies any huge row group, so a local file may cost its size.
                costly = format_by_name(file.name) == "parquet"
                affordable = first or (_is_local(extent) and (not costly or self._spend(file.size)))
            else:
                affordable = _is_local(extent) and file.size <= SMALL_FILE and self._spend(file.size)
            if not affordable:
                return False
            cut_file(file, extent.reading, self._store)
        return True

    def _spend(self, size: int) -> bool:
        affordable = size <= self._allowance
        self._allowance -= size * affordable
        return affordable

    def _take_piece(self, slot: PieceRef) -> None:
        extent, span, found = slot.extent, slot.span, self._found
        digest = noted = known_digest(extent.file, span, self._store)
        if noted and extent.locked_digest(slot.number) not in (None, "", noted):  # so an edit is reported
            extent.taken[slot.number] = PinnedPiece(slot.number, span.start, 0, noted)
        if digest is None:
            if (
                slot.number not in extent.taken
                and (span.blob or _is_local(extent))
                and self._spend(span.size)
            ):
                piece = read_piece(extent.file, span, self._store)
                extent.taken[slot.number] = PinnedPiece(slot.number, span.start, piece.rows, piece.digest)
            if slot.number in extent.taken:
                digest = extent.taken[slot.number].digest
            elif extent.pin.id in self._inputs.lock.files:
                digest, found.estimated = extent.locked_digest(slot.number), True
                digest = digest if self._looks_unchanged(extent) else None
        if not (digest and self._reuse(extent, digest, span.size)):
            self._tokenize(1, span.size)
        elif noted:
            return
        if not isinstance(extent.file, GeneratedFile):
            packed = extent.pin.unit != "byte"  # then a span's size is not a number of the file's bytes
            found.read_bytes += extent.file.size // extent.pin.piece_count if packed else span.size

    def _take_uncut(self, extent: Extent) -> None:
        found, name, pin = self._found, extent.file.name, extent.pin
        found.estimated, size = True, pin.size - pin.start
        dense = name.lower().endswith(COMPRESSED) or format_by_name(name) == "parquet"
        left = whole = size * (EXPANSION if dense else 1)
        for piece in pin.pieces if self._looks_unchanged(extent) else ():
            left -= (
                whole / pin.piece_count * self._reuse(extent, piece.digest, round(whole / pin.piece_count))
            )
        taken = min(left, max(0, self._wanted - found.tokens) * self._bytes_per_token())
        if taken >= 1:
            self._tokenize(math.ceil(taken / extent.reading.piece_bytes), taken)
        if is_cheap_to_cut(name):
            found.read_bytes += round(size * (whole - left + taken) / (whole or 1))
        else:
            found.read_bytes, found.copied_bytes = found.read_bytes + size, found.copied_bytes + round(whole)

    def _looks_unchanged(self, extent: Extent) -> bool:
        old = self._inputs.lock.files.get(extent.pin.id)
        return old is not None and (old[1].size, old[1].version) == (extent.pin.size, extent.pin.version)

    def _reuse(self, extent: Extent, digest: str, size: int) -> bool:
        head = self._store.head(self._set_jobs[extent.source].piece_key(digest))
        if head is not None:
            self._found.reused_pieces += 1
            self._found.reused_tokens += int(head[1]["length"].sum())
            self._reused_bytes += size
        return head is not None

    def _tokenize(self, pieces: int, size: float) -> None:
        self._found.new_pieces += pieces
        self._found.new_tokens += math.ceil(size / self._bytes_per_token())

    def _bytes_per_token(self) -> float:
        tokens = self._found.reused_tokens
        return self._reused_bytes / tokens if tokens and self._reused_bytes else BYTES_PER_TOKEN

    def _guessed_jobs(self, lane: str, groups: list[list[Extent]]) -> dict[str, Job]:
        """For sources whose first record cannot be had cheaply: the usual text field, unless one is named."""
        inputs, sources = self._inputs, self._inputs.recipe.sources
        transform, clean = (inputs.functions.get((lane, key)) for key in ("transform", "clean"))
        return {
            name: Job(
                inputs.tokenizer,
                self._spec.tokenizing,
                sources[name].field or "text",
                sources[name].columns,
                transform,
                clean,
            )
            for name in (group[0].source for group in groups)
        }


def _is_local(extent: Extent) -> bool:
    return isinstance(extent.file, LocalFile | LoadedFile | GeneratedFile)


@dataclass(frozen=True)
class DiskNeed:
    holds: str  # "store", "release" or "store and release"
    needed: int  # an estimate, which assumes that every shard is written again
    free: int


@dataclass(frozen=True)
class BuildPlan:
    folder: str
    exists: bool
    up_to_date: bool
    changes: list[str]
    lanes: dict[str, Forecast]
    kinds: dict[str, str | None]  # None where telling would take a whole file
    disks: list[DiskNeed]
    warnings: list[str]  # about the sources' files, and what the Hub would refuse


class _IdlePlanner(ReleasePlanner):
    """Lets the layouts refuse what they cannot build. No lane is started."""

    def __init__(self, inputs: Inputs, workers: Workers, forecasters: dict[str, Forecaster]) -> None:
        super().__init__(replace(inputs, recipe=inputs.recipe.but(held_out={})), workers, Progress())
        self._jobs = {lane: forecaster.jobs for lane, forecaster in forecasters.items()}


def make_plan(recipe: Recipe, settings: Settings, progress: Progress) -> BuildPlan:
    workspace = settings.workspace
    context = BuildContext(
        recipe, replace(settings, workers=1), progress, workspace.release(recipe), workspace.work(recipe)
    )
    try:
        with locked(
            workspace.store_lock, shared=True, waiting=lambda: progress.say("Waiting for `gc` to end.")
        ):
            return context.with_workers(
                lambda workers: _plan(context, context.inputs(may_train=False), workers)
            )
    except OSError as error:
        name = Path(error.filename or "").name
        raise ShardmillError(f"{name or 'The store'} cannot be used: {error.strerror}.") from None


def _plan(context: BuildContext, inputs: Inputs, workers: Workers) -> BuildPlan:
    recipe, checked = context.recipe, current_check(context.work, context.release)
    exists = (context.release / INDEX_FILE).exists()
    held = rollback_stands(context, inputs)
    up_to_date = held or bool(checked and checked.inputs == inputs.digest and checked.verdict.passed)
    forecasters = {lane: Forecaster(lane, inputs) for lane in recipe.used_lanes if inputs.present(lane)}
    planner, lanes, shard_bytes = _IdlePlanner(inputs, workers, forecasters), dict[str, Forecast](), 0
    for name, spec in recipe.sets.items():
        for lane, forecast, tokens in _forecasts(
            LAYOUTS[spec.layout](name, spec), planner.planning(name), forecasters, workers
        ):
            shard_bytes += round(tokens * (ID_BYTES + (lane.kind == "chat")))
            lanes[lane.name] = max(
                forecast, lanes.get(lane.name, forecast), key=lambda each: (each.new_pieces, each.tokens)
            )
    if up_to_date:  # then a build opens no input and no piece
        lanes = {
            name: Forecast(f.files, f.size, reused_pieces=f.reused_pieces, reused_tokens=f.reused_tokens)
            for name, f in lanes.items()
        }
    kinds: dict[str, str | None] = {
        lane: next(iter(each.jobs.values())).kind if each.detected else None
        for lane, each in forecasters.items()
    }
    width = 2 if planner.tokenizer.vocab_size <= 1 << 16 else 4
    store_bytes = sum(
        f.copied_bytes + f.new_tokens * (width + (kinds[n] == "chat")) for n, f in lanes.items()
    )
    broken = [text for each in forecasters.values() if not up_to_date for text in each.warnings()]
    return BuildPlan(
        folder=os.path.relpath(context.release, context.settings.workspace.folder),
        exists=exists,
        up_to_date=up_to_date,
        changes=[ROLLBACK_STANDS] if held else [] if up_to_date or not exists else _changes(context, inputs),
        lanes=lanes,
        kinds=kinds,
        disks=_disks(context, store_bytes, 0 if up_to_date else shard_bytes),
        warnings=broken + [note.text for note in inputs.notes.all()] + hub_notes(inputs),
    )


def _forecasts(
    layout: Layout[Any], planning: Planning, forecasters: dict[str, Forecaster], workers: Workers
) -> Iterator[tuple[Lane, Forecast, float]]:
    """Each of a set's lanes, what it costs, and how many tokens of it the shards would hold."""

    def forecast(lane: Lane, wanted: float = math.inf, step: int = 1) -> Forecast:
        return forecasters[lane.name].forecast(lane, wanted, step, workers)

    expected = layout.expected_tokens(planning, lambda name: forecast(planning.lanes[name]).tokens)
    for name, lane in planning.lanes.items():
        found = forecast(lane, expected.get(name, math.inf), layout.pieces_at_a_time)
        yield lane, found, expected.get(name, found.tokens)


def _changes(context: BuildContext, inputs: Inputs) -> list[str]:
    lock, workspace = inputs.lock, context.settings.workspace.folder
    edits = edits_since(context.release, History.of(context.release), context.recipe, workspace)
    changes = describe_changes(lock, inputs.new_lock(lock.sets, lock.held_out))
    return changes + [f"Recipe, {edit}." for edit in edits]


def _disks(context: BuildContext, store_bytes: int, shard_bytes: int) -> list[DiskNeed]:
    """Shards are written in the store and linked into the release, or copied if that is on another disk."""
    store, release = (next(p for p in path.parents if p.exists()) for path in (context.work, context.release))
    free = shutil.disk_usage(store).free
    if store.stat().st_dev == release.stat().st_dev:
        return [DiskNeed("store and release", store_bytes + shard_bytes, free)]
    return [
        DiskNeed("store", store_bytes + shard_bytes, free),
        DiskNeed("release", shard_bytes, shutil.disk_usage(release).free),
    ]
