import bz2
import gzip
import json
import lzma
import tracemalloc

import pytest
import zstandard

from shardmill.base.errors import ShardmillError
from shardmill.sources.formats import json_array, lines, table
from shardmill.sources.formats import lines as text
from shardmill.sources.pieces import clipped, read_piece
from tests.support import texts

TEXTS = ["007", "NA", "  padded ", "ខ្មែរ é 中文 🙂", "a\u2028b\x85c\x0cd", *texts(40)]
JSONL = "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in TEXTS)
PLAIN = "".join(t + "\n" for t in TEXTS)


def halves(pack):
    return lambda s: pack(s.encode()[:301]) + pack(s.encode()[301:])


SAVED = {
    "clean": str.encode,
    "mark": lambda s: s.encode("utf-8-sig"),
    "joined with marks": lambda s: "".join("\ufeff" + line + "\n" for line in s.split("\n")).encode(),
    "utf-16": lambda s: s.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big, no mark": lambda s: s.encode("utf-16-be"),
    "utf-32": lambda s: s.encode("utf-32"),
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "cr": lambda s: s.replace("\n", "\r").encode(),
    "blank lines": lambda s: ("\n \n" + s.replace("\n", "\n\n\t\n")).encode(),
    "no last line feed": lambda s: s[:-1].encode(),
    "dos end": lambda s: s.encode() + b"\x1a",
    "gzip, joined": halves(gzip.compress),
    "gzip, padded": lambda s: gzip.compress(s.encode("utf-16")) + bytes(512),
    "zstd, joined": halves(zstandard.compress),
    "bzip2, joined": halves(bz2.compress),
    "xz": lambda s: lzma.compress(s.encode(), preset=0),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(desk, save):
    assert desk.read("a.JSONL", save(JSONL), piece_bytes=256) == [{"text": t} for t in TEXTS]
    keys = {"format": "text"} if save is SAVED["blank lines"] else {}  # which may divide paragraphs
    assert desk.read("a.Txt", save(PLAIN), piece_bytes=256, **keys) == TEXTS


@pytest.mark.parametrize("name", ["a.json", "a.ndjson", "a.jsonl.txt", "a.v1.2.jsonl", "part-00000"])
def test_json_lines_under_other_names_are_read_by_range(desk, name):
    assert [span.format for span in desk.cut(desk.file(name, JSONL))] == ["jsonl"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_odd_and_broken_lines_have_their_true_numbers(desk, pack):
    odd = [
        b'{"a": NaN}',
        b"",
        b'{"a": 1},',
        b'"\\ud83d"',
        b'"\xff"',
        b"[" * 2000 + b"]" * 2000,
        b'{"text": "cut',
    ]
    file = desk.file("a.jsonl", pack(JSONL.encode() + b"\n".join(odd)))
    assert desk.numbered(file, piece_bytes=256)[45:] == [
        (46, {"a": None}),
        (48, {"a": 1}),
        (49, "LONE_SURROGATE"),
        (50, "INVALID_ENCODING"),
        (51, "TOO_DEEP"),
        (52, "INVALID_JSON"),
    ]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("ended", [True, False])
def test_appending_keeps_the_digests_of_earlier_spans(desk, end, ended):
    data = JSONL.replace("\n", end)
    old, new = desk.file("a.jsonl", data if ended else data.rstrip()), desk.file("b.jsonl", data * 2)
    spans = clipped(desk.cut(new, piece_bytes=500), 0, old.size)
    assert [read_piece(new, span, desk.store).digest for span in spans] == desk.digests(old, piece_bytes=500)


def test_records_that_are_named_as_plain_text(desk):
    assert desk.read("a.txt", JSONL) == [{"text": t} for t in TEXTS]
    assert desk.read("a.txt", "id\ttext\n1\ta\n".encode("utf-16")) == [{"id": "1", "text": "a"}]
    assert desk.read("a.txt", "1\tOne.\n2\tTwo.\n3\tThree.\n")[0] == {"column_1": "1", "column_2": "One."}


def test_a_line_longer_than_many_pieces_is_read_once(desk):
    documents = ["a", "b" * 400_000, "c"]
    assert desk.read("a.txt", "\n".join(documents), piece_bytes=20_000) == documents


def test_the_format_is_in_the_digest(desk):
    file = desk.file("a.jsonl", '"a"\n')
    assert len({desk.digests(file, format=name)[0] for name in ("jsonl", "text", "document")}) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_document_a_file(desk, encoding):
    assert desk.read("a.md", "# é\r\n\r\nb\r\n".encode(encoding), format="document") == ["# é\n\nb\n"]


def test_an_older_encoding_needs_the_key(desk):
    data = "plain\ncafé\nnaïve\n€5\n".encode("cp1252")
    with pytest.raises(ShardmillError, match=r"a.txt, line 2: .* `encoding`"):
        desk.read("a.txt", data)
    assert desk.read("a.txt", data + b"\x81", encoding="Windows-1252")[1:] == [
        "café", "naïve", "€5", "INVALID_ENCODING",
    ]  # fmt: skip


def test_an_older_encoding_is_refused_for_a_file_that_it_would_garble(desk):
    with pytest.raises(ShardmillError, match=r"a.txt is UTF-8, so `encoding: cp1252` would garble it"):
        desk.read("a.txt", "plain\ncafé\n".encode(), encoding="cp1252")
    assert desk.read("b.txt", "café\n".encode("utf-8-sig"), encoding="cp1252") == ["café"]
    assert desk.read("c.txt", b"plain\n", encoding="cp1252") == ["plain"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cut off"),
        ("a.jsonl.zst", zstandard.compress(JSONL.encode())[:-9], "cut off"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-8] + bytes(8), "damaged gzip"),
        ("a.csv", b"PK\x03\x04....", "Name it .zip, .xlsx"),
        ("a.parquet", b"version https://git-lfs.example/v1\noid sha256:00\n", "git lfs pull"),
        ("a.jsonl", b"<!DOCTYPE html>\n<html>", "web page"),
        ("a.dat", b"\x01\0\0\0\0\x02\0\0" * 9, "`format`"),
        ("a.jsonl.bz2", bz2.compress(JSONL.encode())[:-9], "cut off"),
        ("a.txt", "Go.\tVa.\nRun.\tCours.\nStop.\tArrête.\n", "`format: tsv`"),
        ("a.wet.txt", "WARC/1.0\r\nWARC-Type: warcinfo\r\n", "a damaged archive"),
        ("a.warc.gz", "<html>Access denied", "does not start as a WARC"),
        ("a.xml", "<p>The harbour opens at dawn.</p>", "is XML"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_refusals_name_the_file_and_the_fix(desk, name, data, message):
    with pytest.raises(ShardmillError, match=f"{name} .*{message}"):
        desk.read(name, data)


@pytest.mark.parametrize(
    ("name", "start", "pack", "keys", "where"),
    [
        ("a.jsonl", '"a"\n"', bytes, {"piece_bytes": 1000}, "line 2"),
        ("a.txt", "a\n", gzip.compress, {}, "line 2"),
        ("a.txt", "", gzip.compress, {"format": "document"}, "as one document"),
        ("a.json", '["a", "', bytes, {}, "row 2"),
        ("a.csv", "text\na\n", bytes, {}, "line 3"),
    ],
)
def test_a_record_over_the_limit_is_refused(desk, monkeypatch, name, start, pack, keys, where):
    for module in (lines, text, json_array, table):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(ShardmillError, match=f"{name}, {where}: a record is over the limit"):
        desk.read(name, pack(start.encode() + b"x" * (3 << 20)), **keys)


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [("a.jsonl", "", '"%s"\n', ""), ("a.json", "[", '"%s",', "0]"), ("a.csv", "text\n", '"%s"\n', "")],
)
def test_memory_does_not_grow_with_a_streamed_file(desk, name, start, row, end):
    peaks = []
    for count in (150, 600):
        file = desk.file(name, (start + row % ("x" * 40_000) * count + end).encode("utf-16"))
        tracemalloc.start()
        spans = desk.cut(file, piece_bytes=1 << 20)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert max(span.size for span in spans) < 1.1 * (1 << 20)
    assert peaks[1] < peaks[0] + (4 << 20)


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress, lzma.compress, bz2.compress])
def test_no_later_part_of_a_joined_archive_is_lost(desk, pack):
    assert desk.read("a.txt", pack(b"one\n") + bytes(512) + pack(b"two\n") + bytes(4)) == ["one", "two"]
    with pytest.raises(ShardmillError, match="damaged"):
        desk.read("a.txt", pack(b"one\n") + b"\xfe" + pack(b"two\n")[1:])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_or_ascii(desk, encoding):
    assert desk.read("a.txt", "ខ្មែរ\n中文\n".encode(encoding)) == ["ខ្មែរ", "中文"]
