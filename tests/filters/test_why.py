import gzip
import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.layouts.assembly import assemble_public
from tests.filters.pages import QUESTION, SHORT, dropped, page, words
from tests.support import snapshot, texts


def test_why_names_the_place_or_the_cause(project, shardmill, web):
    expected = {
        2: {"reason": "length_min_words", "filter": "length", "value": 7, "limit": 50},
        3: {"reason": "duplicate", "twin": "web.jsonl, line 1"},
        4: {"reason": "near_duplicate", "twin": "web.jsonl, line 1", "value": pytest.approx(116 / 117)},
        5: {"reason": "held_out_exam", "twin": "exam.jsonl, line 6", "held_out_text": QUESTION},
        6: {"reason": "where_lang"},
        7: {"reason": "not_text", "detail": "`text` holds int"},
    }
    for line, facts in expected.items():
        answer = shardmill.json("why", "recipe.yaml", f"data/web.jsonl:{line}")
        assert {key: answer[key] for key in ("kept", *facts)} == {"kept": False, **facts}
    kept = shardmill.json("why", "recipe.yaml", "web.jsonl:8")
    assert (kept["kept"], kept["reason"], kept["shard"], kept["current"]) == (True, None, 0, True)
    ids = np.fromfile(project.out / kept["file"], "<u4")[kept["offset"] :][: kept["tokens"] - 1]
    assert bytes(ids.tolist()).decode() == page(4)
    assert "Measured 7, under the limit of 50." in shardmill("why", "recipe.yaml", "web.jsonl:2")
    for where, message in [
        ("web.jsonl:9", "from 1 to 8"),
        ("web.jsonl:0", "from 1 to 8"),
        ("web.jsonl", "Give FILE:LINE"),
        ("x:1", "No source"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            shardmill("why", "recipe.yaml", where)


@pytest.mark.parametrize("name", ["s.jsonl", "s.jsonl.gz", "s.json", "s.csv"])
@pytest.mark.parametrize(
    "layout",
    [{"layout": "packed", "mix": {"s": 1}, "rows": 6}, {"layout": "rows", "lanes": ["s"]}],
    ids=["packed", "rows"],
)
def test_why_agrees_with_the_account(project, shardmill, name, layout):
    found = texts(12)
    lines = "".join(json.dumps({"text": each}) + "\n" for each in found).encode()
    data = {
        "s.jsonl": lines,
        "s.jsonl.gz": gzip.compress(lines),
        "s.json": json.dumps([{"text": each} for each in found]).encode(),
    }
    (project.folder / name).write_bytes(data.get(name) or "\n".join(["text", *found]).encode())
    project.recipe({"s": name}, sets={"main": {**layout, "seq_len": 64}})
    account = project.build().index.sets["main"].lanes["s"].account
    answers = [
        shardmill.json("why", "recipe.yaml", f"{name}:{at + 1 + (name == 's.csv')}") for at in range(12)
    ]
    assert sum(answer["kept"] for answer in answers) == account.documents
    assert {answer["reason"] for answer in answers} == {None, *account.dropped}
    assert sum(span["tokens"] for answer in answers for span in answer["spans"]) == account.written


def test_why_follows_appended_lines_and_explains_a_build_that_fails(project, shardmill):
    project.recipe({"s": project.jsonl("s.jsonl", ["one", "two"])})
    project.build()
    project.jsonl("s.jsonl", ["three"], "a")
    answer = shardmill.json("why", "recipe.yaml", "s.jsonl:3")
    assert (answer["kept"], answer["shard"], answer["current"]) == (True, None, False)
    project.build()
    assert shardmill.json("why", "recipe.yaml", "s.jsonl:3")["offset"] == 8
    project.recipe({"s": "s.jsonl"}, lanes={"s": {"filters": [{"length": {"min_words": 2}}]}})
    assert shardmill.json("why", "recipe.yaml", "s.jsonl:1")["reason"] == "length_min_words"


def test_inspect_shows_dropped_text_from_the_local_source_alone(project, shardmill, web):
    def steps(folder):
        return {
            step["reason"]: step for step in shardmill.json("inspect", folder)["sets"]["main"]["funnels"]["s"]
        }

    found = steps(project.out)
    assert list(found) == [
        "not_text",
        "where_lang",
        "length_min_words",
        "held_out_exam",
        "duplicate",
        "near_duplicate",
    ]
    assert [step["left"] for step in found.values()] == [7, 6, 5, 4, 3, 2]
    assert found["length_min_words"]["examples"][0]["text"] == SHORT
    assert all(step["examples"][0]["text"] for step in found.values())
    shown = shardmill("inspect", project.out)
    shardmill("inspect", project.out, "--html", "page.html")
    html = (project.folder / "page.html").read_text()
    assert "A secret" in shown and "\x1b" not in shown and "A secret" in html and "<script>" not in html
    assert not any(
        b"A secret" in data or bytes(project.folder) in data for data in snapshot(project.out).values()
    )
    shutil.rmtree(project.folder / "data")
    (example,) = steps(project.out)["length_min_words"]["examples"]
    assert (example["where"], example["text"]) == ("web.jsonl, line 2", None)


def fates(shardmill, name, count):
    return [shardmill.json("why", "recipe.yaml", f"{name}:{line + 1}") for line in range(count)]


def test_why_tells_short_rows_from_the_last_partial_one_in_a_copied_folder_too(project, shardmill):
    sets = {"main": {"layout": "rows", "lanes": ["s"], "seq_len": 32, "short_rows": 0.9}}
    project.recipe({"s": project.jsonl("s.jsonl", words(0, 17))}, sets=sets)
    expected = dropped(project.build())
    assert expected.keys() == {"short_row", "partial_row"}
    (project.out / "README.md").touch()
    assert Counter(each["reason"] for each in fates(shardmill, "s.jsonl", 17) if not each["kept"]) == expected


def test_why_explains_what_a_cut_does_to_conversations(project, shardmill):
    def chat(*turns):
        roles = itertools.cycle(["user", "assistant"])
        return {"messages": [{"role": next(roles), "content": turn} for turn in turns]}

    records = [chat("a", "b", "c", "x" * 200), chat("a", "b", "c", "y" * 200), chat("z" * 200, "d")]
    sets = {"main": {"layout": "packed", "mix": {"s": 1}, "seq_len": 64, "long": "cut", "dedup": "exact"}}
    project.recipe({"s": project.jsonl("s.jsonl", records)}, sets=sets)
    project.build()
    assert [each["reason"] for each in fates(shardmill, "s.jsonl", 3)] == [
        None,
        "duplicate",
        "longer_than_row",
    ]


def test_why_answers_for_every_set_and_lane(project, shardmill):
    found = texts(8)
    lanes = {
        "s": {},
        "twice": {"source": "s"},
        "capped": {"source": "s", "max_tokens": 300},
        "same": {"link": "s"},
    }
    sets = {
        "main": {"layout": "flat", "mix": {"s": 1}, "val_tokens": 10, "val_from": "tail"},
        "linked": {"layout": "flat", "folder": "l", "mix": {"same": 1}, "val_tokens": 10, "val_from": "tail"},
        "small": {"layout": "flat", "folder": "c", "mix": {"capped": 1}},
        "rows": {
            "layout": "rows",
            "folder": "r",
            "seq_len": 8,
            "lanes": ["s", "twice"],
            "exclude_validation_of": "main",
        },
    }
    project.recipe({"s": project.jsonl("s.jsonl", [*found, found[0]])}, lanes=lanes, sets=sets)
    project.build()
    first, last = (
        {
            (each["set"], each["lane"]): (each["reason"] or each["split"], each["twin"])
            for each in answer["lanes"]
        }
        for answer in fates(shardmill, "s.jsonl", 9)[::8]
    )
    assert first["main", "s"] == first["linked", "same"] == ("validation_copy", "s.jsonl, line 9")
    assert first["rows", "s"] == ("validation_of_other_set", "s.jsonl, line 9")
    assert last["main", "s"] == last["linked", "same"] == ("validation", None)
    assert (first["small", "capped"][0], last["small", "capped"][0]) == ("train", "over_cap")
    second = shardmill.json("why", "recipe.yaml", "s.jsonl:2")["lanes"][-1]
    assert (second["lane"], second["reason"], second["twin"]) == (
        "twice",
        "already_in_set",
        "s.jsonl, line 2",
    )


def test_a_held_out_text_that_is_too_short_to_match_is_counted(project):
    seven, three = "What is the capital city of Australia?", "Name a river."
    project.jsonl("exam.jsonl", [{"question": text, "id": "a-1"} for text in (QUESTION, seven, three)])
    exam = {"path": "exam.jsonl", "field": "question"}
    project.recipe({"s": project.jsonl("s.jsonl", [seven, QUESTION, three])}, held_out={"exam": exam})
    (notice,) = project.build().index.notes_on()
    assert "1 of 3 texts are not searched for" in notice
    assert project.documents("s") == [three]


def test_why_needs_only_the_release(project, shardmill, monkeypatch):
    records = [
        {"text": "kept " * 9},
        {"text": "tiny"},
        {"text": "kept " * 9},
        {"text": "closed " * 9, "open": False},
    ]
    lanes = {"s": {"dedup": "exact", "filters": [{"length": {"min_chars": 9}}], "where": {"open": [None]}}}
    project.recipe({"s": project.jsonl("s.jsonl", records)}, lanes=lanes)
    project.build()
    for folder in (".shardmill", "tokenizer"):
        shutil.rmtree(project.folder / folder)
    (project.folder / "s.jsonl").unlink()
    monkeypatch.delattr("shardmill.tools.why.ReleasePlanner")
    for target in ("recipe.yaml", "out/demo"):
        answers = [shardmill.json("why", target, f"s.jsonl:{line}") for line in (1, 2, 3, 4)]
        assert [(each["reason"], each["tokens"], each["value"], each["twin"]) for each in answers] == [
            (None, 46, None, None),
            ("length_min_chars", None, 4, None),
            ("duplicate", None, None, "s.jsonl, line 1"),
            ("where_open", None, None, None),
        ]


@pytest.mark.parametrize("private", [False, True])
def test_a_public_copy_has_fates_unless_a_record_was_removed(project, shardmill, private):
    project.recipe({"s": project.jsonl("s.jsonl", texts(20))})
    project.build()
    if private:
        shardmill("remove", "recipe.yaml", "s.jsonl:3")
        project.build()
    assemble_public(project.out, copy := project.folder / "copy")
    assert (project.out / "fates/main/s.fates").exists()
    assert (copy / "fates").exists() != private
    assert shardmill.json("verify", copy)["passed"]
