"""`manifest.json`, which the trainer reads, and the rules of a `flat` set, with an index or without one."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.base.mapping import mapped_file
from shardmill.layouts.flat.files import check_of
from shardmill.layouts.flat.plan import VAL_TOKENS
from shardmill.layouts.shards import Unreadable, read_file
from shardmill.recipe.sets import FlatSpec
from shardmill.release.findings import Finding
from shardmill.release.index import INDEX_FILE, Counts, Index, SetRecord
from shardmill.shard_formats import Malformed, flat
from shardmill.shard_formats.release import LARGEST_JSON

ENTRIES_READ = 1 << 16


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
    try:
        found = _read_manifest(folder, file)
    except Unreadable as error:
        yield from (Finding(check, file, error.cause) for check in ("token_counts", "mixture_shares"))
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


def _read_manifest(folder: Path, file: str) -> flat.Manifest:
    if not (folder / file).is_file():
        raise Unreadable(file, "is missing")
    if (folder / file).stat().st_size > LARGEST_JSON:
        raise Unreadable(file, f"has more than {LARGEST_JSON:,} bytes")
    return read_file(folder, file, flat.read_manifest)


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


def check_flat(folder: Path, names: list[str]) -> Iterator[Finding]:
    """For a folder with no index."""
    try:
        found = _read_manifest(folder, flat.MANIFEST)
    except Unreadable as error:
        yield from (Finding(check, error.file, error.cause) for check in ("token_counts", "mixture_shares"))
        found = flat.Manifest({}, {}, 0, {}, None)
    else:
        # A trainer normalizes the weights, and a copy without its withheld lane may not have.
        if not math.isclose(total := sum(found.weights.values()), 1, abs_tol=1e-6):
            message = f"has weights that add up to {total:g}, not 1"
            yield Finding("mixture_shares", flat.MANIFEST, message, is_note=0 < total < 1)
    id_bytes = flat.id_bytes_in(names) or 4
    suffix = flat.file_names("", False, id_bytes)["ids"]
    lanes = [name.removesuffix(suffix) for name in names if name.endswith(suffix)]
    for lane in found.weights:
        if lane not in lanes:
            yield Finding(
                "mixture_shares", flat.MANIFEST, f"weights {lane!r}, which has no {suffix} file beside it"
            )
    for lane in lanes:
        yield from _check_lane(folder, flat.files_among(names, lane, id_bytes), lane, id_bytes, found)


def _check_lane(
    folder: Path, files: dict[str, str], lane: str, id_bytes: int, found: flat.Manifest
) -> Iterator[Finding]:
    contents, file = {}, files["ids"]
    for role, name in files.items():
        try:
            contents[role] = mapped_file(folder / name)
        except OSError as error:
            yield Finding(check_of(role), name, f"is missing or cannot be read: {error.strerror}")
            return
    size = len(contents["ids"])
    if lane not in found.tokens:
        yield Finding(
            "token_counts", file, f"is not in the `tokens` of {flat.MANIFEST}", lane not in found.weights
        )
    elif size != id_bytes * found.tokens[lane]:
        yield Finding("token_counts", file, f"has {size:,} bytes, not {id_bytes * found.tokens[lane]:,}")
    if lane in found.weights and size // id_bytes < found.tails.get(lane, found.val_tokens) + 2:
        yield Finding("mixture_shares", file, "is shorter than its tail and one window")
    if "mask" not in files:
        return
    mask, entries = np.frombuffer(contents["mask"], "u1"), contents["starts"]
    if len(mask) != size // id_bytes:
        yield Finding(
            "mask_validity", files["mask"], f"has {len(mask):,} values for {size // id_bytes:,} tokens"
        )
    elif mask.max(initial=0) > 1:
        yield Finding("mask_validity", files["mask"], f"is neither 0 nor 1 at token {mask.argmax():,}")
    elif not entries or len(entries) % 8:
        yield Finding("mask_validity", files["starts"], "is empty, or not a whole number of entries")
    else:
        yield from _check_conversations(mask, np.frombuffer(entries, "<u8"), files["mask"], files["starts"])


def _check_conversations(
    mask: np.ndarray, starts: np.ndarray, mask_file: str, starts_file: str
) -> Iterator[Finding]:
    if starts[0]:
        yield Finding("mask_validity", starts_file, "does not begin with 0")
    for first in range(0, len(starts), ENTRIES_READ):
        own, after = starts[first : first + ENTRIES_READ], first + ENTRIES_READ
        stop = int(starts[after]) if after < len(starts) else len(mask)
        wrong = (own >= np.append(own[1:], np.uint64(stop))) | (own >= len(mask))
        if wrong.any():
            yield Finding(
                "mask_validity", starts_file, f"is out of order or range at entry {first + wrong.argmax():,}"
            )
            return
        own = own.astype(np.int64)
        faults = {
            "trains the first token of": mask[own] != 0,
            "trains nothing in": np.maximum.reduceat(mask[:stop], own) == 0,
        }
        for fault, where in faults.items():
            if where.any():
                yield Finding(
                    "mask_validity", mask_file, f"{fault} the conversation at token {own[where][0]:,}"
                )
                return
