"""Checks whatever a user names: a release, a set's folder, or a layout's data files with no index."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.base.models import NewerFormat
from shardmill.base.workers import Workers
from shardmill.checks.hashes import refuse_escapes
from shardmill.checks.release import check_release
from shardmill.checks.unindexed import check_unindexed
from shardmill.release.findings import Finding, Verdict
from shardmill.release.index import INDEX_FILE, locate_release
from shardmill.release.manifest import CARD_FILE, MANIFEST_FILE, read_manifest
from shardmill.shard_formats.release import LARGEST_JSON


@dataclass(frozen=True)
class Verified:
    root: Path
    verdict: Verdict
    skipped: dict[str, str] = field(default_factory=dict)  # checks that did not run, and why
    partial: dict[str, str] = field(default_factory=dict)  # checks that ran, and what they left out


def _listing_root(folder: Path) -> Path:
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


def check_folder(folder: Path, workers: Workers) -> Verified:
    """A set's folder stands for its whole release, since the manifest and some checks span the sets."""
    folder = Path(os.path.realpath(folder))
    try:
        if os.path.lexists(folder / INDEX_FILE):
            refuse_escapes(folder)  # before the index is read, since it could be such a link
        release = locate_release(folder)
        root = release.root if release else _listing_root(folder)
        for name in (LOCK_FILE, CARD_FILE):
            if os.path.isfile(root / name) and (root / name).stat().st_size > LARGEST_JSON:
                raise ShardmillError(f"{name} is damaged: it has more than {LARGEST_JSON:,} bytes.")
        if os.path.lexists(root / INDEX_FILE) or os.path.lexists(root / LOCK_FILE):
            verdict, faults = check_release(root, workers), _check_lock(root)
            findings = {name: [*found, *faults] for name, found in verdict.findings.items()}
            return Verified(root, Verdict(verdict.digest, findings))
        return Verified(root, *check_unindexed(root, workers))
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
