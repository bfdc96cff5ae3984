"""Brings a recipe's release up to date. The previous one stays in place unless every check passes."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from shardmill.base.digests import bytes_digest, digest
from shardmill.base.disk import flush, scratch_name, write_whole
from shardmill.base.errors import ShardmillError
from shardmill.base.history import describe_changes
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.base.progress import LaneWork, Progress
from shardmill.base.workers import Workers
from shardmill.building.context import BuildContext, Settings, open_context
from shardmill.building.earlier_recipes import refuse_other_shards
from shardmill.building.history import Refresh, refuse_edited_card
from shardmill.building.hub_limits import hub_notes
from shardmill.building.planner import ReleasePlanner, index_of, other_files
from shardmill.building.rollback import ROLLBACK_STANDS, rollback_stands
from shardmill.building.state import (
    GC_ROOTS_FILE,
    CheckRecord,
    GcRoots,
    current_check,
    last_check,
    record_check,
)
from shardmill.building.units import ShardCache, remove_leftovers
from shardmill.checks.fidelity import Sources
from shardmill.checks.release import SetReport, check_release, check_shards
from shardmill.checks.reports import ReportCache
from shardmill.lanes.inputs import Inputs
from shardmill.layouts.assembly import DataFile, add_files, finish
from shardmill.recipe.model import Recipe
from shardmill.release.findings import Verdict
from shardmill.release.index import INDEX_FILE, Comparison, Index, SetRecord
from shardmill.release.manifest import files_in, release_digest
from shardmill.release.recipe import RECIPE_FILE, ResolvedRecipe, Setting
from shardmill.sources.pieces import cut_key
from shardmill.sources.pinning import report_separators


@dataclass(frozen=True)
class Outcome:
    folder: Path
    index: Index
    verdict: Verdict
    changed: bool  # whether the folder now holds another release than before
    changes: list[str]  # what was different about the inputs
    work: dict[str, LaneWork]
    inputs: Inputs
    edits: Sequence[Setting] = ()  # the recipe's keys that changed
    held: bool = False  # whether a rollback kept the build from running

    @property
    def tokenized(self) -> int:
        return sum(work.tokenized for work in self.work.values())


def build(recipe: Recipe, settings: Settings | None = None, progress: Progress | None = None) -> Outcome:
    with open_context(recipe, settings or Settings(), progress or Progress()) as context:
        context.progress.stage("Listing the sources")
        inputs, checked = context.inputs(), _passed_check(context)
        if checked and checked.inputs == inputs.digest:
            index = Index.read(context.release / INDEX_FILE)
            return Outcome(context.release, index, checked.verdict, False, [], {}, inputs)
        refuse_edited_card(context.release)
        if rollback_stands(context, inputs):
            verdict = checked.verdict if checked else _check_again(context)
            index = Index.read(context.release / INDEX_FILE)
            return Outcome(context.release, index, verdict, False, [ROLLBACK_STANDS], {}, inputs, held=True)
        for note in hub_notes(inputs):
            context.progress.say(note)
        return context.with_workers(lambda workers: _build(context, inputs, workers), inputs.is_small)


def _passed_check(context: BuildContext) -> CheckRecord | None:
    """The last check, if it passed and no file of the release has been touched since."""
    checked = None if context.settings.recheck else current_check(context.work, context.release)
    return checked if checked and checked.verdict.passed else None


def _build(context: BuildContext, inputs: Inputs, workers: Workers, retries: int = 2) -> Outcome:
    """A failed check may mean that a reused file was damaged: first the named ones are remade, then all."""
    remove_leftovers(context.work)
    with contextlib.closing(ShardCache(context.work, inputs.store, workers)) as units:
        outcome = _attempt(context, inputs, workers, units)
    damaged = [finding for finding in outcome.verdict.failures() if finding.check != "source_fidelity"]
    if (
        damaged
        and retries
        and ((retries > 1 and units.discard_reused({f.file for f in damaged})) or units.discard_reused())
    ):
        context.progress.say(f"{damaged[0]}. Writing it again.")
        return _build(context, inputs, workers, retries - 1)
    return outcome


def _attempt(context: BuildContext, inputs: Inputs, workers: Workers, units: ShardCache) -> Outcome:
    refresh = Refresh(context, inputs)
    gate, planner = refresh.gate(), ReleasePlanner(inputs, workers, context.progress)
    gate.judge_held_out(planner)
    gate.before_work(workers, context.progress)
    others = other_files(planner)
    planned = planner.plan(units.add)
    gate.judge_lanes(planner)
    report_separators(inputs.extents, inputs.notes)
    context.progress.stage("Writing shards")
    sets = {name: record.but(shards=units.shards(name)) for name, record in planned.items()}
    index, lock = index_of(planner, sets), planner.lock()
    if context.settings.locked:
        refuse_other_shards(context.release, index)
    changes = describe_changes(context.lock, lock) if context.lock.sources else []
    staged, before = scratch_name(context.release), release_digest(context.release)
    try:
        context.progress.stage("Checking")
        index, fates = _with_fates(index, planner, staged)
        index, verdict = _stage(staged, context, inputs, workers, index, lock, units, others, fates)
        if verdict.passed:
            refresh.install(staged, gate, changes)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    if verdict.passed:
        units.discard_others()
        context.keep_lock(lock)
        place = os.path.relpath(context.release, context.settings.workspace.home)
        cuts = [cut_key(each.file, each.reading) for own in inputs.extents.values() for each in own]
        roots = GcRoots(release=place, pieces=planner.piece_keys(), cuts=cuts)
        write_whole(context.work / GC_ROOTS_FILE, [roots.to_json()])
        record_check(context.work, context.release, inputs.digest, verdict)
    changed = verdict.passed and verdict.digest != before
    work = dict(context.progress.lanes)
    return Outcome(
        context.release, index, verdict, changed, changes + gate.accepted, work, inputs, refresh.edits
    )


def _with_fates(index: Index, planner: ReleasePlanner, staged: Path) -> tuple[Index, dict[str, DataFile]]:
    written = planner.write_fates(staged)
    sets = {
        name: record.but(
            lanes={lane: each.but(fates=written[name, lane][0]) for lane, each in record.lanes.items()}
        )
        for name, record in index.sets.items()
    }
    return index.but(sets=sets), {
        entry.file: DataFile(staged / entry.file, sha) for entry, sha in written.values()
    }


def _stage(
    staged: Path,
    context: BuildContext,
    inputs: Inputs,
    workers: Workers,
    index: Index,
    lock: Lock,
    units: ShardCache,
    others: dict[str, bytes],
    fates: dict[str, DataFile],
) -> tuple[Index, Verdict]:
    """Lays out the release and checks it. The data files are hashed while the shards' checks run."""
    data = units.files()
    # Asked before any new link is made, since a link changes a file's ctime.
    untouched = _same_files(data, context.release) if _passed_check(context) else set()
    files: list[tuple[str, DataFile | bytes]] = [*others.items(), *fates.items(), (LOCK_FILE, lock.to_json())]
    files += [(RECIPE_FILE, ResolvedRecipe.of(context.recipe).to_json())]
    hashes = add_files(staged, files + [(name, DataFile(path, "")) for name, path in data.items()])
    linked = _same_files(data, staged)  # all, unless the store is on another disk
    sources = Sources.of(inputs, staged / LOCK_FILE)
    contents = digest(sources.digest, {name: bytes_digest(content) for name, content in others.items()})
    cache = ReportCache(context.work / "reports", untouched & linked, contents)
    with _flushing(staged, workers):
        reports = check_shards(staged, index, workers, sources, cache)
        index = index.but(
            sets={name: _compared(record, reports[name]) for name, record in index.sets.items()}
        )
        finish(staged, index, lock, hashes | units.hashes())
        verdict = check_release(staged, workers, reports, linked & (untouched | units.fresh_files()))
    if verdict.passed:
        cache.discard_others()
    return index, verdict


def _same_files(files: dict[str, Path], folder: Path) -> set[str]:
    return {name for name, path in files.items() if (folder / name).exists() and path.samefile(folder / name)}


def _compared(record: SetRecord, report: SetReport) -> SetRecord:
    lanes = {
        name: lane.but(compared=Comparison(documents=report.compared[name], shards=record.lane_digest(name)))
        for name, lane in record.lanes.items()
    }
    return record.but(lanes=lanes)


@contextlib.contextmanager
def _flushing(folder: Path, workers: Workers) -> Iterator[None]:
    """The disk takes the files while the checks read them, so a power cut cannot tear a release."""
    early = [folder / name for name in files_in(folder)]
    workers.submit_first(int).result()  # workers start faster before there is a thread
    with ThreadPoolExecutor(1) as thread:
        flushed = thread.submit(flush, early)
        yield
        flushed.result()
    files = [folder / name for name in files_in(folder)]
    flush([*files, *{file.parent for file in files}])


def recheck(recipe: Recipe, settings: Settings, progress: Progress) -> Verdict:
    with open_context(recipe, settings, progress) as context:
        if not context.release.exists():
            raise ShardmillError(f"`{recipe.name}` has no release to check yet. Build it first.")
        return _check_again(context)


def _check_again(context: BuildContext) -> Verdict:
    verdict = context.with_workers(lambda workers: check_release(context.release, workers))
    checked = last_check(context.work)
    inputs = checked.inputs if checked and checked.digest == verdict.digest else ""
    record_check(context.work, context.release, inputs, verdict)
    return verdict
