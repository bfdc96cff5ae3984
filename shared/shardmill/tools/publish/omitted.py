"""What a destination has been told to leave out, so that no other workspace publishes it there again."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from shardmill.base.disk import write_whole
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.base.models import NewerFormat, Stored
from shardmill.migrate.release import published_removals
from shardmill.release.exposure import Private
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.manifest import MANIFEST_FILE, manifest_bytes, read_manifest
from shardmill.release.public import lanes_of, public_index, public_lock, sources_of, withheld_sources
from shardmill.release.recipe import RECIPE_FILE, ResolvedRecipe

OMITTED_FILE = "shardmill.omitted"


class Omitted(Stored):
    """Names and random ids only. It is published, and each publish carries on what the last one had."""

    format: int = 3
    removed: tuple[str, ...] = ()  # the ids in `shardmill.removed`
    lanes: tuple[str, ...] = ()  # withheld ones
    sources: tuple[str, ...] = ()  # that only those read

    def __bool__(self) -> bool:
        return bool(self.removed or self.lanes or self.sources)

    def __or__(self, other: Self) -> Self:
        keys = ("removed", "lanes", "sources")
        return self.but(**{key: tuple(sorted({*getattr(self, key), *getattr(other, key)})) for key in keys})

    @classmethod
    def of(cls, index: Index, removed: Iterable[str] = ()) -> Self:
        lanes = {name for name, lane in lanes_of(index) if lane.withheld}
        return cls() | cls(removed=tuple(removed), lanes=tuple(lanes), sources=tuple(withheld_sources(index)))

    def disclosed_by(self, index: Index, removed: Iterable[str]) -> Self:
        """The part of it that a release would publish, given the ids of the removals that it was built with."""
        lanes = {name for name, lane in lanes_of(index) if not lane.withheld}
        return self.but(
            removed=tuple(sorted({*self.removed} - {*removed})),
            lanes=tuple(sorted(lanes.intersection(self.lanes))),
            sources=tuple(sorted(sources_of(index, withheld=False).intersection(self.sources))),
        )

    def add_to(self, folder: Path) -> None:
        """Puts it into a public copy, unless the index says it all."""
        hashes = read_manifest(folder)
        if self != Omitted.of(Index.read(folder / INDEX_FILE)):
            write_whole(folder / OMITTED_FILE, [self.to_json()])
            hashes[OMITTED_FILE] = hashlib.sha256(self.to_json()).hexdigest()
        elif hashes.pop(OMITTED_FILE, None):  # the release was fetched
            (folder / OMITTED_FILE).unlink()
        write_whole(folder / MANIFEST_FILE, [manifest_bytes(hashes)])


@dataclass(frozen=True)
class PublishedRelease:
    """A release at a destination."""

    index: Index
    omitted: Omitted
    _read: Callable[[str], bytes | None]

    @classmethod
    def read(cls, read: Callable[[str], bytes | None]) -> Self | None:
        """`read` gives a file's bytes, or None. Without a sound index there is no release."""
        data = read(INDEX_FILE)
        try:
            index = Index.parse(data or b"", INDEX_FILE)
        except NewerFormat:
            raise
        except ShardmillError:
            return None
        omitted = Omitted.of(index, published_removals([lane.funnel.removals for _, lane in lanes_of(index)]))
        if data := read(OMITTED_FILE):
            omitted |= Omitted.parse(data, OMITTED_FILE)
        return cls(index, omitted, read)

    def recipe(self) -> ResolvedRecipe | None:
        with contextlib.suppress(ShardmillError):
            return ResolvedRecipe.parse(self._read(RECIPE_FILE) or b"", RECIPE_FILE)
        return None

    @cached_property
    def _lock(self) -> Lock | None:
        with contextlib.suppress(ShardmillError):
            return Lock.parse(self._read(LOCK_FILE) or b"", LOCK_FILE)
        return None

    def shows(self, private: Private, lacked: Iterable[str] = ()) -> str | None:
        """What it may give away of that which is private now, as the end of a sentence.

        `lacked` are the ids of later removals whose records it is known not to hold.
        """
        if not private:
            return None
        if {*private.removed} - {*self.omitted.removed, *lacked}:
            return "may hold records that have been removed since"
        index, lock = self.index, self._lock
        if lock is None:
            return "has a lock that cannot be read, and so may hold private data"
        if shown := private.withheld_in(index, lock, self.omitted.lanes):
            return shown
        if (public_index(index, lock).but(notes=index.notes), public_lock(index, lock)) != (index, lock):
            return "has names or hashes of withheld, removed or held-out texts, which an earlier Shardmill published"
        return None
