import functools
import hashlib
import json
import os
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.recipe.load import load_recipe
from shardmill.recipe.publish import shown_url
from shardmill.release.manifest import read_manifest, release_digest
from shardmill.tools.fetch import fetch
from shardmill.tools.storage import Storage, in_threads
from tests.conftest import NoWorkers
from tests.stand_in_s3 import s3
from tests.support import snapshot, texts
from tests.tools.publish.oracle import releases_in
from tests.tools.publish.test_publish import REPO, build, flip, receipt, send

__all__ = ["s3"]
POINTER = "shardmill-release.json"


@pytest.fixture
def place(project, monkeypatch):
    """A folder as a destination."""
    monkeypatch.setattr("shardmill.base.workers.LocalWorkers", NoWorkers)
    return project.folder / "mounted" / "shards"


def fetched(project, url, **options):
    return snapshot(fetch(url, project.folder / "copy", **options).folder)


def hashes(release):
    return {hashlib.sha256(data).hexdigest() for data in release.values()}


def test_a_bucket_gets_only_what_changed_and_then_the_log_entry(project, s3):
    url = f"{s3.url}/data/shards"
    first = build(project, "web", "old", publish={"url": url})
    assert send(project, dry_run=True).commit is None and s3.files() == {}
    done = send(project)
    assert (done.repo, done.url, done.uploaded) == (None, url, tuple(first))
    assert done.commit == done.digest == receipt(project) == release_digest(project.out)
    assert fetched(project, url) == first

    second = build(project, "web", "new", publish={"url": url})
    assert receipt(project) != release_digest(project.out)
    s3.requests.clear()
    done = send(project)
    written = [path.rpartition("/")[2][:64] for method, path in s3.requests if method == "PUT"]
    assert written[-2:] == ["00000002.json", POINTER]
    assert set(written) & hashes(second) == hashes(second) - hashes(first)
    assert "web.u32" in done.unchanged and "old.u32" in done.deleted
    assert done.bytes == sum(len(data) for name, data in second.items() if first.get(name) != data)
    assert fetch(url, project.folder / "copy").bytes == done.bytes
    assert snapshot(project.folder / "copy") == second

    s3.requests.clear()
    assert send(project).uploaded == ()
    assert {method for method, _ in s3.requests} <= {"GET", "HEAD"}


def test_a_large_file_goes_in_parts(project, s3, monkeypatch):
    monkeypatch.setattr("shardmill.tools.storage.BLOCK_BYTES", 5 << 20)
    files = {"a/large.bin": os.urandom(11 << 20), "empty": b"", "export.json": b"{}"}
    for name, data in files.items():
        (project.out / name).parent.mkdir(parents=True, exist_ok=True)
        (project.out / name).write_bytes(data)
    storage = Storage(f"{s3.url}/x/")
    assert storage.names() == {}
    storage.send_folder(project.out)
    assert s3.files() == {f"x/{name}": data for name, data in files.items()}
    written = [path.rpartition("/")[2] for method, path in s3.requests if method == "PUT"]
    assert written.count("large.bin") == 3
    assert storage.names() == {name: len(data) for name, data in files.items()}
    storage.download("a/large.bin", project.folder / "back")
    assert (project.folder / "back").read_bytes() == files["a/large.bin"]


def test_an_interrupt_ends_a_transfer_that_is_under_way(project, place, monkeypatch):
    monkeypatch.setattr("shardmill.tools.storage.BLOCK_BYTES", 1)
    (project.folder / "large").write_bytes(bytes(1 << 22))
    storage, started = Storage(place.as_uri()), threading.Event()

    def task(name):
        if name == "interrupt":
            started.wait()
            raise KeyboardInterrupt
        started.set()
        storage.upload(project.folder / name, name)

    with pytest.raises(KeyboardInterrupt):
        in_threads(task, ["interrupt", "large"], Progress(), "Uploading")
    assert storage.names()["large"] < 1 << 22


def test_a_refusal_and_a_mistyped_bucket_are_named(project, s3):
    old = build(project, "web", publish={"url": s3.url})
    send(project)
    build(project, "web", "talk", publish={"url": s3.url})
    s3.before = lambda method, path: 403 if method == "PUT" else None
    with pytest.raises(ShardmillError, match=f"{s3.url} cannot be written: access was refused"):
        send(project)
    assert fetched(project, s3.url) == old
    s3.before = lambda method, path: None
    build(project, "web", publish={"url": "s3://mistyped/x"})
    with pytest.raises(ShardmillError, match="no such bucket"):
        send(project)
    assert ("PUT", "/mistyped") not in s3.requests


def test_one_who_may_only_read_can_fetch(project, s3):
    """Without the right to list, S3 answers 403 for the log entry that is not there yet."""
    release = build(project, "web", publish={"url": s3.url})
    send(project)
    s3.before = lambda method, path: None if path.split("/", 2)[-1] in s3.files() else 403
    assert fetched(project, s3.url) == release


def test_a_folder_without_links_takes_a_publish_and_survives_half_an_entry(project, place, monkeypatch):
    monkeypatch.setattr("pathlib.Path.hardlink_to", lambda *_: os.link(project.folder, place / "x"))
    first = build(project, "web", publish={"url": place.as_uri()})
    send(project)
    assert not Storage(place.as_uri()).create("shardmill-log/00000001.json", b"another", "aside")
    (place / "shardmill-log/00000002.json").touch()
    assert fetched(project, place.as_uri()) == first
    second = build(project, "web", "talk", publish={"url": place.as_uri()})
    send(project, replace=True)
    assert releases_in(snapshot(place)) == [second, first]


def test_both_destinations_get_it_and_the_receipt_waits_for_both(project, hub, place, monkeypatch):
    release = build(project, publish={"repo": REPO, "url": place.as_uri()})
    with monkeypatch.context() as patch:
        patch.setattr("shardmill.tools.storage._link_new", lambda *_: 1 / 0)
        with pytest.raises(ShardmillError, match="cannot be written"):
            send(project)
    assert hub.files(REPO) == release and receipt(project) is None
    done = send(project)
    assert [each.name for each in done.destinations] == [REPO, place.as_uri()]
    assert receipt(project) == release_digest(project.out)
    assert fetched(project, place.as_uri()) == release and len(hub.commits(REPO)) == 1
    build(project, publish={"repo": REPO, "url": f"{place.as_uri()}2"})
    assert receipt(project) is None


def test_a_refusal_at_one_destination_sends_nothing_to_the_other(project, hub, place):
    build(project, name="other", publish={"url": place.as_uri()})
    send(project)
    before = snapshot(place)
    release = build(project, publish={"repo": REPO, "url": place.as_uri()})
    with pytest.raises(ShardmillError, match=r"recipe `other`.*--replace"):
        send(project)
    assert (hub.repos, snapshot(place)) == ({}, before)
    send(project, replace=True)
    assert fetched(project, place.as_uri()) == release


def test_a_rehearsal_does_not_replace_a_full_release(project, place, monkeypatch):
    build(project, publish={"url": place.as_uri()})
    send(project)
    monkeypatch.setenv("SHARDMILL_SCALE", "0.5")
    project.build()
    with pytest.raises(ShardmillError, match="holds a full release"):
        send(project, replace=True)


def test_a_lane_that_is_withheld_later_leaves_the_bucket_and_other_files_stay(project, place):
    project.jsonl("code.jsonl", texts(40, "SECRET"))
    build(project, "web", "code", publish={"url": place.as_uri()})
    send(project)
    mine = [place / "notes.txt", place / "shardmill-objects/notes.txt"]
    for path in mine:
        path.write_text("mine")
    assert b"SECRET" in b"".join(snapshot(place).values()).replace(b"\0", b"")
    build(project, "web", "code", lanes={"code": {"withhold": "no"}}, publish={"url": place.as_uri()})
    send(project)
    assert b"SECRET" not in b"".join(snapshot(place).values()).replace(b"\0", b"")
    assert all(path.exists() for path in mine) and "web.u32" in fetched(project, place.as_uri())


def test_damage_at_either_end_is_named_and_repaired(project, place):
    url = place.as_uri()
    release = build(project, publish={"url": url})
    flip(project.out / "web.u32")
    with pytest.raises(ShardmillError, match=r"fails its checks: web\.u32"):
        send(project)
    assert not place.exists()
    project.build()
    send(project)
    (stored,) = place.glob(f"shardmill-objects/{read_manifest(project.out)['web.u32']}*")
    flip(stored)
    with pytest.raises(ShardmillError, match=rf"web\.u32 .* wrong bytes.*delete .*{stored.name}"):
        fetched(project, url)
    stored.unlink()
    with pytest.raises(ShardmillError, match=r"web\.u32 is missing"):
        fetched(project, url)
    stored.write_bytes(release["web.u32"][:100])
    assert send(project).uploaded == ("web.u32",)
    (place / POINTER).write_text("{")
    assert fetched(project, url) == release
    (place / "shardmill-log/00000002.json").write_text("{")
    with pytest.raises(ShardmillError, match=r"is damaged.*--replace"):
        send(project)
    send(project, replace=True)
    assert fetched(project, url) == release


def test_a_file_that_changes_after_the_checks_is_never_stored_whole(project, place, monkeypatch):
    release, upload = build(project, publish={"url": place.as_uri()}), Storage.upload

    def spoil(self, source, *rest):
        if source.name == "web.u32":
            flip(source)
        upload(self, source, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Storage, "upload", spoil)
        with pytest.raises(ShardmillError, match=r"web\.u32 changed after it was checked"):
            send(project)
    assert not (place / POINTER).exists()
    project.build()
    send(project)
    assert fetched(project, place.as_uri()) == release


def test_a_fetch_that_a_publish_overtakes_gets_the_new_release(project, place, monkeypatch):
    build(project, "old", publish={"url": place.as_uri()})
    send(project)
    new, download = build(project, "new", publish={"url": place.as_uri()}, keep_releases=1), Storage.download
    monkeypatch.setattr("shardmill.tools.storage.STREAMS", 1)
    overtake = functools.cache(lambda: send(project))
    monkeypatch.setattr(Storage, "download", lambda *given: overtake() and download(*given))
    assert fetched(project, place.as_uri()) == new


def test_a_listing_cannot_name_a_path_outside_the_folder(project, place):
    build(project, publish={"url": place.as_uri()})
    send(project)
    pointer = json.loads((place / POINTER).read_text())
    (newest,) = pointer["releases"]
    listing = (place / "shardmill-objects" / newest["listing"]).read_bytes().replace(b'"web.u32', b'"../x')
    newest["listing"] = hashlib.sha256(listing).hexdigest()
    (place / "shardmill-objects" / newest["listing"]).write_bytes(listing)
    (place / POINTER).write_text(json.dumps(pointer))
    with pytest.raises(ShardmillError, match="not a plain path"):
        fetched(project, place.as_uri())
    assert not (project.folder / "x").exists()


def test_the_commands_and_a_fetch_from_a_plain_web_server(project, place, shardmill):
    release = build(project, publish={"url": place.as_uri()})
    assert f"Published {place.as_uri()} at revision" in shardmill("publish", project.path)
    revision = shardmill.json("publish", project.path)["commit"]
    handler = functools.partial(SimpleHTTPRequestHandler, directory=place.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            shardmill("fetch", f"http://127.0.0.1:{server.server_port}/shards/", "--revision", revision[:12])
        finally:
            server.shutdown()
    assert snapshot(project.folder / "shards") == release
    with pytest.raises(ShardmillError, match=f"no release whose digest.*keeps {revision[:12]}"):
        fetched(project, place.as_uri(), revision="xyz")
    with pytest.raises(ShardmillError, match="holds no Shardmill release"):
        fetched(project, place.parent.as_uri())


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://bucket/name/", "s3://bucket/name"),
        ("s3://KEY:SECRET@bucket/name", "s3://bucket/name"),
        ("sftp://me:SEC/R?E@T@host/name", "sftp://host/name"),
        ("sftp://me:SECRET?a=b@host/name", "sftp://host/name"),
        ("az://box/name?sv=1&sig=SEC@RET", "az://box/name"),
        ("simplecache::ftp://me:SECRET@host/name", "simplecache::ftp://host/name"),
        ("file:///mnt/me@work/name", "file:///mnt/me@work/name"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert shown_url(url) == shown


def test_a_secret_reaches_no_message_release_or_store(project, place):
    build(project, publish={"url": "nosuch://me:SECRET@host/name"})
    assert "SECRET" not in repr(load_recipe(project.path))
    with pytest.raises(ShardmillError, match=r"^nosuch://host/name .* does not know its protocol"):
        send(project)
    assert [name for name, data in snapshot(project.folder).items() if b"SECRET" in data] == ["recipe.yaml"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"url": "/mnt/shards"}, "file:///"),
        ({"url": "s3:/bucket"}, "s3://bucket"),
        ({"url": "s3://"}, "s3://bucket"),
        ({"url": "hf://datasets/me/shards"}, r"publish\.repo"),
        ({"url": "https://bucket.example/x"}, "its own protocol"),
        ({"repo": "s3://bucket/x"}, r"publish\.url"),
    ],
)
def test_a_wrong_url_is_refused_when_the_recipe_loads(project, keys, message):
    with pytest.raises(ShardmillError, match=message):
        load_recipe(project.recipe({"web": "web.jsonl"}, publish=keys))
