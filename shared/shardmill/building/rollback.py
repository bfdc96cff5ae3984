"""Brings back a kept release, and keeps it until the inputs change."""

import contextlib
import itertools
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from shardmill.base.disk import scratch_name
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.base.notes import Notes
from shardmill.base.progress import Progress
from shardmill.building.context import BuildContext, Settings, open_context
from shardmill.building.earlier_recipes import edits_since
from shardmill.building.history import (
    history_with_found,
    lacks_removed,
    new_entry,
    put_in_place,
    refuse_edited_card,
    why_stale,
)
from shardmill.building.kept import History, history_folder, link_release
from shardmill.building.state import record_check
from shardmill.checks.release import check_release
from shardmill.filters.removals import Removals
from shardmill.lanes.held_out import make_matcher
from shardmill.lanes.inputs import Inputs
from shardmill.recipe.model import Recipe
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.manifest import CARD_FILE, release_digest
from shardmill.release.public import lanes_of
from shardmill.sources.pieces import cut_file, known_digest, read_piece

FEWEST_DIGITS = 6
ROLLBACK_STANDS = (
    "The release was rolled back, and the inputs have not changed since, so it stays. `shardmill rollback` with a "
    "later digest undoes that."
)


@dataclass(frozen=True)
class RolledBack:
    folder: Path
    digest: str
    replaced: str | None  # the digest of the release that was there
    stale: str | None  # why it will not be published yet

    def __fspath__(self) -> str:
        return str(self.folder)


def rollback(
    recipe: Recipe, settings: Settings, progress: Progress | None = None, digest: str | None = None
) -> RolledBack:
    """Brings back a kept release, by default the one before. It reads no source, store or network."""
    with open_context(recipe, settings, progress or Progress()) as context:
        release = context.release
        refuse_edited_card(release)
        history, replaced = history_with_found(release), release_digest(release) if release.exists() else None
        digest = _named(digest, history) if digest else _before(history, replaced)
        source, staged = history_folder(release) / digest, scratch_name(release)
        try:
            context.progress.stage("Checking")
            try:
                _refuse_exposing(source, history, recipe)
                link_release(source, staged)
            except FileNotFoundError as error:
                raise _damaged(digest, f"{Path(error.filename).name} is missing") from None
            with contextlib.closing(settings.open_workers()) as workers:
                verdict = check_release(staged, workers)
            if verdict.digest != digest or not verdict.passed:
                raise _damaged(digest, next(map(str, verdict.failures()), f"{CARD_FILE} was altered"))
            if history.entries[0].digest != digest:
                why = [f"Rolled back from {history.entries[0].digest[:12]}."]
                rejected = history.rejected or history.entries[0].digest
                history = history.with_entry(
                    new_entry(staged, "rollback", why, release, history), history.kept[digest]
                )
                history = history.but(rejected=None if rejected == digest else rejected)
            put_in_place(context, staged, history)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        context.keep_lock(Lock.read(release / LOCK_FILE))
        record_check(context.work, release, "", verdict)
        return RolledBack(release, digest, replaced, why_stale(recipe, settings.workspace))


def _named(prefix: str, history: History) -> str:
    found = {entry.digest for entry in history.entries if entry.digest.startswith(prefix.lower())}
    if len(found) != 1 or len(prefix) < FEWEST_DIGITS:
        raise ShardmillError(
            f"{prefix[:40]!r} does not name one release. Give at least {FEWEST_DIGITS} digits of a digest that "
            "`shardmill log` lists."
        )
    if (digest := found.pop()) not in history.kept:
        raise ShardmillError(
            f"Release {digest[:12]} is no longer kept: it was older than `keep_releases` allows, or may have held "
            f"removed or withheld data. Kept: {', '.join(each[:12] for each in history.digests) or 'none'}."
        )
    return digest


def _before(history: History, present: str | None) -> str:
    """A second rollback goes further back. A release that is gone or damaged comes back itself."""
    if history.digests and history.digests[0] != present:
        return history.digests[0]
    log = [entry for entry in history.entries if entry.digest in history.kept]
    # Before a release came what it replaced when it was built, which may have been there through a rollback.
    older = itertools.dropwhile(lambda entry: entry.digest != present or entry.action == "rollback", log)
    if earlier := [entry.digest for entry in older if entry.digest != present]:
        return earlier[0]
    raise ShardmillError(
        "There is no earlier release to go back to. `shardmill log` lists the releases, and which of them are kept."
    )


def _refuse_exposing(folder: Path, history: History, recipe: Recipe) -> None:
    """A build deletes such releases. This covers the time until then."""
    (folder / INDEX_FILE).stat()
    if not lacks_removed(folder, history, Removals.read(recipe.folders)):
        raise ShardmillError(
            f"Release {folder.name[:12]} may hold records that were removed since. Build first: that keeps only "
            "the earlier releases that lack them."
        )
    for name, lane in lanes_of(Index.read(folder / INDEX_FILE)):
        if name in recipe.lanes and recipe.withheld(name) and not lane.withheld:
            raise ShardmillError(
                f"Release {folder.name[:12]} would publish the lane `{name}`, which is now withheld, so it cannot be "
                "brought back."
            )


def _damaged(digest: str, what: str) -> ShardmillError:
    return ShardmillError(
        f"The kept release {digest[:12]} is damaged: {what}. Nothing was changed. `shardmill log` lists the others."
    )


def rollback_stands(context: BuildContext, inputs: Inputs) -> bool:
    """Whether the release was rolled back, and the inputs are still those of the one that it replaced."""
    history = History.of(context.release)
    if context.settings.locked or not history.rejected or history.rejected not in history.kept:
        return False
    built_from, folder = history.kept[history.rejected], history_folder(context.release) / history.rejected
    if history.entries[0].digest != release_digest(context.release):
        return False
    if built_from.rules not in ("", inputs.rules_digest()):
        return False
    try:
        if edits_since(folder, history, context.recipe, context.settings.workspace.folder):
            return False
        lock = Lock.read(folder / LOCK_FILE)
    except ShardmillError:  # a damaged copy
        return built_from.files == inputs.files_digest
    return built_from.files == inputs.files_digest or _has_same_data(
        replace(inputs, lock=lock, notes=Notes())
    )


def _has_same_data(inputs: Inputs) -> bool:
    """A file that was written again with the same records has not changed."""
    lock, store = inputs.lock, inputs.store
    if {source: tuple(e.pin for e in extents) for source, extents in inputs.extents.items()} != lock.sources:
        return False
    for extent in (extent for extents in inputs.extents.values() for extent in extents if extent.pin.pieces):
        pieces, spans = extent.pin.pieces, extent.own(cut_file(extent.file, extent.reading, store))
        for piece in pieces:
            if piece.number >= len(spans):
                return False
            span = spans[piece.number]
            if piece.digest != (
                known_digest(extent.file, span, store) or read_piece(extent.file, span, store).digest
            ):
                return False
    matchers = filter(None, (make_matcher(name, inputs) for name in inputs.recipe.held_out))
    return {matcher.name: matcher.blob for matcher in matchers} == lock.held_out
