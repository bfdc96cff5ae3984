"""Compares a folder with its MANIFEST.sha256."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from pathlib import Path

from shardmill.base.digests import file_sha256
from shardmill.base.display import printable
from shardmill.base.errors import ShardmillError
from shardmill.base.workers import Workers
from shardmill.release.findings import Finding
from shardmill.release.manifest import MANIFEST_FILE, UNLISTED, files_in, read_manifest

WRONG_HASH = f"does not have the SHA-256 in {MANIFEST_FILE}"


class Hashing:
    """Starts the work at once, so that it runs beside the other checks. Linked files are read once."""

    def __init__(self, folder: Path, workers: Workers, known: Collection[str] = ()) -> None:
        """The listed hashes of the `known` files were taken from the bytes that they hold now."""
        self._present, self._listed = set(files_in(folder)), read_manifest(folder)
        statuses = {name: status for name in self._listed if (status := _file_status(f"{folder}/{name}"))}
        self._missing = self._listed.keys() - statuses.keys()
        by_inode, self._started = dict[tuple[int, int], Future[str]](), dict[str, Future[str]]()
        for name in sorted(statuses.keys() - known, key=lambda name: -statuses[name].st_size):
            if (inode := (statuses[name].st_dev, statuses[name].st_ino)) not in by_inode:
                by_inode[inode] = workers.submit(file_sha256, folder / name)
            self._started[name] = by_inode[inode]

    def findings(self) -> Iterator[Finding]:
        for name, listed in self._listed.items():
            try:
                if name in self._missing:
                    yield Finding("hash_integrity", name, "is missing")
                elif name in self._started and self._started[name].result() != listed:
                    yield Finding("hash_integrity", name, WRONG_HASH)
            except OSError as error:
                yield Finding("hash_integrity", name, f"cannot be read: {error.strerror}")
        for name in sorted(self._present - {*self._listed, *UNLISTED}):
            yield Finding("hash_integrity", printable(name), f"is not listed in {MANIFEST_FILE}")


def _file_status(path: str) -> os.stat_result | None:
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return status
    return None


def refuse_escapes(folder: Path) -> None:
    """A link may stay inside the folder, or lead to the blobs of the Hub client's cache.

    Hidden folders are searched too, since a manifest may name a path in one. Reading a pipe or a device
    might never end.
    """
    root = Path(os.path.realpath(folder))
    cache = root.parents[1] / "blobs" if root.parent.name == "snapshots" else root
    for parent, folders, files in os.walk(root):
        for path in (os.path.join(parent, name) for name in folders + files):
            with contextlib.suppress(OSError):  # whatever needs the file reports it
                mode, name = os.lstat(path).st_mode, path.removeprefix(f"{root}/")
                if stat.S_ISLNK(mode):
                    if not any(map(Path(os.path.realpath(path)).is_relative_to, (root, cache))):
                        raise ShardmillError(f"{name!r} is a link that leaves the release's folder.")
                    mode = os.stat(path).st_mode
                if stat.S_IFMT(mode) in (stat.S_IFIFO, stat.S_IFCHR, stat.S_IFBLK):
                    raise ShardmillError(f"{name!r} is a pipe or a device, which no release holds.")
