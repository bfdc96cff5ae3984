import time

import dagster as dg

from shardmill.dagster import steps
from shardmill.release.findings import CHECKS
from tests.support import poke, snapshot, texts


def reported(result):
    events = [event.materialization for event in result.get_asset_materialization_events()]
    return {(event.asset_key.to_user_string(), event.partition) for event in events}


def logged(location, result):
    return [
        entry.user_message for entry in location.instance.all_logs(result.run_id) if not entry.dagster_event
    ]


def test_a_release_reports_everything_once_and_nothing_is_stale_after_a_refresh(location):
    first = location.materialize("demo_sft")
    assert first.success
    assert location.partitions("demo_pre_shards") == ["0", "1", "2"]
    assert location.not_fresh() == set()
    evaluations = first.get_asset_check_evaluations()
    checked = {(e.asset_key.to_user_string(), e.partition, e.check_name) for e in evaluations}
    assert {("demo_sft_shards", "1", "mask_validity"), *(("demo_pre", None, c) for c in CHECKS)} <= checked
    assert all(e.passed and e.target_materialization_data for e in evaluations)

    second = location.materialize("demo_sft")
    assert reported(second) == {("demo_sft", None)}
    assert len(second.get_asset_check_evaluations()) == len(CHECKS)

    location.project.jsonl("web/b.jsonl", texts(5, "new"))
    assert location.materialize("demo_source_web").success
    assert location.not_fresh() == {"demo_lane_web"}
    assert location.run("demo_refresh").success
    assert location.partitions("demo_pre_shards") == ["0", "1", "2", "3"]
    assert location.not_fresh() == set()


def test_a_lane_alone_tokenizes_only_itself(location):
    result = location.materialize("demo_lane_replay")
    assert reported(result) == {("demo_lane_replay", None), ("demo_lane_web", None)}
    assert not location.project.out.exists()
    outcome = location.project.build()
    assert {lane: work.tokenized for lane, work in outcome.work.items()} == {"web": 0, "talk": 1}


def test_a_lane_shows_the_releases_counts_before_and_after_it_runs_alone(packed):
    def kept():
        return packed.index()["sets"]["main"]["lanes"]["notes"]["account"]["documents"]

    packed.materialize("demo_lane_notes")
    assert "not in a release yet" in packed.shown("demo_lane_notes")["note"]
    packed.materialize("demo_main")
    assert packed.shown("demo_lane_notes")["dagster/row_count"] == (before := kept()) < 60
    packed.materialize("demo_lane_notes")
    assert packed.shown("demo_lane_notes")["dagster/row_count"] == before
    packed.pack(mix={"web": 0.9, "notes": 0.1})
    assert "Reload the definitions" in " ".join(logged(packed, packed.materialize("demo_main")))
    assert packed.shown("demo_lane_notes")["dagster/row_count"] == kept() < before


def test_materialize_all_builds_a_new_recipe_and_one_that_has_shrunk(packed):
    everything = [key.path[0] for key in packed.graph.materializable_asset_keys]
    packed.tick()
    assert packed.partitions("demo_main_shards") == ["0"]
    assert packed.materialize(*everything, partition="0").success
    result = packed.materialize("demo_hub")
    assert result.success and not reported(result)
    assert any(line.startswith("Skipped. Nothing is published until") for line in logged(packed, result))
    assert packed.not_fresh() == set()

    before = packed.partitions("demo_main_shards")
    packed.project.jsonl("web/a.jsonl", texts(25))
    assert packed.materialize(*everything, partition=(before[0], before[-1]), allow_shrink=True).success
    packed.tick()
    assert (
        len(packed.partitions("demo_main_shards"))
        == len(packed.index()["sets"]["main"]["shards"])
        < len(before)
    )
    assert (packed.not_fresh(), packed.red_checks()) == (set(), set())


def test_a_shard_alone_is_checked_alone_and_the_others_stay_missing(location):
    location.instance.add_dynamic_partitions("demo_pre_shards", ["0", "1", "2", "7"])
    result = location.materialize("demo_pre_shards", partition="1")
    assert {(e.partition, e.passed) for e in result.get_asset_check_evaluations()} == {("1", True)}
    assert location.instance.get_materialized_partitions(dg.AssetKey("demo_pre_shards")) == {"1"}
    assert not location.project.out.exists()
    assert "Materialize `demo_pre`" in location.failure(
        location.materialize("demo_pre_shards", partition="7")
    )


def test_a_shard_alone_is_restored_or_says_the_next_step(location):
    location.materialize("demo_sft")
    whole = snapshot(location.project.out)
    poke(location.project.out / "sft/talk.u32", "<u4", 5, 1)
    assert "sft/talk.u32" in location.failure(location.execute_checks("demo_sft"))
    assert location.materialize("demo_sft_shards", partition="0").success
    assert snapshot(location.project.out) == whole
    assert "+ │" in location.shown("demo_sft_shards", "0")["preview"]
    assert (location.not_fresh(), location.red_checks()) == (set(), set())

    location.project.jsonl("web/b.jsonl", texts(5, "new"))
    (location.project.out / "web.u32").unlink()
    assert "Materialize `demo_pre`" in location.failure(
        location.materialize("demo_pre_shards", partition="0")
    )


def test_execute_all_checks_every_shard(packed):
    assert "Materialize `demo_main`" in packed.failure(packed.execute_checks("demo_main_shards"))
    packed.materialize("demo_main")
    assert packed.red_checks() == set()
    assert packed.execute_checks("demo_main_shards").success
    file = packed.index()["sets"]["main"]["shards"][1]["files"]["ids"]
    (packed.project.out / file).unlink()
    assert packed.failure(packed.execute_checks("demo_main_shards")).count(f"{file} is missing") == 1
    assert {partition for _, partition, _ in packed.red_checks()} == {None, "1"}
    assert packed.execute_checks("demo_main_shards", "0").success
    packed.materialize("demo_main")
    assert packed.red_checks() == set()


def test_a_file_with_a_wrong_hash_fails_its_shard_until_it_is_repaired(packed):
    packed.materialize("demo_main")
    whole, file = snapshot(packed.project.out), packed.index()["sets"]["main"]["shards"][1]["files"]["ids"]
    (packed.project.out / file).write_bytes(whole[file] + b"x")
    assert file in packed.failure(packed.execute_checks("demo_main_shards"))
    red = {(key, check) for name, key, check in packed.red_checks() if name == "demo_main_shards"}
    assert red == {(None, "hash_integrity"), ("1", "hash_integrity")}
    assert file in packed.failure(packed.execute_checks("demo_main_shards", "1"))
    assert packed.materialize("demo_main_shards", partition="0").success
    assert packed.materialize("demo_main_shards", partition="1").success
    assert (snapshot(packed.project.out), packed.red_checks()) == (whole, set())


def test_an_edit_makes_stale_what_it_touches(location):
    project = location.project
    (project.folder / "mine.py").write_text("def same(record): return record")
    location.edit(lanes={"replay": {"link": "web"}, "talk": {"transform": "mine:same"}})
    location.materialize("demo_sft")
    built, sft = dict(project.keys), {"demo_sft", "demo_sft_shards"}
    for keys, stale in [
        ({"refresh": "0 4 * * *", "publish": {"repo": "me/demo"}}, set()),
        ({"description": "New."}, {"demo_pre", "demo_sft"}),
        (
            {"sets": built["sets"] | {"sft": built["sets"]["sft"] | {"mix": {"talk": 0.9, "replay": 0.1}}}},
            sft,
        ),
        ({"lanes": built["lanes"] | {"talk": {"train_on": "last"}}}, {"demo_lane_talk", *sft}),
    ]:
        project.recipe(**built | keys)
        location.reload()
        assert location.not_fresh() == stale
    project.recipe(**built)
    (project.folder / "mine.py").write_text("def same(record): return dict(record)")
    location.reload()
    assert location.not_fresh() == {"demo_lane_talk", *sft}


def test_notes_reach_the_lane_and_the_release_as_text(location):
    location.edit(
        sources=location.project.keys["sources"] | {"talk": {"path": "talk.jsonl", "notice": "Mind\x1b[2J"}}
    )
    location.materialize("demo_sft")
    assert (
        location.shown("demo_lane_talk")["notes"] == location.shown("demo_sft")["notes"] == r"- Mind\\x1b\[2J"
    )
    assert "notes" not in location.shown("demo_lane_web")


def test_a_mistake_is_the_runs_failure_message(location):
    (location.project.folder / "talk.jsonl").unlink()
    assert "no file matches `talk.jsonl`" in location.failure(location.materialize("demo_sft"))
    location.edit(sed=1)
    assert "Did you mean `seed`" in location.failure(location.materialize("demo_sft"))


def test_a_long_stage_keeps_saying_so(monkeypatch):
    monkeypatch.setattr(steps, "LOG_SECONDS", 0.01)
    lines = []
    progress = steps.LoggedProgress(type("Log", (), {"info": staticmethod(lines.append)}))
    progress.stage("Tokenizing")
    progress.lane_opened("web", 100, None)
    for number, awaited in enumerate(["Tokenizing: 50%, 9 tokens", "Checking: "]):
        progress.stage("Checking") if number else progress.piece_done("web", (0, 0), 50, 9, True)
        for _ in range(6000):
            if not any(line.startswith(awaited) for line in lines):
                time.sleep(0.01)
        assert any(line.startswith(awaited) for line in lines)
    progress.close()
    assert {"Tokenizing.", "Checking."} <= set(lines)
