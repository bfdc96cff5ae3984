"""Frees what no existing release needs, in the store and among the kept releases. Links are never followed."""

import errno
import itertools
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.base.digests import digest
from shardmill.base.disk import PARTIAL, locked
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.base.models import NewerFormat
from shardmill.base.store import MEMOS, Store
from shardmill.building.context import Workspace
from shardmill.building.kept import (
    History,
    history_folder,
    recover_history,
    releases_with_history,
    save,
    unlisted,
)
from shardmill.building.state import GC_ROOTS_FILE, GcRoots, current_check, record_check
from shardmill.hub.client import Entry
from shardmill.lanes.job import SHARED_DIGITS
from shardmill.release.index import INDEX_FILE, Index

KINDS = ("pieces", "blobs", "notes", "downloads", "work folders", "kept releases", "leftovers")
_HUB = "downloads/hub"  # copies of upstream files, by their hashes; the other downloads are loaders' caches


class _Packed(NamedTuple):
    kind: str
    name: str
    size: int


@dataclass
class Amount:
    count: int = 0
    bytes: int = 0


@dataclass
class Collection:
    releases: list[str] = field(default_factory=list)  # those whose needs were kept
    freed: dict[str, Amount] = field(default_factory=lambda: {kind: Amount() for kind in KINDS})
    kept: dict[str, Amount] = field(default_factory=lambda: {kind: Amount() for kind in KINDS})


def collect(
    workspace: Workspace,
    dry_run: bool = False,
    waiting: Callable[[], None] = lambda: None,
    keep: int | None = None,
) -> Collection:
    """`keep` lowers the number of whole releases that each recipe has. It needs no free room on the disk."""
    collection, store = Collection(), workspace.store
    if not store.root.is_dir() and not releases_with_history(workspace.folder):
        return collection
    try:
        with locked(workspace.store_lock, waiting=waiting, keep_file=True):
            live = _Live(workspace)
            collection.releases = live.releases
            histories = {
                release: _trimmed(release, keep) for release in releases_with_history(workspace.folder)
            }
            # Everything is checked before anything goes, so a refusal leaves the store whole.
            dead: list[Path | _Packed] = []
            sizes = {True: _Sizes(), False: _Sizes()}
            for kind, entry, needed in itertools.chain(_checked(store, live), _beside_releases(histories)):
                amount = (collection.kept if needed else collection.freed)[kind]
                amount.count += 1
                amount.bytes += entry.size if isinstance(entry, _Packed) else sizes[needed].of(entry)
                dead += [] if needed else [entry]
            if not dry_run:
                _delete(dead, store, live, histories)
    except OSError as error:
        name = Path(error.filename or "").name
        raise ShardmillError(f"The store's {name} cannot be read or removed: {error.strerror}.") from None
    return collection


def _delete(dead: list[Path | _Packed], store: Store, live: "_Live", histories: dict[Path, History]) -> None:
    """Files go first, which makes room for what must be written again."""
    checks = {work: current_check(work, release) for work, release in live.work.items()}
    for path in (entry for entry in dead if isinstance(entry, Path)):
        shutil.rmtree(path) if _is_folder(path) else path.unlink(missing_ok=True)
    try:
        for release, history in histories.items():
            if history != History.of(release):
                recover_history(release)
                save(release, history)
        # A file that loses a link looks touched.
        for work, check in checks.items():
            if check and not current_check(work, live.work[work]):
                record_check(work, live.work[work], check.inputs, check.verdict)
        if _is_folder(store.root / "packs"):
            store.packs.repack({f"{entry.kind}/{entry.name}" for entry in dead if isinstance(entry, _Packed)})
    except OSError as error:  # what could not be written on a full disk is put right by the next `gc`
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise


def _trimmed(release: Path, keep: int | None) -> History:
    history = History.of(release)
    if _existing(release) is None:
        return history.only([])
    return history.trimmed(keep) if keep else history


def _existing(release: Path) -> Path | None:
    """A build that died in mid-swap left the release under another name, and the next one restores it."""
    return next((f for f in (release, release.with_name(f".{release.name}.previous")) if f.is_dir()), None)


def _beside_releases(histories: dict[Path, History]) -> Iterator[tuple[str, Path, bool]]:
    for release, history in histories.items():
        kept = (history_folder(release) / digest for digest in history.kept)
        yield from (("kept releases", path, True) for path in kept if _is_folder(path))
        yield from (("kept releases", path, False) for path in unlisted(release, history))
        yield from (("leftovers", path, False) for path in release.parent.glob(f".{release.name}.*{PARTIAL}"))


class _Live:
    """What the releases that still exist were made from."""

    def __init__(self, workspace: Workspace) -> None:
        self.releases: list[str] = []
        self.work: dict[Path, Path] = {}  # each one's release
        self.pieces: set[str] = set()
        self.keys: set[str] = set()  # of input pieces, upstream files and held-out texts
        self.origins: set[str] = set()
        self._cuts: set[str] = set()  # a digest of each file's list of pieces
        self._knows_cuts = True
        self._store = workspace.store
        for work in sorted((self._store.root / "releases").glob("*")):
            try:
                self._add(workspace, work)
            except NewerFormat:
                raise
            except ShardmillError as error:
                raise ShardmillError(
                    f"{error} So nothing was freed: what `{work.name.rpartition('-')[0]}` needs is unknown. "
                    "Build it with --recheck, or remove its release."
                ) from None

    def _add(self, workspace: Workspace, work: Path) -> None:
        if not (work / GC_ROOTS_FILE).exists():
            return
        roots = GcRoots.read(work / GC_ROOTS_FILE)
        release = Path(os.path.normpath(workspace.home / roots.release))
        if (folder := _existing(release)) is None:
            return
        index, lock = Index.read(folder / INDEX_FILE), Lock.read(work / LOCK_FILE)
        self.releases.append(os.path.relpath(release, workspace.folder))
        self.work[work] = release
        self.pieces.update(roots.pieces)
        self.keys.update(lock.held_out.values())
        self.origins.update(entry.origin for entry in index.sources.values())
        self.origins.update(entry.origin for entry in index.held_out.values())
        for _, file in lock.files.values():
            self.keys.update(piece.digest for piece in file.pieces)
            self.keys.update(filter(None, [file.version]))
        self._knows_cuts &= roots.cuts is not None
        self._cuts.update(digest(self._store.memo(key)) for key in roots.cuts or ())

    def needs(self, memo: Any) -> bool:
        """A memo's key is a digest of what it answers, so only its value can tell whose it is."""
        if memo is None or not self.releases:
            return False
        match memo:
            case [{"blob": _}, *_]:  # a file's pieces
                return digest(memo) in self._cuts or not self._knows_cuts
            # A piece's digest, or the blob of an archive's members or of a held-out text's hashes.
            case [int(), str(key)] | [str(key), _, _] if len(key) == len(digest()):
                return key in self.keys
            case [list(files), list(), dict()]:  # a Hub repo's files at one commit
                return all(Entry(*file).hash in self.keys for file in files)
        return True  # the others are small


def _checked(store: Store, live: _Live) -> Iterator[tuple[str, Path | _Packed, bool]]:
    """Each entry's kind, and whether it is needed.

    Memos come first, since they name the blobs to keep.
    """
    blobs = set[str | None](live.keys)
    for path in _stored(store, MEMOS):
        memo = store.memo(path.name) if isinstance(path, _Packed) or path.is_file() else None
        if (needed := live.needs(memo)) and isinstance(memo, list):
            blobs.update(piece.get("blob") for piece in memo if isinstance(piece, dict))
        yield "notes", path, needed
    for kind, names in (("blobs", blobs), ("pieces", live.pieces)):
        yield from ((kind, path, path.name in names) for path in _stored(store, kind))
    # What the filters measured is shared by all thresholds, under the first digits of a piece's key.
    owners = live.pieces | {key[:SHARED_DIGITS] for key in live.pieces}
    for kind in ("samples", "derived", "plans"):
        for path in _stored(store, kind):
            yield "notes", path, path.name.partition(".")[0] in owners
    loaders = {origin.replace(":", ".") for origin in live.origins}
    for path in _entries(store.root / "downloads", 1):
        if path == store.root / _HUB:
            yield from (("downloads", copy, copy.name in live.keys) for copy in _entries(path, 1))
        else:
            yield "downloads", path, path.name in loaders
    yield from (("work folders", path, path in live.work) for path in _entries(store.root / "releases", 1))
    yield from (
        ("leftovers", path, False) for path in _leftovers(store.root, {*live.work, store.root / _HUB})
    )


def _stored(store: Store, kind: str) -> Iterator[Path | _Packed]:
    yield from _entries(store.root / kind, 2)
    if _is_folder(store.root / "packs"):
        yield from (_Packed(kind, *entry) for entry in store.packed(kind).items())


def _entries(folder: Path, depth: int) -> Iterator[Path]:
    for path in sorted(folder.iterdir()) if _is_folder(folder) else ():
        if not _is_leftover(path.name):
            yield from _entries(path, depth - 1) if depth > 1 else [path]


def _leftovers(root: Path, entered: set[Path]) -> Iterator[Path]:
    for parent, folders, names in os.walk(root):
        yield from (Path(parent, name) for name in folders + names if _is_leftover(name))
        # A loader's cache is its own business, and a dead work folder goes whole.
        closed = Path(parent) in (root / "downloads", root / "releases")
        folders[:] = [
            n for n in folders if not _is_leftover(n) and (not closed or Path(parent, n) in entered)
        ]


def _is_leftover(name: str) -> bool:
    return name.startswith(".") and name.endswith(PARTIAL)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


class _Sizes:
    """Counts a file once all its links have been met, since removing only some of them frees nothing."""

    def __init__(self) -> None:
        self._links: Counter[tuple[int, int]] = Counter()

    def of(self, path: Path) -> int:
        if _is_folder(path):
            return sum(map(self.of, path.iterdir()))
        status = path.lstat()
        if status.st_nlink == 1:
            return status.st_size
        self._links[inode := (status.st_dev, status.st_ino)] += 1
        return status.st_size if self._links[inode] == status.st_nlink else 0
