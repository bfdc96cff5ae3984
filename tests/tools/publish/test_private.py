"""Removed, withheld and held-out texts stay out of every destination, and nothing there tells of them."""

import json
import re
import shutil

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.reader import open_set
from shardmill.recipe.load import load_recipe
from shardmill.tools.fetch import fetch
from shardmill.tools.publish.log import destination_log
from shardmill.tools.storage import Storage
from tests.support import Project, snapshot, texts
from tests.tools.publish.oracle import releases_in
from tests.tools.publish.test_history import fetched, name_of, where
from tests.tools.publish.test_publish import REPO, build, receipt, send

__all__ = ["where"]
QUESTION = "EXAM which river runs past the old copper market in the winter before the orchard is in bloom"
WITHHELD = {"code": {"withhold": "under review"}}


@pytest.fixture
def reachable(where, request, tmp_path):
    """Gives every byte that a reader of the destination can reach, with the byte tokenizer's ids as text."""

    def everything():
        if "url" in where:
            parts = [
                part
                for item in snapshot(tmp_path / "mounted").items()
                for part in (item[0].encode(), item[1])
            ]
        else:
            commits = request.getfixturevalue("hub").repo(REPO).commits.values()
            parts = [part for commit in commits for part in (commit.message.encode(), *commit.files.values())]
        return b"".join(parts).replace(b"\0", b"")

    return everything


def with_secret(project, where, **keys):
    project.jsonl("web.jsonl", [*texts(9), "SECRET of a person who asked to be removed", *texts(30, "more")])
    return build(project, "web", publish=where, **keys)


@pytest.mark.parametrize("edit", ["held_out", "seed", "namesake"])
def test_a_release_that_the_recipe_would_not_build_is_not_published(project, in_process, edit):
    where = {"url": (project.folder / "mounted").as_uri()}
    project.jsonl("web.jsonl", [QUESTION, *texts(30)])
    build(project, "web", publish={})
    keys = {"held_out": {"held_out": {"exam": project.jsonl("exam.jsonl", [QUESTION])}}, "seed": {"seed": 7}}
    source = project.jsonl("theirs.jsonl", texts(30, "theirs")) if edit == "namesake" else "web.jsonl"
    project.recipe({"web": source}, publish=where, **keys.get(edit, {}))
    with pytest.raises(
        ShardmillError, match=rf"(?s){'sources.web.path' if edit == 'namesake' else edit}.*[Bb]uild"
    ):
        send(project, replace=True)
    assert not (project.folder / "mounted").exists()
    project.build()
    send(project)
    assert (b"EXAM" in fetched(project, where)["web.u32"].replace(b"\0", b"")) == (edit == "seed")


def test_a_public_copy_tells_nothing_and_still_reads_and_refreshes(project, where, reachable, shardmill):
    people = [{"text": text, f"ann{n}@example.com": "x" * 300} for n, text in enumerate(texts(20, "staff"))]
    project.jsonl("web.jsonl", ["SECRET to remove", *texts(60)])
    project.jsonl("pages.jsonl", [f"A page that quotes {QUESTION}", *texts(60, "page"), *people])
    project.jsonl("private/SECRET-merger.jsonl", texts(60, "SECRET code"))
    sources = {
        "web": "web.jsonl",
        "pages": {"path": "pages.jsonl", "field": "text"},
        "code": "private/*.jsonl",
    }
    mix = {"web": 0.5, "pages": 0.25, "code": 0.25}
    sets = {
        "main": {"layout": "flat", "files": "per_shard", "val_tokens": 100, "mix": mix},
        "sft": {"layout": "packed", "folder": "sft", "seq_len": 257, "rows": 8, "mix": {"pages": 1}},
    }
    held_out = {"exam": project.jsonl("SECRET-exam.jsonl", [QUESTION])}
    project.recipe(sources, lanes=WITHHELD, sets=sets, held_out=held_out, publish=where)
    shardmill("remove", project.path, "web.jsonl:1")
    project.build()
    send(project)

    lock, index = (
        json.loads((project.out / name).read_text()) for name in ("shardmill.lock", "shardmill.json")
    )
    lanes, manifest = index["sets"]["main"]["lanes"], (project.out / "MANIFEST.sha256").read_text()
    listed = [
        word for word in (project.folder / "shardmill.removed").read_text().split() if "id:" not in word
    ]
    hashes = [
        *(piece[3] for files in lock["sources"].values() for file in files for piece in file["pieces"]),
        *(pin.rpartition(":")[2] for pin in lock["sets"]["main"]["validation"]["code"]),
        lock["held_out"]["exam"],
        lanes["web"]["funnel"]["removals"],
        lanes["code"]["compared"]["shards"],
        *(shard["fingerprint"] for shard in index["sets"]["main"]["shards"] if "code" in shard["lanes"]),
        *re.findall(r"(\w{64})  \S*(?:code|held_out)", manifest),
        *re.findall(r"[0-9a-f]{16}", " ".join(listed)),
    ]
    assert len(hashes) > 12 and [each for each in hashes if each.encode() in reachable()] == []
    assert not re.search(rb"SECRET|EXAM |@example", reachable())

    fresh = Project(project.folder / "fresh")
    for name in ("web.jsonl", "pages.jsonl", "SECRET-exam.jsonl", "recipe.yaml", "shardmill.removed"):
        shutil.copy(project.folder / name, fresh.folder)
    shutil.copytree(project.folder / "private", fresh.folder / "private")
    before = snapshot(fetch(name_of(where), fresh.out).folder)
    shardmill("verify", fresh.out)
    shardmill("inspect", fresh.out)
    url = where.get("url") or f"hf://datasets/{REPO}"
    local, copied, streamed = (
        next(iter(open_set(place, name="sft", **options).batches(2)))["input_ids"].tolist()
        for place, options in [(project.out, {}), (fresh.out, {}), (url, {"cache": project.folder / "cache"})]
    )
    assert local == copied == streamed
    fresh.jsonl("web.jsonl", texts(5, "later"), "a")
    fresh.build()
    shards = [name for name in before if name.endswith((".u32", ".npz"))]
    assert len(shards) > 4 and set(shards) <= set(send(fresh).unchanged)
    assert b"later 4" in reachable() and not re.search(rb"SECRET|EXAM |@example", reachable())


def test_keys_that_are_addresses_are_not_published(project, in_process):
    place = project.folder / "mounted"
    records = [{"text": text, f"ann{n}@example.com": "x " * 200} for n, text in enumerate(texts(30))]
    project.jsonl("web.jsonl", [record | {"votes": {"bob@example.com": 1}} for record in records])
    project.recipe({"web": {"path": "web.jsonl", "field": "text"}}, publish={"url": place.as_uri()})
    project.build()
    send(project)
    assert b"@example" not in b"".join(snapshot(place).values())


def test_a_public_lock_gives_the_same_shards_again(project, shardmill):
    where, fresh = {"url": (project.folder / "mounted").as_uri()}, Project(project.folder / "fresh")
    for each in (project, fresh):
        each.jsonl("web.jsonl", [QUESTION, "SECRET", *texts(30)])
        each.recipe(
            {"web": "web.jsonl"}, held_out={"exam": each.jsonl("exam.jsonl", [QUESTION])}, publish=where
        )
    shardmill("remove", project.path, "web.jsonl:2")
    shutil.copy(project.folder / "shardmill.removed", fresh.folder)
    project.build()
    send(project)
    fetch(where["url"], fresh.out)
    fresh.build(locked=True)
    assert fresh.documents("web") == texts(30) and send(fresh).uploaded == ()


def test_a_recipe_that_names_people_stays_at_home(project, where, reachable):
    project.jsonl(
        "web.jsonl", [{"text": text, "by": f"p{n}@example.com"} for n, text in enumerate(texts(30))]
    )
    build(project, "web", lanes={"web": {"where": {"by": {"none_of": ["p3@example.com"]}}}}, publish=where)
    send(project)
    assert b"doc 4" in reachable() and b"@example" not in reachable()


def test_a_removed_record_never_returns(project, where, reachable, shardmill):
    stale = Project(project.folder / "stale")
    with_secret(project, where)
    with_secret(stale, where)
    send(project)
    assert b"SECRET" in reachable()
    assert "SECRET of a person" in shardmill("remove", project.path, "web.jsonl:10")
    project.build()
    send(project, hub_history="squash")
    assert b"SECRET" not in reachable() and len(destination_log(name_of(where))) == 1

    def fetch_and_build():
        fetch(name_of(where), stale.out)
        (stale.folder / "shardmill.removed").write_text("# a list that lacks it")
        stale.build()

    for take_over in (lambda: None, fetch_and_build):
        take_over()
        with pytest.raises(
            ShardmillError, match=r"1 removed record that this workspace's shardmill\.removed lacks"
        ):
            send(stale, replace=True)
    shutil.copy(project.folder / "shardmill.removed", stale.folder)
    stale.jsonl("web.jsonl", texts(3, "later"), "a")
    stale.build()
    send(stale)
    assert b"later 2" in reachable() and b"SECRET" not in reachable()
    assert len(destination_log(name_of(where))) == 2


def test_a_lost_list_does_not_bring_a_record_back(project, where, reachable, shardmill):
    with_secret(project, where)
    shardmill("remove", project.path, "web.jsonl:10")
    project.build()
    send(project)
    (project.folder / "shardmill.removed").unlink()
    project.build()
    send(project)
    assert b"SECRET" not in reachable()

    (project.folder / "shardmill.removed").unlink()
    shutil.rmtree(project.out.parent)
    project.build()
    with pytest.raises(ShardmillError, match=r"shardmill\.removed lacks.*--allow-disclosure"):
        send(project, replace=True)
    assert b"SECRET" not in reachable()
    shardmill("publish", project.path, "--replace", "--allow-disclosure")
    assert b"SECRET" in reachable()


def test_damage_does_not_make_a_url_forget_a_removal(project, shardmill):
    place, stale = project.folder / "mounted", Project(project.folder / "stale")
    for each in (project, stale):
        with_secret(each, {"url": place.as_uri()})
    shardmill("remove", project.path, "web.jsonl:10")
    project.build()
    send(project)
    omitted = releases_in(snapshot(place))[0]["shardmill.omitted"]
    next(path for path in place.glob("*/*") if path.read_bytes() == omitted).unlink()
    with pytest.raises(ShardmillError, match="what was removed or withheld there is unknown"):
        send(stale, replace=True)
    assert send(project).uploaded == ("shardmill.omitted",)


def test_a_removed_record_leaves_a_copied_file(project, where, reachable, shardmill):
    with_secret(project, where)
    project.recipe({"web": {"path": "web.jsonl", "copy_to": "raw/web.jsonl"}}, publish=where)
    project.build()
    send(project)
    shardmill("remove", project.path, "web.jsonl:10")
    project.build()
    send(project, hub_history="squash")
    assert fetched(project, where)["raw/web.jsonl"].count(b"text") == 39 and b"SECRET" not in reachable()


def test_an_earlier_release_without_the_record_stays_at_a_url(project, shardmill):
    place, releases = project.folder / "mounted", []
    for records in (texts(30), ["SECRET that came later", *texts(3, "more")]):
        project.jsonl("web.jsonl", records, "a")
        releases.append(build(project, "web", publish={"url": place.as_uri()}))
        send(project)
    shardmill("remove", project.path, "web.jsonl:31")
    project.build()
    assert "may hold records that have been removed" in send(project).notices[0]
    project.jsonl("web.jsonl", texts(3, "last"), "a")
    project.build()
    send(project)
    assert releases_in(snapshot(place))[2:] == releases[:1]
    assert b"SECRET" not in b"".join(snapshot(place).values()).replace(b"\0", b"")


@pytest.mark.parametrize("how", ["same name", "renamed", "file moved"])
def test_a_withheld_lane_leaves_every_release_and_stays_out(project, where, reachable, how):
    project.jsonl("web/a.jsonl", texts(400))
    secret = project.jsonl("web/b.jsonl" if how == "file moved" else "code.jsonl", texts(20, "SECRET"))
    project.recipe({"web": "web/*.jsonl"} | ({} if how == "file moved" else {"code": secret}), publish=where)
    project.build()
    send(project)
    (project.folder / secret).replace(project.folder / "code.jsonl")
    lane = "closed" if how == "renamed" else "code"
    sources = {"web": "web/*.jsonl", lane: "code.jsonl"}
    project.recipe(sources, lanes={lane: {"withhold": "no"}}, publish=where)
    project.build()
    send(project, hub_history="squash")
    assert b"SECRET" not in reachable()

    for step in (lambda: None, lambda: project.recipe({"web": "web/*.jsonl"}, publish=where)):
        step()
        project.build()
        send(project)
        stale = Project(project.folder / "stale")
        stale.recipe({lane: stale.jsonl("code.jsonl", texts(20, "SECRET"))}, publish=where)
        stale.build()
        with pytest.raises(ShardmillError, match=f"the withheld lane `{lane}`.*--allow-disclosure"):
            send(stale, replace=True)
    assert b"SECRET" not in reachable()


def test_what_a_killed_publish_sent_goes_though_the_release_is_the_same(project, in_process, monkeypatch):
    place = project.folder / "mounted"
    project.jsonl("code.jsonl", texts(40, "SECRET"))
    build(project, "web", "code", lanes=WITHHELD, publish={"url": place.as_uri()})
    send(project)
    build(project, "web", "code", publish={"url": place.as_uri()})
    with monkeypatch.context() as patch:
        patch.setattr(Storage, "create", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            send(project, allow_disclosure=True)
    assert b"SECRET" in b"".join(snapshot(place).values()).replace(b"\0", b"")
    build(project, "web", "code", lanes=WITHHELD, publish={"url": place.as_uri()})
    assert send(project).uploaded == ()
    assert b"SECRET" not in b"".join(snapshot(place).values()).replace(b"\0", b"")


@pytest.mark.parametrize("cause", ["remove", "withhold", "withhold after a gap"])
def test_the_hubs_history_is_squashed_or_kept_as_the_user_chooses(project, hub, shardmill, cause):
    def shown():
        files = (data for commit in hub.repo(REPO).commits.values() for data in commit.files.values())
        return b"SECRET" in b"".join(files).replace(b"\0", b"")

    project.jsonl("code.jsonl", ["SECRET", *texts(40, "code")])
    build(project, "web", "code")
    send(project)
    if cause == "remove":
        shardmill("remove", project.path, "code.jsonl:1")
    elif cause == "withhold after a gap":
        build(project, "web")
        send(project)
    build(project, "web", "code", lanes={} if cause == "remove" else WITHHELD)
    hub.reset_counts()
    with pytest.raises(ShardmillError, match=r"--hub-history squash.*--hub-history keep"):
        send(project)
    assert hub.bytes_sent == 0
    shardmill("publish", project.path, "--hub-history", "keep")
    project.jsonl("web.jsonl", texts(3, "later"), "a")
    project.build()
    send(project)  # it asks once
    assert shown()

    hub.repo(REPO).branches["v1"] = hub.commits(REPO)[0]
    with pytest.raises(ShardmillError, match=r"tags or branches.*v1"):
        send(project, hub_history="squash")
    del hub.repo(REPO).branches["v1"]
    files, done = hub.files(REPO), send(project, hub_history="squash")
    assert not shown() and hub.files(REPO) == files and done.commit == hub.repo(REPO).at("main").sha
    assert [each.commit for each in destination_log(REPO)] == [done.commit]


def test_a_squash_that_was_interrupted_is_finished_unasked(project, hub):
    build(project, "web", "code")
    send(project)
    build(project, "web", "code", lanes=WITHHELD)
    hub.fail("squash", 400)
    with pytest.raises(ShardmillError, match="400"):
        send(project, hub_history="squash")
    assert receipt(project) is None and len(hub.repo(REPO).commits) == 3
    send(project)
    assert len(hub.repo(REPO).commits) == 1
    assert load_recipe(
        project.recipe({"web": "web.jsonl"}, publish={"hub_history": "keep"})
    ).publish.hub_history


def test_a_lane_that_was_never_published_asks_nothing_and_deletes_nothing(project, where):
    build(project, "web", publish=where)
    send(project)
    build(project, "web", "code", lanes=WITHHELD, publish=where)
    assert send(project).notices == () and len(destination_log(name_of(where))) == 2


def test_remove_stops_where_the_line_may_be_another_record(project, shardmill):
    records = ["the first", "SECRET to remove", *texts(30)]
    project.jsonl("web.jsonl", records)
    build(project, "web", publish={})
    project.jsonl("web.jsonl", ["appended"], "a")
    assert '"appended"' in shardmill("remove", project.path, "web.jsonl:33", "web.jsonl:5")
    listed = (project.folder / "shardmill.removed").read_text()
    project.jsonl("web.jsonl", ["a new first line", *records])
    with pytest.raises(ShardmillError, match=r"(?s)web\.jsonl has changed.*the first.*--current"):
        shardmill("remove", project.path, "web.jsonl:2")
    assert (project.folder / "shardmill.removed").read_text() == listed
    assert "SECRET to remove" in shardmill("remove", project.path, "web.jsonl:3", "--current")
    project.build()
    assert {"the first", "SECRET to remove"} & set(project.documents("web")) == {"the first"}


def test_a_publish_says_why_the_public_copy_has_another_digest(project, shardmill):
    project.jsonl("web.jsonl", texts(30))
    build(project, "web", publish={"url": (project.folder / "mounted").as_uri()})
    said, progress = [], Progress()
    progress.say = said.append
    send(project, progress=progress)
    assert said == []
    shardmill("remove", project.path, "web.jsonl:3")
    local = project.build().verdict.digest
    public = send(project, progress=progress).commit
    assert f"The published copy of release {local[:12]} is {public[:12]}. It leaves out" in said[0]
