"""The header of numpy's `.npy` format, for two-dimensional arrays. It is read with no pickle and is not trusted."""

import ast
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shardmill.shard_formats import Malformed

MAGIC = b"\x93NUMPY"
HEADER_BYTES = 128  # of those that we write
LONGEST_HEADER = 4096
WIDEST_ROW = 1 << 24


class Header(NamedTuple):
    dtype: Any  # as the file spells it
    shape: tuple[int, int]
    size: int  # its own bytes

    @property
    def file_size(self) -> int:
        return self.size + self.shape[0] * self.shape[1] * np.dtype(self.dtype).itemsize


def header_of(array: np.ndarray) -> bytes:
    """Version 1.0, spelled out because numpy's own padding has changed between versions."""
    text = f"{{'descr': '{array.dtype.str}', 'fortran_order': False, 'shape': {array.shape}, }}"
    text = text.ljust(HEADER_BYTES - len(MAGIC) - 5) + "\n"
    return MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


def read_header(read: Callable[[int], bytes]) -> Header:
    lead = read(8)
    if len(lead) < 8 or not lead.startswith(MAGIC) or lead[6] not in (1, 2, 3):
        raise Malformed("is not a numpy array")
    length = read(2 if lead[6] == 1 else 4)
    text = read(min(int.from_bytes(length, "little"), LONGEST_HEADER))
    try:
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(text.decode("latin-1"))
        dtype, shape, by_columns = header["descr"], tuple(header["shape"]), header["fortran_order"]
    except (ValueError, SyntaxError, TypeError, KeyError, MemoryError, RecursionError):
        raise Malformed("has a damaged header") from None
    if len(shape) != 2 or by_columns or any(type(n) is not int for n in shape):
        raise Malformed("is not a two-dimensional array stored row after row")
    if not 0 < shape[1] <= WIDEST_ROW:
        raise Malformed(f"has rows of {shape[1]:,}")
    return Header(dtype, shape, len(lead + length + text))
