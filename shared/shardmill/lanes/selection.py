"""What a set trains on. Each lane has applied its own rules, and set its validation documents aside.

The set's rules follow, in order: corpora that come again, copies of validation documents and the rest of their groups,
other sets' validation records, copies across lanes, near-copies, and conversations that a cut makes copies.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.base.digests import bytes_digest
from shardmill.base.lock import PinnedSet, hash_of
from shardmill.filters.duplicates import is_in
from shardmill.lanes.duplicates import Duplicates
from shardmill.lanes.fitting import WRITTEN, CutCopies
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.lane import Lane
from shardmill.lanes.parts import LanePiece
from shardmill.lanes.splits import Split
from shardmill.lanes.validation import ValidationDocument, grouped, place_of

ALREADY_IN_SET = "already_in_set"


@dataclass(frozen=True)
class Corpus:
    """What one refresh added to one lane."""

    batch: int
    lane: Lane

    @property
    def name(self) -> str:
        return f"{self.lane.name}/{self.batch}"


class Selection:
    def __init__(
        self,
        name: str,
        lanes: dict[str, Lane],
        weights: dict[str, float | None],
        splits: Mapping[str, Split],
        kept_out: tuple[Sequence[ValidationDocument], Sequence[ValidationDocument]],
        previous: PinnedSet,
        inputs: Inputs,
    ) -> None:
        """`kept_out` is the validation documents that the set serves, and those of the sets that it excludes."""
        self.lanes = lanes  # those that have data, in the set's order. Links are not among them
        self.weights, self.splits = weights, splits  # of the links too
        self.validation = {lane: split.picks for lane, split in splits.items() if lane in lanes}
        self._spec, (own, others) = inputs.recipe.sets[name], kept_out
        awaited = [hash_of(pin) for split in splits.values() for pin in split.awaited]
        self._excluded = _Excluded(own, others, awaited)
        self._duplicates = Duplicates.in_set(name, inputs, ((pick.part, pick.document) for pick in own))
        self._dedups = self._spec.dedup != "none"
        self._cuts = _Cuts(lanes, own, self._dedups) if self._spec.packs_rows else None
        self._repeats = _Repeats(lanes, previous.standalone) if self._spec.drops_repeated_corpora else None
        self._sources = {each: iter(lane) for each, lane in lanes.items()}
        self._read: dict[str, list[LanePiece]] = {each: [] for each in lanes}
        self._admitted = dict.fromkeys(lanes, 0)
        self.corpora = [
            Corpus(batch, lane)
            for lane in lanes.values()
            for batch in dict.fromkeys(extent.pin.batch for extent in lane.extents)
        ]
        self.corpora.sort(key=lambda corpus: corpus.batch)
        self.corpus_order = self._order_corpora(previous, bool(inputs.missing)) if self._repeats else ()

    def piece(self, lane: str, position: int, last_batch: float = math.inf) -> LanePiece | None:
        """A lane's piece with only its training documents left in. None past the lane's end or `last_batch`."""
        part = self._peek(lane, position)
        if part is None or part.batch > last_batch:
            return None
        if (self._dedups or self._repeats) and not self._spec.reads_on_demand:
            # Batch after batch, so that new data never displaces a document of a finished shard.
            while self._admitted[lane] <= position:
                waiting = ((self._peek(each, done), each) for each, done in self._admitted.items())
                self._admit_next(min(((p.batch, n) for p, n in waiting if p), key=lambda each: each[0])[1])
        while self._admitted[lane] <= position:
            self._admit_next(lane)
        return part

    def training(self, lane: str, batch: int | None = None) -> Iterator[LanePiece]:
        """All of a lane's pieces, or those of one batch."""
        for position in itertools.count():
            if (part := self.piece(lane, position, math.inf if batch is None else batch)) is None:
                return
            if batch in (None, part.batch):
                yield part

    def _peek(self, lane: str, position: int) -> LanePiece | None:
        read = self._read[lane]
        read += itertools.islice(self._sources[lane], max(0, position + 1 - len(read)))
        return read[position] if position < len(read) else None

    def _admit_next(self, lane: str) -> None:
        part = self._read[lane][self._admitted[lane]]
        self._admitted[lane] += 1
        if self._repeats:
            self._repeats.apply(self.lanes[lane], part)
        self._excluded.apply(part)
        self._duplicates.apply(part)
        if self._cuts and part.fit:
            self._cuts.apply(lane, part)

    def _order_corpora(self, previous: PinnedSet, some_missing: bool) -> tuple[str, ...]:
        """Of two equal corpora the one that came first stays, even if a new lane is listed before it."""
        assert self._repeats
        present = {corpus.name: corpus for corpus in self.corpora}
        ranks = {name: rank for rank, name in enumerate(previous.corpora)}
        known = [*present, *(name for name in previous.corpora if some_missing and name not in present)]
        order = tuple(sorted(known, key=lambda name: ranks.get(name, math.inf)))
        if (corpora := [present[name] for name in order if name in present]) != self.corpora:
            for corpus in corpora:
                for part in (part for part in corpus.lane if part.batch == corpus.batch):
                    self._repeats.apply(corpus.lane, part)
        return order


class _Excluded:
    """A set's validation documents and their groups, and other sets' validation records."""

    def __init__(
        self, own: Sequence[ValidationDocument], others: Sequence[ValidationDocument], awaited: list[int]
    ) -> None:
        places = place_of(
            [p.part.file for p in others], [p.part.piece for p in others], [p.row for p in others]
        )
        groups = [
            value
            for part, indexes in grouped(own)
            if (values := part.groups()) is not None
            for value in filter(None, values[indexes].tolist())
        ]
        columns = [*(pick.hash for pick in own), *awaited], groups, [pick.origin for pick in others], places
        self._hashes, self._groups, self._origins, self._places = (
            np.sort(np.array(column, np.uint64)) for column in columns
        )

    def apply(self, part: LanePiece) -> None:
        if len(self._hashes) and not part.continuous:
            indexes, table = part.kept()
            part.drop(indexes[is_in(table["hash"], self._hashes)], "validation_copy")
        if len(self._groups) and (groups := part.groups()) is not None:
            part.drop(part.still_in(np.flatnonzero(is_in(groups, self._groups))), "validation_group")
        if len(self._origins):
            indexes, table = part.kept()
            places = place_of(part.file, part.piece, table["row"])
            records = is_in(table["origin"], self._origins) | is_in(places, self._places)
            part.drop(indexes[records], "validation_of_other_set")


class _Cuts:
    """Drops what a cut makes a copy of a validation or an earlier conversation."""

    def __init__(
        self,
        lanes: Mapping[str, Lane],
        validation: Sequence[ValidationDocument],
        across: bool,
    ) -> None:
        ordered = sorted(validation, key=lambda pick: (pick.part.key, id(pick.part), pick.document))
        written = (part.written()[indexes] for part, indexes in grouped(ordered) if part.fit)
        held = np.concatenate([np.zeros(0, WRITTEN), *written])
        self._held, self._held_cut = np.sort(held["hash"]), np.sort(held["hash"][held["cut"]])
        shared = CutCopies() if across else None
        self._copies = {
            name: shared or CutCopies() for name, lane in lanes.items() if shared or lane.spec.dedup != "none"
        }

    def apply(self, lane: str, part: LanePiece) -> None:
        if lane not in self._copies and not len(self._held):
            return
        indexes = part.kept()[0]
        own = part.written()[indexes]
        leaks = is_in(own["hash"], self._held_cut) | (own["cut"] & is_in(own["hash"], self._held))
        part.drop(indexes[leaks], "validation_copy")
        if lane in self._copies:
            part.drop(indexes[~leaks][self._copies[lane].add(own[~leaks])], "duplicate")


class _Repeats:
    """Drops each piece whose documents are those of a piece in another file or lane that came earlier.

    It costs a digest a piece, where `dedup: exact` costs a hash a document and thins a corpus too.
    """

    def __init__(self, lanes: Mapping[str, Lane], standalone: Collection[str]) -> None:
        self._files = {extent.pin.id: extent for lane in lanes.values() for extent in lane.extents}
        self._standalone = standalone
        self._first: dict[tuple[str, int | None], tuple[Lane, LanePiece]] = {}
        self._seen: set[int] = set()

    def apply(self, lane: Lane, part: LanePiece) -> None:
        if id(part) in self._seen:
            return
        self._seen.add(id(part))
        extent, name = self._files[part.file], bytes_digest(part.table["hash"].tobytes())
        anywhere, in_place = (
            self._first.setdefault((name, start), (lane, part))
            for start in (None, extent.taken[part.piece].start)
        )
        # Appended lines are duplicates only if another file or lane has them at the same offset.
        is_appended = extent.pin.start and Corpus(part.batch, lane).name not in self._standalone
        home, original = in_place if is_appended else anywhere
        if home is lane and original.file == part.file:
            return
        indexes, table = part.kept()
        if home.spec.max_tokens:  # the cap may have left out some of the original
            indexes = indexes[np.isin(table["hash"], original.kept()[1]["hash"])]
        part.drop(indexes, ALREADY_IN_SET)
