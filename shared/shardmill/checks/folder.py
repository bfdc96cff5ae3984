"""Checks whatever a user names: a release, a set's folder, or a layout's data files with no index."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardmill.base.display import printable
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.base.models import NewerFormat
from shardmill.base.workers import Workers
from shardmill.checks.hashes import Hashing, refuse_escapes
from shardmill.checks.release import check_release
from shardmill.layouts import LAYOUTS
from shardmill.reader.opening import layouts_in
from shardmill.release.findings import Finding, Verdict
from shardmill.release.index import INDEX_FILE, locate_release
from shardmill.release.manifest import CARD_FILE, MANIFEST_FILE, files_in, read_manifest, release_digest
from shardmill.shard_formats import flat
from shardmill.shard_formats.release import LARGEST_JSON


@dataclass(frozen=True)
class Verified:
    root: Path
    verdict: Verdict
    skipped: dict[str, str] = field(default_factory=dict)  # checks that did not run, and why
    partial: dict[str, str] = field(default_factory=dict)  # checks that ran, and what they left out


def original_root(folder: Path) -> Path:
    """The folder above whose MANIFEST.sha256 lists files of `folder`, or else `folder`."""
    root = next(
        (above for above in (folder, *folder.parents) if os.path.isfile(above / MANIFEST_FILE)), folder
    )
    if root == folder:
        return folder
    try:
        listed = read_manifest(root)
    except ShardmillError as error:
        raise ShardmillError(f"In {root}: {error}") from None
    prefix = f"{folder.relative_to(root).as_posix()}/"
    return root if any(name.startswith(prefix) for name in listed) else folder


def check_original(root: Path, workers: Workers) -> Verified:
    refuse_escapes(root)
    hashing = Hashing(root, workers) if os.path.lexists(root / MANIFEST_FILE) else None
    folders: dict[str, list[str]] = {}
    for path in files_in(root):
        parent, _, name = path.rpartition("/")
        folders.setdefault(parent, []).append(name)
    # Checked as an original, a release below this folder would pass on a fraction of its checks.
    if inner := [parent for parent, names in folders.items() if parent and INDEX_FILE in names]:
        inner.sort(key=lambda parent: "/." in f"/{parent}")  # kept releases are in hidden folders
        raise ShardmillError(f"{root} is not a release, but holds one. Verify {root / inner[0]}.")
    sets = [(parent, layout) for parent, names in folders.items() for layout in _layouts(parent, names)]
    if not sets:
        raise ShardmillError(
            f"{root} is not a release: it has no {INDEX_FILE}, and no *.u32, shard-*.npz or train_*.npy."
        )
    findings = [
        f for parent, layout in sets for f in _check_set(root, parent, folders[parent], layout, workers)
    ]
    findings += hashing.findings() if hashing else ()
    by_trainer = {LAYOUTS[layout].mixed_by_trainer for _, layout in sets}
    masked = any(
        LAYOUTS[layout].has_masks and not LAYOUTS[layout].mixed_by_trainer for _, layout in sets
    ) or any(name.endswith((".mask.u8", ".starts.u64")) for names in folders.values() for name in names)
    skipped = {
        "exclusions": "without an index, the documents and the rules for them are unknown",
        "source_fidelity": "without an index, the sources are unknown",
    }
    partial = {"token_counts": "ids against the vocabulary, and the lanes' accounts"}
    if False in by_trainer:
        partial["token_counts"] += "; a missing last shard shows only in a manifest of hashes"
    if True not in by_trainer:
        skipped["mixture_shares"] = "without an index, each token's lane is unknown"
    else:
        partial["mixture_shares"] = "the shares that were asked for"
    if masked:
        partial["mask_validity"] = "that no role header is trained"
    else:
        skipped["mask_validity"] = "there are no masks, and without an index the id of padding is unknown"
    if hashing:
        partial["hash_integrity"] = "the shards' fingerprints"
    else:
        skipped["hash_integrity"] = f"there is no {MANIFEST_FILE}"
    return Verified(root, Verdict(release_digest(root) if hashing else "", {"": findings}), skipped, partial)


def _layouts(parent: str, names: list[str]) -> list[str]:
    """At the root, a manifest alone is a `flat` set whose lanes are gone."""
    return layouts_in(names) or (["flat"] if not parent and flat.MANIFEST in names else [])


def _check_set(root: Path, parent: str, names: list[str], layout: str, workers: Workers) -> Iterator[Finding]:
    folder = root / parent
    for found in LAYOUTS[layout].check_unindexed(folder, names, workers):
        yield replace(found, file=printable(f"{parent}/{found.file}" if parent else found.file))


def check_folder(folder: Path, workers: Workers) -> Verified:
    """A set's folder stands for its whole release, since the manifest and some checks span the sets."""
    folder = Path(os.path.realpath(folder))
    try:
        if os.path.lexists(folder / INDEX_FILE):
            refuse_escapes(folder)  # before the index is read, since it could be such a link
        release = locate_release(folder)
        root = release.root if release else original_root(folder)
        for name in (LOCK_FILE, CARD_FILE):
            if os.path.isfile(root / name) and (root / name).stat().st_size > LARGEST_JSON:
                raise ShardmillError(f"{name} is damaged: it has more than {LARGEST_JSON:,} bytes.")
        if os.path.lexists(root / INDEX_FILE) or os.path.lexists(root / LOCK_FILE):
            verdict, faults = check_release(root, workers), _check_lock(root)
            findings = {name: [*found, *faults] for name, found in verdict.findings.items()}
            return Verified(root, Verdict(verdict.digest, findings))
        return check_original(root, workers)
    except OSError as error:
        raise ShardmillError(f"{error.filename or folder} cannot be read: {error.strerror}.") from None


def _check_lock(root: Path) -> list[Finding]:
    try:
        Lock.read(root / LOCK_FILE)
    except NewerFormat:
        raise
    except ShardmillError as error:
        return [
            Finding("hash_integrity", LOCK_FILE, str(error).removeprefix(f"{LOCK_FILE} ").removesuffix("."))
        ]
    return []
