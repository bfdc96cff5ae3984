"""A `packed` set's three manifests, made from the index and the lock."""

from typing import Any

from shardmill.base.lock import Lock, PinnedFile
from shardmill.layouts.packed.plan import pad_id
from shardmill.layouts.packed.usage import LaneState
from shardmill.recipe.sets import PackedSpec
from shardmill.release.index import Counts, Index, SetRecord, ShardRecord, Split

META, SOURCES, STATE = "meta.json", "manifest_sft.json", "state.json"
MANIFEST_FORMAT = 1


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
