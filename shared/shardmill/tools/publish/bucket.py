"""Reads and commits the releases at a URL, whose layout is in `reader/url_log.py`.

Entry n may name only objects that entry n - 1 names and objects that were sent for n. So whatever was sent for
n or earlier and is not named by n is never needed again, and anyone may delete it at any time.
"""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, model_validator

from shardmill.base.errors import ShardmillError
from shardmill.base.models import InsidePath, Model, NewerFormat, Stored
from shardmill.base.progress import Progress
from shardmill.migrate.url_log import upgrade_entry, upgrade_listing
from shardmill.reader.url_log import LOG_FORMAT, OBJECTS, POINTER_FILE, DamagedEntry, entry_file, newest_entry
from shardmill.release.index import INDEX_FILE
from shardmill.release.log import Entry
from shardmill.release.manifest import LARGEST
from shardmill.tools.storage import Storage, in_threads

_OBJECT = re.compile(r"^([0-9a-f]{64})(?:\.(\d{1,18})-[0-9a-f]{12})?$")
ObjectName = Annotated[str, Field(pattern=_OBJECT.pattern)]


class KeptRelease(Model):
    release: str  # the digest that `verify` reports for a fetched copy
    name: str
    listing: ObjectName
    log: Entry | None = None


class LogEntry(Stored):
    format: int = LOG_FORMAT
    number: NonNegativeInt = 0
    releases: tuple[KeptRelease, ...] = ()

    _upgraded = model_validator(mode="before")(upgrade_entry)


class ListedFile(Model):
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    size: NonNegativeInt
    object: ObjectName  # what it is stored as


class Listing(Stored):
    format: int = LOG_FORMAT
    files: dict[InsidePath, ListedFile]

    _upgraded = model_validator(mode="before")(upgrade_listing)


class Damaged(ShardmillError):
    """Part of a release that the log names is missing or wrong."""


class Superseded(ShardmillError):
    """The release that was being read is no longer kept."""


def sent_for(name: str) -> int | None:
    """The number of the entry that an object was sent for. None for a file that is not an object."""
    return int(found[2] or 0) if (found := _OBJECT.match(name)) else None


class Bucket(Storage):
    def head(self) -> LogEntry:
        return self.read_head()[0]

    def read_head(self) -> tuple[LogEntry, str]:
        """The newest entry, and what is wrong with it."""
        entry, damage = newest_entry(self.name, self._entry)
        return LogEntry.model_validate(entry), damage

    def releases(self) -> tuple[KeptRelease, ...]:
        """Newest first, and at least one."""
        entry, damage = self.read_head()
        if not entry.releases:
            raise ShardmillError(
                damage or f"{self.name} holds no Shardmill release: it has no {POINTER_FILE}."
            )
        return entry.releases

    def files(self, release: KeptRelease) -> dict[str, ListedFile]:
        data = self.contents(release, "The list of files", release.listing)
        files = Listing.parse(data, f"The list of files in {self.name}").files
        if INDEX_FILE not in files:
            raise Damaged(f"The list of files in {self.name} lacks {INDEX_FILE}. Publish again.")
        return files

    def contents(self, release: KeptRelease, what: str, name: str) -> bytes:
        data = self.read(f"{OBJECTS}/{name}", LARGEST)
        self._confirm(release, what, name, None if data is None else hashlib.sha256(data).hexdigest())
        return data or b""

    def obtain(self, release: KeptRelease, path: str, file: ListedFile, target: Path) -> None:
        self._confirm(release, path, file.object, self.download(f"{OBJECTS}/{file.object}", target))

    def commit(self, entry: LogEntry, aside: str) -> bool:
        """False if another publish has made an entry of that number."""
        return self.create(entry_file(entry.number), entry.to_json(), f"{OBJECTS}/{aside}")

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

    def _entry(self, name: str) -> dict[str, Any] | None:
        # To one who may not list a bucket, S3 refuses a key that it lacks.
        data = self.read(name, LARGEST, refused_as_missing=name != POINTER_FILE)
        try:
            return None if data is None else LogEntry.parse(data, f"{self.name}/{name}").model_dump()
        except NewerFormat:
            raise
        except ShardmillError as error:
            raise DamagedEntry(str(error)) from None

    def _confirm(self, release: KeptRelease, what: str, name: str, found: str | None) -> None:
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
