"""A `packed` set's three manifests, made from the index and the lock, and the rules that its bytes must meet."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from shardmill.base.lock import Lock, PinnedFile
from shardmill.layouts.packed.plan import pad_id
from shardmill.layouts.packed.usage import LaneState
from shardmill.layouts.shards import Block
from shardmill.layouts.unindexed import Fault
from shardmill.recipe.sets import PackedSpec
from shardmill.release.findings import Finding
from shardmill.release.index import Counts, Index, SetRecord, ShardRecord, Split, lane_totals
from shardmill.shard_formats import packed

META, SOURCES, STATE = "meta.json", "manifest_sft.json", "state.json"
MANIFEST_FORMAT = 1
SLOTS_READ = 1 << 21  # at a time, in a folder with no index


def lane_states(record: SetRecord) -> dict[str, LaneState]:
    lanes = record.details.get("lanes")
    return {name: LaneState.model_validate(lanes[name]) for name in lanes} if isinstance(lanes, dict) else {}


def achieved(spec: PackedSpec, counts: dict[str, Counts]) -> dict[str, float]:
    units = {lane: getattr(each, spec.unit) for lane, each in counts.items()}
    return {lane: count / max(1, sum(units.values())) for lane, count in units.items()}


def shards_of(record: SetRecord, split: Split) -> list[ShardRecord]:
    return [shard for shard in record.shards if shard.split == split]


def split_figures(spec: PackedSpec, shards: list[ShardRecord], counts: dict[str, Counts]) -> dict[str, Any]:
    total, slots = sum(counts.values(), Counts()), sum(shard.slots for shard in shards)
    return {
        "shards": len(shards),
        "rows": slots // spec.seq_len,
        **total.model_dump(),
        "fill": round(total.tokens / max(1, slots), 6),
    }


def figures(
    spec: PackedSpec, record: SetRecord, train: dict[str, Counts], validation: dict[str, Counts]
) -> dict[str, Any]:
    """The part of `meta.json` that the checks recount."""
    shares = achieved(spec, train)
    return {
        "context_window": spec.seq_len - 1,
        "seq_len": spec.seq_len,
        **split_figures(spec, shards_of(record, "train"), train),
        "validation": split_figures(spec, shards_of(record, "validation"), validation),
        "counts": {lane: counts.model_dump() for lane, counts in train.items()},
        "unit": spec.unit,
        "requested_shares": {name: lane.weight for name, lane in record.lanes.items()},
        "shares": {lane: round(share, 8) for lane, share in shares.items()},
    }


def meta(spec: PackedSpec, index: Index, record: SetRecord) -> dict[str, Any]:
    states = lane_states(record)
    return {
        "format": MANIFEST_FORMAT,
        **figures(spec, record, record.totals("train"), record.totals("validation")),
        "epochs": {lane: state.epochs for lane, state in states.items()},
        "effort": {lane: state.effort for lane, state in states.items()},
        "effort_characters": spec.effort,
        "lanes": list(record.lanes),
        "pad_id": pad_id(index.tokenizer),
        "vocab_size": index.tokenizer.vocab_size,
        "tokenizer_sha256": index.tokenizer.sha256,
        "pipeline_sha256": record.details.get("pipeline_sha256"),
        "notices": index.notices(record),
    }


def sources(index: Index, record: SetRecord, lock: Lock) -> dict[str, Any]:
    described = {}
    for name in _sources_of(record):
        source = index.sources[name]
        described[name] = {
            "origin": source.origin,
            "config": source.config,
            "split": source.split,
            "commit": source.revisions[-1] if source.revisions else None,
            "data_format": ", ".join(source.formats),
            "license": source.license,
            "lanes": {each: lane.kind for each, lane in record.lanes.items() if name in lane.sources},
            "files": list(dict.fromkeys(file.name for file in lock.sources[name])),
        }
    return {"format": MANIFEST_FORMAT, "sources": described, "notices": index.notices(record)}


def state(spec: PackedSpec, index: Index, record: SetRecord, lock: Lock) -> dict[str, Any]:
    rows = sum(shard.slots for shard in shards_of(record, "train")) // spec.seq_len
    generated = [name for name in _sources_of(record) if index.sources[name].formats == ("generated",)]
    return {
        "format": MANIFEST_FORMAT,
        "seed": index.seed,
        "rows": rows,
        "shard": rows // spec.rows_per_shard,
        "rows_in_shard": rows % spec.rows_per_shard,
        "epochs": {name: lane.model_dump(exclude={"effort"}) for name, lane in lane_states(record).items()},
        "readers": {
            name: [_position(file) for file in lock.sources[name] if file.pieces]
            for name in _sources_of(record)
            if name not in generated
        },
        "generators": {
            name: sum(piece.rows for file in lock.sources[name] for piece in file.pieces)
            for name in generated
        },
    }


def _sources_of(record: SetRecord) -> list[str]:
    return list(dict.fromkeys(source for lane in record.lanes.values() for source in lane.sources))


def _position(file: PinnedFile) -> dict[str, Any]:
    return {
        "file": file.name,
        "pieces_read": len(file.pieces),
        "pieces": file.piece_count,
        "rows_read": sum(piece.rows for piece in file.pieces),
    }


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
    starts = np.r_[0, block.stops]
    sizes = np.r_[block.starts, len(block.ids)] - starts
    padding = np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)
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


def read_unindexed(file: memoryview) -> tuple[int, int, list[Fault]]:
    """Gives the first row that breaks each rule."""
    found: dict[str, Fault] = {}
    with packed.opened(file) as arrays:
        count, width = arrays[0].header.shape
        for first in range(0, count, step := max(1, SLOTS_READ // width)):
            ids, mask = (array.rows(min(step, count - first)) for array in arrays)
            for check, fault, rows in [
                ("token_counts", "has a negative id", ids.min(axis=1) < 0),
                ("mask_validity", "has a mask value that is neither 0 nor 1", mask.max(axis=1) > 1),
                ("mask_validity", "has no trained target", ~mask[:, 1:].any(axis=1)),
            ]:
                if rows.any():
                    found.setdefault(fault, (check, f"{fault} in row {first + rows.argmax():,}"))
    return count, width, list(found.values())
