"""Locks of formats 1 and 2."""

from collections import Counter
from typing import Any

from shardmill.migrate import Json, upgraded

FILES_MIXED = 4  # by format 1's seeded order, if any of them was compressed


def upgrade(lock: Any) -> Any:
    return upgraded(lock, {1: _from_format_1, 2: _from_format_2})


def _from_format_1(lock: Json) -> Json:
    """It did not list a set's lanes, so they are found from its shards and validation documents."""
    sources = lock.get("sources", {})
    homes = {file["id"]: source for source, files in sources.items() for file in files}
    batches = max((file["batch"] for files in sources.values() for file in files), default=-1) + 1
    sets = {}
    for name, pinned in lock.get("sets", {}).items():
        validation, lanes = pinned.get("validation", {}), {}
        for lane in [*validation, *(shard.partition("/")[0] for shard in pinned.get("shards", {}))]:
            files = {int(pin.partition(":")[0]) for pin in validation.get(lane, ())} & homes.keys()
            lanes[lane] = {"sources": sorted({homes[file] for file in files}) or [lane]}
        unknown = {"": {"sources": list(sources)}}  # a `packed` set with no validation
        sets[name] = pinned | {"lanes": lanes or unknown, "old_batches": batches}
    return lock | {"sets": sets}


def _from_format_2(lock: Json) -> Json:
    """It kept format 1's ways for the files with `rules: 1`, and for the batches below `old_batches`."""
    groups = {key: lock.get(key, {}) for key in ("sources", "missing", "held_out_files")}
    files = (file for key in ("sources", "missing") for own in groups[key].values() for file in own)
    batch_sizes = Counter(file["batch"] for file in files)
    for key, group in groups.items():
        groups[key] = {name: [_file(file, batch_sizes) for file in own] for name, own in group.items()}
    sets = {name: _set(pinned) for name, pinned in lock.get("sets", {}).items()}
    return lock | groups | {"sets": sets}


def _file(file: Json, batch_sizes: Counter[int]) -> Json:
    if file.get("rules", 1) == 1 and file.get("pieces"):
        file = file | {"all_columns": file.get("unit") == "row"}
    if (
        file.get("rules", 1) == 1 and batch_sizes[file["batch"]] > FILES_MIXED
    ):  # fewer have one order either way
        file = file | {"spread": False}
    return _without("rules", file)


def _set(pinned: Json) -> Json:
    shards, pins = pinned.get("shards", {}), {key: pinned.get(key, {}) for key in ("validation", "suspended")}
    first_shards = [name for name in sorted(shards, key=shards.get) if name.endswith("/0")]
    batches = range(1, pinned.get("old_batches", 0))
    return _without("old_batches", pinned) | {
        **{key: {lane: list(map(_with_row, own)) for lane, own in pins[key].items()} for key in pins},
        "validation_rules": {lane: "pinned" for key in pins for lane in pins[key]},
        "corpora": pinned.get("corpora") or [name.removesuffix("/0") for name in first_shards],
        "standalone": [f"{lane}/{batch}" for lane in pinned.get("lanes", {}) for batch in batches],
        "shards_in_turn": max(map(len, pinned.get("horizons", {}).values()), default=0),
    }


def _with_row(pin: str) -> str:
    """A validation document's row was not recorded. Rows count from 1."""
    place, _, value = pin.rpartition(":")
    return f"{place}:0:{value}" if place.count(":") == 2 else pin


def _without(key: str, fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name != key}
