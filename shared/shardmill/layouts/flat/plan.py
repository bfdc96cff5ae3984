"""Cuts each lane of a `flat` set into shards of whole documents, with the validation tail last."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardmill.base.display import reasons
from shardmill.base.errors import ShardmillError
from shardmill.lanes.lane import Lane
from shardmill.lanes.parts import LanePiece, PieceSlice
from shardmill.lanes.selection import Selection
from shardmill.lanes.validation import runs_of, size_of
from shardmill.layouts.base import Placed, Planning, ShardNumbers
from shardmill.layouts.flat.files import LaneUnit, ShardUnit, file_names
from shardmill.layouts.shards import Placement
from shardmill.recipe.sets import FlatSpec
from shardmill.release.index import Split

TAIL = "validation"
VAL_TOKENS = "val_tokens"  # in the set's details: how many of each lane's last tokens are validation


class Cut(NamedTuple):
    name: str  # within its lane
    runs: tuple[PieceSlice, ...]
    tokens: int


def plan_flat(
    spec: FlatSpec, planning: Planning, selection: Selection, linkable: Mapping[str, Any]
) -> Placed:
    """A shard is emitted as soon as it is full, so it is written while later pieces are tokenized."""
    numbers, written = ShardNumbers(planning.previous), {}
    for name, lane in planning.lanes.items():
        cuts = _emit(spec, planning, numbers, name, lane.kind == "chat", _cuts(spec, selection, lane))
        written[name] = lane.kind == "chat", cuts
    links = {name: linkable[planning.recipe.target(name)] for name in planning.weights if name not in written}
    for name, (masked, cuts) in links.items():
        _emit(spec, planning, numbers, name, masked, cuts)
    tails, sizes = {}, {}
    for name in planning.weights:
        split, tokens = selection.splits.get(name), sum(cut.tokens for cut in (written | links)[name][1])
        tail = size_of(split.picks, "tokens") if split else 0
        tails[name] = min(tail, spec.val_tokens) if split and split.is_tail_enough else tail
        sizes[name] = (tokens - tails[name]) * planning.recipe.lanes[planning.recipe.target(name)].repeat
    weights = (
        {} if spec.mix else {name: round(size / sum(sizes.values()), 12) for name, size in sizes.items()}
    )
    return Placed(numbers.known, weights=weights, details={VAL_TOKENS: tails}, linkable=written)


def _cuts(spec: FlatSpec, selection: Selection, lane: Lane) -> Iterator[Cut]:
    cut = None
    for cut in _training_shards(selection.training(lane.name), spec.shard_tokens):
        yield cut
    picks = selection.validation.get(lane.name, [])
    tail = size_of(picks, "tokens")
    if cut is None or lane.account.tokens < spec.shortest_lane(min(tail, spec.val_tokens)):
        raise _too_short(lane, spec)
    if picks:
        yield Cut(TAIL, tuple(runs_of(picks)), tail)


def _emit(
    spec: FlatSpec, planning: Planning, numbers: ShardNumbers, lane: str, masked: bool, cuts: Iterable[Cut]
) -> list[Cut]:
    def placement(stem: str, *shards: tuple[int, Split]) -> Placement:
        return Placement(
            {role: spec.place(file) for role, file in file_names(stem, masked, spec.id_bytes).items()},
            (lane,),
            shards,
        )

    emitted, units, shards, tokens, documents = [], [], list[tuple[int, Split]](), 0, 0
    for cut in cuts:
        emitted.append(cut)
        index = numbers[f"{lane}/{cut.name}"]
        shards.append((index, "validation" if cut.name == TAIL else "train"))
        if spec.files == "per_shard":
            stem = f"{lane}-val" if cut.name == TAIL else f"{lane}-{index:05}"
            planning.emit(ShardUnit(cut.runs, masked, spec.id_bytes), placement(stem, shards[-1]))
        else:
            units.append(ShardUnit(cut.runs, masked, spec.id_bytes, tokens, documents))
            planning.emit(units[-1], placement(lane))
            tokens += cut.tokens
            documents += sum(stop - start for run in cut.runs for start, stop in run.spans)
    if units:
        planning.emit(LaneUnit(tuple(units)), placement(lane, *shards))
    return emitted


def _training_shards(lane: Iterable[LanePiece], size: int) -> Iterator[Cut]:
    """A shard closes at `size` tokens and at the end of a batch, so a refresh only adds shards."""
    for batch, parts in itertools.groupby(lane, lambda part: part.batch):
        numbers, runs, held = itertools.count(), list[PieceSlice](), 0
        for part in parts:
            indexes, table = part.kept()
            totals = np.cumsum(table["length"], dtype=np.int64)
            at = 0
            while at < len(indexes):
                before = int(totals[at - 1]) if at else 0
                stop = min(len(indexes), int(np.searchsorted(totals, before + size - held)) + 1)
                runs.append(part.run(indexes[at:stop]))
                held, at = held + int(totals[stop - 1]) - before, stop
                if held >= size:
                    yield Cut(f"{batch}/{next(numbers)}", tuple(runs), held)
                    runs, held = [], 0
        if runs:
            yield Cut(f"{batch}/{next(numbers)}", tuple(runs), held)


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
