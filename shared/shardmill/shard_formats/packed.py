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

_LEVEL, _DEFLATED_AT_ONCE = 1, 1 << 22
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
    """One array of the archive."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive, self._name, self._entry = archive, name, archive.getinfo(f"{name}.npy")
        if self._entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Malformed("is compressed in a way that numpy does not write")
        self._stream = archive.open(self._entry)
        self.header = read_header(self._stream.read)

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
        return np.frombuffer(self._stream.read(count * width * dtype.itemsize), dtype).reshape(count, width)

    def whole(self, quickly: bool) -> np.ndarray:
        """All its rows, end to end. `quickly` takes a third of the time, but needs more than numpy."""
        entry = self._entry
        if not (quickly and entry.compress_type == zipfile.ZIP_DEFLATED):
            return self.rows(self.header.shape[0]).reshape(-1)
        import deflate

        # Told that the member is not compressed, zipfile gives its bytes as they are stored.
        stored = zipfile.ZipInfo(entry.filename)
        stored.header_offset = entry.header_offset
        stored.file_size = stored.compress_size = entry.compress_size
        try:
            data = deflate.deflate_decompress(self._archive.open(stored).read(), entry.file_size)
        except deflate.DeflateError:
            raise zipfile.BadZipFile from None
        if (len(data), deflate.crc32(data)) != (entry.file_size, entry.CRC):
            raise zipfile.BadZipFile
        return np.frombuffer(data, self.header.dtype, offset=self.header.size)


@contextlib.contextmanager
def opened(
    file: memoryview, shape: tuple[int, int] | None = None, dtype: str = ""
) -> Iterator[tuple[StoredArray, StoredArray]]:
    """The ids and the mask. Their headers are checked first, so a wrong file cannot ask for any amount of memory."""
    stream: Any = _Stream(file)
    try:
        with zipfile.ZipFile(stream) as archive:
            if sorted(archive.namelist()) != ["ids.npy", "mask.npy"]:
                raise Malformed("does not hold exactly `ids` and `mask`")
            ids, mask = StoredArray(archive, "ids"), StoredArray(archive, "mask")
            own_type = ids.header.dtype if ids.header.dtype in ID_TYPES.values() else ID_TYPES["int32"]
            ids.require(dtype or own_type, shape or ids.header.shape)
            mask.require(MASK_TYPE, ids.header.shape)
            yield ids, mask
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError):
        raise Malformed("is not a whole `.npz` archive") from None


def decode(
    file: memoryview, shape: tuple[int, int], dtype: str = "", quickly: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the mask, with their rows end to end."""
    with opened(file, shape, dtype) as (ids, mask):
        return ids.whole(quickly), mask.whole(quickly)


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
