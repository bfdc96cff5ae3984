"""The whole recipe, and the rules that tie one part of it to another."""

import math
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from shardmill.base.display import nearest
from shardmill.base.errors import ShardmillError
from shardmill.base.models import Model
from shardmill.recipe.fields import Name
from shardmill.recipe.lane import LaneSpec
from shardmill.recipe.publish import PublishSpec
from shardmill.recipe.sets import AnySet, SetSpec
from shardmill.recipe.source import HeldOutSpec, SourceSpec
from shardmill.recipe.tokenizer import TokenizerSpec


class Recipe(Model):
    name: Name = Field(description="Names the release's folder and its assets.")
    description: str = Field("", description="The first paragraph of the release's card.")
    seed: int = Field(0, ge=0, lt=2**63, description="Decides every shuffle and draw.")
    sample: bool = Field(False, description="Marks a demonstration, which lands in `out/sample/`.")
    tokenizer: TokenizerSpec = Field(description="The tokenizer and its chat template.")
    sources: dict[Name, SourceSpec] = Field(min_length=1, description="Where records come from.")
    lanes: dict[Name, LaneSpec] = Field(
        {},
        description="How sources are tokenized and filtered. A source that no lane names is a lane of its own name.",
    )
    sets: dict[Name, AnySet] = Field(
        min_length=1,
        description="How lanes are laid out as shards. Each set is the Dagster asset `<name>_<set>`.",
    )
    held_out: dict[Name, HeldOutSpec] = Field({}, description="Texts that must not be trained on.")
    refresh: str = Field("0 3 * * *", description="The cron line of the refresh schedule, in UTC.")
    keep_releases: int = Field(
        3,
        ge=1,
        description="How many releases stay whole for `rollback`, here and at `publish.url`. The present one counts.",
    )
    publish: PublishSpec = Field(PublishSpec.model_construct(), description="Where the release is published.")
    # Set by the loader: the folders of this file and of those it extends, and SHARDMILL_SCALE.
    folders: Annotated[SkipJsonSchema[tuple[Path, ...]], Field(exclude=True)] = ()
    scale: SkipJsonSchema[float] = 1.0

    def target(self, lane: str) -> str:
        """The lane whose bytes `lane` has: itself, unless it is a link."""
        return self.lanes[lane].link or lane

    def sources_of(self, lane: str) -> tuple[str, ...]:
        spec = self.lanes[self.target(lane)]
        return (*spec.source, spec.validation) if spec.validation else spec.source

    def withheld(self, lane: str) -> str | None:
        return self.lanes[self.target(lane)].withhold

    def held_out_of(self, lane: str) -> list[str]:
        searched = {name: map(self.target, held.lanes or [lane]) for name, held in self.held_out.items()}
        return [name for name, lanes in searched.items() if self.target(lane) in lanes]

    def is_optional(self, lane: str) -> bool:
        return all(self.sources[source].optional for source in self.lanes[self.target(lane)].source)

    @property
    def used_lanes(self) -> list[str]:
        """The lanes that some set needs tokenized."""
        return list(dict.fromkeys(self.target(lane) for spec in self.sets.values() for lane in spec.weights))

    @property
    def tokenizer_lanes(self) -> list[str]:
        """Those that `tokenizer.train` learns from. Any release may be published, unless it is all withheld."""
        return [lane for lane in self.used_lanes if not self.withheld(lane)] or self.used_lanes


RESERVED_FOLDERS = ("tokenizer", "documents", "held_out", "fates")


def with_default_lanes(recipe: Recipe) -> Recipe:
    lanes = {
        name: lane if lane.source or lane.link else lane.but(source=(name,))
        for name, lane in recipe.lanes.items()
    }
    named = {source for lane in lanes.values() for source in (*lane.source, lane.validation)}
    own = {
        name: LaneSpec(source=(name,)) for name in recipe.sources if name not in named and name not in lanes
    }
    lanes = own | lanes
    every = tuple(name for name, lane in lanes.items() if not lane.link)
    sets = {name: spec if spec.weights else spec.but(lanes=every) for name, spec in recipe.sets.items()}
    return recipe.but(lanes=lanes, sets=sets)


def check_references(recipe: Recipe) -> None:
    for name, lane in recipe.lanes.items():
        _known(f"lanes.{name}.source", lane.source, recipe.sources, "source")
        if lane.validation:
            others = [source for source in recipe.sources if source not in lane.source]
            _known(f"lanes.{name}.validation", [lane.validation], others, "other source")
        if lane.repeat > 1 and not any(name in spec.lanes for spec in recipe.sets.values()):
            raise ShardmillError(
                f"`lanes.{name}.repeat` is for a set with no `mix`. Remove the `mix`, or raise the lane's share."
            )
        if lane.link:
            real = [other for other, spec in recipe.lanes.items() if not spec.link]
            _known(f"lanes.{name}.link", [lane.link], real, "lane with a source")
    for name, held in recipe.held_out.items():
        _known(f"held_out.{name}.lanes", held.lanes, recipe.lanes, "lane")
    folders: dict[str | None, str] = {}
    earlier: list[SetSpec] = []
    for name, spec in recipe.sets.items():
        _known(f"sets.{name}", spec.weights, recipe.lanes, "lane")
        _known(f"sets.{name}.exclude_validation_of", spec.exclude_validation_of, recipe.sets, "set")
        if folders.setdefault(spec.folder, name) != name:
            raise ShardmillError(
                f"sets `{folders[spec.folder]}` and `{name}` share a folder. Give one a `folder`."
            )
        if spec.folder and spec.folder.split("/")[0] in RESERVED_FOLDERS:
            raise ShardmillError(f"`sets.{name}.folder`: Shardmill keeps `{spec.folder}` for its own files.")
        _check_weights(recipe, name)
        spec.check_lanes(name, recipe.lanes, earlier, bool(recipe.publish.destinations))
        earlier.append(spec)
    _check_copies(recipe)


def _known(where: str, names: Iterable[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            hint = nearest(name, known) or f" There are: {', '.join(known)}."
            raise ShardmillError(f"`{where}`: there is no {what} `{name}`.{hint}")


def _check_weights(recipe: Recipe, name: str) -> None:
    weights = {lane: weight for lane, weight in recipe.sets[name].weights.items() if weight is not None}
    total = sum(weights.values())
    optional = sum(weight for lane, weight in weights.items() if recipe.is_optional(lane))
    whole = math.isclose(total, 1, abs_tol=1e-6) or (
        math.isclose(total - optional, 1, abs_tol=1e-6) and optional < 1
    )
    if weights and not whole:
        raise ShardmillError(f"`sets.{name}.mix`: the weights add up to {total:g}, and must add up to 1.")


def _check_copies(recipe: Recipe) -> None:
    for name, lane in recipe.lanes.items():
        for source in recipe.sources_of(name):
            if lane.withhold and recipe.sources[source].copy_to:
                raise ShardmillError(f"`sources.{source}.copy_to` would publish the withheld lane `{name}`.")
