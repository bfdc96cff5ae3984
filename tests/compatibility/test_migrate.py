"""What a migration decides, where the released fixtures do not show it."""

import gzip
import json

import pytest

from shardmill import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.release.index import Index
from tests.support import texts


def parsed(lock):
    return Lock.parse(json.dumps(lock).encode(), LOCK_FILE)


def file(number, batch=0, **keys):
    return {"id": number, "name": f"{number}.jsonl.gz", "batch": batch, "size": 9, **keys}


def test_a_set_of_format_1_gets_its_lanes_and_old_decisions_as_data():
    pinned = {"shards": {"b/0/0": 0, "a/0/0": 1, "a/0/1": 2, "a/1/0": 3}, "validation": {"a": ["2:0:7:0f"]}}
    sources = {"b": [file(0)], "pages": [file(1), file(2, batch=1)]}
    found = parsed({"format": 1, "sources": sources, "sets": {"main": pinned}}).sets["main"]
    assert {name: lane.sources for name, lane in found.lanes.items()} == {"a": ("pages",), "b": ("b",)}
    assert (found.corpora, found.standalone) == (("b/0", "a/0", "a/1"), ("a/1", "b/1"))
    assert (found.validation, found.validation_rules) == ({"a": ("2:0:7:0:0f",)}, {"a": "pinned"})


def test_format_2_passes_on_what_it_kept_of_format_1():
    table = file(5, batch=1, unit="row", pieces=[[0, 0, 3, "ab"]])
    files = [*map(file, range(5)), table, table | {"id": 6, "batch": 2, "rules": 2}]
    sets = {"main": {"lanes": {"a": {"sources": ["a"]}}, "old_batches": 2}}
    lock = parsed({"format": 2, "sources": {"a": files}, "sets": sets})
    assert [(pin.spread, pin.all_columns) for pin in lock.sources["a"][4:]] == [
        (False, False),
        (True, True),
        (True, False),
    ]
    assert lock.sets["main"].standalone == ("a/1",)
    assert lock.format == 3 and parsed(json.loads(lock.to_json())) == lock


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("model", [Lock, Index])
@pytest.mark.parametrize("keys", [{"sets": 3}, {"sets": {"a": []}}, {"sources": {"a": [{}]}, "doubts": [1]}])
def test_a_damaged_file_of_an_earlier_format_is_named(version, model, keys):
    with pytest.raises(ShardmillError, match="the file is damaged"):
        model.parse(json.dumps({"format": version, **keys}).encode(), "the file")


@pytest.mark.usefixtures("in_process")
def test_a_cap_takes_the_first_compressed_files_under_a_lock_of_format_1(project):
    """Today's order begins with a piece of each file. Format 1 took all of four files first."""

    def files_taken():
        project.build(allow_shrink=True)
        return sum(bool(pin.pieces) for pin in Lock.read(project.out / LOCK_FILE).sources["a"])

    (project.folder / "a").mkdir()
    for number in range(8):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts(400, f"file{number}"))
        (project.folder / f"a/{number}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    project.recipe({"a": {"path": "a", "piece_bytes": 4096}}, lanes={"a": {"max_tokens": 30_000}})
    assert files_taken() == 8
    lock = json.loads((project.out / LOCK_FILE).read_text())
    (project.out / LOCK_FILE).write_text(json.dumps(lock | {"format": 1}))
    assert files_taken() <= 4
