"""Writes one shard from its plan, and reads one back. Each costs 5 bytes of memory a slot."""

import io
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip_lib, isal_zlib

from shardmill.base.digests import digest
from shardmill.base.documents import bounds_of
from shardmill.base.shuffling import permutation, scramble
from shardmill.base.store import Store
from shardmill.layouts.packed.bins import NO_FRAGMENTS, SPLIT, count_rows
from shardmill.layouts.packed.queue import document_numbers
from shardmill.layouts.packed.tasks import array_digest
from shardmill.layouts.shards import (
    CONTINUED,
    SPAN,
    UNFINISHED,
    Block,
    Fingerprint,
    Output,
    Sink,
    Unit,
    Unreadable,
    read_array,
)
from shardmill.recipe.sets import MOST_SLOTS
from shardmill.release.index import ShardContents, ShardRecord

VERSION = 1
SHORT_SPAN = 64  # below this mean length, indexing each token is faster than slicing each span


def arrays_of(dtype: str) -> dict[str, np.dtype]:
    return {"ids": np.dtype(dtype).newbyteorder("<"), "mask": np.dtype("u1")}


def file_names(index: int) -> dict[str, str]:
    stem = f"shard-{index:05}" if index >= 0 else f"val-{-1 - index:05}"
    return {"ids": f"{stem}.npz", "documents": f"documents/{stem}.spans"}


@dataclass(frozen=True, eq=False)
class ShardUnit(Unit):
    width: int
    dtype: str
    pad: int
    lanes: int
    pieces: dict[tuple[int, int], tuple[str, int, int]]  # an item's lane and part -> key, file and piece
    items: np.ndarray
    rows: np.ndarray  # each item's
    fragments: np.ndarray
    row_seed: int | None  # None where the rows are in their order already
    span_seed: int

    @cached_property
    def key(self) -> str:
        plan = map(array_digest, (self.items, self.rows, self.fragments))
        shape = [self.width, self.dtype, self.pad, self.lanes, self.row_seed, self.span_seed]
        return digest("packed", VERSION, shape, list(self.pieces.items()), *plan)

    def sources(self) -> list[list[tuple[int, int, int]]]:
        return [[(lane, file, piece) for (lane, _), (_, file, piece) in self.pieces.items()]]

    def write(self, store: Store, output: Output) -> list[ShardContents]:
        items, starts = self._placed()
        shape = int(starts[-1]) // self.width + 1, self.width
        slots, spans = shape[0] * shape[1], np.zeros(len(items), SPAN)
        spans["start"] = starts
        for name in ("length", "lane", "flags"):
            spans[name] = items[name]
        ids, mask = np.full(slots, self.pad, arrays_of(self.dtype)["ids"]), np.zeros(slots, np.uint8)
        for own in _by_part(items):
            key, file, piece = self.pieces[int(items["lane"][own[0]]), int(items["part"][own[0]])]
            documents, indexes = store.documents(key), items["document"][own]
            spans["file"][own], spans["piece"][own] = file, piece
            spans["row"][own] = documents.table["row"][indexes]
            firsts = documents.bounds[indexes] + items["offset"][own]
            for target, source in _ranges(starts[own], firsts, items["length"][own].astype(np.int64)):
                ids[target] = documents.ids[source]
                mask[target] = 1 if documents.mask is None else documents.mask[source]
        mask[starts] = 0  # or the span before would be trained to predict it
        del items, starts
        with output.open("ids") as sink:
            write_npz(sink, {"ids": ids.reshape(shape), "mask": mask.reshape(shape)})
        with output.open("documents") as sink:
            sink.write(spans)
        block = Block(ids, mask, spans)
        counts, fingerprint = tuple(block.counts(self.lanes)), Fingerprint([block]).value()
        return [ShardContents(slots=slots, spans=len(spans), counts=counts, fingerprint=fingerprint)]

    def _placed(self) -> tuple[np.ndarray, np.ndarray]:
        """The spans in order, and their starts. Within a row the order is seeded, and padding comes last."""
        items, rows = self.items, self.rows.astype(np.int64)
        if self.row_seed is not None:
            items, rows = shuffled_rows(items, rows, self.row_seed, self.fragments)
        order = np.argsort(scramble(self.span_seed, np.arange(len(items))))
        order = order[np.argsort(rows[order], kind="stable")]
        items, rows = items.take(order), rows[order]
        before = bounds_of(items["length"])[:-1]
        return items, rows * self.width + before - before[np.searchsorted(rows, rows)]


def shuffled_rows(
    items: np.ndarray, rows: np.ndarray, seed: int, fragments: np.ndarray = NO_FRAGMENTS
) -> tuple[np.ndarray, np.ndarray]:
    """Puts the rows in seeded order, and deals each text out to its places in that order.

    Returns the spans, as items, and their rows.
    """
    whole = np.flatnonzero(rows != SPLIT)
    sources, rows = np.r_[whole, fragments["item"]], np.r_[rows[whole], fragments["row"]]
    lengths = np.r_[items["length"][whole], fragments["length"]]
    numbers = document_numbers(items)
    rows = permutation(seed, count_rows(rows))[rows]
    order = np.argsort(numbers[sources] << 32 | rows, kind="stable")
    owners, rows = numbers[sources][order], rows[order]
    # What one text has in one row becomes one span.
    firsts = np.flatnonzero((np.diff(owners, prepend=-1) != 0) | (np.diff(rows, prepend=-1) != 0))
    owners, lengths = owners[firsts], np.add.reduceat(lengths[order], firsts)
    spans, before = items.take(np.searchsorted(numbers, owners)), bounds_of(lengths)[:-1]
    offsets = spans["offset"] + before - before[np.searchsorted(owners, owners)]
    spans["offset"], spans["length"] = offsets, lengths
    spans["flags"] = CONTINUED * (offsets > 0) + UNFINISHED * (offsets + lengths < spans["whole"])
    return spans, rows[firsts]


def _by_part(items: np.ndarray) -> list[np.ndarray]:
    names = items["lane"].astype(np.int64) << 32 | items["part"]
    order = np.argsort(names, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(names[order])) + 1)


def _ranges(starts: np.ndarray, firsts: np.ndarray, lengths: np.ndarray) -> Iterator[tuple[Any, Any]]:
    """Indexes that copy each span from its first token in a piece to its start in the shard."""
    if lengths.mean() < SHORT_SPAN:
        within = np.arange(lengths.sum()) - np.repeat(bounds_of(lengths)[:-1], lengths)
        yield np.repeat(starts, lengths) + within, np.repeat(firsts, lengths) + within
    else:
        for start, first, length in zip(starts.tolist(), firsts.tolist(), lengths.tolist(), strict=True):
            yield slice(start, start + length), slice(first, first + length)


def read_shard(folder: Path, shard: ShardRecord, width: int, dtype: str) -> Block:
    arrays = arrays_of(dtype)
    file, documents = shard.files["ids"], shard.files["documents"]
    if shard.slots > MOST_SLOTS:
        raise Unreadable(file, f"is listed with more than the {MOST_SLOTS:,} slots that a shard can hold")
    try:
        with zipfile.ZipFile(folder / file) as archive:
            if sorted(archive.namelist()) != [f"{name}.npy" for name in arrays]:
                raise Unreadable(file, "does not hold exactly `ids` and `mask`")
            shape = shard.slots // width, width
            ids, mask = (_read_member(archive, *array, file, shape) for array in arrays.items())
    except OSError as error:
        raise Unreadable(file, f"cannot be read: {error.strerror or 'it is damaged'}") from None
    except (  # type: ignore[misc]
        ValueError,
        EOFError,
        RuntimeError,
        SyntaxError,
        tokenize.TokenError,
        zipfile.BadZipFile,
        zlib.error,
        isal_zlib.error,
    ):
        raise Unreadable(file, "is not a whole `.npz` of plain arrays") from None
    spans = read_array(folder, documents, SPAN, 0, shard.spans, "token_counts")
    if (folder / documents).stat().st_size != spans.nbytes:
        raise Unreadable(documents, "is longer than the index says")
    return Block(ids.reshape(-1), mask.reshape(-1), spans)


def _read_member(
    archive: zipfile.ZipFile, name: str, dtype: np.dtype, file: str, shape: tuple[int, int]
) -> np.ndarray:
    """Reads the header first, so that a wrong file cannot ask for any amount of memory."""
    with archive.open(f"{name}.npy") as member:
        header = np.lib.format.read_magic(member) == (1, 0) and np.lib.format.read_array_header_1_0(member)
        if header != (shape, False, dtype):
            raise Unreadable(file, f"does not have `{name}` as {dtype.name} of shape {shape}")
        start, entry = member.tell(), archive.getinfo(member.name)
        if entry.compress_type != zipfile.ZIP_DEFLATED:
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)
    size = shape[0] * shape[1] * dtype.itemsize
    return _inflated(archive, entry, start + size)[start:].view(dtype)


def _inflated(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, size: int) -> np.ndarray:
    """zipfile inflates with zlib, which takes three times as long. So it is asked for the bytes as they are stored."""
    stored = zipfile.ZipInfo(entry.filename)
    stored.header_offset, stored.compress_size = entry.header_offset, entry.compress_size
    stored.file_size = entry.compress_size
    inflater, data, at, crc = igzip_lib.IgzipDecompressor(), np.empty(size, np.uint8), 0, 0
    with archive.open(stored) as source:
        while not inflater.eof:
            packed = source.read(_CACHED) if inflater.needs_input else b""
            ended, chunk = inflater.needs_input and not packed, inflater.decompress(packed, _CACHED)
            if (ended and not chunk) or at + len(chunk) > size:
                raise EOFError
            data.data[at : at + len(chunk)] = chunk
            at, crc = at + len(chunk), isal_zlib.crc32(chunk, crc)
    if (at, entry.file_size, entry.CRC) != (size, size, crc):
        raise zipfile.BadZipFile
    return data


_LEVEL, _CHUNK, _CACHED = 1, 1 << 22, 1 << 18
_DEFLATE, _ZIP_VERSION, _FIRST_DAY = 8, 20, 0x21  # 1980-01-01, the earliest date that zip has


def write_npz(sink: Sink, arrays: dict[str, np.ndarray]) -> None:
    directory, position = b"", 0
    for name, array in arrays.items():
        member = f"{name}.npy".encode()
        chunks, crc, size = _deflated(array)
        packed = sum(map(len, chunks))
        entry = struct.pack(
            "<5H3I2H", _ZIP_VERSION, 0, _DEFLATE, 0, _FIRST_DAY, crc, packed, size, len(member), 0
        )
        header = b"PK\3\4" + entry + member
        for chunk in (header, *chunks):
            sink.write(chunk)
        where = struct.pack("<3H2I", 0, 0, 0, 0, position)
        directory += b"PK\1\2" + struct.pack("<H", _ZIP_VERSION) + entry + where + member
        position += len(header) + packed
    end = struct.pack("<4H2IH", 0, 0, len(arrays), len(arrays), len(directory), position, 0)
    sink.write(directory + b"PK\5\6" + end)


def _deflated(array: np.ndarray) -> tuple[list[bytes], int, int]:
    """The array's `.npy` form, compressed, with the checksum and size of the original."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    data = array.reshape(-1).view(np.uint8).data
    deflate, chunks, crc = isal_zlib.compressobj(_LEVEL, isal_zlib.DEFLATED, -15), [], 0
    for chunk in (header.getbuffer(), *(data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK))):
        chunks.append(deflate.compress(chunk))
        crc = isal_zlib.crc32(chunk, crc)
    return [*chunks, deflate.flush()], crc, header.tell() + len(data)
