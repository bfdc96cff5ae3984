"""Keeps removed records out of an export, and all word of withheld lanes and held-out texts out of its summary."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.base.progress import Progress
from shardmill.building.history import lacks_removed
from shardmill.building.kept import History, history_folder
from shardmill.building.removal_list import COPY_FILE, ListCopy
from shardmill.filters.removals import Removals
from shardmill.release.index import Located, SetRecord
from shardmill.release.manifest import release_digest
from shardmill.release.public import is_public_recipe, lanes_of, public_index
from shardmill.release.recipe import ResolvedRecipe


def refuse_removed(root: Path) -> None:
    """An export is given no recipe, so it goes by the copy of the list that `remove` leaves in the history."""
    if (copy := history_folder(root) / COPY_FILE).is_file():
        removals = Removals.parse(ListCopy.read(copy).text)
        if removals and not lacks_removed(root, History.of(root), removals):
            raise ShardmillError(
                "Records were removed after this release was built, so it may still hold them. Build again."
            )


def exported_lanes(release: Located, include_withheld: bool, progress: Progress) -> dict[str, list[str]]:
    """By set. What is left out is said here only, since the export must not tell of it."""
    lanes: dict[str, list[str]] = {name: [] for name in release.sets}
    for name, own in lanes.items():
        for lane, entry in release.index.sets[name].lanes.items():
            if entry.withheld and (entry.absent or not include_withheld):
                progress.say(f"The withheld lane `{lane}` of `{name}` is left out ({entry.withheld}).")
            else:
                own.append(lane)
    if not any(lanes.values()):
        raise ShardmillError(
            "Every lane is withheld, so there is nothing to export. See `--include-withheld`."
        )
    return lanes


def withheld_notes(sets: Mapping[str, SetRecord], exported: Iterable[tuple[str, str]]) -> Iterator[str]:
    """`exported` are sets and lanes."""
    for name, lane in exported:
        if reason := sets[name].lanes[lane].withheld:
            yield f"The withheld lane `{lane}` of `{name}` is in this export ({reason})."


def public_digest(release: Located) -> str | None:
    """The digest covers the lock and every file, so it could confirm a guess at a text that stays behind."""
    is_public = is_public_recipe(ResolvedRecipe.in_release(release.root), release.index)
    return release_digest(release.root) if is_public else None


def public_notes(release: Located, lanes: dict[str, Collection[str]]) -> list[str]:
    """Those of the published index that concern the exported `lanes` of each set, and name no other."""
    index = public_index(release.index, Lock.read(release.root / LOCK_FILE))
    hidden = {name for name, lane in lanes_of(index) if lane.withheld}.difference(*lanes.values())
    notes = []
    for name, own in lanes.items():
        record = index.sets[name]
        exported = record.but(lanes={lane: record.lanes[lane] for lane in own})
        notes += [*index.notices(exported), *index.notes_on(exported)]
    return [note for note in notes if not any(f"`{lane}`" in note for lane in hidden)]
