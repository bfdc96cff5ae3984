"""Writes a shard's .npy and documents files, and reads them back. Either costs twice the shard in memory."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from isal import isal_zlib

from shardmill.base.digests import digest
from shardmill.base.store import Store
from shardmill.lanes.parts import PieceSlice
from shardmill.layouts.rows.placement import RowGrid
from shardmill.layouts.shards import Block, Unit, Unreadable, read_file, whole_block, write_block
from shardmill.recipe.sets import RowsSpec
from shardmill.release.index import ShardContents, ShardRecord, TokenizerRecord
from shardmill.shard_formats import rows as rows_format
from shardmill.shard_formats.checksums import BlockChecksums

VERSION = 2
UNKNOWN, SHORT = "unk_tokens", "short_rows"  # a shard's figures. The set's details sum the first by lane


def file_names(spec: RowsSpec, index: int) -> dict[str, str]:
    return {role: spec.place(file) for role, file in rows_format.file_names(index).items()}


def unk_id(tokenizer: TokenizerRecord) -> int | None:
    """None unless that id can only mean unknown text."""
    unk = tokenizer.special.get("unk")
    return None if unk in [tokenizer.special.get(name) for name in ("bos", "eos", "pad")] else unk


def pad_id(tokenizer: TokenizerRecord) -> int | None:
    return tokenizer.special.get("pad", tokenizer.special.get("eos"))


def figures_of(block: Block, unk: int | None) -> dict[str, int]:
    unknown = {} if unk is None else {UNKNOWN: int(np.count_nonzero(block.ids == unk))}
    return {SHORT: len(block.gaps[0]), **unknown}


@dataclass(frozen=True)
class RowsUnit(Unit):
    runs: tuple[PieceSlice, ...]
    grid: RowGrid
    pad: int
    unk: int | None

    @cached_property
    def key(self) -> str:
        return digest(
            "rows",
            VERSION,
            [tuple(run) for run in self.runs],
            [*vars(self.grid).values()],
            self.pad,
            self.unk,
        )

    def sources(self) -> list[list[tuple[int, int, int]]]:
        return [[(0, run.file, run.piece) for run in self.runs]]

    def write(self, store: Store, folder: Path) -> list[ShardContents]:
        ids, tables = self._fill(store)
        table = np.concatenate(tables)
        spans, owners = self.grid.spans(table["length"])
        runs = np.repeat(np.arange(len(tables)), [len(each) for each in tables])[owners]
        spans["file"] = np.array([run.file for run in self.runs])[runs]
        spans["piece"] = np.array([run.piece for run in self.runs])[runs]
        spans["row"] = table["row"][owners]
        block = Block(ids, None, spans)
        contents = write_block(folder, block, rows_format.encode(ids.reshape(-1, self.grid.width)), 1)
        checksums = BlockChecksums(isal_zlib).add(ids, None, spans)
        return [contents.but(figures=figures_of(block, self.unk), blocks=checksums.text())]

    def _fill(self, store: Store) -> tuple[np.ndarray, list[np.ndarray]]:
        grid, tables = self.grid, []
        ids, at, skip = np.empty(grid.slots, rows_format.DTYPE), 0, grid.skip
        for run in self.runs:
            documents = run.documents(store)
            taken = documents.ids[skip : skip + grid.slots - at]
            ids[at : at + len(taken)] = taken
            at, skip = at + len(taken), 0
            tables.append(documents.table)
        for start, stop in zip(*grid.holes(), strict=True):
            ids[start:stop] = self.pad
        return ids, tables


def read_shard(spec: RowsSpec, folder: Path, shard: ShardRecord) -> Block:
    ids = read_file(folder, file := shard.files["ids"], rows_format.decode)
    if ids.shape[1] != spec.seq_len:
        raise Unreadable(file, f"has the shape {ids.shape}, but must hold rows of {spec.seq_len}")
    if not 0 < len(ids) <= spec.rows_per_shard:
        raise Unreadable(file, f"has {len(ids):,} rows, not 1 to {spec.rows_per_shard:,}")
    return whole_block(folder, shard, ids.reshape(-1), None)
