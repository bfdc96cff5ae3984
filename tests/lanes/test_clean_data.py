import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.base.errors import ShardmillError
from shardmill.building.release import build
from shardmill.filters.duplicates import SeenHashes
from shardmill.lanes.held_out import HeldOutMatcher
from shardmill.lanes.selection import _Excluded
from shardmill.recipe.load import load_recipe
from tests.support import chats, snapshot, texts

PROBE = (
    "The keeper of the northern lighthouse counted forty seven gulls on the rail before breakfast "
    "and wrote each one into the margin of the tide table."
)


def flat(*lanes, **keys):
    return {"layout": "flat", "mix": dict.fromkeys(lanes, 1 / len(lanes)), "val_from": "tail", **keys}


def dropped(outcome, lane, name="main"):
    return outcome.index.sets[name].lanes[lane].account.dropped


def exclusion_failures(project):
    verdict = build(load_recipe(project.path), project.settings()).verdict
    return [str(finding) for finding in verdict.failures(check="exclusions")]


@pytest.fixture
def leaky(project):
    held = "this document is the validation tail"
    a, b = (
        project.jsonl("a.jsonl", [held, *texts(20), held]),
        project.jsonl("b.jsonl", [held, *texts(20, "b")]),
    )
    project.recipe({"a": a, "b": b}, sets={"main": flat("a", "b", val_tokens=5)})
    project.held = held
    return project


def test_copies_of_a_validation_document_leave_every_lane_unasked(leaky):
    outcome = leaky.build()
    assert leaky.documents("a") == [*texts(20), leaky.held]
    assert leaky.documents("b") == texts(20, "b")
    assert dropped(outcome, "a") == dropped(outcome, "b") == {"validation_copy": 1}
    leaky.jsonl("b.jsonl", [leaky.held, "new"], mode="a")
    assert dropped(leaky.build(), "b") == {"validation_copy": 2}
    assert "3 validation_copy (a, b)" in (leaky.out / "README.md").read_text()


def test_the_check_catches_a_validation_copy(leaky, monkeypatch):
    monkeypatch.setattr(_Excluded, "apply", lambda self, part: None)
    assert "b.u32 trains on a copy of a validation document (shard 2)" in exclusion_failures(leaky)


def test_validation_follows_its_documents_through_an_edit_and_says_when_it_cannot(leaky):
    leaky.build()
    leaky.jsonl("a.jsonl", ["first", leaky.held, *texts(20)])
    assert leaky.build().changes == ["Source `a`, changed: a.jsonl."]
    assert leaky.documents("a")[-1] == leaky.held
    leaky.jsonl("a.jsonl", texts(20))
    assert "validation split of `a` changed" in leaky.build().changes[-1]


@pytest.fixture
def two_uses(project):
    rows = chats(30)
    sets = {
        "pre": flat("prose", exclude_validation_of="sft"),
        "sft": flat("talk", folder="sft", val_tokens=5),
    }
    lanes = {"prose": {"source": "talk", "kind": "text"}, "talk": {}}
    project.recipe({"talk": project.jsonl("talk.jsonl", [rows[-1], *rows])}, lanes=lanes, sets=sets)
    return project


def test_another_sets_validation_records_stay_out_of_pretraining(two_uses):
    assert dropped(two_uses.build(), "prose", "pre") == {"validation_of_other_set": 2}
    assert two_uses.documents("prose") == [
        "\n".join(m["content"] for m in row["messages"]) for row in chats(29)
    ]


def test_the_check_catches_another_sets_validation_record(two_uses, monkeypatch):
    monkeypatch.setattr(_Excluded, "apply", lambda self, part: None)
    assert "prose.u32 trains on a validation record of another set (shard 0)" in exclusion_failures(two_uses)


@pytest.fixture
def repeats(project):
    project.jsonl("a/1.jsonl", texts(40) + texts(10))
    project.jsonl("b.jsonl", texts(5) + texts(30, "b"))
    project.sources = {"a": {"path": "a", "piece_bytes": 400}, "b": "b.jsonl"}
    return project


def test_dedup_within_a_lane_and_across_a_set_tokenizes_nothing_again(repeats):
    repeats.recipe(repeats.sources)
    assert dropped(repeats.build(), "a") == {}
    repeats.recipe(repeats.sources, lanes={"a": {"dedup": "exact"}})
    outcome = repeats.build()
    assert (outcome.tokenized, dropped(outcome, "a"), dropped(outcome, "b")) == (0, {"duplicate": 10}, {})
    untouched = (repeats.out / "a.u32").stat().st_ino
    repeats.recipe(repeats.sources, sets={"main": flat("a", "b", dedup="exact")})
    outcome = repeats.build(workers=2)
    assert (outcome.tokenized, dropped(outcome, "b")) == (0, {"duplicate": 5})
    assert (repeats.documents("a"), repeats.documents("b")) == (texts(40), texts(30, "b"))
    assert (repeats.out / "a.u32").stat().st_ino == untouched


def test_new_data_never_displaces_a_document_of_a_later_lane(repeats):
    repeats.recipe(repeats.sources, sets={"main": flat("a", "b", dedup="exact")})
    repeats.build()
    before = snapshot(repeats.out)["b.u32"]
    repeats.jsonl("a/0.jsonl", [*texts(3, "b"), "new"])
    repeats.build()
    assert snapshot(repeats.out)["b.u32"] == before
    assert repeats.documents("a") == [*texts(40), "new"]


def test_the_check_catches_a_duplicate(repeats, monkeypatch):
    monkeypatch.setattr("shardmill.lanes.duplicates.SeenHashes", lambda: None)
    repeats.recipe(repeats.sources, lanes={"a": {"dedup": "exact"}})
    assert exclusion_failures(repeats) == ["a.u32 repeats 10 documents of `a` (shard 0)"]


@given(st.lists(st.lists(st.integers(0, 40))))
def test_seen_agrees_with_a_set(batches):
    seen, known = SeenHashes(), set()
    for batch in batches:
        wanted = [value in known or known.add(value) is not None for value in batch]
        assert seen.add(np.array(batch, np.uint64)).tolist() == wanted


def test_seen_takes_under_32_bytes_a_document():
    batches = np.random.default_rng(0).integers(0, 2**63, (128, 2000), np.uint64)
    tracemalloc.start()
    seen = SeenHashes()
    for batch in batches:
        seen.add(batch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24 * batches.size


@pytest.fixture
def quoting(project):
    words = PROBE.split()
    project.quote = "As they say: " + "\n  ".join(words[3:16]).upper().replace("GULLS", "“GULLS,”") + "!"
    project.near = "As they say: " + " ".join(words[3:15])
    reply = {"messages": [{"role": "user", "content": "Recite it."}, {"role": "assistant", "content": PROBE}]}
    project.sources = {
        "web": project.jsonl("web.jsonl", [*texts(10), project.quote, project.near]),
        "talk": project.jsonl("talk.jsonl", [*chats(5), reply]),
    }
    project.jsonl("bench.jsonl", [{"id": 1, "item": {"question": PROBE, "choices": ["yes", "no"]}}])
    return project


def test_a_held_out_text_drops_what_quotes_it_and_tokenizes_nothing_again(quoting):
    quoting.recipe(quoting.sources)
    quoting.build()
    quoting.recipe(quoting.sources, held_out={"bench": "bench.jsonl"})
    outcome = quoting.build()
    assert outcome.tokenized == 0
    assert dropped(outcome, "web") == dropped(outcome, "talk") == {"held_out_bench": 1}
    assert quoting.documents("web") == [*texts(10), quoting.near]
    assert not any(b"lighthouse" in data for data in snapshot(quoting.out).values())


def test_a_report_keeps_the_documents_of_the_named_lanes_and_warns(quoting):
    (quoting.folder / "probe.txt").write_text(PROBE.replace(" on ", "\non "))
    quoting.recipe(
        quoting.sources, held_out={"probe": {"path": "probe.txt", "action": "report", "lanes": "web"}}
    )
    outcome = quoting.build()
    flagged = {name: lane.account.flagged for name, lane in outcome.index.sets["main"].lanes.items()}
    assert flagged == {"web": {"held_out_probe": 1}, "talk": {}}
    assert quoting.quote in quoting.documents("web")
    assert [finding.file for finding in outcome.verdict.select(check="exclusions")] == ["web.u32"]


def test_the_check_catches_a_held_out_text(quoting, monkeypatch):
    monkeypatch.setattr(HeldOutMatcher, "known", lambda self, piece, store: [])
    quoting.recipe(quoting.sources, held_out={"bench": "bench.jsonl"})
    assert "web.u32 shares a run of 13 words with the held-out `bench` (shard 0)" in exclusion_failures(
        quoting
    )


@pytest.mark.parametrize(
    ("lines", "message"),
    [([json.dumps({"q": "too short"})], "no text of 5"), (['{"q": "a"}', "{"], "broken")],
)
def test_a_held_out_file_that_cannot_keep_its_promise_is_refused(quoting, lines, message):
    (quoting.folder / "bench.jsonl").write_text("\n".join(lines))
    quoting.recipe(quoting.sources, held_out={"bench": "bench.jsonl"})
    with pytest.raises(ShardmillError, match=message):
        quoting.build()


def test_a_validation_record_stays_out_however_it_is_tokenized_and_linked(project):
    lanes = {"web": {}, "bare": {"source": "web", "eos": False}, "again": {"link": "bare"}}
    sets = {
        "held": flat("web", val_tokens=5),
        "main": flat("bare", folder="main"),
        "linked": flat("again", folder="linked", exclude_validation_of="held"),
    }
    project.recipe({"web": project.jsonl("web.jsonl", texts(9))}, lanes=lanes, sets=sets)
    assert dropped(project.build(), "again", "linked") == {"validation_of_other_set": 1}


def test_a_check_that_keeps_failing_ends_the_build(leaky, monkeypatch):
    monkeypatch.setattr(_Excluded, "apply", lambda self, part: None)
    assert exclusion_failures(leaky) == exclusion_failures(leaky) != []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"field": "question"}, "2.jsonl has a record with no `question`"),
        ({"copy_to": "a"}, "is for sources"),
    ],
)
def test_a_held_out_entry_that_would_not_do_what_it_says_is_refused(project, keys, message):
    project.jsonl("exam/1.jsonl", [{"question": PROBE}])
    project.jsonl("exam/2.jsonl", [{"problem": PROBE}])
    project.recipe({"web": project.jsonl("web.jsonl", texts(9))}, held_out={"exam": {"path": "exam", **keys}})
    with pytest.raises(ShardmillError, match=message):
        project.build()
