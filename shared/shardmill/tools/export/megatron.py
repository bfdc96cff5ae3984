"""Megatron's indexed datasets: `.bin` holds the values, and `.idx` says where each sequence is."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.release.index import TokenizerRecord
from shardmill.tools.export.summary import Exported
from shardmill.tools.export.writer import Sequences, Stream, Writer

# Magic, version, the values' type, the number of sequences, and the number of document boundaries.
HEADER = struct.Struct("<9sQBQQ")
MAGIC, VERSION = b"MMIDIDX\0\0", 1
TYPE_CODES = {"u1": 1, "<i4": 4, "<u2": 8}
ENTRIES_READ = 1 << 20
LONGEST = 1 << 31


class _Dataset:
    """After its header, the index has int32 lengths, int64 byte offsets and int64 document boundaries."""

    def __init__(self, writer: Writer, prefix: str, dtype: str) -> None:
        self._values, self._index = writer.open(f"{prefix}.bin"), writer.open(f"{prefix}.idx")
        self._dtype, self._count = dtype, 0
        self._index.seek(HEADER.size)
        self._last = 0

    def add(self, values: np.ndarray, sequences: Sequences) -> None:
        self._values.write(np.ascontiguousarray(values, self._dtype).data)
        lengths = sequences.lengths.astype("<i4")
        if sequences.continues and self._last + int(lengths[0]) < LONGEST:
            self._index.seek(-lengths.itemsize, os.SEEK_CUR)
            lengths[0] += self._last
            self._count -= 1
        self._index.write(lengths.data)
        self._count, self._last = self._count + len(lengths), int(lengths[-1])

    def complete(self) -> None:
        self._index.flush()
        offset = 0
        for first, stop in _stretches(self._count):
            lengths = np.fromfile(self._index.name, "<i4", stop - first, offset=HEADER.size + 4 * first)
            sizes = lengths.astype("<i8") * np.dtype(self._dtype).itemsize
            self._index.write((offset + np.cumsum(sizes) - sizes).astype("<i8").data)
            offset += int(sizes.sum())
        for first, stop in _stretches(self._count + 1):
            self._index.write(np.arange(first, stop, dtype="<i8").data)
        self._index.seek(0)
        self._index.write(HEADER.pack(MAGIC, VERSION, TYPE_CODES[self._dtype], self._count, self._count + 1))


def _stretches(count: int) -> Iterator[tuple[int, int]]:
    return ((first, min(count, first + ENTRIES_READ)) for first in range(0, count, ENTRIES_READ))


class MegatronWriter(Writer):
    splits_at_eos = True

    def __init__(self, folder: Path, stream: Stream) -> None:
        super().__init__(folder, stream)
        prefix = f"{stream.split}/{stream.name}"
        self._datasets = [_Dataset(self, prefix, "<u2" if stream.dtype.itemsize == 2 else "<i4")]
        if stream.masked:
            self._datasets.append(_Dataset(self, f"{prefix}.mask", "u1"))

    @staticmethod
    def notes(tokenizer: TokenizerRecord, streams: list[Exported]) -> Iterator[str]:
        blend = [f"{s.weight:.6g} {s.set}/train/{s.name}" for s in streams if s.split == "train" and s.weight]
        if len(blend) > 1:
            yield f"Megatron draws the lanes by weight: --train-data-path {' '.join(blend)}"

    def add(self, sequences: Sequences) -> None:
        if sequences.lengths.max() >= LONGEST:
            raise ShardmillError(
                "Megatron's index cannot describe a document of 2,147,483,648 tokens or more."
            )
        self._datasets[0].add(sequences.ids, sequences)
        if sequences.mask is not None:
            self._datasets[1].add(sequences.mask, sequences)

    def complete(self) -> None:
        for dataset in self._datasets:
            dataset.complete()
