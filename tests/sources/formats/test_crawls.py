import bz2
import gzip
import random
import subprocess
import sys
import time
import zlib

import brotli
import pytest
import zstandard

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import Lock
from shardmill.sources.formats.html import MAX_PAGE_BYTES
from tests.crawls import crawl, http, packed, page, record, response
from tests.support import texts

TEXT = "The harbour opens at dawn, and the boats leave with the tide.\n\nMost are back before noon."
PAGE, URL = page(TEXT).encode(), "https://example.org/a"
PACKINGS = {
    "a.warc": b"".join,
    "a.warc.gz": packed,
    "whole.warc.gz": lambda records: gzip.compress(b"".join(records)),
    "blocks.warc.gz": lambda records: packed(
        b"".join(records)[at : at + 3000] for at in range(0, sum(map(len, records)), 3000)
    ),
    "a.warc.zst": lambda records: b"".join(map(zstandard.compress, records)),
    "a.warc.bz2": lambda records: bz2.compress(b"".join(records)),
    "padded.warc.gz": lambda records: packed(records) + bytes(700),
    "marked.wet.txt": lambda records: b"\xef\xbb\xbf" + b"".join(records),
    "unnamed.gz": packed,
}


def texts_in(desk, name, data, **keys):
    return [each if isinstance(each, str) else each["text"] for each in desk.read(name, data, **keys)]


def chunked(body):
    chunks = [body[at : at + 50] for at in range(0, len(body), 50)]
    return b"".join(b"%X\r\n%b\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])


@pytest.mark.parametrize("name", PACKINGS)
@pytest.mark.parametrize("piece_bytes", [256, 1999, 1 << 20])
def test_each_page_is_read_once_with_its_number(desk, name, piece_bytes):
    own = texts(20)
    records = [record("warcinfo", "", b"software: none", "application/warc-fields")]
    for each in crawl(own):
        records += [record("request", URL, b"GET / HTTP/1.1\r\n\r\n"), each]
    assert desk.numbered(desk.file(name, PACKINGS[name](records)), piece_bytes=piece_bytes) == [
        (3 + 2 * at, {"text": text, "url": f"https://example.org/{at}", "date": "2024-05-01T10:00:00Z"})
        for at, text in enumerate(own)
    ]


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
def test_an_archive_within_a_record_is_no_part_of_the_crawl(desk, name):
    rng = random.Random(0)
    inner = PACKINGS[name]([response(URL, rng.randbytes(9000), kind="image/png") for _ in range(20)])
    download = response(URL, inner, kind="application/warc")
    first, last = crawl(["First.", "Last."])
    data = gzip.compress(download, 0) if name.endswith("gz") else download
    data = PACKINGS[name]([first] * 2) + data + PACKINGS[name]([last])
    assert texts_in(desk, name, data, piece_bytes=20_000) == ["First.", "First.", "NOT_HTML_OR_TEXT", "Last."]


def test_the_usual_archive_is_cut_unread_and_never_copied(desk):
    for name in ("a.warc.gz", "a.warc"):
        spans = desk.cut(desk.file(name, PACKINGS[name](crawl(texts(50)))), piece_bytes=2000)
        assert len(spans) > 5 and not any(span.blob for span in spans)


GZIP, CHUNKED = "Content-Encoding: gzip", "Transfer-Encoding: chunked"
BODIES = {
    "chunked": (http(chunked(PAGE), CHUNKED), TEXT),
    "gzip": (http(gzip.compress(PAGE), GZIP), TEXT),
    "both": (http(chunked(gzip.compress(PAGE)), "content-encoding: x-gzip", CHUNKED.upper()), TEXT),
    "deflate": (http(zlib.compress(PAGE), "Content-Encoding: deflate"), TEXT),
    "bare deflate": (http(zlib.compress(PAGE, wbits=-15), "Content-Encoding: deflate"), TEXT),
    "brotli": (http(brotli.compress(PAGE), "Content-Encoding: br"), TEXT),
    "zstd": (http(zstandard.compress(PAGE), "Content-Encoding: zstd"), TEXT),
    "stored decoded": (http(PAGE, GZIP, CHUNKED), TEXT),
    "text stored decoded": (http(TEXT, GZIP, kind="text/plain"), TEXT),
    "no coding": (http(PAGE, "Content-Encoding: UTF-8"), TEXT),
    "bare line feeds": (http(PAGE).replace(b"\r\n", b"\n"), TEXT),
    "early hints": (b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n" + http(PAGE), TEXT),
    "no type": (http(PAGE, kind=""), TEXT),
    "text": (http(TEXT.replace("\n", "\r\n"), kind="text/plain"), TEXT),
    "image": (http(b"\x89PNG", kind="image/png"), "NOT_HTML_OR_TEXT"),
    "pdf as html": (http(b"%PDF-1.4 stream"), "NOT_HTML_OR_TEXT"),
    "noise as html": (http(random.Random(0).randbytes(2000)), "NOT_HTML_OR_TEXT"),
    "404": (http(PAGE, status="404 Not Found"), "HTTP_ERROR"),
    "301": (http(PAGE, status="301 Moved"), "HTTP_REDIRECT"),
    "206": (http(PAGE, status="206 Partial Content"), "TRUNCATED"),
    "short": (http(PAGE, "Content-Length: 9999"), "TRUNCATED"),
    "cut chunks": (http(chunked(PAGE)[:100], CHUNKED), "TRUNCATED"),
    "no last chunk": (http(chunked(PAGE)[:112], CHUNKED), "TRUNCATED"),
    "cut gzip": (http(gzip.compress(PAGE)[:-30], GZIP), "TRUNCATED"),
    "cut brotli": (http(brotli.compress(PAGE)[:-30], "Content-Encoding: br"), "TRUNCATED"),
    "bad gzip": (http(gzip.compress(PAGE)[:-8] + bytes(8), GZIP), "DAMAGED_RESPONSE"),
    "no headers": (b"HTTP/1.1 200 OK", "DAMAGED_RESPONSE"),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_body_gives_its_text_or_a_reason(desk, name):
    block, expected = BODIES[name]
    assert texts_in(desk, "a.warc", record("response", URL, block)) == [expected]


def test_records_that_are_no_pages(desk):
    records = [
        record("response", URL, http(PAGE), WARC_Truncated="length"),
        record("revisit", URL, http(b"")),
        response("https://example.org/robots.txt", "User-agent: *", kind="text/plain"),
        record("resource", "metadata://gnu.org/software/wget/warc/wget.log", b"Saved", "text/plain"),
        record("response", "dns:example.org", b"example.org. IN A", "text/dns"),
        record("resource", f"<{URL}>", PAGE, "text/html"),
    ]
    *reasons, kept = desk.read("a.warc.gz", packed(records))
    assert (reasons, kept["text"], kept["url"]) == (["TRUNCATED", "REVISIT", "ROBOTS_TXT"], TEXT, URL)


@pytest.mark.parametrize(
    ("text", "encoding", "label"),
    [
        ("Le café ouvre à l’aube, et le pain coûte 2 €.", "cp1252", "ISO-8859-1"),
        (
            "Гавань открывается на рассвете, и лодки уходят в море вместе с приливом.",
            "cp1251",
            "windows-1251",
        ),
        ("Гавань открывается на рассвете, и лодки уходят в море вместе с приливом.", "koi8-r", "KOI8-R"),
        ("港は夜明けに開きます。船は①番から順に、潮とともに出ていきます。", "cp932", "Shift_JIS"),
        ("港は夜明けに開きます。船は潮とともに出ていきます。", "iso2022_jp", "ISO-2022-JP"),
        ("港口在黎明时开放，船只随着潮水离开，大多数在中午之前回来。", "gbk", "gb2312"),
        ("항구는 새벽에 열리고 배들은 밀물과 함께 떠납니다.", "cp949", "euc-kr"),
        ("Der Hafen öffnet früh.", "utf-16", "utf-16"),
        ("Der Hafen öffnet früh.", "utf-8", "iso-8859-1"),
    ],
    ids=lambda value: value if value.isascii() else "",
)
def test_pages_in_other_encodings(desk, text, encoding, label):
    plain, marked = page(text).encode(encoding), page(text, f"<meta charset='{label}'>").encode(encoding)
    kinds = [
        (plain, f"text/html; charset={label}"),
        (marked, "text/html"),
        (marked, "text/html; charset=utf-8"),
    ]
    records = [response(URL, body, kind=kind) for body, kind in kinds]
    assert texts_in(desk, "a.warc", b"".join(records)) == [text] * 3
    assert texts_in(desk, "a.html", marked) == texts_in(desk, "a.html", plain, encoding=encoding) == [text]


def test_a_stray_byte_does_not_change_a_pages_encoding(desk):
    body = page("Früh öffnet der Bäcker. #").encode().replace(b"#", b"\xa9")
    assert texts_in(desk, "a.html", body) == ["Früh öffnet der Bäcker. \ufffd"]


def test_pages_past_a_limit_are_dropped_quickly(desk):
    large = b"<p>" + b"a" * MAX_PAGE_BYTES
    deep = ["<div>" * 200_000, "".join(f"<b id={at}>" for at in range(100_000)), "<ul><li>" * 130]
    records = [response(URL, body) for body in [large, large * 2, *deep, "<div>" * 250 + "Kept."]]
    records.append(response(URL, gzip.compress(large * 2, 1), GZIP))
    data, started = b"".join(records), time.process_time()
    assert texts_in(desk, "a.warc", data) == [
        *["PAGE_TOO_LARGE"] * 2, *["PAGE_TOO_DEEP"] * 3, "Kept.", "PAGE_TOO_LARGE",
    ]  # fmt: skip
    assert texts_in(desk, "a.html", large) == ["PAGE_TOO_LARGE"]
    assert time.process_time() - started < 3


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz", "whole.warc.gz"])
def test_a_cut_off_archive_is_named(desk, name):
    records = crawl(texts(6))
    data, last = PACKINGS[name](records), len(PACKINGS[name](records[-1:]))
    for lost in (5, 40, last // 2, last - 30, last - 3):
        with pytest.raises(ShardmillError, match=f"{name} is (a damaged archive|cut off)"):
            desk.read(name, data[:-lost], piece_bytes=700)


def test_no_damage_loses_a_page_in_silence(desk):
    own, rng = texts(12), random.Random(0)
    data = packed(crawl(own))
    for _ in range(60):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:  # a member's time and system have no checksum
            assert texts_in(desk, "a.warc.gz", bytes(damaged), piece_bytes=rng.randrange(256, 3000)) == own
        except ShardmillError as error:
            assert str(error).startswith("a.warc.gz ")


def test_a_page_file_has_its_canonical_url(desk):
    linked = page(TEXT, f"<link rel='canonical' href='{URL}'>")
    assert desk.read("a.htm.gz", gzip.compress(linked.encode())) == [{"text": TEXT, "url": URL, "date": None}]
    assert desk.read("saved.txt", PAGE) == [{"text": TEXT, "url": None, "date": None}]
    assert desk.read("a.html", PAGE, format="document") == [PAGE.decode()]


def test_trafilatura_is_a_choice(desk):
    pytest.importorskip("trafilatura")
    file = desk.file("a.warc", response(URL, PAGE))
    assert desk.numbered(file, extractor="trafilatura")[0][1]["text"] == TEXT.replace("\n\n", "\n")
    assert desk.digests(file, extractor="trafilatura") != desk.digests(file)


def test_an_append_keeps_the_earlier_records_and_their_numbers(project):
    own, file = texts(30), project.folder / "a.warc.gz"
    records = [*crawl(own), response(URL, page(""))]
    file.write_bytes(packed(records[:20]))
    project.recipe({"web": {"path": file.name, "piece_bytes": 1500}}, sets={"main": {"layout": "flat"}})
    project.build()
    file.write_bytes(packed(records))
    project.build()
    assert project.documents("web") == own
    assert '"start": ' in (lock := (project.out / "shardmill.lock").read_text()) and '"batch": 1' in lock


def test_a_crawl_on_the_hub_is_pinned_and_traced(project, upstream):
    own = texts(9)
    upstream.add("team/crawl", {"data/a.warc.gz": packed(crawl(own))})
    project.recipe({"web": {"path": "hf://datasets/team/crawl/data", "piece_bytes": 1000}})
    project.build()
    upstream.add("team/crawl", {"data/a.warc.gz": packed(crawl(own[::-1]))})
    project.build(locked=True)
    assert project.documents("web") == own
    assert Lock.read(project.out / "shardmill.lock").locate(0, 0, 2) == "data/a.warc.gz, record 2"


def test_a_site_is_its_pages(project):
    files = {"index.html": page("First."), "test.html": page("Second."), "robots.txt": "User-agent: *"}
    files |= {
        f"index_files/{name}": "x = 1;" * 999 for name in ("a.js", "b.js", "c.css", "d.js.download", "e.html")
    }
    files |= {"search.json": '{"a": 1}', "objects.inv": "\0", "_sources/index.rst.txt": "First."}
    for name, text in files.items():
        (project.folder / "site" / name).parent.mkdir(exist_ok=True, parents=True)
        (project.folder / "site" / name).write_text(text)
    project.recipe({"site": "site"}, sets={"main": {"layout": "flat"}})
    project.build()
    assert project.documents("site") == ["First.", "Second."]


def test_the_libraries_load_only_for_pages():
    code = "import sys, shardmill.building.release, shardmill.tools.init; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"fastwarc", "resiliparse", "trafilatura"} & set(loaded.split())
