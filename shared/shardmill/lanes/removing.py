"""The hashes by which later builds know a removed record."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardmill.base.documents import bounds_of, hashes_of
from shardmill.filters.minhash import sketch
from shardmill.filters.removals import Removal, merged
from shardmill.lanes.contents import PieceContents, record_hash
from shardmill.lanes.job import Job
from shardmill.lanes.piece import encoder_for
from shardmill.sources.formats.base import Piece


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
    return Removal(
        contents,
        frozenset(zip(encoded.lengths.tolist(), hashes.tolist(), strict=True)),
        frozenset(signature.tobytes() for signature in sketches["signature"][sketches["count"] > 0]),
    )
