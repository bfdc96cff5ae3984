"""A `packed` shard: a `.npz` archive of two arrays of one shape, `ids` and the loss `mask`."""

import contextlib
import io
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from shardmill.shard_formats import Malformed
from shardmill.shard_formats.npy import header_of, read_header
from shardmill.shard_formats.spans import spans_file

NAME = re.compile(r"(shard|val)-(\d{1,9})\.npz")  # the split, and the shard's number
ID_TYPES = {"int32": "<i4", "uint16": "<u2"}
MASK_TYPE = "|u1"

_LEVEL, _DEFLATED_AT_ONCE, _INFLATED_AT_ONCE = 1, 1 << 22, 1 << 18
_ZIP_VERSION, _FIRST_DAY = 20, 0x21  # 1980-01-01, the earliest date that zip has


def file_names(index: int) -> dict[str, str]:
    """By role. Validation shards count down from -1."""
    stem = f"shard-{index:05}" if index >= 0 else f"val-{-1 - index:05}"
    return {"ids": f"{stem}.npz", "documents": spans_file(stem)}


def encode(ids: np.ndarray, mask: np.ndarray, library: ModuleType) -> Iterator[bytes]:
    """The file's contents, in order. `library` has zlib's interface, which zipfile would not let us choose."""
    directory, position = b"", 0
    for name, array in {b"ids.npy": ids, b"mask.npy": mask}.items():
        header, data = header_of(array), array.reshape(-1).view(np.uint8).data
        deflater, chunks, crc = library.compressobj(_LEVEL, zlib.DEFLATED, -15), [], 0
        steps = range(0, len(data), _DEFLATED_AT_ONCE)
        for chunk in (header, *(data[at : at + _DEFLATED_AT_ONCE] for at in steps)):
            chunks.append(deflater.compress(chunk))
            crc = library.crc32(chunk, crc)
        chunks.append(deflater.flush())
        sizes = sum(map(len, chunks)), len(header) + len(data)
        entry = struct.pack(
            "<5H3I2H", _ZIP_VERSION, 0, zlib.DEFLATED, 0, _FIRST_DAY, crc, *sizes, len(name), 0
        )
        yield (local := b"PK\3\4" + entry + name)
        yield from chunks
        where = struct.pack("<3H2I", 0, 0, 0, 0, position)
        directory += b"PK\1\2" + struct.pack("<H", _ZIP_VERSION) + entry + where + name
        position += len(local) + sizes[0]
    yield directory + b"PK\5\6" + struct.pack("<4H2IH", 0, 0, 2, 2, len(directory), position, 0)


class StoredArray:
    """One array of the archive, which is inflated as its rows are read."""

    def __init__(self, archive: zipfile.ZipFile, name: str, library: ModuleType) -> None:
        self._name, self._entry, self._library = name, archive.getinfo(f"{name}.npy"), library
        if self._entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Malformed("is compressed in a way that numpy does not write")
        # zipfile gives the bytes as they are stored, so that `library` can inflate them.
        stored = zipfile.ZipInfo(self._entry.filename)
        stored.header_offset = self._entry.header_offset
        stored.file_size = stored.compress_size = self._entry.compress_size
        self._stored, self._left, self._crc = archive.open(stored), self._entry.file_size, 0
        self._inflater = library.decompressobj(-15) if self._entry.compress_type else None
        self.header = read_header(lambda size: self._read(size).tobytes())

    def require(self, dtype: str, shape: tuple[int, int]) -> None:
        if (self.header.dtype, self.header.shape) != (dtype, shape):
            found = f"{ascii(self.header.dtype)[:40]} of shape {self.header.shape}"
            raise Malformed(
                f"does not have `{self._name}` as {np.dtype(dtype)} of shape {shape}: it holds {found}"
            )
        if self.header.file_size != self._entry.file_size:
            raise zipfile.BadZipFile

    def rows(self, count: int) -> np.ndarray:
        """The next rows."""
        dtype, width = np.dtype(self.header.dtype), self.header.shape[1]
        return self._read(count * width * dtype.itemsize).view(dtype).reshape(count, width)

    def _read(self, size: int) -> np.ndarray:
        data, at = np.empty(size, np.uint8), 0
        while at < size:
            if not (chunk := self._next(min(size - at, _INFLATED_AT_ONCE))):
                raise zipfile.BadZipFile
            data.data[at : at + len(chunk)] = chunk
            at, self._crc = at + len(chunk), self._library.crc32(chunk, self._crc)
        self._left -= size
        if self._left <= 0 and (self._next(1) or self._crc != self._entry.CRC):
            raise zipfile.BadZipFile
        return data

    def _next(self, most: int) -> bytes:
        """Empty only at the end."""
        if (inflater := self._inflater) is None:
            return self._stored.read(most)
        while not inflater.eof:
            stored = inflater.unconsumed_tail or self._stored.read(_INFLATED_AT_ONCE // 8)
            if chunk := inflater.decompress(stored, most):
                return chunk
            if not (stored or inflater.eof):
                raise zipfile.BadZipFile
        return b""


@contextlib.contextmanager
def opened(
    file: memoryview, shape: tuple[int, int] | None = None, dtype: str = "", library: ModuleType = zlib
) -> Iterator[tuple[StoredArray, StoredArray]]:
    """The ids and the mask. Their headers are checked first, so a wrong file cannot ask for any amount of memory."""
    stream: Any = _Stream(file)
    try:
        with zipfile.ZipFile(stream) as archive:
            if sorted(archive.namelist()) != ["ids.npy", "mask.npy"]:
                raise Malformed("does not hold exactly `ids` and `mask`")
            ids, mask = StoredArray(archive, "ids", library), StoredArray(archive, "mask", library)
            own_type = ids.header.dtype if ids.header.dtype in ID_TYPES.values() else ID_TYPES["int32"]
            ids.require(dtype or own_type, shape or ids.header.shape)
            mask.require(MASK_TYPE, ids.header.shape)
            yield ids, mask
    except (zipfile.BadZipFile, library.error, EOFError, OSError, RuntimeError, ValueError, OverflowError):
        raise Malformed("is not a whole `.npz` archive") from None


def decode(
    file: memoryview, shape: tuple[int, int], dtype: str = "", library: ModuleType = zlib
) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the mask, with their rows end to end."""
    with opened(file, shape, dtype, library) as (ids, mask):
        return ids.rows(shape[0]).reshape(-1), mask.rows(shape[0]).reshape(-1)


class _Stream(io.RawIOBase):
    """`io.BytesIO` would copy the whole file."""

    def __init__(self, buffer: memoryview) -> None:
        self._buffer, self._at = buffer, 0

    def read(self, size: int = -1) -> bytes:
        data = self._buffer[self._at : None if size < 0 else self._at + size]
        self._at += len(data)
        return bytes(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        at = offset + (0, self._at, len(self._buffer))[whence]
        if at < 0:
            raise OSError("before the start")
        self._at = at
        return at

    def tell(self) -> int:
        return self._at

    def seekable(self) -> bool:
        return True
