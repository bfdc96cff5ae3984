"""`manifest.json`, which the trainer reads, and the rules of a `flat` set, with an index or without one."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict, ValidationError

from shardmill.base.errors import ShardmillError
from shardmill.base.models import Model
from shardmill.layouts.flat.files import ITEM_BYTES, PER_TOKEN
from shardmill.layouts.flat.plan import VAL_TOKENS
from shardmill.reader.files import MISSHAPEN, Files, natural, read_json, weight_of
from shardmill.reader.layouts import FLAT_MANIFEST
from shardmill.recipe.sets import FlatSpec
from shardmill.release.findings import Finding
from shardmill.release.index import Counts, Index, SetRecord

MANIFEST = "manifest.json"


class Manifest(Model):
    model_config = ConfigDict(extra="ignore")

    weights: dict[str, float]
    tokens: dict[str, int]
    val_tokens: int
    lane_val_tokens: dict[str, int] | None = None
    files: dict[str, dict[str, list[str]]] | None = None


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
    file = spec.place(MANIFEST)
    yield from _check_sizes(folder, record, ITEM_BYTES | {"ids": spec.id_bytes})
    try:
        found = Manifest.model_validate_json((folder / file).read_bytes())
    except (OSError, ValidationError):
        for check in ("token_counts", "mixture_shares"):
            yield Finding(check, file, "is missing, or lacks `weights`, `tokens` or `val_tokens`")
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
        if tails[lane] > held[lane].tokens or (found.lane_val_tokens or tails).get(lane) != tails[lane]:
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


def _check_sizes(folder: Path, record: SetRecord, item_bytes: dict[str, int]) -> Iterator[Finding]:
    """Shards must tile their lane's files, so that no byte goes unread."""
    ends: dict[str, tuple[str, int]] = {}
    for shard in record.shards:
        for role, file in shard.files.items():
            first, count = (
                (shard.start, shard.slots) if role in PER_TOKEN else (shard.first_span, shard.spans)
            )
            if first != ends.get(file, (role, 0))[1]:
                yield Finding("token_counts", file, f"has a gap or an overlap before shard {shard.index}")
            ends[file] = role, first + count
    for file, (role, count) in ends.items():
        size, wanted = (
            (folder / file).stat().st_size if (folder / file).is_file() else 0,
            count * item_bytes.get(role, 0),
        )
        if size != wanted:
            check = "mask_validity" if role in ("mask", "starts") else "token_counts"
            yield Finding(check, file, f"has {size:,} bytes, not {wanted:,}")


ENTRIES_READ = 1 << 16


def check_flat(folder: Path, names: list[str]) -> Iterator[Finding]:
    try:
        manifest = read_json(folder / FLAT_MANIFEST)
        weights = {lane: weight_of(weight) for lane, weight in manifest["weights"].items()}
        tokens = {lane: natural(count) for lane, count in manifest["tokens"].items()}
        val_tokens = natural(manifest["val_tokens"])
    except (ShardmillError, *MISSHAPEN):
        for check in ("token_counts", "mixture_shares"):
            yield Finding(
                check, FLAT_MANIFEST, "is missing, or lacks valid `weights`, `tokens` or `val_tokens`"
            )
        weights, tokens, val_tokens = {}, {}, 0
    else:
        # A trainer normalizes the weights, and a copy without its withheld lane may not have.
        if not math.isclose(total := sum(weights.values()), 1, abs_tol=1e-6):
            message = f"has weights that add up to {total:g}, not 1"
            yield Finding("mixture_shares", FLAT_MANIFEST, message, is_note=0 < total < 1)
    lanes = [name.removesuffix(".u32") for name in names if name.endswith(".u32")]
    for lane in weights:
        if lane not in lanes:
            yield Finding(
                "mixture_shares", FLAT_MANIFEST, f"weights {lane!r}, which has no .u32 file beside it"
            )
    for lane in lanes:
        try:
            size = (folder / (file := f"{lane}.u32")).stat().st_size
        except OSError as error:
            yield Finding("token_counts", file, f"cannot be read: {error.strerror}")
            continue
        if lane not in tokens:
            yield Finding(
                "token_counts", file, f"is not in the `tokens` of {FLAT_MANIFEST}", lane not in weights
            )
        elif size != 4 * tokens[lane]:
            yield Finding("token_counts", file, f"has {size:,} bytes, not {4 * tokens[lane]:,}")
        if lane in weights and size // 4 < val_tokens + 2:
            yield Finding("mixture_shares", file, "is shorter than its tail and one window")
        if f"{lane}.mask.u8" in names or f"{lane}.starts.u64" in names:
            yield from _check_masked(Files(folder), f"{lane}.mask.u8", f"{lane}.starts.u64", size // 4)


def _check_masked(files: Files, mask_file: str, starts_file: str, slots: int) -> Iterator[Finding]:
    for file in (mask_file, starts_file):
        try:
            files.add(file)
        except ShardmillError:
            yield Finding("mask_validity", file, "is missing or cannot be read")
            return
    mask, entries = np.frombuffer(files.buffer(mask_file), "u1"), files.buffer(starts_file)
    if len(mask) != slots:
        yield Finding("mask_validity", mask_file, f"has {len(mask):,} values for {slots:,} tokens")
    elif mask.max(initial=0) > 1:
        yield Finding("mask_validity", mask_file, f"is neither 0 nor 1 at token {mask.argmax():,}")
    elif not entries or len(entries) % 8:
        yield Finding("mask_validity", starts_file, "is empty, or not a whole number of entries")
    else:
        yield from _check_conversations(mask, np.frombuffer(entries, "<u8"), mask_file, starts_file)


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
