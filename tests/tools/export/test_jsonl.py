import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.base.errors import ShardmillError
from tests.support import texts

pytestmark = pytest.mark.usefixtures("in_process")


def exported(project, name):
    return [json.loads(line) for line in (project.folder / "x" / name).read_bytes().splitlines()]


def export(shardmill, project, *flags):
    return shardmill("export", project.path, "x", "--to", "jsonl", *flags)


@pytest.mark.parametrize(
    "layout",
    [
        {"layout": "flat", "val_tokens": 300},
        {"layout": "packed", "seq_len": 256, "val_documents": 3},
    ],
)
def test_the_kept_records_come_whole_and_in_order_with_validation_apart(project, shardmill, layout):
    records = [
        {"id": at, "meta": {"Body": f"{text} a{at}@x.org ", "by": "b@x.org"}, "tags": [1, None]}
        for at, text in enumerate(texts(60))
    ]
    short = {"id": -1, "meta": {"Body": "x"}}
    project.jsonl("data/a.jsonl", [short, *records[:30], records[3]])
    project.jsonl("data/b.jsonl", records[40:])
    (project.folder / "mine.py").write_text("def clean(texts): return [text.strip() for text in texts]")
    lane = {
        "clean": "mine:clean",
        "redact": "email",
        "dedup": "exact",
        "filters": [{"length": {"min_chars": 5}}],
    }
    project.recipe({"s": {"path": "data", "field": "meta.body"}}, lanes={"s": lane}, sets={"main": layout})
    project.build()
    project.jsonl("data/a.jsonl", records[30:40], "a")
    project.build()
    export(shardmill, project)
    train, validation = exported(project, "main/train/s.jsonl"), exported(project, "main/validation/s.jsonl")
    wanted = [
        {
            "id": at,
            "meta": {"Body": f"{text} email@example.com", "by": "email@example.com"},
            "tags": [1, None],
        }
        for at, text in enumerate(texts(60))
    ]
    assert validation and train == [record for record in wanted if record not in validation]
    assert len(train + validation) == 60
    line = validation[0]["id"]
    where = f"a.jsonl:{line + 2}" if line < 30 else f"b.jsonl:{line - 39}"
    assert shardmill.json("why", project.path, where)["split"] == "validation"


def test_records_that_a_mixture_does_not_need_are_left_out(project, shardmill):
    project.jsonl("a.jsonl", texts(10, "a"))
    project.jsonl("b.jsonl", texts(100, "b"))
    sets = {"main": {"layout": "packed", "seq_len": 256, "mix": {"a": 0.5, "b": 0.5}}}
    project.recipe({"a": "a.jsonl", "b": "b.jsonl"}, sets=sets)
    documents = project.build().index.sets["main"].lanes["b"].account.documents
    export(shardmill, project)
    assert len(exported(project, "main/train/b.jsonl")) == documents < 20


def test_preference_pairs_tables_and_plain_text_keep_what_was_not_trained(project, shardmill):
    pair = {"prompt": "Who?", "chosen": "Ana.", "rejected": "Ask ana@x.org."}
    project.jsonl("p.jsonl", [pair])
    pq.write_table(
        pa.table({"text": ["Hello."], "n": [2**40], "tags": [["a"]], "vector": [[0.5] * 64]}),
        project.folder / "t.parquet",
    )
    (project.folder / "l.txt").write_text("One line.\nAnother line.\n")
    lanes = {"p": {"redact": "email"}, "l": {"withhold": "licence"}}
    sets = {
        "chat": {"layout": "flat", "mix": {"p": 1}, "folder": "chat"},
        "main": {"layout": "flat", "mix": {"t": 0.5, "l": 0.5}},
    }
    project.recipe({"p": "p.jsonl", "t": "t.parquet", "l": "l.txt"}, lanes=lanes, sets=sets)
    project.build()
    export(shardmill, project)
    assert exported(project, "chat/train/p.jsonl") == [pair | {"rejected": "Ask email@example.com."}]
    assert exported(project, "main/train/t.jsonl") == [
        {"text": "Hello.", "n": 2**40, "tags": ["a"], "vector": [0.5] * 64}
    ]
    assert not (project.folder / "x/main/train/l.jsonl").exists()
    assert "licence" not in (project.folder / "x/export.json").read_text()
    (project.folder / "x").rename(project.folder / "y")
    export(shardmill, project, "--include-withheld")
    assert exported(project, "main/train/l.jsonl") == [{"text": "One line."}, {"text": "Another line."}]


def test_what_has_changed_since_the_build_is_refused(project, shardmill):
    project.jsonl("a.jsonl", texts(5))
    project.recipe({"s": "a.jsonl"})
    with pytest.raises(ShardmillError, match="Build it first"):
        export(shardmill, project)
    project.build()
    with pytest.raises(ShardmillError, match="give it the recipe"):
        shardmill("export", project.out, "x", "--to", "jsonl")
    for changed in (texts(5, "dog"), texts(4)):
        project.jsonl("a.jsonl", changed)
        with pytest.raises(ShardmillError, match=r"a\.jsonl.*Restore it, or build again"):
            export(shardmill, project)
    project.jsonl("a.jsonl", texts(5))
    shardmill("remove", project.path, "a.jsonl:2")
    with pytest.raises(ShardmillError, match="may hold removed records"):
        export(shardmill, project)
    assert not (project.folder / "x").exists()
    project.build()
    export(shardmill, project)
    assert [record["text"] for record in exported(project, "main/train/s.jsonl")] == [
        texts(5)[0],
        *texts(5)[2:],
    ]
