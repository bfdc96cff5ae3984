import json
import shutil

import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from tests.support import Project, chats, snapshot, texts


def flat(mix, **keys):
    return {
        "main": {
            "layout": "flat",
            "mix": mix,
            "val_tokens": 200,
            "val_from": "tail",
            "shard_tokens": 2000,
            **keys,
        }
    }


@pytest.fixture
def built(project):
    for part in "bc":
        project.jsonl(f"web/{part}.jsonl", texts(150, part))
    project.jsonl("talk.jsonl", chats(60))
    project.sources = {"web": {"path": "web/*.jsonl", "piece_bytes": 2048}, "talk": {"path": "talk.jsonl"}}
    project.recipe(project.sources, sets=flat({"web": 0.5, "talk": 0.5}))
    project.first = project.build()
    return project


def fingerprints(outcome):
    return {shard.index: shard.fingerprint for shard in outcome.index.sets["main"].shards}


def test_documents_keep_source_order(built):
    assert built.documents("web") == texts(150, "b") + texts(150, "c")


@pytest.mark.parametrize("recheck", [False, True])
def test_a_second_build_tokenizes_nothing_and_changes_no_byte(built, recheck):
    before = snapshot(built.out)
    again = built.build(recheck=recheck)
    assert (again.tokenized, again.changed) == (0, False)
    assert snapshot(built.out) == before


def test_workers_and_folder_do_not_change_the_release(built, tmp_path_factory):
    other = Project(tmp_path_factory.mktemp("elsewhere"))
    shutil.copytree(
        built.folder, other.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("out", ".*")
    )
    other.build(workers=2)
    assert snapshot(other.out) == snapshot(built.out)
    assert not any(str(other.folder).encode() in data for data in snapshot(other.out).values())


def test_only_a_changed_files_pieces_are_tokenized(built):
    edited = texts(150, "b")
    edited[70] = edited[70].upper()
    built.jsonl("web/b.jsonl", edited)
    outcome = built.build()
    assert outcome.tokenized == 1
    assert outcome.changes == ["Source `web`, changed: b.jsonl."]
    assert built.documents("web") == edited + texts(150, "c")


def test_a_copied_workspace_new_weights_and_new_card_text_tokenize_nothing(built, tmp_path_factory):
    moved = Project(tmp_path_factory.mktemp("moved"))
    shutil.copytree(built.folder, moved.folder, dirs_exist_ok=True)
    moved.recipe(built.sources, sets=flat({"web": 0.9, "talk": 0.1}), description="Other words.")
    assert moved.build().tokenized == 0
    assert json.loads((moved.out / "manifest.json").read_text())["weights"] == {"web": 0.9, "talk": 0.1}


@pytest.mark.parametrize(
    ("file", "change"), [("web/a.jsonl", "new: a.jsonl"), ("web/b.jsonl", "grew: b.jsonl")]
)
def test_new_data_goes_after_the_finished_shards_and_before_the_tail(built, file, change):
    before, tail = built.ids("web"), built.first.index.sets["main"].totals("validation")["web"].tokens
    built.jsonl(file, texts(20, "late"), mode="a")
    outcome = built.build()
    after = built.ids("web")
    assert outcome.tokenized <= 2
    assert outcome.changes == [f"Source `web`, {change}."]
    assert np.array_equal(after[: len(before) - tail], before[:-tail])
    assert np.array_equal(after[-tail:], before[-tail:])
    assert sorted(built.documents("web")) == sorted(texts(150, "b") + texts(150, "c") + texts(20, "late"))
    assert fingerprints(built.first).items() < fingerprints(outcome).items()


def test_a_removed_file_leaves_the_release(built):
    (built.folder / "web/b.jsonl").unlink()
    outcome = built.build(allow_shrink=True)
    assert (outcome.tokenized, outcome.changes[0]) == (0, "Source `web`, removed: b.jsonl.")
    assert built.documents("web") == texts(150, "c")


def test_the_lock_alone_rebuilds_a_refreshed_release(built):
    built.jsonl("web/a.jsonl", texts(20, "late"))
    built.jsonl("web/b.jsonl", texts(5, "appended"), mode="a")
    built.build()
    wanted = snapshot(built.out)
    shutil.rmtree(built.folder / ".shardmill")
    shutil.rmtree(built.out)
    built.out.mkdir()
    (built.out / LOCK_FILE).write_bytes(wanted[LOCK_FILE])
    built.jsonl("web/0.jsonl", texts(20, "after the lock"))
    built.jsonl("web/c.jsonl", texts(3, "after the lock"), mode="a")
    built.build(locked=True)
    assert snapshot(built.out) == wanted


def test_locked_refuses_a_changed_input(built):
    built.jsonl("web/b.jsonl", [text.upper() for text in texts(150, "b")])
    with pytest.raises(ShardmillError, match=r"b\.jsonl.*since the lock"):
        built.build(locked=True)


def test_a_damaged_lock_is_replaced_by_the_stores_copy(built):
    built.jsonl("web/a.jsonl", texts(20, "late"))
    built.build()
    wanted = snapshot(built.out)
    (built.out / LOCK_FILE).write_text("{")
    built.build()
    assert snapshot(built.out) == wanted


def test_a_newer_lock_and_a_strangers_folder_are_left_alone(built):
    (built.out / LOCK_FILE).write_bytes(Lock(format=99).to_json())
    with pytest.raises(ShardmillError, match="newer Shardmill"):
        built.build()
    (built.out / LOCK_FILE).unlink()
    shutil.rmtree(built.folder / ".shardmill")
    with pytest.raises(ShardmillError, match="must be a release"):
        built.build()
    assert (built.out / "web.u32").exists()


def test_a_mapped_file_survives_a_refresh(built):
    mapped = np.memmap(built.out / "web.u32", "<u4", "r")
    before = mapped.copy()
    built.jsonl("web/b.jsonl", texts(150, "other"))
    assert built.build().changed
    assert np.array_equal(mapped, before)


def test_a_cap_samples_across_files_and_reads_only_what_it_needs(project):
    for part in "abcd":
        project.jsonl(f"web/{part}.jsonl", texts(300, part))
    sources = {"web": {"path": "web", "piece_bytes": 512}}
    project.recipe(sources, lanes={"web": {"max_tokens": 6000}})
    account = project.build(workers=2).index.sets["main"].lanes["web"].account
    first = project.documents("web")
    assert 5900 < len(project.ids("web")) <= 6000
    assert len({text[0] for text in first}) >= 3
    assert account.records < 200
    project.recipe(sources, lanes={"web": {"max_tokens": 6000}}, description="Only the card changes.")
    assert project.build(workers=2).tokenized == 0
    project.recipe(sources, lanes={"web": {"max_tokens": 9000}})
    project.build()
    assert project.documents("web")[: len(first)] == first
    project.recipe(sources, lanes={"web": {"max_tokens": 6000}}, seed=2)
    project.build()
    assert project.documents("web") != first


def test_an_edited_function_tokenizes_again(project):
    project.recipe(
        {"web": project.jsonl("web.jsonl", ["One", "Two"])}, lanes={"web": {"transform": "mine:change"}}
    )
    for method, wanted in [("upper", ["ONE", "TWO"]), ("lower", ["one", "two"])]:
        (project.folder / "mine.py").write_text(
            f"def change(record):\n    return record['text'].{method}()\n"
        )
        project.build()
        assert project.documents("web") == wanted


def test_lines_appended_to_a_file_that_a_cap_has_not_reached_change_nothing(project):
    for part in "abcdefgh":
        project.jsonl(f"web/{part}.jsonl", texts(20, part))
    sources = {"web": {"path": "web", "piece_bytes": 256}}
    project.recipe(sources, lanes={"web": {"max_tokens": 900}}, sets=flat({"web": 1}))
    project.build()
    before = project.documents("web")
    project.jsonl(
        f"web/{min({*'abcdefgh'} - {text[0] for text in before})}.jsonl", texts(400, "late"), mode="a"
    )
    project.build()
    assert project.documents("web") == before


def test_locked_refuses_a_source_that_the_lock_lacks(built):
    built.recipe(built.sources | {"more": built.jsonl("more.jsonl", texts(9))})
    with pytest.raises(ShardmillError, match=r"sources\.more: added"):
        built.build(locked=True)


def test_locked_keeps_a_copied_source_and_a_held_out_text_as_they_were(project):
    web = {"path": project.jsonl("web.jsonl", texts(9)), "copy_to": "raw.jsonl"}
    exam = {"path": project.jsonl("exam.jsonl", ["question " * 20]), "optional": True}
    project.recipe({"web": web}, held_out={"exam": exam})
    project.build()
    before = snapshot(project.out)
    project.jsonl("web.jsonl", ["late"], mode="a")
    project.build(locked=True)
    assert snapshot(project.out) == before
    (project.folder / "exam.jsonl").unlink()
    with pytest.raises(ShardmillError, match="held-out text was removed"):
        project.build(locked=True)


def test_the_order_of_filters_does_not_change_the_account(project):
    source = {"web": project.jsonl("web.jsonl", [{"text": "x", "a": n, "b": n} for n in (1, 2)])}
    project.recipe(source, lanes={"web": {"where": {"b": 1, "a": 1}}})
    assert project.build().index.sets["main"].lanes["web"].account.dropped == {"where_a": 1}


@pytest.mark.parametrize("place", ["tokenizer", "web.u32", "README.md", "web.u32/raw"])
def test_a_copy_cannot_take_the_place_of_another_file(project, place):
    project.recipe({"web": {"path": project.jsonl("web.jsonl", texts(3)), "copy_to": place}})
    with pytest.raises(ShardmillError, match="would both be"):
        project.build()


def test_a_release_folder_that_is_a_link_is_refused(built):
    built.out.rename(built.folder / "elsewhere")
    built.out.symlink_to(built.folder / "elsewhere")
    with pytest.raises(ShardmillError, match="cannot be a link"):
        built.build()
