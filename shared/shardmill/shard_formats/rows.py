"""A `rows` shard: one `.npy` array of uint16 ids. It has no mask, and padding is what lies outside its spans."""

import io
import re

import numpy as np

from shardmill.shard_formats import Malformed
from shardmill.shard_formats.npy import LONGEST_HEADER, header_of, read_header
from shardmill.shard_formats.spans import spans_file

NAME = re.compile(r"(train|val)_(\d{1,9})\.npy")  # the split, and the shard's number
DTYPE = "<u2"


def file_names(index: int) -> dict[str, str]:
    """By role. Validation shards count down from -1."""
    stem = f"train_{index:04d}" if index >= 0 else f"val_{-1 - index:04d}"
    return {"ids": f"{stem}.npy", "documents": spans_file(stem)}


def encode(ids: np.ndarray) -> list[bytes | np.ndarray]:
    """The file's contents, in order."""
    return [header_of(ids), ids]


def decode(file: memoryview) -> np.ndarray:
    """A view of the file's rows."""
    header = read_header(io.BytesIO(file[: 2 * LONGEST_HEADER]).read)
    if header.dtype != DTYPE:
        raise Malformed(f"holds {ascii(header.dtype)[:40]} where uint16 belongs")
    if header.file_size != len(file):
        raise Malformed("does not have the size that its header gives")
    return np.frombuffer(file, DTYPE, offset=header.size).reshape(header.shape)
