"""Cuts a file into pieces, and remembers the cut for as long as the file is unchanged."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import orjson

from shardmill.base.digests import digest, draw
from shardmill.base.store import MEMOS, Store
from shardmill.recipe.source import Reading
from shardmill.sources.computed import GeneratedFile
from shardmill.sources.containers import records_in
from shardmill.sources.files import InputFile
from shardmill.sources.formats import format_named
from shardmill.sources.formats.base import Piece, PieceRange, copy_rows, parse
from shardmill.sources.formats.decoding import head_of
from shardmill.sources.formats.detection import format_by_name, sniff
from shardmill.sources.turns import as_one_conversation, conversation_column, conversations, is_bare_turn

# Raise this when a file's cut or records change, so that stored pieces are not reused.
READING_VERSION = 2
SMALL_PER_TASK = 256


def is_small(size: int, reading: Reading) -> bool:
    """Whether a file or piece shares a task with others."""
    return size * 64 <= reading.piece_bytes


def cut_key(file: InputFile, reading: Reading) -> str:
    suffixes = file.name.rpartition("/")[2].partition(".")[2].lower()
    given = [file.used, file.options, dict(file.detected) or file.among]
    return digest("cut", READING_VERSION, file.version, given, suffixes, vars(reading))


def known_spans(file: InputFile, reading: Reading, store: Store) -> list[PieceRange] | None:
    memo = store.memo(cut_key(file, reading))
    return None if memo is None else [PieceRange(**span) for span in memo]


def cut_file(file: InputFile, reading: Reading, store: Store) -> list[PieceRange]:
    spans = known_spans(file, reading, store)
    if spans is None:
        spans = _cut(
            file, reading.but(**{k: v for k, v in file.options if getattr(reading, k) in (None, ())}), store
        )
        store.put_memo(cut_key(file, reading), spans)
        if "start" in (detected := detected_in(spans)):  # as the next build will ask for it
            store.put_memo(cut_key(replace(file, detected=tuple(detected.items())), reading), spans)
    return spans


def _cut(file: InputFile, reading: Reading, store: Store) -> list[PieceRange]:
    if isinstance(file, GeneratedFile):
        return format_named("generated").cut(file, reading, store)
    spans = format_named(sniff(file, reading)).cut(file, reading, store)
    if table := _table_in(file, reading, spans, store):
        spans = copy_rows(map(orjson.dumps, table), file, reading, store)
    first = _first_record(file, reading, spans, store) if reading.turns_by is None else None
    if column := reading.turns_by or conversation_column(first):
        grouped = copy_rows(
            conversations(_records(file, spans, store), column, file.name), file, reading, store
        )
        return [replace(span, details={"turns_by": column}) for span in grouped]
    if is_bare_turn(first) and (whole := as_one_conversation(_records(file, spans, store))):
        return copy_rows([whole], file, reading, store)
    return spans


def _records(file: InputFile, spans: list[PieceRange], store: Store) -> Iterator[Any]:
    return (record for span in spans for _, record in read_piece(file, span, store).records())


def _table_in(file: InputFile, reading: Reading, spans: list[PieceRange], store: Store) -> list[Any] | None:
    """The records of a `.json` file that is one object."""
    if reading.format or reading.records_at or format_by_name(file.name) != "json" or not spans:
        return None
    head = head_of(file, reading)
    if not head.text.lstrip().startswith(b"{") or (
        len(head.lines) > 1 and spans[0].format.startswith("jsonl")
    ):
        return None
    first, *others = list(islice(_records(file, spans, store), 2)) or [None]
    return None if others else records_in(first)


def _first_record(file: InputFile, reading: Reading, spans: list[PieceRange], store: Store) -> Any:
    """Only one that is at hand. For turns in other files, a lane stops and names the key."""
    if spans and spans[0].format.startswith("jsonl"):
        return parse(next(iter(head_of(file, reading).lines), b""))
    if spans and spans[0].format in ("csv", "rows-copy"):
        return next(_records(file, spans, store), None)
    return None


def detected_in(spans: list[PieceRange]) -> dict[str, str]:
    return spans[0].details.get("detected", {}) if spans else {}


def forget_cut(file: InputFile, reading: Reading, store: Store) -> None:
    store.discard(MEMOS, cut_key(file, reading))


def read_piece(file: InputFile, span: PieceRange, store: Store) -> Piece:
    return format_named(span.format).read(file, span, store)


def remember_digest(file: InputFile, span: PieceRange, piece_digest: str, store: Store) -> None:
    """So that an unchanged file is not read again."""
    store.put_memo(_digest_key(file, span), [draw(file.version), piece_digest])


def known_digest(file: InputFile, span: PieceRange, store: Store) -> str | None:
    memo = store.memo(_digest_key(file, span))
    return memo[1] if memo and memo[0] == draw(file.version) else None


def _digest_key(file: InputFile, span: PieceRange) -> str:
    """A later piece's memo replaces that of the file's last version, or each append would leave a set of them."""
    return digest(
        "digest", READING_VERSION, file.place if span.start and not span.blob else file.version, span
    )


def by_bytes(spans: list[PieceRange]) -> bool:
    return bool(spans) and format_named(spans[0].format).unit == "byte"


def clipped(spans: list[PieceRange], start: int, stop: int) -> list[PieceRange]:
    """The parts of byte spans that lie between `start` and `stop`."""
    if spans and start <= spans[0].start and spans[-1].stop <= stop:
        return spans
    bounds = [(span, max(span.start, start), min(span.stop, stop)) for span in spans]
    return [replace(span, start=a, stop=b, size=b - a) for span, a, b in bounds if a < b]
