"""A zip or tar archive is read as the folder that it holds, and a workbook as a folder of CSV files.

Its files are unpacked end to end into one blob of the store, once for each version of the archive.
"""

import contextlib
import csv
import datetime
import functools
import hashlib
import io
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, BinaryIO

from shardmill.base.digests import digest, stamp
from shardmill.base.errors import ShardmillError
from shardmill.base.store import Store
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile, Listing, LocalFile
from shardmill.sources.formats.decoding import BLOCK_BYTES, as_stream, head_of, raw_blocks
from shardmill.sources.formats.detection import COMPRESSED, is_archive, is_hidden, is_workbook
from shardmill.sources.paths import sort_out

UNPACKING_VERSION = 1
DEEPEST = 3  # archives within archives
LARGEST_WORKBOOK = 256 << 20  # it is held in memory

Members = Iterator[tuple[str, Iterable[bytes]]]  # each file's name and bytes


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
    note = store.note(key)
    path = note and store.path("blobs", note[0])
    if not (path and path.is_file() and stamp(path.stat()) == note[1]):
        entries: list[tuple[str, int, str]] = []
        path = store.stream_blob(_joined(archive.in_full(), entries))
        store.put_note(key, note := [path.name, stamp(path.stat()), entries])
    members, offset = [], 0
    for name, size, content in note[2]:
        own = f"{archive.name}/{name}", size, f"{content}:{name}"
        members.append(Member(*own, archive, path, offset, options=archive.options))
        offset += size
    return members


def _joined(archive: InputFile, entries: list[tuple[str, int, str]]) -> Iterator[bytes]:
    """The files' bytes. Each one's name, size and hash are added to `entries`."""
    kind = _sheets if is_workbook(archive.name) else _zip if archive.name.lower().endswith(".zip") else _tar
    if head_of(archive, Reading()).raw.startswith(b"version https://git-lfs"):
        raise ShardmillError(f"{archive.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    try:
        for name, chunks in kind(archive):
            readable = name.encode(errors="backslashreplace").decode().replace("\\u", "_u").replace("\\", "/")
            parts = [part for part in readable.split("/") if part not in ("", ".", "..")]
            if parts and not any(map(is_hidden, parts)):
                total, size = hashlib.sha256(), 0
                for chunk in chunks:
                    total.update(chunk)
                    size += len(chunk)
                    yield chunk
                entries.append(("/".join(parts), size, total.hexdigest()[:40]))
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, NotImplementedError) as error:
        raise _unreadable(archive, error) from None


def _unreadable(archive: InputFile, error: Exception) -> ShardmillError:
    return ShardmillError(
        f"{archive.name} is damaged, cut off or not what its name says ({str(error)[:200]}). "
        "Download or save it again."
    )


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(functools.partial(stream.read, BLOCK_BYTES), b"")


def _zip(archive: InputFile) -> Members:
    with archive.open() as stream, zipfile.ZipFile(stream) as opened:
        for entry in opened.infolist():
            if entry.flag_bits & 1:
                raise ShardmillError(f"{archive.name} has a password. Unpack it first.")
            if not entry.is_dir():
                with opened.open(entry) as member:
                    yield entry.filename, _chunks(member)


class _WholeHeader(tarfile.TarInfo):
    """`tarfile` takes a cut-off or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if str(error) == "end of file header":
                raise
            raise tarfile.ReadError(error) from None


def _tar(archive: InputFile) -> Members:
    blocks = raw_blocks(archive, head_of(archive, Reading()).compression, BLOCK_BYTES)
    with tarfile.open(fileobj=as_stream(blocks), mode="r|", tarinfo=_WholeHeader) as opened:
        for entry in opened:
            if entry.isfile() and (member := opened.extractfile(entry)):
                yield entry.name, _chunks(member)
    for _ in blocks:  # the compression's checksum comes last
        pass


def _sheets(workbook: InputFile) -> Members:
    """Hidden and empty sheets are left out. A row keeps its number as the CSV's line."""
    import python_calamine as calamine

    if workbook.size > LARGEST_WORKBOOK:
        raise ShardmillError(f"{workbook.name} is over {LARGEST_WORKBOOK >> 20} MiB. Save its sheets as CSV.")
    try:
        with workbook.open() as stream:
            opened = calamine.load_workbook(io.BytesIO(stream.read(workbook.size)))
        for sheet in opened.sheets_metadata:
            shown = sheet.visible == calamine.SheetVisibleEnum.Visible
            if shown and sheet.typ == calamine.SheetTypeEnum.WorkSheet:
                found = opened.get_sheet_by_name(sheet.name)
                if found.start:
                    text = io.StringIO("\n" * found.start[0])
                    text.seek(0, io.SEEK_END)
                    writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
                    writer.writerows(map(_cell, row) for row in found.to_python())
                    yield f"{sheet.name}.csv", [text.getvalue().encode()]
    except calamine.CalamineError as error:
        raise _unreadable(workbook, error) from None


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # as many digits as a spreadsheet shows, and `7` for 7.0
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
