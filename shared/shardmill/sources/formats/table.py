"""CSV and TSV. Every cell stays a string. A quoted cell may hold line breaks, so the file is streamed.

The delimiter, quoting and header are found in the file's head. A wrong guess shows: the expected column is
then missing, or rows have the wrong number of cells. `csv` does the parsing, but its `Sniffer` finds no
header below a title, and splits a lone column of text at commas or even letters.
"""

import csv
import io
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import orjson

from shardmill.base.digests import digest
from shardmill.base.errors import Rejected, ShardmillError
from shardmill.base.patterns import lazy_pattern
from shardmill.base.store import Store
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import MAX_RECORD_BYTES, Format, Piece, PieceRange, too_large
from shardmill.sources.formats.decoding import Head, head_of, text_blocks, undecodable

DELIMITERS = ",\t;|"
NO_DELIMITER = "\udc00"  # no decoded text holds it, so each row is one cell
ROWS_SEEN, TITLE_ROWS = 200, 30
# A row that holds one of these is very likely the header.
KNOWN_NAMES = frozenset(
    {"text", "content", "document", "body", "messages", "conversations"}
    | {"prompt", "completion", "response", "question", "answer", "instruction", "output"}
)


@dataclass(frozen=True)
class TableDialect:
    delimiter: str
    quoted: bool
    header_line: int = 0  # from 1; 0 if there is none
    title_lines: int = 0  # those to pass over, in a table with no header
    spaced: bool = False  # a space follows each delimiter

    def reader(self, lines: Iterable[str]) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.spaced, strict=True
        )


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class _Guess(NamedTuple):
    dialect: TableDialect
    header: _Row
    named: bool  # the header holds a known name
    regular: float  # the share of later rows that are as wide

    @property
    def rank(self) -> tuple[bool, bool, int, float, int]:
        table = len(self.header.cells) > 1 and self.regular >= 0.5
        # Under a wrong delimiter, a later row's text may hold a known name.
        early = -self.header.line if self.named else 0
        fit = round(self.regular, 1) if table else -len(self.header.cells)
        return self.named, table, early, fit, -self.header.line if table else 0


def find_dialect(name: str, head: Head, reading: Reading, usual: str) -> TableDialect:
    text = head.text.decode(errors="surrogateescape").replace("\r\n", "\n")
    text = text if head.whole else text[: text.rfind("\n") + 1] or text
    declared = re.match(r'(?i)"?sep=(.)"?\1*\n', text)  # Excel's own hint
    text = text[declared.end() - 1 :] if declared else text
    given = reading.delimiter or (declared[1] if declared else None)
    candidates = [given] if given else [usual, *DELIMITERS.replace(usual, "")]
    guesses = [guess for delimiter in candidates if (guess := _guess(text, delimiter, reading))]
    if not guesses:
        if reading.header_row and text.strip():
            raise ShardmillError(
                f"{name} has no column names on line {reading.header_row}. Check `header_row`."
            )
        return TableDialect(candidates[0], reading.quoted is not False, 1 if text.strip() else 0)
    best = max(guesses, key=lambda guess: guess.rank)
    rivals = [guess.dialect.delimiter for guess in guesses if guess.rank == best.rank]
    if declared and not best.dialect.header_line:
        best = best._replace(dialect=replace(best.dialect, title_lines=max(1, best.dialect.title_lines)))
    if len(best.header.cells) == 1:
        # Spreadsheets quote only their own delimiter, so in a lone column any other is text.
        return best.dialect if given else replace(best.dialect, delimiter=NO_DELIMITER)
    if len(rivals) > 1 and usual not in rivals:
        raise ShardmillError(
            f"{name} can be split at {' or at '.join(map(repr, rivals))}. Set the source's `delimiter`."
        )
    spaced = best.dialect.header_line != 0 and all(cell.startswith(" ") for cell in best.header.cells[1:])
    return replace(best.dialect, spaced=spaced and not best.header.cells[0].startswith(" "))


def _guess(text: str, delimiter: str, reading: Reading) -> _Guess | None:
    quoted = reading.quoted if reading.quoted is not None else delimiter != "\t" or _tabs_are_quoted(text)
    dialect = TableDialect(delimiter, quoted)
    rows = [row for row in _head_rows(text, dialect, ROWS_SEEN + (reading.header_row or 0)) if row.filled]
    if reading.header_row is None:
        header = _header(rows)
    else:
        header = next((row for row in rows if reading.header_row in (0, row.line)), None)
    if header is None:
        return None
    widths = [len(row.cells) == len(header.cells) for row in rows if row.line > header.line]
    regular = sum(widths) / len(widths) if widths else 1
    line = 0 if reading.header_row == 0 else header.line
    below = [row.cells for row in rows if row.line > header.line and len(row.cells) == len(header.cells)]
    if reading.header_row is None and (
        reading.column_names or (not _is_named(header) and _is_like(header.cells, below))
    ):
        first = next(row for row in rows if len(row.cells) == len(header.cells))
        dialect, line = replace(dialect, title_lines=first.line - 1), 0
    return _Guess(replace(dialect, header_line=line), header, _is_named(header), regular)


_NUMBER = lazy_pattern(r"[-+]?\d[\d.,:/ TZ+-]*")
_SENTENCE = lazy_pattern(r"\S+( \S+){7}|\S \S.*[.!]$|.{4}[。！，។।]")


def _is_like(first: list[str], below: list[list[str]]) -> bool:
    """Whether the first row holds values, by a vote of the columns."""
    votes = 0
    columns = zip(*(map(str.strip, row) for row in [first, *below]), strict=True)
    for number, (cell, *column) in enumerate(columns):
        values = list(filter(None, column))
        if not cell or not values:
            continue
        if all(map(_NUMBER.fullmatch, values)):
            if not number and cell == "1" and values[0] == "2":
                return True
            votes += 1 if _NUMBER.fullmatch(cell) else -1
        elif cell in values:
            votes += 1
        elif cell.endswith(("?", ":")):  # a survey's header is a question above answers
            votes += 1 if any(value.endswith("?") for value in values) else -1
        elif _SENTENCE.search(cell):
            votes += 2
        elif cell == str(number):  # as pandas names columns
            return False
        elif 3 * len(cell) < statistics.median(map(len, values)) and cell[-1].isalnum():
            return False  # a name above texts
    return votes > 0


def _head_rows(text: str, dialect: TableDialect, count: int) -> list[_Row]:
    reader, rows = dialect.reader(io.StringIO(text, newline="\n")), []
    for _ in range(count):
        line = reader.line_num + 1
        try:
            rows.append(_Row(line, next(reader)))
        except csv.Error:
            continue
        except StopIteration:
            break
    return rows


def _header(rows: list[_Row]) -> _Row | None:
    if not rows:
        return None
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    most = max(row.filled for row in rows if len(row.cells) == width)
    # A title such as "Text" may hold a known name too, so the header is the fullest.
    named = [
        row
        for at, row in enumerate(rows[:TITLE_ROWS])
        if _is_named(row) and (len(row.cells) == 1 or row.filled > 1 or _is_full(row, most))
        if _only_titles_above(rows, at)
    ]
    fitting = [row for row in named if len(row.cells) >= width or row is named[0]]
    full = (row for row in rows[:TITLE_ROWS] if len(row.cells) == width and _is_full(row, most))
    return max(fitting, key=lambda row: row.filled) if fitting else next(full, rows[0])


def _only_titles_above(rows: list[_Row], at: int) -> bool:
    header, above = rows[at], rows[:at]
    if any(len(row.cells) == 1 and _is_named(row) for row in above):
        # That is a lone column's header, unless a regular table follows.
        regular = [len(row.cells) == len(header.cells) for row in rows[at + 1 :]]
        return len(header.cells) > 1 and len(regular) > 1 and sum(regular) > 0.9 * len(regular)
    if not above:
        return True
    set_apart = _gap(above[-1], header) and not any(_gap(header, row) for row in rows[at + 1 : at + 2])
    if len(header.cells) == 1:
        return (set_apart and at <= 3) or ((set_apart or at <= 3) and not _is_column(above))
    return set_apart or not any(_is_full(row, header.filled) for row in above)


def _is_column(rows: list[_Row]) -> bool:
    """Whether rows are a name and its values rather than titles. Then a `text` below them is a value too."""
    name, *values = (",".join(row.cells).strip() for row in rows)
    if name.isidentifier() and (name.islower() or (values and not re.search(r"[\d:]", values[0]))):
        return True
    return sum(value.endswith((".", "!", "?")) for value in values) > 1


def _gap(row: _Row, later: _Row) -> bool:
    return later.line > row.line + "".join(row.cells).count("\n") + 1


def _is_full(row: _Row, most: int) -> bool:
    """pandas leaves the name of its index column empty, while a title starts in the first cell."""
    return 3 * (row.filled + (not row.cells[0].strip())) > 2 * most


def _is_named(row: _Row) -> bool:
    return any(cell.strip().strip('"').casefold() in KNOWN_NAMES for cell in row.cells)


def _tabs_are_quoted(text: str) -> bool:
    """Many programs join cells with tabs and quote nothing. One that quotes leaves no mark unpaired or bare."""
    whole_cell = r'(?<![^\t\n]) *"(?:[^"]|"")*+(?:"(?=[\t\n])|"?\Z)'
    rest, cells = re.subn(whole_cell, "", text)
    if '"' not in rest:
        return True
    widths = {line.count("\t") for line in itertools.islice(filter(None, text.split("\n")[1:-1]), ROWS_SEEN)}
    return cells > rest.count('"') and len(widths) > 1


_QUOTES = "a quotation mark is not closed or not doubled; if marks are plain text, set `quoted: false`"


class Csv(Format):
    """A blob is a JSON list of [line within the piece, cells], or [line, reason, detail, broken]."""

    unit = "line"
    delimiter: ClassVar[str] = ","

    def cut(self, file: InputFile, reading: Reading, store: Store) -> list[PieceRange]:
        limit = csv.field_size_limit(MAX_RECORD_BYTES)
        try:
            head = head_of(file, reading)
            dialect = find_dialect(file.name, head, reading, self.delimiter)
            try:
                return list(_copy(file, reading, dialect, store, unproven=not _QUOTED_CELL.search(head.text)))
            except _MarksAreText:
                return list(_copy(file, reading, replace(dialect, quoted=False), store))
        finally:
            csv.field_size_limit(limit)

    def read(self, file: InputFile, span: PieceRange, store: Store) -> Piece:
        names = span.details["columns"]

        def records() -> Iterator[tuple[int, Any]]:
            for line, *row in orjson.loads(store.blob(str(span.blob))):
                yield line, dict(zip(names, row[0], strict=True)) if len(row) == 1 else Rejected(*row)

        return Piece(digest("table", names, span.blob), span.stop - span.start, records)


class Tsv(Csv):
    delimiter = "\t"


_QUOTED_CELL = lazy_pattern(rb'(?m)(^|\t)"[^\n]*"(\t|\r?$)|""')


class _MarksAreText(Exception):
    """A TSV's quotation marks turn out to enclose no cells."""


def _merges_rows(cells: list[str]) -> bool:
    """Whether a TSV's row spans lines that are each a whole row."""
    lines = "\t".join(cells).split("\n")
    whole = (line.count("\t") == len(cells) - 1 and line.partition("\t")[0].strip() for line in lines)
    return len(lines) > 1 and len(cells) > 1 and all(whole)


def _copy(
    file: InputFile, reading: Reading, dialect: TableDialect, store: Store, unproven: bool = False
) -> Iterator[PieceRange]:
    """`unproven` means that no line of the head has a quoted cell."""
    in_doubt = dialect.delimiter == "\t" and dialect.quoted and reading.quoted is None
    header: _Header | None = None
    texts: list[bytes] = []
    start = size = line = 0

    def stored() -> PieceRange:
        blob = store.put_blob(b"[%b]" % b",".join(texts))
        return PieceRange("csv", start, line, size, blob, {"columns": header.names if header else []})

    for line, row in _rows(file, reading, dialect):
        if line < dialect.header_line:
            continue
        if in_doubt and (_merges_rows(row) if isinstance(row, list) else unproven and row.detail == _QUOTES):
            if unproven:
                raise _MarksAreText
            raise ShardmillError(
                f"{file.name}, line {line}: a quotation mark joins lines that look like rows of their own. Set "
                "`quoted: false` if marks are plain text, or `quoted: true` if they enclose cells."
            )
        if header is None and isinstance(row, list):
            header = _Header(row if dialect.header_line else [""] * len(row), reading)
            if dialect.header_line:
                continue
        texts.append(_json(line - start, header.fit(row) if header and isinstance(row, list) else row))
        if len(texts[-1]) > MAX_RECORD_BYTES:
            raise too_large(file, f"line {line}")
        size += len(texts[-1])
        if size >= reading.piece_bytes:
            yield stored()
            texts, start, size = [], line, 0
    if texts:
        yield stored()


def _json(line: int, row: list[str] | Rejected) -> bytes:
    if isinstance(row, Rejected):
        return orjson.dumps([line, row.reason, row.detail, row.broken])
    try:
        return b"[%d,%b]" % (line, orjson.dumps(row))
    except orjson.JSONEncodeError:
        return _json(line, undecodable())


class _Header:
    def __init__(self, cells: list[str], reading: Reading) -> None:
        names = [cell.encode(errors="replace").decode().strip().strip("\ufeff") for cell in cells]
        names[: len(reading.column_names)] = reading.column_names
        counts = Counter(names)
        # A repeated name would hide one of its columns, so neither keeps it.
        self.names = [
            name if name and counts[name] == 1 else f"{name or 'column'}_{number}"
            for number, name in enumerate(names, 1)
        ]
        self._cells, self._width = cells + [""] * (len(names) - len(cells)), len(names)
        named = max((number for number, name in enumerate(names, 1) if name), default=len(names))
        self._needed = 0 if reading.pad_rows else named

    def fit(self, cells: list[str]) -> list[str] | Rejected:
        width = self._width
        if len(cells) == width:
            if (
                width > 1
                and cells[1] == self._cells[1]
                and [cells[0].lstrip("\ufeff"), *cells[1:]] == self._cells
            ):
                return Rejected("repeated_header", broken=False) if any(self._cells) else cells
            return cells
        counts = f"{len(cells)} cells for {width} columns"
        if len(cells) < self._needed:
            return Rejected("short_row", f"{counts}; if empty cells are left off, set `pad_rows: true`")
        if any(cell.strip() for cell in cells[width:]):
            return Rejected("long_row", f"{counts}; quote its text, or check `delimiter` and `header_row`")
        return cells[:width] + [""] * (width - len(cells))


def _rows(
    file: InputFile, reading: Reading, dialect: TableDialect
) -> Iterator[tuple[int, list[str] | Rejected]]:
    """Each row that is not blank, with the line that it starts on."""
    reader, line = dialect.reader(_lines(file, reading, dialect.header_line or dialect.title_lines + 1)), 1
    while True:
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(
                    file, f"line {line}", "An unclosed quotation mark has the same effect."
                ) from None
            # An unclosed mark swallows the lines after it, and each may have been a row.
            detail = "a carriage return outside quotation marks" if "new-line" in str(error) else _QUOTES
            for lost in range(line, reader.line_num + 1):
                yield lost, Rejected("invalid_row", detail)
            line = reader.line_num + 1


def _lines(file: InputFile, reading: Reading, first_line: int) -> Iterator[str]:
    pending, count = bytearray(), 0
    for block in text_blocks(file, reading):
        pending += block
        if end := block.rfind(b"\n") + 1:
            end += len(pending) - len(block)
            lines = io.StringIO(_text(pending[:end]), newline="\n").readlines()
            del pending[:end]
            # A title's quotation marks must not run on into the header.
            titles = min(max(first_line - 1 - count, 0), len(lines))
            yield from ["\n"] * titles + lines[titles:]
            count += len(lines)
        elif len(pending) > MAX_RECORD_BYTES:
            raise too_large(file, f"line {count + 1}")
    yield _text(pending).removesuffix("\x1a")


def _text(data: bytearray) -> str:
    return data.replace(b"\r\n", b"\n").decode(errors="surrogateescape")
