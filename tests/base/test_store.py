import random

import pytest

from shardmill.base.store import Store
from shardmill.tools.gc import collect
from tests.support import snapshot, texts


def store_of(project):
    return project.settings().workspace.store


def entries(project):
    return [name for name in snapshot(store_of(project).root) if not name.startswith("releases/")]


@pytest.fixture
def many(project):
    (project.folder / "data").mkdir()
    for number, text in enumerate(texts(120)):
        (project.folder / f"data/{number:03}.csv").write_text(f"text\n{text}\n")
    project.recipe({"s": "data"})
    return project


def test_small_files_share_store_files_and_are_reused_one_by_one(many):
    assert many.build(workers=2).tokenized == 120
    assert many.documents("s") == texts(120)
    assert len(entries(many)) < 15
    (many.folder / "data/007.csv").write_text("text\nedited\n")
    assert many.build().tokenized == 1
    assert many.documents("s") == [*texts(7), "edited", *texts(120)[8:]]


def test_gc_takes_from_a_pack_only_what_is_dead(many):
    many.build()
    for number in range(100, 120):
        (many.folder / f"data/{number}.csv").unlink()
    many.build(allow_shrink=True)
    found = collect(many.settings().workspace)
    assert (found.freed["pieces"].count, found.kept["pieces"].count, found.freed["blobs"].count) == (
        20,
        100,
        20,
    )
    assert not any(b"doc 110" in data for data in snapshot(store_of(many).root).values())
    assert sum(amount.count for amount in collect(many.settings().workspace).freed.values()) == 0
    assert many.build(recheck=True).tokenized == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_pack_is_made_again(many, seed):
    many.build()
    rng = random.Random(seed)
    for pack in (store_of(many).root / "packs").iterdir():
        data = bytearray(pack.read_bytes())
        for _ in range(10):
            data[rng.randrange(len(data) * (seed % 2) // 2, len(data))] ^= 1
        pack.write_bytes(data[: len(data) // 2] if seed == 2 else data)
    many.recipe({"s": "data"}, lanes={"s": {"max_tokens": 10**6}})
    many.build()
    assert sorted(many.documents("s")) == sorted(texts(120))


def test_a_pack_is_seen_by_its_writer_at_once_and_by_others_when_it_is_whole(tmp_path):
    store = Store(tmp_path)
    with store.packing(100) as packed:
        key = packed.put_blob(b"data")
        assert packed.blob(key) == b"data" and not store.has("blobs", key)
    assert store.blob(key) == b"data" and not store.path("blobs", key).exists()


def test_appends_grow_the_store_linearly(project):
    project.recipe({"s": project.jsonl("a.jsonl", texts(20))})
    counts = []
    for number in range(5):
        project.jsonl("a.jsonl", [f"line {number}"], "a")
        assert project.build().tokenized == 1
        counts.append(len(entries(project)))
    assert counts[4] - counts[3] == counts[2] - counts[1]
