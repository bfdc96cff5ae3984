"""A set's validation split: how much each lane gives, and what is kept of the split in the lock."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import PinnedSet, file_of
from shardmill.lanes.duplicates import NEAR_REMOVED, REMOVED
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.lane import Lane
from shardmill.lanes.parts import LanePiece
from shardmill.lanes.validation import ValidationDocument, draw_records, find, pool_of, size_of, take
from shardmill.recipe.sets import SetSpec

OWN_SOURCE = "source"
PINNED = "pinned"  # the rule of documents that only the lock names. They stay under any `val_from`
STAND_INS = "/stand-ins"  # after a lane's name, in the lock's `suspended`


@dataclass(frozen=True)
class Split:
    """One lane's."""

    picks: list[ValidationDocument]
    rule: str  # how it was chosen
    # These are empty unless some of its first documents are missing from the lane.
    original: tuple[str, ...] = ()  # the pins of all its first documents
    awaited: list[str] = field(default_factory=list)  # the missing ones. Their copies stay out of training
    stand_ins: tuple[str, ...] = ()  # the pins of documents that replaced those, and are now missing too

    @property
    def is_tail_enough(self) -> bool:
        """Whether a trainer may take a fixed number of last tokens, and so train on the start of the first pick."""
        return self.rule in (PINNED, "all", "tail")


def choose_splits(
    name: str,
    lanes: Mapping[str, Lane],
    weights: Mapping[str, float | None],
    previous: PinnedSet,
    inputs: Inputs,
) -> dict[str, Split]:
    """Sets the documents aside. A lane keeps those in the lock until the size or the way to choose them changes."""
    spec, splits = inputs.recipe.sets[name], {}
    if previous.validation_size != spec.validation_size:
        previous = PinnedSet()
    drawn = {each: lane for each, lane in lanes.items() if not lane.spec.validation}
    sizes = _sizes(spec, drawn, weights, previous) if spec.validation_size and drawn else {}
    for each, lane in lanes.items():
        if lane.spec.validation:
            parts = lane.validation_parts()
            records = ((part, row) for part in parts for row in dict.fromkeys(part.table["row"].tolist()))
            splits[each] = Split(take(records), OWN_SOURCE)
            if not splits[each].picks and not inputs.recipe.sources[lane.spec.validation].optional:
                raise ShardmillError(
                    f"Lane `{each}` keeps no document of its validation source `{lane.spec.validation}`. "
                    "Mend the source, or remove the lane's `validation`."
                )
        elif each in sizes:
            splits[each] = _LaneSplitter(name, lane, list(lanes.values()), sizes[each], inputs).split(
                previous
            )
    for each in spec.weights.keys() - weights.keys():  # its optional sources are missing
        if pins := previous.suspended.get(each) or previous.validation.get(each):
            others = (*previous.validation.get(each, ()), *previous.suspended.get(each + STAND_INS, ()))
            stand_ins = tuple(pin for pin in others if pin not in pins)
            splits[each] = Split([], previous.validation_rules.get(each, PINNED), pins, list(pins), stand_ins)
    return {each: splits[each] for each in spec.weights if each in splits}


def _sizes(
    spec: SetSpec, lanes: Mapping[str, Lane], weights: Mapping[str, float | None], previous: PinnedSet
) -> dict[str, int]:
    size = spec.validation_size
    if spec.validation_unit == "tokens":
        return dict.fromkeys(lanes, size)
    kept = {name: pins for name, pins in (previous.validation | previous.suspended).items() if name in lanes}
    known = {name: len(pins) for name, pins in kept.items() if _keeps(spec, lanes[name], previous)}
    if len(known) == len(lanes) or (known and len(known) == len(kept) and not spec.packs_rows):
        return known  # an added corpus adds no validation data, so scores stay comparable
    if not kept and (previous.validation | previous.suspended).keys() & spec.weights.keys() - weights.keys():
        return {}  # the whole split waits for a missing source, and the other lanes have been trained on
    if spec.val_from == "tail" and not spec.packs_rows:
        return {next(iter(lanes)): size}
    shares = [weights[name] or sum(len(part.kept()[0]) for part in lane) for name, lane in lanes.items()]
    totals = np.cumsum(shares)  # rounding the running total gives sizes that add up exactly
    sizes = np.diff(np.rint(totals / (totals[-1] or 1) * size), prepend=0).astype(int).tolist()
    return dict(zip(lanes, sizes, strict=True)) | known


def _rule(spec: SetSpec, lane: Lane) -> str:
    return f"groups of {lane.spec.group_by}" if lane.spec.group_by else spec.val_from


def _keeps(spec: SetSpec, lane: Lane, previous: PinnedSet) -> bool:
    rule = previous.validation_rules.get(lane.name)
    return rule == _rule(spec, lane) or (rule == PINNED and not lane.spec.group_by)


class _LaneSplitter:
    def __init__(self, set_name: str, lane: Lane, lanes: list[Lane], size: int, inputs: Inputs) -> None:
        self._lanes = lanes  # all of the set's
        self._name, self._lane, self._size, self._inputs = set_name, lane, size, inputs
        self._spec = inputs.recipe.sets[set_name]
        self._is_whole = not (self._spec.reads_on_demand or lane.spec.max_tokens)
        self._files = {extent.pin.id: extent for extent in lane.extents}

    def split(self, previous: PinnedSet) -> Split:
        """The split in the lock. Where documents are missing, untrained ones stand in until they return."""
        name = self._lane.name
        current = previous.validation.get(name, ())
        original = previous.suspended.get(name, current)
        if not original or not _keeps(self._spec, self._lane, previous):
            return self._drawn()
        others = (*current, *previous.suspended.get(name + STAND_INS, ()))
        pins, present = list(dict.fromkeys(original + others)), set(current)
        found = find(
            self._lane, pins, lambda part, pin: pin in present and self._is_unchanged(part), self._is_whole
        )
        if not found and original == current and all(map(self._is_same_file, map(file_of, current))):
            return self._drawn()  # the same files now give other documents, as after a new seed or separator
        rule, picks = previous.validation_rules[name], take(found[pin] for pin in original if pin in found)
        taken: dict[tuple[int, int], list[str]] = {}
        for pick in picks:
            taken.setdefault((id(pick.part), pick.row), []).append(pick.pin)
        # The pins that each record which was found has now, by the pin that it had.
        there = {pin: own for pin, (part, row) in found.items() if (own := taken.get((id(part), row)))}
        # A removed record never returns, and the lock must not keep its hash.
        wanted = [pin for pin in original if pin not in found or not _is_removed(*found[pin])]
        picks += self._stand_ins(others, found, picks)
        if not (awaited := [pin for pin in wanted if pin not in there]):
            return Split(picks, rule)
        missing = tuple(pin for pin in pins[len(set(original)) :] if pin not in found)[: len(original)]
        # If a missing document has returned, other lost data may have too, and that has been trained on.
        if all(pin in present for pin in found if pin in there or pin not in original):
            size = self._size - size_of(picks, self._spec.validation_unit)
            picks += self._untrained(size, original != current)
        moved = dict.fromkeys(now for pin in wanted for now in there.get(pin, [pin]))
        return Split(picks, rule, tuple(moved), awaited, missing)

    def _drawn(self) -> Split:
        lane, spec, size, unit = self._lane, self._spec, self._size, self._spec.validation_unit
        tail, seed = spec.val_from == "tail", self._inputs.recipe.seed
        pool = pool_of(lane, size, unit, self._is_whole) if size else []
        picks = take(draw_records(lane, pool, size, unit, tail, seed)) if size else []
        if unit == "documents" and len(picks) < size:
            lane.close()  # broken records or long conversations are the better explanation
            raise ShardmillError(
                f"`sets.{self._name}.val_documents` asks for {size:,} documents of `{lane.name}`, which has "
                f"{len(picks):,}. Add data, or lower `val_documents`."
            )
        return Split(picks, _rule(spec, lane))

    def _stand_ins(
        self,
        current: tuple[str, ...],
        found: dict[str, tuple[LanePiece, int]],
        picks: list[ValidationDocument],
    ) -> list[ValidationDocument]:
        """Those that took the place of missing documents stay for as long as they are needed."""
        taken, unit = {(id(pick.part), pick.row) for pick in picks}, self._spec.validation_unit
        missing, added = self._size - size_of(picks, unit), []
        for part, row in (found[pin] for pin in current if pin in found):
            if missing > 0 and (id(part), row) not in taken:
                added += (own := take([(part, row)]))
                missing -= size_of(own, unit)
        return added

    def _untrained(self, size: int, lost_before: bool) -> list[ValidationDocument]:
        """Documents of new pieces that no piece of the last release has. None if the store cannot tell."""
        lock, lane = self._inputs.lock, self._lane
        pool = [part for part in lane.parts if not self._is_unchanged(part)]
        if lost_before:  # what was cut from a file may be what is now added to it
            names = {file.name for _, file in lock.files.values()}
            pool = [part for part in pool if self._files[part.file].pin.name not in names]
        if size <= 0 or not pool or lane.spec.group_by:
            return []
        pooled, barred = [np.unique(part.table["hash"]) for part in pool], [np.zeros(0, np.uint64)]
        new = np.concatenate(pooled)
        for source, job in (pair for each in self._lanes for pair in each.jobs.items()):
            for piece in (piece for file in lock.pins_of(source) for piece in file.pieces):
                if (head := self._inputs.store.head(job.piece_key(piece.digest))) is None:
                    return []
                barred.append(np.intersect1d(head[1]["hash"], new))
        tail, seed, unit = self._spec.val_from == "tail", self._inputs.recipe.seed, self._spec.validation_unit
        tables = [part.kept()[1] for part in pool]
        available = sum(len(table) if unit == "documents" else int(table["length"].sum()) for table in tables)
        if not (size := min(size, available // 2)):  # a small addition is mostly for training
            return []
        return take(draw_records(lane, pool, size, unit, tail, seed, np.sort(np.concatenate(barred))))

    def _is_unchanged(self, part: LanePiece) -> bool:
        extent = self._files[part.file]
        return extent.locked_digest(part.piece) in ("", extent.taken[part.piece].digest)

    def _is_same_file(self, file: int) -> bool:
        if file not in self._files or file not in self._inputs.lock.files:
            return False
        old, new = self._inputs.lock.files[file][1], self._files[file].pin
        return (old.size, old.version) == (new.size, new.version)


def _is_removed(part: LanePiece, row: int) -> bool:
    dropped = (drop.indexes for drop in part.drops if drop.reason in (REMOVED, NEAR_REMOVED))
    return any(row in part.table["row"][indexes] for indexes in dropped)
