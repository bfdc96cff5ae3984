"""Checks a folder that has a layout's data files but no index, as far as those files allow."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardmill.base.display import printable
from shardmill.base.errors import ShardmillError
from shardmill.base.workers import Workers, in_order
from shardmill.checks.hashes import Hashing, refuse_escapes
from shardmill.layouts.flat.checks import read_manifest
from shardmill.layouts.flat.files import check_of
from shardmill.layouts.shards import Unreadable, read_file
from shardmill.release.findings import Finding, Verdict
from shardmill.release.manifest import files_in, release_digest
from shardmill.shard_formats import flat, packed, rows
from shardmill.shard_formats.release import INDEX_FILE, MANIFEST_FILE

STARTS_READ, SLOTS_READ = 1 << 16, 1 << 21  # at a time
# A shard's rows, their width, and for each rule that a row breaks, its check and a message.
Inspected = tuple[int, int, list[tuple[str, str]]]


def check_unindexed(root: Path, workers: Workers) -> tuple[Verdict, dict[str, str], dict[str, str]]:
    """Also gives the checks that did not run, with the reason, and those that ran, with what they left out."""
    refuse_escapes(root)
    hashing = Hashing(root, workers) if os.path.lexists(root / MANIFEST_FILE) else None
    folders: dict[str, list[str]] = {}
    for path in files_in(root):
        parent, _, name = path.rpartition("/")
        folders.setdefault(parent, []).append(name)
    # A release below this folder would pass on a fraction of its checks.
    if inner := [parent for parent, names in folders.items() if parent and INDEX_FILE in names]:
        inner.sort(key=lambda parent: "/." in f"/{parent}")  # kept releases are in hidden folders
        raise ShardmillError(f"{root} is not a release, but holds one. Verify {root / inner[0]}.")
    findings, layouts, masked = list[Finding](), set[str](), False
    for parent, names in folders.items():
        for layout, found in _check_sets(root / parent, names, not parent, workers):
            findings += (
                replace(f, file=printable(f"{parent}/{f.file}" if parent else f.file)) for f in found
            )
            layouts.add(layout)
            masked |= layout == "packed" or any(name.endswith((".mask.u8", ".starts.u64")) for name in names)
    if not layouts:
        raise ShardmillError(
            f"{root} is not a release: it has no {INDEX_FILE}, and no *.u32, shard-*.npz or train_*.npy."
        )
    findings += hashing.findings() if hashing else ()
    skipped = {
        "exclusions": "without an index, the documents and the rules for them are unknown",
        "source_fidelity": "without an index, the sources are unknown",
    }
    partial = {"token_counts": "ids against the vocabulary, and the lanes' accounts"}
    if layouts != {"flat"}:
        partial["token_counts"] += "; a missing last shard shows only in a manifest of hashes"
    if "flat" in layouts:
        partial["mixture_shares"] = "the shares that were asked for"
    else:
        skipped["mixture_shares"] = "without an index, each token's lane is unknown"
    if masked:
        partial["mask_validity"] = "that no role header is trained"
    else:
        skipped["mask_validity"] = "there are no masks, and without an index the id of padding is unknown"
    if hashing:
        partial["hash_integrity"] = "the shards' fingerprints"
    else:
        skipped["hash_integrity"] = f"there is no {MANIFEST_FILE}"
    return Verdict(release_digest(root) if hashing else "", {"": findings}), skipped, partial


def _check_sets(
    folder: Path, names: list[str], is_root: bool, workers: Workers
) -> Iterator[tuple[str, Iterator[Finding]]]:
    """Each layout that has files in the folder, and its findings."""
    found = False
    for layout, pattern, inspect in [
        ("packed", packed.NAME, _inspect_packed),
        ("rows", rows.NAME, _inspect_rows),
    ]:
        if shards := list(filter(None, map(pattern.fullmatch, names))):
            found = True
            yield layout, _check_shards(folder, shards, inspect, workers)
    # At the root, a manifest alone is a `flat` set whose lanes are gone.
    if flat.id_bytes_in(names) or (is_root and not found and flat.MANIFEST in names):
        yield "flat", _check_flat(folder, names)


def _check_shards(
    folder: Path, shards: list[re.Match[str]], inspect: Callable[[memoryview], Inspected], workers: Workers
) -> Iterator[Finding]:
    if all(match[1] == "val" for match in shards):
        yield Finding("token_counts", shards[0][0], "has no training shard beside it")
    numbers, widths = {(match[1], int(match[2])) for match in shards}, dict[str, int]()
    inspected = in_order(workers, _inspect, ((folder, match[0], inspect) for match in shards))
    for match, (count, width, faults) in zip(shards, inspected, strict=True):
        if int(match[2]) and (match[1], int(match[2]) - 1) not in numbers:
            yield Finding("token_counts", match[0], "follows a shard that is missing")
        yield from (Finding(check, match[0], fault) for check, fault in faults)
        if width:
            widths[match[0]] = width
            if not count:
                yield Finding("token_counts", match[0], "has no rows")
    for usual, _ in Counter(widths.values()).most_common(1):
        for name, width in widths.items():
            if width != usual:
                yield Finding("token_counts", name, f"has rows of {width:,}, where others have {usual:,}")


def _inspect(folder: Path, name: str, inspect: Callable[[memoryview], Inspected]) -> Inspected:
    try:
        return read_file(folder, name, inspect)
    except Unreadable as error:
        return 0, 0, [(check, error.cause) for check in ("token_counts", "mask_validity")]


def _inspect_rows(file: memoryview) -> Inspected:
    """No rule applies to the ids, since only an index says which are PAD and MASK."""
    count, width = rows.decode(file).shape
    return count, width, []


def _inspect_packed(file: memoryview) -> Inspected:
    found: dict[str, tuple[str, str]] = {}
    with packed.opened(file) as arrays:
        count, width = arrays[0].header.shape
        for first in range(0, count, step := max(1, SLOTS_READ // width)):
            ids, mask = (array.rows(min(step, count - first)) for array in arrays)
            for check, fault, where in [
                ("token_counts", "has a negative id", ids.min(axis=1) < 0),
                ("mask_validity", "has a mask value that is neither 0 nor 1", mask.max(axis=1) > 1),
                ("mask_validity", "has no trained target", ~mask[:, 1:].any(axis=1)),
            ]:
                if where.any():
                    found.setdefault(fault, (check, f"{fault} in row {first + where.argmax():,}"))
    return count, width, list(found.values())


def _check_flat(folder: Path, names: list[str]) -> Iterator[Finding]:
    manifest, faults = read_manifest(folder, flat.MANIFEST)
    yield from faults
    # A trainer normalizes the weights, and a copy without its withheld lane may not have.
    if not faults and not math.isclose(total := sum(manifest.weights.values()), 1, abs_tol=1e-6):
        message = f"has weights that add up to {total:g}, not 1"
        yield Finding("mixture_shares", flat.MANIFEST, message, is_note=0 < total < 1)
    id_bytes = flat.id_bytes_in(names) or 4
    suffix = flat.file_names("", False, id_bytes)["ids"]
    lanes = [name.removesuffix(suffix) for name in names if name.endswith(suffix)]
    for lane in manifest.weights:
        if lane not in lanes:
            yield Finding(
                "mixture_shares", flat.MANIFEST, f"weights {lane!r}, which has no {suffix} file beside it"
            )
    for lane in lanes:
        files = flat.files_among(names, lane, id_bytes)
        try:
            file, size = files["ids"], read_file(folder, files["ids"], len)
            if lane not in manifest.tokens:
                message = f"is not in the `tokens` of {flat.MANIFEST}"
                yield Finding("token_counts", file, message, is_note=lane not in manifest.weights)
            elif size != (wanted := id_bytes * manifest.tokens[lane]):
                yield Finding("token_counts", file, f"has {size:,} bytes, not {wanted:,}")
            if (
                lane in manifest.weights
                and size // id_bytes < manifest.tails.get(lane, manifest.val_tokens) + 2
            ):
                yield Finding("mixture_shares", file, "is shorter than its tail and one window")
            if "mask" in files:
                _require_conversations(folder, files, size // id_bytes)
        except Unreadable as error:
            role = next(role for role, name in files.items() if name == error.file)
            yield Finding(check_of(role), error.file, error.cause)


def _require_conversations(folder: Path, files: dict[str, str], slots: int) -> None:
    mask, entries = (read_file(folder, files[role], np.asarray) for role in ("mask", "starts"))
    if len(mask) != slots:
        raise Unreadable(files["mask"], f"has {len(mask):,} values for {slots:,} tokens")
    if mask.max(initial=0) > 1:
        raise Unreadable(files["mask"], f"is neither 0 nor 1 at token {mask.argmax():,}")
    if not len(entries) or len(entries) % 8:
        raise Unreadable(files["starts"], "is empty, or not a whole number of entries")
    if (starts := entries.view("<u8"))[0]:
        raise Unreadable(files["starts"], "does not begin with 0")
    for first in range(0, len(starts), STARTS_READ):
        own, after = starts[first : first + STARTS_READ], first + STARTS_READ
        stop = int(starts[after]) if after < len(starts) else slots
        if (wrong := (own >= np.append(own[1:], np.uint64(stop))) | (own >= slots)).any():
            raise Unreadable(files["starts"], f"is out of order or range at entry {first + wrong.argmax():,}")
        own = own.astype(np.int64)
        for fault, where in [
            ("trains the first token of", mask[own] != 0),
            ("trains nothing in", np.maximum.reduceat(mask[:stop], own) == 0),
        ]:
            if where.any():
                raise Unreadable(files["mask"], f"{fault} the conversation at token {own[where][0]:,}")
