"""A recipe's assets, and what materializing or checking each one does."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from shardmill.api.history import BuildRecord, RecipeVersions, SourceSummary, build_recorded
from shardmill.base.disk import write_whole
from shardmill.base.display import listed
from shardmill.base.errors import ShardmillError
from shardmill.base.notes import PREFIX
from shardmill.building.partial import build_lane, build_shards, build_tokenizer, check_released_shards
from shardmill.building.release import recheck
from shardmill.building.shrinking import Shrank
from shardmill.building.state import current_check, record_check
from shardmill.dagster import metadata
from shardmill.dagster.outline import Node
from shardmill.dagster.reconcile import Reconciler, outputs, run_assets
from shardmill.dagster.steps import Pipeline, Step, as_failure, open_step
from shardmill.dagster.view import ATTEMPT_FILE, Attempt, Disk, Page, View, by_partition, hub_page
from shardmill.release.findings import DESCRIPTIONS
from shardmill.sources.listing import list_source
from shardmill.tools.report import show_outcome

PUBLISH_CONFIG = {
    "replace": dg.Field(bool, False, description="Take the destination over from a release not seen here."),
    "allow_disclosure": dg.Field(
        bool, False, description="Publish what the destination was told to leave out."
    ),
    "hub_history": dg.Field(str, is_required=False, description="Removed data in it: squash or keep."),
}


@dataclass(frozen=True)
class Done:
    """A step changes the disk, and then the UI is reconciled with it."""

    view: View
    made: Sequence[str | None] = (None,)  # the step's own partitions that it materialized
    error: str = ""


def asset_of(pipeline: Pipeline, node: Node) -> dg.AssetsDefinition:
    partitions = dg.DynamicPartitionsDefinition(name=node.asset) if node.role == "shards" else None
    # A user's asset may have partitions of its own, which say nothing of a shard's index.
    mapping = partitions and dg.AllPartitionMapping()
    spec = dg.AssetSpec(
        node.key,
        deps=[dg.AssetDep(parent, partition_mapping=mapping) for parent in node.parents],
        description=node.description,
        group_name=pipeline.outline.name,
        kinds=set(node.kinds),
        code_version=node.version,
        partitions_def=partitions,
        skippable=node.role in MATERIALIZE,
    )
    if node.role not in MATERIALIZE:
        return _observable(pipeline, node, spec)

    def compute(context: dg.AssetExecutionContext) -> Iterator:
        with open_step(pipeline, node, context) as step:
            checking = node.checks and node.key not in context.selected_asset_keys
            yield from _run(step, _check if checking else MATERIALIZE[node.role])

    shared: dict[str, Any] = {"name": node.asset, "specs": [spec], "required_resource_keys": {"shardmill"}}
    if node.observed:
        return dg.multi_observable_source_asset(**shared)(compute)
    checks = [
        dg.AssetCheckSpec(
            c, asset=node.key, description=DESCRIPTIONS[c], blocking=True, partitions_def=partitions
        )
        for c in node.checks
    ]
    return dg.multi_asset(
        **shared,
        check_specs=checks,
        can_subset=bool(checks),
        config_schema=PUBLISH_CONFIG if node.role == "hub" else None,
        # A run for each shard would cost seconds a shard, and plan the whole set each time.
        backfill_policy=partitions and dg.BackfillPolicy.single_run(),
    )(compute)


def _observable(pipeline: Pipeline, node: Node, spec: dg.AssetSpec) -> dg.AssetsDefinition:
    @dg.multi_observable_source_asset(name=node.asset, specs=[spec])
    def observe() -> Iterator[dg.ObserveResult]:
        with as_failure(), pipeline.open() as (recipe, _):
            source = (recipe.sources if node.role == "source" else recipe.held_out).get(node.name)
            if not source:
                raise ShardmillError(f"The recipe no longer has `{node.asset}`. Reload the definitions.")
            found = SourceSummary.of(list_source(node.name, source, recipe, pipeline.workspace.store))
        yield dg.ObserveResult(
            asset_key=node.key, data_version=dg.DataVersion(found.version), metadata=metadata.source(found)
        )

    return observe


def _run(step: Step, action: Callable[[Step], Done]) -> Iterator:
    try:
        done = action(step)
    except ShardmillError as error:
        done = Done(_view(step, read=step.node.role != "hub"), (), str(error))
    # Assets that are selected with this one, and are not above it, are left to their own steps.
    later = ("release",) if step.node.role == "release" else ("shards", "release")
    selected = set() if action is _check else run_assets(step.context) - {step.node.key}
    leave = {node.key for node in step.outline.nodes if node.role in later} & selected
    if step.node.role == "hub":  # a build may be under way
        leave = {node.key for node in step.outline.nodes} - {step.node.key}
    reconciler = Reconciler(step.context.instance, done.view)
    reconciler.partitions(delete=not _partitioned(step))
    yield from reconciler.events({(step.node.asset, key) for key in done.made}, leave)
    if done.error:
        raise ShardmillError(done.error)
    yield from outputs(step.context) if done.made or action is _check else ()


def _view(step: Step, read: bool = True) -> View:
    return View(step.outline, Disk.read(step.recipe, step.settings.workspace) if read else Disk())


def _tokenizer(step: Step) -> Done:
    versions, started = RecipeVersions.of(step.recipe), time.time()
    inputs = build_tokenizer(step.recipe, step.settings, step.progress)
    view = _view(step)
    view.ahead += view.inputs(BuildRecord.of(inputs, versions, started))
    return Done(view)


def _lane(step: Step) -> Done:
    name, target = step.node.name, step.recipe.target(step.node.name)
    step.progress.stage(f"Tokenizing {target}")
    versions, started = RecipeVersions.of(step.recipe), time.time()
    inputs, account = build_lane(step.recipe, name, step.settings, step.progress)
    view, made = _view(step), BuildRecord.of(inputs, versions, started)
    view.ahead += [*view.inputs(made), *view.lanes(made, {target: account, name: account})]
    return Done(view)


def _shards(step: Step) -> Done:
    node, keys, workspace = step.node, _partitions(step), step.settings.workspace
    if run_assets(step.context).intersection(step.outline.releases):
        return _release(step)  # it is built next anyway, and building it now does no work twice
    if not keys:
        raise ShardmillError(f"Choose partitions, or materialize `{step.outline.built_by}` to build all.")
    if (before := _view(step).disk).lost:
        raise ShardmillError(before.held_back(step.outline))
    work, folder = workspace.work(step.recipe), workspace.release(step.recipe)
    checked, versions, started = current_check(work, folder), RecipeVersions.of(step.recipe), time.time()
    built = build_shards(step.recipe, node.name, keys, step.settings, step.progress)
    if checked and not built.restored:  # a new hard link changes a file's ctime, and none of its bytes
        record_check(work, folder, checked.inputs, checked.verdict)
    elif before.released:
        step.progress.stage("Checking the release")
        recheck(step.recipe, step.settings, step.progress)
    view, made = _view(step), BuildRecord.of(built.inputs, versions, started)
    view.found[node.asset] = by_partition(built.shards, built.findings)
    if faults := metadata.faults_text(built.findings):
        return Done(view, (), f"{faults}.")
    sets = list(built.sets.values())[::-1]  # a lane shows the counts of its first set
    absent = dict.fromkeys(lane for record in sets for lane in record.spec.weights)
    accounts = absent | {name: lane.account for record in sets for name, lane in record.lanes.items()}
    view.ahead += [
        *view.inputs(made),
        *view.lanes(made, accounts),
        *view.shards(made, node.name, built.shards),
    ]
    said = [f"Restored {listed(built.restored, 5)}."] if built.restored else []
    said += [f"The release is still damaged: {view.disk.held_back(step.outline)}"] if view.disk.faults else []
    if said:
        step.progress.say(" ".join(said))
    results = view.results(node, keys)
    at_fault = built.restored or any(metadata.faults_text(results[key]) for key in keys)
    return Done(view, keys, " ".join(said) if view.disk.faults and at_fault else "")


def _release(step: Step) -> Done:
    node, refusal, outcome = step.node, "", None
    try:
        outcome = build_recorded(step.opened, step.settings, step.progress).outcome
        if not (outcome.verdict.passed or outcome.held):
            refusal = f"{metadata.faults_text(outcome.verdict.failures())}. The previous release was kept."
    except Shrank as error:
        refusal = (
            f"{error} To accept it in Dagster, open the Launchpad of the job `{step.outline.job('refresh')}` "
            "and launch it with `resources: {shardmill: {config: {allow_shrink: true}}}`."
        )
    except ShardmillError as error:
        refusal = str(error)
    attempt = Attempt(finished=time.time(), refusal=refusal)
    with contextlib.suppress(OSError):  # a full disk may be the very cause
        write_whole(step.settings.workspace.work(step.recipe) / ATTEMPT_FILE, [attempt.to_json()])
    view, keys = _view(step), _partitions(step)
    if not outcome or not outcome.verdict.passed:
        if (
            outcome and node.role == "release"
        ):  # the release is one folder, so a fault in any set holds it back
            view.found[node.asset] = {None: outcome.verdict.failures()}
        return Done(view, (), refusal or view.disk.held_back(step.outline))
    if node.name not in outcome.index.sets:
        return Done(view, (), f"The release has no set `{node.name}`. {view.disk.status(step.outline)}")
    if node.role == "shards":
        # A backfill fails unless each of its partitions gets an event, even one that is about to be deleted.
        gone = set(keys) - by_partition(outcome.index.sets[node.name].shards, ()).keys()
        note, made = {"note": "The set no longer has this shard."}, BuildRecord.bare("", attempt.finished)
        view.ahead += [Page(node, made, node.version, "gone", "", note.copy, key) for key in gone]
        view.found[node.asset] = {key: [] for key in gone}
        return Done(view, keys or [None])
    notable = [change.removeprefix(PREFIX) for change in outcome.changes if change.startswith(PREFIX)]
    for note_text in [
        *outcome.index.notices(record := outcome.index.sets[node.name]),
        *outcome.index.notes_on(record),
        *notable,
    ]:
        step.progress.say(f"Note: {note_text}")
    if outcome.held:
        step.progress.say(view.disk.status(step.outline))
    show_outcome(outcome, time.monotonic() - step.progress.started)
    return Done(view)


def _hub(step: Step) -> Done:
    from shardmill.tools.publish import no_destination, publish

    context, view = step.context, _view(step, read=False)
    if not step.recipe.publish.destinations:
        step.progress.say(f"Skipped. {no_destination(step.recipe)}")
        return Done(view, ())
    if context.assets_def.is_observable and context.job_name != step.outline.job("publish"):
        step.progress.say("Skipped, since observing publishes nothing. Reload the definitions.")
        return Done(view, ())
    config = context.op_execution_context.op_config or {}
    try:
        done = publish(step.recipe, step.settings, progress=step.progress, **config)
    except ShardmillError as error:
        if keys := [key for key in PUBLISH_CONFIG if f"--{key.replace('_', '-')}" in str(error)]:
            raise ShardmillError(
                f"{error} In Dagster, open the Launchpad of the job `{step.outline.job('publish')}` and set "
                f"`{'` or `'.join(keys)}` under `ops: {step.node.asset}: config`."
            ) from None
        if not (disk := _view(step).disk).released or disk.held_back(step.outline):
            raise ShardmillError(f"{error} To build, materialize `{step.outline.built_by}`.") from None
        raise
    view.ahead.append(hub_page(step.outline, done.digest, time.time(), metadata.published(done)))
    return Done(view)


def _check(step: Step) -> Done:
    """Reads the release as it is, and repairs nothing."""
    node, keys, disk = step.node, _partitions(step), _view(step).disk
    build = f"Materialize `{step.outline.name}_{node.name}`."
    if disk.lost:
        raise ShardmillError(disk.held_back(step.outline))
    if not disk.released or node.name not in disk.released.index.sets:
        raise ShardmillError(f"There is no release of the set `{node.name}` to check. {build}")
    step.progress.stage("Checking")
    alone = check_released_shards(disk.released.folder, node.name, keys) if keys else {}
    if missing := [key for key in keys if key not in alone]:
        raise ShardmillError(f"The release has no shard {listed(missing, 5)} to check. {build}")
    # Only a check of the whole release is kept on disk.
    if not keys or not disk.verdict or any(map(metadata.faults_text, alone.values())):
        recheck(step.recipe, step.settings, step.progress)
    view = _view(step)
    results = view.results(node, keys)
    faults = metadata.faults_text(
        [f for key in keys for f in results.get(key, ())] if keys else view.disk.faults
    )
    return Done(view, (), faults and f"{faults}. {view.disk.repair(step.outline)}")


def _partitioned(step: Step) -> bool:
    """Of the whole run."""
    return not step.context.run.tags.keys().isdisjoint(
        ["dagster/partition", "dagster/asset_partition_range_start"]
    )


def _partitions(step: Step) -> Sequence[str]:
    return step.context.partition_keys if step.node.role == "shards" and _partitioned(step) else []


MATERIALIZE: dict[str, Callable[[Step], Done]] = {
    "tokenizer": _tokenizer,
    "lane": _lane,
    "shards": _shards,
    "release": _release,
    "hub": _hub,
}
