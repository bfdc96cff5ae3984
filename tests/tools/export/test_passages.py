"""A continuous text stays one text in an export, though the shards hold it as passages."""

import numpy as np
import pytest

from shardmill.tools.export import export_release, mixing, passages
from tests.reader.releases import text_tokens
from tests.support import EOS, texts
from tests.tools.export.test_export import read, read_llmc

BOOKS = [" ".join(texts(400, name)) + "." for name in ("first", "second")]
NOTES = texts(100, "note")
FLAT = {"layout": "flat", "shard_tokens": 5000}


def build(project, spec):
    (project.folder / "books").mkdir()
    for number, book in enumerate(BOOKS):
        (project.folder / f"books/{number}.txt").write_text(book)
    sources = {"books": {"path": "books", "separator": "none"}, "notes": project.jsonl("notes.jsonl", NOTES)}
    project.recipe(sources, sets={"main": spec})
    project.build()


def exported(project, to, **keys):
    done = export_release(project.out, target := project.folder / f"{to}{keys}", to, **keys)
    found = [ids for each in done.streams for ids, _ in read(to, target / "main/train", each.name)]
    assert len(found) == sum(each.sequences for each in done.streams)
    return found


@pytest.mark.parametrize("spec", [FLAT, {"layout": "rows", "seq_len": 2, "rows_per_shard": 2500}])
def test_a_text_is_one_sequence(project, spec):
    build(project, spec)
    for to in ("megatron", "nanotron", "parquet"):
        for mix in (False, True):
            # `rows` leaves out a lane's last token if it does not fill a row.
            found = sorted([token for token in ids if token != EOS] for ids in exported(project, to, mix=mix))
            assert found == sorted(list(text.encode()) for text in BOOKS + NOTES)
    export_release(project.out, project.folder / "llmc", "llmc")
    ids = np.concatenate([read_llmc(path) for path in sorted(project.folder.glob("llmc/main/*"))])
    parts = [bytes(part[1:].tolist()).decode() for part in np.split(ids, np.flatnonzero(ids == EOS))]
    assert sorted(filter(None, parts)) == sorted(BOOKS + NOTES)


def test_a_weight_takes_the_start_of_a_text(project):
    build(project, FLAT | {"mix": {"books": 0.9, "notes": 0.1}})
    found = [ids for ids in exported(project, "megatron", tokens=30_000) if len(ids) > 200]
    assert len(found) == 2 and 27_000 <= sum(map(len, found)) < 27_000 + 4096
    assert all(any(text_tokens(book)[: len(ids)] == ids for book in BOOKS) for ids in found)


def test_a_very_long_text_is_spread_out_in_order(project, monkeypatch):
    build(project, FLAT)
    for module in (mixing, passages):
        monkeypatch.setattr(module, "RUN_TOKENS", 5000)
    found = exported(project, "nanotron", seed=0)
    runs = [bytes(token for token in ids if token != EOS).decode() for ids in found if len(ids) > 200]
    assert len(runs) > 5 and ["".join(run for run in runs if run in book) for book in BOOKS] == BOOKS
    monkeypatch.setattr(mixing, "BUCKET_TOKENS", 300)
    assert exported(project, "megatron", seed=0) == found


def test_runs_with_nothing_between_them_are_one_sequence(project, monkeypatch):
    (project.folder / "book.txt").write_text(BOOKS[0])
    project.recipe({"book": {"path": "book.txt", "separator": "none"}})
    project.build()
    for module in (mixing, passages):
        monkeypatch.setattr(module, "RUN_TOKENS", 3000)
    monkeypatch.setattr(mixing, "BUCKET_TOKENS", 4000)
    book = text_tokens(BOOKS[0])
    for to in ("megatron", "nanotron", "parquet"):
        assert exported(project, to, tokens=2 * len(book)) == [book, book]
