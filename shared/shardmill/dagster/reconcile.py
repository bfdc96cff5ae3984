"""Brings a Dagster instance in step with a `View` of the disk. Every step ends with this, and the sensor runs it.

Dagster has no public call for what follows, so its version is bounded:

- An event for another asset than the step's own is stale unless it has provenance tags (`data_version`).
- A check's result is outdated unless it points at a materialization (`...TargetMaterializationData`).
- An ordinary output would add a materialization, with one data version for all partitions (`outputs`).
- A partition's check result needs a run to belong to (`RunlessLog`).
- A run must load the definitions that the UI has, though the recipe was edited since (`as_loaded`).
- Nothing public reads a run's selection and events, backfills, planned materializations, checks' results, or each
  partition's latest event in a few queries.
"""

import functools
from collections.abc import Callable, Collection, Iterator

import dagster as dg
from dagster._core.definitions import data_version as tags
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)
from dagster._core.definitions.definitions_load_context import DefinitionsLoadContext, DefinitionsLoadType
from dagster._core.definitions.source_asset import SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus

from shardmill.base.digests import digest
from shardmill.dagster import metadata
from shardmill.dagster.outline import Node
from shardmill.dagster.view import UNKNOWN, Page, View
from shardmill.release.findings import shard_name

Event = dg.AssetObservation | dg.AssetMaterialization | dg.AssetCheckEvaluation
Records = dict[str | None, dg.EventLogRecord]
BATCH = 500
SHOWN_TAG = "shardmill/shown"  # `Page.shown`, or a digest of a release's status
AHEAD_TAG = "shardmill/ahead"  # on work that is newer than the release
NO_PREVIEW = "-no-preview"


class Reconciler:
    """Yields only what the instance lacks. Each event must be stored before the next is asked for."""

    def __init__(self, instance: dg.DagsterInstance, view: View) -> None:
        self._instance, self._view = instance, view
        self._records: dict[dg.AssetKey, Records] = {}
        kind = dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED
        self._planned = functools.cache(lambda key: instance.get_latest_storage_id_by_partition(key, kind))

    def events(
        self, own: Collection[tuple[str, str | None]] = (), leave: Collection[dg.AssetKey] = ()
    ) -> Iterator[Event]:
        """A step's `own` assets and partitions get an event in any case. Other steps report those to `leave`."""
        view, pages = self._view, dict[str, dict[str | None, tuple[Page, bool]]]()
        for ahead, each in ((False, view.pages()), (True, view.ahead)):
            for page in each:
                pages.setdefault(page.node.asset, {})[page.partition] = page, ahead
        for node in (node for node in view.outline.nodes if node.key not in leave):
            provenance = dict[float, dict[str, str]]()
            for partition, (page, ahead) in pages.get(node.asset, {}).items():
                if node.role in ("source", "held_out"):
                    yield from self._observe(page)
                    continue
                if page.made.started not in provenance:
                    provenance[page.made.started] = self._provenance(page)
                yield from self._materialize(
                    page, provenance[page.made.started], ahead, (node.asset, partition) in own
                )
            if node.checks:
                yield from self._evaluate(node)
            if node.role == "release":
                yield from self._status(node)

    def partitions(self, delete: bool) -> bool:
        """Says whether they are now the release's shards. A run or backfill fails if one of its own is deleted."""
        instance, released, settled = self._instance, self._view.disk.released, True
        for node in self._view.outline.every("shards"):
            record = released and released.index.sets.get(node.name)
            known = instance.get_dynamic_partitions(node.asset)
            # With no partition at all, the UI would launch nothing that includes the asset.
            keys = [shard_name(shard.index) for shard in record.shards] if record else known or ["0"]
            if new := set(keys) - set(known):
                instance.add_dynamic_partitions(node.asset, sorted(new, key=lambda key: (len(key), key)))
            if gone := set(known) - set(keys):
                if delete and node.key not in backfilled(instance):
                    for key in gone:
                        instance.delete_dynamic_partition(node.asset, key)
                else:
                    settled = False
        return settled

    def _observe(self, page: Page) -> Iterator[Event]:
        """An observation that is later than the build knows more."""
        latest = _first(self._instance.fetch_observations(page.node.key, 1))
        if _version(latest) != page.version and not (latest and latest.timestamp > page.made.finished):
            yield dg.AssetObservation(
                page.node.key, metadata=page.metadata(), tags=_version_tags(page.version)
            )

    def _materialize(self, page: Page, provenance: dict[str, str], ahead: bool, own: bool) -> Iterator[Event]:
        key, latest = page.node.key, self._materialized(page.node).get(page.partition)
        known, wanted = _tags(latest), {**provenance, **_version_tags(page.version)}
        is_newer = latest and AHEAD_TAG in known and latest.timestamp > self._view.disk.built
        if is_newer and not (ahead or own):
            return
        # A shard's event moves the release's pointer, and changes nothing about the release.
        shards = self._view.outline.find("shards", page.node.name)
        ignored = shards and tags.get_input_event_pointer_tag(shards.key)
        differs = (
            any(known.get(name) != value for name, value in wanted.items() if name != ignored)
            or any(
                name.startswith(tags.INPUT_DATA_VERSION_TAG_PREFIX) for name in known.keys() - wanted.keys()
            )
            or (latest is not None and self._failed_since(page, latest))
        )
        if own or differs or known.get(SHOWN_TAG) != page.shown:
            entries = page.metadata()
            # A preview that could not be read is tried again each time.
            wanted[SHOWN_TAG] = page.shown + (NO_PREVIEW if metadata.lacks_preview(entries) else "")
            if own or differs or known.get(SHOWN_TAG) != wanted[SHOWN_TAG]:
                wanted |= {AHEAD_TAG: "true"} if ahead else {}
                yield dg.AssetMaterialization(key, metadata=entries, partition=page.partition, tags=wanted)

    def _failed_since(self, page: Page, latest: dg.EventLogRecord) -> bool:
        """Whether the UI shows a failed run, though the asset has been built since."""
        key = page.node.key
        if page.partition and self._planned(key).get(page.partition, 0) < latest.storage_id:
            return False
        planned = self._instance.get_latest_planned_materialization_info(key, page.partition)
        if not planned or planned.storage_id < latest.storage_id:
            return False
        run = self._instance.get_run_record_by_id(planned.run_id)
        built = max(page.made.finished, self._view.disk.built)
        return bool(run and run.dagster_run.is_failure and (run.end_time or 0) < built)

    def _provenance(self, page: Page) -> dict[str, str]:
        """Ties an event to what it was made from. What the record does not say is taken as it was then."""
        made, outline, instance = page.made, self._view.outline, self._instance
        known = {
            "source": {name: source.version for name, source in made.sources.items()},
            "held_out": {name: source.version for name, source in made.held_out.items()},
            "tokenizer": {"": made.tokenizer.sha256} if made.tokenizer else {},
            "lane": {node.name: UNKNOWN for node in outline.every("lane")} | made.lanes,
            "shards": {node.name: "partitioned" for node in outline.every("shards")},
            "release": {node.name: made.digest for node in outline.every("release")},
        }
        versions = {node.key: known.get(node.role, {}).get(node.name) for node in outline.nodes}
        found = {tags.CODE_VERSION_TAG: page.code or UNKNOWN}
        for parent in page.node.parents:
            then = dg.AssetRecordsFilter(
                parent, before_timestamp=None if versions.get(parent) else made.started
            )
            record = _first(instance.fetch_materializations(then, 1)) or _first(
                instance.fetch_observations(then, 1)
            )
            version = versions.get(parent) or _version(record) or tags.DEFAULT_DATA_VERSION.value
            found[tags.get_input_data_version_tag(parent)] = version
            # Dagster follows a pointer only to a partitioned parent. Others would change with every run.
            found[tags.get_input_event_pointer_tag(parent)] = (
                str(record.storage_id) if record and record.partition_key else tags.NULL_EVENT_POINTER
            )
        return found

    def _evaluate(self, node: Node) -> Iterator[Event]:
        """A check that a run has planned is pending, so it is among those yielded."""
        instance, view = self._instance, self._view
        results = view.results(node, instance.get_dynamic_partitions(node.asset))
        keys = [dg.AssetCheckKey(node.key, check) for check in node.checks if results]
        infos = instance.event_log_storage.get_asset_check_partition_info(keys)
        known = {(info.check_key, info.partition_key): info for info in infos}
        self._records.pop(node.key, None)
        records, advice = self._materialized(node), view.repair if view.disk.faults else ""
        for key in keys:
            wanted = {p: metadata.check_result(key, found, advice) for p, found in results.items()}
            due = []
            for partition, result in wanted.items():
                info, record = known.get((key, partition)), records.get(partition)
                whole = node.role == "shards" and partition is None  # it is about no one materialization
                status, target = "SUCCEEDED" if result.passed else "FAILED", record and record.storage_id
                is_current = info and (whole or info.latest_target_materialization_storage_id == target)
                if not (info and is_current and info.latest_execution_status.value == status):
                    due.append(partition)
            # An asset's badge shows its latest result, of any partition. So a failure and the whole go last.
            if None in wanted and (due or not self._is_latest(key, wanted[None])):
                failed = [partition for partition in wanted if partition and not wanted[partition].passed]
                due = [*(each for each in due if each not in (None, *failed[:1])), *failed[:1], None]
            for partition in due:
                result, record = wanted[partition], records.get(partition)
                yield dg.AssetCheckEvaluation(
                    asset_key=node.key,
                    check_name=key.name,
                    passed=result.passed,
                    metadata=result.metadata,
                    target_materialization_data=record
                    and AssetCheckEvaluationTargetMaterializationData(
                        storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp
                    ),
                    description=result.description,
                    blocking=False,  # a step fails by its own error, which names the file
                    partition=partition,
                )

    def _is_latest(self, key: dg.AssetCheckKey, result: dg.AssetCheckResult) -> bool:
        record = self._instance.get_latest_asset_check_evaluation_record(key)
        latest = record.evaluation if record and record.status.value != "PLANNED" else None
        return bool(latest and (latest.passed, latest.description) == (result.passed, result.description))

    def _status(self, node: Node) -> Iterator[Event]:
        """An observation, since it is no new release. It is the newest entry under the page's Events."""
        if not (made := self._materialized(node).get(None)):
            return
        later = dg.AssetRecordsFilter(node.key, after_storage_id=made.storage_id)
        status = self._view.status
        shown = _tags(_first(self._instance.fetch_observations(later, 1))).get(SHOWN_TAG, digest(""))
        if shown != digest(status):
            marks = {**_version_tags(_version(made) or UNKNOWN), SHOWN_TAG: digest(status)}
            yield dg.AssetObservation(node.key, metadata=metadata.status(status), tags=marks)

    def _materialized(self, node: Node) -> Records:
        """Each partition's latest materialization, in a few queries. Under None is the latest of all."""
        key, instance = node.key, self._instance
        if key not in self._records:
            kind, records = dg.DagsterEventType.ASSET_MATERIALIZATION, Records()
            ids = sorted(instance.get_latest_storage_id_by_partition(key, kind).values())
            for start in range(0, len(ids), BATCH):
                batch = dg.AssetRecordsFilter(key, storage_ids=ids[start : start + BATCH])
                records |= {r.partition_key: r for r in instance.fetch_materializations(batch, BATCH).records}
            latest = _first(instance.fetch_materializations(key, 1))
            self._records[key] = records | ({None: latest} if latest else {})
        return self._records[key]


def _first(result: dg.EventRecordsResult) -> dg.EventLogRecord | None:
    return next(iter(result.records), None)


def _version_tags(version: str) -> dict[str, str]:
    return {tags.DATA_VERSION_TAG: version, tags.DATA_VERSION_IS_USER_PROVIDED_TAG: "true"}


def _tags(record: dg.EventLogRecord | None) -> dict[str, str]:
    event = record and (record.asset_materialization or record.asset_observation)
    return dict(event.tags or {}) if event else {}


def _version(record: dg.EventLogRecord | None) -> str | None:
    return _tags(record).get(tags.DATA_VERSION_TAG)


def outputs(context: dg.AssetExecutionContext) -> Iterator[dg.Output]:
    """Lets the steps downstream run, after a step has yielded its own events."""
    for name in sorted(context.op_execution_context.selected_output_names):
        yield dg.Output(None, name, metadata={SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION: True})


class RunlessLog:
    """Stores events that no step yields."""

    def __init__(self, instance: dg.DagsterInstance, job: str) -> None:
        self._instance, self._job = instance, job

    def add(self, event: Event) -> None:
        if isinstance(event, dg.AssetCheckEvaluation) and event.partition:
            kind = dg.DagsterEventType.ASSET_CHECK_EVALUATION.value
            stored = dg.DagsterEvent(kind, self._job, event_specific_data=event)
            self._instance.report_dagster_event(stored, self._run_id)
        else:
            self._instance.report_runless_asset_event(event)

    @functools.cached_property
    def _run_id(self) -> str:
        """Dagster keeps one result for a check, partition and run, so it refuses a second with no run."""
        run = self._instance.add_run(dg.DagsterRun(self._job))
        for kind in (dg.DagsterEventType.RUN_START, dg.DagsterEventType.RUN_SUCCESS):
            message = "The sensor recorded the check results of a build that ran outside Dagster."
            self._instance.report_dagster_event(
                dg.DagsterEvent(kind.value, self._job, message=message), run.run_id
            )
        return run.run_id


def as_loaded(key: str, load: Callable[[], str]) -> str:
    """What `load` gave the code server. A run loads the definitions again, and must find those that the UI has."""
    context = DefinitionsLoadContext.get()
    earlier = (
        context.reconstruction_metadata if context.load_type == DefinitionsLoadType.RECONSTRUCTION else {}
    )
    state = earlier.get(key) or load()
    context.add_to_pending_reconstruction_metadata(key, state)
    return state


def backfilled(instance: dg.DagsterInstance, run: dg.DagsterRun | None = None) -> set[dg.AssetKey]:
    """The assets of the backfill that `run` belongs to. Without a run, those of every backfill under way."""
    if run:
        name = run.tags.get("dagster/backfill")
        backfills = [instance.get_backfill(name)] if name else []
    else:
        backfills = list(instance.get_backfills(BulkActionsFilter(statuses=[BulkActionStatus.REQUESTED])))
    return {key for backfill in backfills if backfill for key in backfill.asset_selection or ()}


def run_assets(context: dg.AssetExecutionContext) -> set[dg.AssetKey]:
    """Everything that was selected together with this step."""
    return {*context.job_def.asset_layer.executable_asset_keys, *backfilled(context.instance, context.run)}
