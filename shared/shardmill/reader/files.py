"""A set's files as they were when it was opened, and checked as they are read."""

import hashlib
import json
import os
import re
import stat
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from shardmill.base.errors import ShardmillError
from shardmill.base.mapping import mapped
from shardmill.shard_formats.release import LARGEST_JSON, MANIFEST_FILE

KEPT = 8192  # Linux gives a process 65,530 maps
RECENT = 64


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Leaves out ctime, which moves when a build links an unchanged shard into the next release."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class ByteRange(NamedTuple):
    """Bytes of a file that can be checked on their own."""

    name: str
    start: int
    stop: int | None  # None for the whole file
    checksum: int | str | None  # a CRC-32, or the file's SHA-256. A folder with no index has neither

    def holds(self, data: bytes | memoryview) -> bool:
        if isinstance(self.checksum, str):
            return hashlib.sha256(data).hexdigest() == self.checksum
        return self.checksum is None or zlib.crc32(data) == self.checksum


class ReleaseFiles:
    """Where a release's files are: in a folder, or at a URL."""

    root: Path | str  # for messages
    revision: str | None = None
    cache_limit: int | None = None  # only at a URL

    def __init__(self) -> None:
        self.hashes: dict[str, str] | None = None  # the manifest. A folder with no index has none

    def expect(self, name: str, size: int | None = None) -> None:
        """Takes note of a file that will be read."""
        raise NotImplementedError

    def size(self, name: str) -> int:
        raise NotImplementedError

    def noted(self, name: str) -> bool:
        raise NotImplementedError

    def read(self, part: ByteRange) -> memoryview:
        """The part's bytes, which have passed their checksum."""
        raise NotImplementedError

    def fetch_ahead(self, parts: Iterable[ByteRange]) -> None:
        """Starts on parts that will soon be read."""

    def whole(self, name: str) -> ByteRange:
        if self.hashes is not None and name not in self.hashes:
            raise self.damaged(name, f"is not listed in {MANIFEST_FILE}")
        return ByteRange(name, 0, None, None if self.hashes is None else self.hashes[name])

    def read_manifest(self, data: bytes) -> None:
        lines = re.findall(r"^([0-9a-fA-F]{64}) [ *](?:\./)?(.+?)\r?$", data.decode(errors="replace"), re.M)
        self.hashes = {name: sha256.lower() for sha256, name in lines}

    def damaged(self, name: str, cause: str) -> ShardmillError:
        return ShardmillError(f"{self.root}/{name} {cause}. `shardmill verify` checks a whole release.")


def refuse_outside(name: str) -> None:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\\" in name or not name.isprintable():
        raise ShardmillError(f"{name!r} is not a plain path inside the release.")


class LocalFiles(ReleaseFiles):
    """The first files stay mapped, and so outlive their release. Others must be unchanged when mapped."""

    root: Path

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root
        self._checked: set[ByteRange] = set()
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._kept: dict[str, memoryview] = {}
        self._recent: dict[str, memoryview] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kept": {}, "_recent": {}}

    def add(self, name: str) -> int:
        """Takes note of a file, and returns its size."""
        refuse_outside(name)
        try:
            status = (self.root / name).stat()
        except OSError as error:
            raise self.damaged(name, f"cannot be read: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):
            raise self.damaged(name, "is not a file")
        self._stamps.setdefault(name, stamp(status))
        if len(self._kept) < KEPT:
            self.buffer(name)
        return status.st_size

    def noted(self, name: str) -> bool:
        return name in self._stamps

    def expect(self, name: str, size: int | None = None) -> None:
        if (found := self.add(name)) != size and size is not None:
            raise self.damaged(name, f"has {found:,} bytes, not {size:,}")

    def size(self, name: str) -> int:
        return self._stamps[name][1]

    def read(self, part: ByteRange) -> memoryview:
        data = self.buffer(part.name)[part.start : part.stop]
        if part not in self._checked:
            if not part.holds(data):
                raise self.damaged(part.name, "is damaged: its bytes do not have their checksum")
            self._checked.add(part)
        return data

    def buffer(self, name: str) -> memoryview:
        """The whole file, unchecked."""
        buffer = self._kept.get(name, self._recent.get(name))
        if buffer is None:
            if len(self._recent) >= RECENT:
                self._recent = {}
            buffer = self._map(name)
            (self._kept if len(self._kept) < KEPT else self._recent)[name] = buffer
        return buffer

    def replaced(self) -> ShardmillError:
        return ShardmillError(
            f"The release in {self.root} was replaced or removed after it was opened. Open it again. "
            "To train while builds go on, train from a copy (`cp -al` takes no space)."
        )

    def _map(self, name: str) -> memoryview:
        try:
            with (self.root / name).open("rb") as file:
                status = os.fstat(file.fileno())
                if stamp(status) != self._stamps[name]:
                    raise self.replaced()
                return mapped(file.fileno(), status.st_size)
        except FileNotFoundError:
            raise self.replaced() from None
        except OSError as error:
            raise self.damaged(name, f"cannot be read: {error.strerror}") from None


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > LARGEST_JSON:
            raise ShardmillError(f"{path} is damaged: it has more than {LARGEST_JSON:,} bytes.")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ShardmillError(f"{path} cannot be read: {error.strerror}.") from None


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
