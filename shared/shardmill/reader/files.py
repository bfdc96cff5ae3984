"""A set's files as they were when it was opened, read with no pickle and no trust in a header."""

import ast
import contextlib
import ctypes
import hashlib
import io
import json
import math
import mmap
import operator
import os
import re
import stat
import warnings
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.reader.checksums import Part

INDEX_FILE, LOCK_FILE, MANIFEST_FILE = "shardmill.json", "shardmill.lock", "MANIFEST.sha256"
KEPT = 8192  # Linux gives a process 65,530 maps
RECENT = 64

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
]
_libc.mmap.restype = ctypes.c_void_p
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def mapped(descriptor: int, size: int) -> memoryview:
    """`mmap.mmap` would hold a descriptor for each file, and a process often gets only 1,024 of those."""
    if not size:
        return memoryview(b"")
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_ubyte * size).from_address(address)
    # Every view refers to `memory`. At exit, another thread may still be reading one.
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B").toreadonly()


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Leaves out ctime, which moves when a build links an unchanged shard into the next release."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class Storage:
    """Where a release's files are: in a folder, or at a URL."""

    root: Path | str  # for messages
    revision: str | None = None
    cache_limit: int | None = None  # only at a URL

    def __init__(self) -> None:
        self.hashes: dict[str, str] | None = None  # the manifest. A folder with no index has none

    def expect(self, name: str, size: int | None = None) -> None:
        """Takes note of a file that will be read."""
        raise NotImplementedError

    def size(self, name: str) -> int:
        raise NotImplementedError

    def noted(self, name: str) -> bool:
        raise NotImplementedError

    def read(self, part: Part) -> memoryview:
        """The part's bytes, which have passed their checksum."""
        raise NotImplementedError

    def fetch_ahead(self, parts: Iterable[Part]) -> None:
        """Starts on parts that will soon be read."""

    def whole(self, name: str) -> Part:
        if self.hashes is not None and name not in self.hashes:
            raise self.damaged(name, f"is not listed in {MANIFEST_FILE}")
        return Part(name, 0, None, None if self.hashes is None else self.hashes[name])

    def read_manifest(self, data: bytes) -> None:
        lines = re.findall(r"^([0-9a-fA-F]{64}) [ *](?:\./)?(.+?)\r?$", data.decode(errors="replace"), re.M)
        self.hashes = {name: sha256.lower() for sha256, name in lines}

    def damaged(self, name: str, cause: str) -> ShardmillError:
        return ShardmillError(f"{self.root}/{name} {cause}. `shardmill verify` checks a whole release.")


def refuse_outside(name: str) -> None:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\\" in name or not name.isprintable():
        raise ShardmillError(f"{name!r} is not a plain path inside the release.")


class Files(Storage):
    """The first files stay mapped, and so outlive their release. Others must be unchanged when mapped."""

    root: Path

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root
        self._checked: set[Part] = set()
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._kept: dict[str, memoryview] = {}
        self._recent: dict[str, memoryview] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kept": {}, "_recent": {}}

    def add(self, name: str) -> int:
        """Takes note of a file, and returns its size."""
        refuse_outside(name)
        try:
            status = (self.root / name).stat()
        except OSError as error:
            raise self.damaged(name, f"cannot be read: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):
            raise self.damaged(name, "is not a file")
        self._stamps.setdefault(name, stamp(status))
        if len(self._kept) < KEPT:
            self.buffer(name)
        return status.st_size

    def noted(self, name: str) -> bool:
        return name in self._stamps

    def expect(self, name: str, size: int | None = None) -> None:
        if (found := self.add(name)) != size and size is not None:
            raise self.damaged(name, f"has {found:,} bytes, not {size:,}")

    def size(self, name: str) -> int:
        return self._stamps[name][1]

    def read(self, part: Part) -> memoryview:
        data = self.buffer(part.name)[part.start : part.stop]
        if part not in self._checked:
            if not part.holds(data):
                raise self.damaged(part.name, "is damaged: its bytes do not have their checksum")
            self._checked.add(part)
        return data

    def buffer(self, name: str) -> memoryview:
        """The whole file, unchecked."""
        buffer = self._kept.get(name, self._recent.get(name))
        if buffer is None:
            if len(self._recent) >= RECENT:
                self._recent = {}
            buffer = self._map(name)
            (self._kept if len(self._kept) < KEPT else self._recent)[name] = buffer
        return buffer

    def replaced(self) -> ShardmillError:
        return ShardmillError(
            f"The release in {self.root} was replaced or removed after it was opened. Open it again. "
            "To train while builds go on, train from a copy (`cp -al` takes no space)."
        )

    def _map(self, name: str) -> memoryview:
        try:
            with (self.root / name).open("rb") as file:
                status = os.fstat(file.fileno())
                if stamp(status) != self._stamps[name]:
                    raise self.replaced()
                return mapped(file.fileno(), status.st_size)
        except FileNotFoundError:
            raise self.replaced() from None
        except OSError as error:
            raise self.damaged(name, f"cannot be read: {error.strerror}") from None


LARGEST_JSON = 1 << 30
# What a value of the wrong kind in a JSON file leads to.
MISSHAPEN = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > LARGEST_JSON:
            raise ShardmillError(f"{path} is damaged: it has more than {LARGEST_JSON:,} bytes.")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ShardmillError(f"{path} cannot be read: {error.strerror}.") from None


def natural(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError("not a count")
    return value


def weight_of(value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError("not a weight")
    return float(value)


def whole_number(name: str, value: int, least: int, most: int = 1 << 40) -> int:
    if not hasattr(value, "__index__") or not least <= value <= most:
        raise ShardmillError(f"`{name}` must be a whole number from {least:,} to {most:,}, not {value!r}.")
    return operator.index(value)


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


MAGIC = b"\x93NUMPY"
LONGEST_HEADER = 4096
WIDEST_ROW = 1 << 24
PACKED_TYPES = {"ids": ("<i4", "<u2"), "mask": ("|u1",)}
ROWS_TYPE = "<u2"


class Malformed(Exception):
    """The message continues a sentence that starts with the file's name."""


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


def _header(stream: IO[bytes] | _Stream, dtypes: tuple[str, ...], size: int) -> tuple[str, tuple[int, int]]:
    """The type and shape of a table that must take `size` bytes in all."""
    lead = stream.read(8)
    if len(lead) < 8 or not lead.startswith(MAGIC) or lead[6] not in (1, 2, 3):
        raise Malformed("is not a numpy array")
    length = int.from_bytes(stream.read(2 if lead[6] == 1 else 4), "little")
    try:
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(stream.read(min(length, LONGEST_HEADER)).decode("latin-1"))
        dtype, shape, by_columns = header["descr"], tuple(header["shape"]), header["fortran_order"]
    except (ValueError, SyntaxError, TypeError, KeyError, MemoryError, RecursionError):
        raise Malformed("has a damaged header") from None
    if dtype not in dtypes:
        raise Malformed(f"holds {ascii(dtype)[:40]} where {np.dtype(dtypes[0])} belongs")
    if len(shape) != 2 or by_columns or any(type(n) is not int for n in shape):
        raise Malformed("is not a two-dimensional array stored row after row")
    if (
        not 0 < shape[1] <= WIDEST_ROW
        or stream.tell() + shape[0] * shape[1] * np.dtype(dtype).itemsize != size
    ):
        raise Malformed("does not have the size that its header gives")
    return dtype, shape


def mapped_rows(buffer: memoryview) -> np.ndarray:
    """A view of a `rows` shard."""
    stream = _Stream(buffer)
    _, shape = _header(stream, (ROWS_TYPE,), len(buffer))
    return np.frombuffer(buffer, ROWS_TYPE, offset=stream.tell()).reshape(shape)


class PackedArrays:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        if sorted(archive.namelist()) != [f"{name}.npy" for name in PACKED_TYPES]:
            raise Malformed("does not hold exactly the arrays `ids` and `mask`")
        self._streams, self._dtypes, shapes = {}, {}, set()
        for name, dtypes in PACKED_TYPES.items():
            member = archive.getinfo(f"{name}.npy")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise Malformed("is compressed in a way that numpy does not write")
            self._streams[name] = archive.open(member)
            self._dtypes[name], shape = _header(self._streams[name], dtypes, member.file_size)
            shapes.add(shape)
        if len(shapes) > 1:
            raise Malformed("has `ids` and `mask` of different shapes")
        self.rows, self.width = shapes.pop()

    def read(self, name: str, rows: int) -> np.ndarray:
        """The next rows of `ids` or `mask`."""
        size = rows * self.width * np.dtype(self._dtypes[name]).itemsize
        data = self._streams[name].read(size)
        if len(data) != size:
            raise Malformed("is cut short")
        return np.frombuffer(data, self._dtypes[name]).reshape(rows, self.width)


@contextlib.contextmanager
def open_packed(buffer: memoryview) -> Iterator[PackedArrays]:
    stream: Any = _Stream(buffer)
    try:
        with zipfile.ZipFile(stream) as archive:
            yield PackedArrays(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError):
        raise Malformed("is not a whole, undamaged .npz archive") from None
