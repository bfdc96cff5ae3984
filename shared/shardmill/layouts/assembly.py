"""Lays out a release in a new folder: data files are linked, and the rest is made from the index."""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from shardmill.base.digests import file_sha256
from shardmill.base.disk import link_or_copy
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.layouts import layout_of
from shardmill.layouts.card import card, is_unedited
from shardmill.migrate.release import has_unhashed_card
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.manifest import CARD_FILE, MANIFEST_FILE, UNLISTED, manifest_bytes, read_manifest
from shardmill.release.public import is_public_recipe, lanes_of, public_index, public_lock
from shardmill.release.recipe import RECIPE_FILE, ResolvedRecipe


class DataFile(NamedTuple):
    path: Path
    sha256: str


def add_files(
    folder: Path, files: Sequence[tuple[str, DataFile | bytes]], present: Collection[str] = ()
) -> dict[str, str]:
    """Links or writes them beside those that are `present`. Returns their hashes."""
    names = Counter([*(name for name, _ in files), *present, *UNLISTED])
    folders = map(PurePosixPath, {name.rpartition("/")[0] for name in names})
    names.update({str(each) for folder in folders for each in (folder, *folder.parents)})
    if clash := [name for name, count in names.items() if count > 1]:
        raise ShardmillError(
            f"Two files of the release would both be {min(clash)}. Choose another `copy_to` or `folder`."
        )
    hashes = {}
    for name, content in files:
        if isinstance(content, DataFile):
            link_or_copy(content.path, folder / name)
            hashes[name] = content.sha256
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
            hashes[name] = hashlib.sha256(content).hexdigest()
    return hashes


def finish(folder: Path, index: Index, lock: Lock, hashes: dict[str, str]) -> None:
    """Adds what describes the files: the index, the layouts' manifests, the card, and the list of all hashes."""
    made = [(INDEX_FILE, index.to_json())]
    for record in index.sets.values():
        made += layout_of(record).manifests(index, record, lock).items()
    _seal(folder, hashes | add_files(folder, made, hashes), card(index).encode())


def assemble_public(release: Path, folder: Path) -> None:
    """Lays out the copy of `release` that may leave the machine. It must be checked in its turn.

    Another version may have built it, so only the files that speak of something private are made again.
    """
    index, listed = Index.read(release / INDEX_FILE), read_manifest(release)
    lock = Lock.read(release / LOCK_FILE)
    text = (release / CARD_FILE).read_bytes() if (release / CARD_FILE).is_file() else b""
    if not text or is_card_edited(release):
        raise _altered(CARD_FILE)
    shown, shown_lock, made = public_index(index, lock), public_lock(index, lock), dict[str, bytes]()
    if shown_lock != lock:
        made[LOCK_FILE] = shown_lock.to_json()
    if shown != index:
        made[INDEX_FILE], text = shown.to_json(), card(shown).encode()
        for record in shown.sets.values():
            manifests = layout_of(record).manifests(shown, record, shown_lock)
            before = layout_of(record).manifests(index, index.sets[record.name], lock)
            made |= {name: data for name, data in manifests.items() if data != before.get(name)}
    for name in made:  # making it again would hide any damage to it
        if not (release / name).is_file() or file_sha256(release / name) != listed.get(name):
            raise _altered(name)
    private = (_files(index) - _files(shown)) | {held.file for held in index.held_out.values()}
    if not is_public_recipe(ResolvedRecipe.in_release(release), index):
        private.add(RECIPE_FILE)
    kept = {name: DataFile(release / name, sha) for name, sha in listed.items() if name not in private}
    files: dict[str, DataFile | bytes] = {**kept, **made}
    _seal(folder, add_files(folder, list(files.items())), text)


def is_card_edited(release: Path) -> bool:
    return not is_unedited((release / CARD_FILE).read_bytes()) and not has_unhashed_card(release / INDEX_FILE)


def _altered(name: str) -> ShardmillError:
    return ShardmillError(f"{name} was altered after the build. Build again, then publish.")


def _seal(folder: Path, hashes: dict[str, str], text: bytes) -> None:
    (folder / CARD_FILE).write_bytes(text)
    (folder / MANIFEST_FILE).write_bytes(manifest_bytes(hashes))


def _files(index: Index) -> set[str | None]:
    """The sets' and the sources' own."""
    shards = (shard for record in index.sets.values() for shard in record.shards)
    return {
        *(path for shard in shards for path in shard.files.values()),
        *(lane.fates.file for _, lane in lanes_of(index) if lane.fates),
        *(source.copy_to for source in index.sources.values()),
    }
