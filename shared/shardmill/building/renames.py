"""What the last release was built from, under the names that the recipe has now.

A new name must not hide a loss from the shrink gate, so a source or held-out text is known by its paths and files,
and a lane by its sources.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from shardmill.base.lock import Lock, PinnedFile
from shardmill.base.lock_changes import overlap, paired
from shardmill.building.kept import Baseline, BuiltFrom
from shardmill.lanes.inputs import Inputs
from shardmill.release.recipe import Edit, ResolvedRecipe

T = TypeVar("T")
Names = Mapping[str, str]  # the present name, by the former one


@dataclass(frozen=True)
class LastRelease:
    engine: str
    pins: dict[str, tuple[PinnedFile, ...]]  # by source
    lanes: dict[str, Baseline]
    held_out: dict[str, Baseline]
    edits: list[Edit]  # to the recipe since, apart from new names

    @classmethod
    def of(
        cls, built_from: BuiltFrom, lock: Lock, old: ResolvedRecipe, new: ResolvedRecipe, inputs: Inputs
    ) -> Self:
        recipe, pins = inputs.recipe, {source: lock.pins_of(source) for source in lock.sources}

        def same_files(section: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> Names:
            return _same(
                {name: {*files, *_paths(old, section, name)} for name, files in before.items()},
                {
                    name: {*(f.name for f in files), *_paths(new, section, name)}
                    for name, files in now.items()
                },
            )

        sources = same_files(
            "sources", {s: [pin.name for pin in own] for s, own in pins.items()}, inputs.files
        )
        held_out = same_files(
            "held_out", {h: own.files for h, own in built_from.held_out.items()}, inputs.held_out
        )
        read = {name: lane.sources for each in lock.sets.values() for name, lane in each.lanes.items()}
        lanes = _same(
            {lane: set(_renamed_all(read.get(lane, ()), sources)) for lane in built_from.lanes},
            {lane: set(recipe.sources_of(lane)) for lane in recipe.used_lanes},
        )
        baselines = {
            name: baseline.but(counts=_renamed(baseline.counts, sources))
            for name, baseline in built_from.lanes.items()
        }
        texts = {
            name: baseline.but(counts=_renamed(baseline.counts, held_out))
            for name, baseline in built_from.held_out.items()
        }
        return cls(
            built_from.engine,
            _renamed(pins, sources),
            _renamed(baselines, lanes),
            _renamed(texts, held_out),
            _renamed_recipe(old, sources, lanes, held_out).changes_to(new),
        )


def _paths(recipe: ResolvedRecipe, section: str, name: str) -> list[str]:
    return list(recipe.keys.get(section, {}).get(name, {}).get("path", ()))


def _same(before: Mapping[str, set[str]], now: Mapping[str, set[str]]) -> Names:
    """Pairs those that have most in common."""

    def likeness(name: str, former: str) -> tuple[float, bool] | None:
        shared = overlap(now[name], before[former])
        return (shared, name == former) if shared or name == former else None

    if now.keys() <= before.keys():
        return {}
    return {former: name for name, former in paired(now, before, likeness).items()}


def _renamed(values: Mapping[str, T], names: Names) -> dict[str, T]:
    """One that is gone keeps its name, unless another has taken it."""
    return {names.get(key, key): v for key, v in values.items() if key in names or key not in names.values()}


def _renamed_all(named: Any, names: Names) -> Any:
    return names.get(named, named) if isinstance(named, str) else [names.get(name, name) for name in named]


def _renamed_recipe(recipe: ResolvedRecipe, sources: Names, lanes: Names, held_out: Names) -> ResolvedRecipe:
    references = {"source": sources, "validation": sources, "link": lanes, "lanes": lanes}
    keys = dict(recipe.keys)
    for section, names in (("sources", sources), ("lanes", lanes), ("held_out", held_out)):
        keys[section] = {
            name: spec | {key: _renamed_all(spec[key], references[key]) for key in spec.keys() & references}
            for name, spec in _renamed(keys.get(section, {}), names).items()
        }
    return recipe.but(keys=keys)
