"""Compares the present recipe with those that the release and the kept releases were built from."""

import contextlib
from pathlib import Path

from shardmill.base.digests import file_sha256
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.base.lock_changes import differs
from shardmill.building.kept import History, history_folder
from shardmill.recipe.model import Recipe
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.manifest import read_manifest, release_digest
from shardmill.release.public import lanes_of
from shardmill.release.recipe import RECIPE_FILE, Edit, ResolvedRecipe, as_index_shows

EDITS_SHOWN = 5


def edits_since(folder: Path, history: History, recipe: Recipe, workspace: Path) -> list[Edit]:
    """The keys that differ from those of the release in `folder`, as far as that or its history tells."""
    old, new = recipes_to_compare(folder, history, recipe, workspace)
    return old.changes_to(new)


def recipes_to_compare(
    folder: Path, history: History, recipe: Recipe, workspace: Path
) -> tuple[ResolvedRecipe, ResolvedRecipe]:
    """The fullest record of the release's recipe, and the present one in the same form."""
    built_from = history.kept.get(release_digest(folder))
    if built_from and built_from.recipe is not None:
        return ResolvedRecipe(keys=built_from.recipe), ResolvedRecipe.of(recipe, workspace)
    if built := ResolvedRecipe.in_release(folder):
        return built, ResolvedRecipe.of(recipe)
    return as_index_shows(Index.read(folder / INDEX_FILE), recipe)


def is_recipe_recorded(folder: Path, history: History) -> bool:
    """If not, only the edits that would show in the index can be told."""
    built_from = history.kept.get(release_digest(folder))
    return bool(built_from and built_from.recipe is not None) or (folder / RECIPE_FILE).exists()


def edits_text(edits: list[Edit]) -> str:
    more = len(edits) - EDITS_SHOWN
    return "; ".join(map(str, edits[:EDITS_SHOWN])) + (f"; and {more:,} more" if more > 0 else "")


def refuse_edits(release: Path, history: History, recipe: Recipe, workspace: Path) -> None:
    """For `--locked`. The lock itself tells whether a path still leads to the same files."""
    if not release.exists() and history.digests:
        release = history_folder(release) / history.digests[0]
    if not ResolvedRecipe.in_release(release) or _has_another_lock(release):
        return
    edits = [e for e in edits_since(release, history, recipe, workspace) if not e.key.endswith(".path")]
    if edits:
        raise ShardmillError(
            f"The recipe differs from the one that the lock was written for ({edits_text(edits)}). Undo that, or "
            "build without --locked."
        )


def refuse_other_shards(release: Path, new: Index) -> None:
    """For `--locked`: under another version, or with a recipe that was not recorded, a lock may give other tokens."""
    try:
        old = Index.read(release / INDEX_FILE)
    except ShardmillError:
        return
    removals = {lane.funnel.removals for index in (old, new) for _, lane in lanes_of(index)}
    if _has_another_lock(release) or len(removals) > 1:
        return
    for name in old.sets.keys() & new.sets.keys():
        absent = {lane for lane, record in old.sets[name].lanes.items() if record.absent}
        before, now = (
            [shard.fingerprint for shard in index.sets[name].shards if absent.isdisjoint(shard.lanes)]
            for index in (old, new)
        )
        if before != now:
            raise ShardmillError(
                f"The lock now gives other shards for the set `{name}` than the release has, so the recipe or "
                "Shardmill has changed since. After an upgrade, CHANGELOG.md has the recipe line that brings "
                "each old result back. Add that, or build without --locked."
            )


def _has_another_lock(release: Path) -> bool:
    """Whether a lock was put in the place of the release's own, whose recipe then says nothing about it."""
    with contextlib.suppress(ShardmillError, OSError):
        return read_manifest(release).get(LOCK_FILE) != file_sha256(release / LOCK_FILE)
    return False


def lock_before_edit(release: Path, history: History, recipe: Recipe, workspace: Path, lock: Lock) -> Lock:
    """The lock of the kept release that an undone edit leads back to, or else `lock`.

    A lock holds choices that the edit may have changed, such as the validation split. If data has come since,
    the present lock stays, since the shards that were finished with that data must keep their bytes.
    """
    if len(history.kept) < 2 or history.digests[0] != release_digest(release):
        return lock
    present = ResolvedRecipe.of(recipe, workspace)
    edits = {
        digest: ResolvedRecipe(keys=keys).changes_to(present)
        for digest in history.digests
        if (keys := history.kept[digest].recipe) is not None
    }
    same = next((digest for digest in edits if not edits[digest]), None)
    if same is None or not (undone := edits.get(history.digests[0])):
        return lock
    with contextlib.suppress(ShardmillError):  # a damaged copy
        earlier = Lock.read(history_folder(release) / same / LOCK_FILE)
        unedited = [s for s in earlier.sources if not any(edit.is_under(f"sources.{s}") for edit in undone)]
        if all(_same_files(earlier, lock, source) for source in unedited if source in lock.sources):
            return earlier
    return lock


def _same_files(old: Lock, new: Lock, source: str) -> bool:
    before, after = old.sources[source], new.sources[source]
    return len(before) == len(after) and not any(
        a.name != b.name or differs(a, b) for a, b in zip(before, after, strict=True)
    )
