import os
import random
import resource
import shutil
import time

import pytest

from shardmill.base import disk
from shardmill.base.errors import ShardmillError
from tests.building.soak import FAULTS, SETS, Scene
from tests.support import poke, snapshot, texts


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    made = {}

    def scene(layout):
        if layout not in made:
            made[layout] = Scene(tmp_path_factory.mktemp(layout), layout)
        made[layout].reset()
        return made[layout]

    return scene


@pytest.mark.parametrize("layout", SETS)
def test_a_disturbed_build_leaves_a_whole_release_and_the_next_one_recovers(scenes, layout):
    rng = random.Random(layout)
    for fault in FAULTS if layout == "flat" else FAULTS[:2]:
        scenes(layout).round(fault, rng.random())


def test_a_build_killed_in_one_large_file_keeps_its_finished_pieces(scenes):
    scene = scenes("flat")

    def stored():
        return len(list(scene.project.folder.glob(".shardmill/*/pieces/*/[!.]*")))

    before = stored()
    with scene.building() as (process, _):
        while stored() < before + 10:
            time.sleep(0.002)
        process.kill()
    kept = stored()
    outcome = scene.require_recovery()
    assert sum(work.reused for work in outcome.work.values()) == kept


def test_a_disk_that_takes_no_more_is_a_clear_error(scenes):
    scene = scenes("flat")
    with scene.building(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))):
        pass
    assert scene.errors.startswith("error: The disk is full")
    assert snapshot(scene.project.out) == scene.before
    scene.require_recovery()


def test_two_builds_at_once_take_turns(scenes):
    scene = scenes("flat")
    with scene.building() as (first, _):
        second = scene.project.build()
    assert (first.returncode, second.tokenized) == (0, 0)
    scene.require_recovery()


@pytest.mark.parametrize("layout", SETS)
def test_damaged_store_files_are_made_again(scenes, layout):
    scene, rng = scenes(layout), random.Random(layout)
    for path in sorted((scene.project.folder / ".shardmill").rglob("*")):
        if path.is_file() and (size := path.stat().st_size):
            rng.choice([lambda p, n: os.truncate(p, n), lambda p, n: poke(p, "u1", n, 0xA5)])(
                path, rng.randrange(size)
            )
    scene.require_recovery()


def test_damaged_samples_are_made_again_and_not_left_unchecked(project):
    project.recipe({"s": {"path": project.jsonl("s.jsonl", texts(90)), "piece_bytes": 2048}})
    project.build()
    release = snapshot(project.out)
    shutil.rmtree(project.out)
    for folder in project.folder.glob(".shardmill/*/releases"):
        shutil.rmtree(folder)
    for path in sorted(project.folder.glob(".shardmill/*/samples/*/*"))[:2]:
        os.truncate(path, 20)
    project.build()
    assert snapshot(project.out) == release


def test_an_input_that_changes_during_the_build_is_refused(project):
    (project.folder / "meddle.py").write_text(
        "def touch(record, path):\n"
        "    if record['text'].startswith('doc 30:') and '\"late' not in open(path).read():\n"
        "        open(path, 'a').write('{\"text\": \"late\"}\\n')\n"
        "    return record\n"
    )
    source = {"web": {"path": project.jsonl("web.jsonl", texts(60)), "piece_bytes": 512}}
    transform = {"function": "meddle:touch", "options": {"path": str(project.folder / "web.jsonl")}}
    project.recipe(source, lanes={"web": {"transform": transform}})
    with pytest.raises(ShardmillError, match=r"web\.jsonl changed while it was being read"):
        project.build()
    assert not project.out.exists()
    project.build()
    assert project.documents("web") == [*texts(60), "late"]


def test_a_task_that_kills_every_worker_ends_the_build(project):
    (project.folder / "crash.py").write_text(
        f"import os\ndef die(r):\n    return r if os.getpid() == {os.getpid()} else os._exit(1)\n"
    )
    project.recipe({"web": project.jsonl("web.jsonl", texts(3))}, lanes={"web": {"transform": "crash:die"}})
    with pytest.raises(ShardmillError, match="died 3 times"):
        project.build(workers=1)


def test_without_an_atomic_swap_a_death_between_the_renames_is_undone(scenes, monkeypatch):
    monkeypatch.setattr(disk, "_exchange", lambda a, b: False)
    scene = scenes("flat")
    scene.project.out.rename(scene.project.out.with_name(".demo.previous"))
    scene.project.build()
    assert snapshot(scene.project.out) == scene.after
    scene.require_recovery()


def test_a_build_speaks_of_damage_only_if_the_files_were_in_doubt(project):
    sources = {"web": project.jsonl("web.jsonl", [{"text": "A short text."}])}
    project.recipe(sources)
    assert not project.build().restored
    project.recipe(sources, publish={"url": "file:///nowhere"})
    assert not project.build().restored
    next(project.out.glob("*.u32")).unlink()
    assert project.build().restored


def test_a_build_names_the_shard_that_it_repaired(project):
    project.recipe({"s": project.jsonl("s.jsonl", texts(20))})
    assert not project.build().repaired
    before, (shard,) = snapshot(project.out), project.out.glob("s.u[13]?")
    poke(shard, "u1", 8, 0x7E)
    assert shard.name in project.build(recheck=True).repaired
    assert snapshot(project.out) == before


def test_every_file_and_folder_of_a_release_is_sent_to_the_disk(project, in_process, monkeypatch):
    sent = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: sent.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr("shardmill.building.staging.FLUSHED_PER_TASK", 3)
    sets = {"main": {"layout": "flat", "mix": {"web": 1}, "files": "per_shard", "shard_tokens": 1000}}
    project.recipe({"web": project.jsonl("web.jsonl", texts(100))}, sets=sets)
    assert len(project.build().index.sets["main"].shards) > 3
    assert [path for path in [project.out, *project.out.rglob("*")] if path.stat().st_ino not in sent] == []
