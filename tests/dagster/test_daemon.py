"""The whole loop, with the real Dagster daemon and the real Hub client against the stand-in Hub."""

import contextlib
import json
import os
import time

import dagster as dg
import psutil
from dagster._core.scheduler.instigation import InstigatorStatus

from tests.stand_in_hub import StandInHub
from tests.support import BIN, poke, snapshot, texts

INSTANCE = """\
telemetry: {enabled: false}
run_coordinator: {module: dagster._core.run_coordinator, class: DefaultRunCoordinator}
"""
LOCATION = """\
from shardmill.dagster import definitions, sensor

sensor.SENSOR_SECONDS = 1
defs = definitions("recipe.yaml")
"""


def lines(documents):
    return "".join(json.dumps({"text": text}) + "\n" for text in documents)


def wait_for(condition, what):
    deadline = time.monotonic() + 240
    while not (result := condition()):
        assert time.monotonic() < deadline, f"never saw {what}"
        time.sleep(0.3)
    return result


@contextlib.contextmanager
def daemon(project, home):
    command = [BIN / "dagster-daemon", "run", "-f", "location.py"]
    environment = os.environ | {"DAGSTER_HOME": str(home), "SHARDMILL_WORKERS": "1"}
    with (project.folder / "daemon.log").open("w") as log:
        process = psutil.Popen(command, cwd=project.folder, env=environment, stdout=log, stderr=log)
    try:
        yield
    finally:
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def test_refresh_publish_hold_and_repair(project):
    home = project.folder / "dagster"
    home.mkdir()
    (home / "dagster.yaml").write_text(INSTANCE)
    (project.folder / "location.py").write_text(LOCATION)
    with StandInHub() as hub, dg.DagsterInstance.from_config(str(home)) as instance:
        hub.add("org/web", {"data/0.jsonl": lines(texts(60))})
        project.recipe(
            {
                "web": "hf://datasets/org/web/data/*.jsonl",
                "notes": project.jsonl("notes.jsonl", texts(60, "note")),
            },
            refresh="* * * * *",
            publish={"repo": "me/demo"},
        )

        def dagster(*arguments):
            result = project.run("dagster", *arguments, "-f", "location.py", DAGSTER_HOME=str(home))
            assert result.returncode == 0, result.stderr

        def published():
            return hub.files("me/demo") == snapshot(project.out)

        def runs(job, *statuses):
            return instance.get_runs(dg.RunsFilter(job_name=job, statuses=statuses or None))

        def state(name):
            return next((s for s in instance.all_instigator_state() if s.name == name), None)

        def skip_reason():
            sensor = state("demo_publish_sensor")
            ticks = (
                instance.get_ticks(sensor.instigator_origin_id, sensor.selector_id, limit=3) if sensor else []
            )
            return next((tick.skip_reason for tick in ticks if tick.skip_reason), "")

        with daemon(project, home):
            dagster("asset", "materialize", "--select", "demo_main")
            dagster("schedule", "start", "demo_refresh_schedule")
            wait_for(published, "the first publish")
            assert hub.repo("me/demo").private

            first = hub.files("me/demo")
            hub.reset_counts()
            hub.add("org/web", {"data/1.jsonl": lines(texts(10, "late"))})
            wait_for(lambda: len(hub.commits("me/demo")) == 2, "the second publish")
            instance.update_instigator_state(
                state("demo_refresh_schedule").with_status(InstigatorStatus.STOPPED)
            )
            assert published()
            assert runs("demo_refresh")[0].tags["dagster/schedule_name"] == "demo_refresh_schedule"
            assert project.documents("web") == texts(60) + texts(10, "late")
            assert sorted(instance.get_dynamic_partitions("demo_main_shards")) == ["0", "1", "2"]
            listed = dict(
                line.split()[::-1] for line in hub.files("me/demo")["MANIFEST.sha256"].decode().splitlines()
            )
            assert hub.files("me/demo")["notes.u32"] == first["notes.u32"]
            assert listed["web.u32"] in hub.uploads and listed["notes.u32"] not in hub.uploads
            wait_for(lambda: "already has this release" in skip_reason(), "a quiet sensor")
            wait_for(lambda: all(run.is_finished for run in instance.get_runs()), "the last run's end")

            named = project.path.read_text()
            # With no repo, the next release cannot leave before it is damaged.
            project.path.write_text(named.replace("repo: me/demo", "private: true"))
            hub.add("org/web", {"data/2.jsonl": lines(texts(10, "later"))})
            project.build()
            poke(project.out / "web.u32", "<u4", 3, 1)
            project.path.write_text(named)
            wait_for(lambda: "Holding back: web.u32" in skip_reason(), "a held sensor")
            assert len(hub.commits("me/demo")) == 2

            project.build()
            wait_for(published, "the repaired release's publish")
            assert len(hub.commits("me/demo")) == 3
