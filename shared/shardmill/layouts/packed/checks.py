"""The rules that a `packed` set's bytes must meet."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson

from shardmill.layouts.packed.manifests import META, figures, shards_of
from shardmill.layouts.shards import Block
from shardmill.recipe.sets import PackedSpec
from shardmill.release.findings import Finding
from shardmill.release.index import Counts, SetRecord, ShardRecord, lane_totals

SET_TOLERANCE, SHARD_TOLERANCE = 0.001, 0.01
EXACT_FROM_TOKENS = 1_000_000
LEAST_FILL, TIGHT_FROM_ROWS = 0.99, 1000
SHARE_KEYS = ("unit", "requested_shares", "shares")


def check_rows(width: int, pad: int | None, file: str, block: Block) -> Iterator[Finding]:
    assert block.mask is not None
    for start in block.starts[block.starts // width != (block.stops - 1) // width][:1]:
        yield Finding("mask_validity", file, f"has a span that runs over the end of a row at token {start:,}")
    for row in np.flatnonzero(~block.mask.reshape(-1, width).any(axis=1))[:1]:
        yield Finding("mask_validity", file, f"has a row with no trained token at token {row * width:,}")
    padding = block.padding
    for at in padding[block.mask[padding] != 0][:1]:
        yield Finding("mask_validity", file, f"has trained padding at token {at:,}")
    for at in padding[block.ids[padding] != pad][:1]:
        yield Finding("mask_validity", file, f"has padding that is not id {pad} at token {at:,}")


def check_shard_shares(
    spec: PackedSpec, weights: dict[str, float], shard: ShardRecord, counts: dict[str, Counts]
) -> Iterator[Finding]:
    # A shard inherits the rounding of the one before it, and has its own.
    for lane, share in _off(spec, weights, counts, SHARD_TOLERANCE, roundings=2):
        yield Finding(
            "mixture_shares", shard.files["ids"], _share(spec, lane, share, weights), shard=shard.index
        )


def check_shares(spec: PackedSpec, weights: dict[str, float], counts: dict[str, Counts]) -> Iterator[Finding]:
    file, wrong = spec.place(META), dict(_off(spec, weights, counts, SET_TOLERANCE, roundings=1))
    large = sum(each.tokens for each in counts.values()) >= EXACT_FROM_TOKENS
    for lane, share in _off(spec, weights, counts, SET_TOLERANCE, roundings=0):
        message = f"is of a set that {_share(spec, lane, share, weights)}"
        if lane in wrong:
            yield Finding("mixture_shares", file, message)
        elif large and share:
            yield Finding("mixture_shares", file, f"{message}: it needs more rows to come closer", True)
    for lane, weight in weights.items():
        if lane not in wrong and not counts.get(lane, Counts()).tokens:
            message = (
                f"is of a set that has no document from `{lane}`: a share of {weight:g} needs more rows. "
                "Raise `rows` or the share"
            )
            yield Finding("mixture_shares", file, message, True)


def check_all_taken(spec: PackedSpec, record: SetRecord, training: dict[str, Counts]) -> Iterator[Finding]:
    """A set with no `mix` trains `repeat` times on each document that is neither dropped nor validation."""
    held = record.totals("validation")
    for name, lane in record.lanes.items():
        account, found = lane.account, training.get(name, Counts()).documents
        kept = (
            account.documents - account.repeated - held[name].documents + account.dropped.get("not_needed", 0)
        )
        if found != kept * lane.repeat:
            message = (
                f"is of a set that trains on {found:,} documents of `{name}`, not {kept * lane.repeat:,}"
            )
            yield Finding("mixture_shares", spec.place(META), message)


def check_meta(
    spec: PackedSpec, folder: Path, record: SetRecord, counted: dict[int, dict[str, Counts]]
) -> Iterator[Finding]:
    file, empty = spec.place(META), dict.fromkeys(record.lanes, Counts())
    train = empty | lane_totals(counts for index, counts in counted.items() if index >= 0)
    validation = empty | lane_totals(counts for index, counts in counted.items() if index < 0)
    recounted = figures(spec, record, train, validation)
    yield from _check_sizes(spec, record, recounted["rows"], recounted["fill"])
    try:
        found = dict(orjson.loads((folder / file).read_bytes()))
    except (OSError, ValueError, TypeError):
        for check in ("token_counts", "mixture_shares"):
            yield Finding(check, file, "is missing, or is not a JSON object")
        return
    for key, value in recounted.items():
        if found.get(key) != value:
            shown = f" of {value:,}" if isinstance(value, int) else ""
            check = "mixture_shares" if key in SHARE_KEYS else "token_counts"
            yield Finding(check, file, f"disagrees with the shards' `{key}`{shown}")


def _check_sizes(spec: PackedSpec, record: SetRecord, rows: int, fill: float) -> Iterator[Finding]:
    file = spec.place(META)
    if spec.rows and rows != spec.rows:
        yield Finding(
            "token_counts", file, f"is of a set of {rows:,} rows, but the recipe asks for {spec.rows:,}"
        )
    for shard in shards_of(record, "train")[:-1]:
        if shard.slots != spec.rows_per_shard * spec.seq_len:
            message = f"is not the last shard, but lacks {spec.rows_per_shard:,} rows"
            yield Finding("token_counts", shard.files["ids"], message, shard=shard.index)
    if rows >= TIGHT_FROM_ROWS and fill < LEAST_FILL:
        message = f"is of a set with {1 - fill:.1%} padding: few documents are short enough for the gaps"
        yield Finding("token_counts", file, message, True)


def _off(
    spec: PackedSpec, weights: dict[str, float], counts: dict[str, Counts], tolerance: float, roundings: int
) -> Iterator[tuple[str, float]]:
    """The lanes that miss their share by more than `tolerance`, and by more than whole spans explain."""
    units = {lane: getattr(counts.get(lane, Counts()), spec.unit) for lane in weights}
    total = sum(units.values())
    # A split text counts as a document where it starts, though it is mixed in as fractions of one.
    grain = spec.grain + (spec.unit == "documents")
    for lane, weight in weights.items():
        # A lane's own last span moves its count, and every lane's last span moves the total.
        rounding = roundings * grain * (1 + weight * len(weights))
        if abs(units[lane] - weight * total) > max(tolerance * total, rounding):
            yield lane, units[lane] / total


def _share(spec: PackedSpec, lane: str, share: float, weights: dict[str, float]) -> str:
    return f"has {share:.2%} of its {spec.unit.replace('_', ' ')} from `{lane}`, not {weights[lane]:.2%}"
