"""Whether an earlier release holds what a newer one keeps out. No shard is read, and a doubt counts as yes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock, PinnedFile
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.public import lanes_of, sources_of, withheld_sources
from shardmill.release.recipe import ResolvedRecipe


@dataclass(frozen=True)
class Private:
    """What a local release keeps from its public copy. It never leaves the machine."""

    removed: tuple[str, ...]
    lanes: dict[str, set[str]]  # each withheld lane's pieces
    sources: dict[str, set[str]]  # the pieces of each source that only withheld lanes read
    held_out: bool

    def __bool__(self) -> bool:
        return bool(self.removed or self.lanes or self.held_out)

    @classmethod
    def of(cls, index: Index, lock: Lock, removed: tuple[str, ...] = ()) -> Self:
        def pieces(sources: Iterable[str]) -> set[str]:
            return {*map(_name_and_size, _files(lock, sources)), *_digests(lock, sources)} - {""}

        lanes = {name: pieces(lane.sources) for name, lane in lanes_of(index) if lane.withheld}
        sources = {name: pieces([name]) for name in withheld_sources(index)}
        return cls(removed, lanes, sources, bool(index.held_out))

    def withheld_in(self, index: Index, lock: Lock, withheld_then: Collection[str]) -> str | None:
        """What another release would publish of the withheld data, as the end of a sentence."""
        lanes, sources = {n for n, lane in lanes_of(index) if not lane.withheld}, sources_of(index, False)
        files = _files(lock, sources)
        pieces = {piece.digest or _name_and_size(file) for file in files for piece in file.pieces}
        for name, own in self.lanes.items():
            # A lane that was withheld then already may share its source with a published one.
            if name in lanes or (own & pieces and name not in withheld_then):
                return f"holds the lane `{name}`, which is withheld now"
        for name, own in self.sources.items():
            if name in sources or own & pieces:
                return f"holds records of the source `{name}`, which is withheld now"
        return None


def exposes_withheld(old: Path, new: Path) -> bool:
    """Whether `old` would publish a lane, or a file, that `new` withholds."""
    try:
        (index, lock), private = _read(old), Private.of(*_read(new))
    except ShardmillError:
        return True
    return bool(private.withheld_in(index, lock, [name for name, lane in lanes_of(index) if lane.withheld]))


def may_hold_removed(old: Path, new: Path) -> bool:
    """False if `new` read every piece that `old` did, in the same way, and found no further removed record."""
    try:
        (before, old_lock), (after, new_lock) = _read(old), _read(new)
        if len({lane.funnel.removals for index in (before, after) for _, lane in lanes_of(index)}) == 1:
            return False
        recipes = ResolvedRecipe.in_release(old), ResolvedRecipe.in_release(new)
    except ShardmillError:
        return True
    if not recipes[0] or not recipes[1]:
        return True
    # A record that a lane no longer tokenizes, as under a new `where`, is not compared with the list.
    if any(change.is_under("sources", "lanes", "tokenizer") for change in recipes[0].changes_to(recipes[1])):
        return True
    lanes = dict(lanes_of(after))
    for name, lane in dict(lanes_of(before)).items():
        pieces = _digests(old_lock, lane.sources)
        if name not in lanes or not pieces <= _digests(new_lock, lanes[name].sources):
            return True
        if any(
            piece in pieces for piece, _ in _removed(after, new_lock, name) - _removed(before, old_lock, name)
        ):
            return True
    return False


def _read(folder: Path) -> tuple[Index, Lock]:
    return Index.read(folder / INDEX_FILE), Lock.read(folder / LOCK_FILE)


def _files(lock: Lock, sources: Iterable[str]) -> list[PinnedFile]:
    return [file for source in sources for file in lock.pins_of(source)]


def _digests(lock: Lock, sources: Iterable[str]) -> set[str]:
    return {piece.digest for file in _files(lock, sources) for piece in file.pieces}


def _name_and_size(file: PinnedFile) -> str:
    """Stands for a file's pieces where a public lock lacks their digests."""
    return f"{file.name}:{file.size}"


def _removed(index: Index, lock: Lock, name: str) -> set[tuple[str, int]]:
    """The piece and row of each record that the lane found on the list."""
    digests = {
        (file.id, piece.number): piece.digest for _, file in lock.files.values() for piece in file.pieces
    }
    places = (place for each, lane in lanes_of(index) if each == name for place in lane.funnel.removed_places)
    return {(digests.get((file, piece), ""), row) for file, piece, row in places}
