"""Reads the files in a zip or tar archive, and a workbook's sheets as CSV files."""

import csv
import datetime
import functools
import hashlib
import io
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from shardmill.base.errors import ShardmillError
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.decoding import BLOCK_BYTES, as_stream, head_of, raw_blocks
from shardmill.sources.formats.detection import is_hidden, is_workbook

LARGEST_WORKBOOK = 256 << 20  # it is held in memory

Members = Iterator[tuple[str, Iterable[bytes]]]  # each file's name and bytes


def joined_files(archive: InputFile, entries: list[tuple[str, int, str]]) -> Iterator[bytes]:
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
