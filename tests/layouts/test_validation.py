"""The validation split, in every layout."""

import json
import shutil

import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.shard_formats.spans import SPAN
from tests.support import byte_tokenizer, chats, snapshot

# Every text is 16 tokens, so each of these asks for 10 documents.
SETS = {
    "flat": {"layout": "flat", "val_tokens": 160},
    "packed": {"layout": "packed", "seq_len": 64, "val_documents": 10},
    "mixed": {"layout": "packed", "seq_len": 64, "val_documents": 10, "mix": {"a": 1}},
    "rows": {"layout": "rows", "seq_len": 16, "val_documents": 10},
}
every_layout = pytest.mark.parametrize("keys", SETS.values(), ids=SETS)


def lines(tag, count, **more):
    return [{"text": f"{tag} {n}".ljust(15, "."), **more} for n in range(count)]


def records(project, split):
    """The file and line of each record in a split, from the spans and the lock."""
    lock = json.loads((project.out / "shardmill.lock").read_text())
    files = {file["id"]: file for own in lock["sources"].values() for file in own}
    found = set()
    for shard in json.loads((project.out / "shardmill.json").read_text())["sets"]["main"]["shards"]:
        spans = np.fromfile(project.out / shard["files"]["documents"], SPAN)
        spans = spans[shard["first_span"] : shard["first_span"] + shard["spans"]]
        for file, piece, row in spans[["file", "piece", "row"]].tolist() if shard["split"] == split else ():
            same = [each for each in files.values() if each["name"] == files[file]["name"]]
            before = [
                p[2]
                for each in same
                for p in each["pieces"]
                if (each["start"], p[0]) < (files[file]["start"], piece)
            ]
            found.add((files[file]["name"], sum(before) + row))
    return found


@every_layout
def test_it_is_drawn_from_all_files(project, keys):
    for number, count in enumerate([300, 40, 20, 40, 100]):
        project.jsonl(f"data/{number}.jsonl", lines(f"topic {number}", count))
    project.recipe({"a": "data"}, sets={"main": keys})
    project.build()
    held = records(project, "validation")
    assert len(held) == 10
    assert {name for name, _ in held} == {f"{number}.jsonl" for number in range(5)}
    assert len(records(project, "train") - held) == 490


def test_a_tail_is_the_last_documents_and_an_old_lock_keeps_it(project):
    sources = {"a": project.jsonl("a.jsonl", lines("a", 100))}
    project.recipe(sources, sets={"main": SETS["flat"] | {"val_from": "tail"}})
    project.build()
    lock = json.loads((project.out / "shardmill.lock").read_text()) | {"format": 2}
    del lock["sets"]["main"]["validation_rules"]
    (project.out / "shardmill.lock").write_text(json.dumps(lock))
    project.recipe(sources, sets={"main": SETS["flat"]})
    project.build()
    assert records(project, "validation") == {("a.jsonl", line) for line in range(91, 101)}


@every_layout
def test_a_lane_can_have_its_own_validation_source(project, keys):
    held = lines("held", 24)
    sources = {"a": project.jsonl("a.jsonl", lines("a", 50) + held[:1]), "b": project.jsonl("b.jsonl", held)}
    project.recipe(sources, lanes={"a": {"validation": "b", "dedup": "exact"}}, sets={"main": keys})
    project.build()
    assert records(project, "validation") == {("b.jsonl", line + 1) for line in range(24)}
    assert records(project, "train") == {("a.jsonl", line + 1) for line in range(50)}
    if keys["layout"] == "flat":
        assert json.loads((project.out / "manifest.json").read_text())["val_tokens"] == 24 * 16


@every_layout
def test_a_group_stays_on_one_side_also_after_an_append(project, keys):
    def users(split):
        return {(line - 1) % 30 for _, line in records(project, split)}

    rows = [each | {"user": f"u{n % 30}"} for n, each in enumerate(lines("a", 180))]
    source = {"path": project.jsonl("a.jsonl", rows[:120]), "piece_bytes": 2048}
    project.recipe({"a": source}, lanes={"a": {"group_by": "user"}}, sets={"main": keys})
    project.build()
    held = records(project, "validation")
    assert (len(held), len(users("validation")), len(users("train"))) == (12, 3, 27)
    project.jsonl("a.jsonl", rows[120:], "a")
    assert project.build().index.sets["main"].lanes["a"].account.dropped == {"validation_group": 6}
    assert (records(project, "validation"), len(users("train"))) == (held, 27)


@pytest.mark.parametrize(("column", "message"), [("usr", "no record has a value"), ("user", "so few values")])
def test_a_column_that_cannot_group_is_refused(project, column, message):
    sources = {"a": project.jsonl("a.jsonl", lines("a", 100, user="one"))}
    project.recipe(sources, lanes={"a": {"group_by": column}}, sets={"main": SETS["flat"]})
    with pytest.raises(ShardmillError, match=message):
        project.build()


@every_layout
def test_lost_documents_are_never_replaced_by_trained_ones_and_return(project, keys):
    rows, sources = lines("a", 300), {"a": {"path": "data", "may_shrink": True}}
    project.jsonl("data/a.jsonl", rows)
    project.recipe(sources, sets={"main": keys})
    project.build()
    held = records(project, "validation")
    project.jsonl("data/a.jsonl", rows[:150])
    assert "no longer in the lane" in str(project.build().changes)
    left = {each for each in held if each[1] <= 150}
    assert records(project, "validation") == left
    assert 0 < len(left) < 10
    project.jsonl("data/b.jsonl", rows[:100] + lines("new", 100))
    project.build()
    stand_ins = records(project, "validation") - left
    assert all(name == "b.jsonl" and line > 100 for name, line in stand_ins)
    release = snapshot(project.out)
    shutil.rmtree(project.folder / ".shardmill")
    project.build(locked=True)
    assert snapshot(project.out) == release
    project.jsonl("data/a.jsonl", rows)
    assert "is whole again" in str(project.build().changes)
    assert records(project, "validation") == held


def test_a_source_that_rolls_over_keeps_a_whole_split(project):
    project.recipe({"a": {"path": "data", "may_shrink": True}}, sets={"main": SETS["flat"]})
    trained = set()
    for day in range(4):
        project.jsonl(f"data/{day}.jsonl", lines(f"day {day}", 100))
        (project.folder / f"data/{day - 2}.jsonl").unlink(missing_ok=True)
        project.build()
        assert len(records(project, "validation") - trained) == 10
        trained |= records(project, "train")


def test_a_stand_in_is_no_copy_of_another_lane_and_returns_after_a_loss(project):
    rows, other = lines("a", 100), lines("b", 100)
    sources = {"a": {"path": "data", "may_shrink": True}, "b": project.jsonl("b.jsonl", other)}
    project.jsonl("data/a.jsonl", rows)
    project.recipe(sources, sets={"main": SETS["flat"] | {"val_from": "tail"}})
    project.build()
    project.jsonl("data/a.jsonl", rows[:97])
    project.jsonl("data/new.jsonl", new := lines("new", 20) + other[:20])
    project.build()
    held = records(project, "validation")
    assert {line for name, line in held if name == "new.jsonl"} == {18, 19, 20}
    for kept in (new[:5], new):
        project.jsonl("data/new.jsonl", kept)
        project.build()
    assert records(project, "validation") == held


def test_another_tokenizer_and_width_keep_the_records_whole(project):
    turns = [{"messages": [m for chat in chats(4, f"c{n}") for m in chat["messages"]]} for n in range(40)]
    sources, keys = (
        {"a": project.jsonl("a.jsonl", turns)},
        {"layout": "packed", "long": "split", "val_documents": 8},
    )
    project.recipe(sources, sets={"main": keys | {"seq_len": 256}})
    project.build()
    held = records(project, "validation")
    assert len(held) < 8
    byte_tokenizer(project.folder / "tokenizer", ("<|endoftext|>", "<|im_end|>", "<|im_start|>"))
    project.recipe(sources, sets={"main": keys | {"seq_len": 1024}})
    project.build()
    assert records(project, "validation") == held
    assert len(records(project, "train") - held) == len(records(project, "train")) == 40 - len(held)


def test_continuous_text_gives_its_end(project):
    text = "".join(f"line {n} of a sentence that goes on and\n" for n in range(3000))
    (project.folder / "book.txt").write_text(text)
    project.recipe(
        {"a": {"path": "book.txt", "separator": "none"}}, sets={"main": SETS["flat"] | {"val_tokens": 9000}}
    )
    project.build()
    assert project.documents("a") == [text]
