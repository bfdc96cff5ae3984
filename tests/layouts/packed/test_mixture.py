import random
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.base.errors import ShardmillError
from shardmill.recipe.load import load_recipe
from shardmill.shard_formats.spans import CONTINUED
from tests.support import chats, snapshot, texts

MEASURES = {
    "tokens": lambda span: len(span.ids),
    "trained_tokens": lambda span: sum(span.mask),
    "documents": lambda span: not span.flags & CONTINUED,
}


def worst_error(spans, unit, mix):
    units = Counter()
    for span in spans:
        units[span.lane] += MEASURES[unit](span)
    return max(abs(units[lane] / units.total() - share) for lane, share in mix.items())


@pytest.mark.parametrize("unit", MEASURES)
def test_shares_are_exact_from_a_million_tokens_and_close_in_every_shard(packing, unit):
    rng, mix = random.Random(0), {"short": 0.55, "long": 0.3, "wiki": 0.14, "rare": 0.01}
    packing.jsonl("short.jsonl", [packing.chat(rng.randint(30, 400), n) for n in range(3500)])
    packing.jsonl("long.jsonl", [packing.chat(rng.randint(700, 2400), n) for n in range(600)])
    packing.jsonl("wiki.jsonl", texts(300, words=800))
    packing.jsonl("rare.jsonl", [packing.chat(rng.randint(100, 900), n) for n in range(100)])
    outcome = packing.pack(mix, seq_len=2049, rows=500, rows_per_shard=125, unit=unit, long="cut")
    spans = packing.spans()
    assert sum(len(span.ids) for span in spans) > 1_000_000
    assert worst_error(spans, unit, mix) <= 0.001
    assert all(worst_error([s for s in spans if s.shard == n], unit, mix) <= 0.01 for n in range(4))
    assert packing.json()["shares"] == pytest.approx(mix, abs=0.001)
    assert not outcome.verdict.select()


def test_the_seed_decides_the_order_and_nothing_else_does(new_packing):
    builds = []
    for seed, workers in [(1, 1), (1, 2), (2, 1)]:
        packing = new_packing()
        packing.jsonl("a.jsonl", [f"{n:04}" for n in range(1000)])
        sets = {"sft": {"layout": "packed", "seq_len": 50, "rows_per_shard": 40, "mix": {"a": 1}}}
        packing.recipe({"a": {"path": "a.jsonl", "piece_bytes": 2000}}, seed=seed, sets=sets)
        packing.build(workers=workers)
        found = packing.texts("a")
        assert found != sorted(found) == [f"{n:04}$" for n in range(1000)]
        builds.append((snapshot(packing.out), found))
    assert builds[0] == builds[1]
    assert builds[0][1] != builds[2][1]


def test_a_source_is_read_only_as_far_as_its_share_needs(packing):
    packing.jsonl("a.jsonl", texts(20_000))
    outcome = packing.pack({"a": 1}, source={"piece_bytes": 8192}, seq_len=128, rows=100, val_documents=5)
    (position,) = packing.json("state.json")["readers"]["a"]
    assert position["pieces"] > 100
    assert position["pieces_read"] == outcome.tokenized <= 8
    assert packing.json()["epochs"]["a"] == pytest.approx(packing.json()["documents"] / 20_000, rel=0.1)
    assert max(int(text.split()[1][:-1]) for text in packing.texts("a")) > 5000


def test_a_source_that_runs_out_is_named_with_the_rows_that_fit(packing):
    packing.jsonl("big.jsonl", chats(600))
    packing.jsonl("small.jsonl", chats(50, "few"))
    keys = {"mix": {"big": 0.7, "small": 0.3}, "seq_len": 400, "rows_per_shard": 16}
    with pytest.raises(ShardmillError, match=r"`small` runs out.* 50 documents.*`max_epochs` is 1") as error:
        packing.pack(rows=100, **keys)
    fits = int(re.search(r"`rows: (\d+)` would fit", str(error.value))[1])
    packing.pack(rows=fits, **keys)
    with pytest.raises(ShardmillError, match="runs out"):
        packing.pack(rows=fits + 1, **keys)
    packing.pack(**keys)
    assert packing.json()["rows"] == fits
    assert packing.json()["counts"]["small"]["documents"] == 50


def test_nothing_repeats_until_its_epoch_is_over(packing):
    packing.jsonl("a.jsonl", texts(40))
    packing.jsonl("b.jsonl", chats(300))
    packing.pack({"a": 0.3, "b": 0.7}, seq_len=256, rows=70, rows_per_shard=5, max_epochs=3, dedup="exact")
    spans, seen = packing.spans(), Counter()
    for shard in range(14):
        seen.update(span.record for span in spans if span.lane == "a" and span.shard == shard)
        assert max(seen.values()) - (min(seen.values()) if len(seen) == 40 else 0) <= 1
    assert 80 < seen.total() <= 120
    assert packing.account("a")["repeated"] == seen.total() - 40
    assert packing.json()["epochs"]["a"] == seen.total() / 40
    state = packing.json("state.json")
    assert (state["epochs"]["a"]["epoch"], state["epochs"]["a"]["documents_in_epoch"]) == (
        2,
        seen.total() - 80,
    )
    assert f"| {seen.total() / 40:.2f} |" in (packing.out / "README.md").read_text()


def test_an_absent_optional_lane_leaves_its_share_to_the_others(packing):
    packing.jsonl("a.jsonl", texts(300, "a"))
    packing.jsonl("b.jsonl", texts(300, "b"))
    sets = {"sft": {"layout": "packed", "seq_len": 128, "rows": 80, "mix": {"a": 0.6, "b": 0.2, "c": 0.2}}}
    packing.recipe({"a": "a.jsonl", "b": "b.jsonl", "c": {"path": "c.jsonl", "optional": True}}, sets=sets)
    packing.build()
    assert worst_error(packing.spans(), "tokens", {"a": 0.75, "b": 0.25}) < 0.005


def test_effort_counts_conversations_by_their_reasoning(packing):
    records = [packing.chat(30, n) for n in range(4)]
    for record, length in zip(records[1:], [10, 20, 1500], strict=True):
        record["messages"][1]["reasoning_content"] = "r" * length
    packing.jsonl("a.jsonl", records)
    sets = {
        "sft": {
            "layout": "packed",
            "seq_len": 2049,
            "effort": {"none": 0, "low": 1, "medium": 1000, "high": 4000},
        }
    }
    packing.recipe({"a": "a.jsonl"}, lanes={"a": {"unsupported": "inline"}}, sets=sets)
    packing.build()
    assert packing.json()["effort"] == {"a": {"none": 1, "low": 2, "medium": 1, "high": 0}}


def test_a_rehearsal_shrinks_the_rows(packing, monkeypatch):
    sets = {"sft": {"layout": "packed", "seq_len": 128, "rows": 5000, "val_documents": 300, "mix": {"a": 1}}}
    monkeypatch.setenv("SHARDMILL_SCALE", "0.01")
    spec = load_recipe(packing.recipe({"a": "a.jsonl"}, sets=sets)).sets["sft"]
    assert (spec.rows, spec.rows_per_shard, spec.val_documents, spec.seq_len) == (50, 82, 3, 128)


LANE = st.tuples(st.booleans(), st.integers(1, 20), st.integers(1, 60), st.integers(25, 300))


@settings(max_examples=20)
@given(
    lanes=st.lists(LANE, min_size=1, max_size=4),
    unit=st.sampled_from(list(MEASURES)),
    rows_per_shard=st.integers(2, 30),
    max_epochs=st.integers(1, 3),
    part=st.floats(0, 1),
)
def test_any_mix_passes_its_checks_and_fewer_rows_keep_full_shards(
    new_packing, lanes, unit, rows_per_shard, max_epochs, part
):
    packing, rng, total = new_packing(), random.Random(0), sum(lane[1] for lane in lanes)
    for number, (is_chat, _, count, longest) in enumerate(lanes):
        sizes = [25, *(rng.randint(25, longest) for _ in range(count))]
        packing.jsonl(f"s{number}.jsonl", [packing.chat(n) if is_chat else "t" * n for n in sizes])
    keys = {"seq_len": 100, "unit": unit, "rows_per_shard": rows_per_shard, "max_epochs": max_epochs}
    keys |= {
        "mix": {f"s{n}": lane[1] / total for n, lane in enumerate(lanes)},
        "source": {"piece_bytes": 1024},
        "long": "cut",
    }
    packing.pack(**keys)
    before, rows = packing.files(), max(1, round(part * packing.json()["rows"]))
    assert max(Counter(s.record for s in packing.spans() if not s.flags & CONTINUED).values()) <= max_epochs
    packing.pack(rows=rows, **keys)
    assert packing.files()[: rows // rows_per_shard] == before[: rows // rows_per_shard]
