"""What an export format must provide."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, ClassVar, NamedTuple

import numpy as np

from shardmill.release.index import Split, TokenizerRecord
from shardmill.tools.export.summary import Exported


class Stream(NamedTuple):
    set: str
    split: Split
    name: str  # a `flat` set's lane, or "all"
    tokenizer: TokenizerRecord
    masked: bool  # whether its sequences have masks. All do or none

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.tokenizer.vocab_size <= 1 << 16 else "<u4")


class Sequences(NamedTuple):
    """Documents end to end, without padding."""

    ids: np.ndarray
    mask: np.ndarray | None  # None where every token is trained
    lengths: np.ndarray
    lanes: np.ndarray  # for each document, an index into `names`
    names: tuple[str, ...]  # the set's lanes
    continues: bool = False  # the first one is the rest of the last one that came before


class Writer:
    """Writes one stream of documents, in bounded memory, to files below its set's `folder`."""

    # Whether the trainer reads one stream, so that the export must mix the lanes.
    mixed: ClassVar[bool] = False
    # Whether it runs sequences together and cuts its own windows. Those that do not take no weights either.
    joins_sequences: ClassVar[bool] = True
    reads_masks: ClassVar[bool] = False
    # Whether it can find documents by their EOS, to keep them from attending to each other.
    splits_at_eos: ClassVar[bool] = False
    # Whether it loads the tokenizer by the name that the stream gives.
    loads_tokenizer: ClassVar[bool] = False

    def __init__(self, folder: Path, stream: Stream) -> None:
        self.folder, self.stream = folder, stream
        self.paths: list[Path] = []  # of the files that it has made
        self.open_files = contextlib.ExitStack()

    @staticmethod
    def check(tokenizer: TokenizerRecord) -> None:
        """Refuses a tokenizer that the format cannot hold."""

    @staticmethod
    def notes(tokenizer: TokenizerRecord, streams: list[Exported]) -> Iterable[str]:
        """What the trainer must be told about one set."""
        return ()

    @staticmethod
    def describe(folder: Path, streams: list[Exported]) -> None:
        """Writes the files that cover the whole export."""

    def adapt(self, documents: Iterable[Sequences]) -> Iterator[Sequences]:
        """The sequences that `add` is given."""
        yield from documents

    def path(self, name: str) -> Path:
        """Where a new file goes. Its folder is made."""
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        self.paths.append(path)
        return path

    def open(self, name: str) -> BinaryIO:
        return self.open_files.enter_context(self.path(name).open("wb"))

    def add(self, sequences: Sequences) -> None:
        raise NotImplementedError

    def complete(self) -> None:
        """Writes what is left after the last sequence."""

    def finish(self) -> list[Path]:
        """Completes and closes the files, and lists them."""
        with self.open_files:
            self.complete()
        return self.paths
