"""nanoGPT's `train.bin` and `val.bin`: uint16 ids, with no header."""

import pickle
from pathlib import Path

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.release.index import TokenizerRecord
from shardmill.tools.export.writer import Sequences, Stream, Writer

ASSUMED_VOCABULARY = 50_304


class NanoGptWriter(Writer):
    mixed = True

    def __init__(self, folder: Path, stream: Stream) -> None:
        super().__init__(folder, stream)
        self._file = self.open("train.bin" if stream.split == "train" else "val.bin")

    @staticmethod
    def check(tokenizer: TokenizerRecord) -> None:
        size = tokenizer.vocab_size
        if size > 1 << 16:
            raise ShardmillError(
                f"nanoGPT reads uint16, and this tokenizer has {size:,} ids. `--to llmc` and `--to nanotron` "
                "take that many."
            )

    def add(self, sequences: Sequences) -> None:
        self._file.write(np.ascontiguousarray(sequences.ids, "<u2").data)

    def complete(self) -> None:
        size = self.stream.tokenizer.vocab_size
        # Only where it is needed, since nanoGPT's sample.py takes this file to mean a model of characters.
        if self.stream.split == "train" and size > ASSUMED_VOCABULARY:
            self.open("meta.pkl").write(pickle.dumps({"vocab_size": size}, protocol=4))
