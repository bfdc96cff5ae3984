import json

import dagster as dg
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver, StaleStatus
from dagster._core.loader import LoadingContextForTest

from shardmill.dagster import definitions
from tests.conftest import NoWorkers
from tests.support import chats, texts

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


class Location:
    """A project's recipe and a Dagster instance, driven as the UI drives them."""

    def __init__(self, project, instance):
        self.project, self.instance, self.cursor = project, instance, None
        self.mine, self.deps = dg.Definitions(), None

    def edit(self, **keys):
        self.project.keys |= keys
        self.project.recipe(**self.project.keys)

    def reload(self):
        ours = definitions(self.project.path, self.deps, workspace=self.project.folder)
        self.defs = dg.Definitions.merge(self.mine, ours)
        self.graph, self.job = (
            self.defs.resolve_asset_graph(),
            self.defs.resolve_implicit_global_asset_job_def(),
        )

    def materialize(self, *names, partition=None, **keys):
        """`partition` is a key, or the two ends of a range."""
        if isinstance(partition, tuple):
            keys["tags"] = {
                f"dagster/asset_partition_range_{end}": key
                for end, key in zip(("start", "end"), partition, strict=True)
            }
            partition = None
        selection = list(map(dg.AssetKey.from_user_string, names))
        return self._execute(self.job, asset_selection=selection, partition_key=partition, **keys)

    def execute_checks(self, name, partition=None):
        checks = self.graph.get(dg.AssetKey(name)).check_keys
        job = self.job.get_subset(asset_selection=set(), asset_check_selection=set(checks))
        return self._execute(job, partition_key=partition)

    def run(self, job, **keys):
        return self._execute(self.defs.resolve_job_def(job), **keys)

    def _execute(self, job, config=None, allow_shrink=False, **keys):
        shrink = {"resources": {"shardmill": {"config": {"allow_shrink": True}}}} if allow_shrink else {}
        config = QUIET | shrink | (config or {})
        return job.execute_in_process(run_config=config, instance=self.instance, raise_on_error=False, **keys)

    def partitions(self, name):
        return self.instance.get_dynamic_partitions(name)

    def shown(self, name, partition=None):
        """The metadata on an asset's page."""
        latest = dg.AssetRecordsFilter(dg.AssetKey(name), asset_partitions=partition and [partition])
        (record,) = self.instance.fetch_materializations(latest, 1).records
        return {key: entry.value for key, entry in record.asset_materialization.metadata.items()}

    def status(self, name):
        """The newest entry under the page's Events, if that is no materialization."""
        (made,) = self.instance.fetch_materializations(dg.AssetKey(name), 1).records
        later = dg.AssetRecordsFilter(dg.AssetKey(name), after_storage_id=made.storage_id)
        records = self.instance.fetch_observations(later, 1).records
        return records[0].asset_observation.metadata["status"].value if records else ""

    def badges(self, name):
        """The checks that are red on the asset's tile, which shows the latest result of any partition."""
        latest = self.instance.get_latest_asset_check_evaluation_record
        checks = self.graph.get(dg.AssetKey(name)).check_keys
        return {key.name for key in checks if latest(key).status.value != "SUCCEEDED"}

    def failed_partitions(self, name):
        definition = self.graph.get(dg.AssetKey(name)).partitions_def
        found = self.instance.get_status_by_partition(dg.AssetKey(name), self.partitions(name), definition)
        return {key for key, status in found.items() if status and status.value == "FAILED"}

    def red_checks(self):
        infos = self.instance.event_log_storage.get_asset_check_partition_info(
            list(self.graph.asset_check_keys)
        )
        return {
            (name, info.partition_key, info.check_key.name)
            for info in infos
            if info.partition_key in [None, *self.partitions(name := info.check_key.asset_key.path[0])]
            and info.latest_execution_status.value != "SUCCEEDED"
        }

    def not_fresh(self):
        """Stale or missing assets, apart from `demo_hub`."""
        resolver = CachingStaleStatusResolver(self.instance, self.graph, LoadingContextForTest(self.instance))
        return {
            key.to_user_string()
            for key in self.graph.get_all_asset_keys()
            for partition in self.partitions(key.to_user_string()) or [None]
            if resolver.get_status(key, partition) != StaleStatus.FRESH
        } - {"demo_hub"}

    def tick(self):
        """The skip reason, or the name of the job that is asked for."""
        context = dg.build_sensor_context(self.instance, self.cursor, definitions=self.defs)
        result = self.defs.resolve_sensor_def("demo_publish_sensor").evaluate_tick(context)
        self.cursor, self.requests = result.cursor, result.run_requests
        return result.skip_message or result.run_requests[0].job_name

    def index(self):
        return json.loads((self.project.out / "shardmill.json").read_text())

    @staticmethod
    def failure(result):
        (event,) = result.get_step_failure_events()
        return event.step_failure_data.user_failure_data.description


@pytest.fixture
def location(project, monkeypatch):
    monkeypatch.setattr("shardmill.base.workers.LocalWorkers", NoWorkers)
    project.jsonl("web/a.jsonl", texts(60))
    project.keys = {
        "sources": {"web": "web", "talk": project.jsonl("talk.jsonl", chats(15))},
        "lanes": {"replay": {"link": "web"}},
        "sets": {
            "pre": {"layout": "flat", "val_tokens": 50, "shard_tokens": 2000, "mix": {"web": 1}},
            "sft": {"layout": "flat", "folder": "sft", "val_tokens": 50, "mix": {"talk": 0.5, "replay": 0.5}},
        },
    }
    with dg.DagsterInstance.ephemeral() as instance:
        location = Location(project, instance)
        location.edit()
        location.reload()
        yield location


@pytest.fixture
def packed(location):
    """One `packed` set, which takes less of its lanes than they have."""
    location.project.jsonl("notes.jsonl", texts(60, "note"))
    location.pack = lambda **keys: location.edit(
        sets={
            "main": {
                "layout": "packed",
                "seq_len": 128,
                "rows_per_shard": 8,
                "mix": {"web": 0.7, "notes": 0.3},
            }
            | keys
        }
    )
    location.edit(sources={"web": "web", "notes": "notes.jsonl"}, lanes={})
    location.pack()
    location.reload()
    return location
