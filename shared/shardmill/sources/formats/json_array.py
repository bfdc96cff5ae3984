"""JSON that is not one record a line: an array, a list inside an object, or objects spread over lines.

Cutting finds the records' edges with numpy and parses nothing, so the workers share the parsing. `ijson`
gives no record's own bytes, which its digest covers, and one broken record would end the file.
"""

from collections.abc import Iterator

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.base.patterns import lazy_pattern
from shardmill.base.store import Store
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import (
    MAX_RECORD_BYTES,
    SEPARATOR,
    CopiedRows,
    PieceRange,
    copy_rows,
    parse,
    too_large,
)
from shardmill.sources.formats.decoding import head_of, text_blocks
from shardmill.sources.formats.lines import JsonLines

BLOCK_BYTES = 256 << 10
_QUOTE, _COMMA, _FEED, _LIST = b'",\n['
_IS_MARK = bytes(byte in b'"[]{},\n' for byte in range(256))
_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_FILLER = b" \t\r\n\x1a"
_LAST_KEY = lazy_pattern(rb'("(?:\\.|[^"\\])*")\s*:\s*\Z')
_KEY_BYTES = 1024


class JsonArray(CopiedRows):
    def cut(self, file: InputFile, reading: Reading, store: Store) -> list[PieceRange]:
        scanner = _Scanner(file, reading)
        if reading.records_at:
            texts = _listed(scanner, reading.records_at)
        elif head_of(file, reading).text.lstrip().startswith(b"["):
            texts = _listed(scanner, None)
        else:
            texts = _in_sequence(scanner)
        return copy_rows(texts, file, reading, store)


class _Scanner:
    def __init__(self, file: InputFile, reading: Reading) -> None:
        self.file, self._reading = file, reading
        self._block, self._line, self._depth, self._in_string, self._escaped = b"", 1, 0, False, False

    def parts(self, level: int, commas: bool) -> Iterator[tuple[bytes, int | None, int]]:
        """The text up to each mark, the mark, and the depth after it. At a block's end the mark is None.

        Marks are the brackets of values no deeper than `level`, and the commas at that depth.
        """
        for block in text_blocks(self.file, self._reading, BLOCK_BYTES):
            self._line += self._block.count(_FEED)
            self._block, start = block.replace(SEPARATOR, b"\x01"), 0  # just as invalid
            for at, mark, depth in zip(*self._marks(level, commas), strict=True):
                yield self._block[start:at], mark, depth
                start = at + 1
            yield self._block[start:], None, self._depth
        if self._depth or self._in_string:
            raise self.invalid(
                len(self._block), "the file ends inside a value, so it is cut off or lacks a bracket"
            )

    def invalid(self, at: int, cause: str) -> ShardmillError:
        return ShardmillError(
            f"{self.file.name}, line {self._line + self._block.count(_FEED, 0, at)}: {cause}."
        )

    def _marks(self, level: int, commas: bool) -> list[list[int]]:
        plain = (b"_" + self._block[1:] if self._escaped else self._block).replace(b"\\\\", b"__")
        self._escaped = plain.endswith(b"\\")
        plain = plain.replace(b'\\"', b"__")
        places = np.flatnonzero(np.frombuffer(plain.translate(_IS_MARK), np.bool_))
        marks = np.frombuffer(plain, np.uint8)[places]
        inside = np.logical_xor.accumulate(marks == _QUOTE) ^ self._in_string
        if len(unclosed := places[inside & (marks == _FEED)]):
            raise self.invalid(
                unclosed[0], "a string is not closed. Mend its quotes, and write line breaks as \\n"
            )
        self._in_string = bool(inside[-1]) if len(inside) else self._in_string
        places, marks = places[~inside], marks[~inside]
        steps = _STEP[marks]
        depths = self._depth + np.cumsum(steps, dtype=np.int64)
        if len(extra := places[depths < 0]):
            raise self.invalid(extra[0], "a bracket closes that was never opened")
        self._depth = int(depths[-1]) if len(depths) else self._depth
        wanted = (steps != 0) & (depths + (steps < 0) <= level)
        if commas:
            wanted |= (marks == _COMMA) & (depths == level)
        return [values[wanted].tolist() for values in (places, marks, depths)]


def _listed(scanner: _Scanner, key: str | None) -> Iterator[bytes]:
    """The elements of the file's array, or of the array under `key` in its object."""
    level, file = 2 if key else 1, scanner.file
    parts: list[bytes] = []
    within = found = False
    size = rows = 0
    outside = b""
    for text, mark, depth in scanner.parts(level, commas=True):
        if within and mark is None:
            parts.append(text)
            if (size := size + len(text)) > MAX_RECORD_BYTES:
                raise too_large(file, f"row {rows + 1}", "A missing bracket or quote has the same effect.")
        elif within:
            if parts:
                text, parts, size = b"".join([*parts, text]), [], 0
            within = mark == _COMMA
            if text and not text.isspace():
                rows += 1
                yield text
        elif key:
            outside = (outside + text[-_KEY_BYTES:])[-_KEY_BYTES:]
            within = mark == _LIST and depth == level and _is_key(outside, key)
            found |= within
            outside = outside if mark is None else b""
        elif text.strip(_FILLER) or (found and mark):
            raise ShardmillError(
                f"{file.name} goes on after its array closes at row {rows}. Remove the stray bracket or "
                "text, or set `format: jsonl` if each line is a record."
            )
        elif mark:
            within = found = True
    if not found and file.size:
        raise ShardmillError(f"{file.name} is not an object with a list under {key!r}. Check `records_at`.")


def _is_key(before: bytes, key: str) -> bool:
    match = _LAST_KEY.search(before)
    name = match and parse(match[1])
    return isinstance(name, str) and name.strip().casefold() == key.strip().casefold()


def _in_sequence(scanner: _Scanner) -> Iterator[bytes]:
    """Objects that follow one another, as `jq` prints them."""
    record, rows = bytearray(), 0
    for text, mark, depth in scanner.parts(1, commas=False):
        record += text if mark is None else text + bytes([mark])
        if len(record) > MAX_RECORD_BYTES:
            raise too_large(scanner.file, f"row {rows + 1}", JsonLines.hint)
        if mark and not depth:
            rows += 1
            yield bytes(record).lstrip(_FILLER + b",")
            record.clear()
    if record.strip(_FILLER + b","):
        yield bytes(record)
