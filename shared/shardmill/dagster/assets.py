"""A recipe's assets, and what materializing or checking each one does."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from shardmill.api import steps
from shardmill.api.last_build import BuildRecord
from shardmill.api.status import Status, no_destination
from shardmill.base.display import listed
from shardmill.base.errors import ShardmillError
from shardmill.base.notes import PREFIX
from shardmill.dagster import metadata
from shardmill.dagster.outline import Node
from shardmill.dagster.reconcile import Reconciler, outputs, run_assets
from shardmill.dagster.steps import Pipeline, Step, as_failure, open_step
from shardmill.dagster.view import Page, View, by_partition, hub_page
from shardmill.release.findings import DESCRIPTIONS, faults_text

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
        with as_failure(), pipeline.open() as session:
            source = (session.recipe.sources if node.role == "source" else session.recipe.held_out).get(
                node.name
            )
            if not source:
                raise ShardmillError(f"The recipe no longer has `{node.asset}`. Reload the definitions.")
            found = steps.list_files(session, node.name, source)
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
    step.session.progress.stage("Updating the UI")
    reconciler = Reconciler(step.context.instance, done.view)
    reconciler.partitions(delete=not _partitioned(step))
    yield from reconciler.events({(step.node.asset, key) for key in done.made}, leave)
    if done.error:
        raise ShardmillError(done.error)
    yield from outputs(step.context) if done.made or action is _check else ()


def _view(step: Step, read: bool = True) -> View:
    return View(step.outline, Status.of(step.session) if read else Status())


def _in_store(step: Step) -> Done:
    """A tokenizer or a lane."""
    session, node = step.session, step.node
    work = steps.tokenize_lane(session, node.name) if node.role == "lane" else steps.train_tokenizer(session)
    view = _view(step)
    view.ahead += view.pages_of(work)
    return Done(view)


def _shards(step: Step) -> Done:
    node, keys = step.node, _partitions(step)
    if run_assets(step.context).intersection(step.outline.releases):
        return _release(step)  # it is built next anyway, and building it now does no work twice
    if not keys:
        raise ShardmillError(f"Choose partitions, or materialize `{step.outline.built_by}` to build all.")
    if (before := _view(step)).disk.lost:
        raise ShardmillError(before.held_back)
    work = steps.write_shards(step.session, node.name, keys)
    view = _view(step)
    view.found[node.asset] = by_partition(work.shards[node.name], work.findings)
    if faults := faults_text(work.findings):
        return Done(view, (), f"{faults}.")
    view.ahead += view.pages_of(work)
    said = [f"Restored {listed(work.restored, 5)}."] if work.restored else []
    said += [f"The release is still damaged: {view.held_back}"] if view.disk.faults else []
    if said:
        step.say(" ".join(said))
    results = view.results(node, keys)
    at_fault = work.restored or any(faults_text(results[key]) for key in keys)
    return Done(view, keys, " ".join(said) if view.disk.faults and at_fault else "")


def _release(step: Step) -> Done:
    release, refusal = steps.try_build(
        step.session,
        f"To accept it in Dagster, open the Launchpad of the job `{step.outline.job('refresh')}` "
        "and launch it with `resources: {shardmill: {config: {allow_shrink: true}}}`.",
    )
    node, view, keys = step.node, _view(step), _partitions(step)
    if release is None or not release.passed:
        # The release is one folder, so a fault in any set holds it back.
        if release is not None and node.role == "release":
            view.found[node.asset] = {None: release.verdict.failures()}
        return Done(view, (), refusal or view.held_back)
    if not (record := view.disk.released and view.disk.released.index.sets.get(node.name)):
        return Done(view, (), f"The release has no set `{node.name}`. {view.status}")
    if node.role == "shards":
        # A backfill fails unless each of its partitions gets an event, even one that is about to be deleted.
        gone = set(keys) - by_partition(record.shards, ()).keys()
        note, made = {"note": "The set no longer has this shard."}, BuildRecord.bare("", time.time())
        view.ahead += [Page(node, made, node.version, "gone", "", note.copy, key) for key in gone]
        view.found[node.asset] = {key: [] for key in gone}
        return Done(view, keys or [None])
    report = view.disk.report
    notes = [PREFIX + text for text in [*report.notices(node.name), *report.notes(node.name)]]
    for line in [*notes, *(change for change in release.changes if change.startswith(PREFIX))]:
        step.say(line)
    if release.held:
        step.say(view.status)
    release.show()
    return Done(view)


def _hub(step: Step) -> Done:
    context, view = step.context, _view(step, read=False)
    if nowhere := no_destination(step.session):
        step.say(f"Skipped. {nowhere}")
        return Done(view, ())
    if context.assets_def.is_observable and context.job_name != step.outline.job("publish"):
        step.say("Skipped, since observing publishes nothing. Reload the definitions.")
        return Done(view, ())
    try:
        done = step.session.publish(**context.op_execution_context.op_config or {})
    except ShardmillError as error:
        if keys := [key for key in PUBLISH_CONFIG if f"--{key.replace('_', '-')}" in str(error)]:
            raise ShardmillError(
                f"{error} In Dagster, open the Launchpad of the job `{step.outline.job('publish')}` and set "
                f"`{'` or `'.join(keys)}` under `ops: {step.node.asset}: config`."
            ) from None
        if not (now := _view(step)).disk.released or now.held_back:
            raise ShardmillError(f"{error} To build, materialize `{step.outline.built_by}`.") from None
        raise
    view.ahead.append(hub_page(step.outline, done.digest, time.time(), metadata.published(done)))
    return Done(view)


def _check(step: Step) -> Done:
    """Reads the release as it is, and repairs nothing."""
    node, keys, view = step.node, _partitions(step), _view(step)
    build = f"Materialize `{step.outline.name}_{node.name}`."
    if view.disk.lost:
        raise ShardmillError(view.held_back)
    if not view.disk.released or node.name not in view.disk.released.index.sets:
        raise ShardmillError(f"There is no release of the set `{node.name}` to check. {build}")
    alone = steps.check_shards(step.session, node.name, keys) if keys else {}
    if missing := [key for key in keys if key not in alone]:
        raise ShardmillError(f"The release has no shard {listed(missing, 5)} to check. {build}")
    # Only a check of the whole release is kept on disk.
    if not keys or not view.disk.verdict or any(map(faults_text, alone.values())):
        steps.check_release(step.session)
        view = _view(step)
    results = view.results(node, keys)
    faults = faults_text([f for key in keys for f in results.get(key, ())] if keys else view.disk.faults)
    return Done(view, (), faults and f"{faults}. {view.repair}")


def _partitioned(step: Step) -> bool:
    """Of the whole run."""
    return step.context.has_partition_key or step.context.has_partition_key_range


def _partitions(step: Step) -> Sequence[str]:
    return step.context.partition_keys if step.node.role == "shards" and _partitioned(step) else []


MATERIALIZE: dict[str, Callable[[Step], Done]] = {
    "tokenizer": _in_store,
    "lane": _in_store,
    "shards": _shards,
    "release": _release,
    "hub": _hub,
}
