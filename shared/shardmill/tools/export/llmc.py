"""The files of llm.c and modded-nanogpt: 256 int32 of header, then ids."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from shardmill.base.documents import bounds_of
from shardmill.release.index import TokenizerRecord
from shardmill.tools.export.summary import Exported
from shardmill.tools.export.writer import Sequences, Stream, Writer

HEADER_BYTES = 1024
MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # by the bytes of an id
FILE_TOKENS = 100_000_000
# modded-nanogpt works only with GPT-2's tokenizer. It validates on a fixed number of tokens, and reads two more.
GPT2_EOS, VALIDATION_TOKENS = 50_256, 10_485_760 + 2
# It reads this much of each document, and has room for a batch of documents that average at least that.
LONGEST_DOCUMENT, SHORTEST_MEAN = 2048, 300
SEARCHED_TOKENS = 1 << 20


def _is_gpt2(tokenizer: TokenizerRecord) -> bool:
    return tokenizer.special.get("eos") == GPT2_EOS and tokenizer.vocab_size <= 1 << 16


class LlmcWriter(Writer):
    mixed = True
    splits_at_eos = True

    def __init__(self, folder: Path, stream: Stream) -> None:
        super().__init__(folder, stream)
        self._file: BinaryIO | None = None
        self._room = 0

    @staticmethod
    def notes(tokenizer: TokenizerRecord, streams: list[Exported]) -> Iterator[str]:
        for each in streams if _is_gpt2(tokenizer) else ():
            own, mean = sum(lane.tokens for lane in each.lanes.values()), each.tokens // each.sequences
            if each.split == "train" and not SHORTEST_MEAN <= mean <= LONGEST_DOCUMENT:
                key = "max_num_docs" if mean < SHORTEST_MEAN else "train_max_seq_len"
                yield f"The documents of `{each.set}` average {mean:,} tokens. In modded-nanogpt, raise `{key}`."
            if each.split == "validation" and each.tokens > own + each.sequences:
                yield (
                    f"The {own:,} validation tokens of `{each.set}` are repeated, to fill the "
                    f"{VALIDATION_TOKENS - 2:,} that modded-nanogpt reads."
                )

    def adapt(self, documents: Iterable[Sequences]) -> Iterator[Sequences]:
        marked = self._marked(documents) if "eos" in self.stream.tokenizer.special else iter(documents)
        if self.stream.split == "validation" and _is_gpt2(self.stream.tokenizer):
            return _filled(marked)
        return marked

    def _marked(self, documents: Iterable[Sequences]) -> Iterator[Sequences]:
        """Puts an EOS before each document that neither follows one nor begins with a marker of its own."""
        special, last = self.stream.tokenizer.special, -1
        eos, markers = special["eos"], [special[name] for name in ("bos", "eos") if name in special]
        for each in documents:
            starts = bounds_of(each.lengths)[:-1]
            before = np.append(last, each.ids[starts[1:] - 1].astype(np.int64))
            bare = (before != eos) & ~np.isin(each.ids[starts], markers)
            bare[0] &= not each.continues
            last = int(each.ids[-1])
            yield each._replace(
                ids=np.insert(each.ids, starts[bare], eos), mask=None, lengths=each.lengths + bare
            )

    def add(self, sequences: Sequences) -> None:
        ids = np.ascontiguousarray(sequences.ids, self.stream.dtype)
        while len(ids):
            if not (self._file and self._room):
                self._file, self._room = self._next_file(), FILE_TOKENS
            self._file.write((part := ids[: self._room]).data)
            ids, self._room = ids[len(part) :], self._room - len(part)

    def complete(self) -> None:
        self.open_files.close()
        # The loaders need a whole step's tokens in every file, so a short last one joins the one before it.
        if len(self.paths) > 1 and self._room > FILE_TOKENS // 2:
            last = self.paths.pop()
            with last.open("rb") as rest, self.paths[-1].open("ab") as file:
                rest.seek(HEADER_BYTES)
                shutil.copyfileobj(rest, file)
            last.unlink()
        if len(self.paths) == 1 and self.stream.split == "train":
            self._halve()
        size = self.stream.dtype.itemsize
        for path in self.paths:
            header = [*MAGIC_AND_VERSION[size], (path.stat().st_size - HEADER_BYTES) // size]
            with path.open("r+b") as file:
                file.write(np.array(header, "<i4").data)

    def _next_file(self) -> BinaryIO:
        self.open_files.close()
        split, first = ("train", 1) if self.stream.split == "train" else ("val", 0)
        file = self.open(f"{self.stream.set}_{split}_{first + len(self.paths):06}.bin")
        file.write(bytes(HEADER_BYTES))
        return file

    def _halve(self) -> None:
        """modded-nanogpt opens the next training file ahead, and fails if there is none to begin with."""
        dtype = self.stream.dtype
        with self.paths[0].open("r+b") as first, self._next_file() as second:
            half = (self.paths[0].stat().st_size - HEADER_BYTES) // dtype.itemsize // 2
            first.seek(HEADER_BYTES + half * dtype.itemsize)
            near = np.frombuffer(first.read(min(half // 2, SEARCHED_TOKENS) * dtype.itemsize), dtype)
            ends = np.flatnonzero(near == self.stream.tokenizer.special.get("eos", -1))
            cut = first.seek(HEADER_BYTES + (half + (int(ends[0]) if len(ends) else 0)) * dtype.itemsize)
            shutil.copyfileobj(first, second)
            first.truncate(cut)


def _filled(documents: Iterable[Sequences]) -> Iterator[Sequences]:
    """Repeats a short validation split whole, which leaves its mean loss as it is."""
    held, tokens = [], 0
    for each in documents:
        yield each
        if (tokens := tokens + len(each.ids)) < VALIDATION_TOKENS:
            held.append(each)
    if 0 < tokens < VALIDATION_TOKENS:
        ids = np.concatenate([each.ids for each in held])
        if ids[0] == ids[-1] == GPT2_EOS:
            ids = ids[1:]  # the EOS that ends one copy begins the next
        ids = np.tile(ids, -(-(VALIDATION_TOKENS - tokens) // len(ids)))
        yield Sequences(ids, None, np.array([len(ids)]), held[-1].lanes[-1:], held[-1].names, continues=True)
