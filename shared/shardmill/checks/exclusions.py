"""Confirms, from the shards, what a set promises not to train on."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from shardmill.base.digests import stamp
from shardmill.base.documents import hashes_of
from shardmill.filters.duplicates import SeenHashes, is_in
from shardmill.filters.ngrams import NgramIndex
from shardmill.lanes.validation import place_of
from shardmill.layouts.shards import Block
from shardmill.migrate.held_out import read_index
from shardmill.release.findings import Finding
from shardmill.release.index import HeldOutRecord, Index, SetRecord, ShardRecord

_NONE = np.zeros(0, np.uint64)


@dataclass
class DocumentHashes:
    """The whole documents that a shard's check hashed, for the checks that span shards."""

    hashes: list[np.ndarray] = field(default_factory=list)
    spans: list[np.ndarray] = field(default_factory=list)  # of a validation shard
    lanes: list[np.ndarray] = field(default_factory=list)
    places: list[np.ndarray] = field(default_factory=list)


def places(spans: np.ndarray) -> np.ndarray:
    return place_of(spans["file"], spans["piece"], spans["row"])


@dataclass(frozen=True)
class Removed:
    """What `shardmill remove` listed, all sorted. A document that is split over spans is known by its place."""

    lengths: np.ndarray = field(default_factory=_NONE.copy)
    hashes: np.ndarray = field(default_factory=_NONE.copy)
    places: np.ndarray = field(default_factory=_NONE.copy)

    @classmethod
    def of(cls, index: Index) -> Self:
        funnels = [lane.funnel for record in index.sets.values() for lane in record.lanes.values()]
        tokens = [entry.split(":") for funnel in funnels for entry in funnel.removed_tokens]
        records = np.array([place for funnel in funnels for place in funnel.removed_places], np.uint64)
        columns = (
            [int(count) for count, _ in tokens],
            [int(value, 16) for _, value in tokens],
            place_of(*records.reshape(-1, 3).T),
        )
        return cls(*(np.sort(np.array(column, np.uint64)) for column in columns))

    def check(self, file: str, block: Block, whole: np.ndarray) -> Iterator[Finding]:
        if len(self.hashes) or len(self.places):
            alike = whole & is_in(block.spans["length"], self.lengths)
            # The list's hashes are of ids as the store has them, in 16 or 32 bits.
            widths = ("<u2", "<u4") if alike.any() else ()
            hashes = (hashes_of(block.ids.astype(w), block.starts[alike], block.stops[alike]) for w in widths)
            copies = any(is_in(each, self.hashes).any() for each in hashes)
            if copies or is_in(places(block.spans), self.places).any():
                yield Finding("exclusions", file, "holds a document that was removed")


@dataclass(frozen=True)
class Exclusions:
    """All sorted: the set's validation documents, and the records of the sets that it excludes."""

    hashes: np.ndarray = field(default_factory=_NONE.copy)
    lengths: np.ndarray = field(default_factory=_NONE.copy)
    places: np.ndarray = field(default_factory=_NONE.copy)
    held_out: dict[str, HeldOutRecord] = field(default_factory=dict)
    removed: Removed = field(default_factory=Removed)

    def check(
        self,
        folder: Path,
        record: SetRecord,
        shard: ShardRecord,
        block: Block,
        hashed_documents: DocumentHashes,
    ) -> Iterator[Finding]:
        training, spans, file = shard.split == "train", block.spans, shard.files["ids"]
        keeps_all = not training or _deduplicated(record, shard)
        hashed = spans["flags"] == 0
        if record.details.get("cuts_compared"):
            hashed |= np.array([record.lanes[lane].kind == "chat" for lane in shard.lanes])[spans["lane"]]
        yield from self.removed.check(file, block, hashed)
        for number, lane in enumerate(shard.lanes):  # a text may repeat a passage
            if files := record.lanes[lane].continuous:
                hashed &= (spans["lane"] != number) | ~np.isin(spans["file"], files)
        if not keeps_all:
            hashed &= is_in(spans["length"], self.lengths)
        hashes = hashes_of(block.ids, block.starts[hashed], block.stops[hashed])
        if keeps_all:
            hashed_documents.hashes.append(hashes)
            hashed_documents.lanes.append(spans["lane"][hashed])
            hashed_documents.places.append(places(spans[hashed]))
        for name, held in self.held_out.items():
            yield from _check_held_out(folder, name, held, shard, block)
        if not training:
            hashed_documents.spans.append(spans)
            return
        if is_in(hashes, self.hashes).any():
            yield Finding("exclusions", file, "trains on a copy of a validation document")
        if len(self.places) and is_in(places(spans), self.places).any():
            yield Finding("exclusions", file, "trains on a validation record of another set")


def _check_held_out(
    folder: Path, name: str, held: HeldOutRecord, shard: ShardRecord, block: Block
) -> Iterator[Finding]:
    searched = np.array([lane in held.lanes for lane in shard.lanes])[block.spans["lane"]]
    if not searched.any():
        return
    try:
        ngrams = _read_ngrams(folder / held.file, stamp((folder / held.file).stat()))
    except (OSError, ValueError):
        yield Finding("exclusions", held.file, "is missing or damaged")
        return
    if len(ngrams.matches(block.ids, block.starts[searched], block.stops[searched])):
        message = f"shares a run of {held.words} words with the held-out `{name}`"
        yield Finding("exclusions", shard.files["ids"], message, is_note=held.action == "report")


@functools.lru_cache(maxsize=16)
def _read_ngrams(path: Path, version: str) -> NgramIndex:
    return read_index(path.read_bytes())


def exclusions_from(own: list[DocumentHashes], others: list[DocumentHashes], index: Index) -> Exclusions:
    def joined(arrays: list[np.ndarray]) -> np.ndarray:
        return np.sort(np.concatenate([_NONE, *arrays]))

    return Exclusions(
        hashes=joined([hashes for seen in own for hashes in seen.hashes]),
        lengths=joined([spans["length"] for seen in own for spans in seen.spans]),
        places=joined([places(spans) for seen in others for spans in seen.spans]),
        held_out=index.held_out,
        removed=Removed.of(index),
    )


class Duplicates:
    """Finds repeated training documents where the recipe forbids them, shard after shard."""

    def __init__(self, record: SetRecord) -> None:
        self._record = record
        across = SeenHashes() if record.spec.dedup != "none" else None
        # A lane that ran into a second epoch repeats its documents on purpose.
        self._seen = {
            name: across or SeenHashes()
            for name, lane in record.lanes.items()
            if (across or lane.dedup) and not lane.account.repeated
        }
        self._parts = {name: SeenHashes() for name in self._seen if record.lanes[name].account.extra_parts}

    def check(self, shard: ShardRecord, hashed_documents: DocumentHashes) -> Iterator[Finding]:
        if hashed_documents.hashes:
            hashes, lanes = np.concatenate(hashed_documents.hashes), np.concatenate(hashed_documents.lanes)
            records = np.concatenate(hashed_documents.places)
            for number, lane in enumerate(shard.lanes):
                own = hashes[lanes == number]
                if lane in self._parts:  # two equal parts of one conversation count once
                    own = own[~self._parts[lane].add(own ^ records[lanes == number])]
                if lane in self._seen and (count := int(self._seen[lane].add(own).sum())):
                    message = f"repeats {count:,} documents of `{lane}`"
                    yield Finding("exclusions", shard.files["ids"], message, shard=shard.index)


def _deduplicated(record: SetRecord, shard: ShardRecord) -> bool:
    return record.spec.dedup != "none" or any(record.lanes[lane].dedup for lane in shard.lanes)
