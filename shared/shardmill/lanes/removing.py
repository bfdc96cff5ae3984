"""The hashes by which later builds know a removed record, and a source's file without such records."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardmill.base.documents import bounds_of, hashes_of
from shardmill.base.errors import Rejected, ShardmillError
from shardmill.filters.minhash import sketch
from shardmill.filters.redaction import redacted
from shardmill.filters.removals import Removal, merged
from shardmill.lanes.contents import PieceContents, record_hash
from shardmill.lanes.duplicates import removed_signatures
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.job import Job
from shardmill.lanes.piece import encoder_for, jobs_of, redacted_in
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import Piece
from shardmill.sources.pieces import by_bytes, cut_file, read_piece


def removal_of(record: Any, piece: Piece, row: int, jobs: Sequence[Job]) -> Removal:
    """`jobs` has one job for each lane that reads the record."""
    own = Removal(frozenset([record_hash(record)]))
    # The signature is taken under any `dedup`, since the record may be gone when `near` is turned on.
    return merged([own, *(_in_lane(replace(job, sketched=True), piece, row) for job in jobs)])


def _in_lane(job: Job, piece: Piece, row: int) -> Removal:
    read, encoder = PieceContents(job, piece, rows={row}), encoder_for(job)
    contents = frozenset(value for values in read.hashes().tolist() for value in values)
    encoded = encoder.encode(read.final())
    bounds = bounds_of(encoded.lengths)
    hashes = hashes_of(encoded.ids, bounds[:-1], bounds[1:])
    sketches = sketch(read.compared(encoder) if len(hashes) else [])[0]
    # Only the last part's tokens, since other conversations may open as this one does.
    return Removal(
        contents,
        frozenset(zip(encoded.lengths[-1:].tolist(), hashes[-1:].tolist(), strict=True)),
        frozenset(signature.tobytes() for signature in sketches["signature"][sketches["count"] > 0]),
    )


def without_removed(data: bytes, source: str, file: InputFile, inputs: Inputs) -> bytes:
    """The bytes of a `copy_to` file, less the lines of removed records, and redacted as its lanes are."""
    data = _without_removed_lines(data, source, file, inputs) if inputs.removals else data
    if not (kinds := redacted_in(source, inputs.recipe)):
        return data
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return redacted(data.decode(), kinds).encode()
    raise ShardmillError(
        f"Source `{source}`: `copy_to` would put the addresses that `redact` replaces into the release, since "
        f"{file.name} is not plain UTF-8 text. Take `copy_to` out, and use `shardmill export --to jsonl`."
    )


def _without_removed_lines(data: bytes, source: str, file: InputFile, inputs: Inputs) -> bytes:
    """Lanes may not have read all of the file."""
    recipe = inputs.recipe
    lanes = [lane for lane in recipe.used_lanes if source in recipe.sources_of(lane)]
    jobs = {lane: jobs_of(lane, inputs)[source] for lane in lanes}
    spans, gone, before = cut_file(file, recipe.sources[source].reading, inputs.store), set[int](), 0
    for span in spans:
        piece = read_piece(file, span, inputs.store)
        gone.update(before + row for row in _removed_rows(piece, jobs, inputs))
        before += piece.rows
    if gone and not (by_bytes(spans) and spans[0].format in ("jsonl", "text")):
        raise ShardmillError(
            f"Source `{source}`: `copy_to` would put {len(gone):,} removed records into the release. Delete them "
            f"from {file.name}, or take `copy_to` out of the recipe."
        )
    return b"".join(line for number, line in enumerate(io.BytesIO(data), 1) if number not in gone)


def _removed_rows(piece: Piece, jobs: dict[str, Job], inputs: Inputs) -> Iterator[int]:
    listed = inputs.removals.hashes.contents
    for row, record in piece.records():
        if not isinstance(record, Rejected) and record_hash(record) in listed:
            yield row
    for lane, job in jobs.items():
        read = PieceContents(job, piece)
        rows = [entry[0] for entry in read.entries]
        yield from (row for row, own in zip(rows, read.hashes().tolist(), strict=True) if listed & set(own))
        if signatures := removed_signatures(lane, inputs):
            yield from (rows[at] for at in signatures.near_copies(sketch(read.compared(encoder_for(job)))[0]))
