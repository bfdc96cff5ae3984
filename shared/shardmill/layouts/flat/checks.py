"""`manifest.json`, which the trainer reads, and the rules of a `flat` set."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardmill.layouts.flat.files import check_of
from shardmill.layouts.flat.plan import VAL_TOKENS
from shardmill.layouts.shards import Unreadable, read_file
from shardmill.recipe.sets import FlatSpec
from shardmill.release.findings import Finding
from shardmill.release.index import INDEX_FILE, Counts, Index, SetRecord
from shardmill.shard_formats import Malformed, flat


def weights_of(record: SetRecord) -> dict[str, float]:
    """The weights of the lanes that are there. The others' share is spread over them."""
    weights = {name: lane.weight or 0.0 for name, lane in record.lanes.items() if not lane.absent}
    total = sum(weights.values())
    return {name: round(weight / total, 12) if total else 0.0 for name, weight in weights.items()}


def tails_of(spec: FlatSpec, record: SetRecord) -> dict[str, int]:
    """How many of each lane's last tokens are its validation split."""
    listed = record.details.get(VAL_TOKENS)
    own = listed if isinstance(listed, dict) else {}
    return {
        lane: size if isinstance(size := own.get(lane), int) else spec.val_tokens for lane in record.lanes
    }


def longest_tail(spec: FlatSpec, record: SetRecord) -> int:
    """A trainer that knows one size for all lanes then trains on no lane's validation."""
    return max(tails_of(spec, record).values())


def manifest(spec: FlatSpec, index: Index, record: SetRecord) -> dict[str, Any]:
    lanes = record.lanes.items()
    return {
        "weights": weights_of(record),
        "tokens": {name: lane.account.written for name, lane in lanes},
        "val_tokens": longest_tail(spec, record),
        "lane_val_tokens": tails_of(spec, record),
        "dtype": spec.dtype,
        "masked": [name for name, lane in lanes if lane.kind == "chat"],
        "links": {name: lane.link for name, lane in lanes if lane.link},
        "withheld": {
            name: {"weight": lane.weight, "reason": lane.withheld} for name, lane in lanes if lane.withheld
        },
        "vocab_size": index.tokenizer.vocab_size,
        "notices": index.notices(record),
    } | ({"files": _files(record)} if spec.files == "per_shard" else {})


def _files(record: SetRecord) -> dict[str, dict[str, list[str]]]:
    """Each lane's files of ids by split, named from the set's folder."""
    files: dict[str, dict[str, list[str]]] = {
        lane: {"train": [], "validation": []} for lane in weights_of(record)
    }
    for shard in record.shards:
        files[shard.lanes[0]][shard.split].append(shard.files["ids"].rpartition("/")[2])
    return files


def epochs(spec: FlatSpec, record: SetRecord, tokens: dict[str, int]) -> dict[str, float]:
    """How often training passes over each lane."""
    weights, tails = weights_of(record), tails_of(spec, record)
    trainable = {lane: max(1, tokens.get(lane, 0) - tails[lane]) for lane in weights}
    budget = spec.train_tokens or sum(size * record.lanes[lane].repeat for lane, size in trainable.items())
    return {lane: weight * budget / trainable[lane] for lane, weight in weights.items()}


def check_manifest(
    spec: FlatSpec, folder: Path, record: SetRecord, counted: dict[str, Counts]
) -> Iterator[Finding]:
    file = spec.place(flat.MANIFEST)
    yield from _check_sizes(folder, record, spec.id_bytes)
    found, faults = read_manifest(folder, file)
    if faults:
        yield from faults
        return
    tokens = {lane: counts.tokens for lane, counts in counted.items()}
    for lane, count in tokens.items():
        if found.tokens.get(lane) != count:
            yield Finding(
                "token_counts", file, f"gives `{lane}` {found.tokens.get(lane)} tokens, not {count}"
            )
    if found.val_tokens != (longest := longest_tail(spec, record)):
        yield Finding("token_counts", file, f"has val_tokens {found.val_tokens}, not {longest}")
    tails, held = tails_of(spec, record), record.totals("validation")
    for lane in tokens:
        if tails[lane] > held[lane].tokens or found.tails.get(lane) != tails[lane]:
            yield Finding(
                "token_counts", file, f"gives `{lane}` another validation tail than its shards have"
            )
    if not math.isclose(sum(found.weights.values()), 1, abs_tol=1e-6):
        yield Finding(
            "mixture_shares", file, f"has weights that add up to {sum(found.weights.values()):g}, not 1"
        )
    if spec.files == "per_shard" and found.files != _files(record):
        yield Finding("token_counts", file, "does not list the shards' `files`")
    wanted, paths = weights_of(record), dict[str, dict[str, None]]()
    for shard in record.shards:
        paths.setdefault(shard.lanes[0], {})[shard.files["ids"]] = None
    for lane in {**wanted, **found.weights}:
        own = [folder / path for path in paths.get(lane, ())]
        if lane not in wanted or not own or not all(path.is_file() for path in own):
            yield Finding("mixture_shares", file, f"weights {lane!r}, but its ids are not all there")
        elif not math.isclose(found.weights.get(lane, 0), wanted[lane], abs_tol=1e-6):
            message = f"gives `{lane}` the weight {found.weights.get(lane)}, not {wanted[lane]}"
            yield Finding("mixture_shares", file, message)
        elif sum(path.stat().st_size for path in own) < spec.id_bytes * spec.shortest_lane(
            min(tails[lane], spec.val_tokens)
        ):
            yield Finding(
                "mixture_shares", next(iter(paths[lane])), "is shorter than its tail and one window"
            )
    for lane, passes in epochs(spec, record, tokens).items():
        if passes > spec.max_epochs * record.lanes[lane].repeat and tokens.get(lane):
            message = f"would be trained on {passes:,.1f} times"
            yield Finding("mixture_shares", next(iter(paths[lane])), message, True)


def read_manifest(folder: Path, file: str) -> tuple[flat.Manifest, list[Finding]]:
    """One that cannot be used is empty, and comes with findings."""
    try:
        return read_file(folder, file, flat.read_manifest), []
    except Unreadable as error:
        faults = [Finding(check, file, error.cause) for check in ("token_counts", "mixture_shares")]
        return flat.Manifest({}, {}, 0, {}, None), faults


def _check_sizes(folder: Path, record: SetRecord, id_bytes: int) -> Iterator[Finding]:
    roles = {file: role for shard in record.shards for role, file in shard.files.items()}
    try:
        sizes = flat.file_sizes(((shard, shard.files) for shard in record.shards), id_bytes)
    except Malformed as error:
        yield Finding("token_counts", INDEX_FILE, str(error))
        return
    for file, wanted in sizes.items():
        if (size := (folder / file).stat().st_size if (folder / file).is_file() else 0) != wanted:
            yield Finding(check_of(roles[file]), file, f"has {size:,} bytes, not {wanted:,}")
