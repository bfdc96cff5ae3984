"""A release over time: what a build adds to its history, the log, and whether it is out of date."""

import contextlib
import os
from pathlib import Path

from shardmill.base.digests import engine_sha256, file_sha256
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE
from shardmill.base.models import NewerFormat
from shardmill.building.context import BuildContext, Workspace
from shardmill.building.earlier_recipes import edits_since, edits_text, recipes_to_compare
from shardmill.building.kept import Baseline, BuiltFrom, History, history_folder, keep, save, switch
from shardmill.building.removal_list import removal_digests
from shardmill.building.renames import LastRelease
from shardmill.building.shrinking import ShrinkGate
from shardmill.filters.removals import REMOVED_FILE, Removals
from shardmill.lanes.inputs import Inputs
from shardmill.layouts.assembly import is_card_edited
from shardmill.recipe.model import Recipe
from shardmill.release.exposure import exposes_withheld, may_hold_removed
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.log import Action, Entry, time_text
from shardmill.release.manifest import CARD_FILE, MANIFEST_FILE, read_manifest, release_digest, rescue_strays
from shardmill.release.recipe import ResolvedRecipe
from shardmill.sources.listing import list_source


def log(recipe: Recipe, workspace: Workspace) -> list[Entry]:
    """Newest first. It changes nothing and takes no lock."""
    release = workspace.release(recipe)
    history = History.of(release)
    entries = [
        entry.but(kept=entry.digest in history.kept and (history_folder(release) / entry.digest).is_dir())
        for entry in history.entries
    ]
    found = _found(release, history)
    return [found, *entries] if found else entries


def why_stale(recipe: Recipe, workspace: Workspace) -> str | None:
    """None if the present recipe would build the release that is on disk, given the same files.

    It reads no source, and only lists local held-out files. It takes no lock.
    """
    release = workspace.release(recipe)
    if not release.is_dir():
        return f"There is no release in {os.path.relpath(release, workspace.folder)}. Build it first."
    history = History.of(release)
    if edits := edits_since(release, history, recipe, workspace.folder):
        advice = "Undo those edits to keep the rollback, or build" if history.rejected else "Build"
        return f"The recipe has changed since the release was built ({edits_text(edits)}). {advice} again."
    if not lacks_removed(release, history, Removals.read(recipe.folders)):
        return f"{REMOVED_FILE} has changed since the release was built, so it may hold removed records. Build again."
    built_from = history.kept.get(release_digest(release), BuiltFrom())
    for name, baseline in built_from.held_out.items():
        if baseline.files and _has_more_texts(recipe, name, baseline, workspace):
            return f"Held-out `{name}` has grown since the release was built, which may hold its texts. Build again."
    return None


def _has_more_texts(recipe: Recipe, name: str, baseline: Baseline, workspace: Workspace) -> bool:
    held = recipe.held_out.get(name)
    if held is None or not held.path or any("://" in path for path in held.path):
        return False
    try:
        files = list_source(name, held, recipe, workspace.store)
    except ShardmillError:  # a rollback is published without its inputs
        return False
    return any(file.size > baseline.files.get(file.name, 0) for file in files)


def lacks_removed(folder: Path, history: History, removals: Removals) -> bool:
    if not removals:
        return True
    if release_digest(folder) in history.kept and set(removal_digests(removals)) <= set(history.removed):
        return True
    sets = Index.read(folder / INDEX_FILE).sets.values()
    return all(lane.funnel.removals == removals.digest for each in sets for lane in each.lanes.values())


def refuse_edited_card(release: Path) -> None:
    with contextlib.suppress(OSError):
        is_release = (release / INDEX_FILE).exists() and (release / CARD_FILE).read_bytes().strip()
        if is_release and is_card_edited(release):
            raise ShardmillError(
                f"{release.name}/{CARD_FILE} was edited by hand, and would be overwritten. Put your text in the "
                "recipe's `description`, then delete the file or move it out of the release."
            )


class Refresh:
    """One build's part in the history: what it starts from, and what it leaves."""

    def __init__(self, context: BuildContext, inputs: Inputs) -> None:
        self._context, self._inputs, release = context, inputs, context.release
        self._history = history = history_with_found(release)
        self._removals = removal_digests(inputs.removals)
        self._new_removals = len(set(self._removals) - set(history.removed))
        self._recipes = ResolvedRecipe(keys={}), ResolvedRecipe(keys={})
        self.last = BuiltFrom()
        # Deleting the release starts afresh. One that is damaged goes by its kept copy.
        if (release / LOCK_FILE).exists() or (release / INDEX_FILE).exists():
            if history.digests:
                self.last = history.kept[history.digests[0]]
            with contextlib.suppress(ShardmillError):
                folder = history_folder(release) / history.digests[0] if history.digests else release
                self._recipes = recipes_to_compare(
                    folder, history, context.recipe, context.settings.workspace.folder
                )
        self.edits = self._recipes[0].changes_to(self._recipes[1])

    def gate(self) -> ShrinkGate:
        settings = self._context.settings
        last = LastRelease.of(self.last, self._context.lock, *self._recipes, self._inputs)
        allowed = settings.allow_shrink or settings.locked
        return ShrinkGate(self._inputs, last, self._new_removals, allowed)

    def install(self, staged: Path, gate: ShrinkGate, changes: list[str]) -> None:
        """Makes `staged`, which has passed its checks, the release."""
        context, inputs, history = self._context, self._inputs, self._history
        built_from = BuiltFrom(
            recipe=ResolvedRecipe.of(context.recipe, context.settings.workspace.folder).keys,
            engine=engine_sha256(),
            files=inputs.files_digest,
            rules=inputs.rules_digest(),
            lanes=gate.lanes,
            held_out=gate.held_out,
        )
        digest = release_digest(staged)
        if history.entries and history.entries[0].digest == digest:
            history = history.but(kept=history.kept | {digest: built_from})
        else:
            why = self._why(changes, gate) or [self._other_cause(built_from)]
            history = history.with_entry(
                new_entry(staged, "build", why, context.release, history), built_from
            )
        history = history.but(rejected=None, removed=self._removals)
        history = self._without_exposing(history, staged).trimmed(context.recipe.keep_releases)
        keep(staged, context.release)
        put_in_place(context, staged, history)

    def _why(self, changes: list[str], gate: ShrinkGate) -> list[str]:
        if not self.last.lanes:
            return ["A first build."]
        why = [*(f"Recipe, {edit}." for edit in self.edits), *changes]
        why += [
            f"Held-out `{name}` changed."
            for name, baseline in gate.held_out.items()
            if (last := self.last.held_out.get(name)) and last.files and last.files != baseline.files
        ]
        if self._new_removals:
            why.append(f"{REMOVED_FILE} has {self._new_removals:,} more.")
        return why + gate.accepted

    def _other_cause(self, built_from: BuiltFrom) -> str:
        if built_from.engine != self.last.engine:
            return "Another version of Shardmill."
        if built_from.rules != self.last.rules:
            return f"A function, a file that the recipe names, or {REMOVED_FILE} changed."
        return "The inputs changed."

    def _without_exposing(self, history: History, new: Path) -> History:
        safe, recipe = history.digests[:1], self._context.recipe
        withholds = any(map(recipe.withheld, recipe.lanes))
        for digest in history.digests[1:]:
            old = history_folder(self._context.release) / digest
            if not (
                (self._new_removals and may_hold_removed(old, new))
                or (withholds and exposes_withheld(old, new))
            ):
                safe.append(digest)
        if gone := len(history.digests) - len(safe):
            self._context.progress.say(
                f"Deleting {gone:,} earlier release{'s' * (gone > 1)} that may hold removed or withheld data."
            )
        return history.only(safe)


def new_entry(folder: Path, action: Action, why: list[str], release: Path, history: History) -> Entry:
    known: set[str] = set()
    for digest in history.digests:
        with contextlib.suppress(ShardmillError):
            known.update(read_manifest(history_folder(release) / digest).values())
    return Entry.of(folder, action, why, next(iter(history.entries), None), known)


def put_in_place(context: BuildContext, staged: Path, history: History) -> None:
    refuse_edited_card(context.release)
    if kept := rescue_strays(context.release, staged):
        context.progress.say(f"Moved files that are not part of the release to {kept.name}, beside it.")
    switch(staged, context.release, history)


def _found(release: Path, history: History) -> Entry | None:
    """The entry for a release that the history lacks, as one that was fetched or copied into place."""
    if history.entries and history.entries[0].digest == release_digest(release):
        return None
    try:
        if is_card_edited(release):
            return None
        entry = new_entry(release, "found", ["Found in the release's folder."], release, history)
        return entry.but(time=time_text((release / MANIFEST_FILE).stat().st_mtime))
    except NewerFormat:
        raise
    except (ShardmillError, OSError):
        return None


def history_with_found(release: Path) -> History:
    """The history, with the release that is on disk at its head, unless that is damaged."""
    history = History.of(release)
    entry = _found(release, history)
    if entry is None or not _is_whole(release):
        return history
    index = Index.read(release / INDEX_FILE)
    built_from = history.kept.get(entry.digest) or BuiltFrom(
        lanes={name: Baseline() for each in index.sets.values() for name in each.lanes},
        held_out={
            name: Baseline(counts={name: {"texts": held.texts}}) for name, held in index.held_out.items()
        },
    )
    # Nothing is known of what this one holds, so the next build tests each kept release against the whole list.
    history = history.with_entry(entry, built_from).but(rejected=None, removed=())
    keep(release, release)
    save(release, history)
    return history


def _is_whole(folder: Path) -> bool:
    hashes = read_manifest(folder).items()
    return all((folder / name).is_file() and file_sha256(folder / name) == sha256 for name, sha256 in hashes)
