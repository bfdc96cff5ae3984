"""datatrove's tokenized files, which nanotron reads. It weights folders, so each stream has its own."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.release.index import TokenizerRecord
from shardmill.tools.export.summary import Exported
from shardmill.tools.export.writer import Sequences, Stream, Writer


class NanotronWriter(Writer):
    splits_at_eos = True
    loads_tokenizer = True

    def __init__(self, folder: Path, stream: Stream) -> None:
        super().__init__(folder, stream)
        self._name, self._tokens = f"{stream.split}/{stream.name}/{stream.name}.ds", 0
        endings = ["", ".index", *[".loss"] * stream.masked]
        self._files = {ending: self.open(self._name + ending) for ending in endings}

    @staticmethod
    def check(tokenizer: TokenizerRecord) -> None:
        if "|" in tokenizer.name or not tokenizer.name.isprintable():
            raise ShardmillError(
                "nanotron cannot read a tokenizer's name or path that has `|` or a control character. "
                "Pass `--tokenizer-name`."
            )

    @staticmethod
    def notes(tokenizer: TokenizerRecord, streams: list[Exported]) -> Iterator[str]:
        if len(lanes := [s for s in streams if s.split == "train" and s.weight]) > 1:
            folders = ", ".join(f"{s.set}/train/{s.name}" for s in lanes)
            weights = ", ".join(f"{s.weight:.6f}" for s in lanes)
            yield f"nanotron draws the lanes by weight: dataset_folder: [{folders}], dataset_weights: [{weights}]"

    def add(self, sequences: Sequences) -> None:
        if sequences.continues:
            self._files[".index"].seek(-8, os.SEEK_CUR)  # the last document has not ended
        self._files[""].write(np.ascontiguousarray(sequences.ids, self.stream.dtype).data)
        self._files[".index"].write((self._tokens + np.cumsum(sequences.lengths)).astype("<u8").data)
        if sequences.mask is not None:
            self._files[".loss"].write(np.ascontiguousarray(sequences.mask, "u1").data)
        self._tokens += len(sequences.ids)

    def complete(self) -> None:
        metadata = f"{self.stream.tokenizer.name}|{self.stream.dtype.itemsize}\n{self._tokens}"
        self.open(f"{self._name}.metadata").write(metadata.encode())
