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
        self._path = self.path("train.bin" if stream.split == "train" else "val.bin")
        self._file = self._path.open("wb")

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

    def finish(self) -> list[Path]:
        self.close()
        size = self.stream.tokenizer.vocab_size
        if self.stream.split != "train" or size <= ASSUMED_VOCABULARY:
            return [self._path]
        # Only where it is needed, since nanoGPT's sample.py takes this file to mean a model of characters.
        self.path("meta.pkl").write_bytes(pickle.dumps({"vocab_size": size}, protocol=4))
        return [self._path, self.path("meta.pkl")]

    def close(self) -> None:
        self._file.close()
