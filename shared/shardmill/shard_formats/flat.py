"""A `flat` set: files of ids with no header, and the `manifest.json` that tells a trainer how to mix them.

A chat lane also has a loss mask and the start of each conversation. A lane's shards either follow one another in
the same files, or each has its own.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from shardmill.base.numbers import MISSHAPEN, natural, weight_of
from shardmill.shard_formats import Malformed
from shardmill.shard_formats.release import LARGEST_JSON
from shardmill.shard_formats.spans import SPAN, spans_file

MANIFEST = "manifest.json"
PER_TOKEN = ("ids", "mask")  # the other files have an item for each document


class ShardRange(Protocol):
    """Where a shard lies in its files."""

    @property
    def start(self) -> int: ...
    @property
    def slots(self) -> int: ...
    @property
    def first_span(self) -> int: ...
    @property
    def spans(self) -> int: ...


def file_names(stem: str, masked: bool, id_bytes: int) -> dict[str, str]:
    """By role."""
    names = {"ids": f"{stem}.u{8 * id_bytes}", "documents": spans_file(stem)}
    return names | {"mask": f"{stem}.mask.u8", "starts": f"{stem}.starts.u64"} if masked else names


def files_among(names: Collection[str], lane: str, id_bytes: int) -> dict[str, str]:
    """What a lane must have in a folder with these entries and no index, and so no documents file."""
    files = file_names(lane, True, id_bytes)
    roles = ("ids", "mask", "starts") if files["mask"] in names or files["starts"] in names else ("ids",)
    return {role: files[role] for role in roles}


def id_bytes_in(names: Iterable[str]) -> int | None:
    """The width of the ids in a folder with these entries. None if it has no file of ids."""
    suffixes = {name[-4:] for name in names}
    return next((size for size in (4, 2) if f".u{8 * size}" in suffixes), None)


def dtype_of(role: str, id_bytes: int) -> np.dtype:
    return (
        SPAN
        if role == "documents"
        else np.dtype({"ids": f"<u{id_bytes}", "mask": "u1", "starts": "<u8"}[role])
    )


def encode(ids: np.ndarray, mask: np.ndarray | None, spans: np.ndarray) -> dict[str, np.ndarray]:
    """What each file gets for some documents, by role."""
    chat = {} if mask is None else {"mask": mask, "starts": np.ascontiguousarray(spans["start"])}
    return {"ids": ids, "documents": spans, **chat}


def byte_range(role: str, id_bytes: int, shard: ShardRange) -> tuple[int, int]:
    first, count = (shard.start, shard.slots) if role in PER_TOKEN else (shard.first_span, shard.spans)
    size = dtype_of(role, id_bytes).itemsize
    return first * size, (first + count) * size


def file_sizes(shards: Iterable[tuple[ShardRange, Mapping[str, str]]], id_bytes: int) -> dict[str, int]:
    """What each of the shards' files must measure. Shards must tile their files, so that no byte goes unread."""
    sizes: dict[str, int] = {}
    for shard, files in shards:
        if files.keys() != file_names("", "mask" in files, id_bytes).keys():
            raise Malformed("lists other files for a shard than a lane has")
        for role, file in files.items():
            start, stop = byte_range(role, id_bytes, shard)
            if start != sizes.get(file, 0):
                raise Malformed(f"leaves a gap or an overlap between the shards of {file}")
            sizes[file] = stop
    return sizes


class Manifest(NamedTuple):
    """The keys that a trainer relies on."""

    weights: dict[str, float]
    tokens: dict[str, int]
    val_tokens: int  # the longest of `tails`
    tails: dict[str, int]  # how many of each lane's last tokens are its validation split
    files: object  # each lane's files by split, where every shard has its own


def read_manifest(file: bytes | memoryview) -> Manifest:
    if len(file) > LARGEST_JSON:
        raise Malformed(f"has more than {LARGEST_JSON:,} bytes")
    try:
        found = json.loads(bytes(file))
        tails = dict.fromkeys(found["tokens"], found["val_tokens"]) | (found.get("lane_val_tokens") or {})
        return Manifest(
            weights={lane: weight_of(weight) for lane, weight in found["weights"].items()},
            tokens={lane: natural(count) for lane, count in found["tokens"].items()},
            val_tokens=natural(found["val_tokens"]),
            tails={lane: natural(count) for lane, count in tails.items()},
            files=found.get("files"),
        )
    except MISSHAPEN:
        raise Malformed("lacks valid `weights`, `tokens` or `val_tokens`") from None
