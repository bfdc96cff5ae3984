import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.base.errors import ShardmillError
from shardmill.layouts.rows.placement import RowGrid
from shardmill.recipe.sets import RowsSpec
from shardmill.shard_formats.spans import CONTINUED, HEADLESS, SPAN, UNFINISHED
from tests.support import EOS, Project, byte_tokenizer, chats, hub_folder, snapshot, texts


def rows_recipe(project, sources, recipe=None, **keys):
    spec = {"layout": "rows", "lanes": list(sources), "seq_len": 16, "rows_per_shard": 40, **keys}
    project.recipe(sources, sets={"main": spec}, **(recipe or {}))


def load(project, pattern="train_*.npy"):
    return [np.load(file, mmap_mode="r") for file in sorted(project.out.glob(pattern))]


def shards(project):
    return {name: data for name, data in snapshot(project.out).items() if name.endswith((".npy", ".spans"))}


def stream(documents):
    return [token for text in documents for token in [*text.encode(), EOS]]


def account(outcome, lane):
    return outcome.index.sets["main"].lanes[lane].account


def test_documents_run_across_rows_and_the_partial_row_is_counted(project):
    project.jsonl("a.jsonl", ["aaaa", "bb", "ccc", "d"])
    rows_recipe(project, {"a": "a.jsonl"}, {"lanes": {"a": {"eos": False}}}, seq_len=3, rows_per_shard=2)
    books = account(project.build(), "a")
    assert [[bytes(row.tolist()) for row in rows] for rows in load(project)] == [[b"aaa", b"abb"], [b"ccc"]]
    assert {rows.dtype.str for rows in load(project)} == {"<u2"}
    assert (books.tokens, books.written, books.cut) == (10, 9, {"partial_row": 1})
    assert (books.documents, books.dropped) == (3, {"partial_row": 1})


@pytest.mark.usefixtures("in_process")
@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(1, 30), min_size=6, max_size=25),
    width=st.integers(2, 9),
    rows_per_shard=st.integers(2, 12),
    short_rows=st.sampled_from([0, 0.4, 1]),
)
def test_every_token_is_in_its_place_or_counted(tmp_path_factory, lengths, width, rows_per_shard, short_rows):
    project = Project(tmp_path_factory.mktemp("rows"))
    documents = [chr(48 + at) * length for at, length in enumerate(lengths)]
    source = {"path": project.jsonl("a.jsonl", documents[:5]), "piece_bytes": 256}
    keys = {"seq_len": width, "rows_per_shard": rows_per_shard, "short_rows": short_rows, "dedup": "exact"}
    rows_recipe(project, {"a": source}, **keys)
    project.build()
    project.jsonl("a.jsonl", documents[5:], mode="a")
    outcome, whole = project.build(), np.array(stream(documents))
    owner = np.repeat(np.arange(len(lengths)), np.array(lengths) + 1)
    ids, covered, offset, met = np.concatenate(load(project)).ravel(), np.zeros(len(whole), bool), 0, set()
    for shard in outcome.index.sets["main"].shards:
        for span in np.fromfile(project.out / shard.files["documents"], SPAN):
            start = offset + int(span["start"])
            stop = start + int(span["length"])
            (document,) = set(owner[start:stop])
            covered[start:stop] = True
            assert bool(span["flags"] & CONTINUED) == (document in met)
            assert bool(span["flags"] & UNFINISHED) == (whole[stop - 1] != EOS)
            assert bool(span["flags"] & HEADLESS) == (document not in met and document in owner[:start])
            met.add(document)
        offset += shard.slots
    assert len(ids) == len(whole) // width * width
    assert np.array_equal(ids, np.where(covered, whole, EOS)[: len(ids)])
    books = account(outcome, "a")
    assert (books.tokens, books.written, books.documents) == (len(whole), covered.sum(), len(met))
    assert books.cut.get("partial_row", 0) == len(whole) % width
    assert set(books.dropped) <= {"short_row", "partial_row"}


def test_a_document_larger_than_a_shard_makes_no_empty_shard(project):
    rows_recipe(project, {"a": project.jsonl("a.jsonl", ["x" * 99])}, seq_len=8, rows_per_shard=4)
    assert account(project.build(), "a").documents == 1
    assert [len(rows) for rows in load(project)] == [4, 4, 4]


def test_short_rows_are_uniform_and_depend_only_on_seed_and_position():
    def lengths(rows=200_000, seed=1, index=0):
        return RowGrid(rows, 8, 0, False, 0.1, seed, index).row_lengths()

    assert np.bincount(lengths()) / 200_000 == pytest.approx([0, *[0.1 / 7] * 7, 0.9], rel=0.07)
    assert np.array_equal(lengths(500), lengths()[:500])
    assert not np.array_equal(lengths(500), lengths(500, seed=2))
    assert not np.array_equal(lengths(500), lengths(500, index=1))


def test_validation_is_the_first_lanes_last_documents_packed_apart(project):
    sources = {name: project.jsonl(f"{name}.jsonl", texts(60, name)) for name in "ab"}
    rows_recipe(project, sources, val_documents=20, val_from="tail", short_rows=0.5)
    outcome = project.build()
    held = np.concatenate(load(project, "val_*.npy")).ravel().tolist()
    wanted = stream(texts(60, "a")[-20:])
    assert held == wanted[: len(wanted) // 16 * 16]
    assert [s.index for s in outcome.index.sets["main"].shards if s.split == "validation"] == [-1, -2]


def test_added_data_starts_at_the_next_index_and_changes_no_earlier_file(project):
    keys = {"val_documents": 10, "short_rows": 0.2}
    project.jsonl("a/1.jsonl", texts(60, "a"))
    rows_recipe(project, {"a": "a"}, **keys)
    project.build()
    for lane, file in [("b", "b.jsonl"), ("a", "a/0.jsonl"), ("a", "a/1.jsonl")]:
        before, count = shards(project), len(load(project))
        project.jsonl(file, texts(50, f"new {file}"), mode="a")
        rows_recipe(project, {"b": "b.jsonl", "a": "a"}, **keys)
        added = [s for s in project.build().index.sets["main"].shards if s.files["ids"] not in before]
        assert before.items() < shards(project).items()
        assert [(s.index, s.lanes) for s in added] == [(count + at, (lane,)) for at in range(len(added))]
        assert b"new " in bytes(load(project)[count][:3].astype("u1"))


@pytest.mark.usefixtures("in_process")
def test_a_lanes_leftover_opens_its_next_shard(project):
    rows_recipe(project, {"a": "a.jsonl"}, seq_len=64, rows_per_shard=2)
    documents, before = [], {}
    for count in (7, 1, 1, 9, 1, 5):  # some additions fill no row, and some fill several shards
        documents += (added := texts(count, f"after {len(documents)}", 3))
        project.jsonl("a.jsonl", added, mode="a")
        books, whole = account(project.build(), "a"), stream(documents)
        assert np.concatenate(load(project)).ravel().tolist() == whole[: len(whole) // 64 * 64]
        assert books.cut == {"partial_row": len(whole) % 64}
        assert before.items() <= (before := shards(project)).items()


def test_shards_of_a_format_1_lock_lose_their_leftovers_until_the_next_refresh(project):
    rows_recipe(project, {"a": "a.jsonl"})
    for letter in "ab":
        project.jsonl("a.jsonl", [letter * 19], mode="a")
        project.build()
    lock = json.loads((project.out / "shardmill.lock").read_text()) | {"format": 1}
    del lock["sets"]["main"]["lanes"], lock["sets"]["main"]["corpora"]
    (project.out / "shardmill.lock").write_text(json.dumps(lock))
    project.jsonl("a.jsonl", ["c" * 19], mode="a")
    project.build()
    rows = [bytes(rows[0].astype("u1")) for rows in load(project)]
    assert rows == [b"a" * 16, b"b" * 16, b"bbb\0" + b"c" * 12]


def test_a_files_own_lines_appended_to_it_are_kept(project):
    lanes = {"a": {"source": "s"}, "again": {"source": "s"}}
    rows_recipe(project, {"s": "s.jsonl"}, {"lanes": lanes}, lanes=list(lanes))
    for times in (1, 2, 3):
        project.jsonl("s.jsonl", ["x" * 15, "y" * 15], mode="a")
        outcome = project.build()
        assert (account(outcome, "a").documents, account(outcome, "a").dropped) == (2 * times, {})
        assert account(outcome, "again").dropped == {"already_in_set": 2 * times}


@pytest.mark.parametrize("way", ["again", "as a file", "as a source", "as a lane", "as the same source"])
def test_the_same_corpus_appended_twice_changes_nothing(project, way):
    sources = {"a": project.jsonl("a.jsonl", texts(60, "a"))}
    rows_recipe(project, sources, val_documents=10, short_rows=0.2)
    project.build()
    project.jsonl("b/1.jsonl", texts(80, "b"))
    sources["b"] = {"path": "b", "piece_bytes": 1024}
    rows_recipe(project, sources, val_documents=10, short_rows=0.2)
    project.build()
    before, lanes, listed = shards(project), {}, ["a", "b"]
    if way == "as a file":
        project.jsonl("b/0.jsonl", texts(80, "b"))
    elif way == "as the same source":
        lanes, listed = {"b": {"source": "b"}, "c": {"source": "b"}}, ["c", "a", "b"]
    elif way != "again":
        sources["c"] = {"path": project.jsonl("c.jsonl", texts(80, "b")), "piece_bytes": 1024}
        lanes, listed = (
            ({}, ["c", "a", "b"]) if way == "as a lane" else ({"b": {"source": ["c", "b"]}}, listed)
        )
    rows_recipe(project, sources, {"lanes": lanes}, lanes=listed, val_documents=10, short_rows=0.2)
    outcome = project.build()
    assert shards(project) == before
    repeats = sum(account(outcome, lane).dropped.get("already_in_set", 0) for lane in listed)
    assert repeats == (0 if way == "again" else 80)


def test_a_file_keeps_its_own_repeats_and_a_cap_hides_nothing_from_another_lane(project):
    source = {"path": project.jsonl("a.jsonl", ["same"] * 320), "piece_bytes": 256}
    rows_recipe(project, {"a": source})
    assert account(project.build(), "a").documents == 320
    lanes = {"few": {"source": "b", "max_tokens": 200}, "all": {"source": "b"}}
    rows_recipe(project, {"b": project.jsonl("b.jsonl", texts(50))}, {"lanes": lanes}, lanes=list(lanes))
    outcome = project.build()
    assert sum(account(outcome, lane).tokens for lane in lanes) == len(stream(texts(50)))


def test_workers_do_not_change_the_bytes(tmp_path):
    releases = []
    for workers in (1, 2):
        project = Project(tmp_path / str(workers))
        source = {"path": project.jsonl("a.jsonl", texts(200)), "piece_bytes": 1024}
        rows_recipe(project, {"a": source}, val_documents=10, short_rows=0.1)
        project.build(workers=workers)
        releases.append(snapshot(project.out))
    assert releases[0] == releases[1]


@pytest.mark.parametrize("highest", [65_535, 65_536])
def test_ids_must_fit_uint16(project, highest):
    file = byte_tokenizer(project.folder / "tokenizer") / "tokenizer.json"
    model = json.loads(file.read_text())
    model["model"]["vocab"] |= {token["content"]: token["id"] for token in model["added_tokens"]}
    model["model"]["vocab"] |= {f"t{at}": at for at in range(259, highest + 1)}
    file.write_text(json.dumps(model))
    tokenizer = {"path": "tokenizer", "vocab_size": 70_000} if highest == 65_535 else "tokenizer"
    rows_recipe(project, {"a": project.jsonl("a.jsonl", texts(9))}, {"tokenizer": tokenizer})
    if highest == 65_535:
        assert project.build().changed
        return
    with pytest.raises(ShardmillError, match="highest is 65,536"):
        project.build()
    assert not list(project.folder.glob(".shardmill/*/pieces/*/*"))


@pytest.mark.parametrize(
    ("records", "keys", "message"),
    [
        (chats(9), {}, "`a` holds conversations"),
        (texts(9), {"val_documents": 10}, "which has 9"),
        (texts(9), {"val_documents": 9}, "no lane fills one training row"),
        (texts(50), {"val_documents": 1, "seq_len": 200}, "do not fill one row"),
        (texts(9), {"lanes": ["a", "a"]}, "lists `a` twice"),
        (texts(9), {"rows_per_shard": 10**9}, "lower `rows_per_shard`"),
    ],
)
def test_refusals(project, records, keys, message):
    rows_recipe(project, {"a": project.jsonl("a.jsonl", records)}, **keys)
    with pytest.raises(ShardmillError, match=message):
        project.build()


def test_a_rehearsal_keeps_enough_validation_for_a_row():
    spec = RowsSpec(layout="rows", lanes="a", seq_len=512, val_documents=5000).scaled(0.001)
    assert (spec.seq_len, spec.rows_per_shard, spec.val_documents) == (512, 20, 256)


def test_short_rows_with_a_real_tokenizer_whose_pad_is_eos(project):
    sources, recipe = {"a": project.jsonl("a.jsonl", texts(300))}, {"tokenizer": str(hub_folder())}
    rows_recipe(project, sources, recipe, short_rows=0.2, val_documents=10)
    outcome = project.build()
    assert outcome.index.tokenizer.special["pad"] == outcome.index.tokenizer.special["eos"]
    assert account(outcome, "a").cut["short_row"] > 100


@pytest.mark.parametrize("rows_per_shard", [40, 2])
def test_the_card_lists_files_corpus_and_tokens_and_its_example_runs(
    project, rows_per_shard, monkeypatch, capsys
):
    sources = {name: project.jsonl(f"{name}.jsonl", ["x" * 14 + name] * 70) for name in "ab"}
    rows_recipe(project, sources, rows_per_shard=rows_per_shard, folder="rows")
    project.build()
    card = (project.out / "README.md").read_text()
    listed = {
        40: "rows/train_0003.npy | b | 30 | 480",
        2: "rows/train_0035.npy to rows/train_0069.npy | b | 70 | 1,120",
    }
    assert f"| {listed[rows_per_shard]} |" in card
    monkeypatch.chdir(project.out)
    exec(card.split("```python")[1].split("```")[0])
    assert f"train_0000.npy ({rows_per_shard}, 16)" in capsys.readouterr().out
