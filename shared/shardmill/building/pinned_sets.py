"""What the lock keeps of each set, so that a refresh makes the same choices."""

from collections.abc import Mapping

from shardmill.base.digests import digest
from shardmill.base.lock import PinnedLane, PinnedSet
from shardmill.base.lock_changes import carried_over
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.selection import Selection
from shardmill.lanes.splits import STAND_INS, Split
from shardmill.layouts.base import Placed, Planning
from shardmill.recipe.model import Recipe


def previous_sets(inputs: Inputs) -> dict[str, PinnedSet]:
    """What the last build chose for each set, under the present names of sets and lanes."""
    if not inputs.lock.sets:
        return {}
    present = {name: _identified(PinnedSet(), inputs.recipe, name) for name in inputs.recipe.sets}
    return carried_over(inputs.lock, inputs.new_lock(present, {}))


def _identified(pinned: PinnedSet, recipe: Recipe, name: str) -> PinnedSet:
    """Adds what the lock knows a set by, whatever it is called."""
    spec, lanes = recipe.sets[name], {}
    for lane in spec.weights:
        own = recipe.lanes[lane]
        options = own.model_dump(
            mode="json", exclude_defaults=True, exclude={"source", "link", "max_tokens", "repeat"}
        )
        lanes[lane] = PinnedLane(sources=recipe.sources_of(lane), options=digest(options, bool(own.link))[:8])
    return pinned.but(layout=spec.layout, lanes=lanes)


def with_splits(name: str, planning: Planning, splits: Mapping[str, Split]) -> PinnedSet:
    return planning.previous.but(
        validation_size=planning.recipe.sets[name].validation_size,
        validation={
            lane: tuple(pick.pin for pick in split.picks)
            for lane, split in splits.items()
            if lane in planning.lanes
        },
        validation_rules={lane: split.rule for lane, split in splits.items() if split.rule},
        suspended={lane: split.original for lane, split in splits.items() if split.original}
        | {lane + STAND_INS: split.stand_ins for lane, split in splits.items() if split.stand_ins},
    )


def pinned_set(
    name: str, planning: Planning, selection: Selection, placed: Placed, inputs: Inputs
) -> PinnedSet:
    previous, recipe = planning.previous, inputs.recipe
    own = {lane: split for lane, split in selection.splits.items() if not recipe.lanes[lane].link}
    return _identified(with_splits(name, planning, own), recipe, name).but(
        shards=placed.shards,
        # A missing lane changes the mixture's shape, and its return changes it back.
        horizons=(previous.horizons if inputs.missing else {}) | placed.horizons,
        corpora=selection.corpus_order,
        standalone=tuple(name for name in previous.standalone if name in selection.corpus_order),
    )
