import random
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.base.errors import ShardmillError
from shardmill.layouts.packed.bins import count_rows, pack
from shardmill.shard_formats.spans import UNFINISHED
from tests.support import EOS, IM_END, IM_START, chats, texts


def test_plain_numpy_reads_exactly_ids_and_mask(packing):
    packing.jsonl("a.jsonl", [packing.chat(24, reply=2)])
    packing.pack({"a": 1}, seq_len=26)
    with np.load(packing.out / "shard-00000.npz", allow_pickle=False) as shard:
        assert shard.files == ["ids", "mask"]
        assert (shard["ids"].dtype, shard["mask"].dtype) == (np.int32, np.uint8)
        prompt = [IM_START, *b"user\nq", IM_END, 10, IM_START, *b"assistant\n"]
        assert shard["ids"].tolist() == [[*prompt, *b"aa", IM_END, 10, EOS, EOS]]
        assert shard["mask"].tolist() == [[0] * 20 + [1, 1, 1, 0, 0, 0]]
    with zipfile.ZipFile(packing.out / "shard-00000.npz") as archive:
        assert archive.testzip() is None
        assert {(m.compress_type, m.date_time[0]) for m in archive.infolist()} == {
            (zipfile.ZIP_DEFLATED, 1980)
        }
    assert [path.name for path in packing.out.rglob("shard-*.npz")] == ["shard-00000.npz"]


@pytest.mark.parametrize("rows", [{}, {"rows": 25}, {"rows_per_shard": 25}, {"rows_per_shard": 4}])
def test_100_conversations_of_500_tokens_make_25_rows(packing, rows):
    packing.jsonl("a.jsonl", [packing.chat(500, n) for n in range(100)])
    packing.pack({"a": 1}, seq_len=2049, **rows)
    meta = packing.json()
    assert (meta["rows"], meta["documents"], meta["tokens"]) == (25, 100, 50_000)


def test_a_prompt_longer_than_a_row_is_dropped_and_counted(packing):
    packing.jsonl("a.jsonl", [packing.chat(43, reply=2), packing.chat(24, reply=2)])
    packing.pack({"a": 1}, seq_len=32, long="cut")
    assert packing.account("a")["dropped"] == {"longer_than_row": 1}
    assert [sum(span.mask) for span in packing.spans()] == [3]


def test_a_lane_with_nothing_that_fits_is_refused(packing):
    packing.jsonl("a.jsonl", [packing.chat(43, reply=2)])
    with pytest.raises(
        ShardmillError, match=r"`a` has no document .* rows of 16. Dropped: 1 longer than row"
    ):
        packing.pack({"a": 1}, seq_len=16, long="cut")


@pytest.mark.parametrize(("seq_len", "kept"), [(89, 89), (88, 59), (59, 59), (58, 29), (29, 29)])
def test_a_long_conversation_is_cut_after_its_last_whole_reply(packing, seq_len, kept):
    packing.jsonl("a.jsonl", [{"messages": packing.chat(30)["messages"] * 3}])
    packing.pack({"a": 1}, seq_len=seq_len, long="cut")
    (span,) = packing.spans()
    assert (len(span.ids), span.ids[-1], span.mask[-1], span.flags) == (kept, IM_END, 1, UNFINISHED)
    assert packing.account("a")["cut"] == {"longer_than_row": 90 - kept}


def test_texts_of_4_2_3_and_1_tokens_in_rows_of_3(packing):
    packing.jsonl("a.jsonl", ["abcd", "ef", "ghi", "j"])
    sets = {"sft": {"layout": "packed", "seq_len": 3, "mix": {"a": 1}}}
    packing.recipe({"a": "a.jsonl"}, lanes={"a": {"eos": False}}, sets=sets)
    packing.build()
    assert sorted(packing.texts("a")) == ["abcd", "ef", "ghi"]
    assert packing.account("a")["dropped"] == {"single_token": 1}
    assert all(span.mask == [0] + [1] * (len(span.ids) - 1) for span in packing.spans())


def test_a_literal_eos_does_not_end_a_document(packing):
    packing.jsonl("a.jsonl", ["one <|endoftext|> two"])
    packing.pack({"a": 1}, seq_len=64)
    assert packing.texts("a") == ["one <|endoftext|> two$"]


@pytest.mark.parametrize("unit", ["tokens", "trained_tokens", "documents"])
def test_a_document_larger_than_a_shard(packing, unit):
    (text,) = texts(1, words=1)
    packing.jsonl("a.jsonl", [text := (text * 99)[:639]])
    packing.pack({"a": 1}, seq_len=32, rows_per_shard=4, unit=unit)
    assert packing.texts("a") == [text + "$"]
    assert len(packing.files()) == 5
    packing.pack({"a": 1}, seq_len=32, rows_per_shard=4, rows=6, unit=unit)
    assert packing.texts("a") == [text[:192]]
    assert packing.account("a")["cut"] == {"end_of_set": 448}


def test_only_long_texts_are_split_and_they_join_up_again(packing):
    packing.jsonl("a.jsonl", written := texts(400, words=150))
    packing.pack({"a": 1}, seq_len=256, rows_per_shard=300)
    assert sorted(packing.texts("a")) == sorted(text + "$" for text in written)
    assert sum(span.flags == 0 for span in packing.spans()) == sum(len(text) < 256 for text in written)


@pytest.mark.parametrize(
    ("kind", "low", "high"), [("chat", 25, 400), ("chat", 75, 225), ("chat", 28, 34), ("text", 250, 2000)]
)
def test_1000_rows_are_99_percent_full(packing, kind, low, high):
    rng, make = random.Random(0), packing.chat if kind == "chat" else lambda tokens: "t" * tokens
    packing.jsonl("a.jsonl", [make(rng.randint(low, high)) for _ in range(1_150_000 // (low + high))])
    packing.pack({"a": 1}, seq_len=513, rows=1000)
    assert (np.load(packing.out / "shard-00000.npz")["ids"] != EOS).mean() >= 0.99


def test_a_set_that_cannot_be_tight_says_so(packing):
    packing.jsonl("a.jsonl", [packing.chat(40, n) for n in range(1000)])
    (warning,) = packing.pack({"a": 1}, seq_len=64).verdict.select()
    assert warning.is_note
    assert "37.5% padding" in warning.message


@settings(max_examples=200)
@given(st.integers(3, 300).flatmap(lambda w: st.tuples(st.just(w), st.lists(st.integers(1, w), max_size=80))))
def test_no_row_overflows_or_is_empty(case):
    width, lengths = case[0], np.array(case[1], np.int64)
    rows = pack(lengths, width)
    filled = np.bincount(rows, lengths, count_rows(rows))
    assert ((filled > 0) & (filled <= width)).all()
    assert np.count_nonzero(2 * filled <= width) <= 1 + len(filled) // 4


def test_the_padding_token_is_used_if_there_is_one(packing):
    packing.jsonl("a.jsonl", chats(1))
    sets = {"sft": {"layout": "packed", "seq_len": 300, "mix": {"a": 1}, "folder": "sft"}}
    packing.recipe({"a": "a.jsonl"}, tokenizer={"path": "tokenizer", "pad": "<|im_start|>"}, sets=sets)
    packing.build()
    assert np.load(packing.out / "sft" / "shard-00000.npz")["ids"][0, -1] == IM_START


def test_an_oversized_shard_is_refused(packing):
    with pytest.raises(ShardmillError, match="lower `rows_per_shard` to 4,096"):
        packing.pack({"a": 1}, seq_len=1 << 17)
