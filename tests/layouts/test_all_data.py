"""A set with no `mix` takes every document, and long conversations lose nothing unasked."""

import json
import random
from collections import Counter

import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.shard_formats.spans import SPAN
from tests.layouts.packed.conftest import Packing
from tests.support import EOS, IM_END, texts

PACKED = {"layout": "packed", "seq_len": 128, "rows_per_shard": 16}


@pytest.fixture
def packing(tmp_path):
    return Packing(tmp_path)


def trained(packing, lane):
    return Counter(text.removesuffix("$") for text in packing.texts(lane))


@pytest.mark.parametrize("seed", range(4))
def test_packed_takes_every_document_through_appends_and_filters(packing, seed):
    rng = random.Random(seed)
    data = {name: texts(rng.choice([1, 30, 200]), name, rng.choice([3, 12, 60])) for name in "abc"}
    sources = {
        name: {"path": packing.jsonl(f"{name}.jsonl", own), "piece_bytes": 1024} for name, own in data.items()
    }
    lanes = {"b": {"repeat": 3}}

    def check():
        packing.recipe(sources, lanes=lanes, seed=seed, sets={"sft": PACKED})
        packing.build()
        for name, own in data.items():
            assert trained(packing, name) == Counter(own * (3 if name == "b" else 1))

    check()
    full = packing.files()[:-1]
    data["a"] += (more := texts(150, "more"))
    packing.jsonl("a.jsonl", more, "a")
    check()
    assert packing.files()[: len(full)] == full
    lanes["a"] = {"filters": [{"length": {"min_chars": 40}}]}
    data["a"] = [text for text in data["a"] if len(text) >= 40]
    check()


def test_a_small_lane_is_spread_over_the_shards(packing):
    sources = {"a": packing.jsonl("a.jsonl", texts(900)), "b": packing.jsonl("b.jsonl", texts(90, "b"))}
    packing.recipe(sources, sets={"sft": PACKED})
    packing.build()
    shards = Counter(span.shard for span in packing.spans() if span.lane == "b")
    assert len(shards) >= len(packing.files()) - 1 > 15
    assert max(shards.values()) <= 8


def test_flat_weights_follow_the_sizes_and_rows_repeat(project):
    sources = {"a": project.jsonl("a.jsonl", ["a" * 9] * 30), "b": project.jsonl("b.jsonl", ["b" * 9] * 10)}
    sets = {"flat": {"layout": "flat"}, "rows": {"layout": "rows", "folder": "r", "seq_len": 10}}
    project.recipe(sources, lanes={"b": {"repeat": 2}}, sets=sets)
    for weights, rows in [({"a": 0.6, "b": 0.4}, 30), ({"a": 0.8, "b": 0.2}, 80)]:
        project.build()
        assert json.loads((project.out / "manifest.json").read_text())["weights"] == weights
        firsts = np.concatenate([np.load(path)[:, 0] for path in project.out.glob("r/train_*.npy")])
        assert Counter(map(chr, firsts)) == {"a": rows, "b": 20}
        project.jsonl("a.jsonl", ["a" * 9] * 50, "a")


def test_a_mix_says_how_much_it_leaves_out(packing):
    packing.jsonl("a.jsonl", ["a" * 31] * 400), packing.jsonl("b.jsonl", ["b" * 31] * 100)
    assert "leaves out 75% of `a`" in str(packing.pack({"a": 0.5, "b": 0.5}, seq_len=128).index.notes)


@pytest.mark.parametrize(
    ("lanes", "keys", "message"),
    [
        ({"a": {"repeat": 2}}, {"mix": {"a": 1}}, "`lanes.a.repeat` is for a set with no `mix`"),
        ({}, {"rows": 4}, "no use for `rows`"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(packing, lanes, keys, message):
    packing.recipe({"a": packing.jsonl("a.jsonl", texts(9))}, lanes=lanes, sets={"sft": PACKED | keys})
    with pytest.raises(ShardmillError, match=message):
        packing.build()


def long_conversations(project):
    """Ten of eight exchanges, of which three fit 128 tokens. Returns the replies."""
    replies = [[f"reply {chat}-{turn}" for turn in range(8)] for chat in range(10)]
    turns = [
        [
            m
            for reply in own
            for m in ({"role": "user", "content": reply.upper()}, {"role": "assistant", "content": reply})
        ]
        for own in replies
    ]
    project.jsonl("a.jsonl", [{"messages": own} for own in turns])
    return replies


def replies_in_sight(packing, layout):
    """The trained replies of each document, as far as a row or a window of 128 tokens shows it."""
    if layout == "packed":
        documents = [(span.ids, span.mask) for span in packing.spans()]
    else:
        ids, mask = packing.ids("a"), np.fromfile(packing.out / "a.mask.u8", "u1")
        spans = np.fromfile(packing.out / "documents/a.spans", SPAN)[["start", "length"]].tolist()
        documents = [(ids[at : at + min(size, 128)].tolist(), mask[at : at + size]) for at, size in spans]
    texts = (
        "".join("|" if i == IM_END else chr(i) for i, m in zip(*each, strict=False) if m)
        for each in documents
    )
    return sorted(reply for text in texts for reply in text.split("|")[:-1])


@pytest.mark.parametrize(("layout", "seq_len"), [("packed", 128), ("flat", 127)])
def test_long_conversations_stop_a_build_until_the_recipe_chooses(packing, layout, seq_len):
    replies = long_conversations(packing)
    packing.jsonl("a.jsonl", [packing.chat(40, n, reply=2) for n in range(4)], "a")

    def build(**keys):
        packing.recipe({"a": "a.jsonl"}, sets={"sft": {"layout": layout, "seq_len": seq_len, **keys}})
        return packing.build()

    with pytest.raises(ShardmillError, match=r"(?s)500 trained tokens.*long: split.*long: cut.*long: drop"):
        build()
    assert not packing.out.exists()
    for long, kept in [("split", 8), ("cut", 3), ("drop", 0)]:
        notes = str(build(long=long).index.notes)
        assert replies_in_sight(packing, layout) == sorted(
            ["aa"] * 4 + [*(r for own in replies for r in own[:kept])]
        )
        assert (f"{(8 - kept) * 100:,} trained tokens" in notes) == (kept < 8)


@pytest.mark.parametrize(("layout", "wide"), [("flat", "uint32"), ("packed", "int32")])
def test_uint16_holds_the_same_ids(packing, layout, wide):
    found = {}
    for dtype in (wide, "uint16"):
        sets = {"sft": {"layout": layout, "seq_len": 64, "dtype": dtype}}
        packing.recipe({"a": packing.jsonl("a.jsonl", texts(50))}, sets=sets)
        packing.build()
        if layout == "flat":
            found[dtype] = np.fromfile(packing.out / f"a.u{dtype[-2:]}", dtype)
        else:
            found[dtype] = np.load(packing.out / "shard-00000.npz")["ids"]
    assert found["uint16"].dtype == np.uint16
    assert np.array_equal(*found.values())
    assert EOS in found["uint16"]
