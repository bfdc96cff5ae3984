import os
import shutil
import sys
import threading
from pathlib import Path

import pytest

from shardmill import api
from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.building.history import log, why_stale
from shardmill.building.rollback import rollback
from shardmill.recipe.load import load_recipe
from shardmill.tools.why.removing import remove_records
from tests.support import poke, snapshot, texts

SETS = {
    "main": {
        "layout": "flat",
        "mix": {"web": 1},
        "files": "per_shard",
        "shard_tokens": 600,
        "val_tokens": 100,
    }
}


def grow(project, count=1, **keys):
    """Builds so many releases, each with one more file, and returns their files by digest."""
    project.recipe({"web": "web"}, sets=SETS, **keys)
    releases = {}
    for _ in range(count):
        number = len(list(project.folder.glob("web/*")))
        project.jsonl(f"web/{number}.jsonl", texts(30, f"part{number}"))
        digest = project.build().verdict.digest
        releases[digest] = snapshot(project.out)
    return releases


def back(project, digest=None):
    return rollback(load_recipe(project.path), project.settings(), digest=digest)


def entries(project):
    return log(load_recipe(project.path), project.settings().workspace)


def stale(project):
    return why_stale(load_recipe(project.path), project.settings().workspace)


def remove(project, place):
    remove_records(load_recipe(project.path), [f"{project.folder}/{place}"], project.settings(), Progress())


def holders(project, text):
    """The files under `out/` that hold the text as tokens."""
    ids = b"".join(byte.to_bytes(4, "little") for byte in text.encode())
    return [name for name, data in snapshot(project.folder / "out").items() if ids in data]


def test_the_log_says_when_why_and_how_much(project, shardmill):
    first, second = grow(project, 2)
    project.build(recheck=True)
    newest, oldest = shardmill.json("log", "recipe.yaml")["releases"]
    assert (newest["digest"], oldest["digest"]) == (second, first)
    assert (newest["why"], oldest["why"]) == (["Source `web`, new: 1.jsonl."], ["A first build."])
    tokens = sum(len(text) + 1 for text in texts(30, "part1"))
    assert (newest["documents"], newest["change"]) == (60, {"documents": 30, "tokens": tokens})
    assert newest["time"] >= oldest["time"] > "2020"
    assert "60 documents (+30)" in shardmill("log", "recipe.yaml")


def test_a_rollback_needs_no_source_tokenizer_or_store(project, shardmill):
    releases = grow(project, 3)
    first, second, third = releases
    for name in ("web", "tokenizer", ".shardmill"):
        shutil.rmtree(project.folder / name)
    assert second[:12] in shardmill("rollback", "recipe.yaml")
    assert snapshot(project.out) == releases[second]
    assert stale(project) is None
    assert api.rollback("recipe.yaml").digest == first
    with pytest.raises(ShardmillError, match="no earlier release"):
        back(project)
    shardmill("rollback", "recipe.yaml", third[:8])
    assert snapshot(project.out) == releases[third]
    assert [(e.digest, e.action) for e in api.log("recipe.yaml")][:2] == [
        (third, "rollback"),
        (first, "rollback"),
    ]


def test_a_rollback_stands_until_the_inputs_change(project, shardmill):
    releases = grow(project)
    for tag in ("bad", "worse"):
        project.jsonl("web/0.jsonl", texts(5, tag), "a")
        project.build()
    back(project, *releases)
    assert project.build().held
    assert shardmill.json("plan", "recipe.yaml")["up_to_date"]
    file = project.folder / "web/0.jsonl"
    file.write_bytes(file.read_bytes())
    shutil.rmtree(project.folder / ".shardmill")
    grow(project, 0, publish={"url": f"file://{project.folder}/public"})
    assert project.build(recheck=True).held
    assert [snapshot(project.out)] == list(releases.values())
    file.write_bytes(file.read_bytes().replace(b"worse", b"right"))
    outcome = project.build()
    assert outcome.changed
    assert holders(project, "right 4")


def test_the_release_before_is_the_one_that_was_replaced(project):
    good, _ = grow(project, 2)
    back(project)
    grow(project)
    assert back(project).digest == good


def test_a_rollback_across_an_edit_is_not_published_until_the_edit_is_undone(project):
    grow(project)
    grow(project, 0, seed=5)
    project.build()
    assert "seed: 0 -> 5" in back(project).stale
    grow(project, 0)
    assert stale(project) is None


def test_three_releases_stay_whole_and_share_their_files(project, shardmill):
    first, *_ = grow(project, 3)
    shutil.rmtree(project.folder / ".shardmill")
    grow(project)
    assert [entry.kept for entry in entries(project)] == [True, True, True, False]
    with pytest.raises(ShardmillError, match="no longer kept"):
        back(project, first)
    files = [
        path
        for path in (project.folder / "out").rglob("*")
        if path.suffix == ".u32" or path.name == "tokenizer.json"
    ]
    assert (
        len({path.stat().st_ino for path in files})
        == len({path.read_bytes() for path in files})
        < len(files) / 3
    )

    freed = shardmill.json("gc", "--keep", 2)["freed"]["kept releases"]
    assert (freed["count"], freed["bytes"] > 0) == (1, True)
    assert [entry.kept for entry in entries(project)] == [True, True, False, False]
    assert not project.build().work
    grow(project, 0, keep_releases=1)
    assert not project.build().changed
    assert len(list(project.folder.glob("out/.demo.history/*/MANIFEST.sha256"))) == 1


def test_a_deleted_release_comes_back_and_a_damaged_one_does_not(project):
    releases = grow(project, 2)
    first, second = releases
    shutil.rmtree(project.out)
    back(project)
    assert snapshot(project.out) == releases[second]
    kept = project.folder / "out/.demo.history" / first
    poke(kept / "shardmill.lock", "u1", -1, 32)
    with pytest.raises(ShardmillError, match="is damaged"):
        back(project)
    assert snapshot(project.out) == releases[second]


def test_a_release_from_elsewhere_is_kept_when_it_is_replaced(project):
    releases = grow(project)
    shutil.rmtree(project.folder / "out/.demo.history")
    assert [entry.action for entry in entries(project)] == ["found"]
    grow(project)
    back(project)
    assert [snapshot(project.out)] == list(releases.values())


def killed_at(step, action):
    """Runs the action in a child that dies before its nth change to a file's name. Says whether it got that far."""
    if not (child := os.fork()):
        seen = []

        def hook(event, arguments):
            # Whatever happens inside a folder that is being made is one step.
            unseen = event == "os.rename" and ".partial/" in os.fspath(arguments[1])
            if event in ("os.rename", "shutil.copyfile", "shutil.rmtree") and not unseen:
                seen.append(event)
                if len(seen) > step:
                    os._exit(9)

        try:
            sys.addaudithook(hook)
            action()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9


@pytest.mark.parametrize("exchange", [True, False])
def test_a_kill_during_a_rollback_leaves_a_whole_release(project, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr("shardmill.base.disk._exchange", lambda a, b: False)
    monkeypatch.setitem(SETS["main"], "shard_tokens", 10_000)
    releases = grow(project, 2)
    first, second = releases
    found = set()
    for step in range(1000):
        if not killed_at(step, lambda: back(project, first)):
            break
        if exchange:
            assert snapshot(project.out) in releases.values()
        outcome = project.build()
        found.add(digest := outcome.verdict.digest)
        assert (snapshot(project.out), entries(project)[0].digest) == (releases[digest], digest)
        assert outcome.held == (digest == first)
        if digest == first:
            back(project, second)
    assert found == {first, second}


def test_only_the_releases_that_held_a_removed_record_go(project):
    first, second, _ = grow(project, 3, keep_releases=5)
    remove(project, "web/1.jsonl:7")
    assert "removed records" in stale(project)
    with pytest.raises(ShardmillError, match="removed since"):
        back(project)
    project.build()
    assert [entry.kept for entry in entries(project)] == [True, False, False, True]
    assert not holders(project, "part1 6:")
    with pytest.raises(ShardmillError, match="no longer kept"):
        back(project, second)
    assert (back(project).digest, stale(project)) == (first, None)


def test_a_release_goes_whose_removed_record_has_left_the_source(project):
    grow(project, 2)
    remove(project, "web/0.jsonl:7")
    project.jsonl("web/0.jsonl", [text for text in texts(30, "part0") if not text.startswith("part0 6:")])
    project.build()
    assert [entry.kept for entry in entries(project)] == [True, False, False]


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_text("")])
def test_losing_the_list_brings_no_record_back(project, lose):
    grow(project)
    file = project.folder / "shardmill.removed"
    remove(project, "web/0.jsonl:7")
    lose(file)
    remove(project, "web/0.jsonl:8")
    lose(file)
    shutil.rmtree(project.folder / ".shardmill")
    project.build()
    assert not holders(project, "part0 6:") + holders(project, "part0 7:")
    lose(file)
    shutil.rmtree(project.folder / "out/.demo.history")
    with pytest.raises(ShardmillError, match="Restore it"):
        project.build()
    file.write_text("# none\n")
    assert project.build().index.sets["main"].lanes["web"].account.documents == 30


@pytest.mark.parametrize("name", ["mail", "renamed"])
def test_a_release_that_would_publish_a_lane_now_withheld_goes(project, name):
    sources = {"web": project.jsonl("web.jsonl", texts(20))}
    project.recipe(sources)
    first = project.build().verdict.digest
    mail = project.jsonl("mail.jsonl", texts(20, "mail"))
    project.recipe(sources | {"mail": mail})
    second = project.build().verdict.digest
    project.recipe(sources | {name: mail}, lanes={name: {"withhold": "private"}})
    if name == "mail":
        with pytest.raises(ShardmillError, match="now withheld"):
            back(project, second)
    project.build()
    assert [entry.kept for entry in entries(project)] == [True, False, True]
    assert back(project).digest == first


def test_a_release_goes_once_some_records_of_its_lane_are_withheld(project):
    records = [{"text": text, "own": number % 2 == 0} for number, text in enumerate(texts(20))]
    sources, sets = {"web": project.jsonl("web.jsonl", records)}, {"main": {"layout": "flat"}}
    project.recipe(sources, sets=sets)
    project.build()
    others = {"source": "web", "where": {"own": False}, "withhold": "Not ours."}
    project.recipe(sources, sets=sets, lanes={"web": {"where": {"own": True}}, "others": others})
    project.build()
    assert [entry.kept for entry in entries(project)] == [True, False]


def test_a_card_that_was_edited_by_hand_is_not_overwritten(project):
    grow(project, 2)
    card = project.out / "README.md"
    card.write_text(edited := card.read_text() + "My own words.\n")
    for action in (project.build, lambda: back(project)):
        with pytest.raises(ShardmillError, match="edited by hand"):
            action()
        assert card.read_text() == edited
    card.unlink()
    project.build()
    assert len(entries(project)) == 2


def test_a_rehearsal_lands_beside_the_full_release(project, monkeypatch):
    releases = grow(project)
    monkeypatch.setenv("SHARDMILL_SCALE", "0.1")
    assert project.build().folder == project.folder / "out/scale-0.1/demo"
    assert [snapshot(project.out)] == list(releases.values())


def test_the_folder_is_always_one_whole_release_while_it_is_swapped(project):
    releases = grow(project, 2)
    indexes, seen, done = {files["shardmill.json"] for files in releases.values()}, set(), threading.Event()

    def read():
        while not done.wait(0.0005):
            try:
                seen.add((project.out / "shardmill.json").read_bytes())
            except OSError as error:
                seen.add(error)

    (reader := threading.Thread(target=read)).start()
    try:
        for digest in list(releases) * 4:
            back(project, digest)
    finally:
        done.set()
        reader.join()
    assert seen == indexes
