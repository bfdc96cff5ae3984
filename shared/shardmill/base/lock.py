"""The lock: the inputs that a release was made from, and the choices that a refresh must keep."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pydantic import Field, model_validator

from shardmill.base.models import Model, Stored
from shardmill.migrate.lock import upgrade

LOCK_FILE = "shardmill.lock"


def _rare(default: Any) -> Any:
    """A key that is left out at its default, since a lock may have a million files."""
    return Field(default, exclude_if=lambda value: value == default)


class PinnedPiece(NamedTuple):
    number: int  # within its file
    start: int  # in the file's `unit`
    rows: int
    digest: str


class PinnedFile(Model):
    """A file, or the lines that were appended to one: then `start` is where the earlier entry ends."""

    id: int  # unique in the lock, and never changed
    name: str  # relative to the source's path, so it says nothing about the machine
    batch: int  # which refresh first took it, from 0
    start: int = 0
    size: int
    revision: str | None = None  # the upstream commit
    version: str | None = None  # the upstream's hash of the file
    unit: Literal["byte", "line", "row"] = "byte"
    piece_count: int = 0  # 0 until a piece is read
    pieces: tuple[PinnedPiece, ...] = ()  # those that were read
    spread: bool = _rare(True)  # whether a seeded order may begin with one piece of each file of its batch
    all_columns: bool = _rare(False)  # whether the pieces' digests cover the columns that no lane uses too
    first_name: str = _rare("")  # of a file that was renamed
    # What was decided from the file itself, such as where its documents end, so that an append cannot change it.
    detected: dict[str, str] = _rare({})

    @property
    def seed_name(self) -> str:
        """What seeded orders draw from, so that a rename moves nothing."""
        return self.first_name or self.name


class PinnedTraining(Stored):
    """A tokenizer that `tokenizer.train` made."""

    settings: str  # a digest of the keys that it was trained with
    sha256: str = Field(pattern="^[0-9a-f]{64}$")  # of its tokenizer.json
    vocab_size: int
    lanes: dict[str, int]  # the bytes of text that each gave to the sample
    files: tuple[str, ...]  # a digest of the name and size of each file in the sample


class PinnedTokenizer(Model):
    name: str
    revision: str | None = None
    digest: str
    trained: PinnedTraining | None = None


class PinnedLane(Model):
    """What a lane is known by after a rename."""

    sources: tuple[str, ...]
    options: str = ""  # a digest, which tells apart lanes that have the same sources


class PinnedSet(Model):
    layout: str = ""  # empty if it is unknown
    lanes: dict[str, PinnedLane] = {}
    # "lane/" and a name of the layout's choice, for each shard ever made -> its index.
    shards: dict[str, int] = {}
    validation_size: int = 0
    # lane -> "file:piece:document:row:hash" of each validation document. An unknown row is 0.
    validation: dict[str, tuple[str, ...]] = {}
    # lane -> how they were chosen.
    validation_rules: dict[str, str] = {}
    # A digest of the options that shape a mixture -> the last batch that each full shard could draw from.
    horizons: dict[str, tuple[int, ...]] = {}
    # A `packed` set plans its shards one after another up to at least this many, and side by side from there on.
    shards_in_turn: int = 0
    # "lane/batch" of each corpus, in the order of their coming.
    corpora: tuple[str, ...] = ()
    # Those that do not go on from their lane's earlier data: its leftover does not open them, and they can repeat it.
    standalone: tuple[str, ...] = ()
    # lane -> the validation documents that it first had, for as long as some of them are missing.
    suspended: dict[str, tuple[str, ...]] = {}


def file_of(pin: str) -> int:
    """Of a validation document."""
    return int(pin.partition(":")[0])


def hash_of(pin: str) -> int:
    return int(pin.rpartition(":")[2], 16)


class Lock(Stored):
    format: int = 3
    tokenizer: PinnedTokenizer | None = None
    sources: dict[str, tuple[PinnedFile, ...]] = {}
    held_out: dict[str, str] = {}  # the digest of each entry's texts
    sets: dict[str, PinnedSet] = {}
    # The files that optional sources had before they went missing. They keep their place for their return.
    missing: dict[str, tuple[PinnedFile, ...]] = {}
    held_out_files: dict[str, tuple[PinnedFile, ...]] = {}  # those that have an upstream
    filter_files: tuple[PinnedTokenizer, ...] = ()  # such as a `score` filter's model

    _upgraded = model_validator(mode="before")(upgrade)

    def pins_of(self, source: str) -> tuple[PinnedFile, ...]:
        return self.sources.get(source) or self.missing.get(source, ())

    @property
    def next_id(self) -> int:
        return max((file.id for source in self.sources for file in self.pins_of(source)), default=-1) + 1

    @property
    def next_batch(self) -> int:
        return max((file.batch for source in self.sources for file in self.pins_of(source)), default=-1) + 1

    @cached_property
    def files(self) -> dict[int, tuple[str, PinnedFile]]:
        return {file.id: (source, file) for source, files in self.sources.items() for file in files}

    def locate(self, file_id: int, piece: int, row: int) -> str:
        source, file = self.files[file_id]
        return locate(file, self.sources[source], piece, row)


def locate(file: PinnedFile, siblings: Iterable[PinnedFile], piece: int, row: int) -> str:
    """Where a record is, in words: `part-1.jsonl, line 12`."""
    start = next(pinned.start for pinned in file.pieces if pinned.number == piece)
    if file.unit != "byte":
        return f"{file.name}, {file.unit} {start + row}"
    earlier = [other for other in siblings if other.name == file.name and other.start < file.start]
    before = [pinned.rows for other in [*earlier, file] for pinned in other.pieces if pinned.start < start]
    noun = file.detected.get("numbered", "line")
    if len(before) == piece + sum(other.piece_count or 1 for other in earlier):
        return f"{file.name}, {noun} {sum(before) + row}"
    return f"{file.name}, {noun} {row} after byte {start}"  # the lines before it were never read
