"""WARC and WET files. A piece holds the records that start in a range of bytes, and its pages are extracted on demand.

The usual file is a gzip member for each record, so a worker can find its first record by itself. A plain file's
records are found in one pass. A file that is compressed in any other way is stored again, as compressed pieces.
"""

import contextlib
import functools
import hashlib
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, BinaryIO, ClassVar, Literal, NamedTuple

import orjson
import zstandard
from fastwarc.warc import ArchiveIterator, WarcRecord
from isal import isal_zlib

from shardmill.base.digests import digest
from shardmill.base.errors import Rejected, ShardmillError
from shardmill.base.store import Store
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import Format, Piece, PieceRange, Refusal
from shardmill.sources.formats.decoding import BLOCK_BYTES, BOM, as_stream, head_of, raw_blocks
from shardmill.sources.formats.html import MAX_PAGE_BYTES, page_options
from shardmill.sources.formats.lines import byte_spans
from shardmill.sources.formats.responses import dropped, text_in

KEPT_BYTES = MAX_PAGE_BYTES + (256 << 10)  # of one record: a page, its HTTP headers and its chunks' sizes
MAX_PIECE_BYTES = 1 << 30  # unpacked
# A download within a record may be a gzipped WARC too. Deflate stores at most 64 KiB of it unchanged in one run,
# so whole members that go on for longer are the file's own.
PROOF_BYTES = 66 << 10
_STEP = 8 << 10
_GZIP = b"\x1f\x8b\x08"
_PAGES = ("response", "resource", "conversion", "revisit")
_CRAWLERS_OWN = ("metadata:", "dns:", "urn:", "whois:")  # its logs, look-ups and screenshots
_ROBOTS = re.compile(r"\w+://[^/]*/robots\.txt")


class _Record(NamedTuple):
    type: str
    url: str
    date: str
    content_type: str
    truncated: bool  # by the crawler
    size: int
    block: bytes  # up to `KEPT_BYTES` of a page's content


class _Damage(Exception):
    pass


def _damaged(file: InputFile, where: str, cause: object) -> ShardmillError:
    return ShardmillError(
        f"{file.name} is a damaged archive: {where}, {cause}. Download or copy it again, or leave it out with `ignore`."
    )


def _records(blocks: Iterable[bytes], keep: bool = True) -> Iterator[tuple[int, _Record]]:
    """Each with its offset. FastWARC ends in silence at a record that is cut off."""
    faults: list[Exception] = []  # which FastWARC would turn into its own

    def guarded() -> Iterator[bytes]:
        try:
            yield from blocks
        except Exception as fault:
            faults.append(fault)

    try:
        stream = as_stream(guarded())
        for record in ArchiveIterator(stream, parse_http=False, stream_detect=False, max_header_len=1 << 20):
            yield record.stream_pos, _taken(record, keep)
    except (OSError, ValueError) as error:
        faults.append(_Damage(f"a record cannot be read ({str(error)[:100]})"))
    except _Damage as damage:
        faults.append(damage)
    if faults:
        raise faults[0]


def _taken(record: WarcRecord, keep: bool) -> _Record:
    header, size = record.headers.get, record.content_length
    kind, url = (header("WARC-Type") or "").lower(), (header("WARC-Target-URI") or "").strip("<>")
    if not (kind and (header("Content-Length") or "").isdecimal()):
        raise _Damage("a record's header is cut off, or its lines do not end in CRLF")
    if kind not in _PAGES or url.startswith(_CRAWLERS_OWN):
        kind = ""
    block = record.reader.read(min(size, KEPT_BYTES)) if keep and kind and size else b""
    if len(block) + record.consume() < size:
        raise _Damage("it is cut off within a record")
    truncated = bool(header("WARC-Truncated") or header("WARC-Segment-Number"))
    return _Record(kind, url, header("WARC-Date") or "", header("Content-Type") or "", truncated, size, block)


def _piece(records: Iterable[_Record], details: dict[str, Any]) -> Piece:
    """Every record has a number, as in other tools, and only those that may hold a page are yielded."""
    options = {key: details[key] for key in ("version", "extractor", "encoding")}
    pages, total, rows, held = dict[int, _Record](), hashlib.sha256(), 0, 0
    for rows, record in enumerate(records, 1):
        if record.type:
            pages[rows], held = record, held + len(record.block)
            total.update(ascii([rows, *record[:-1]]).encode())
            total.update(record.block)
            if held > MAX_PIECE_BYTES:
                raise _Damage(
                    f"one piece unpacks to over {MAX_PIECE_BYTES >> 30} GiB (try a lower `piece_bytes`)"
                )

    @functools.cache
    def text_at(row: int) -> str | Rejected:
        page = pages[row]
        if page.type == "revisit" or page.truncated or _ROBOTS.fullmatch(page.url):
            return dropped(
                "revisit" if page.type == "revisit" else "truncated" if page.truncated else "robots_txt"
            )
        try:
            return text_in(page.block, page.content_type.lower(), len(page.block) == page.size, options)
        except Rejected as rejected:
            return Rejected(*rejected.args)  # without the frames that hold the page

    def extracted(refusal: Refusal | None = None) -> Iterator[tuple[int, Any]]:
        for row, page in pages.items():
            text = (refusal and refusal(page.url)) or text_at(row)
            is_text = isinstance(text, str)
            yield row, {"text": text, "url": page.url or None, "date": page.date or None} if is_text else text

    return Piece(digest("warc", options, rows, total.hexdigest()), rows, extracted, extracted)


class _Members:
    """A file's gzip members, read through a window, since each read may be a request."""

    def __init__(self, stream: BinaryIO, size: int, window: int) -> None:
        self._stream, self._size, self._window = stream, size, window
        self._start, self._data = 0, b""
        self.at = 0  # the start of the member that is being read, or of the next

    def _bytes(self, at: int, count: int) -> bytes:
        if at < self._start or min(at + count, self._size) > self._start + len(self._data):
            self._stream.seek(at)
            self._start, self._data = at, self._stream.read(min(self._window, self._size - at))
        return self._data[at - self._start : at - self._start + count]

    def blocks(self, start: int, stop: int) -> Iterator[bytes]:
        """What the members hold that start from `start`, which is one's first byte, and before `stop`."""
        self.at = at = start
        while self.at < min(stop, self._size):
            member = isal_zlib.decompressobj(31)
            while not member.eof:
                if not (data := self._bytes(at, _STEP)):
                    raise _Damage("it is cut off within a record")
                try:
                    block = member.decompress(data)
                except isal_zlib.error:  # type: ignore[misc]
                    raise _Damage("its gzip data is not valid") from None
                at += len(data) - len(member.unused_data)
                yield block
            while (data := self._bytes(at, 512)).startswith(b"\0"):  # padding
                at += len(data) - len(data.lstrip(b"\0"))
            self.at = at

    def prove(self, at: int) -> None:
        """Raises unless the file's own records go on from here."""
        blocks = self.blocks(at, at + PROOF_BYTES)
        if not b"WARC/".startswith(next(filter(None, blocks), b"")[:5]):
            raise _Damage("a gzip member does not start with a record")
        for _ in blocks:
            pass

    def first(self, start: int, stop: int) -> int | None:
        for at in range(start, stop, _STEP):
            for found in re.finditer(_GZIP, self._bytes(at, min(_STEP, stop - at) + len(_GZIP) - 1)):
                with contextlib.suppress(_Damage):
                    self.prove(at + found.start())
                    return at + found.start()
        return None


class Warc(Format):
    unit: ClassVar[Literal["byte", "row"]] = "byte"

    def cut(self, file: InputFile, reading: Reading, store: Store) -> list[PieceRange]:
        head = head_of(file, reading)
        if head.raw and not head.raw.removeprefix(BOM).lstrip().startswith(b"WARC/"):
            raise ShardmillError(f"{file.name} does not start as a WARC or WET file does. Download it again.")
        details = page_options(reading) | {"detected": {"numbered": "record"}}
        if head.compression == "gzip" and _has_a_member_a_record(file):
            return [replace(span, details=details) for span in byte_spans("warc", file, reading)]
        records = _all_records(file, head.compression)
        if head.compression:
            return list(_repacked((record for _, record in records), reading, details, store))
        starts = [0]
        for at, _ in records:
            if at - starts[-1] >= reading.piece_bytes:
                starts.append(at)
        bounds = itertools.pairwise([*starts, file.size])
        return [PieceRange("warc", a, b, b - a, details=details | {"from": a}) for a, b in bounds]

    def read(self, file: InputFile, span: PieceRange, store: Store) -> Piece:
        with file.open() as stream:
            if "from" in span.details:
                return _read_plain(file, stream, span)
            members = _Members(stream, file.size, span.size + 4 * PROOF_BYTES)
            try:
                if (first := members.first(span.start, span.stop) if span.start else 0) is None:
                    return _piece([], span.details)
                piece = _piece((each for _, each in _records(members.blocks(first, span.stop))), span.details)
                members.prove(members.at)  # else the next piece would search on, past the damage
            except _Damage as damage:
                raise _damaged(file, f"near byte {members.at:,}", damage) from None
        return piece


def _has_a_member_a_record(file: InputFile) -> bool:
    """As the first two members have it."""
    with file.open() as stream, contextlib.suppress(_Damage):
        members = _Members(stream, file.size, PROOF_BYTES)
        return all(
            len(list(itertools.islice(_records(members.blocks(members.at, members.at + 1), False), 2))) < 2
            for _ in range(2)
        )
    return False


def _all_records(file: InputFile, compression: str | None) -> Iterator[tuple[int, _Record]]:
    count = 0
    try:
        for each in _records(_without_mark(raw_blocks(file, compression, BLOCK_BYTES)), bool(compression)):
            count += 1
            yield each
    except _Damage as damage:
        raise _damaged(file, f"at record {count + 1:,}", damage) from None


def _without_mark(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Blank lines take the place of an editor's byte-order mark, so offsets stay."""
    first = next(blocks, b"")
    return itertools.chain([b"\n\r\n" + first[3:] if first.startswith(BOM) else first], blocks)


def _read_plain(file: InputFile, stream: BinaryIO, span: PieceRange) -> Piece:
    """The span may be a part of the one that was cut, whose start is `from`."""
    stream.seek(origin := span.details["from"])
    size = min(span.stop - origin + PROOF_BYTES, BLOCK_BYTES)
    blocks = _without_mark(iter(lambda: stream.read(size), b""))
    records = itertools.takewhile(lambda each: origin + each[0] < span.stop, _records(blocks))
    try:
        return _piece((record for at, record in records if origin + at >= span.start), span.details)
    except _Damage as damage:
        raise _damaged(file, f"after byte {origin:,}", damage) from None


def _repacked(
    records: Iterator[_Record], reading: Reading, details: dict[str, Any], store: Store
) -> Iterator[PieceRange]:
    """Only what `_piece` reads is kept, and a piece ends by what it holds, whatever the version of zstd."""
    start = 0
    for first in records:
        data, rows = bytearray(), 0
        for record in itertools.chain([first], records):
            data += _packed(record)
            rows += 1
            if len(data) >= reading.piece_bytes:
                break
        blob = store.put_blob(zstandard.compress(bytes(data), 1))
        yield PieceRange("warc-copy", start, start := start + rows, len(data), blob, details)


def _packed(record: _Record) -> bytes:
    return orjson.dumps([*record[:-1], len(record.block)]) + b"\n" + record.block


class RepackedWarc(Warc):
    unit = "row"

    def read(self, file: InputFile, span: PieceRange, store: Store) -> Piece:
        data = io.BytesIO(zstandard.decompress(store.blob(str(span.blob))))
        fields = map(orjson.loads, data)
        return _piece((_Record._make([*own[:-1], data.read(own[-1])]) for own in fields), span.details)
