import datetime
import decimal

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill import ShardmillError, api
from tests.support import chats, snapshot, texts


def test_every_container_gives_a_files_tokens_and_none_is_tokenized_twice(project, build):
    records = chats(30)
    build(project.jsonl("a.jsonl", records))
    ids, table = project.ids("s").tolist(), pa.Table.from_pylist(records)
    build(records)
    first = snapshot(project.out)
    assert project.ids("s").tolist() == ids
    dataset = datasets.Dataset.from_list(records[::-1]).select(range(29, -1, -1))
    for data in [
        pd.DataFrame(records, index=range(30, 0, -1)),
        table.to_pandas(),  # its cells are numpy arrays
        table.to_pandas(types_mapper=pd.ArrowDtype),
        table,
        table.to_batches()[0],
        dataset,
        dataset.with_format("pandas"),
        dataset.to_iterable_dataset(),
        iter(records),
    ]:
        release = build(data)
        assert (release.tokenized, release.changed, snapshot(project.out)) == (0, False, first), type(data)


def test_an_edit_is_seen_and_added_rows_join_the_end(project, build):
    frame = pd.DataFrame({"body": texts(200)})
    keys = {"field": "body", "piece_bytes": 1024}
    assert build({"data": frame, **keys}).tokenized > 5
    frame.loc[200] = "one more"
    grown = build({"data": frame, **keys})
    assert (grown.tokenized, grown.changes) == (1, ["Source `s`, grew: records.jsonl."])
    frame.loc[3, "body"] = "edited"
    build({"data": frame, **keys})
    assert project.documents("s") == frame["body"].tolist()


def test_cells_that_json_lacks_are_read_and_missing_ones_are_counted(project, build):
    frame = pd.DataFrame(
        {
            "text": pd.array(["one", None, "three", "four"], dtype="string"),
            "score": [decimal.Decimal(1), 2, 3, pd.NA],
            "when": pd.to_datetime([datetime.date(2020, 1, 1), None, None, None]),
            0: [b"\xff", b"a", float("nan"), "mixed"],
        }
    )
    release = build({"data": frame, "max_broken": 1}, {"where": {"score": {"min": 1}}})
    assert project.documents("s") == ["one", "three"]
    assert sum(release.lanes[0]["dropped"].values()) == 2


def test_held_out_texts_may_be_in_memory(project, build):
    build(
        {"data": ["keep this one here", "a secret exam question"]},
        held_out={"exam": {"data": ["a secret exam question"], "words": 3}},
    )
    assert project.documents("s") == ["keep this one here"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (["a.jsonl", "b.jsonl"], "for files, or"),
        ({"data": "a.jsonl"}, "is a str"),
        ({"data": [{"text": "a"}], "path": "a"}, "one of `data` and `path`"),
        ([], "no records"),
        ([{"text": "a"}, {"text": object()}], "record 2"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "`text` is there twice"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})), "has the splits train"),
    ],
)
def test_wrong_data_is_refused(build, source, message):
    with pytest.raises(ShardmillError, match=message):
        build(source)


def test_durations_in_memory_are_read_as_in_parquet(project, in_process):
    table = pa.table({"took": [datetime.timedelta(days=1, seconds=1.5), datetime.timedelta(0)]})
    pq.write_table(table, project.folder / "times.parquet")
    lane = {"transform": lambda row: {"text": f"It took {row['took']}."}}
    recipe = {
        "name": "demo",
        "tokenizer": "tokenizer",
        "sources": {"memory": table, "file": "times.parquet"},
        "lanes": {"memory": lane, "file": lane},
        "sets": {"main": {"layout": "flat"}},
    }
    api.build(recipe, workspace=project.folder, quiet=True)
    assert project.documents("memory") == project.documents("file") == ["It took 86401.5.", "It took 0.0."]
