"""JSON Lines and plain text. Plain UTF-8 is read by byte range; the rest is copied to the store."""

import hashlib
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal

import numpy as np

from shardmill.base.digests import bytes_digest, digest
from shardmill.base.store import Store
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import MAX_RECORD_BYTES, Format, Piece, PieceRange, numbered, too_large
from shardmill.sources.formats.decoding import BOM, head_of, text_blocks, undecodable

# Read past a span's end, so that its last line seldom needs a second request.
OVERLAP_BYTES = 64 << 10


def byte_spans(format: str, file: InputFile, reading: Reading) -> list[PieceRange]:
    starts = range(0, file.size, reading.piece_bytes)
    stops = [min(start + reading.piece_bytes, file.size) for start in starts]
    return [PieceRange(format, a, b, b - a) for a, b in zip(starts, stops, strict=True)]


class Lines(Format):
    unit: ClassVar[Literal["byte", "line"]] = "byte"
    name: ClassVar[str]
    hint: ClassVar[str]  # what else a line over the limit may mean

    def records(self, lines: Iterable[bytes]) -> Iterator[tuple[int, Any]]:
        """The lines come with their ends."""
        raise NotImplementedError

    def cut(self, file: InputFile, reading: Reading, store: Store) -> list[PieceRange]:
        if not head_of(file, reading).by_range:
            return list(self._copy(file, reading, store))
        return byte_spans(self.name, file, reading)

    def read(self, file: InputFile, span: PieceRange, store: Store) -> Piece:
        if span.blob:
            key = span.blob
            return Piece(
                digest(self.name, key),
                span.stop - span.start,
                lambda: self.records(io.BytesIO(store.blob(key))),
            )
        data, first, stop = self._read_range(file, span)
        if first == stop:
            return Piece(digest(self.name, 0, ""), 0, lambda: iter(()))
        # Without the last line's end, since appending to a file first ends its last line.
        end = stop - data.endswith(b"\n", first, stop)
        rows = int(np.count_nonzero(np.frombuffer(data, np.uint8)[first:end] == 10)) + 1
        content = hashlib.sha256(memoryview(data)[first : end - data.endswith(b"\r", first, end)]).hexdigest()

        def records() -> Iterator[tuple[int, Any]]:
            lines = io.BytesIO(data)  # shares the bytes, and each line is parsed while it is in the cache
            lines.seek(first)
            return self.records(itertools.islice(lines, rows))

        return Piece(digest(self.name, rows, content), rows, records)

    def _read_range(self, file: InputFile, span: PieceRange) -> tuple[bytes, int, int]:
        """Bytes of the file, and where in them the lines that start in the span begin and end."""
        offset = max(span.start - 1, 0)
        with file.open() as stream:
            stream.seek(offset)
            data = stream.read(min(span.stop + OVERLAP_BYTES, file.size) - offset)
            edge = span.stop - offset
            first = (data.find(b"\n", 0, edge) + 1 or edge) if span.start else 0
            if first >= edge:
                return b"", 0, 0
            if len(data) < edge:
                raise file.changed()
            while not (stop := data.find(b"\n", edge - 1) + 1):
                left, over = file.size - offset - len(data), len(data) - edge
                more = (
                    stream.read(min(left, max(over, 4 * OVERLAP_BYTES))) if over <= MAX_RECORD_BYTES else b""
                )
                if not more:
                    stop = len(data)
                    break
                data += more
        start = first
        while stop - start > MAX_RECORD_BYTES:
            if not (start_of_next := data.rfind(b"\n", start, start + MAX_RECORD_BYTES) + 1):
                at = f"the line at byte {offset + start:,}"
                raise too_large(file, at if span.start else f"line {data.count(10, 0, start) + 1}", self.hint)
            start = start_of_next
        return data, first, stop

    def _copy(self, file: InputFile, reading: Reading, store: Store) -> Iterator[PieceRange]:
        pending, before, open_line = bytearray(), 0, 0

        def stored(size: int) -> PieceRange:
            nonlocal before
            data = bytes(memoryview(pending)[:size])
            del pending[:size]
            start, before = before, before + data.count(b"\n") + (not data.endswith(b"\n"))
            return PieceRange(f"{self.name}-copy", start, before, size, store.put_blob(data))

        for block in text_blocks(file, reading):
            if open_line + (block.find(b"\n") + 1 or len(block)) > MAX_RECORD_BYTES:
                raise too_large(file, f"line {before + pending.count(10) + 1}", self.hint)
            open_line = len(block) - block.rfind(b"\n") - 1 if b"\n" in block else open_line + len(block)
            pending += block
            while size := pending.find(b"\n", reading.piece_bytes - 1) + 1:
                yield stored(size)
        if pending:
            yield stored(len(pending))


class JsonLines(Lines):
    name = "jsonl"
    hint = "If the file is one object that holds a list of records, set `records_at` to the list's key."

    def records(self, lines: Iterable[bytes]) -> Iterator[tuple[int, Any]]:
        return numbered(lines)


class CopiedJsonLines(JsonLines):
    unit = "line"


class TextLines(Lines):
    name = "text"
    hint = "If the text is continuous, set `separator: none`."

    def records(self, lines: Iterable[bytes]) -> Iterator[tuple[int, Any]]:
        for row, line in enumerate(lines, 1):
            try:
                # Joined files leave byte-order marks at the starts of lines, and DOS ends a file with 0x1A.
                text = line.removesuffix(b"\x1a").rstrip(b"\r\n").removeprefix(BOM).decode()
            except UnicodeDecodeError:
                yield row, undecodable()
                continue
            if text and not text.isspace():
                yield row, text


class CopiedTextLines(TextLines):
    unit = "line"


class Document(Format):
    unit = "row"

    def cut(self, file: InputFile, reading: Reading, store: Store) -> list[PieceRange]:
        hint = "With `separator: none` in place of `format`, a text may have any size."
        if head_of(file, reading).by_range:
            if file.size > MAX_RECORD_BYTES:
                raise too_large(file, "as one document", hint)
            return [PieceRange("document", 0, 1, file.size)]
        data = bytearray()
        for block in text_blocks(file, reading):
            data += block
            if len(data) > MAX_RECORD_BYTES:
                raise too_large(file, "as one document", hint)
        return [PieceRange("document", 0, 1, len(data), store.put_blob(bytes(data)))]

    def read(self, file: InputFile, span: PieceRange, store: Store) -> Piece:
        if span.blob:
            data = store.blob(span.blob)
        else:
            with file.open() as stream:
                data = stream.read(file.size)
        data = data.removeprefix(BOM).replace(b"\r\n", b"\n")

        def records() -> Iterator[tuple[int, Any]]:
            try:
                yield 1, data.decode()
            except UnicodeDecodeError:
                yield 1, undecodable()

        return Piece(digest("document", bytes_digest(data)), 1, records)
