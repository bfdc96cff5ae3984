"""Finds the record on which a user's function failed. Most get a list of texts, so the piece is run again in halves."""

from collections.abc import Sequence

from shardmill.base.errors import ShardmillError
from shardmill.base.store import Store
from shardmill.lanes.contents import PieceContents
from shardmill.lanes.job import SHARED_DIGITS, Job
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats import format_named
from shardmill.sources.formats.base import Piece, PieceRange
from shardmill.sources.pieces import clipped, cut_file, detected_in, read_piece

BYTES_COUNTED = 256 << 20  # read again for a line's number


def with_place(
    error: ShardmillError,
    job: Job,
    file: InputFile,
    reading: Reading,
    spans: Sequence[PieceRange],
    store: Store,
) -> ShardmillError:
    """The error with its file and line, or as it is if no one record of `spans` causes it."""
    if not (job.transform or job.clean or job.filters.steps):
        return error
    for span in spans:
        piece = read_piece(file, span, store)
        rows = range(1, piece.rows + 1)
        if _failure(job, piece, range(0), store):
            break
        while len(rows) > 1:
            first, rest = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            rows = first if _failure(job, piece, first, store) else rest
        if own := _failure(job, piece, rows, store):
            return ShardmillError(f"{_place(file, reading, span, rows[0], store)}: {own}")
    return error


def _failure(job: Job, piece: Piece, rows: range, store: Store) -> ShardmillError | None:
    try:
        contents = PieceContents(job, piece, rows=rows)
        job.filters.judge(job.piece_key(piece.digest)[:SHARED_DIGITS], contents.rows, contents.texts, store)
    except ShardmillError as error:
        return error
    return None


def _place(file: InputFile, reading: Reading, span: PieceRange, row: int, store: Store) -> str:
    if (unit := format_named(span.format).unit) != "byte":
        return f"{file.name}, {unit} {span.start + row}"
    spans = cut_file(file, reading, store)
    noun = detected_in(spans).get("numbered", "line")
    if span.start > BYTES_COUNTED:
        return f"{file.name}, {noun} {row} after byte {span.start}"
    before = sum(read_piece(file, each, store).rows for each in clipped(spans, 0, span.start))
    return f"{file.name}, {noun} {before + row}"
