import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.building.release import build
from shardmill.lanes.parts import LanePiece
from shardmill.recipe.load import load_recipe
from tests.filters.pages import dropped, page
from tests.support import byte_tokenizer, chats


def test_removed_records_and_their_copies_stay_out(project, shardmill, web):
    assert "Added 1 record " in shardmill("remove", "recipe.yaml", "web.jsonl:1")
    assert "Added 0 records" in shardmill("remove", "recipe.yaml", "web.jsonl:3")
    assert page(1)[:20] not in (project.folder / "shardmill.removed").read_text()
    outcome = project.build()
    assert (outcome.tokenized, project.documents("s")) == (0, [page(4)])
    assert (dropped(outcome)["removed"], dropped(outcome)["near_copy_of_removed"]) == (2, 1)
    assert page(1)[:20] not in shardmill("inspect", project.out)
    assert shardmill.json("why", "recipe.yaml", "web.jsonl:3")["reason"] == "removed"
    # Another file, other spacing, another name and other tokens.
    project.jsonl("later.jsonl", [{"text": page(1).replace("\n", "\r\n"), "id": 7}, page(5)])
    byte_tokenizer(project.folder / "tokenizer", controls=("<|im_end|>", "<|endoftext|>"))
    project.recipe({"t": "later.jsonl"}, name="renamed", lanes={"t": {"eos": False}})
    assert dropped(project.build(), "t") == {"removed": 1}


@pytest.mark.parametrize(
    "layout", [{"layout": "flat", "mix": {"s": 1}}, {"layout": "packed", "mix": {"s": 1}, "seq_len": 256}]
)
def test_the_check_finds_a_removed_conversation_that_a_fault_let_in(project, shardmill, monkeypatch, layout):
    project.recipe({"s": project.jsonl("s.jsonl", chats(6))}, sets={"main": layout})
    with pytest.raises(ShardmillError, match=r"no s\.jsonl:7"):
        shardmill("remove", "recipe.yaml", "s.jsonl:2", "s.jsonl:7")
    assert not (project.folder / "shardmill.removed").exists()
    shardmill("remove", "recipe.yaml", "s.jsonl:2")
    with monkeypatch.context() as patch:
        patch.setattr("shardmill.lanes.screening.is_in", lambda values, _: np.zeros(len(values), bool))
        (failure,) = build(load_recipe(project.path), project.settings()).verdict.failures()
    assert (failure.check, failure.message) == ("exclusions", "holds a document that was removed")
    assert dropped(project.build()) == {"removed": 1}


def test_the_list_may_be_edited_but_not_garbled(project, shardmill):
    project.recipe({"s": project.jsonl("s.jsonl", ["one", "two"])})
    shardmill("remove", "recipe.yaml", "s.jsonl:1")
    listed = project.folder / "shardmill.removed"
    listed.write_bytes(b"\xef\xbb\xbf" + listed.read_bytes().replace(b"\n", b"  # asked for\r\n"))
    assert dropped(project.build()) == {"removed": 1}
    listed.write_text("s.jsonl:1\n")
    with pytest.raises(ShardmillError, match=r"line 1: 's\.jsonl:1' is not a hash"):
        project.build()
    listed.write_text("# none\n")
    assert not dropped(project.build())


@pytest.mark.parametrize(
    "layout",
    [{"layout": "packed", "mix": {"s": 1}}, {"layout": "rows", "lanes": ["s"], "rows_per_shard": 2}],
    ids=["packed", "rows"],
)
def test_the_check_finds_a_removed_text_that_is_split_over_rows(project, shardmill, monkeypatch, layout):
    source = project.jsonl("s.jsonl", map(page, range(4)))
    project.recipe({"s": source}, sets={"main": layout | {"seq_len": 128}})
    shardmill("remove", "recipe.yaml", "s.jsonl:2")
    with monkeypatch.context() as patch:
        patch.setattr(LanePiece, "set_aside", lambda *_: None)
        failures = build(load_recipe(project.path), project.settings()).verdict.failures(check="exclusions")
    assert {failure.message for failure in failures} == {"holds a document that was removed"}
    assert dropped(project.build())["removed"] == 1


def test_a_removed_record_leaves_validation_and_every_lane_made_from_it(project, shardmill):
    source = {"path": project.jsonl("s.jsonl", chats(20)), "copy_to": "raw.jsonl"}
    sets = {
        "main": {"layout": "flat", "mix": {"s": 0.5, "flattened": 0.5}, "val_tokens": 10, "val_from": "tail"}
    }
    project.recipe({"s": source}, lanes={"s": {}, "flattened": {"source": "s", "kind": "text"}}, sets=sets)
    project.build()
    assert shardmill.json("why", "recipe.yaml", "s.jsonl:20")["split"] == "validation"
    shardmill("remove", "recipe.yaml", "s.jsonl:20")
    outcome, reply = project.build(), chats(20)[-1]["messages"][1]["content"].encode()
    for lane in ("s", "flattened"):
        assert dropped(outcome, lane) == {"removed": 1}
        assert reply not in project.ids(lane).astype(np.uint8).tobytes()
    assert not outcome.tokenized
    lines = (project.folder / "s.jsonl").read_text().splitlines()
    assert (project.out / "raw.jsonl").read_text().splitlines() == lines[:19]


def test_a_copied_file_that_cannot_lose_a_line_stops_the_build(project, shardmill):
    (project.folder / "s.json").write_text('[{"text": "one"}, {"text": "two"}]')
    project.recipe({"s": {"path": "s.json", "copy_to": "raw.json"}})
    shardmill("remove", "recipe.yaml", "s.json:2")
    with pytest.raises(ShardmillError, match="`copy_to` would put 1 removed"):
        project.build()


@pytest.mark.parametrize("where", ["lanes", "sets"])
def test_near_copies_stay_out_earlier_or_later_and_after_the_record_is_deleted(project, shardmill, where):
    records = [page(1) + " Earlier.", page(2), page(1), page(3), "Later. " + page(1)]
    project.recipe({"s": project.jsonl("s.jsonl", records)})
    shardmill("remove", "recipe.yaml", "s.jsonl:3")
    assert dropped(project.build()) == {"removed": 1}
    keys = {
        "lanes": {"s": {"dedup": "near"}},
        "sets": {"main": {"layout": "flat", "dedup": "near", "mix": {"s": 1}}},
    }
    project.recipe({"s": "s.jsonl"}, **{where: keys[where]})
    assert dropped(project.build()) == {"removed": 1, "near_copy_of_removed": 2}
    project.jsonl("s.jsonl", records[:2] + records[3:])
    assert dropped(project.build()) == {"near_copy_of_removed": 2}
    assert project.documents("s") == [page(2), page(3)]


def test_a_near_copy_of_a_removed_record_is_known_even_if_a_filter_drops_it(project, shardmill):
    lane = {"filters": [{"length": {"max_words": 120}}], "dedup": "near"}
    records = [page(1), page(1) + " And so on and so on.", page(2)]
    assert [len(record.split()) for record in records] == [120, 126, 120]
    project.recipe({"s": project.jsonl("s.jsonl", records)}, lanes={"s": lane})
    assert dropped(project.build()) == {"length_max_words": 1}
    shardmill("remove", "recipe.yaml", "s.jsonl:1")
    outcome = project.build()
    assert (dropped(outcome), outcome.tokenized) == ({"removed": 1, "near_copy_of_removed": 1}, 0)
