"""The only way out: a copy of the release without its withheld lanes, checked byte for byte."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shardmill.base.disk import locked
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.base.progress import Progress
from shardmill.base.workers import open_workers
from shardmill.building.context import BuildContext, Settings, open_context
from shardmill.building.state import current_check, record_check
from shardmill.checks.release import check_release
from shardmill.filters.removals import REMOVED_FILE, Removals
from shardmill.layouts.assembly import assemble_public
from shardmill.recipe.model import Recipe
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.manifest import release_digest
from shardmill.tools.publish.omitted import Private

FAILURES_SHOWN = 3


@dataclass(frozen=True)
class PublicCopy:
    folder: Path
    release: str  # the digest of the local release that it was made from
    index: Index  # that release's
    private: Private


@contextlib.contextmanager
def public_copy(recipe: Recipe, settings: Settings, progress: Progress) -> Iterator[PublicCopy]:
    """Builds may go on while the copy is in use, since they replace files and never write into them."""
    release = settings.workspace.release(recipe)
    folder, lock = (
        release.with_name(f".{release.name}.public"),
        release.with_name(f".{release.name}.publishing"),
    )
    with locked(lock, waiting=lambda: progress.say(f"Waiting for another publish of `{recipe.name}`.")):
        try:
            with open_context(recipe, settings, progress) as context:
                copy = _snapshot(context, folder)
            progress.stage("Checking")
            refuse_failures(
                folder, settings, "Nothing was published. Run `shardmill build --recheck` on the recipe."
            )
            yield copy
        finally:
            if folder.exists():
                with open_context(recipe, settings, progress) as context, _keeping_check_record(context):
                    shutil.rmtree(folder, ignore_errors=True)


def refuse_failures(folder: Path, settings: Settings, advice: str) -> None:
    with contextlib.closing(open_workers(settings.workers)) as workers:
        failures = check_release(folder, workers).failures()
    if failures:
        shown = "; ".join(f"{finding} [{finding.check}]" for finding in failures[:FAILURES_SHOWN])
        more = f"; and {len(failures) - FAILURES_SHOWN:,} more" if failures[FAILURES_SHOWN:] else ""
        raise ShardmillError(f"The release fails its checks: {shown}{more}. {advice}")


def _snapshot(context: BuildContext, folder: Path) -> PublicCopy:
    if not context.release.is_dir():
        shown = os.path.relpath(context.release, context.settings.workspace.folder)
        raise ShardmillError(f"There is no release in {shown} to publish. Build it first.")
    checked = current_check(context.work, context.release)
    if not (checked and checked.verdict.passed):
        context.progress.stage("Checking the local release")
        refuse_failures(context.release, context.settings, "Nothing was published. Build again to repair it.")
    index, removals = Index.read(context.release / INDEX_FILE), Removals.read(context.recipe.folders)
    _refuse_leaks(context.recipe, index, removals)
    with _keeping_check_record(context):
        shutil.rmtree(folder, ignore_errors=True)
        assemble_public(context.release, folder)
    private = Private.of(index, Lock.read(context.release / LOCK_FILE), removals.ids)
    return PublicCopy(folder, release_digest(context.release), index, private)


def _refuse_leaks(recipe: Recipe, index: Index, removals: Removals) -> None:
    """The release may be older than the recipe."""
    withheld = {name for name in recipe.lanes if recipe.withheld(name)}
    for record in index.sets.values():
        for name, lane in record.lanes.items():
            if removals and not lane.link and lane.funnel.removals != removals.digest:
                raise ShardmillError(
                    f"{REMOVED_FILE} has changed since `{name}` was built, so the release may hold removed "
                    "records. Build again, then publish."
                )
            renamed = name not in recipe.lanes and withheld
            if not lane.withheld and (renamed or {name, lane.link} & withheld):
                raise ShardmillError(
                    f"The recipe's withheld lanes have changed since `{name}` was built. Build again, then publish."
                )
        for shard in record.shards:
            if len({bool(record.lanes[lane].withheld) for lane in shard.lanes}) > 1:
                raise ShardmillError(
                    f"{shard.files['ids']} has a withheld lane mixed in. Build again without it, then publish."
                )


@contextlib.contextmanager
def _keeping_check_record(context: BuildContext) -> Iterator[None]:
    """Adding or removing a hard link changes a file's ctime, which would make the release look touched."""
    checked = current_check(context.work, context.release)
    yield
    if checked:
        record_check(context.work, context.release, checked.inputs, checked.verdict)
