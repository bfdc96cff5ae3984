"""What a release was last built from, kept in the store, so that any front can tell what is out of date."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from shardmill.base.digests import digest
from shardmill.base.disk import write_whole
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock, PinnedTraining
from shardmill.base.models import Model, Stored
from shardmill.base.progress import Progress
from shardmill.building.context import Settings, Workspace
from shardmill.building.release import Outcome, build
from shardmill.lanes.inputs import Inputs, files_digest
from shardmill.migrate.store import upgrade_build_record
from shardmill.recipe.load import load_recipe, own_files
from shardmill.recipe.model import Recipe
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.manifest import MANIFEST_FILE, release_digest
from shardmill.release.recipe import ResolvedRecipe
from shardmill.sources.files import InputFile

BUILD_RECORD_FILE = "built.json"
FILES_LISTED = 20


class RecipeVersions(Model):
    """Digests of the keys and functions behind each part of a release. An edit changes those that it touches."""

    lanes: dict[str, str] = {}
    shards: dict[str, str] = {}  # by set
    releases: dict[str, str] = {}
    tokenizer: str = ""

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        keys = ResolvedRecipe.of(recipe, next(iter(recipe.folders), Path())).keys

        def specs(section: str, *names: str, without: str = "") -> list[dict[str, Any]]:
            return [{key: v for key, v in keys[section][name].items() if key != without} for name in names]

        lanes, shards, releases = {}, {}, {}
        for name in recipe.lanes:
            lanes[name] = digest(
                recipe.seed,
                keys["tokenizer"],
                specs("lanes", name, recipe.target(name)),
                specs("sources", *recipe.sources_of(name), without="license"),
                specs("held_out", *recipe.held_out_of(name), without="license"),
            )[:12]
        card = [recipe.description, recipe.sample, recipe.scale, list(recipe.sets), keys["publish"]]
        for name, spec in recipe.sets.items():
            sets = [name, *spec.exclude_validation_of]
            mixed = [[lane, lanes[lane]] for each in sets for lane in recipe.sets[each].weights]
            shards[name] = digest(specs("sets", *sets), mixed)[:12]
            terms = [recipe.sources[s].license for lane in spec.weights for s in recipe.sources_of(lane)]
            releases[name] = digest(shards[name], card, terms)[:12]
        return cls(lanes=lanes, shards=shards, releases=releases, tokenizer=digest(keys["tokenizer"])[:12])


class SourceSummary(Model):
    """A source's files, in short."""

    version: str
    files: int
    size: int
    commits: tuple[str, ...]
    first: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, files: list[InputFile]) -> Self:
        return cls(
            version=files_digest(files),
            files=len(files),
            size=sum(file.size for file in files),
            commits=tuple(sorted({commit for file in files if (commit := file.upstream[0])})),
            first=tuple((file.name, file.size) for file in files[:FILES_LISTED]),
        )


class BuildRecord(Stored):
    """Holds times and local names, so it stays out of the release."""

    format: int = 2
    digest: str = ""  # of the release
    started: float
    finished: float
    recipe_file: str | None = None  # from the workspace
    recipe: RecipeVersions = RecipeVersions.model_construct()
    sources: dict[str, SourceSummary] = {}
    held_out: dict[str, SourceSummary] = {}
    lanes: dict[str, str] = {}  # changes when the lane's documents may
    tokenizer: PinnedTraining | None = None

    _upgraded = model_validator(mode="before")(upgrade_build_record)

    @classmethod
    def bare(cls, release: str, when: float) -> Self:
        """For a release of which nothing more is known."""
        return cls(digest=release, started=when, finished=when)

    @classmethod
    def of(cls, inputs: Inputs, versions: RecipeVersions, started: float) -> Self:
        recipe = inputs.recipe
        listed = [lane for lane in recipe.lanes if inputs.files.keys() >= set(recipe.sources_of(lane))]
        return cls(
            started=started,
            finished=time.time(),
            recipe=versions,
            sources={name: SourceSummary.of(files) for name, files in inputs.files.items()},
            held_out={name: SourceSummary.of(files) for name, files in inputs.held_out.items()},
            lanes={lane: inputs.lane_digest(lane) for lane in listed},
            tokenizer=inputs.trained,
        )


@dataclass(frozen=True)
class LastBuild:
    folder: Path
    index: Index
    record: BuildRecord


def last_build(recipe: Recipe, workspace: Workspace) -> LastBuild | None:
    """The release that is on disk. If something else put it there, its record says only when."""
    folder, record = workspace.release(recipe), _record(recipe, workspace)
    try:
        index, found = Index.read(folder / INDEX_FILE), release_digest(folder)
        written = (folder / MANIFEST_FILE).stat().st_mtime
    except (ShardmillError, OSError):
        return None
    if not record or record.digest != found:
        record = BuildRecord.bare(found, written)
        with contextlib.suppress(ShardmillError):
            if recipe.tokenizer.train and (pinned := Lock.read(folder / LOCK_FILE).tokenizer):
                record = record.but(tokenizer=pinned.trained)
    return LastBuild(folder, index, record)


def _record(recipe: Recipe, workspace: Workspace) -> BuildRecord | None:
    try:
        return BuildRecord.read(workspace.work(recipe) / BUILD_RECORD_FILE)
    except ShardmillError:
        return None


def build_recorded(recipe: Recipe, path: Path | None, settings: Settings, progress: Progress) -> Outcome:
    """`path` is the recipe's file, if it has one."""
    workspace, started = settings.workspace, time.time()
    file, before = path and os.path.relpath(path, workspace.folder), _record(recipe, workspace)
    if file and before and before.recipe_file not in (None, file):
        _mind_namesake(recipe, workspace, file, str(before.recipe_file), progress)
    versions = RecipeVersions.of(recipe)
    outcome = build(recipe, settings, progress)
    if outcome.verdict.passed and not outcome.held:  # a rollback is not of these inputs
        record = BuildRecord.of(outcome.inputs, versions, started)
        record = record.but(digest=outcome.verdict.digest, recipe_file=file)
        write_whole(workspace.work(recipe) / BUILD_RECORD_FILE, [record.to_json()])
    return outcome


def _mind_namesake(recipe: Recipe, workspace: Workspace, file: str, earlier: str, progress: Progress) -> None:
    """Two files in `recipes/` are two recipes. Elsewhere, the second may well be the first one's next version."""
    release, paths = workspace.release(recipe), [workspace.folder / name for name in (earlier, file)]
    try:
        if not release.exists() or paths[0].samefile(paths[1]):
            return
        if workspace.release(load_recipe(paths[0])) != release:
            return
    except (ShardmillError, OSError):
        return
    if set(paths) <= set(own_files(workspace.folder)):
        raise namesakes(recipe.name, earlier, file)
    progress.say(f"This replaces the release of {earlier}, which is also named `{recipe.name}`.")


def namesakes(name: str, *files: str) -> ShardmillError:
    return ShardmillError(
        f"{' and '.join(files)} have the same `name`, `{name}`, so one would overwrite the other's release. "
        "Rename one."
    )
