import gzip
import json
import time

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.base.store import Store
from shardmill.recipe.urls import Url
from shardmill.sources.domains import MOST_LINES, UrlFilter
from shardmill.sources.formats import responses
from tests.crawls import crawl, packed
from tests.support import snapshot

ALL = {"main": {"layout": "flat"}}


def blocking(folder, lines):
    (folder / "list").write_bytes(lines.encode() if isinstance(lines, str) else lines)
    return UrlFilter.of(Url(block="list"), [folder], Store(folder / "home"))


def test_a_domain_covers_its_subdomains_and_nothing_else(tmp_path):
    own = blocking(tmp_path, "spam.test\nads.news.test\nbücher.test\n203.0.113.9\n[2001:db8::1]\nzip")
    refused = (
        "http://spam.test https://a.b.SPAM.test.:8080/x?y spam.test/a //spam.test http://me:x@spam.test/"
    )
    refused += " http://ads.news.test http://xn--bcher-kva.test http://BÜCHER.test http://203.0.113.9/"
    refused += " http://[2001:db8::1]/ http://a.zip spam.test/?from=http://a.test"
    kept = "http://nospam.test http://spam.test.org http://news.test http://a.test/spam.test http://[ http://spam.test@a.test"
    assert [url for url in refused.split() if not own.refusal(url)] == []
    assert [url for url in [*kept.split(), "", None, 7] if own.refusal(url)] == []


@pytest.mark.parametrize(
    "lines",
    [
        "b.test\r\n\r\na.test\r\na.test",
        "\ufeff# spam\n  A.Test  # since May\n*.b.test\n",
        "0.0.0.0 a.test\n127.0.0.1\tb.test\n",
        "! title\n||a.test^\nhttps://b.test/\n",
        ".a.test\nb.test.\n",
        "a.test\nb.test\n".encode("utf-16"),
        gzip.compress(b"a.test\nb.test\n"),
    ],
    ids=range(7),
)
def test_lists_as_people_save_them(tmp_path, lines):
    assert blocking(tmp_path, lines).key == blocking(tmp_path, "a.test\nb.test\n").key


@pytest.mark.parametrize("line", ["b.test/spam", "b.test,spam", "b.test c.test", "b*.test"])
def test_a_line_that_is_no_domain_is_named(tmp_path, line):
    with pytest.raises(ShardmillError, match=r"list, line 20,001: .* is not a domain"):
        blocking(tmp_path, "a.test\n" * 20_000 + line)


def test_a_list_past_the_limit_is_refused_quickly(tmp_path):
    started = time.process_time()
    with pytest.raises(ShardmillError, match="over 5,000,000 lines"):
        blocking(tmp_path, "A.b\n" * MOST_LINES + "c.d")
    assert time.process_time() - started < 1


def test_blocked_pages_are_not_extracted_and_an_edit_of_the_list_counts(project, monkeypatch):
    records = [*crawl(["Good."] * 200, "a.test"), *crawl(["Spam."], "www.b.test"), *crawl(["Odd."], "c.test")]
    (project.folder / "a.warc.gz").write_bytes(packed(records))
    extracted, extract = [], responses.main_text
    monkeypatch.setattr(
        responses, "main_text", lambda *given: extracted.append(extract(*given)) or extracted[-1]
    )
    lane = {"filters": [{"url": {"block": "secret_name.txt"}}], "dedup": "exact"}
    project.recipe({"web": "a.warc.gz"}, lanes={"web": lane}, sets=ALL)
    (project.folder / "secret_name.txt").write_text("b.test\n")
    project.build()
    assert project.documents("web") == ["Good.", "Odd."] and "Spam." not in extracted
    index = json.loads((project.out / "shardmill.json").read_text())
    assert index["sets"]["main"]["lanes"]["web"]["account"]["dropped"]["url_blocked"] == 1
    assert not any(b"secret_name" in data for data in snapshot(project.out).values())
    (project.folder / "secret_name.txt").write_text("c.test\n")
    project.build()
    assert project.documents("web") == ["Good.", "Spam."]


def test_any_source_with_a_url_column(project):
    (project.folder / "mine.txt").write_text("a.test\n")
    urls = {"In.": "https://a.test/1", "Out.": "https://b.test/", "Unknown.": None}
    project.jsonl("a.jsonl", [{"text": text, "link": url} for text, url in urls.items()])
    project.recipe({"web": "a.jsonl"}, lanes={"web": {"filters": [{"url": {"allow": "mine.txt"}}]}}, sets=ALL)
    with pytest.raises(ShardmillError, match=r"records with no `url`.*column: link"):
        project.build()
    project.jsonl("a.jsonl", [{"text": text, "metadata": {"url": url}} for text, url in urls.items()])
    project.build()
    assert project.documents("web") == ["In."]
    (project.folder / "mine.txt").unlink()
    with pytest.raises(ShardmillError, match=r"finds no file `mine\.txt`"):
        project.build()
