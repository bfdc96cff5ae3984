"""A recipe's assets as plain data: their keys, lineage, descriptions and code versions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Literal, Self

import dagster as dg

from shardmill.api.last_build import RecipeVersions
from shardmill.api.session import Workspace
from shardmill.api.steps import origin_of, shard_checks
from shardmill.base.digests import digest
from shardmill.base.display import nearest, plain
from shardmill.base.errors import ShardmillError
from shardmill.base.models import Model
from shardmill.recipe.model import Recipe
from shardmill.recipe.source import SourceSpec
from shardmill.release.findings import CHECKS

Role = Literal["source", "held_out", "tokenizer", "lane", "shards", "release", "hub"]
Deps = Mapping[str, Sequence[dg.AssetKey]]  # the user's assets, by the source or held-out text that they make
JOBS = ("refresh", "publish", "check")
_KEYS = {
    "source": "source_{}",
    "held_out": "held_out_{}",
    "tokenizer": "tokenizer",
    "lane": "lane_{}",
    "shards": "{}_shards",
    "hub": "hub",
}


class Node(Model):
    role: Role
    name: str  # in the recipe
    asset: str
    parent_paths: tuple[tuple[str, ...], ...]
    description: str
    kinds: tuple[str, ...]
    version: str | None = None
    checks: tuple[str, ...] = ()
    observed: bool = False  # "Materialize all" leaves it out

    @property
    def key(self) -> dg.AssetKey:
        return dg.AssetKey(self.asset)

    @property
    def parents(self) -> list[dg.AssetKey]:
        return list(map(dg.AssetKey, self.parent_paths))


class Outline(Model):
    name: str
    refresh: str
    nodes: tuple[Node, ...]  # each after its parents

    @classmethod
    def of(cls, recipe: Recipe, workspace: Workspace, deps: Deps) -> Self:
        known = [*recipe.sources, *recipe.held_out]
        for name in deps.keys() - known:
            hint = nearest(name, known) or f" There are: {', '.join(known)}."
            raise ShardmillError(f"`deps`: the recipe `{recipe.name}` has no source `{name}`.{hint}")
        outline = cls(name=recipe.name, refresh=recipe.refresh, nodes=_Nodes(recipe, workspace, deps).all())
        for name, count in Counter(outline.names).items():
            if count > 1:
                sets = [node.name for node in outline.nodes if node.asset == name and node.role == "release"]
                raise ShardmillError(
                    f"Two of the recipe's assets or jobs would be named `{name}`. "
                    f"Rename the set{f' `{sets[0]}`' if sets else ''}."
                )
        return outline

    @cached_property
    def _by_name(self) -> dict[tuple[Role, str], Node]:
        return {(node.role, node.name): node for node in self.nodes}

    def find(self, role: Role, name: str = "") -> Node | None:
        return self._by_name.get((role, name))

    def every(self, role: Role) -> list[Node]:
        return [node for node in self.nodes if node.role == role]

    @property
    def hub(self) -> Node:
        return self._by_name["hub", ""]

    @property
    def releases(self) -> list[dg.AssetKey]:
        return [node.key for node in self.every("release")]

    @property
    def built_by(self) -> str:
        """The asset that messages name. Any release builds all of the recipe."""
        return self.every("release")[-1].asset

    def job(self, kind: str) -> str:
        return f"{self.name}_{kind}"

    @property
    def names(self) -> list[str]:
        """Dagster keeps assets' steps and jobs in one namespace."""
        return [*(node.asset for node in self.nodes), *map(self.job, JOBS)]


class _Nodes:
    def __init__(self, recipe: Recipe, workspace: Workspace, deps: Deps) -> None:
        self._recipe, self._workspace, self._deps = recipe, workspace, deps
        self._versions = RecipeVersions.of(recipe)

    def all(self) -> tuple[Node, ...]:
        recipe = self._recipe
        return (
            *(self._source("source", name, spec) for name, spec in recipe.sources.items()),
            *(self._source("held_out", name, spec) for name, spec in recipe.held_out.items()),
            *([self._tokenizer()] if recipe.tokenizer.train else []),
            *map(self._lane, sorted(recipe.lanes, key=lambda lane: bool(recipe.lanes[lane].link))),
            *(node(name) for name in recipe.sets for node in (self._shards, self._release)),
            self._hub(),
        )

    def _key(self, role: Role, name: str = "") -> dg.AssetKey:
        return dg.AssetKey(f"{self._recipe.name}_{_KEYS.get(role, '{}').format(name)}")

    def _node(self, role: Role, name: str, parents: Iterable[dg.AssetKey], **fields: object) -> Node:
        paths = dict.fromkeys(tuple(parent.path) for parent in parents)
        known = {"role": role, "name": name, "asset": self._key(role, name).path[0], "parent_paths": [*paths]}
        return Node.model_validate(known | fields)

    def _upstream(self, names: Iterable[str]) -> list[dg.AssetKey]:
        """Dagster orders steps only by edges between selected assets, so a reader needs the writer as a parent."""
        return [key for name in names for key in self._deps.get(name, ())]

    def _source(self, role: Role, name: str, spec: SourceSpec) -> Node:
        about = ". ".join(part.rstrip(".") for part in [origin_of(spec), spec.license, spec.notice] if part)
        kind = "huggingface" if spec.on_hub else "file" if spec.path else "python"
        return self._node(
            role, name, self._upstream([name]), description=plain(about), kinds=[kind], observed=True
        )

    def _tokenizer(self) -> Node:
        recipe, lanes = self._recipe, self._recipe.tokenizer_lanes
        parents = [self._key("source", source) for lane in lanes for source in recipe.lanes[lane].source]
        parents += [self._key("held_out", held) for lane in lanes for held in recipe.held_out_of(lane)]
        return self._node(
            "tokenizer",
            "",
            [*parents, *self._upstream(self._deps)],
            description=plain(f"Trained once, on a sample of {', '.join(lanes)}. A refresh keeps it."),
            kinds=["python"],
            version=self._versions.tokenizer,
        )

    def _lane(self, name: str) -> Node:
        recipe, spec = self._recipe, self._recipe.lanes[name]
        if spec.link:
            made, parents = f"The same bytes as {spec.link}.", [self._key("lane", spec.link)]
        else:
            cap = f", up to {spec.max_tokens:,} tokens" if spec.max_tokens else ""
            made = f"Tokenized {', '.join(spec.source)}{cap}."
            made += f" Its validation is {spec.validation}." if spec.validation else ""
            parents = [self._key("source", source) for source in recipe.sources_of(name)]
            parents += [self._key("held_out", held) for held in recipe.held_out_of(name)]
            parents += [self._key("tokenizer")] if recipe.tokenizer.train else []
            parents += self._upstream([*recipe.sources_of(name), *recipe.held_out])
        withheld = recipe.withheld(name)
        description = plain(f"{made} Never published: {withheld}" if withheld else made)
        version = self._versions.lanes[name]
        return self._node("lane", name, parents, description=description, kinds=["python"], version=version)

    def _shards(self, name: str) -> Node:
        recipe, spec = self._recipe, self._recipe.sets[name]
        others = [
            recipe.target(lane) for each in spec.exclude_validation_of for lane in recipe.sets[each].weights
        ]
        return self._node(
            "shards",
            name,
            [*(self._key("lane", lane) for lane in [*spec.weights, *others]), *self._upstream(self._deps)],
            description=f"The {spec.layout} shards, by index. Materialize {recipe.name}_{name} to build all.",
            kinds=["numpy"],
            version=self._versions.shards[name],
            checks=shard_checks(spec.layout),
        )

    def _release(self, name: str) -> Node:
        recipe, workspace = self._recipe, self._workspace
        folder = workspace.release(recipe).relative_to(workspace.folder) / (recipe.sets[name].folder or "")
        return self._node(
            "release",
            name,
            [self._key("shards", name), *self._upstream(self._deps)],  # every set is built with any other
            description=f"{'A small SAMPLE release' if recipe.sample else 'The checked release'} in {plain(folder)}. "
            "Materializing it builds whatever is out of date in the recipe, "
            "so confirm if asked about missing upstream assets. "
            "If it is held back or damaged, the newest entry under Events says why, and what to click.",
            kinds=["file"],
            version=self._versions.releases[name],
            checks=CHECKS,
        )

    def _hub(self) -> Node:
        publish = self._recipe.publish
        return self._node(
            "hub",
            "",
            [self._key("release", name) for name in self._recipe.sets],
            description=f"Published to {plain(' and '.join(publish.destinations))}, once its bytes pass every check."
            if publish.destinations
            else "Nothing is published until the recipe has publish.repo or publish.url.",
            kinds=["huggingface"] if publish.repo else ["file"] if publish.url else [],
            observed=not publish.destinations,  # a backfill fails unless each of its assets is materialized
            version=digest(publish.destinations)[:12],
        )
