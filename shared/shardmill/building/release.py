"""Brings a recipe's release up to date. The previous one stays in place unless every check passes."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardmill.base.disk import scratch_name
from shardmill.base.errors import ShardmillError
from shardmill.base.lock_changes import describe_changes
from shardmill.base.progress import LaneWork, Progress
from shardmill.base.workers import Workers
from shardmill.building.context import BuildContext, Settings, open_context
from shardmill.building.describing import copied_files, make_index
from shardmill.building.earlier_recipes import refuse_other_shards
from shardmill.building.history import Refresh, refuse_edited_card
from shardmill.building.hub_limits import hub_notes
from shardmill.building.planner import ReleasePlanner
from shardmill.building.rollback import ROLLBACK_STANDS, rollback_stands
from shardmill.building.staging import Draft, stage
from shardmill.building.state import (
    last_check,
    passed_check,
    record_check,
    record_gc_roots,
)
from shardmill.building.units import ShardCache, remove_leftovers
from shardmill.checks.release import check_release
from shardmill.lanes.inputs import Inputs
from shardmill.layouts.assembly import DataFile
from shardmill.recipe.model import Recipe
from shardmill.release.findings import Verdict
from shardmill.release.index import INDEX_FILE, Index, SetRecord
from shardmill.release.manifest import release_digest
from shardmill.release.recipe import Edit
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
    edits: Sequence[Edit] = ()  # the recipe's keys that changed
    held: bool = False  # whether a rollback kept the build from running
    repaired: Sequence[str] = ()  # files that failed a check, and were written again
    restored: bool = False  # whether the same release replaced files that were in doubt

    @property
    def tokenized(self) -> int:
        return sum(work.tokenized for work in self.work.values())


def build(recipe: Recipe, settings: Settings | None = None, progress: Progress | None = None) -> Outcome:
    with open_context(recipe, settings or Settings(), progress or Progress()) as context:
        context.progress.stage("Listing the sources")
        inputs, checked = context.inputs(), passed_check(context)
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
        outcome = context.with_workers(lambda workers: _build(context, inputs, workers), inputs.is_small)
        return replace(outcome, restored=not checked and not outcome.changed)


def _build(context: BuildContext, inputs: Inputs, workers: Workers, retries: int = 2) -> Outcome:
    """A failed check may mean that a reused file was damaged: first the named ones are remade, then all."""
    remove_leftovers(context.work)
    staged = scratch_name(context.release)
    try:
        with contextlib.closing(ShardCache(context.work, inputs.store, workers)) as units:
            outcome = _run_steps(context, inputs, workers, units, staged)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    damaged = [finding for finding in outcome.verdict.failures() if finding.check != "source_fidelity"]
    if (
        damaged
        and retries
        and ((retries > 1 and units.discard_reused({f.file for f in damaged})) or units.discard_reused())
    ):
        context.progress.say(f"{damaged[0]}. Writing it again.")
        outcome = _build(context, inputs, workers, retries - 1)
        return replace(outcome, repaired=sorted({finding.file for finding in damaged}))
    return outcome


def _run_steps(
    context: BuildContext, inputs: Inputs, workers: Workers, units: ShardCache, staged: Path
) -> Outcome:
    """The way of the data, from pinned files to a release in its place."""
    progress, refresh = context.progress, Refresh(context, inputs)
    gate, planner = refresh.gate(), ReleasePlanner(inputs, workers, progress)
    gate.judge_held_out(planner)
    gate.before_work(workers, progress)
    copies = copied_files(inputs, planner.matchers)

    # Tokenize, select and place. Each unit goes to the workers to be written as soon as it is placed.
    planned = planner.plan(units.add)
    gate.judge_lanes(planner)
    report_separators(inputs.extents, inputs.notes)

    # Store the decisions while the last units are written.
    progress.stage("Writing shards")
    planned, fates = _with_fates(planned, planner, staged)
    lock = planner.lock()
    sets = {name: record.but(shards=units.shards(name)) for name, record in planned.items()}
    index = make_index(inputs, planner.matchers, sets)
    if context.settings.locked:
        refuse_other_shards(context.release, index)
    changes = describe_changes(context.lock, lock) if context.lock.sources else []

    # Check, and release.
    progress.stage("Checking")
    before = release_digest(context.release)
    index, verdict = stage(Draft(index, lock, units, copies, fates), staged, context, inputs, workers)
    if verdict.passed:
        refresh.install(staged, gate, changes)
        units.discard_others()
        context.keep_lock(lock)
        record_gc_roots(context, inputs, planner.piece_keys())
        record_check(context.work, context.release, inputs.digest, verdict)
    changed, work = verdict.passed and verdict.digest != before, dict(progress.lanes)
    return Outcome(
        context.release, index, verdict, changed, changes + gate.accepted, work, inputs, refresh.edits
    )


def _with_fates(
    sets: dict[str, SetRecord], planner: ReleasePlanner, staged: Path
) -> tuple[dict[str, SetRecord], dict[str, DataFile]]:
    written = planner.write_fates(staged)
    sets = {
        name: record.but(
            lanes={lane: each.but(fates=written[name, lane][0]) for lane, each in record.lanes.items()}
        )
        for name, record in sets.items()
    }
    return sets, {entry.file: DataFile(staged / entry.file, sha) for entry, sha in written.values()}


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
