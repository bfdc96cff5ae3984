"""The only way out: a copy of the release without its withheld lanes, checked byte for byte."""

import contextlib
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
from shardmill.building.earlier_recipes import is_recipe_recorded
from shardmill.building.history import why_stale
from shardmill.building.kept import History
from shardmill.building.removal_list import removal_digests
from shardmill.building.state import current_check, record_check
from shardmill.building.trained_tokenizer import refuse_withheld_vocabulary
from shardmill.checks.release import check_release
from shardmill.filters.removals import Removals
from shardmill.layouts.assembly import assemble_public
from shardmill.recipe.model import Recipe
from shardmill.release.exposure import Private
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.manifest import release_digest

FAILURES_SHOWN = 3


@dataclass(frozen=True)
class PublicCopy:
    folder: Path
    release: str  # the digest of the local release that it was made from
    origin: Path  # that release's folder, within the workspace
    index: Index  # that release's
    private: Private
    rolled_back: bool
    logged: frozenset[str]  # the digests in the local log
    without_removed: frozenset[str]  # the kept local releases that are known to hold no removed record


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
    recipe, release = context.recipe, context.release
    checked = current_check(context.work, release)
    if release.is_dir() and not (checked and checked.verdict.passed):
        context.progress.stage("Checking the local release")
        refuse_failures(release, context.settings, "Nothing was published. Build again to repair it.")
    if stale := why_stale(recipe, context.settings.workspace):
        raise ShardmillError(f"Nothing was published. {stale}")
    index, history = Index.read(release / INDEX_FILE), History.of(release)
    digest, last = release_digest(release), history.entries[0] if history.entries else None
    rolled_back = bool(last and (last.digest, last.action) == (digest, "rollback"))
    # A build would leave a rollback in place, and the user chose that release by its bytes.
    if not is_recipe_recorded(release, history) and not rolled_back:
        raise ShardmillError(
            "Nothing was published. The release does not record its recipe, so it may lack a later edit, such as a "
            "new filter. Build it, then publish."
        )
    _refuse_mixed_shards(index)
    refuse_withheld_vocabulary(recipe, Lock.read(release / LOCK_FILE))
    with _keeping_check_record(context):
        shutil.rmtree(folder, ignore_errors=True)
        assemble_public(release, folder)
    removals = Removals.read(recipe.folders)
    return PublicCopy(
        folder,
        digest,
        release.relative_to(context.settings.workspace.folder),
        index,
        Private.of(index, Lock.read(release / LOCK_FILE), removals.ids),
        rolled_back=rolled_back,
        logged=frozenset(entry.digest for entry in history.entries),
        without_removed=frozenset(
            history.kept if set(removal_digests(removals)) <= set(history.removed) else ()
        ),
    )


def _refuse_mixed_shards(index: Index) -> None:
    for record in index.sets.values():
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
