import base64
import hashlib
import http.server
import threading
import zipfile

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.recipe.model import Recipe
from shardmill.recipe.source import SourceSpec
from shardmill.sources import remote as web
from shardmill.sources.listing import list_source
from shardmill.sources.remote import list_remote
from tests.crawls import crawl, packed
from tests.support import snapshot, texts

LINES = "\n".join(texts(100)).encode()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        site, data, status, headers = self.server, self.server.data, 200, {}
        if self.headers["Authorization"] != "Basic " + base64.b64encode(b"me:hush/1").decode():
            status = 401
        elif self.path != "/a.txt?key=hush2":
            status = 404
        elif site.failures:
            status = site.failures.pop()
        elif site.ranges and self.headers["Range"]:
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            headers = {"Content-Range": f"bytes {start}-{last}/{len(data)}"}
            headers |= {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'} if site.etags else {}
            status, data = 206, data[start : last + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data) + site.missing}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(web, "PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.data, server.ranges, server.etags, server.failures, server.missing = LINES, True, True, [], 0
        server.url = f"http://me:hush%2F1@127.0.0.1:{server.server_port}/a.txt?key=hush2"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize(("ranges", "etags"), [(True, True), (True, False), (False, False)])
def test_a_web_file_is_followed_and_its_secrets_stay_out(project, site, ranges, etags):
    site.ranges, site.etags, site.failures = ranges, etags, [503, 429]
    project.recipe({"s": {"path": site.url, "piece_bytes": 1000}})
    project.build()
    assert project.documents("s") == texts(100)
    site.data = LINES.upper()
    project.build()
    assert project.documents("s") == [text.upper() for text in texts(100)]
    assert not [
        name for name, data in snapshot(project.folder).items() if b"hush" in data and name != "recipe.yaml"
    ]


def test_a_crawl_is_read_by_range(project, site):
    site.data = packed(crawl(texts(20)))
    project.recipe({"s": {"path": site.url, "piece_bytes": 3000}})
    project.build()
    assert project.documents("s") == texts(20)
    assert not list(project.folder.glob(".shardmill/**/blobs/*/*"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hush%2F1", "hush", "HTTP 401"),
        ("a.txt", "b.txt", "no file matches `b.txt`"),
        ("%2F", "/", "not valid"),
    ],
)
def test_a_failure_does_not_quote_the_url(desk, site, old, new, message):
    with pytest.raises(ShardmillError, match=message) as caught:
        list_source(
            "s", SourceSpec(path=site.url.replace(old, new)), Recipe.model_construct(lanes={}), desk.store
        )
    assert "hush" not in str(caught.value)


def test_a_change_during_the_build_and_a_short_download_are_refused(desk, site):
    [file] = list_remote(site.url, desk.store).files
    assert "hush" not in repr(file)
    site.data = LINES.upper()
    with pytest.raises(ShardmillError, match="changed while it was being read"):
        desk.numbered(file)
    site.ranges, site.missing = False, 10
    with pytest.raises(ShardmillError, match="RemoteProtocolError"):
        list_remote(site.url, desk.store)


@pytest.mark.parametrize(
    "url", ["file://{}/data", "file://{}/data/*.jsonl", "zip://data/*::file://{}/all.zip"]
)
def test_fsspec_folders_and_patterns(project, url):
    for tag in ("one", "two"):
        names = [project.jsonl(f"data/{part}.jsonl", texts(30, tag + part)) for part in "ab"]
        (project.folder / "data/README.md").write_text("About")
        with zipfile.ZipFile(project.folder / "all.zip", "w") as archive:
            for name in [*names, "data/README.md"]:
                archive.write(project.folder / name, name)
        project.recipe({"s": {"path": url.format(project.folder), "piece_bytes": 500}})
        project.build(workers=2)
        assert project.documents("s") == texts(30, tag + "a") + texts(30, tag + "b")
        assert not any(bytes(project.folder) in data for data in snapshot(project.out).values())


def test_an_unknown_protocol_and_an_optional_source(desk):
    with pytest.raises(ShardmillError, match=r"^a.txt cannot be read: fsspec does not know"):
        list_remote("nope://me:hush@host/a.txt?key=hush", desk.store)
    assert list_remote(f"file://{desk.folder}/none/*", desk.store).files == []
