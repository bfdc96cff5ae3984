"""`source_fidelity`: decodes sampled documents from the shards, and holds them against their records.

The records were put aside while their pieces were tokenized, so no source is read again. Nothing here
imports the code that reads conversations or encodes them, so a fault there cannot hide itself.
"""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from shardmill.base.digests import digest, stamp
from shardmill.base.documents import Documents
from shardmill.base.lock import Lock
from shardmill.base.shuffling import scramble
from shardmill.base.store import Store
from shardmill.checks.fidelity.comparing import faults
from shardmill.checks.fidelity.expected import Expected, SampledDocument
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.job import Job
from shardmill.lanes.piece import jobs_of
from shardmill.lanes.sampling import digest_without_addresses
from shardmill.layouts.shards import Block
from shardmill.release.findings import Finding
from shardmill.release.index import INDEX_FILE, Index, SetRecord, ShardRecord, TokenizerRecord

CHECK = "source_fidelity"
# Of each lane in a shard: the first piece and one in four of the others, up to this many.
PIECES, ONE_IN = 6, 4
# A lane's sample in a shard ends at this many tokens, or at this share of the shard's if that is more.
TOKENS, SHARE = 30_000, 0.002
# The parts of a conversation with more tokens than this are compared one by one, and not as a whole.
LARGEST_WHOLE = 2_000_000


@dataclass(frozen=True)
class Sources:
    """What a worker needs to find a document's record."""

    store: Store
    lock: Path
    jobs: dict[str, dict[str, dict[str, Job]]]  # by set, lane and source
    ignored: dict[str, tuple[str, ...]]  # by source

    @classmethod
    def of(cls, inputs: Inputs, lock: Path) -> Self:
        recipe = inputs.recipe
        jobs_for = functools.cache(lambda lane, split_at: jobs_of(lane, inputs, split_at))
        jobs = {
            name: {
                lane: jobs_for(recipe.target(lane), spec.split_at)
                for lane in spec.weights
                if inputs.present(recipe.target(lane))
            }
            for name, spec in recipe.sets.items()
        }
        return cls(inputs.store, lock, jobs, {name: source.ignore for name, source in recipe.sources.items()})

    @property
    def digest(self) -> str:
        keys = {
            name: {lane: [job.key for job in jobs.values()] for lane, jobs in lanes.items()}
            for name, lanes in self.jobs.items()
        }
        return digest(keys, self.ignored)


class ShardComparison:
    def __init__(
        self, sources: Sources, tokenizer: TokenizerRecord, set_name: str, shard: ShardRecord
    ) -> None:
        self._jobs = sources.jobs[set_name]
        self.compared: Counter[str] = Counter()
        self._sources, self._tokenizer, self._shard = sources, tokenizer, shard
        self._lock = _read_lock(sources.lock, stamp(sources.lock.stat()))
        self._chosen: list[dict[int, _Piece]] = [{} for _ in shard.lanes]
        self._allowed = [max(TOKENS, SHARE * counts.tokens) for counts in shard.counts]
        self._spent, self._slots = [0] * len(shard.lanes), shard.start

    def check(self, block: Block) -> Iterator[Finding]:
        spans = block.spans
        places = spans["file"].astype(np.int64) << 32 | spans["piece"]
        for number, lane in enumerate(self._shard.lanes):
            own = spans["lane"] == number
            for place in (
                self._choose(number, places[own]) if self._spent[number] < self._allowed[number] else ()
            ):
                piece = self._chosen[number][place]
                wanted = own & (places == place) & np.isin(spans["row"], list(piece.records))
                for at in np.flatnonzero(wanted).tolist():
                    # The first piece may take half, so that later ones have their turn.
                    if (
                        self._spent[number] >= self._allowed[number]
                        or piece.spent >= self._allowed[number] / 2
                    ):
                        break
                    piece.spent += int(spans["length"][at])
                    self._spent[number] += int(spans["length"][at])
                    self.compared[lane] += 1
                    yield from self._compare(lane, piece, block, at)
        self._slots += len(block.ids)

    def _choose(self, lane: int, places: np.ndarray) -> list[int]:
        chosen, present = self._chosen[lane], np.unique(places)
        for place, draw in zip(present.tolist(), scramble(0, present).tolist(), strict=True):
            wanted = not self.compared[self._shard.lanes[lane]] or draw % ONE_IN == 0
            if wanted and place not in chosen and len(chosen) < PIECES:
                chosen[place] = self._piece(self._shard.lanes[lane], *divmod(place, 1 << 32))
        return [place for place in present.tolist() if place in chosen]

    def _piece(self, lane: str, file_id: int, number: int) -> "_Piece":
        source, file = self._lock.files.get(file_id, ("", None))
        job, store = self._jobs[lane].get(source), self._sources.store
        pinned = next((piece for piece in file.pieces if piece.number == number), None) if file else None
        if not (job and pinned):  # damaged spans, which fail the shard's fingerprint
            return _Piece({}, {}, None)
        key = job.piece_key(pinned.digest)
        if (head := store.head(key)) is None:
            return _Piece({}, {}, None)
        records, (account, table) = dict(store.sample(key)), head
        accounted = frozenset([*account.unread, *self._sources.ignored[source], *job.options.where])
        expected = Expected(job, self._tokenizer.special, accounted, frozenset(account.flagged))
        lengths: dict[int, dict[int, int]] = {}
        for index in np.flatnonzero(np.isin(table["row"], list(records))).tolist():
            lengths.setdefault(int(table["row"][index]), {})[index] = int(table["length"][index])
        return _Piece(records, lengths, expected, functools.cache(lambda: store.documents(key)))

    def _compare(self, lane: str, piece: "_Piece", block: Block, at: int) -> Iterator[Finding]:
        span, place = block.spans[at], slice(block.starts[at], block.stops[at])
        ids, kept, row = block.ids[place], piece.records[int(span["row"])], int(span["row"])
        if piece.expected is None or not 0 <= ids.min() <= ids.max() < self._tokenizer.vocab_size:
            return  # `token_counts` reports it
        mask = None if block.mask is None else block.mask[place]
        lengths = piece.lengths.get(row, {})
        document, found = SampledDocument(ids, mask, whole=[len(ids)] == list(lengths.values())), []
        if "passage" in kept:
            document = replace(document, lead=kept["passage"][0], last=kept["passage"][1])
        if len(lengths) > 1:
            # The other parts may be in other shards, so the store's stand for them, as this one must for its own.
            parts = piece.parts(row)
            if not any(_is_cut_from(document, part) for part in parts):
                found.append("holds a document that is no part of its conversation")
            if row not in piece.seen and sum(lengths.values()) <= LARGEST_WHOLE:
                document = replace(document, parts=parts)
            piece.seen.add(row)
        if "rest" in kept and kept["rest"] != digest_without_addresses(kept["record"]):
            found.append("has a record in which `redact` changed more than addresses")
        rewritten = json.loads(kept["text"]) if "text" in kept else None
        for fault in [*found, *faults(document, json.loads(kept["record"]), rewritten, piece.expected)]:
            where = self._lock.locate(int(span["file"]), int(span["piece"]), row)
            # A shard shows one finding for each text before " at token".
            message = f"{fault} at token {self._slots + int(span['start']):,} (`{lane}`, from {where})"
            yield Finding(CHECK, self._shard.files["ids"], message)


@dataclass
class _Piece:
    records: dict[int, dict[str, Any]]  # by row
    lengths: dict[int, dict[int, int]]  # of their documents before any cut, by row and index in the piece
    expected: Expected | None
    stored: Callable[[], Documents] | None = None
    spent: int = 0
    seen: set[int] = field(default_factory=set)  # the rows whose parts were compared as a whole

    def parts(self, row: int) -> tuple[SampledDocument, ...]:
        assert self.stored
        stored = self.stored()
        places = (slice(*stored.bounds[index : index + 2]) for index in self.lengths[row])
        return tuple(
            SampledDocument(stored.ids[at], None if stored.mask is None else stored.mask[at], False)
            for at in places
        )


def _is_cut_from(document: SampledDocument, part: SampledDocument) -> bool:
    count = len(document.ids)
    return np.array_equal(document.ids, part.ids[:count]) and (
        document.mask is None or part.mask is None or np.array_equal(document.mask, part.mask[:count])
    )


@functools.lru_cache(maxsize=1)
def _read_lock(path: Path, version: str) -> Lock:
    return Lock.read(path)


def check_comparisons(index: Index, record: SetRecord) -> Iterator[Finding]:
    """Only a build has the sources. Others confirm that the shards are the ones that it compared."""
    for name, lane in record.lanes.items():
        if lane.absent:
            continue
        if lane.compared is None or lane.compared.shards != record.lane_digest(name):
            yield Finding(
                CHECK, INDEX_FILE, f"lists shards of `{name}` that were never compared with their sources"
            )
        elif lane.account.documents and not lane.compared.documents:
            yield Finding(
                CHECK,
                INDEX_FILE,
                f"has no record of `{name}` that was compared with its shards. "
                "If another version built it, build again",
                True,
            )
