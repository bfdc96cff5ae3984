"""What a file format must provide, and what formats share: parsing a record's JSON, and copying rows to the store."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import orjson

from shardmill.base.digests import digest
from shardmill.base.errors import Rejected, ShardmillError
from shardmill.base.store import Store
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.decoding import undecodable

MAX_RECORD_BYTES = 64 << 20


@dataclass(frozen=True)
class PieceRange:
    """Where one piece is in its file."""

    format: str  # the registered format that reads it
    start: int  # in that format's `unit`
    stop: int
    size: int  # about how many bytes, for progress and estimates
    blob: str | None = None  # the piece's copy in the store, if the file cannot be read by range
    details: dict[str, Any] = field(default_factory=dict)  # JSON values that `read` needs


Refusal = Callable[[str | None], Rejected | None]  # judges a page by its URL


@dataclass(frozen=True)
class Piece:
    digest: str  # covers the bytes, and everything else that decides the records
    rows: int
    # Yields (row within the piece from 1, record). A record is a JSON-like value or a `Rejected`.
    # It is not called when the store has the tokens already.
    records: Callable[[], Iterator[tuple[int, Any]]]
    # The same, from a format that can spare itself the pages that are refused.
    records_unless: Callable[[Refusal], Iterator[tuple[int, Any]]] | None = None


class Format:
    # "byte": a span holds the lines that start in it, so any cut is valid and appended lines join the
    # end of the lock. "line" and "row": `start` is the number of those before the span.
    unit: ClassVar[Literal["byte", "line", "row"]]

    def cut(self, file: InputFile, reading: Reading, store: Store) -> list[PieceRange]:
        """Cuts the file into spans of about `piece_bytes`, in bounded memory."""
        raise NotImplementedError

    def read(self, file: InputFile, span: PieceRange, store: Store) -> Piece:
        raise NotImplementedError


def too_large(file: InputFile, where: str, hint: str = "") -> ShardmillError:
    return ShardmillError(
        f"{file.name}, {where}: a record is over the limit of {MAX_RECORD_BYTES >> 20} MiB. "
        f"Split or remove it. {hint}".rstrip()
    )


MAX_DEPTH = 1024  # orjson's own
# White space, the marks that joined files leave, DOS's end of file, and RFC 7464's record separator.
_FILLER = " \t\r\n\ufeff\x1a\x1e"
_BLANK = object()


def numbered(texts: Iterable[bytes]) -> Iterator[tuple[int, Any]]:
    """Each text's number from 1 and its value or `Rejected`. Blank texts are no records."""
    loads = orjson.loads
    for row, text in enumerate(texts, 1):
        try:
            value = loads(text)
        except orjson.JSONDecodeError as error:
            if (value := _second_look(text, error)) is _BLANK:
                continue
        yield row, value


def parse(text: bytes) -> Any:
    return next(numbered([text]), (0, None))[1]


def _second_look(data: bytes, error: orjson.JSONDecodeError) -> Any:
    try:
        text = data.decode().strip(_FILLER).removesuffix(",")
    except UnicodeDecodeError:
        return undecodable()
    if not text:
        return _BLANK
    if text.startswith(("//", "/*", "#", "```")):
        return Rejected("invalid_json", "JSON has no comments or code fences")
    try:
        # Python and pandas write NaN for a missing value.
        value = json.loads(text, parse_constant=lambda name: None if name == "NaN" else float(name))
        json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        return Rejected("too_deep", f"the limit is {MAX_DEPTH:,} levels")
    except UnicodeEncodeError:
        return Rejected("lone_surrogate", "half of a UTF-16 pair is not a character")
    except ValueError:
        return Rejected("invalid_json", f"{error.msg}, at character {error.pos + 1:,}")
    return value


SEPARATOR = b"\0"  # JSON allows it nowhere


class CopiedRows(Format):
    """A subclass's `cut` passes its records to `copy_rows`."""

    unit = "row"

    def read(self, file: InputFile, span: PieceRange, store: Store) -> Piece:
        def records() -> Iterator[tuple[int, Any]]:
            return numbered(store.blob(str(span.blob)).split(SEPARATOR))

        return Piece(digest("rows", span.blob), span.stop - span.start, records)


def copy_rows(
    texts: Iterable[bytes], file: InputFile, reading: Reading, store: Store, before: int = 0
) -> list[PieceRange]:
    """`before` is the number of rows that precede these in the file."""
    spans: list[PieceRange] = []
    rows: list[bytes] = []
    size, limit = 0, min(reading.piece_bytes, MAX_RECORD_BYTES)

    def flush() -> None:
        start = spans[-1].stop if spans else before
        if len(rows[-1]) > MAX_RECORD_BYTES:
            raise too_large(file, f"row {start + len(rows)}")
        spans.append(
            PieceRange("rows-copy", start, start + len(rows), size, store.put_blob(SEPARATOR.join(rows)))
        )
        rows.clear()

    for text in texts:
        rows.append(text)
        size += len(text) + 1
        if size >= limit:
            flush()
            size = 0
    if rows:
        flush()
    return spans
