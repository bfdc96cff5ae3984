"""The releases that a destination keeps, and whose publish may follow whose."""

import shutil
import tarfile
from pathlib import Path

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.release.manifest import release_digest
from shardmill.tools.fetch import fetch
from shardmill.tools.publish.log import destination_log
from shardmill.tools.storage import Storage
from tests.support import Project, snapshot, texts
from tests.tools.publish.oracle import releases_in, unnamed_objects
from tests.tools.publish.test_publish import REPO, build, receipt, send


@pytest.fixture(params=["url", "repo"])
def where(request, tmp_path, in_process):
    """The recipe's `publish`, for each kind of destination."""
    if request.param == "url":
        return {"url": (tmp_path / "mounted").as_uri()}
    request.getfixturevalue("hub")
    return {"repo": REPO}


def name_of(where):
    return next(iter(where.values()))


def grown(project, where, tag, **keys):
    """Builds with five more records."""
    project.jsonl("web.jsonl", texts(5, tag), "a")
    return build(project, "web", "talk", publish=where, **keys)


def fetched(project, where, revision=None):
    return snapshot(fetch(name_of(where), project.folder / "copy", revision).folder)


def test_the_log_says_what_changed_and_each_release_can_be_fetched(project, where, shardmill):
    releases, digests = [], []
    for number, keys in enumerate([{}, {}, {"description": "Now described."}]):
        releases.insert(0, grown(project, where, f"batch {number}", **keys))
        digests.insert(0, send(project).digest)
    log = destination_log(name_of(where))
    assert [(each.digest, each.documents, each.change.documents) for each in log] == list(
        zip(digests, [35, 30, 25], [5, 5, 25], strict=True)
    )
    assert [each.why for each in log] == [
        ("The recipe changed: description.",),
        ("The inputs changed.",),
        ("The first release.",),
    ]
    assert [fetched(project, where, digest[:10]) for digest in digests] == releases
    assert fetched(project, where, digests[2]) == releases[2]
    assert [each["digest"] for each in shardmill.json("log", name_of(where))["releases"]] == digests
    with pytest.raises(ShardmillError, match="digest"):
        fetched(project, where, digests[0][:12] + "x")


def test_a_url_keeps_the_last_releases_and_stores_each_file_once(project, in_process):
    place, releases = project.folder / "mounted", []
    for number in range(5):
        releases.insert(0, grown(project, {"url": place.as_uri()}, f"batch {number}"))
        send(project)
        stored = snapshot(place)
        assert releases_in(stored) == releases[:3] and not unnamed_objects(stored)
        assert len(stored) == len(set(stored.values())) + 1  # the pointer repeats the last entry
    build(project, "web", "talk", publish={"url": place.as_uri()}, keep_releases=1)
    send(project)
    assert releases_in(snapshot(place)) == releases[:1] and not unnamed_objects(snapshot(place))


def test_a_publish_follows_a_rollback(project, where, shardmill):
    good = grown(project, where, "good")
    send(project)
    bad, digest = grown(project, where, "bad"), send(project).digest
    shardmill("rollback", project.path)
    assert receipt(project) != release_digest(project.out)
    done = send(project)
    assert fetched(project, where) == good and fetched(project, where, digest) == bad
    assert destination_log(name_of(where))[0].why[0] == "Rolled back."
    assert done.bytes == 0 or "repo" in where


def test_a_publish_lands_only_on_the_release_that_its_workspace_saw(project, where):
    other = Project(project.folder / "other")
    first = grown(project, where, "first")
    send(project)
    grown(other, where, "first")
    assert send(other).uploaded == ()  # the same release needs no history
    second = grown(other, where, "second")
    send(other)
    assert receipt(project) is None and snapshot(project.out) == first
    for dry_run in (True, False):
        with pytest.raises(ShardmillError, match=r"has not seen it.*shardmill fetch .* out/demo.*--replace"):
            send(project, dry_run=dry_run)
    assert fetched(project, where) == second
    send(project, replace=True)
    assert fetched(project, where) == first
    with pytest.raises(ShardmillError, match="has not seen it"):
        send(other)


def test_a_fresh_machine_takes_over_by_a_fetch_and_a_lost_store_does_not_matter(project, where):
    grown(project, where, "first")
    send(project)
    fresh = Project(project.folder / "fresh")
    fresh.jsonl("web.jsonl", texts(5, "first"))
    fetch(name_of(where), fresh.out)
    for tag in ("second", "third"):
        release = grown(fresh, where, tag)
        shutil.rmtree(fresh.folder / ".shardmill")
        send(fresh)
        assert fetched(project, where) == release


@pytest.mark.parametrize("lanes", [{}, {"talk": {"withhold": "no"}}])
def test_a_destination_under_a_new_address_takes_a_publish(project, in_process, lanes):
    grown(project, {"url": (project.folder / "here").as_uri()}, "first", lanes=lanes)
    send(project)
    there = (project.folder / "here").rename(project.folder / "there")
    grown(project, {"url": there.as_uri()}, "second", lanes=lanes)
    send(project)
    assert len(releases_in(snapshot(there))) == 2


def test_a_switch_that_a_failure_hid_is_not_taken_for_anothers(project, in_process, monkeypatch):
    where = {"url": (project.folder / "mounted").as_uri()}
    first = grown(project, where, "first")
    with monkeypatch.context() as patch:
        patch.setattr("shardmill.tools.publish.bucket_publishing.POINTER_FILE", "shardmill-log")
        with pytest.raises(ShardmillError, match="cannot be"):
            send(project)
    assert fetched(project, where) == first and receipt(project) is None
    second = grown(project, where, "second")
    send(project)
    assert releases_in(snapshot(project.folder / "mounted")) == [second, first]


def test_a_destination_that_was_moved_away_is_noticed(project, where, request):
    release = grown(project, where, "first")
    send(project)
    assert receipt(project) == release_digest(project.out)
    if "url" in where:
        (project.folder / "mounted").rename(project.folder / "away")
    else:
        request.getfixturevalue("hub").repos.clear()
    assert receipt(project) is None
    send(project)
    assert fetched(project, where) == release


def test_a_failed_upload_is_taken_up_and_a_lost_file_is_mended_in_every_release(
    project, in_process, monkeypatch
):
    place = project.folder / "mounted"
    first, sent, upload = grown(project, {"url": place.as_uri()}, "first"), [], Storage.upload
    monkeypatch.setattr(Storage, "upload", lambda *given: upload(*given) or sent.append(given[3]))
    with monkeypatch.context() as patch:
        patch.setattr(Storage, "create", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            send(project)
    assert send(project).bytes == 0 and len(sent) == len(set(first.values()))
    second = grown(project, {"url": place.as_uri()}, "second")
    send(project)
    next(path for path in place.glob("*/*") if path.read_bytes() == first["talk.u32"]).unlink()
    assert send(project).uploaded == ("talk.u32",)
    assert releases_in(snapshot(place)) == [second, first]


def test_a_fetch_does_not_replace_what_it_could_not_bring_back(project, where):
    build(project, "web", name="theirs", publish=where)
    send(project)
    mine = build(project, "web", "talk", publish={})
    with pytest.raises(
        ShardmillError, match="holds a release of the recipe `demo`, and this is one of `theirs`"
    ):
        fetch(name_of(where), project.out)
    assert snapshot(project.out) == mine
    mine = build(project, "web", "code", lanes={"code": {"withhold": "no"}}, publish=where)
    send(project, replace=True, hub_history="keep")
    with pytest.raises(ShardmillError, match="the withheld lane `code`, which no published copy has"):
        fetch(name_of(where), project.out)
    assert snapshot(project.out) == mine


@pytest.mark.parametrize("kind", ["plain", "private"])
def test_a_url_of_the_last_version_fetches_and_takes_a_publish(tmp_path, kind, in_process, monkeypatch):
    """The archive has two workspaces, each with the folder `mounted` that it published to."""
    with tarfile.open(Path(__file__).with_name("published_in_format_2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    project, where = Project(tmp_path / kind), {"url": "file://mounted"}
    monkeypatch.chdir(project.folder)
    old, (entry,) = fetched(project, where), destination_log("file://mounted")
    assert old["web.u32"] == (project.out / "web.u32").read_bytes() and entry.documents == 40
    assert receipt(project) == release_digest(project.out)
    project.jsonl("web.jsonl", texts(5, "later"), "a")
    project.build()
    done, stored = send(project), snapshot(project.folder / "mounted")
    assert "tokenizer/tokenizer.json" in done.unchanged and not unnamed_objects(stored)
    assert fetched(project, where)["web.u32"] == (project.out / "web.u32").read_bytes() != old["web.u32"]
    if kind == "plain":
        assert fetched(project, where, entry.digest) == old
    else:
        assert b"SECRET-name" in old["shardmill.lock"] and "an earlier Shardmill published" in done.notices[0]
        assert (
            b"SECRET" not in b"".join(stored.values()) and old["held_out/exam.sieve"] not in stored.values()
        )


def test_the_card_explains_a_format_once(project):
    sets = {name: {"layout": "flat", "folder": name, "mix": {"web": 1}} for name in ("one", "two")}
    card = build(project, "web", sets=sets)["README.md"].decode()
    assert card.count("little-endian uint32") == card.count("the same format as those of one") == 1
    assert "last 0 tokens" not in card
