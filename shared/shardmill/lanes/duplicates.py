"""Drops copies and near-copies, within a lane and across a set's lanes. The earliest document stays.

Exact copies are known by the hash of their tokens, and near-copies by the sketches that workers stored.
"""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Self

import numpy as np

from shardmill.base.documents import with_other_parts
from shardmill.base.store import Store
from shardmill.filters.duplicates import SeenHashes
from shardmill.filters.near import NearIndex, Signatures
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.parts import LanePiece
from shardmill.recipe.filters import near_threshold
from shardmill.recipe.model import Recipe

REMOVED, NEAR_REMOVED = "removed", "near_copy_of_removed"
NEAR, NEAR_VALIDATION = "near_duplicate", "validation_near_copy"


class Duplicates:
    """Takes pieces in their order."""

    def __init__(self, exact: bool, near: "_NearCopies | None") -> None:
        self._seen, self._near = SeenHashes() if exact else None, near

    @classmethod
    def in_lane(cls, lane: str, inputs: Inputs) -> Self:
        dedup = inputs.recipe.lanes[lane].dedup
        threshold = near_threshold(dedup)
        return cls(dedup != "none", _NearCopies(threshold, inputs.store, True, []) if threshold else None)

    @classmethod
    def in_set(cls, name: str, inputs: Inputs, validation: Iterable[tuple[LanePiece, int]]) -> Self:
        """Near-copies of the `validation` documents go too, if the set or any of its lanes has `dedup: near`."""
        dedup, threshold = inputs.recipe.sets[name].dedup, set_threshold(inputs.recipe, name)
        across, validation = near_threshold(dedup) is not None, list(validation)
        near = _NearCopies(threshold, inputs.store, across, validation) if threshold else None
        return cls(dedup != "none", near if across or validation else None)

    def apply(self, part: LanePiece) -> None:
        if part.continuous:  # a gap in a book would be worse than a repeat
            return
        if self._seen:
            indexes, table = part.kept()
            part.drop(indexes[_repeated(table, self._seen)], "duplicate")
        if self._near:
            self._near.apply(part)


def _repeated(table: np.ndarray, seen: SeenHashes) -> np.ndarray:
    """Two equal parts of one conversation are no duplicates."""
    repeated = seen.add(table["hash"])
    if repeated.any() and (table["row"][1:] == table["row"][:-1]).any():
        _, firsts, kinds = np.unique(table["hash"], return_index=True, return_inverse=True)
        repeated &= repeated[firsts[kinds]] | (table["row"][firsts[kinds]] != table["row"])
    return repeated


class _NearCopies:
    def __init__(
        self, threshold: float, store: Store, remembers: bool, validation: list[tuple[LanePiece, int]]
    ) -> None:
        """Unless it `remembers`, pieces are compared only with the validation documents."""
        self._threshold, self._index, self._remembers = threshold, NearIndex(threshold, store), remembers
        self._parts: list[LanePiece] = []  # as the index numbers them

        def place(pick: tuple[LanePiece, int]) -> tuple[int, int, str]:
            return pick[0].file, pick[0].piece, pick[0].key

        for _, group in itertools.groupby(sorted(validation, key=place), place):
            parts, indexes = zip(*group, strict=True)
            self._index.add(parts[0].key, np.unique(indexes))
            self._parts.append(parts[0])
        self._validation = len(self._parts)

    def apply(self, part: LanePiece) -> None:
        # A removed document keeps its place in the index, since its line of the list may have no signature.
        indexes, removed = part.kept()[0], removed_in(part)
        indexes = np.union1d(indexes, removed) if len(removed) else indexes
        matches = self._index.match(part.key, indexes, self._remembers)
        self._parts += [part] * self._remembers
        if not len(matches):
            return
        matches = matches[~np.isin(matches["document"], removed)]
        reasons = np.where(matches["piece"] < self._validation, NEAR_VALIDATION, NEAR)
        for number in np.unique(matches["piece"]).tolist():
            if len(gone := removed_in(self._parts[number])):
                reasons[(matches["piece"] == number) & np.isin(matches["twin"], gone)] = NEAR_REMOVED
        for reason in np.unique(reasons).tolist():
            documents = whole_records(part, matches["document"][reasons == reason])
            part.drop(documents, reason, partial(self._causes, part, matches[reasons == reason]))

    def _causes(self, part: LanePiece, matches: np.ndarray) -> np.ndarray:
        causes = part.blank_causes(matches["document"])
        causes["value"], causes["limit"] = matches["similarity"], self._threshold
        for number in np.unique(matches["piece"]).tolist():
            other, own = self._parts[number], matches["piece"] == number
            causes["twin"][own, :2] = other.file, other.piece
            causes["twin"][own, 2] = other.table["row"][matches["twin"][own]]
        return causes


def whole_records(part: LanePiece, indexes: np.ndarray) -> np.ndarray:
    """A conversation may be several documents, and a rule that drops one drops them all."""
    return part.still_in(with_other_parts(part.table["row"], indexes)) if len(indexes) else indexes


def removed_in(part: LanePiece) -> np.ndarray:
    """The documents that are on the list of removed records, which is the first rule."""
    return part.drops[0].indexes if part.drops and part.drops[0].reason == REMOVED else part.removed[:0]


def set_threshold(recipe: Recipe, name: str) -> float | None:
    """The set's own, or else the lowest of its lanes'."""
    spec = recipe.sets[name]
    lanes = (near_threshold(recipe.lanes[recipe.target(lane)].dedup) for lane in spec.weights)
    return near_threshold(spec.dedup) or min(filter(None, lanes), default=None)


def is_sketched(lane: str, recipe: Recipe) -> bool:
    """Where a set or one of its lanes drops near-duplicates, all its lanes are compared with its validation."""
    sets = {name: set(map(recipe.target, spec.weights)) for name, spec in recipe.sets.items()}
    lanes = {each for name, own in sets.items() if set_threshold(recipe, name) for each in own}
    # A set with a link is served by the set that it leads to, which then meets its validation documents.
    linking = [
        sets[name]
        for name, spec in recipe.sets.items()
        if any(recipe.lanes[each].link for each in spec.weights)
    ]
    return lane in lanes.union(*(own for own in linking if own & lanes))


def removed_signatures(lane: str, inputs: Inputs) -> Signatures | None:
    """Near-copies go with a removed record if a set that holds the lane has `dedup: near`."""
    recipe, signatures = inputs.recipe, inputs.removals.hashes.signatures
    sets = (name for name, spec in recipe.sets.items() if lane in map(recipe.target, spec.weights))
    threshold = min(filter(None, (set_threshold(recipe, name) for name in sets)), default=None)
    return Signatures(signatures, threshold) if signatures and threshold else None
