import contextlib
import csv
import gzip
import io
import json
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from shardmill.base.errors import ShardmillError
from shardmill.sources.formats import json_array

AWKWARD = st.sampled_from([*'"\\,;|\t\n []{}:ab0é\u2028\x85🙂', "text", "\\\\", '""'])
TEXT = st.lists(AWKWARD, max_size=12).map("".join)
VALUES = st.recursive(
    TEXT | st.integers(-9, 9) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
RECORDS = st.lists(st.fixed_dictionaries({"text": TEXT, "more": VALUES}), min_size=1, max_size=8)
PIECES = st.integers(256, 400)


@st.composite
def savers(draw):
    end, encoding = (
        draw(st.sampled_from(["\n", "\r\n"])),
        draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])),
    )
    pack = draw(st.sampled_from([bytes, gzip.compress]))
    return lambda text: pack(text.replace("\n", end).encode(encoding))


@given(st.lists(st.tuples(TEXT, st.integers(1, 40)), max_size=20), savers(), PIECES)
def test_fuzz_every_line_is_read_once_with_its_number(desk, parts, save, piece_bytes):
    text = "".join(part * times for part, times in parts)
    found = desk.numbered(desk.file("a.txt", save(text)), format="text", piece_bytes=piece_bytes)
    assert found == [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


@given(RECORDS, st.sampled_from([None, 0, 2]), st.booleans(), savers(), st.integers(4, 50), st.data())
def test_fuzz_json_in_any_layout_under_any_name(desk, records, indent, as_array, save, block, data):
    values = [records] if as_array else records
    text = "\n".join(json.dumps(value, indent=indent, ensure_ascii=False) for value in values)
    with mock.patch.object(json_array, "BLOCK_BYTES", block):
        name = data.draw(st.sampled_from(["a.json", "a.jsonl", "a"]))
        assert desk.read(name, save(text), piece_bytes=256) == records


@given(
    st.permutations(["text", "id", "note"]),
    st.integers(1, 3),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "Export\n", "Export, March\n\n"]),
    savers(),
    st.data(),
)
def test_fuzz_tables_in_any_dialect(desk, names, width, delimiter, quoting, title, save, data):
    names = [name for at, name in enumerate(names) if name == "text" or at < width - 1]
    rows = data.draw(st.lists(st.tuples(*[TEXT] * len(names)), max_size=8))
    if "," in title:  # it is as wide as a header, so only the lone gap below it tells them apart
        rows = [row for row in rows if "".join(row).strip()]
    # A cell whose lines look like whole rows is taken for an open quotation mark.
    rows = [
        row for row in rows if delimiter != "\t" or not any("\t" in cell and "\n" in cell for cell in row)
    ]
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows([names, *rows])
    found = desk.read(
        data.draw(st.sampled_from(["a.csv", "a.tsv"])), save(title + out.getvalue()), piece_bytes=256
    )
    assert found == [dict(zip(names, row, strict=True)) for row in rows if "".join(row).strip()]


NOISE = st.sampled_from(
    [b"\xff\xfe", b"\x1f\x8b", b"PAR1\x15", b"\xff" * 4, b"\r", b"\0", b"sep=", b"\xef\xbb\xbf"]
)


@given(
    st.lists(NOISE | AWKWARD.map(str.encode) | st.binary(max_size=3), max_size=30).map(b"".join),
    st.sampled_from(["json", "jsonl", "csv", "tsv", "txt", "parquet", "arrow", "gz"]),
)
def test_fuzz_any_bytes_give_ordered_records_or_a_message(desk, data, suffix):
    with contextlib.suppress(ShardmillError):
        rows = [row for row, _ in desk.numbered(desk.file(f"a.{suffix}", data), piece_bytes=256)]
        assert rows == sorted(set(rows))
