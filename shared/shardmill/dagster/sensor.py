"""The sensor keeps the instance in step with the disk and lets only proven bytes out. The schedule refreshes."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import dagster as dg

from shardmill.api.session import Session
from shardmill.api.status import Status, no_destination, published_digest
from shardmill.base.digests import digest
from shardmill.base.display import printable
from shardmill.base.errors import ShardmillError
from shardmill.dagster.outline import Outline
from shardmill.dagster.reconcile import Reconciler, RunlessLog, backfilled
from shardmill.dagster.steps import Busy, Pipeline, is_held, lock_file, unless_busy
from shardmill.dagster.view import View, hub_page
from shardmill.release.manifest import MANIFEST_FILE

SENSOR_SECONDS = 10
REPORTING_SECONDS = 20  # of one tick, which Dagster ends after 60
LONGEST_WAIT_SECONDS = 3600
SILENT_SECONDS = 120  # after which a started run with no step at work has crashed
UPSTREAM_SILENT_SECONDS = 6 * 3600  # likewise for a run with the user's steps, which may log nothing
ATTEMPT_TAG = "shardmill/attempt"
REFRESH = "Takes what is new upstream. With nothing new it tokenizes and uploads nothing."
BUSY = "Waiting for the build, check or publish that is under way."
Decision = dg.RunRequest | dg.SkipReason


def schedule_of(pipeline: Pipeline, job: Any) -> dg.ScheduleDefinition:
    name = pipeline.outline.job("refresh")

    def refresh(context: dg.ScheduleEvaluationContext) -> Decision:
        patience = UPSTREAM_SILENT_SECONDS if pipeline.deps else SILENT_SECONDS
        for run in _runs(context.instance, name):
            if not run.dagster_run.is_finished and (
                _may_be_alive(context.instance, run, patience) or _is_building(pipeline)
            ):
                return dg.SkipReason(f"The refresh {run.dagster_run.run_id[:8]} is still under way.")
        return dg.RunRequest()

    try:
        return dg.ScheduleDefinition(
            f"{name}_schedule",
            **({"job": job} if job else {"job_name": name}),
            cron_schedule=pipeline.outline.refresh,
            execution_fn=refresh,
            execution_timezone="UTC",
            description=REFRESH,
        )
    except dg.DagsterInvalidDefinitionError:
        raise ShardmillError("`refresh` is not a cron line such as `0 3 * * *`.") from None


def _is_building(pipeline: Pipeline) -> bool:
    with contextlib.suppress(ShardmillError), pipeline.open() as session:
        return is_held(lock_file(session, "building"))
    return False


def sensor_of(pipeline: Pipeline, jobs: Sequence) -> dg.SensorDefinition:
    @dg.sensor(
        name=pipeline.outline.job("publish_sensor"),
        jobs=jobs,
        minimum_interval_seconds=SENSOR_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Publishes a new release to the recipe's publish.repo and publish.url, once every check "
        "passed on its bytes. It also keeps the UI in step with the disk.",
    )
    def sensor(context: dg.SensorEvaluationContext) -> Decision:
        try:
            with pipeline.open() as session:
                return _tick(pipeline, session, context)
        except ShardmillError as error:
            return _skip(str(error))
        except (Busy, FileNotFoundError):  # a build is replacing the release
            return _skip(BUSY)

    return sensor


def _skip(reason: str) -> dg.SkipReason:
    return dg.SkipReason(printable(reason.replace("`", "")))


def _tick(pipeline: Pipeline, session: Session, context: dg.SensorEvaluationContext) -> Decision:
    recipe, workspace, publishing = (
        session.recipe,
        session.workspace,
        is_held(lock_file(session, "publishing")),
    )
    published = None if publishing else published_digest(session)
    with unless_busy(lock_file(session, "building")):
        if is_held(workspace.release_lock(recipe)):
            raise Busy
        view = View(Outline.of(recipe, workspace, pipeline.deps), Status.of(session))
        if delivered := bool(view.disk.released and view.disk.released.record.digest == published):
            entries = {"published to": ", ".join(recipe.publish.destinations)}
            view.ahead.append(hub_page(view.outline, str(published), time.time(), entries))
        _reconcile(view, context)
    if publishing:
        return _skip(BUSY)
    # Runs and messages name the jobs and assets that the UI has.
    return _decide(session, View(pipeline.outline, view.disk), delivered, context.instance)


def _reconcile(view: View, context: dg.SensorEvaluationContext) -> None:
    outline, disk, instance = view.outline, view.disk, context.instance
    runs = [run for node in outline.nodes if node.checks and (run := _last_run(instance, node.key))]
    runs += _runs(instance, outline.job("check"))[:1]
    if any(_may_be_alive(instance, run) for run in runs):
        return  # its steps will report
    state = digest(
        [disk.released and disk.released.record.digest, disk.built, bool(disk.verdict), len(view.ahead)],
        [view.status, list(map(str, disk.faults)), outline.model_dump()],
        [(run.storage_id, run.dagster_run.is_finished) for run in runs],
    )
    if state == context.cursor:
        return
    reconciler, deadline = Reconciler(instance, view), time.monotonic() + REPORTING_SECONDS
    # A run fails if its partition is deleted between two of its steps.
    settled = reconciler.partitions(delete=all(run.dagster_run.is_finished for run in runs))
    log = RunlessLog(instance, outline.job("report"))
    awaited = backfilled(instance).intersection(outline.releases)  # between two of its runs
    for event in reconciler.events(leave=awaited):
        log.add(event)
        if time.monotonic() > deadline:
            return
    if settled and not awaited:
        context.update_cursor(state)


def _last_run(instance: dg.DagsterInstance, key: dg.AssetKey) -> dg.RunRecord | None:
    planned = instance.get_latest_planned_materialization_info(key)
    return instance.get_run_record_by_id(planned.run_id) if planned else None


def _decide(session: Session, view: View, delivered: bool, instance: dg.DagsterInstance) -> Decision:
    outline, disk, nowhere = view.outline, view.disk, no_destination(session)
    if not disk.released:
        return _skip(view.held_back or nowhere or f"There is no release yet. Materialize {outline.built_by}.")
    publishing, checking = (_runs(instance, outline.job(job)) for job in ("publish", "check"))
    if clicked := _last_run(instance, outline.hub.key):
        runs = {run.storage_id: run for run in [*publishing, clicked]}
        publishing = [runs[key] for key in sorted(runs, reverse=True)]
    if waited := next((run for run in publishing + checking if _may_be_alive(instance, run)), None):
        return _skip(
            f"Waiting for the run {waited.dagster_run.run_id[:8]}, which is under way. If it has crashed, this "
            f"goes on {SILENT_SECONDS} s after its last event."
        )
    built = (disk.released.folder / MANIFEST_FILE).stat().st_mtime
    if not disk.verdict:  # no results for exactly these bytes
        return _attempt(instance, outline.job("check"), checking, disk.stamps(), built)
    if nowhere:
        return _skip(nowhere)
    if view.held_back:
        return _skip(f"Holding back: {view.held_back}")
    if delivered:
        places, refused = (
            " and ".join(session.recipe.publish.destinations),
            disk.refusal and f" {view.status}",
        )
        return _skip(f"{places} already has this release.{refused}")
    return _attempt(instance, outline.job("publish"), publishing, disk.verdict.digest, built)


def _runs(instance: dg.DagsterInstance, job: str) -> list[dg.RunRecord]:
    return list(instance.get_run_records(dg.RunsFilter(job_name=job), limit=12))


def _may_be_alive(instance: dg.DagsterInstance, run: dg.RunRecord, patience: float = SILENT_SECONDS) -> bool:
    """For a run with no step at work. Dagster leaves a crashed one STARTED, unless run monitoring is on."""
    if run.dagster_run.is_finished or run.dagster_run.status == dg.DagsterRunStatus.QUEUED:
        return not run.dagster_run.is_finished
    events = instance.get_records_for_run(run.dagster_run.run_id, limit=1, ascending=False).records
    return time.time() - max([_ended(run), *(event.timestamp for event in events)]) < patience


def _ended(run: dg.RunRecord) -> float:
    return run.end_time or run.update_timestamp.timestamp()


def _attempt(
    instance: dg.DagsterInstance, job: str, runs: Sequence[dg.RunRecord], subject: str, built: float
) -> Decision:
    """Has no run key, since a retry or a rollback asks for the same thing again. Failures double the wait."""
    # A run that someone clicked has no tag, and was about this release if it ended after the build.
    own = [
        run
        for run in runs
        if run.dagster_run.tags.get(ATTEMPT_TAG, _ended(run) > built and subject) == subject
    ]
    if own and own[0].dagster_run.status in (dg.DagsterRunStatus.CANCELED, dg.DagsterRunStatus.CANCELING):
        return dg.SkipReason(
            f"The run {own[0].dagster_run.run_id[:8]} was terminated, so this release is held back. "
            f"Launch {job} to go on, or build a new release."
        )
    if failed := next((at for at, run in enumerate(own) if run.dagster_run.is_success), len(own)):
        left = _ended(own[0]) + min(SENSOR_SECONDS * 2 ** (failed - 1), LONGEST_WAIT_SECONDS) - time.time()
        if left > 0:
            entries = instance.all_logs(own[0].dagster_run.run_id, dg.DagsterEventType.STEP_FAILURE)
            failures = [entry.get_dagster_event().step_failure_data.user_failure_data for entry in entries]
            cause = "".join(f" {each.description}" for each in failures[:1] if each)
            return _skip(f"The last run of {job} failed. Trying again in {left:.0f} s.{cause}")
    return dg.RunRequest(job_name=job, tags={ATTEMPT_TAG: subject})
