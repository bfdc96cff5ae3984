"""The release's index: what is in it, in enough detail to check and read it with no recipe or store."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, NonNegativeInt, model_validator

from shardmill.base.digests import digest
from shardmill.base.errors import ShardmillError
from shardmill.base.models import InsidePath, Model, Stored
from shardmill.base.notes import Note
from shardmill.lanes.account import LaneAccount
from shardmill.lanes.fates import FatesRecord
from shardmill.lanes.funnel import Funnel
from shardmill.migrate.release import upgrade
from shardmill.recipe.fields import Name
from shardmill.recipe.lane import Kind
from shardmill.recipe.sets import AnySet
from shardmill.shard_formats.release import FORMAT, INDEX_FILE, LARGEST_JSON
from shardmill.tokenizing.chat.masks import MaskRules

TOKENIZER_FOLDER = "tokenizer"
Split = Literal["train", "validation"]


class Counts(Model):
    documents: NonNegativeInt = 0  # those that start here
    tokens: NonNegativeInt = 0  # without padding
    trained_tokens: NonNegativeInt = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts.model_construct(
            documents=self.documents + other.documents,
            tokens=self.tokens + other.tokens,
            trained_tokens=self.trained_tokens + other.trained_tokens,
        )


def lane_totals(shards: Iterable[dict[str, Counts]]) -> dict[str, Counts]:
    totals: dict[str, Counts] = {}
    for shard in shards:
        for lane, counts in shard.items():
            totals[lane] = totals[lane] + counts if lane in totals else counts
    return totals


class ShardContents(Model):
    """What a shard's writer says it wrote."""

    start: Annotated[int, Field(ge=0, lt=1 << 62)] = 0  # its first slot, where shards share a file
    slots: NonNegativeInt  # tokens and padding
    first_span: NonNegativeInt = 0  # its first entry in the documents file
    spans: NonNegativeInt
    counts: tuple[Counts, ...]  # for each of the shard's lanes
    fingerprint: str
    # The checksums of its parts: see `shard_formats.checksums`.
    blocks: str = Field("", exclude_if=lambda text: not text)
    figures: dict[str, NonNegativeInt] = {}  # the layout's own counts, which its `check_block` recounts


class ShardRecord(ShardContents):
    index: int  # where files are numbered by index, validation shards count down from -1
    split: Split
    lanes: tuple[str, ...]
    files: dict[str, InsidePath]  # by role; always "ids" and "documents"

    @property
    def by_lane(self) -> dict[str, Counts]:
        return dict(zip(self.lanes, self.counts, strict=True))

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if len(self.lanes) != len(self.counts) or not {"ids", "documents"} <= self.files.keys():
            raise ValueError("a shard needs its files, and counts for each lane")
        return self


class Comparison(Model):
    """What `source_fidelity` found true when the release was built, for those who lack the sources."""

    documents: NonNegativeInt  # that were held against their records
    shards: str  # `SetRecord.lane_digest` of the shards that they were read from


class LaneRecord(Model):
    kind: Kind
    sources: tuple[str, ...]
    weight: float | None = None
    repeat: int = 1  # in a set with no `mix`
    link: str | None = None
    withheld: str | None = None
    absent: bool = False  # withheld, and this is the published copy
    dedup: bool = False
    continuous: tuple[int, ...] = ()  # the files, by id, whose documents are passages of one text
    mask_rules: MaskRules | None = None
    account: LaneAccount
    funnel: Funnel = Funnel()
    fates: FatesRecord | None = None  # a published copy lacks them if the release has private parts
    compared: Comparison | None = None


class SetRecord(Model):
    name: Name
    spec: AnySet
    lanes: dict[Name, LaneRecord]
    shards: tuple[ShardRecord, ...]
    details: dict[str, JsonValue] = {}  # the layout's own

    @model_validator(mode="after")
    def _known_lanes(self) -> Self:
        if any(lane not in self.lanes for shard in self.shards for lane in shard.lanes):
            raise ValueError("a shard names a lane that the set lacks")
        return self

    def totals(self, split: Split | None = None) -> dict[str, Counts]:
        shards = (shard.by_lane for shard in self.shards if split in (None, shard.split))
        return dict.fromkeys(self.lanes, Counts()) | lane_totals(shards)

    def lane_digest(self, lane: str) -> str:
        return digest([shard.fingerprint for shard in self.shards if lane in shard.lanes])


class SourceRecord(Model):
    origin: str
    config: str | None = None
    split: str | None = None
    revisions: tuple[str, ...] = ()
    files: int
    formats: tuple[str, ...] = ()
    license: str | None = None
    notice: str | None = None
    copy_to: InsidePath | None = None


class TokenizerRecord(Model):
    name: str
    revision: str | None = None
    sha256: str
    vocab_size: int
    special: dict[str, int]


class HeldOutRecord(Model):
    origin: str
    words: int
    action: Literal["drop", "report"]
    lanes: tuple[str, ...]
    texts: int
    file: InsidePath  # the hashes of the texts' runs of words


class Index(Stored):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: int = FORMAT
    name: Name
    description: str = ""
    sample: bool = False
    scale: float = 1.0
    seed: int
    license: str
    language: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    tokenizer: TokenizerRecord
    sources: dict[Name, SourceRecord]
    held_out: dict[Name, HeldOutRecord] = {}
    sets: dict[Name, SetRecord]
    notes: tuple[Note, ...] = Field((), alias="doubts")  # the name in the file and in `inspect --json`
    private_notes: bool = Field(False, exclude_if=lambda value: not value)  # whether they may quote records

    _upgraded = model_validator(mode="before")(upgrade)

    def notices(self, record: SetRecord | None = None) -> list[str]:
        """What the recipe states about the sources of one set, or of any."""
        subjects = self._subjects(record)
        own = (source.notice for name, source in self.sources.items() if name in subjects)
        return list(dict.fromkeys(filter(None, own)))

    def notes_on(self, record: SetRecord | None = None) -> list[str]:
        subjects = self._subjects(record)
        return list(dict.fromkeys(note.text for note in self.notes if note.subject in subjects))

    def _subjects(self, record: SetRecord | None) -> set[str]:
        records = [record] if record else self.sets.values()
        names = {
            name
            for each in records
            for lane, entry in each.lanes.items()
            for name in (each.name, lane, entry.link or "", *entry.sources)
        }
        return names | {"", *self.held_out, *(() if record else (each.subject for each in self.notes))}


@dataclass(frozen=True)
class Located:
    root: Path
    index: Index
    sets: list[str]  # those in the folder or below it


def locate_release(folder: Path) -> Located | None:
    """None if no index in `folder` or above it has a set there."""
    folder = Path(os.path.realpath(folder))
    root = next((above for above in (folder, *folder.parents) if os.path.isfile(above / INDEX_FILE)), None)
    if root is None:
        return None
    if (root / INDEX_FILE).stat().st_size > LARGEST_JSON:
        raise ShardmillError(f"{INDEX_FILE} is damaged: it has more than {LARGEST_JSON:,} bytes.")
    index = Index.read(root / INDEX_FILE)
    if not index.sets:
        raise ShardmillError(f"{INDEX_FILE} is damaged: it lists no set.")
    sets = [
        name for name, record in index.sets.items() if (root / record.spec.place("")).is_relative_to(folder)
    ]
    return Located(root, index, sets) if sets else None
