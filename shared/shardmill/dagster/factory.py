"""Turns recipes into assets, checks, jobs, a schedule and a sensor."""

import contextlib
import itertools
import os
import re
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import dagster as dg

from shardmill.api.last_build import namesakes
from shardmill.api.recipes import RecipeLike, open_recipe
from shardmill.api.session import Workspace
from shardmill.base.digests import digest
from shardmill.base.display import printable, prose
from shardmill.base.errors import ShardmillError
from shardmill.dagster.assets import asset_of
from shardmill.dagster.outline import Deps, Outline
from shardmill.dagster.reconcile import as_loaded
from shardmill.dagster.sensor import REFRESH, schedule_of, sensor_of
from shardmill.dagster.steps import Compute, Pipeline

Upstream = dg.AssetsDefinition | dg.AssetSpec | dg.SourceAsset | dg.AssetKey | dg.AssetDep | str
# Definitions merge only if a resource's key stands for the same object in each.
_RESOURCES = {"shardmill": Compute.configure_at_launch()}


def definitions(
    recipe: RecipeLike,
    deps: Mapping[str, Upstream | Sequence[Upstream]] | None = None,
    *,
    workspace: str | os.PathLike[str] = ".",
) -> dg.Definitions:
    """One recipe's assets, checks, jobs, schedule and sensor, to merge into a project's own definitions.

    Args:
        recipe: A YAML file, a recipe's name, or a dict, as for `shardmill.build`.
        deps: By a source's name, the asset or assets that write its files. They run first, in the refresh job
            too, and make the release stale when they change.
        workspace: The folder that holds `out/` and the store. Relative paths start here.

    Raises:
        ShardmillError: If the recipe is faulty, or `deps` names a source that it lacks.
    """
    keys = {source: _keys(assets) for source, assets in (deps or {}).items()}
    return _definitions(_pipeline(recipe, Workspace.at(workspace), keys))


def _keys(assets: Upstream | Sequence[Upstream]) -> list[dg.AssetKey]:
    if isinstance(assets, dg.AssetsDefinition):
        return sorted(assets.keys)
    if isinstance(assets, str):
        return [dg.AssetKey.from_user_string(assets)]
    if isinstance(assets, dg.AssetDep):
        return [assets.asset_key]
    if isinstance(assets, dg.AssetSpec | dg.SourceAsset | dg.AssetKey):
        return [dg.AssetDep(assets).asset_key]
    return [key for asset in assets for key in _keys(asset)]


def _pipeline(recipe: RecipeLike, workspace: Workspace, deps: Deps) -> Pipeline:
    def outline() -> str:
        with open_recipe(recipe, workspace.folder) as (loaded, file):
            try:
                found = Outline.of(loaded, workspace, deps)
                schedule_of(Pipeline(recipe, workspace, deps, found), None)
            except ShardmillError as error:
                raise ShardmillError(f"{file.name if file else 'The recipe'}: {error}") from None
            return found.model_dump_json()

    which = recipe.get("name") if isinstance(recipe, Mapping) else os.fspath(recipe)
    state = as_loaded(f"shardmill/{digest(str(which), str(workspace.folder))}", outline)
    return Pipeline(recipe, workspace, deps, Outline.model_validate_json(state))


def _definitions(pipeline: Pipeline) -> dg.Definitions:
    outline = pipeline.outline

    def job(kind: str, selection: dg.AssetSelection, description: str) -> Any:
        # The engine's own workers use the cores, so only the user's steps need processes of their own.
        executor = None if kind == "refresh" and pipeline.deps else dg.in_process_executor
        return dg.define_asset_job(
            outline.job(kind), selection, description=description, executor_def=executor
        )

    refreshed: dg.AssetSelection = dg.AssetSelection.assets(*outline.releases)
    if pipeline.deps:  # with those that a schedule can run: here, and with no partition to choose
        runnable = refreshed.upstream(1).materializable() & dg.AssetSelection.from_string('partitions:"none"')
        refreshed |= runnable.required_multi_asset_neighbors()
    refresh = job("refresh", refreshed, REFRESH)
    publish = job("publish", dg.AssetSelection.assets(outline.hub.key), "Publishes the release.")
    checks = dg.AssetSelection.checks_for_assets(*outline.releases)
    check = job("check", checks, "Runs the checks on the release as it is, and repairs nothing.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)
        warnings.simplefilter("ignore", dg.PreviewWarning)
        return dg.Definitions(
            assets=[asset_of(pipeline, node) for node in outline.nodes],
            jobs=[refresh, publish, check],
            schedules=[schedule_of(pipeline, refresh)],
            sensors=[sensor_of(pipeline, [publish, check])],
            resources=_RESOURCES,
        )


def code_location(
    built_in: Iterable[Path], own: Iterable[Path] = (), folder: Path = Path()
) -> dg.Definitions:
    """A faulty recipe becomes an asset that says so, and leaves the others usable."""
    workspace, pipelines, errors = Workspace.at(folder), dict[Path, Pipeline](), dict[Path, str]()
    built_in, own = list(built_in), list(own)
    for path in [*built_in, *own]:
        try:
            pipelines[path] = _pipeline(path, workspace, {})
        except ShardmillError as error:
            errors[path] = str(error)
    replaced = {pipelines[path].outline.name for path in own if path in pipelines}
    replaced |= {name for path in own if path in errors for name in _names_meant(path)}
    pipelines = {path: p for path, p in pipelines.items() if path in own or p.outline.name not in replaced}
    errors |= _clashes(
        {path: pipeline.outline for path, pipeline in pipelines.items()}, own, workspace.folder
    )
    for message in dict.fromkeys(errors.values()):
        print(f"error: {printable(message)}", file=sys.stderr)
    faulty = dict[str, str]()
    for path, message in errors.items():
        labels = (f"{_label(path, own)}{f'_{number}' * (number > 1)}" for number in itertools.count(1))
        faulty[next(label for label in labels if faulty.get(label, message) == message)] = message
    return dg.Definitions.merge(
        dg.Definitions([_faulty(*each) for each in faulty.items()], executor=dg.in_process_executor),
        dg.Definitions(resources=_RESOURCES),
        *(_definitions(pipeline) for path, pipeline in pipelines.items() if path not in errors),
    )


def _names_meant(path: Path) -> list[str]:
    """Of a recipe that does not load. A built-in one must not take its place, and its running schedule."""
    text = ""
    with contextlib.suppress(OSError):
        text = path.read_text("utf-8-sig", errors="replace")
    names = re.findall(r"""(?m)(?:^|\A\{\s*)["']?name["']?\s*:\s*["']?([\w-]+)""", text)
    return names or [path.stem, *re.findall(r"[\w-]+", text)]


def _clashes(outlines: Mapping[Path, Outline], own: Sequence[Path], folder: Path) -> dict[Path, str]:
    """Both of two namesakes are refused, since either would overwrite the other's release."""
    errors, owners = {}, dict[str, Path]()
    for path, outline in outlines.items():
        if not (taken := [name for name in outline.names if name in owners]):
            owners |= dict.fromkeys(outline.names, path)
            continue
        other = owners[taken[0]]
        first = os.path.relpath(other, folder) if other in own else f"the built-in `{outlines[other].name}`"
        if outlines[other].name == outline.name:
            errors[other] = errors[path] = str(namesakes(outline.name, first, os.path.relpath(path, folder)))
        else:
            errors[path] = (
                f"{os.path.relpath(path, folder)} and {first} would each have an asset or job named "
                f"`{taken[0]}`. Change a `name`, or that of a set."
            )
    return errors


def _label(path: Path, own: Sequence[Path]) -> str:
    name = path.stem if path in own else path.parent.parent.name
    return "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in name)


def _faulty(label: str, message: str) -> dg.AssetsDefinition:
    @dg.asset(name=f"{label}_recipe_error", group_name="recipe_errors", description=prose(message))
    def faulty() -> None:
        raise dg.Failure(printable(f"{message} Then reload the definitions."), allow_retries=False)

    return faulty
