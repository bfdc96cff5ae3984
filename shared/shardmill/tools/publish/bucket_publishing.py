"""Moves a URL from the releases that it keeps to those with a checked folder in front."""

import contextlib
import dataclasses
import hashlib
import secrets

from shardmill.base.errors import ShardmillError
from shardmill.reader.url_log import OBJECTS, POINTER_FILE
from shardmill.tools.publish.bucket import (
    Bucket,
    Damaged,
    KeptRelease,
    ListedFile,
    Listing,
    LogEntry,
    Superseded,
    sent_for,
)
from shardmill.tools.publish.destination import Destination, Difference, LocalFiles, PublishOptions
from shardmill.tools.publish.omitted import PublishedRelease
from shardmill.tools.publish.receipts import Receipt, ReceiptFile
from shardmill.tools.storage import in_threads

ATTEMPTS = 5  # at a commit, while others commit and leave the newest release as it was
Files = dict[str, ListedFile]


class BucketDestination(Destination):
    def __init__(self, url: str, options: PublishOptions, receipt: ReceiptFile) -> None:
        self._bucket, self._id = Bucket(url), secrets.token_hex(6)
        self._head, self._damage = LogEntry(), ""
        self._kept: dict[str, Files] = {}  # each sound listing of the head, by its object
        super().__init__(self._bucket.name, self._bucket.name, options, receipt)

    def look(self) -> None:
        try:
            (self._head, self._damage), self._kept = self._bucket.read_head(), {}
            if self._damage and not self.options.replace:
                raise ShardmillError(f"{self._damage} `shardmill publish --replace` writes a new one.")
            for release in self._head.releases:
                with contextlib.suppress(Damaged):  # publishing repairs the newest, and drops any other
                    self._kept[release.listing] = self._bucket.files(release)
            self.digest = self._head.releases[0].release if self._head.releases else None
            self.held = self._held(self._head.releases[0]) if self._head.releases else None
        except Superseded:
            self.look()

    def compare(self, local: LocalFiles) -> Difference:
        self.local = local
        self.refuse_replacing()
        self._files = {
            path: ListedFile(sha256=sha256, size=local.size(path), object=self._new_name(sha256))
            for path, sha256 in sorted(local.hashes.items())
        }
        before = self._kept.get(self._head.releases[0].listing, {}) if self._head.releases else {}
        lacking = self._lacking(self._objects(self._bucket.names(OBJECTS)))
        changed = [
            path
            for path, file in self._files.items()
            if path not in before or before[path].sha256 != file.sha256 or file.sha256 in lacking
        ]
        difference = local.difference(self.digest, changed, before.keys() - self._files.keys())
        return dataclasses.replace(difference, bytes=sum(map(local.size, lacking.values())))

    def send(self, difference: Difference) -> str:
        for _ in range(ATTEMPTS):
            number = self._head.number
            try:
                if entry := self._commit():
                    break
            except ShardmillError:
                # The winner of a race deletes what the loser is sending.
                if self._bucket.head().number == number:
                    raise
            self.look()
            with contextlib.suppress(Damaged):
                self._bucket.clean(self._head, self.progress)
            self.refuse_overtaken(difference.head)
        else:
            raise ShardmillError(f"Other publishes keep writing to {self.name}. Publish again.")
        if self._bucket.read(POINTER_FILE, len(entry.to_json()) + 1) != entry.to_json():
            self._bucket.write(POINTER_FILE, entry.to_json())
        self._bucket.clean(entry, self.progress)
        return self.local.digest

    def is_at(self, receipt: Receipt) -> bool:
        return [each.release for each in self._bucket.head().releases[:1]] == [receipt.commit]

    def _commit(self) -> LogEntry | None:
        """The entry that has the release in front. None if another publish made the next entry first."""
        bucket, local, head = self._bucket, self.local, self._head
        stored = bucket.names(OBJECTS)
        objects = self._objects(stored)
        lacking = self._lacking(objects)
        objects |= {sha256: self._new_name(sha256) for sha256 in lacking}

        def upload(sha256: str) -> None:
            bucket.upload(local.folder / lacking[sha256], f"{OBJECTS}/{objects[sha256]}", sha256)

        in_threads(upload, list(lacking), self.progress, "Uploading")
        earlier, dropped = self._earlier(objects)
        releases = [self._listed(*each, objects) for each in [(self._newest(), self._files), *earlier]]
        entry = LogEntry(number=head.number + 1, releases=tuple(releases))
        # What a killed publish sent may be private now, and only a new entry lets it be deleted.
        leftovers = local.private and entry.number in map(sent_for, stored)
        if entry.releases == head.releases and not leftovers and not self._damage:
            return head
        if self._lacking(self._objects(bucket.names(OBJECTS))):
            raise ShardmillError(f"{self.name} does not hold what was sent. Publish again.")
        if not bucket.commit(entry, aside=self._new_name(hashlib.sha256(entry.to_json()).hexdigest())):
            return None
        for note in dropped:
            self.note(note)
        return entry

    def _newest(self) -> KeptRelease:
        """Its listing is still to be made."""
        if self.digest == self.local.digest:
            return self._head.releases[0]
        known = {file.sha256 for files in self._kept.values() for file in files.values()}
        return KeptRelease(
            release=self.local.digest, name=self.local.index.name, listing="0" * 64, log=self.log_entry(known)
        )

    def _earlier(self, objects: dict[str, str]) -> tuple[list[tuple[KeptRelease, Files]], list[str]]:
        """The releases that stay, and a note on each that goes before its time."""
        kept, notes = list[tuple[KeptRelease, Files]](), []
        for release in self._head.releases:
            if release.release == self.local.digest or len(kept) + 1 >= self.options.keep:
                continue
            files = self._kept.get(release.listing)
            if not files or any(file.sha256 not in objects for file in files.values()):
                fault: str | None = "lacks a file"
            elif self.local.private:
                held = self._held(release)
                fault = held.shows(self.local.private, self._lacked(release)) if held else "is damaged"
            else:
                fault = None
            if fault:
                notes.append(f"Deleted the release {release.release[:12]} from {self.name}: it {fault}.")
            elif files:
                kept.append((release, files))
        return kept, notes

    def _lacked(self, release: KeptRelease) -> tuple[str, ...]:
        """The removals whose records a kept release is known not to hold."""
        receipt = self.receipt.read()
        if receipt and receipt.made_from.get(release.release) in self.local.copy.without_removed:
            return self.local.private.removed
        return self.held.omitted.removed if self.held else ()  # or the last publish would have deleted it

    def _listed(self, release: KeptRelease, files: Files, objects: dict[str, str]) -> KeptRelease:
        """An earlier release gets a new listing too, if an object that it shares had to be sent again."""
        named = {path: file.but(object=objects[file.sha256]) for path, file in files.items()}
        sha256 = hashlib.sha256(data := Listing(files=named).to_json()).hexdigest()
        if sha256 == release.listing[:64] and release.listing in self._kept:
            return release
        self._bucket.write(f"{OBJECTS}/{self._new_name(sha256)}", data)
        return release.but(listing=self._new_name(sha256))

    def _objects(self, stored: dict[str, int]) -> dict[str, str]:
        """The objects that the next entry may name, by hash. One that a kill cut short has the wrong size."""
        named = [file for files in self._kept.values() for file in files.values()]
        sizes = {file.sha256: file.size for file in [*named, *self._files.values()]}
        names = [name for name in sorted(stored) if sent_for(name) == self._head.number + 1]
        names += [file.object for file in named]
        return {name[:64]: name for name in names if stored.get(name, -1) == sizes.get(name[:64])}

    def _lacking(self, objects: dict[str, str]) -> dict[str, str]:
        """A path for each hash that has no object."""
        return {file.sha256: path for path, file in self._files.items() if file.sha256 not in objects}

    def _new_name(self, sha256: str) -> str:
        return f"{sha256}.{self._head.number + 1}-{self._id}"

    def _held(self, release: KeptRelease) -> PublishedRelease | None:
        files = self._kept.get(release.listing, {})

        def read(path: str) -> bytes | None:
            return self._bucket.contents(release, path, files[path].object) if path in files else None

        with contextlib.suppress(Damaged):
            return PublishedRelease.read(read)
        return None
