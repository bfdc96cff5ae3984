"""Finds a set in its release's index, or in a folder that has only a layout's data files.

The index is parsed by hand, since its models need pydantic.
"""

import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

from shardmill.base.errors import ShardmillError
from shardmill.base.numbers import MISSHAPEN, natural
from shardmill.reader.files import LocalFiles, ReleaseFiles
from shardmill.reader.layouts import LAYOUTS, StoredSet
from shardmill.shard_formats import Malformed
from shardmill.shard_formats.release import FORMAT, INDEX_FILE, LARGEST_JSON, LOCK_FILE, MANIFEST_FILE

SAMPLED_BYTES = 1 << 16
TOKENIZER_FILES = ("tokenizer/tokenizer.json", "tokenizer/tokenizer.model")
ATTEMPTS, PAUSE = 50, 0.02  # seconds


def read_local(folder: str | os.PathLike[str], name: str | None, eos_id: int | None) -> StoredSet:
    """Opens it again if a build swapped the release meanwhile, so the result is the old release or the new."""
    path = Path(os.path.realpath(folder))
    for _ in range(ATTEMPTS):
        before = _releases_above(path)
        try:
            if not path.is_dir():
                raise ShardmillError(f"{os.fspath(folder)} is not a folder.")
            contents = _read_indexed(path, name) or _read_unindexed(path, name, eos_id)
            if _releases_above(path) == before:
                return contents
        except (ShardmillError, FileNotFoundError):
            # Where a file system cannot exchange two folders, the old one stands aside for a moment.
            aside = any(
                each.with_name(f".{each.name}.previous").exists() for each in (path, *path.parents)[:-1]
            )
            if _releases_above(path) == before and (before or not aside):
                raise
        time.sleep(PAUSE)
    raise ShardmillError(
        f"{os.fspath(folder)} could not be opened: a build is replacing it, or was killed at that."
    )


def _releases_above(folder: Path) -> list[tuple[int, int, int]]:
    """Changes with every swap, since a rename sets the folder's ctime."""
    found = []
    for above in (folder, *folder.parents):
        try:
            found.append((above.stat().st_ino, above.stat().st_ctime_ns, (above / INDEX_FILE).stat().st_ino))
        except OSError:
            continue
    return found


def _read_indexed(folder: Path, name: str | None) -> StoredSet | None:
    """None if no index in `folder` or above it describes the folder."""
    root = next((above for above in (folder, *folder.parents) if os.path.isfile(above / INDEX_FILE)), None)
    if root is None:
        return None
    files = LocalFiles(root)
    for file in (INDEX_FILE, MANIFEST_FILE, LOCK_FILE, *TOKENIZER_FILES):
        if os.path.isfile(root / file) and files.add(file) > LARGEST_JSON:
            raise files.damaged(file, f"is damaged: it has more than {LARGEST_JSON:,} bytes")
    if not files.noted(MANIFEST_FILE):
        raise files.damaged(
            MANIFEST_FILE, "is missing, so the shards cannot be checked. Copy it with the release"
        )
    files.read_manifest(bytes(files.buffer(MANIFEST_FILE)))
    return read_set(files, bytes(files.read(files.whole(INDEX_FILE))), folder.relative_to(root), name)


def read_set(files: ReleaseFiles, data: bytes, folder: Path, name: str | None) -> StoredSet | None:
    """`data` is the index, and `folder` is within the release. None if it has no set there."""
    try:
        index = json.loads(data)
        if natural(index["format"]) > FORMAT:
            raise ShardmillError(
                f"{files.root} has format {index['format']}, from a newer Shardmill. Upgrade to open it."
            )
        record = _choose(index["sets"], files, folder, name)
        return record and _contents(files, record, index["tokenizer"])
    except (Malformed, *MISSHAPEN):
        raise files.damaged(INDEX_FILE, "is damaged") from None


def _choose(sets: dict[str, Any], files: ReleaseFiles, folder: Path, name: str | None) -> Any:
    here = [key for key, record in sets.items() if Path(record["spec"]["folder"] or "") == folder]
    if not here and folder.parts:
        return None
    allowed = here if folder.parts else list(sets)
    chosen = (here or allowed) if name is None else [key for key in allowed if key == name]
    if len(chosen) != 1:
        problem = "does not hold exactly one set" if name is None else f"has no set {name!r}"
        where = "/".join([str(files.root), *folder.parts])
        raise ShardmillError(f"{where} {problem}. Pass `name`, one of: {', '.join(map(repr, allowed))}.")
    return sets[chosen[0]]


def _contents(files: ReleaseFiles, record: dict[str, Any], tokenizer: dict[str, Any]) -> StoredSet:
    spec, special = record["spec"], tokenizer["special"]
    if spec["layout"] not in LAYOUTS:
        raise ShardmillError(
            f"The layout {spec['layout']!r} is unknown to this Shardmill. Upgrade to open it."
        )
    contents = LAYOUTS[spec["layout"]](
        files,
        width=None if spec["seq_len"] is None else natural(spec["seq_len"]),
        vocab_size=natural(tokenizer["vocab_size"]),
        pad_id=natural(special.get("pad", special.get("eos", 0))),
        removed=sum(lane["account"]["dropped"].get("removed", 0) for lane in record["lanes"].values()),
    )
    contents.read_index(record)
    contents.summary = [
        spec["layout"],
        tokenizer["sha256"],
        [shard["fingerprint"] for shard in record["shards"]],
    ]
    return contents


def _read_unindexed(folder: Path, name: str | None, eos_id: int | None) -> StoredSet:
    names = sorted(os.listdir(folder))
    layouts = [key for key, layout in LAYOUTS.items() if layout.recognizes(names)]
    if not layouts:
        raise ShardmillError(
            f"{folder} holds no set: there is no shardmill.json for it, and no *.u32, shard-*.npz or train_*.npy."
        )
    chosen = [layout for layout in layouts if name in (None, layout)]
    if len(chosen) != 1:
        raise ShardmillError(
            f"{folder} has no index, so its sets go by layout. Pass `name`, one of: {layouts}."
        )
    contents = LAYOUTS[chosen[0]](files := LocalFiles(folder), eos_id=eos_id)
    contents.read_folder(names)
    # The digest covers sizes and both ends of each file. Reading everything would make opening slow.
    total = hashlib.sha256(repr(contents.token_files).encode())
    for file in (file for each in contents.token_files for file in (each.ids, each.mask) if file):
        buffer = files.buffer(file)
        total.update(buffer[:SAMPLED_BYTES])
        total.update(buffer[-SAMPLED_BYTES:])
    contents.digest = total.hexdigest()[:32]
    return contents
