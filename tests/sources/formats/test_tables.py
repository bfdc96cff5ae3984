import csv
import gzip
import io

import pytest

from shardmill.base.errors import ShardmillError

TEXTS = ["007", "NA", "1e5", "a, b; c|d\te", 'say "hi"', "two\nlines", " padded ", "text", "ខ្មែរ"]
ROWS = [[str(n), text, "x"] for n, text in enumerate(TEXTS)]


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def saved(column):
    rows = [["id", column, "tag"], *ROWS]
    return {
        "clean": table(rows),
        "semicolons": table(rows, delimiter=";"),
        "tabs": table(rows, delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
        "pipes, all quoted": table(rows, delimiter="|", quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
        "mac": table(rows, lineterminator="\r", quoting=csv.QUOTE_ALL),
        "declared": "sep=^\n" + table(rows, delimiter="^"),
        "title": 'Notes, 5" disks\n\n' + table(rows),
        "padded title": table([["Text", "", ""], ["Made:", "today", ""], ["", "", ""], *rows], delimiter=";"),
        "empty rows and columns": table([[*row, "", ""] for r in rows for row in (r, [""] * 3)]),
        "padded names": table([["id ", f" {column} ", "tag"], *ROWS]),
        "index": table([["", column], *(row[:2] for row in ROWS)]),
        "one column": table([[column], *([text] for text in TEXTS)]),
        "gzip": gzip.compress(table(rows).encode()),
    }


@pytest.mark.parametrize("column", ["text", "sentence"])
@pytest.mark.parametrize("how", saved(""))
def test_a_table_as_people_save_it_gives_the_same_strings(desk, column, how):
    assert [record[column] for record in desk.read("a.CSV", saved(column)[how], piece_bytes=256)] == TEXTS


def test_a_lone_column_keeps_its_commas(desk):
    assert desk.read("a.csv", "text\na, b\nc, d\n") == [{"text": "a, b"}, {"text": "c, d"}]
    assert desk.read("a.csv", "text\none, answer\n") == [{"text": "one, answer"}]


def test_a_space_after_each_comma(desk):
    assert desk.read("a.csv", 'id, text\n1, "a, b"\n') == [{"id": "1", "text": "a, b"}]


def test_tabs_without_quoting_keep_their_quotation_marks(desk):
    texts = ['"Stop," she said', '"open', "plain", 'shut"', '"whole"']
    data = "text\tn\n" + "".join(f"{text}\t1\n" for text in texts)
    assert [record["text"] for record in desk.read("a.tsv", data)] == texts
    assert desk.read("a.tsv", 'text\tn\n"whole"\t1\n', quoted=False)[0]["text"] == '"whole"'


def test_broken_rows_have_their_true_lines(desk):
    good = '1,"a\nb"\n' * 100
    data = f'Title\n\nid,text\n{good}2\n3,a,b\nid,text\n4,"a"b\n5,\udcff\n6,ok\n7,"cut\noff'
    found = desk.numbered(desk.file("a.csv", data.encode(errors="surrogateescape")), piece_bytes=256)
    assert [line for line, _ in found[:100]] == list(range(4, 204, 2))
    assert found[100:] == [
        (204, "SHORT_ROW"),
        (205, "LONG_ROW"),
        (206, "REPEATED_HEADER"),
        (207, "INVALID_ROW"),
        (208, "INVALID_ENCODING"),
        (209, {"id": "6", "text": "ok"}),
        (210, "INVALID_ROW"),
        (211, "INVALID_ROW"),
    ]


@pytest.mark.parametrize(
    ("data", "named", "keys", "documents"),
    [
        ("a;b|c\n1;2|3\n", "`delimiter`", {"delimiter": "|", "field": "c"}, ["3"]),
        ("1,one\n2,two\n", "`header_row`", {"header_row": 0, "field": "column_2"}, ["one", "two"]),
        ("x,y\nn,line\n1,one\n", "`header_row`", {"header_row": 2, "field": "line"}, ["one"]),
        ("text,note\na,1\nb\n", "`pad_rows: true`", {"pad_rows": True}, ["a", "b"]),
        ("text,text\na,b\n", "`field: text_2`", {"field": "text_2"}, ["b"]),
        ('text,n\n"a" b,1\n', "`quoted: false`", {"quoted": False}, ['"a" b']),
    ],
)
def test_an_ambiguous_table_names_the_key_that_settles_it(built, data, named, keys, documents):
    with pytest.raises(ShardmillError, match=named):
        built("a.csv", data)
    assert built("a.csv", data, **keys) == documents


def test_the_header_is_in_the_digest(desk):
    assert desk.digests(desk.file("a.csv", "text,b\n1,2\n")) != desk.digests(
        desk.file("a.csv", "b,text\n1,2\n")
    )


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Comment", ["The parcel came late.", "Good service.", "text", "Would order again."]),
        ("Your comment", ["Late.", "Good!", "answer", "Fine"]),
        ("Tag", ["news", "sport", "art", "film", "", "content", "food"]),
        ("review", ["text", "fine"]),
    ],
)
def test_a_value_that_is_a_usual_column_name_is_not_the_header(desk, name, values):
    assert desk.read("a.csv", "\n".join([name, *values])) == [{name: value} for value in values if value]


@pytest.mark.parametrize("titles", ["Export", "Export\nMade: 3 May", "Survey\nAll answers are in.\n"])
def test_titles_above_a_lone_column(desk, titles):
    assert desk.read("a.csv", f"{titles}\ntext\none\ntwo\n") == [{"text": "one"}, {"text": "two"}]
