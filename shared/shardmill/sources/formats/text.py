"""Plain text whose documents end at a `separator`, or that is continuous and is read as passages.

A span holds the documents that start in it, and the text around a place is enough to tell whether one does.
So workers read a plain UTF-8 file by byte range, as they do JSON Lines. A document's row is its first line.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple

import orjson

from shardmill.base.digests import bytes_digest, digest
from shardmill.base.patterns import lazy_pattern
from shardmill.base.store import Store
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import MAX_RECORD_BYTES, Format, Piece, PieceRange, too_large
from shardmill.sources.formats.boundaries import decide, pattern_of
from shardmill.sources.formats.decoding import BOM, head_of, text_blocks, undecodable
from shardmill.sources.formats.lines import Document, TextLines, byte_spans
from shardmill.sources.passages import CONTINUOUS, Passage

MARGIN = 8 << 10  # more than any separator
PASSAGE_BYTES, SHORTEST_PASSAGE, FEWEST_PASSAGES, LEAD_BYTES = 4096, 256, 8, 8

# Gives the text's bytes from one offset to another, or as many of them as there are.
Read = Callable[[int, int], bytes]


class _Text(NamedTuple):
    offset: int
    data: bytes
    lead: str | None = None  # of a passage
    last: bool = False


class Text(Format):
    unit: ClassVar[Literal["byte", "line"]] = "byte"

    def cut(self, file: InputFile, reading: Reading, store: Store) -> list[PieceRange]:
        head, detected = head_of(file, reading), decide(file, reading)
        details: dict[str, Any] = {"detected": detected}
        if whole := {"line": TextLines, "file": Document}.get(detected["separator"]):
            return [replace(span, details=details) for span in whole().cut(file, reading, store)]
        if detected["separator"] == CONTINUOUS:  # a short text too must be able to spare some for validation
            step = len(head.text) // FEWEST_PASSAGES
            details["step"] = max(SHORTEST_PASSAGE, min(PASSAGE_BYTES, step))
        if head.by_range:
            return [replace(span, details=details) for span in byte_spans("separated", file, reading)]
        spans: list[PieceRange] = []
        stream, start = _Stream(text_blocks(file, reading)), 0
        while size := len(stream.read(start, start + reading.piece_bytes)):
            span = PieceRange("separated-copy", start, start + size, size, None, details)
            content, rows = _content(file, span, stream.read)
            before = spans[-1].stop if spans else 0
            spans.append(replace(span, start=before, stop=before + rows, blob=store.put_blob(content)))
            start += size
            stream.forget()
        return spans

    def read(self, file: InputFile, span: PieceRange, store: Store) -> Piece:
        if key := span.blob:
            rows = span.stop - span.start
            return Piece(digest("separated", rows, key), rows, lambda: _records(store.blob(key)))
        with file.open() as stream:

            def read(start: int, stop: int) -> bytes:
                stream.seek(min(start, file.size))
                return stream.read(max(0, min(stop, file.size) - start))

            content, rows = _content(file, span, read)
        return Piece(digest("separated", rows, bytes_digest(content)), rows, lambda: _records(content))


class CopiedText(Text):
    unit = "line"


class _Stream:
    """A `Read` for text that can only be read in order."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._held, self._offset = blocks, bytearray(), 0
        self._starts: list[int] = []

    def read(self, start: int, stop: int) -> bytes:
        self._starts.append(start)
        while self._offset + len(self._held) < stop and (block := next(self._blocks, b"")):
            self._held += block
        # What was forgotten lies before all that an earlier span needed, so any filler will do.
        gone = b"x" * max(0, min(self._offset, stop) - start)
        return gone + self._held[max(0, start - self._offset) : max(0, stop - self._offset)]

    def forget(self) -> None:
        """Drops what precedes all that was read since the last call."""
        offset = max(self._offset, min(self._starts))
        del self._held[: offset - self._offset]
        self._offset, self._starts = offset, []


def _content(file: InputFile, span: PieceRange, read: Read) -> tuple[bytes, int]:
    """The span's texts after a line of JSON that lists them, and how many lines start in it."""
    separator = span.details["detected"]["separator"]
    if separator == CONTINUOUS:
        data, offset, texts = _passages(span, span.details["step"], read)
    else:
        data, offset, texts = _documents(file, span, pattern_of(separator), read)
    listed, row, line, at = [], 0, int(not span.start), max(span.start - 1, 0) - offset
    rows = line + data.count(b"\n", at, span.stop - 1 - offset)
    for text in texts:
        line, at = line + data.count(b"\n", at, text.offset - offset), text.offset - offset
        row = max(line, row + 1)  # several may start on one line
        listed.append((row, len(text.data), text.lead, text.last))
    return b"".join([orjson.dumps(listed), b"\n", *(text.data for text in texts)]), max(rows, row)


def _records(content: bytes) -> Iterator[tuple[int, Any]]:
    at = content.index(b"\n") + 1
    for row, size, lead, last in orjson.loads(content[:at]):
        data, at = content[at : at + size], at + size
        try:
            text = data.decode()
        except UnicodeDecodeError:
            yield row, undecodable()
        else:
            yield row, text if lead is None else Passage(text, lead, last)


def _tidied(data: bytes) -> bytes:
    """Joined files leave byte-order marks at the starts of lines, and DOS ends a file with 0x1A."""
    return data.replace(b"\r\n", b"\n").replace(b"\n" + BOM, b"\n").removeprefix(BOM).removesuffix(b"\x1a")


_FILLED = lazy_pattern(rb"(?!\xef\xbb\xbf)[^\s\x1a\x80-\xbf]|(?<![\xef\xbb])[\x80-\xbf]")


def _documents(
    file: InputFile, span: PieceRange, separator: re.Pattern[bytes], read: Read
) -> tuple[bytes, int, list[_Text]]:
    """The bytes that were read, their offset, and the documents whose first character is in the span."""
    hint = "If the text is continuous, set `separator: none`."
    offset = max(0, span.start - 2 * MARGIN)
    data = read(offset, span.stop + 2 * MARGIN)
    while (
        offset and len(data[: span.start - offset].rstrip()) < MARGIN
    ):  # a separator may precede white space
        if span.start - offset > MAX_RECORD_BYTES:
            raise too_large(file, f"the white space at byte {offset:,}")
        earlier = max(0, 2 * offset - span.start)
        data, offset = read(earlier, offset) + data, earlier
    ended, texts = offset + len(data) < span.stop + 2 * MARGIN, []
    begin, matches = 0, separator.finditer(data)
    while offset + begin < span.stop:
        match = next(matches, None)
        filled = _FILLED.search(data, begin, match.start() if match else len(data))
        if filled and span.start <= offset + filled.start() < span.stop:
            while not ended and (not match or match.end() + MARGIN > len(data)):
                if len(data) - begin > MAX_RECORD_BYTES + 2 * MARGIN:
                    break
                more = read(offset + len(data), offset + len(data) + (size := max(len(data) - begin, MARGIN)))
                data, ended = data + more, len(more) < size
                match = next(matches := separator.finditer(data, filled.end()), None)
            # The first line keeps its indentation.
            start = max(begin, data.rfind(b"\n", begin, filled.start()) + 1)
            text = data[start : match.start() if match else len(data)]
            if len(text) > MAX_RECORD_BYTES:
                raise too_large(file, f"the document at byte {offset + start:,}", hint)
            texts.append(_Text(offset + filled.start(), _tidied(text).rstrip()))
        if not match:
            break
        begin = match.end()
    return data, offset, texts


_LETTER = rb"(?:[A-Za-z]|[\xc3-\xe1\xe4-\xed])"
# A passage starts where the first of these ends. No usual tokenizer has a token across any but the last two.
_CUTS = [
    re.compile(pattern)
    for pattern in (
        rb"[.!?\"]\r?\n(?=%b)" % _LETTER,
        rb"\S\r?\n(?=%b)" % _LETTER,
        rb"[.!?](?= \S)",
        rb"\S(?= \S)",
        rb"[\xe3-\xed][\x80-\xbf]{2}(?<!\xe3\x80[\x80-\xbf])(?=\xe3\x80[\x81\x82]|\xef\xbc\x8c)",  # before 、。，
        rb"\n(?=\S)",
        rb"[^\r](?=[^\x80-\xbf])",
    )
]


def _passages(span: PieceRange, step: int, read: Read) -> tuple[bytes, int, list[_Text]]:
    """As `_documents`. A passage starts soon after each multiple of `step` that is not near the text's end."""
    offset = max(0, span.start - MARGIN)
    data = read(offset, span.stop + 2 * step + 1)

    def start_of(place: int) -> int:
        at = place - offset
        if not place:
            return 0
        if at + step > len(data):
            return len(data)
        found = (cut.search(data, at, at + step // 2) for cut in _CUTS)
        return next((match.end() for match in found if match), at)

    texts = []
    for place in range(span.start + -span.start % step, span.stop, step):
        start, stop = start_of(place), start_of(place + step)
        if start < stop:
            before = data[max(0, start - 2 * LEAD_BYTES) : start].replace(b"\r\n", b"\n")
            lead = before[-LEAD_BYTES:].decode(errors="ignore") or " " * bool(place)
            texts.append(_Text(offset + start, _tidied(data[start:stop]), lead, stop == len(data)))
    return data, offset, texts
