"""One input file, wherever it is."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, Self

from shardmill.base.digests import stamp
from shardmill.base.errors import ShardmillError

# What else a text file's source holds: nothing, other texts, many short ones, or files of records.
Among = Literal["alone", "few", "many", "articles", "records"]


@dataclass(frozen=True)
class InputFile:
    name: str  # goes into the lock and into messages, so it holds no local folder and no credential
    size: int
    version: str  # equal only for equal bytes; lets the store skip reading the file
    # The columns that the recipe names. None if it may read any, so that all must be decoded.
    used: tuple[str, ...] | None = field(default=None, kw_only=True)
    among: Among = field(default="alone", kw_only=True)
    detected: tuple[tuple[str, str], ...] = field(default=(), kw_only=True)  # as the lock has it
    # Keys of `Reading` that the file's home gives, for where the recipe has none.
    options: tuple[tuple[str, Any], ...] = field(default=(), kw_only=True)

    @property
    def upstream(self) -> tuple[str | None, str | None]:
        """The commit and the hash to put in the lock, where the file's home has them."""
        return None, None

    @property
    def place(self) -> str:
        """What stays the same when the file is appended to. It is only ever stored as part of a digest."""
        return self.version

    @property
    def to_download(self) -> int:
        """The bytes that opening it would add to the store."""
        return 0

    def in_full(self) -> Self:
        """The file for a reader that will take all of it, piece by piece."""
        return self

    def open(self) -> contextlib.AbstractContextManager[BinaryIO]:
        """A seekable reader with no short reads. It raises if the file is no longer the one that was listed."""
        raise NotImplementedError

    def changed(self) -> ShardmillError:
        return ShardmillError(
            f"{self.name} changed while it was being read. Build again once it is complete."
        )


class Listing(NamedTuple):
    """What one path names."""

    files: list[InputFile]
    skipped: list[str]  # the names that a folder or wildcard matched, and that are not taken as data


@dataclass(frozen=True)
class LocalFile(InputFile):
    path: Path

    @property
    def place(self) -> str:
        return ascii(self.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            raise self.changed() from None
        except OSError as error:
            raise ShardmillError(f"{self.name} cannot be read: {error.strerror}.") from None
        with file:
            try:
                yield file
            finally:
                if stamp(os.fstat(file.fileno())) != self.version:
                    raise self.changed() from None
