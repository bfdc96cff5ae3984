import functools
import json
import shutil

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.layouts.packed import filling
from shardmill.layouts.packed.files import ShardUnit
from shardmill.tools.gc import collect
from tests.support import chats, poke, snapshot, texts

pytestmark = pytest.mark.usefixtures("in_process")
KEYS = {"mix": {"a": 0.6, "b": 0.4}, "seq_len": 256, "rows_per_shard": 10, "source": {"piece_bytes": 4096}}


@pytest.fixture
def packing(packing):
    packing.jsonl("a0.jsonl", chats(150))
    packing.jsonl("b0.jsonl", texts(100, words=60))
    return packing


def add_data(packing):
    packing.jsonl("a1.jsonl", chats(150, "new"))
    packing.jsonl("b0.jsonl", texts(100, "later", words=60), "a")


def test_raising_rows_keeps_full_shards_and_repeats_nothing(packing):
    packing.pack(rows=35, **KEYS)
    before, state = packing.files(), packing.json("state.json")
    assert (state["rows"], state["shard"], state["rows_in_shard"]) == (35, 3, 5)
    packing.pack(rows=90, **KEYS)
    assert packing.files()[:3] == before[:3]
    records = [span.record for span in packing.spans() if span.lane == "a"]
    assert len(records) == len(set(records))
    packing.pack(rows=300, max_epochs=3, **KEYS)
    assert packing.files()[:3] == before[:3]


@pytest.mark.parametrize("keys", [{}, {"max_epochs": 2}, {"dedup": "exact", "val_documents": 10}])
def test_new_data_keeps_full_shards(packing, keys):
    packing.pack(**KEYS, **keys)
    before, full = packing.files(), packing.json("state.json")["shard"]
    add_data(packing)
    packing.pack(**KEYS, **keys)
    assert packing.files()[:full] == before[:full]
    assert len(packing.files()) > len(before) + 5
    assert any(text.startswith("later") for text in packing.texts("b"))
    release = snapshot(packing.out)
    shutil.rmtree(packing.folder / ".shardmill")
    packing.build()
    assert snapshot(packing.out) == release


def test_new_data_comes_before_a_second_epoch(packing):
    packing.pack(rows=130, max_epochs=2, **KEYS)
    assert 0.9 < packing.json()["epochs"]["a"] < 1
    add_data(packing)
    packing.pack(rows=200, max_epochs=2, **KEYS)
    assert packing.account("a")["repeated"] == packing.account("b")["repeated"] == 0


def test_removed_data_is_made_up_from_newer_data(packing):
    packing.pack(rows=100, **KEYS)
    add_data(packing)
    packing.jsonl("a0.jsonl", chats(20))
    packing.pack(rows=100, **KEYS)
    assert packing.json()["rows"] == 100


def test_other_shares_tokenize_nothing_again(packing):
    packing.pack(**KEYS)
    packing.pack(**KEYS | {"mix": {"a": 0.4, "b": 0.6}})
    assert packing.pack(rows=50, **KEYS | {"mix": {"a": 0.5, "b": 0.5}}).tokenized == 0


def test_validation_is_drawn_by_share_and_never_trained_on(packing):
    packing.jsonl("a1.jsonl", chats(150))  # a copy of every conversation
    packing.pack(val_documents=20, **KEYS)
    held = [span.ids for span in packing.spans("val") if span.lane == "a"]
    assert (len(held), len(packing.texts("b", "val"))) == (12, 8)
    assert not [span for span in packing.spans() if span.ids in held]
    assert not set(packing.texts("b", "val")) & set(packing.texts("b"))
    assert packing.account("a")["dropped"]["validation_copy"] > 0
    assert packing.json()["validation"]["documents"] == 20


def test_validation_stays_the_same_through_refreshes(packing):
    packing.pack(val_documents=20, rows=20, **KEYS)
    before = packing.files("val")
    add_data(packing)
    packing.pack(val_documents=20, rows=150, **KEYS | {"mix": {"a": 0.5, "b": 0.5}})
    assert packing.files("val") == before
    packing.jsonl("a0.jsonl", chats(150)[::-1])  # every document moves
    packing.pack(val_documents=20, rows=150, **KEYS)
    assert packing.files("val") == before


def test_a_validation_document_that_is_gone_is_not_replaced_by_a_trained_one(packing):
    packing.pack(val_documents=20, **KEYS)
    gone, *kept = packing.texts("b", "val")
    packing.jsonl("b0.jsonl", [text for text in texts(100, words=60) if text + "$" != gone])
    packing.pack(val_documents=20, **KEYS)
    assert sorted(packing.texts("b", "val")) == sorted(kept)


def test_too_large_a_validation_split_is_refused(packing):
    with pytest.raises(ShardmillError, match="asks for 600 documents of `a`, which has 150"):
        packing.pack(val_documents=1000, **KEYS)


def test_an_edited_validation_document_leaves_true_figures_that_the_lock_gives_again(packing):
    keys = KEYS | {"mix": {"b": 1}, "rows": 20, "val_documents": 4, "source": {"piece_bytes": 1024}}
    packing.jsonl("b0.jsonl", documents := texts(900))
    packing.pack(**keys)
    gone = packing.texts("b", "val")[0]
    packing.jsonl("b0.jsonl", [text.upper() if text + "$" == gone else text for text in documents])
    packing.pack(**keys)
    assert packing.json()["epochs"]["b"] == pytest.approx(len(packing.texts("b")) / 896, rel=0.15)
    release = snapshot(packing.out)
    shutil.rmtree(packing.folder / ".shardmill")
    packing.build(locked=True)
    assert snapshot(packing.out) == release


def test_a_refresh_packs_and_writes_only_new_shards(packing, monkeypatch):
    packing.pack(**KEYS)
    full, packed = packing.json("state.json")["shard"], []
    search, write = filling._search, ShardUnit.write
    spy = functools.wraps(search)(lambda *arguments: packed.append("search") or search(*arguments))
    monkeypatch.setattr(filling, "_search", spy)
    monkeypatch.setattr(ShardUnit, "write", lambda *arguments: packed.append("write") or write(*arguments))
    collect(packing.settings().workspace)
    packing.jsonl("a1.jsonl", chats(20, "new"))
    packing.pack(**KEYS)
    new = len(packing.files()) - full
    assert packed.count("write") == new < full / 3
    assert new <= packed.count("search") <= 2 * new + 2


def test_a_damaged_plan_in_the_store_is_made_again(packing):
    packing.pack(**KEYS)
    release = snapshot(packing.out)
    for path in (plans := list(packing.folder.glob(".shardmill/*/plans/*/*"))):
        poke(path, "u1", -20, 99)
    packing.build(recheck=True)
    assert plans
    assert snapshot(packing.out) == release


def long_chats(packing, openings, endings):
    """Each opening fits a row of 128, alone and with each of several endings that do not."""
    for opening in range(openings):
        first = packing.chat(100, opening)["messages"]
        yield {"messages": first}
        yield from ({"messages": first + packing.chat(100, ending)["messages"]} for ending in range(endings))


def openings(packing, prefix):
    return [tuple(span.ids[:99]) for span in packing.spans(prefix)]


@pytest.mark.parametrize("dedup", ["set", "lane", None])
def test_conversations_are_compared_as_they_are_written(packing, dedup):
    sets = {"sft": {"layout": "packed", "seq_len": 128, "long": "cut", "val_documents": 8, "mix": {"a": 1}}}
    sets["sft"]["dedup"], lanes = (
        "exact" if dedup == "set" else "none",
        {"a": {"dedup": "exact"} if dedup == "lane" else {}},
    )
    packing.recipe({"a": packing.jsonl("long.jsonl", long_chats(packing, 20, 3))}, lanes=lanes, sets=sets)
    packing.build()
    held, trained = openings(packing, "val"), openings(packing, "shard")
    assert not set(held) & set(trained)
    assert len(trained) == (20 - len(set(held))) * (1 if dedup else 4)
    assert len(set(held)) == 8 or dedup != "lane"


def test_such_copies_are_dropped_under_a_lock_of_format_1_too(packing):
    sets = {"sft": {"layout": "packed", "seq_len": 128, "long": "cut", "dedup": "exact", "mix": {"a": 1}}}
    packing.recipe({"a": packing.jsonl("long.jsonl", long_chats(packing, 5, 3))}, sets=sets)
    packing.build()
    lock = packing.json("shardmill.lock") | {"format": 1}
    del lock["sets"]["sft"]["lanes"]
    (packing.out / "shardmill.lock").write_text(json.dumps(lock))
    packing.build(locked=True)
    assert len(packing.spans()) == 5


def test_a_share_too_small_for_one_document_is_a_warning(packing):
    (warning,) = packing.pack({"a": 0.9999, "b": 0.0001}, seq_len=256, rows=8).verdict.select()
    assert warning.is_note
    assert "no document from `b`: a share of 0.0001" in warning.message
