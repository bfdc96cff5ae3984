"""The content-addressed store. Every file in it carries a checksum and can be made again.

pieces/  one tokenized piece: prefix, JSON summary, document table, ids, mask
blobs/   a part of an input that cannot be read by range, or what a loader returned. Its key is its checksum
packs/   entries of any kind that were made from many small inputs, many to a file

Every other entry is a checksum and then its bytes:

samples/ a few of a piece's records, under the piece's key, for `source_fidelity`
derived/ what filters worked out from a piece, as `<piece's key>.<name>`
notes/   memos: small JSON values that save reading an input again
"""

import contextlib
import hashlib
import io
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
from xxhash import xxh3_64, xxh3_64_intdigest

from shardmill.base.digests import bytes_digest, file_sha256
from shardmill.base.disk import scratch_name, write_whole
from shardmill.base.documents import TABLE, Documents
from shardmill.base.errors import DamagedStore
from shardmill.base.packs import Packs, packs_in

FORMAT = "store-1"
MEMOS = "notes"  # their folder
CHECKSUM_BYTES = 8
# Sizes of the summary, table, ids and mask; width of an id; checksums of the head and of the tokens.
_PREFIX = struct.Struct("<7Q")
_CHECKED = 5 * 8
FEWEST_PACKED, LARGEST_PACKED = 16, 256 << 10  # inputs of one task; bytes of one entry


@dataclass(frozen=True)
class PieceAccount:
    """What became of a piece's records."""

    rows: int  # lines or rows that the piece spans, blank ones included
    records: int
    broken: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    flagged: dict[str, int] = field(default_factory=dict)  # kept documents that deserve a look
    examples: list[tuple[int, str, str]] = field(default_factory=list)  # row, reason, detail
    # A part of the records that nothing read, as dotted keys without list positions -> the records that have
    # it, and those of them in which it may be part of the prompt.
    unread: dict[str, list[int]] = field(default_factory=dict)
    rejected: dict[str, list[int]] = field(default_factory=dict)  # the rows dropped for each reason
    extra_parts: int = 0  # documents beyond the first, of conversations that became several
    # The encoder refused and flagged nothing, so the account also holds for any subset of the documents.
    reusable: bool = False


@dataclass(frozen=True)
class Store:
    home: Path
    _pending: dict[str, bytes] | None = field(default=None, compare=False)  # the pack being made

    @property
    def root(self) -> Path:
        return self.home / FORMAT

    @cached_property
    def _folder(self) -> str:
        return str(self.root)  # joining `Path`s would take longer than reading a small entry

    @property
    def packs(self) -> Packs:
        return packs_in(f"{self._folder}/packs")

    def path(self, kind: str, key: str) -> Path:
        """Where an entry is, unless it is in a pack."""
        return Path(self._own_file(kind, key))

    @contextlib.contextmanager
    def packing(self, inputs: int) -> Iterator["Store"]:
        """A store for a task of so many small inputs. Other processes see what it wrote when the block ends."""
        if inputs < FEWEST_PACKED:
            yield self
            return
        self.packs.refresh()
        pending: dict[str, bytes] = {}
        try:
            yield Store(self.home, pending)
        finally:
            self.packs.write(pending)

    def put(self, kind: str, key: str, chunks: list[Any]) -> None:
        if self._pending is not None and sum(map(len, chunks)) <= LARGEST_PACKED:
            self._pending[f"{kind}/{key}"] = b"".join(chunks)
        else:
            write_whole(self.path(kind, key), chunks)

    def get(self, kind: str, key: str) -> bytes | None:
        """The caller verifies it, and calls `discard` if it is damaged."""
        if (file := self._open(kind, key)) is None:
            return None
        with file:
            return file.read()

    def has(self, kind: str, key: str) -> bool:
        name = f"{kind}/{key}"
        if (
            name in self.packs.places
            or name in (self._pending or ())
            or os.path.exists(self._own_file(kind, key))
        ):
            return True
        self._look_for_packs(kind)
        return name in self.packs.places

    def discard(self, kind: str, key: str) -> None:
        self.path(kind, key).unlink(missing_ok=True)
        self.packs.discard(f"{kind}/{key}")

    def _own_file(self, kind: str, key: str) -> str:
        return f"{self._folder}/{kind}/{key[:2]}/{key}"

    def _open(self, kind: str, key: str) -> BinaryIO | None:
        name = f"{kind}/{key}"
        if (data := (self._pending or {}).get(name) or self.packs.read(name)) is None:
            try:
                return open(self._own_file(kind, key), "rb", buffering=0)
            except FileNotFoundError:
                self._look_for_packs(kind)
                data = self.packs.read(name)
        return None if data is None else io.BytesIO(data)

    def _look_for_packs(self, kind: str) -> None:
        """To miss a memo, or work that is under way elsewhere, only repeats a little work."""
        if self._pending is None:
            self.packs.refresh(unless_within=0.05 if kind == MEMOS else 0)

    def put_piece(self, key: str, summary: PieceAccount, documents: Documents) -> None:
        mask = np.zeros(0, np.uint8) if documents.mask is None else documents.mask
        parts: list[Any] = [
            orjson.dumps(summary),
            documents.table.tobytes(),
            documents.ids.data.cast("B"),
            mask.data,
        ]
        sizes = struct.pack("<5Q", *map(len, parts), documents.ids.itemsize)
        sums = struct.pack("<2Q", _checksum(sizes, *parts[:2]), _checksum(*parts[2:]))
        self.put("pieces", key, [sizes, sums, *parts])

    def head(self, key: str) -> tuple[PieceAccount, np.ndarray] | None:
        """A piece's summary and table, without its tokens. None unless it is there and whole."""
        if (file := self._open("pieces", key)) is None:
            return None
        try:
            with file:
                _, summary, table = _read_head(file)
        except ValueError:
            self.discard("pieces", key)
            return None
        return PieceAccount(**orjson.loads(summary)), table

    def table(self, key: str) -> np.ndarray:
        head = self.head(key)
        if head is None:
            raise self._damaged("pieces", key)
        return head[1]

    def documents(self, key: str) -> Documents:
        try:
            with self._open("pieces", key) or io.BytesIO() as file:
                (_, _, id_bytes, mask_bytes, width, _, checksum), _, table = _read_head(file)
                tokens = np.empty(id_bytes + mask_bytes, np.uint8)
                file.readinto(tokens)  # type: ignore[attr-defined]
        except ValueError:
            raise self._damaged("pieces", key) from None
        if xxh3_64_intdigest(tokens.data) != checksum:
            raise self._damaged("pieces", key)
        return Documents(
            tokens[:id_bytes].view(f"<u{width}"), tokens[id_bytes:] if mask_bytes else None, table
        )

    def put_blob(self, data: bytes) -> str:
        key = bytes_digest(data)
        self.put("blobs", key, [data])
        return key

    def stream_blob(self, chunks: Iterable[bytes]) -> Path:
        """For what may not fit in memory. A whole copy that is there stays untouched."""
        scratch, total = scratch_name(self.root / "blob"), hashlib.sha256()
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("wb") as file:
                for chunk in chunks:
                    total.update(chunk)
                    file.write(chunk)
            path = self.path("blobs", total.hexdigest()[:32])
            if not (path.is_file() and file_sha256(path) == total.hexdigest()):
                path.parent.mkdir(parents=True, exist_ok=True)
                scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
        return path

    def blob(self, key: str) -> bytes:
        data = self.get("blobs", key)
        if data is None or bytes_digest(data) != key:
            raise self._damaged("blobs", key)
        return data

    def put_checked(self, kind: str, key: str, chunks: list[Any]) -> None:
        self.put(kind, key, [_checksum(*chunks).to_bytes(CHECKSUM_BYTES), *chunks])

    def checked(self, kind: str, key: str) -> memoryview | None:
        """What `put_checked` was given. None unless it is there and whole."""
        if (found := self.get(kind, key)) is None:
            return None
        data = memoryview(found)[CHECKSUM_BYTES:]
        if xxh3_64(data).digest() == found[:CHECKSUM_BYTES]:
            return data
        self.discard(kind, key)  # in a pack, it would hide the entry that replaces it
        return None

    def put_memo(self, key: str, value: object, kind: str = MEMOS) -> None:
        self.put_checked(kind, key, [orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)])

    def memo(self, key: str, kind: str = MEMOS) -> Any:
        """None unless it is there and whole."""
        return None if (data := self.checked(kind, key)) is None else orjson.loads(data)

    def sample(self, key: str) -> Any:
        """A piece's sampled records. They are made with its tokens, so a piece that has lost them goes too."""
        if (records := self.memo(key, "samples")) is None:
            raise self._damaged("pieces", key)
        return records

    def packed(self, kind: str) -> dict[str, int]:
        """The keys of a kind that are in packs, and their sizes."""
        self.packs.refresh()
        places, prefix = self.packs.places.items(), f"{kind}/"
        return {name.removeprefix(prefix): place[2] for name, place in places if name.startswith(prefix)}

    def all_keys(self, kind: str) -> list[str]:
        return [*(path.name for path in (self.root / kind).glob("*/[!.]*")), *self.packed(kind)]

    def sweep(self) -> None:
        """Reads every piece and removes the damaged ones, so that one more attempt is enough."""
        for key in self.all_keys("pieces"):
            with contextlib.suppress(DamagedStore):
                self.documents(key)
                self.sample(key)

    def _damaged(self, kind: str, key: str) -> DamagedStore:
        self.discard(kind, key)
        return DamagedStore(f"The store's {kind}/{key} was missing or altered. Build again to remake it.")


def _checksum(*parts: Any) -> int:
    total = xxh3_64()
    for part in parts:
        total.update(part)
    return total.intdigest()


def _read_head(file: BinaryIO) -> tuple[tuple[int, ...], bytes, np.ndarray]:
    size = file.seek(0, 2)
    file.seek(0)
    raw = file.read(_PREFIX.size).ljust(_PREFIX.size, b"\xff")
    prefix = _PREFIX.unpack(raw)
    if _PREFIX.size + sum(prefix[:4]) != size:
        raise ValueError("wrong size")
    summary, table = file.read(prefix[0]), file.read(prefix[1])
    if _checksum(raw[:_CHECKED], summary, table) != prefix[5]:
        raise ValueError("wrong checksum")
    return prefix, summary, np.frombuffer(table, TABLE)
