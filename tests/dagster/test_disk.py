"""The UI follows the disk, whichever run came last."""

import json
import shutil
from types import SimpleNamespace

import dagster as dg
import pytest
from dagster._core.test_utils import create_run_for_test

import shardmill
from shardmill.base import progress
from shardmill.base.display import prose
from shardmill.dagster import sensor
from shardmill.release.findings import CHECKS
from tests.dagster.test_sensor import later
from tests.support import texts

RELEASE, SHARDS = "demo_main", "demo_main_shards"


@pytest.fixture
def built(packed):
    assert packed.materialize(RELEASE).success
    packed.file = lambda at: next(s["files"]["ids"] for s in shards if s["index"] == at)
    packed.build = lambda: shardmill.build(packed.project.path, workspace=packed.project.folder)
    shards = packed.index()["sets"]["main"]["shards"]
    return packed


def publish_to_bucket(ui, **keys):
    ui.bucket = ui.project.folder / "bucket"
    ui.edit(publish={"url": ui.bucket.as_uri()}, **keys)


def test_a_release_that_is_lost_is_red_and_says_what_to_materialize(built):
    for lose, named in [
        (shutil.rmtree, "out/demo is missing"),
        (lambda out: (out / "MANIFEST.sha256").unlink(), "MANIFEST.sha256 cannot be read"),
        (lambda out: (out / "shardmill.json").unlink(), "shardmill.json"),
    ]:
        lose(built.project.out)
        assert named in built.tick()
        assert built.badges(RELEASE) == set(CHECKS) and built.badges(SHARDS)
        for said in [
            built.status(RELEASE),
            built.failure(built.materialize(SHARDS, partition="0")),
            built.failure(built.execute_checks(RELEASE)),
        ]:
            assert named in said and "Materialize `demo_main`" in said
        assert built.failed_partitions(SHARDS) == {"0"}
        assert built.materialize(RELEASE).success
        assert (built.red_checks(), built.failed_partitions(SHARDS), built.status(RELEASE)) == (
            set(),
            set(),
            "",
        )


def test_the_shards_are_red_until_the_last_damaged_one_is_repaired(built):
    for at in (1, 2):
        (built.project.out / built.file(at)).write_bytes(b"damaged")
    assert built.tick() == "demo_check"
    assert not built.run("demo_check").success
    red = built.badges(SHARDS)
    assert red and built.materialize(SHARDS, partition="0").success
    assert built.badges(SHARDS) == red
    assert built.execute_checks(SHARDS, "0").success and built.badges(SHARDS) == red
    _, remains = built.failure(built.materialize(SHARDS, partition="1")).split("still damaged")
    assert built.file(2) in remains and built.file(1) not in remains and "Materialize `demo_main`" in remains
    assert {key for name, key, _ in built.red_checks() if name == SHARDS} == {None, "2"}
    assert built.badges(SHARDS) == red and built.file(2) in built.status(RELEASE)
    assert built.materialize(SHARDS, partition="2").success
    assert (built.red_checks(), built.badges(SHARDS), built.badges(RELEASE)) == (set(), set(), set())
    assert "in order" in built.status(RELEASE)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_repair_clears_a_failed_partition_and_a_failed_preview(built, elsewhere):
    for shard in built.index()["sets"]["main"]["shards"]:
        (built.project.out / shard["files"]["ids"]).unlink()
    assert built.materialize("demo_lane_web").success
    assert built.shown("demo_lane_web")["preview"].startswith("No preview")
    notes = built.project.folder / "notes.jsonl"
    moved = notes.rename(notes.with_suffix(".away"))
    assert not built.materialize(SHARDS, partition="1").success
    built.tick()
    assert built.failed_partitions(SHARDS) == {"1"}
    moved.rename(notes)
    assert (built.build() and built.tick()) if elsewhere else built.materialize(RELEASE).success
    assert (built.failed_partitions(SHARDS), built.red_checks(), built.not_fresh()) == (set(), set(), set())
    assert "+ │" in built.shown("demo_lane_web")["preview"]


def test_with_no_destination_nothing_looks_published_and_a_new_one_needs_no_reload(built):
    hub = built.graph.get(dg.AssetKey("demo_hub"))
    assert not hub.is_materializable and not hub.kinds
    assert built.run("demo_publish").success
    publish_to_bucket(built)
    assert built.materialize("demo_hub").success and not built.bucket.exists()
    assert not built.instance.get_latest_materialization_event(hub.key)
    assert built.tick() == "demo_publish" and built.run("demo_publish").success
    assert built.shown("demo_hub")["files uploaded"]

    assert "already has this release" in built.tick()
    built.bucket.rename(built.project.folder / "away")
    assert built.tick() == "demo_publish" and built.run("demo_publish").success
    assert "already has this release" in built.tick()


def test_a_release_that_the_recipe_would_not_build_waits_for_a_build(built):
    secret = "the quick brown fox jumps over the lazy dog and then runs far away into the dark forest"
    publish_to_bucket(built, held_out={"exam": built.project.jsonl("exam.jsonl", [secret])})
    for said in [built.tick(), built.status(RELEASE), built.failure(built.run("demo_publish"))]:
        assert "recipe has changed" in said and "materialize demo_main" in said.replace("`", "")
    assert not built.bucket.exists()
    assert built.materialize(RELEASE).success
    assert built.tick() == "demo_publish"


def test_a_run_can_take_a_destination_over(built, tmp_path):
    publish_to_bucket(built)
    built.reload()
    built.project.jsonl("web/b.jsonl", texts(30, "theirs"))
    shardmill.build(built.project.path, workspace=tmp_path / "other")
    shardmill.publish(built.project.path, workspace=tmp_path / "other")
    assert "set `replace` under `ops: demo_hub: config`" in built.failure(built.run("demo_publish"))
    assert "Launchpad of the job demo_publish" in built.tick()
    assert built.run("demo_publish", config={"ops": {"demo_hub": {"config": {"replace": True}}}}).success


def test_a_shrink_is_held_back_then_allowed_and_a_rollback_is_published_and_kept(location):
    ui, project = location, location.project
    publish_to_bucket(ui)
    ui.reload()
    assert ui.run("demo_refresh").success
    good = shardmill.log(project.path, workspace=project.folder)[0].digest
    project.jsonl("web/a.jsonl", texts(8))
    assert not ui.run("demo_refresh").success
    ui.tick()
    assert all(word in ui.status("demo_pre") for word in ("held back", "a.jsonl", "allow_shrink: true"))
    assert (ui.red_checks(), ui.shown("demo_pre")["dagster/row_count"]) == (set(), 60)

    assert ui.run("demo_refresh", allow_shrink=True).success and ui.run("demo_publish").success
    page = ui.shown("demo_pre")
    assert "| web | -52 |" in page["added and taken away"] and "a.jsonl" in page["changes"]
    assert good[:12] in page["history"] and "| 8 (-52) |" in page["history"] and ui.status("demo_pre") == ""

    shardmill.rollback(project.path, workspace=project.folder)
    assert ui.tick() == "demo_publish" and ui.run("demo_publish").success
    assert "| web | +52 |" in ui.shown("demo_pre")["added and taken away"]
    assert ui.run("demo_refresh").success and "already has this release" in ui.tick()
    assert ui.shown("demo_pre")["dagster/row_count"] == ui.shown("demo_lane_web")["dagster/row_count"] == 60
    assert "Rolled back" in ui.status("demo_pre") and (ui.not_fresh(), ui.red_checks()) == (set(), set())


def test_the_schedule_runs_one_refresh_at_a_time(location, monkeypatch):
    monkeypatch.setattr(dg.ScheduleEvaluationContext, "instance", location.instance)

    def requests():
        context = dg.build_schedule_context(repository_def=location.defs.get_repository_def())
        return len(
            location.defs.resolve_schedule_def("demo_refresh_schedule").evaluate_tick(context).run_requests
        )

    assert requests() == 1
    create_run_for_test(location.instance, "demo_refresh", status=dg.DagsterRunStatus.STARTED)
    assert requests() == 0
    later(monkeypatch, sensor.SILENT_SECONDS + 1)
    assert requests() == 1  # it has crashed

    seen, real = [], shardmill.api.last_build.build
    monkeypatch.setattr("shardmill.api.last_build.build", lambda *a: seen.append(requests()) or real(*a))
    assert location.run("demo_refresh").success and seen == [0, 0]


def test_pages_keep_validation_apart_and_show_a_lanes_share_and_own_notes(location):
    ui, project = location, location.project
    project.jsonl(
        "odd.jsonl", [{"text": text, "summary": "Some words are here."} for text in texts(30, "odd")]
    )
    sources = {"web": "web", "odd": "odd.jsonl", "dev": project.jsonl("dev.jsonl", texts(9, "dev"))}
    sets = {
        "main": {"layout": "packed", "seq_len": 128, "mix": {"web": 1}},
        "other": {"layout": "flat", "folder": "other", "mix": {"odd": 1}},
    }
    ui.edit(sources=sources, lanes={"web": {"validation": "dev"}}, sets=sets)
    ui.reload()
    assert dg.AssetKey("demo_source_dev") in ui.graph.get(dg.AssetKey("demo_lane_web")).parent_keys
    assert ui.materialize(RELEASE).success and ui.not_fresh() <= {"demo_lane_dev"}
    counts = {"train": [], "validation": []}
    for shard in ui.index()["sets"]["main"]["shards"]:
        counts[shard["split"]] += shard["counts"]
    lane = ui.shown("demo_lane_web")
    for page in (lane, ui.shown(RELEASE)):
        assert page["trained tokens"] == sum(c["trained_tokens"] for c in counts["train"])
        assert page["validation tokens"] == sum(c["tokens"] for c in counts["validation"]) > 0
        assert "summary" not in page.get("notes", "") and "warning" not in json.dumps(page).lower()
    assert (lane["achieved"], "trained tokens" in ui.shown(SHARDS, "val_0")) == ("100.00%", False)
    assert float(ui.shown("demo_lane_odd")["epochs"]) > 0
    assert " `summary` " in ui.shown("demo_other")["notes"] and "\\" not in ui.shown("demo_other")["notes"]


def test_a_message_keeps_its_code_and_users_text_stays_text():
    assert prose("Set `a_*` in <b>\n[x](y) ` z") == r"Set `a_*` in &lt;b&gt; \[x\](y) \` z"


def test_the_time_left_leaves_out_the_start_up(monkeypatch):
    now = [0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    watched, said = progress.Progress(), []
    watched.lane_opened("web", 1000, None)
    for number, now[0] in enumerate([50, 51, 52]):
        watched.piece_done("web", (0, number), 10, 1, True)
        said.append(watched.status().split(", ")[-1])
    assert said == ["? left", "0:01:38 left", "0:01:37 left"]
