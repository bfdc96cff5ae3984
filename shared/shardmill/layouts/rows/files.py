"""Writes a shard's .npy and documents files, and reads them back. Either costs twice the shard in memory."""

import io
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from shardmill.base.digests import digest, draw
from shardmill.base.documents import bounds_of
from shardmill.base.shuffling import uniform
from shardmill.base.store import Store
from shardmill.lanes.parts import PieceSlice
from shardmill.layouts.shards import (
    CONTINUED,
    HEADLESS,
    SPAN,
    UNFINISHED,
    Block,
    Fingerprint,
    Output,
    Unit,
    Unreadable,
    read_array,
)
from shardmill.reader.checksums import BlockChecksums
from shardmill.recipe.sets import RowsSpec
from shardmill.release.index import ShardContents, ShardRecord, TokenizerRecord


@dataclass(frozen=True)
class Grid:
    rows: int
    width: int
    skip: int  # tokens of the first document that belong to earlier shards
    begun: bool  # whether an earlier shard holds any of them
    short_rows: float = 0
    seed: int = 0
    index: int = 0

    @property
    def slots(self) -> int:
        return self.rows * self.width

    def row_lengths(self) -> np.ndarray:
        """Each row's tokens. The draws depend only on the seed, the shard's index and the row's number."""
        if not self.short_rows:
            return np.full(self.rows, self.width)
        rows = np.arange(self.rows)
        short = uniform(draw(self.seed, "short row", self.index), rows) < self.short_rows
        lengths = 1 + uniform(draw(self.seed, "short length", self.index), rows) * (self.width - 1)
        return np.where(short, np.minimum(lengths.astype(np.int64), self.width - 1), self.width)

    def holes(self) -> tuple[np.ndarray, np.ndarray]:
        """The start and stop of each short row's padding."""
        filled = self.row_lengths()
        short = np.flatnonzero(filled < self.width)
        return short * self.width + filled[short], (short + 1) * self.width

    def spans(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The spans of documents that cover the grid, and each span's position among those documents."""
        bounds, filled = bounds_of(lengths) - self.skip, self.row_lengths()
        edges = np.sort(np.concatenate([bounds.clip(0, self.slots), *self.holes()]), kind="stable")
        edges = edges[np.diff(edges, prepend=-1) > 0]
        kept = edges[:-1] % self.width < filled[edges[:-1] // self.width]
        starts, stops = edges[:-1][kept], edges[1:][kept]
        owners = np.searchsorted(bounds, starts, "right") - 1
        first = np.diff(owners, prepend=0 if self.begun else -1) > 0
        spans = np.zeros(len(starts), SPAN)
        spans["start"], spans["length"] = starts, stops - starts
        spans["flags"] = (
            CONTINUED * ~first
            | HEADLESS * (first & (starts > bounds[owners]))
            | UNFINISHED * (stops < bounds[owners + 1])
        )
        return spans, owners


VERSION = 2
UNKNOWN, SHORT = "unk_tokens", "short_rows"  # a shard's figures. The set's details sum the first by lane
DTYPE = np.dtype("<u2")


def file_names(spec: RowsSpec, index: int) -> dict[str, str]:
    stem = f"train_{index:04d}" if index >= 0 else f"val_{-1 - index:04d}"
    return {"ids": spec.place(f"{stem}.npy"), "documents": spec.place(f"documents/{stem}.spans")}


def unk_id(tokenizer: TokenizerRecord) -> int | None:
    """None unless that id can only mean unknown text."""
    unk = tokenizer.special.get("unk")
    return None if unk in [tokenizer.special.get(name) for name in ("bos", "eos", "pad")] else unk


def pad_id(tokenizer: TokenizerRecord) -> int | None:
    return tokenizer.special.get("pad", tokenizer.special.get("eos"))


def padding(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """The start and stop of each stretch outside the spans. Ids cannot tell it where PAD is EOS."""
    starts, stops = np.append(0, block.stops), np.append(block.starts, len(block.ids))
    return starts[stops > starts], stops[stops > starts]


def figures_of(block: Block, unk: int | None) -> dict[str, int]:
    unknown = {} if unk is None else {UNKNOWN: int(np.count_nonzero(block.ids == unk))}
    return {SHORT: len(padding(block)[0]), **unknown}


@dataclass(frozen=True)
class RowsUnit(Unit):
    runs: tuple[PieceSlice, ...]
    grid: Grid
    pad: int
    unk: int | None

    @cached_property
    def key(self) -> str:
        return digest(
            "rows", VERSION, [tuple(run) for run in self.runs], astuple(self.grid), self.pad, self.unk
        )

    def sources(self) -> list[list[tuple[int, int, int]]]:
        return [[(0, run.file, run.piece) for run in self.runs]]

    def write(self, store: Store, output: Output) -> list[ShardContents]:
        ids, tables = self._fill(store)
        table = np.concatenate(tables)
        spans, owners = self.grid.spans(table["length"])
        runs = np.repeat(np.arange(len(tables)), [len(each) for each in tables])[owners]
        spans["file"] = np.array([run.file for run in self.runs])[runs]
        spans["piece"] = np.array([run.piece for run in self.runs])[runs]
        spans["row"] = table["row"][owners]
        with output.open("ids") as sink:
            sink.write(_header(self.grid.rows, self.grid.width))
            sink.write(ids)
        with output.open("documents") as sink:
            sink.write(spans)
        block = Block(ids, None, spans)
        counts, fingerprint = tuple(block.counts(1)), Fingerprint([block]).value()
        return [
            ShardContents(
                slots=len(ids),
                spans=len(spans),
                counts=counts,
                fingerprint=fingerprint,
                figures=figures_of(block, self.unk),
                blocks=BlockChecksums().add(ids, None, spans).text(),
            )
        ]

    def _fill(self, store: Store) -> tuple[np.ndarray, list[np.ndarray]]:
        grid, tables = self.grid, []
        ids, at, skip = np.empty(grid.slots, DTYPE), 0, grid.skip
        for run in self.runs:
            documents = run.documents(store)
            taken = documents.ids[skip : skip + grid.slots - at]
            ids[at : at + len(taken)] = taken
            at, skip = at + len(taken), 0
            tables.append(documents.table)
        for start, stop in zip(*grid.holes(), strict=True):
            ids[start:stop] = self.pad
        return ids, tables


def _header(rows: int, width: int) -> bytes:
    """Version 1.0 of the .npy format, spelled out because numpy's own padding has changed between versions."""
    text = f"{{'descr': '<u2', 'fortran_order': False, 'shape': ({rows}, {width}), }}".ljust(117) + "\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


def read_shard(spec: RowsSpec, folder: Path, shard: ShardRecord) -> Block:
    file, documents = shard.files["ids"], shard.files["documents"]
    rows, offset = _shape(spec, folder, file)
    spans = read_array(folder, documents, SPAN, 0, shard.spans, "token_counts")
    if (folder / documents).stat().st_size != spans.nbytes:
        raise Unreadable(documents, "is longer than the index says")
    return Block(np.fromfile(folder / file, DTYPE, rows * spec.seq_len, offset=offset), None, spans)


def _shape(spec: RowsSpec, folder: Path, file: str) -> tuple[int, int]:
    """The file's rows, and the size of its header."""
    try:
        with (folder / file).open("rb") as stream:
            head, size = io.BytesIO(stream.read(4096)), stream.seek(0, 2)
    except OSError as error:
        raise Unreadable(file, f"cannot be read: {error.strerror}") from None
    try:
        if npy.read_magic(head) != (1, 0):
            raise ValueError
        shape, by_column, dtype = npy.read_array_header_1_0(head)
    except Exception:  # numpy's parser raises errors of several kinds
        raise Unreadable(file, "is not a .npy file of version 1.0") from None
    if dtype != DTYPE:
        raise Unreadable(file, f"holds {dtype}, not uint16")
    if by_column or len(shape) != 2 or shape[1] != spec.seq_len:
        raise Unreadable(file, f"has the shape {shape}, but must hold rows of {spec.seq_len} in C order")
    if not 0 < shape[0] <= spec.rows_per_shard:
        raise Unreadable(file, f"has {shape[0]:,} rows, not 1 to {spec.rows_per_shard:,}")
    if size != head.tell() + shape[0] * shape[1] * DTYPE.itemsize:
        raise Unreadable(file, "is not as long as its header says")
    return shape[0], head.tell()
