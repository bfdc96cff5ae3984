"""Cuts each lane of a `flat` set into shards of whole documents, with the validation tail last."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardmill.base.display import reasons
from shardmill.base.documents import bounds_of
from shardmill.base.errors import ShardmillError
from shardmill.lanes.lane import Lane
from shardmill.lanes.parts import PieceSlice
from shardmill.lanes.selection import Selection
from shardmill.lanes.validation import grouped, size_of
from shardmill.layouts.base import Placed, Planning, ShardNumbers
from shardmill.layouts.flat.files import FlatUnit
from shardmill.layouts.shards import JoinedUnit, Placement
from shardmill.recipe.sets import FlatSpec
from shardmill.release.index import Split
from shardmill.shard_formats import flat

TAIL = "validation"
PART_TOKENS = 1 << 22  # that one task adds to a lane's files
VAL_TOKENS = "val_tokens"  # in the set's details: how many of each lane's last tokens are validation


class Run(NamedTuple):
    """Documents of one piece that go into one shard."""

    shard: str  # its name within the lane
    documents: PieceSlice
    tokens: int


def plan_flat(
    spec: FlatSpec, planning: Planning, selection: Selection, linkable: Mapping[str, Any]
) -> Placed:
    """Units are emitted as soon as they are known, so they are written while later pieces are tokenized."""
    numbers, written = ShardNumbers(planning.previous), {}
    for name, lane in planning.lanes.items():
        runs = _emit(spec, planning, numbers, name, lane.kind == "chat", _runs(spec, selection, lane))
        written[name] = lane.kind == "chat", runs
    links = {name: linkable[planning.recipe.target(name)] for name in planning.weights if name not in written}
    for name, (masked, runs) in links.items():
        _emit(spec, planning, numbers, name, masked, runs)
    tails, sizes = {}, {}
    for name in planning.weights:
        split, tokens = selection.splits.get(name), sum(run.tokens for run in (written | links)[name][1])
        tail = size_of(split.picks, "tokens") if split else 0
        tails[name] = min(tail, spec.val_tokens) if split and split.is_tail_enough else tail
        sizes[name] = (tokens - tails[name]) * planning.recipe.lanes[planning.recipe.target(name)].repeat
    weights = (
        {} if spec.mix else {name: round(size / sum(sizes.values()), 12) for name, size in sizes.items()}
    )
    return Placed(numbers.known, weights=weights, details={VAL_TOKENS: tails}, linkable=written)


def cut(lengths: np.ndarray, held: int, size: int) -> Iterator[tuple[slice, int]]:
    """Divides documents among shards, of which the first has `held` tokens already.

    A shard ends with the document that brings it to `size` tokens. Yields each shard's documents and their tokens.
    """
    bounds, start = bounds_of(lengths), 0
    while start < len(lengths):
        stop = min(len(lengths), int(np.searchsorted(bounds, bounds[start] + size - held)))
        yield slice(start, stop), int(bounds[stop] - bounds[start])
        start, held = stop, 0


def _runs(spec: FlatSpec, selection: Selection, lane: Lane) -> Iterator[Run]:
    """A shard also ends with its batch, so a refresh only adds shards."""
    trains = False
    for batch, pieces in itertools.groupby(selection.training(lane.name), lambda piece: piece.batch):
        number = held = 0
        for piece in pieces:
            (indexes, table), total = piece.kept(), piece.kept_tokens()
            fits = 0 < total < spec.shard_tokens - held  # as most do, which spares adding up their lengths
            cuts = [(slice(None), total)] if fits else cut(table["length"], held, spec.shard_tokens)
            for own, tokens in cuts:
                yield Run(f"{batch}/{number}", piece.run(indexes[own]), tokens)
                trains, held = True, held + tokens
                if held >= spec.shard_tokens:
                    number, held = number + 1, 0
    picks = selection.validation.get(lane.name, [])
    if not trains or lane.account.tokens < spec.shortest_lane(min(size_of(picks, "tokens"), spec.val_tokens)):
        raise _too_short(lane, spec)
    lengths = (pick.length for pick in picks)
    for piece, indexes in grouped(picks):
        yield Run(TAIL, piece.run(indexes), sum(itertools.islice(lengths, len(indexes))))


def _emit(
    spec: FlatSpec, planning: Planning, numbers: ShardNumbers, lane: str, masked: bool, runs: Iterable[Run]
) -> list[Run]:
    def placement(stem: str, *shards: tuple[int, Split]) -> Placement:
        files = flat.file_names(stem, masked, spec.id_bytes)
        return Placement({role: spec.place(file) for role, file in files.items()}, (lane,), shards)

    def unit(own: list[Run], before: list[FlatUnit]) -> FlatUnit:
        """It follows the last of `before` in their files."""
        last = before[-1] if before else None
        start, first_span = (last.start + last.slots, last.first_span + last.spans) if last else (0, 0)
        slices, tokens = tuple(run.documents for run in own), sum(run.tokens for run in own)
        return FlatUnit(slices, masked, spec.id_bytes, tokens, start, first_span)

    def numbered(name: str) -> tuple[int, Split]:
        return numbers[f"{lane}/{name}"], "validation" if name == TAIL else "train"

    seen: list[Run] = []
    if spec.files == "per_shard":
        for name, own in _shards(runs):
            index, split = numbered(name)
            stem = f"{lane}-val" if name == TAIL else f"{lane}-{index:05}"
            planning.emit(unit(own, []), placement(stem, (index, split)))
            seen += own
        return seen
    parts, shards, names = list[FlatUnit](), list[FlatUnit](), []
    for own, is_full in _parts(runs, min(PART_TOKENS, spec.shard_tokens)):
        parts.append(unit(own, parts))
        seen += own
        if is_full:
            planning.emit(parts[-1], placement(lane))
    for name, own in _shards(seen):
        names.append(name)
        shards.append(unit(own, shards))
    planning.emit(JoinedUnit(tuple(shards), tuple(parts)), placement(lane, *map(numbered, names)))
    return seen


def _shards(runs: Iterable[Run]) -> Iterator[tuple[str, list[Run]]]:
    return ((name, list(own)) for name, own in itertools.groupby(runs, lambda run: run.shard))


def _parts(runs: Iterable[Run], size: int) -> Iterator[tuple[list[Run], bool]]:
    """Groups of runs, and whether each has reached `size` tokens, as all but the last have."""
    own, tokens = [], 0
    for run in runs:
        own.append(run)
        tokens += run.tokens
        if tokens >= size:
            yield own, True
            own, tokens = [], 0
    if own:
        yield own, False


def _too_short(lane: Lane, spec: FlatSpec) -> ShardmillError:
    dropped = f" Dropped: {reasons(+lane.account.dropped)}." if lane.account.dropped.total() else ""
    if not lane.account.documents:
        return ShardmillError(f"Lane `{lane.name}` has no documents.{dropped or ' Its sources are empty.'}")
    if not spec.val_tokens:
        return ShardmillError(
            f"Lane `{lane.name}` has {lane.account.tokens:,} tokens, too few for one window. Add data, or lower "
            f"`seq_len`.{dropped}"
        )
    return ShardmillError(
        f"Lane `{lane.name}` has {lane.account.tokens:,} tokens in {lane.account.documents:,} documents, too few for "
        f"its validation tail of {spec.val_tokens:,} and one window. Add data, or lower `val_tokens`.{dropped}"
    )
