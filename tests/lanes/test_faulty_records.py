"""Records that a spreadsheet spoiled, and records on which a user's function fails."""

import json

import pytest

from shardmill.base.errors import ShardmillError
from tests.support import texts

MINE = """
def transform(record):
    return record if "odd" not in record["text"] else 1 / 0
def keep(text):
    return "odd" not in text or 1 / 0
def score(texts):
    return [keep(text) for text in texts]
def clean(texts):
    return [keep(text) and text for text in texts]
"""


def test_error_values_are_no_texts(built):
    kept = ["#YOLO!", "#N/A means that nothing was found.", "# Title"]
    assert built("a.csv", "\n".join(["text", "#N/A", " #DIV/0!", "#WERT!", "#¿NOMBRE?", *kept])) == kept


@pytest.mark.parametrize("kind", ["chat", "text"])
def test_error_values_are_no_prompts_or_replies(project, kind):
    rows = ["question,answer", "Why?,#N/A", "#NAME?,Yes.", "What is #REF! for?,#REF! marks a lost cell."]
    (project.folder / "a.csv").write_text("\n".join(rows))
    project.recipe({"s": "a.csv"}, lanes={"s": {"kind": kind}})
    account = project.build().index.sets["main"].lanes["s"].account
    assert (account.documents, account.dropped) == (1, {"spreadsheet_error": 2})
    assert [example.where for example in account.examples] == ["a.csv, line 2", "a.csv, line 3"]


@pytest.mark.parametrize(
    ("lane", "line"),
    [
        ({"transform": "mine:transform"}, 40),
        ({"transform": "mine:transform"}, 333),
        ({"clean": "mine:clean"}, 333),
        ({"filters": [{"function": "mine:keep"}]}, 1),
        ({"filters": [{"score": {"function": "mine:score", "min": 0.5}}]}, 333),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_function_that_fails_names_the_line(built, project, lane, line, name):
    (project.folder / "mine.py").write_text(MINE)
    rows = texts(400)
    rows[line - 1] = "an odd one"
    lines = ["text", *rows] if name == "a.csv" else [json.dumps({"text": text}) for text in rows]
    with pytest.raises(
        ShardmillError, match=rf"{name}, line {line + (name == 'a.csv')}: mine:\w+ raised ZeroDiv"
    ):
        built(name, "\n".join(lines), lane, piece_bytes=2000)


def test_a_column_that_a_filter_reads_is_not_called_unused(project):
    (project.folder / "blocked.txt").write_text("spam.example\n")
    records = [{"text": text, "url": "https://good.example/", "date": "today"} for text in texts(5)]
    lane = {"filters": [{"url": {"block": "blocked.txt"}}]}
    project.recipe({"s": project.jsonl("a.jsonl", records)}, lanes={"s": lane})
    notes = [note.text for note in project.build().inputs.notes.all()]
    assert "Source `s`: not used: `date` (5 records)." in notes
