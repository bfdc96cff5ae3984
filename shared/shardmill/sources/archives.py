"""A zip or tar archive is read as the folder that it holds, and a workbook as a folder of CSV files.

Its files are unpacked end to end into one blob of the store, once for each version of the archive.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from shardmill.base.digests import digest, stamp
from shardmill.base.errors import ShardmillError
from shardmill.base.store import Store
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile, Listing, LocalFile
from shardmill.sources.formats.decoding import head_of
from shardmill.sources.formats.detection import COMPRESSED, is_archive
from shardmill.sources.paths import sort_out

UNPACKING_VERSION = 1
DEEPEST = 3  # archives within archives


@dataclass(frozen=True)
class Member(InputFile):
    archive: InputFile
    path: Path
    offset: int

    @property
    def upstream(self) -> tuple[str | None, str | None]:
        return self.archive.upstream

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        from shardmill.sources.ranges import range_file

        with self.path.open("rb") as blob:

            def fetch(start: int, stop: int) -> bytes:
                blob.seek(self.offset + start)
                return blob.read(stop - start)

            yield range_file(fetch, self.size)


def unpacked(listing: Listing, format: str | None, store: Store, depth: int = 0) -> Listing:
    """The listing with each archive's files in its place."""
    files, skipped = [], list(listing.skipped)
    for file in listing.files:
        if not (is_archive(file.name) or _is_unnamed_tar(file)):
            files.append(file)
            continue
        if depth == DEEPEST:
            raise ShardmillError(f"{file.name} is an archive within {DEEPEST} others. Unpack it.")
        members = {member.name: member for member in _members(file, store)}
        taken, passed = sort_out(dict.fromkeys(members, False), format)
        inner = unpacked(Listing([members[name] for name in taken], passed), format, store, depth + 1)
        files += inner.files
        skipped += inner.skipped
    return Listing(files, skipped)


def _is_unnamed_tar(file: InputFile) -> bool:
    """OpenWebText's are named `..._data.xz`."""
    unnamed = file.name.lower().endswith(COMPRESSED) and "." not in PurePosixPath(file.name).stem
    at_hand = isinstance(file, LocalFile | Member)
    return unnamed and at_hand and head_of(file, Reading()).raw[257:262] == b"ustar"


def outer_file(name: str) -> str:
    """The archive that a file of this name is in, or else the file itself."""
    parts = name.split("/")
    return "/".join(parts[: next((at for at, part in enumerate(parts, 1) if is_archive(part)), None)])


def _members(archive: InputFile, store: Store) -> list[Member]:
    key = digest("unpacked", UNPACKING_VERSION, archive.version)
    memo = store.memo(key)
    path = memo and store.path("blobs", memo[0])
    if not (path and path.is_file() and stamp(path.stat()) == memo[1]):
        from shardmill.sources.unpacking import joined_files

        entries: list[tuple[str, int, str]] = []
        path = store.stream_blob(joined_files(archive.in_full(), entries))
        store.put_memo(key, memo := [path.name, stamp(path.stat()), entries])
    members, offset = [], 0
    for name, size, content in memo[2]:
        own = f"{archive.name}/{name}", size, f"{content}:{name}"
        members.append(Member(*own, archive, path, offset, options=archive.options))
        offset += size
    return members
