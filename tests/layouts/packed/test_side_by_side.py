"""Sets of many shards, most of which take a fixed number of tokens and are packed side by side."""

import functools
import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest

from shardmill.layouts.packed import bins, plan
from tests.support import snapshot

ROWS, WIDTH = 40, 64


@pytest.fixture
def packings(monkeypatch):
    """Lets small shards be packed side by side. Holds, for each attempt, whether its items fitted."""
    fitted, pack_exactly = [], bins.pack_exactly

    @functools.wraps(pack_exactly)
    def spy(*arguments):
        fitted.append(bool(found := pack_exactly(*arguments)))
        return found

    for name, value in {"SHARDS_IN_TURN": 2, "STEADY_ROWS": 1, "STEADY_FILL": 0.5, "MARGIN": 0.01}.items():
        monkeypatch.setattr(plan, name, value)
    for module in (plan, bins):
        monkeypatch.setattr(module, "pack_exactly", spy)
    return fitted


def texts(name, count, longest=150):
    rng = random.Random(name)
    return [
        f"{name}{number}.".ljust(rng.randint(8, rng.choice([50, longest])), "x") for number in range(count)
    ]


def add(packing, name, count, longest=150):
    packing.jsonl(f"{name}.jsonl", [{"text": text} for text in texts(name, count, longest)])
    return [f"{text}$" for text in texts(name, count, longest)]


def build(packing, **keys):
    sources = {lane: {"path": f"{lane}*.jsonl", "piece_bytes": 4096} for lane in "ab"}
    keys = {"layout": "packed", "seq_len": WIDTH, "rows_per_shard": ROWS, **keys}
    packing.recipe(sources, sets={"sft": keys})
    outcome = packing.build()
    assert outcome.verdict.passed
    return outcome


def test_every_document_is_placed_once_though_some_shards_do_not_fit(packing, packings):
    wanted = {"a": add(packing, "a0", 1500), "b": add(packing, "b0", 700, 60)}
    build(packing)
    assert {lane: Counter(packing.texts(lane)) for lane in wanted} == {
        lane: Counter(own) for lane, own in wanted.items()
    }
    assert packings.count(True) > len(packing.files()) / 2
    assert False in packings


@pytest.mark.parametrize("unit", ["tokens", "trained_tokens", "documents"])
def test_shares_and_epochs_hold(packing, packings, unit):
    add(packing, "a0", 1500)
    scarce = add(packing, "b0", 150, 60)
    build(packing, mix={"a": 0.7, "b": 0.3}, unit=unit, rows=25 * ROWS, max_epochs=9)
    uses = Counter(packing.texts("b"))
    assert set(uses) == set(scarce)
    assert max(uses.values()) - min(uses.values()) <= 1 < min(uses.values())
    assert packing.json()["shares"]["b"] == pytest.approx(0.3, abs=0.003)
    assert True in packings


@pytest.mark.parametrize("keys", [{}, {"mix": {"a": 0.6, "b": 0.4}, "max_epochs": 2}])
def test_a_refresh_keeps_full_shards_and_the_lock_alone_gives_them_again(packing, packings, keys):
    add(packing, "a0", 600), add(packing, "b0", 400)
    build(packing, **keys)
    for step in (1, 2):
        full = packing.files()[: packing.json("state.json")["shard"]]
        add(packing, f"a{step}", 300), add(packing, f"b{step}", 200)
        build(packing, **keys)
        assert packing.files()[: len(full)] == full
    (packing.folder / "a1.jsonl").unlink()
    packing.build(allow_shrink=True)
    release = snapshot(packing.out)
    shutil.rmtree(packing.folder / ".shardmill")
    for path in packing.out.glob("shard-*"):
        path.unlink()
    packing.build(locked=True)
    assert snapshot(packing.out) == release
    assert True in packings


def test_more_rows_keep_full_shards(packing, packings):
    add(packing, "a0", 1500), add(packing, "b0", 1000)
    finished = []
    for rows in (9 * ROWS, 14 * ROWS + 7, 30 * ROWS):
        build(packing, mix={"a": 0.6, "b": 0.4}, rows=rows)
        assert packing.files()[: len(finished)] == finished
        finished = packing.files()[: rows // ROWS]


def test_shards_that_the_lock_has_as_planned_in_turn_stay_so(packing, packings, monkeypatch):
    add(packing, "a0", 600), add(packing, "b0", 400)
    with monkeypatch.context() as earlier:
        earlier.setattr(plan, "SHARDS_IN_TURN", 1000)
        build(packing)
    full, lock = packing.files()[:-1], packing.json("shardmill.lock")
    (packing.out / "shardmill.lock").write_text(json.dumps(lock | {"format": 2}))
    add(packing, "a1", 600)
    build(packing)
    assert packing.files()[: len(full)] == full
    assert True in packings


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_exactly_as_many_as_asked_and_none_overflows(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(2, 200, 300)
    lengths[chained := rng.random(300) < 0.2] = 200
    least = -(-lengths.sum() // 200)
    assert bins.pack_exactly(lengths, chained, 200, least - 1, 300) == []
    rows, fragments = bins.pack_exactly(lengths, chained, 200, least + 12, 300)
    whole = rows >= 0
    filled = np.bincount(np.r_[rows[whole], fragments["row"]], np.r_[lengths[whole], fragments["length"]])
    assert (len(filled), filled.sum()) == (least + 12, lengths.sum())
    assert 0 < filled.min() <= filled.max() <= 200
