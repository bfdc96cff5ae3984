"""Whether an earlier release holds what a newer one keeps out. No shard is read, and a doubt counts as yes."""

from collections.abc import Iterable
from pathlib import Path

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.recipe import ResolvedRecipe


def may_hold_removed(old: Path, new: Path) -> bool:
    """False if `new` read every piece that `old` did, in the same way, and found no further removed record."""
    try:
        before, after = _Release(old), _Release(new)
        if before.removals == after.removals:
            return False
        recipes = ResolvedRecipe.in_release(old), ResolvedRecipe.in_release(new)
    except ShardmillError:
        return True
    if not recipes[0] or not recipes[1]:
        return True
    # A record that a lane no longer tokenizes, as under a new `where`, is not compared with the list.
    if any(change.is_under("sources", "lanes", "tokenizer") for change in recipes[0].changes_to(recipes[1])):
        return True
    for name, lane in before.lanes.items():
        pieces = before.pieces(lane.sources)
        if name not in after.lanes or not pieces <= after.pieces(after.lanes[name].sources):
            return True
        if any(piece in pieces for piece, _ in after.removed(name) - before.removed(name)):
            return True
    return False


def exposes_withheld(old: Path, new: Path) -> bool:
    """Whether `old` would publish a lane, or a file, that `new` withholds."""
    try:
        before, after = _Release(old), _Release(new)
    except ShardmillError:
        return True
    withheld = {name for name, lane in after.lanes.items() if lane.withheld}
    if any(not before.lanes[name].withheld for name in withheld & before.lanes.keys()):
        return True
    # Where one source feeds lanes of both kinds, a withheld lane under a new name may have been a public one.
    renamed = [after.lanes[name].sources for name in withheld - before.lanes.keys()]
    gone = [
        lane.sources for name, lane in before.lanes.items() if not lane.withheld and name not in after.lanes
    ]
    if before.files(*gone) & after.files(*renamed):
        return True
    secret = after.files(after.sources(withheld=True)) - after.files(after.sources(withheld=False))
    return bool(secret & before.files(before.sources(withheld=False)))


class _Release:
    def __init__(self, folder: Path) -> None:
        sets = Index.read(folder / INDEX_FILE).sets.values()
        self._lock = Lock.read(folder / LOCK_FILE)
        self._records = [(name, lane) for record in sets for name, lane in record.lanes.items()]
        self.lanes = dict(self._records)
        self.removals = {lane.funnel.removals for _, lane in self._records}

    def sources(self, withheld: bool) -> set[str]:
        lanes = (lane for lane in self.lanes.values() if bool(lane.withheld) == withheld)
        return {source for lane in lanes for source in lane.sources}

    def pieces(self, sources: Iterable[str]) -> set[str]:
        files = (file for source in sources for file in self._lock.sources.get(source, ()))
        return {piece.digest for file in files for piece in file.pieces}

    def files(self, *groups: Iterable[str]) -> set[object]:
        """What the sources' files are known by in another release: their pieces, and their names with sizes."""
        sources = {source for group in groups for source in group}
        files = [file for source in sources for file in self._lock.sources.get(source, ())]
        return {*self.pieces(sources), *((file.name.rpartition("/")[2], file.size) for file in files)}

    def removed(self, name: str) -> set[tuple[str, int]]:
        """The piece and row of each record that the lane found on the list."""
        digests = {
            (f.id, piece.number): piece.digest for _, f in self._lock.files.values() for piece in f.pieces
        }
        places = (
            place for each, lane in self._records if each == name for place in lane.funnel.removed_places
        )
        return {(digests.get((file, piece), ""), row) for file, piece, row in places}
