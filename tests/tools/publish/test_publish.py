import hashlib
import json
import math
import os
import re

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.building.state import current_check
from shardmill.recipe.load import load_recipe
from shardmill.release.manifest import manifest_bytes, read_manifest, release_digest
from shardmill.tools.fetch import fetch
from shardmill.tools.publish import publish, published_digest
from tests.stand_in_hub import TOKEN
from tests.support import chats, snapshot, texts

REPO = "me/shards"


def build(project, *lanes, **keys):
    sources = {lane: f"{lane}.jsonl" for lane in lanes or ("web", "talk")}
    for lane, path in sources.items():
        if not (project.folder / path).exists():
            project.jsonl(path, chats(20) if lane == "talk" else texts(40, lane))
    project.recipe(sources, **{"publish": {"repo": REPO}, **keys})
    project.build()
    return snapshot(project.out)


def send(project, **options):
    return publish(load_recipe(project.path), project.settings(), **options)


def receipt(project):
    return published_digest(load_recipe(project.path), project.settings().workspace)


def sealed(project):
    return (
        current_check(project.settings().workspace.work(load_recipe(project.path)), project.out) is not None
    )


def private_repo(hub, files, name=REPO):
    hub.add(name, files)
    hub.repo(name).private = True


def flip(path, at=8):
    with path.open("r+b") as file:
        byte = file.read()[at]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def test_a_release_goes_to_a_new_private_repo_in_one_commit(project, hub):
    release = build(project)
    assert receipt(project) is None
    done = send(project)
    assert [(commit.sha, commit.files) for commit in hub.commits(REPO)] == [(done.commit, release)]
    assert hub.repo(REPO).private
    assert done.uploaded == tuple(sorted(release))
    assert done.digest == receipt(project) == release_digest(project.out)
    assert sealed(project)
    assert sorted(os.listdir(project.out.parent)) == [".demo.history", "demo"]

    hub.reset_counts()
    again = send(project)
    assert (again.commit, again.uploaded, again.bytes, hub.bytes_sent) == (done.commit, (), 0, 0)

    build(project, publish={"repo": "me/open", "private": False})
    assert receipt(project) is None
    send(project)
    assert not hub.repo("me/open").private


def test_only_the_difference_is_sent_and_a_rollback_is_followed(project, hub):
    first = build(project, "web", "old")
    send(project)
    hub.add(REPO, {"NOTES.md": "mine"})
    saved = project.out.rename(project.folder / "saved")
    second = build(project, "web", "new")
    hub.reset_counts()
    done = send(project)
    assert "web.u32" in done.unchanged and "old.u32" in done.deleted
    assert read_manifest(project.out)["new.u32"] in hub.uploads
    assert read_manifest(project.out)["web.u32"] not in hub.uploads

    project.out.rename(project.folder / "newer")
    saved.rename(project.out)
    project.recipe({"web": "web.jsonl", "old": "old.jsonl"}, publish={"repo": REPO})
    hub.reset_counts()
    assert send(project).digest == receipt(project) == release_digest(project.out)
    assert hub.uploads == []
    mine = {"NOTES.md": b"mine"}
    assert [commit.files for commit in hub.commits(REPO)] == [
        first,
        first | mine,
        second | mine,
        first | mine,
    ]


def test_files_in_another_tools_manifest_are_not_deleted(project, hub):
    private_repo(hub, {"theirs.u32": b"\0" * 8, "MANIFEST.sha256": manifest_bytes({"theirs.u32": "0" * 64})})
    release = build(project)
    with pytest.raises(ShardmillError, match=r"has its own MANIFEST\.sha256.*--replace"):
        send(project)
    assert send(project, replace=True).deleted == ()
    assert hub.files(REPO) == release | {"theirs.u32": b"\0" * 8}


def test_a_dry_run_changes_nothing(project, hub):
    release = build(project)
    done = send(project, dry_run=True)
    assert (done.commit, done.uploaded) == (None, tuple(sorted(release)))
    assert (hub.repos, hub.bytes_sent, receipt(project)) == ({}, 0, None)


@pytest.mark.parametrize(
    ("route", "how", "applied"),
    [
        ("commit", 429, False),
        ("commit", 504, True),
        ("commit", 500, False),
        ("commit", 409, False),
        ("commit", "drop", False),
        ("commit", "drop", True),
        ("create", 502, True),
        ("validate", "cut", False),
        ("info", 503, False),
        ("tree", "drop", False),
        ("preupload", 503, False),
        ("batch", "drop", False),
    ],
)
def test_a_passing_fault_gives_one_release_and_no_shard_is_sent_twice(project, hub, route, how, applied):
    release = build(project)
    hub.fail(route, how, applied=applied)
    done = send(project)
    assert hub.pauses
    assert [(commit.sha, commit.files) for commit in hub.commits(REPO)] == [(done.commit, release)]
    assert len(hub.uploads) == len(set(hub.uploads)) > 0


def test_a_commit_that_comes_first_is_kept(project, hub):
    release = build(project)
    hub.fail("commit", lambda: hub.add(REPO, {"NOTES.md": "mine"}))
    send(project)
    assert [route for route, _ in hub.requests].count("commit") == 2
    assert hub.files(REPO) == release | {"NOTES.md": b"mine"}


@pytest.mark.parametrize(("route", "how"), [("upload", 500), ("upload", "drop"), ("commit", 503)])
def test_a_lasting_fault_leaves_the_old_release(project, hub, route, how):
    old = build(project, "web")
    send(project)
    new = build(project, "web", "talk")
    hub.fail(route, how, times=math.inf)
    with pytest.raises(ShardmillError, match=r"[Tt]ry again") as caught:
        send(project)
    assert TOKEN not in str(caught.value)
    assert hub.files(REPO) == old
    assert receipt(project) != release_digest(project.out) and sealed(project)
    hub.faults.clear()
    send(project)
    assert [commit.files for commit in hub.commits(REPO)] == [old, new]


def test_many_files_are_staged_on_a_branch_and_still_land_together(project, hub, monkeypatch):
    monkeypatch.setattr("shardmill.hub.limits.ADVISED_FILES", 3)
    release = build(project, "a", "b", "c", "talk")
    hub.fail("commit", 400, skip=2)
    with pytest.raises(ShardmillError, match="400"):
        send(project)
    assert hub.files(REPO) == {} and len(hub.files(REPO, "shardmill-staging")) == 6
    send(project)
    assert [commit.files for commit in hub.commits(REPO)] == [release]
    assert len(hub.uploads) == len(set(hub.uploads))
    assert list(hub.repo(REPO).branches) == ["main"]


def test_the_remote_tree_is_compared_afterwards(project, hub, monkeypatch):
    build(project)
    private_repo(hub, {})
    commit = hub.repo(REPO).commit
    monkeypatch.setattr(
        hub.repo(REPO), "commit", lambda b, m, changes: commit(b, m, changes | {"web.u32": None})
    )
    with pytest.raises(ShardmillError, match=r"web\.u32 in `me/shards` is not as in the release"):
        send(project)
    assert receipt(project) is None


@pytest.mark.parametrize("name", ["web.u32", "talk.mask.u8", "manifest.json", "README.md", "code.u32"])
def test_a_damaged_release_is_refused_until_it_is_repaired(project, hub, name):
    lanes = {"code": {"source": "code", "withhold": "under review"}}
    build(project, "web", "talk", "code", lanes=lanes)
    flip(project.out / name)
    with pytest.raises(ShardmillError, match=re.escape(name)):
        send(project)
    assert hub.requests == []
    if name == "README.md":  # a build does not overwrite an edited card
        (project.out / name).unlink()
    project.build()
    send(project)
    assert len(hub.commits(REPO)) == 1


def test_damage_is_found_though_the_hashes_were_made_to_fit(project, hub):
    build(project)
    flip(project.out / "web.u32", 11)
    hashes = {
        name: hashlib.sha256((project.out / name).read_bytes()).hexdigest() for name in snapshot(project.out)
    }
    (project.out / "MANIFEST.sha256").write_bytes(manifest_bytes(hashes))
    with pytest.raises(ShardmillError, match=r"fails its checks: web\.u32"):
        send(project)
    assert hub.requests == []


def test_damage_that_the_seal_cannot_see_is_found(project, hub, monkeypatch):
    monkeypatch.setattr("shardmill.building.state.stamps_of", lambda release: "as if the disk had rotted")
    build(project)
    flip(project.out / "web.u32")
    assert sealed(project)
    with pytest.raises(ShardmillError, match=r"fails its checks: web\.u32"):
        send(project)


def test_a_file_that_changes_after_the_checks_is_not_committed(project, hub):
    build(project)
    hub.fail("create", lambda: flip(project.out / "web.u32"))
    with pytest.raises(ShardmillError, match=r"web\.u32 changed after it was checked"):
        send(project)
    assert hub.commits(REPO) == [] and not sealed(project)


def test_a_build_may_run_during_an_upload(project, hub):
    old = build(project, "web")
    digest = release_digest(project.out)
    hub.fail("create", lambda: build(project, "web", "talk"))
    assert send(project).digest == digest != release_digest(project.out)
    assert hub.files(REPO) == old and sealed(project)


@pytest.mark.parametrize("files", ["per_lane", "per_shard"])
def test_withheld_lanes_their_links_and_their_text_stay_here(project, hub, files):
    layout = {"layout": "flat", "files": files, "val_tokens": 100, "shard_tokens": 900}
    code = [{"text": text, "SECRET key": "unread " * 40} for text in texts(40, "SECRET")]
    sources = {
        "web": project.jsonl("web.jsonl", texts(40)),
        "code": project.jsonl("code.jsonl", code),
    }
    lanes = {
        "code": {"source": "code", "withhold": "under review"},
        "again": {"link": "code"},
        "replay": {"link": "web"},
    }
    sets = {
        "main": layout | {"mix": {"web": 0.5, "code": 0.5}},
        "sft": layout | {"folder": "sft", "mix": {"replay": 0.5, "again": 0.5}},
    }
    project.recipe(sources, lanes=lanes, sets=sets, publish={"repo": REPO})
    project.build()
    send(project)
    files = hub.files(REPO)
    assert all(any(project.out.glob(pattern)) for pattern in ("code*.u32", "sft/again*.u32"))
    assert not [path for path in files if "code" in path or "again" in path]
    everything = b"".join([*files.values(), *(blob.data for blob in hub.repo(REPO).objects.values())])
    assert b"SECRET" not in everything.replace(b"\0", b"")
    manifest = json.loads(files["manifest.json"])
    assert (
        list(manifest["weights"]) == ["web"]
        and "code" in manifest["tokens"]
        and "code" in manifest["withheld"]
    )
    assert b"under review" in files["README.md"]
    assert len(hub.uploads) == len(set(hub.uploads))
    assert snapshot(fetch(REPO, project.folder / "copy").folder) == files


def test_a_lane_withheld_since_the_build_is_not_published(project, hub):
    build(project, "web", "code")
    lanes = {"code": {"source": "code", "withhold": "under review"}}
    project.recipe({"web": "web.jsonl", "code": "code.jsonl"}, lanes=lanes, publish={"repo": REPO})
    with pytest.raises(ShardmillError, match=r"recipe has changed.*lanes\.code\.withhold"):
        send(project)
    assert hub.requests == []


def test_removed_and_dropped_text_stays_here(project, hub, shardmill):
    project.jsonl(
        "web.jsonl", ["REMOVED on request", {"text": "DROPPED by a rule", "keep": False}, *texts(200)]
    )
    project.jsonl("web.jsonl", ["BROKEN"], "a")
    with (project.folder / "web.jsonl").open("r+") as file:
        file.truncate(len(file.read()) - 3)
    build(project, "web", lanes={"web": {"where": {"keep": [True, None]}}})
    shardmill("remove", project.path, "web.jsonl:1")
    with pytest.raises(ShardmillError, match="may hold removed records"):
        send(project)
    assert hub.requests == []
    project.build()
    send(project)
    everything = b"".join(hub.files(REPO).values()).replace(b"\0", b"")
    assert b"doc 199" in everything and not re.search(b"REMOVED|DROPPED|BROKEN", everything)


def test_a_rehearsal_does_not_replace_a_full_release(project, hub, monkeypatch):
    full = build(project)
    send(project)
    monkeypatch.setenv("SHARDMILL_SCALE", "0.5")
    project.build()
    with pytest.raises(ShardmillError, match="holds a full release"):
        send(project)
    assert hub.files(REPO) == full


def test_what_is_missing_is_named(project, hub, monkeypatch):
    project.recipe({"web": project.jsonl("web.jsonl", texts(9))})
    with pytest.raises(ShardmillError, match="SHARDMILL_DEMO_REPO"):
        send(project)
    monkeypatch.setenv("SHARDMILL_DEMO_REPO", REPO)
    with pytest.raises(ShardmillError, match="no release in out/demo"):
        send(project)
    project.build()
    hub.add(REPO, {})
    hub.repo(REPO).read_only = True
    with pytest.raises(ShardmillError, match=r"refused access.*hf auth login"):
        send(project)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(ShardmillError, match="needs a token"):
        send(project)
    assert hub.bytes_sent == 0


def test_a_card_that_the_hub_refuses_stops_everything(project, hub):
    build(project)
    hub.fail("validate", 400)
    with pytest.raises(ShardmillError, match="refuses the card"):
        send(project)
    assert hub.repos == {}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"license": "gpl-2.0-or-later"}, r"publish\.license.*`gpl-2\.0`.*use `other`"),
        ({"repo": "shards"}, r"publish\.repo.*owner/name"),
        ({"repo": "me/two--dashes"}, "owner/name"),
        ({"language": "English"}, "ISO 639"),
    ],
)
def test_wrong_metadata_is_refused_when_the_recipe_loads(project, keys, message):
    with pytest.raises(ShardmillError, match=message):
        load_recipe(project.recipe({"web": "web.jsonl"}, publish=keys))


def test_the_commands(project, hub, shardmill):
    release = build(project)
    dry = shardmill("publish", project.path, "--dry-run")
    assert "upload web.u32" in dry and "Nothing was sent" in dry
    done = project.cli("publish", project.path, "--json")
    assert (json.loads(done.stdout)["commit"], done.stderr) == (hub.commits(REPO)[0].sha, "")
    for name in (REPO, json.loads(done.stdout)["url"], f"hf://datasets/{REPO}/"):
        shardmill("fetch", name)
        assert snapshot(project.folder / "shards") == release
