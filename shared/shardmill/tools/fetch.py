"""Downloads a published release. The folder appears, or changes, only when every check has passed."""

import os
import posixpath
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shardmill.base.disk import flush, link_or_copy, locked, recover_folder, replace_folder, scratch_name
from shardmill.base.errors import ShardmillError
from shardmill.base.models import NewerFormat
from shardmill.base.progress import Progress
from shardmill.building.context import Settings
from shardmill.hub.client import Entry, Repo
from shardmill.reader.url_log import choose_release
from shardmill.recipe.publish import is_url, shown_url
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.manifest import (
    CARD_FILE,
    MANIFEST_FILE,
    UNLISTED,
    files_in,
    parse_manifest,
    read_manifest,
)
from shardmill.release.public import lanes_of
from shardmill.tools.publish.bucket import Bucket, Superseded
from shardmill.tools.publish.destination import is_full
from shardmill.tools.publish.gate import refuse_failures
from shardmill.tools.publish.log import commit_of, destination_name, digest_at
from shardmill.tools.publish.receipts import ReceiptFile
from shardmill.tools.storage import in_threads


@dataclass(frozen=True)
class Fetched:
    folder: Path
    commit: str  # from a URL, the release's digest
    downloaded: int  # files
    reused: int
    bytes: int


class Remote(NamedTuple):
    """A release where it was published."""

    commit: str
    entries: list[Entry]
    download: Callable[[Entry, Path], None]  # and verify
    newest: Callable[[], str | None]  # the digest of the destination's newest release


def fetch(
    name: str, folder: Path | None = None, revision: str | None = None, progress: Progress | None = None
) -> Fetched:
    """`name` is a Hub repo or a URL."""
    name, progress = destination_name(name), progress or Progress()
    folder = (folder or Path(posixpath.basename(shown_url(name) if is_url(name) else name))).resolve()
    if Path.cwd().is_relative_to(folder):
        raise ShardmillError(
            "A fetch replaces its folder, so name one that is not the working folder or above it."
        )
    try:
        with locked(folder.with_name(f".{folder.name}.busy")):
            recover_folder(folder)
            _refuse_strangers(folder)
            find = partial(_in_bucket, Bucket(name)) if is_url(name) else partial(_on_hub, Repo(name))
            try:
                done = _replace(remote := find(revision), folder, progress)
            except Superseded:
                progress.say("A new release was published meanwhile. Starting again.")
                done = _replace(remote := find(revision), folder, progress)
            if "out" in (folder.parent.name, folder.parent.parent.name):  # where a workspace keeps a release
                ReceiptFile.beside(folder, name).write(seen=[remote.newest()])
            return done
    except OSError as error:
        raise ShardmillError(f"{folder.name} cannot be written: {error.strerror}.") from None


def _refuse_strangers(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ShardmillError(f"{folder.name} is a file. Name a folder.")
    known = {*read_manifest(folder), *UNLISTED} if (folder / INDEX_FILE).exists() else set()
    hidden = [name for name in (".git", ".cache") if (folder / name).exists()]
    if strangers := [name for name in files_in(folder) + hidden if name not in known]:
        raise ShardmillError(
            f"A fetch replaces {folder.name}, where {strangers[0]} is not part of a release. Move it, or name "
            "another folder."
        )


def _refuse_losses(folder: Path, new: Index) -> None:
    """A fetch replaces only what another fetch could bring back."""
    try:
        old = Index.read(folder / INDEX_FILE)
    except NewerFormat:
        raise
    except ShardmillError:  # there is none, or the fetch repairs it
        return
    if old.name != new.name:
        held = f"a release of the recipe `{old.name}`, and this is one of `{new.name}`"
    elif is_full(old) and not is_full(new):
        held = "a full release, and this is a sample or a rehearsal"
    elif withheld := [name for name, lane in lanes_of(old) if lane.withheld and not lane.absent]:
        held = f"the withheld lane `{withheld[0]}`, which no published copy has"
    else:
        return
    raise ShardmillError(f"{folder.name} holds {held}. Name another folder, or move that one away.")


def _on_hub(repo: Repo, revision: str | None) -> Remote:
    """Files that are not the release's are left there."""
    commit = commit_of(repo, revision)
    tree = repo.with_retries(lambda: repo.tree(commit))
    if absent := {MANIFEST_FILE, INDEX_FILE} - tree.keys():
        raise ShardmillError(f"`{repo.name}` holds no Shardmill release: it has no {max(absent)}.")
    listed = parse_manifest(repo.read(commit, tree[MANIFEST_FILE]))
    for path, sha256 in listed.items():
        if path not in tree or (tree[path].lfs and tree[path].hash != sha256):
            fault = "does not have the SHA-256 in" if path in tree else "is missing, though listed in"
            raise ShardmillError(
                f"{path} in `{repo.name}` {fault} {MANIFEST_FILE}. Try an earlier --revision."
            )
    entries = [tree[path] for path in sorted({*listed, MANIFEST_FILE, CARD_FILE} & tree.keys())]

    def newest() -> str | None:
        head = repo.with_retries(repo.commit) if revision else commit
        return digest_at(repo, head, tree if head == commit else repo.with_retries(lambda: repo.tree(head)))

    return Remote(commit, entries, lambda entry, target: repo.download(commit, entry, target), newest)


def _in_bucket(bucket: Bucket, revision: str | None) -> Remote:
    releases = bucket.releases()
    release = releases[choose_release(bucket.name, [each.release for each in releases], revision)]
    files = bucket.files(release)
    return Remote(
        release.release,
        [Entry(path, file.size, file.sha256, True) for path, file in files.items()],
        lambda entry, target: bucket.obtain(release, entry.path, files[entry.path], target),
        lambda: releases[0].release,
    )


def _replace(remote: Remote, folder: Path, progress: Progress) -> Fetched:
    entries = remote.entries
    staged, firsts = scratch_name(folder), {entry.hash: entry for entry in reversed(entries)}

    def obtain(entry: Entry) -> bool:
        """Says whether the file had to be downloaded."""
        if (old := folder / entry.path).is_file() and old.stat().st_size == entry.size:
            with old.open("rb") as file:
                if entry.is_in(file):
                    link_or_copy(old, staged / entry.path)
                    return False
        remote.download(entry, staged / entry.path)
        return True

    try:
        # The index comes first, since it says whether the folder may be replaced.
        index = next(entry for entry in entries if entry.path == INDEX_FILE)
        ordered = [index, *(entry for entry in firsts.values() if entry.hash != index.hash)]
        firsts[index.hash], new = index, [obtain(index)]
        _refuse_losses(folder, Index.read(staged / INDEX_FILE))
        new += in_threads(obtain, ordered[1:], progress, "Fetching")
        for entry in entries:
            if entry is not firsts[entry.hash]:
                link_or_copy(staged / firsts[entry.hash].path, staged / entry.path)
        progress.stage("Checking")
        refuse_failures(staged, Settings(), f"{os.path.relpath(folder)} was left as it was.")
        flush(staged / entry.path for entry in entries)
        replace_folder(staged, folder)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    sizes = [entry.size for entry, downloaded in zip(ordered, new, strict=True) if downloaded]
    return Fetched(folder, remote.commit, len(sizes), len(entries) - len(sizes), sum(sizes))
