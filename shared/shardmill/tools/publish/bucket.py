"""The releases at a URL. Object stores have no commits, so a publish commits by creating the next log entry.

shardmill-log/00000007.json        an entry: the releases that are kept, newest first. It is never changed
shardmill-release.json             a copy of a recent entry, from which readers look for later ones
shardmill-objects/<sha256>.7-<id>  a release's listing, or a file that it names, sent for entry 7 by one publish

Entry n may name only objects that entry n - 1 names and objects that were sent for n. So whatever was sent for
n or earlier and is not named by n is never needed again, and anyone may delete it at any time.
"""

import hashlib
import re
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt, model_validator

from shardmill.base.errors import ShardmillError
from shardmill.base.models import InsidePath, Model, NewerFormat, Stored
from shardmill.base.progress import Progress
from shardmill.migrate.url_log import upgrade_entry, upgrade_listing
from shardmill.release.history import Entry
from shardmill.release.index import INDEX_FILE
from shardmill.release.manifest import LARGEST
from shardmill.tools.storage import Storage, in_threads

POINTER_FILE = "shardmill-release.json"
LOG = "shardmill-log"
OBJECTS = "shardmill-objects"
MOST_DAMAGED = 3  # entries in a row. Some web servers have a page for every address
_OBJECT = re.compile(r"^([0-9a-f]{64})(?:\.(\d{1,18})-[0-9a-f]{12})?$")
ObjectName = Annotated[str, Field(pattern=_OBJECT.pattern)]


class Release(Model):
    release: str  # the digest that `verify` reports for a fetched copy
    name: str
    listing: ObjectName
    log: Entry | None = None


class LogEntry(Stored):
    format: int = 3
    number: NonNegativeInt = 0
    releases: tuple[Release, ...] = ()

    _upgraded = model_validator(mode="before")(upgrade_entry)


class ListedFile(Model):
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    size: NonNegativeInt
    object: ObjectName  # what it is stored as


class Listing(Stored):
    format: int = 3
    files: dict[InsidePath, ListedFile]

    _upgraded = model_validator(mode="before")(upgrade_listing)


class Damaged(ShardmillError):
    """Part of a release that the log names is missing or wrong."""


class Superseded(ShardmillError):
    """The release that was being read is no longer kept."""


def _entry_file(number: int) -> str:
    return f"{LOG}/{number:08d}.json"


def sent_for(name: str) -> int | None:
    """The number of the entry that an object was sent for. None for a file that is not an object."""
    return int(found[2] or 0) if (found := _OBJECT.match(name)) else None


class Bucket(Storage):
    def head(self) -> LogEntry:
        return self.read_head()[0]

    def read_head(self) -> tuple[LogEntry, str]:
        """The newest entry, found without a listing, and what is wrong with it.

        One that is damaged, as by a kill on a disk without links, has the releases of the one before it.
        """
        entry, damage = self._entry(POINTER_FILE, self.read(POINTER_FILE, LARGEST), LogEntry())
        skipped = 0
        while skipped < MOST_DAMAGED:
            name = _entry_file(number := entry.number + 1)
            # To one who may not list a bucket, S3 refuses a key that it lacks.
            if (data := self.read(name, LARGEST, refused_as_missing=True)) is None:
                break
            entry, damage = self._entry(name, data, entry)
            entry, skipped = entry.but(number=number), skipped + 1 if damage else 0
        return entry, damage

    def releases(self) -> tuple[Release, ...]:
        """Newest first, and at least one."""
        entry, damage = self.read_head()
        if not entry.releases:
            raise ShardmillError(
                damage or f"{self.name} holds no Shardmill release: it has no {POINTER_FILE}."
            )
        return entry.releases

    def files(self, release: Release) -> dict[str, ListedFile]:
        data = self.contents(release, "The list of files", release.listing)
        files = Listing.parse(data, f"The list of files in {self.name}").files
        if INDEX_FILE not in files:
            raise Damaged(f"The list of files in {self.name} lacks {INDEX_FILE}. Publish again.")
        return files

    def contents(self, release: Release, what: str, name: str) -> bytes:
        data = self.read(f"{OBJECTS}/{name}", LARGEST)
        self._confirm(release, what, name, None if data is None else hashlib.sha256(data).hexdigest())
        return data or b""

    def obtain(self, release: Release, path: str, file: ListedFile, target: Path) -> None:
        self._confirm(release, path, file.object, self.download(f"{OBJECTS}/{file.object}", target))

    def commit(self, entry: LogEntry, aside: str) -> bool:
        """False if another publish has made an entry of that number."""
        return self.create(_entry_file(entry.number), entry.to_json(), f"{OBJECTS}/{aside}")

    def clean(self, entry: LogEntry, progress: Progress) -> None:
        """Deletes what `entry` has made needless, which may be removed text or a lane that is withheld now."""
        try:
            named = {file.object for each in entry.releases for file in self.files(each).values()}
        except Superseded:  # whoever made the later entry does this
            return
        named |= {each.listing for each in entry.releases}
        sent = {name: sent_for(name) for name in self.names(OBJECTS).keys() - named}
        stale = [name for name, number in sent.items() if number is not None and number <= entry.number]
        in_threads(lambda name: self.delete(f"{OBJECTS}/{name}"), stale, progress, "Deleting old")

    def _entry(self, name: str, data: bytes | None, before: LogEntry) -> tuple[LogEntry, str]:
        """The entry, or else `before` and what is wrong."""
        try:
            return before if data is None else LogEntry.parse(data, f"{self.name}/{name}"), ""
        except NewerFormat:
            raise
        except ShardmillError as error:
            return before, str(error)

    def _confirm(self, release: Release, what: str, name: str, found: str | None) -> None:
        if found == name[:64]:
            return
        if release not in self.head().releases:
            raise Superseded(f"{self.name} got a new release during the fetch. Fetch again.")
        if found is None:
            raise Damaged(f"{what} is missing from {self.name}. Publish again.")
        raise Damaged(
            f"{what} of {self.name} arrived with the wrong bytes. If that happens again, delete "
            f"{OBJECTS}/{name} there and publish again."
        )
