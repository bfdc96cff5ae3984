"""Finds a set in its release's index, or in a folder that has only a layout's data files.

The index is parsed by hand, since its models need pydantic.
"""

import hashlib
import os
from pathlib import Path
from typing import Any

from shardmill.base.errors import ShardmillError
from shardmill.reader.contents import LOCK_FILE
from shardmill.reader.files import (
    MISSHAPEN,
    Files,
    digest_of,
    natural,
    read_json,
    stamp,
)
from shardmill.reader.layouts import LAYOUTS, Layout

INDEX_FILE = "shardmill.json"
FORMAT = 3  # the index's
SAMPLED_BYTES = 1 << 16


def read_indexed(folder: Path, name: str | None) -> Layout | None:
    """None if no index in `folder` or above it describes the folder."""
    root = next((above for above in (folder, *folder.parents) if os.path.isfile(above / INDEX_FILE)), None)
    if root is None:
        return None
    path, files = root / INDEX_FILE, Files(root)
    before = stamp(path.stat())
    try:
        index = read_json(path)
        if natural(index["format"]) > FORMAT:
            raise ShardmillError(
                f"{path} has format {index['format']}, from a newer Shardmill. Upgrade to open it."
            )
        record = _choose(index["sets"], root, folder, name)
        return record and _contents(files, record, index["tokenizer"])
    except MISSHAPEN:
        raise ShardmillError(f"{path} is damaged. `shardmill verify` says where.") from None
    finally:
        # Every build writes a new index, so the files that were noted under this one all belong to it.
        if not path.is_file() or stamp(path.stat()) != before:
            raise files.replaced()


def _choose(sets: dict[str, Any], root: Path, folder: Path, name: str | None) -> Any:
    here = [key for key, record in sets.items() if root / (record["spec"]["folder"] or "") == folder]
    if not here and folder != root:
        return None
    allowed = list(sets) if folder == root else here
    chosen = (here or allowed) if name is None else [key for key in allowed if key == name]
    if len(chosen) != 1:
        problem = "does not hold exactly one set" if name is None else f"has no set {name!r}"
        raise ShardmillError(f"{folder} {problem}. Pass `name`, one of: {', '.join(map(repr, allowed))}.")
    return sets[chosen[0]]


def _contents(files: Files, record: dict[str, Any], tokenizer: dict[str, Any]) -> Layout:
    spec, special = record["spec"], tokenizer["special"]
    if spec["layout"] not in LAYOUTS:
        raise ShardmillError(
            f"The layout {spec['layout']!r} is unknown to this Shardmill. Upgrade to open it."
        )
    if os.path.isfile(files.root / LOCK_FILE):
        files.add(LOCK_FILE)
    contents = LAYOUTS[spec["layout"]](
        files,
        width=None if spec["seq_len"] is None else natural(spec["seq_len"]),
        vocab_size=natural(tokenizer["vocab_size"]),
        pad_id=natural(special.get("pad", special.get("eos", 0))),
    )
    contents.read_index(record)
    contents.digest = digest_of(
        [
            [spec["layout"], tokenizer["sha256"], [shard["fingerprint"] for shard in record["shards"]]],
            [[each.weight, each.train_stop, each.validation_start] for each in contents.token_files],
        ]
    )
    return contents


def layouts_in(names: list[str]) -> list[str]:
    """The layouts that a folder with these entries holds."""
    return [name for name, layout in LAYOUTS.items() if layout.recognizes(names)]


def read_original(folder: Path, name: str | None, eos_id: int | None) -> Layout:
    names = sorted(os.listdir(folder))
    layouts = layouts_in(names)
    if not layouts:
        raise ShardmillError(
            f"{folder} holds no set: there is no shardmill.json for it, and no *.u32, shard-*.npz or train_*.npy."
        )
    chosen = [layout for layout in layouts if name in (None, layout)]
    if len(chosen) != 1:
        raise ShardmillError(
            f"{folder} has no index, so its sets go by layout. Pass `name`, one of: {layouts}."
        )
    contents = LAYOUTS[chosen[0]](Files(folder), eos_id=eos_id)
    contents.read_folder(names)
    # The digest covers sizes and both ends of each file. Reading everything would make opening slow.
    total = hashlib.sha256(repr(contents.token_files).encode())
    for file in (file for each in contents.token_files for file in (each.ids, each.mask) if file):
        buffer = contents.files.buffer(file)
        total.update(buffer[:SAMPLED_BYTES])
        total.update(buffer[-SAMPLED_BYTES:])
    contents.digest = total.hexdigest()[:32]
    return contents
