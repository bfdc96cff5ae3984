import gzip
import random
import shutil

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.base.terminal import size_text
from shardmill.tools import plan as forecast
from tests.stand_in_hub.contents import jsonl, parquet
from tests.support import chats, snapshot, texts

WEB = {"path": "web", "piece_bytes": 1000}


def agrees(project, shardmill):
    """Plans, then builds, and compares the two."""
    before = snapshot(project.out), set(project.folder.glob(".shardmill/*/pieces/*/*"))
    plan = shardmill.json("plan", project.path)
    assert (snapshot(project.out), set(project.folder.glob(".shardmill/*/pieces/*/*"))) == before
    outcome = project.build()
    assert {name: (lane["new_pieces"], lane["reused_pieces"]) for name, lane in plan["lanes"].items()} == {
        name: (work.tokenized, work.reused) for name, work in outcome.work.items()
    }
    assert [change for change in plan["changes"] if not change.startswith("Recipe")] == outcome.changes
    return plan


def test_a_plan_knows_that_split_conversations_are_tokenized_for_each_row_length(project, shardmill):
    sources, fresh = {"talk": project.jsonl("talk.jsonl", chats(30))}, []
    for keys in ({}, {"long": "split"}, {"long": "split", "seq_len": 300}, {"long": "split"}):
        project.recipe(sources, sets={"sft": {"layout": "packed", "seq_len": 256, **keys}})
        fresh.append(agrees(project, shardmill)["lanes"]["talk"]["new_pieces"])
    assert fresh == [1, 1, 1, 0]


def test_a_plan_foretells_each_build_of_a_growing_source(project, shardmill):
    project.jsonl("web/a.jsonl", texts(100))
    project.recipe({"web": WEB, "talk": project.jsonl("talk.jsonl", chats(10))})
    first = agrees(project, shardmill)
    assert (first["exists"], first["kinds"]) == (False, {"web": "text", "talk": "chat"})
    assert first["lanes"]["web"]["read_bytes"] == (project.folder / "web/a.jsonl").stat().st_size
    assert "is up to date" in shardmill("plan", project.path)

    project.jsonl("web/a.jsonl", texts(5, "more"), "a")
    project.jsonl("web/b.jsonl", texts(5, "new"))
    grown = agrees(project, shardmill)
    assert (grown["lanes"]["web"]["new_pieces"], grown["lanes"]["talk"]["read_bytes"]) == (2, 0)
    assert grown["disks"][0]["needed"] >= len(project.ids("web")) * 4 * 0.9

    path = project.folder / "web/a.jsonl"
    path.write_text(path.read_text().replace("doc 50:", "dog 50:"))
    assert agrees(project, shardmill)["changes"] == ["Source `web`, changed: a.jsonl."]


def test_new_weights_reuse_everything_and_new_options_do_not(project, shardmill):
    project.jsonl("web/a.jsonl", texts(100))
    sources = {"web": WEB, "talk": project.jsonl("talk.jsonl", chats(10))}
    project.recipe(sources)
    project.build()
    sets = {"main": {"layout": "flat", "mix": {"web": 0.9, "talk": 0.1}}}
    project.recipe(sources, sets=sets)
    assert "Recipe, sets.main.mix.web: 0.5 -> 0.9." in agrees(project, shardmill)["changes"]
    project.recipe(sources, sets=sets, lanes={"web": {"eos": False}})
    assert agrees(project, shardmill)["lanes"]["web"]["reused_pieces"] == 0


@pytest.mark.parametrize(
    "keys",
    [
        {"lanes": {"web": {"max_tokens": 2000}}},
        {"sets": {"main": {"layout": "packed", "seq_len": 100, "rows": 20, "mix": {"web": 1}}}},
    ],
)
def test_a_limited_lane_is_read_in_part_and_says_that_it_is_an_estimate(project, shardmill, keys):
    project.jsonl("web/a.jsonl", texts(2000))
    project.recipe({"web": WEB}, **keys)
    lane = shardmill.json("plan", project.path)["lanes"]["web"]
    assert lane["estimated"]
    assert 0 < lane["read_bytes"] < lane["size"] / 5
    assert f"~{size_text(lane['read_bytes'])}" in shardmill("plan", project.path)
    project.build()
    project.path.write_text(project.path.read_text() + "description: new\n")
    assert agrees(project, shardmill)["lanes"]["web"]["new_pieces"] == 0


def test_a_large_compressed_file_is_not_opened(project, shardmill, monkeypatch):
    monkeypatch.setattr(forecast, "SMALL_FILE", 10)
    plain = project.folder / project.jsonl("web.jsonl", texts(100))
    (project.folder / "web.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    project.recipe({"web": "web.jsonl.gz"})
    plan = shardmill.json("plan", project.path)
    assert (plan["kinds"]["web"], plan["lanes"]["web"]["estimated"]) == (None, True)
    assert not list(project.folder.glob(".shardmill/*/blobs/*"))
    assert not (project.folder / "out").exists()


def test_a_short_disk_and_a_lane_that_does_not_fit_are_told_early(project, shardmill, monkeypatch):
    project.recipe({"talk": project.jsonl("talk.jsonl", chats(10))})
    usage = shutil.disk_usage(project.folder)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "100 B is free. That may not be enough." in shardmill("plan", project.path)
    project.recipe({"talk": "talk.jsonl"}, sets={"main": {"layout": "rows", "seq_len": 8, "lanes": ["talk"]}})
    with pytest.raises(ShardmillError, match="no loss mask"):
        shardmill("plan", project.path)


def test_upstream_files_are_not_downloaded(project, shardmill, upstream, monkeypatch):
    monkeypatch.setattr("shardmill.sources.hub.SMALL_BYTES", 0)
    documents = [random.Random(n).randbytes(500).hex() for n in range(6000)]
    files = {"a.jsonl": jsonl(documents), "b.jsonl.gz": gzip.compress(jsonl(documents), 1)}
    files |= {f"c{n}.parquet": parquet(documents[n:], rows_per_group=50) for n in range(3)}
    upstream.add("org/web", files)
    project.recipe(
        {name: {"path": f"hf://datasets/org/web/{name}*", "piece_bytes": 50_000} for name in "abc"}
    )
    lanes = shardmill.json("plan", project.path)["lanes"]
    assert upstream.bytes_served < min(map(len, files.values()))
    assert sum(lane["read_bytes"] for lane in lanes.values()) == pytest.approx(
        sum(map(len, files.values())), 0.01
    )
    assert [lane["estimated"] for lane in lanes.values()] == [False, True, True]
