"""Parquet with a row for each document, in the columns that Hugging Face's trainers take as pre-tokenized."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from shardmill.base.documents import bounds_of
from shardmill.base.errors import ShardmillError
from shardmill.release.manifest import CARD_FILE
from shardmill.tools.export.passages import RUN_TOKENS
from shardmill.tools.export.summary import EXPORT_FILE, Exported
from shardmill.tools.export.writer import Sequences, Stream, Writer

IGNORED = -100  # the label that PyTorch's cross-entropy skips
SCHEMA = pa.schema(
    [
        ("input_ids", pa.list_(pa.int32())),
        ("labels", pa.list_(pa.int32())),
        ("lane", pa.string()),
        # All ones. axolotl takes a file as tokenized only if it has this column.
        ("attention_mask", pa.list_(pa.int8())),
    ]
)
GROUP_TOKENS = 1 << 21
FILE_TOKENS = 1 << 27
CARD = f"""
Tokenized documents, one in each row, exported by Shardmill. `labels` has {IGNORED} where a token is not trained.
`{EXPORT_FILE}` names the tokenizer and counts the tokens.
"""


class ParquetWriter(Writer):
    joins_sequences = False
    reads_masks = True

    def __init__(self, folder: Path, stream: Stream) -> None:
        super().__init__(folder, stream)
        self._file: pq.ParquetWriter | None = None
        self._group: list[pa.RecordBatch] = []
        self._in_group = self._in_file = 0

    @staticmethod
    def describe(folder: Path, streams: list[Exported]) -> None:
        """Without a card, `datasets` guesses the splits from the names of sets, lanes and folders."""
        configs = [
            {
                "config_name": name,
                "data_files": [
                    {"split": split, "path": f"{name}/{split}/*.parquet"}
                    for split in sorted({each.split for each in streams if each.set == name})
                ],
            }
            for name in dict.fromkeys(each.set for each in streams)
        ]
        header = yaml.safe_dump({"configs": configs}, sort_keys=False)
        (folder / CARD_FILE).write_text(f"---\n{header}---\n{CARD}", "utf-8")

    def adapt(self, documents: Iterable[Sequences]) -> Iterator[Sequences]:
        """A row cannot be added to, so each waits for its rest. A very long text goes on in the next row."""
        held = None
        for each in documents:
            if held and each.continues and held.lengths[-1] < RUN_TOKENS:
                held = _joined(held, each)
                continue
            if held:
                yield held
            held = each._replace(continues=False)
        if held:
            yield held

    def add(self, sequences: Sequences) -> None:
        if len(sequences.ids) >= 1 << 31:
            raise ShardmillError("A Parquet list cannot hold a document of 2,147,483,648 tokens or more.")
        ids, offsets = sequences.ids.astype(np.int32), pa.array(bounds_of(sequences.lengths).astype(np.int32))
        labels = ids if sequences.mask is None else np.where(sequences.mask, ids, np.int32(IGNORED))
        *lists, ones = (
            pa.ListArray.from_arrays(offsets, each) for each in (ids, labels, np.ones(len(ids), "i1"))
        )
        self._group.append(
            pa.record_batch([*lists, pa.array(sequences.names).take(sequences.lanes), ones], SCHEMA)
        )
        self._in_group += len(ids)
        if self._in_group >= GROUP_TOKENS:
            self._write_group()

    def complete(self) -> None:
        if self._group:
            self._write_group()

    def _write_group(self) -> None:
        if not self._file or self._in_file >= FILE_TOKENS:
            self.open_files.close()
            self._file = pq.ParquetWriter(
                self.path(f"{self.stream.split}/{self.stream.name}-{len(self.paths):05}.parquet"),
                SCHEMA,
                compression="zstd",
                use_dictionary=["lane", "attention_mask.list.element"],
                write_statistics=["lane"],
            )
            self.open_files.enter_context(self._file)
            self._in_file = 0
        self._file.write_table(pa.Table.from_batches(self._group))
        self._group, self._in_file, self._in_group = [], self._in_file + self._in_group, 0


def _joined(first: Sequences, rest: Sequences) -> Sequences:
    lengths = np.concatenate([first.lengths[:-1], rest.lengths])
    lengths[len(first.lengths) - 1] += first.lengths[-1]
    mask = None if first.mask is None or rest.mask is None else np.concatenate([first.mask, rest.mask])
    lanes = np.concatenate([first.lanes[:-1], rest.lanes])
    return Sequences(np.concatenate([first.ids, rest.ids]), mask, lengths, lanes, first.names)
