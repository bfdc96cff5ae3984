"""What is particular to the Hub: whose repo it is, its limits, and its ways to upload."""

import math
import os
import shutil
import tarfile

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.building.context import open_context
from shardmill.building.history import history_with_found
from shardmill.building.hub_limits import hub_notes
from shardmill.building.rollback import rollback
from shardmill.hub.client import Repo
from shardmill.recipe.load import load_recipe
from shardmill.tools.fetch import fetch
from shardmill.tools.publish import publish
from tests.support import ROOT, snapshot, texts
from tests.tools.publish.test_publish import REPO, build, private_repo, receipt, send

STAGING = "shardmill-staging"
ROWS = {"main": {"layout": "rows", "seq_len": 16, "rows_per_shard": 8, "lanes": ["web"]}}


def routes(hub):
    return [route for route, _ in hub.requests]


def test_a_second_recipe_replaces_the_first_only_when_asked(project, hub, shardmill):
    build(project, "old", name="first")
    send(project)
    hub.add(REPO, {"MANIFEST.sha256": "edited on the Hub"})
    first, second = hub.files(REPO), build(project, "web")
    hub.reset_counts()
    for dry_run in (True, False):
        with pytest.raises(ShardmillError, match=r"recipe `first`, which publishing `demo`.*--replace"):
            send(project, dry_run=dry_run)
    assert hub.files(REPO) == first and hub.bytes_sent == 0
    shardmill("publish", project.path, "--replace")
    assert hub.files(REPO) == second


def test_a_recipe_that_gets_there_first_is_not_replaced(project, hub):
    build(project, "old", name="first")
    first = snapshot(project.folder / "out/first")
    build(project, "web")
    hub.fail("commit", lambda: hub.add(REPO, first))
    with pytest.raises(ShardmillError, match="another publish put there"):
        send(project, replace=True)
    assert hub.files(REPO) == first


@pytest.mark.parametrize("keys", [{}, {"private": True}])
def test_a_public_repo_is_refused_unless_the_recipe_says_so(project, hub, keys):
    hub.add(REPO, {})
    build(project, publish={"repo": REPO, **keys})
    for replace in (False, True):
        with pytest.raises(ShardmillError, match=r"is public.*`publish\.private: false`"):
            send(project, replace=replace)
    assert hub.bytes_sent == 0
    release = build(project, publish={"repo": REPO, "private": False})
    assert send(project).notices == () and hub.files(REPO) == release


def test_a_repos_own_readme_is_replaced_only_when_asked(project, hub):
    private_repo(hub, {"README.md": "# Ours", "notes.txt": "mine"})
    release = build(project)
    with pytest.raises(ShardmillError, match=r"has its own README\.md.*--replace"):
        send(project)
    assert hub.bytes_sent == 0
    send(project, replace=True)
    assert hub.files(REPO) == release | {"notes.txt": b"mine"}

    hub.add(REPO, {"README.md": release["README.md"] + b"Edited on the Hub."})
    with pytest.raises(ShardmillError, match=r"edited from elsewhere.*--replace"):
        send(project)
    assert hub.files(REPO)["README.md"].endswith(b"Edited on the Hub.")


@pytest.mark.parametrize("then", ["small", "unchanged", "failing"])
def test_the_staging_branch_goes_with_a_lane_that_was_withheld_since(project, hub, monkeypatch, then):
    def withhold():
        return build(project, "web", "code", lanes={"code": {"withhold": "under review"}})

    project.jsonl("code.jsonl", texts(40, "SECRET"))
    withhold()
    send(project)
    build(project, "web", "code")
    with monkeypatch.context() as patch:
        patch.setattr("shardmill.hub.limits.ADVISED_FILES", 2)
        hub.fail("commit", 400, skip=1)
        with pytest.raises(ShardmillError, match="400"):
            send(project, allow_disclosure=True)
    assert "code.u32" in hub.files(REPO, STAGING)
    assert receipt(project) is None  # or the sensor would see no need to publish the old release again
    if then != "unchanged":
        project.jsonl("web.jsonl", texts(5, "later"), "a")
    withhold()
    if then == "failing":
        hub.fail("commit", 400)
        with pytest.raises(ShardmillError, match="400"):
            send(project)
    else:
        send(project)
    assert list(hub.repo(REPO).branches) == ["main"]
    assert not any("code.u32" in commit.files for commit in hub.commits(REPO))


def test_a_branch_that_cannot_be_deleted_is_an_error_so_the_sensor_tries_again(project, hub, monkeypatch):
    monkeypatch.setattr("shardmill.hub.limits.ADVISED_FILES", 2)
    build(project)
    hub.fail("branch", 500, skip=1, times=math.inf)
    with pytest.raises(ShardmillError, match="500"):
        send(project)
    assert receipt(project) is None


@pytest.mark.parametrize("route", ["batch", "xet_token", "commit"])
def test_a_full_quota_is_given_in_the_hubs_words(project, hub, route):
    if route == "xet_token":
        pytest.importorskip("hf_xet")
        hub.use_xet()
    build(project, "web")
    hub.over_quota = route
    with pytest.raises(ShardmillError, match="Private repository storage limit reached") as caught:
        send(project)
    assert "token" not in str(caught.value).lower() and hub.pauses == []


def test_the_real_xet_client_uploads_and_staged_files_are_copied(project, hub, monkeypatch):
    pytest.importorskip("hf_xet")
    hub.use_xet()
    first = build(project, "web")
    send(project)
    monkeypatch.setattr("shardmill.hub.limits.ADVISED_FILES", 4)
    second = build(project, "web", "talk")
    send(project)
    assert [commit.files for commit in hub.commits(REPO)] == [first, second]
    assert {"xet_token", "branch"} <= {*routes(hub)} and "batch" not in routes(hub)


@pytest.mark.parametrize(("route", "status"), [("xet_token", 401), ("xet_token", 403), ("cas", 403)])
def test_a_refusal_under_xet_is_given_at_once(project, hub, route, status):
    pytest.importorskip("hf_xet")
    hub.use_xet()
    hub.cas_url = f"{hub.url}/cas"
    build(project, "web")
    hub.fail(route, status, times=math.inf)
    with pytest.raises(ShardmillError, match=rf"refused access to `me/shards` \({status}\).*hf auth login"):
        send(project)
    assert hub.pauses == [] and routes(hub).count("preupload") == 1


def test_an_error_of_xets_own_is_a_refusal_too(hub):
    def attempt():
        raise pytest.importorskip("hf_xet").XetAuthenticationError("token expired")

    with pytest.raises(ShardmillError, match="refused access"):
        Repo(REPO).with_retries(attempt)


def test_large_files_go_in_parts_and_come_back_in_bounded_ranges(project, hub, monkeypatch):
    release = build(project, "web")
    hub.limits.part_bytes = hub.limits.get_bytes = 3000
    hub.fail("part", 500, skip=1)
    send(project)
    assert hub.files(REPO) == release and routes(hub).count("part") > len(release["web.u32"]) / 3000 > 2
    with pytest.raises(ShardmillError, match="too large for one request"):
        fetch(REPO, project.folder / "copy")
    monkeypatch.setattr("shardmill.hub.client.RANGE_BYTES", 3000)
    assert snapshot(fetch(REPO, project.folder / "copy").folder) == release


@pytest.mark.parametrize(
    ("limit", "value", "keys", "message"),
    [
        (
            "folder_entries",
            15,
            {"sets": ROWS},
            r"top folder would have \d+ entries.*main.rows_per_shard` from 8",
        ),
        ("commit_files", 15, {"sets": ROWS}, r"\d+ files differ.*`sets.main.rows_per_shard` from 8"),
        ("file_bytes", 5000, {}, r"web\.u32 has.*`sets.main.files` to `per_shard`"),
    ],
)
def test_what_the_hub_refuses_is_refused_before_any_upload(
    project, hub, monkeypatch, limit, value, keys, message
):
    build(project, "web", **keys)
    setattr(hub.limits, limit, value)
    with monkeypatch.context() as patch:
        patch.setattr(f"shardmill.hub.limits.{limit.upper()}", value)
        with pytest.raises(ShardmillError, match=message):
            send(project)
    assert hub.repos == {}
    with pytest.raises(ShardmillError, match="The Hub refused"):
        send(project)


def test_staging_stays_within_the_commits_of_an_hour(project, hub, monkeypatch):
    monkeypatch.setattr("shardmill.hub.limits.ADVISED_FILES", 2)
    monkeypatch.setattr("shardmill.tools.publish.hub.STAGING_COMMITS", 3)
    hub.limits.commits = 4
    release = build(project, "web", sets=ROWS)
    send(project)
    assert len(release) > 20 and hub.files(REPO) == release


PACKED = {"layout": "packed", "seq_len": 64, "rows_per_shard": 2, "mix": {"web": 1}}
FLAT = {"layout": "flat", "mix": {"web": 1}}


@pytest.mark.parametrize(
    ("spec", "lane", "message"),
    [
        (PACKED | {"rows": 20_002}, {}, "10,001 files in one folder"),
        (PACKED | {"rows": 6000}, {}, "6,000 files in one commit"),
        (PACKED | {"rows": 200}, {}, None),
        (PACKED, {"expected_tokens": 1_280_128}, "`sets.main.rows_per_shard` from 2"),
        (ROWS["main"] | {"seq_len": 2, "rows_per_shard": 1}, {}, "`sets.main.rows_per_shard` from 1"),
        (ROWS["main"] | {"seq_len": 2, "rows_per_shard": 1}, {"max_tokens": 100}, None),
        (FLAT | {"files": "per_shard", "shard_tokens": 1}, {}, "`sets.main.shard_tokens` from 1"),
        (FLAT | {"shard_tokens": 1}, {}, None),
        (FLAT, {"expected_tokens": 130 * 10**9}, "about 520 GB"),
    ],
)
def test_the_hubs_limits_are_said_before_the_build(project, spec, lane, message):
    def said(**keys):
        path = project.recipe({"web": "web.jsonl"}, lanes={"web": lane}, sets={"main": spec}, publish=keys)
        with open_context(load_recipe(path), project.settings(), Progress()) as context:
            return hub_notes(context.inputs())

    project.jsonl("web.jsonl", texts(400))
    assert [message in each for each in said(repo=REPO)] == [True] * bool(message)
    assert said(url="s3://bucket/x") == []


def test_a_release_of_an_earlier_version_that_was_rolled_back_to_publishes_over_its_own(project, hub):
    with tarfile.open(ROOT / "tests/compatibility/format_1.tar.xz") as archive:
        archive.extractall(project.folder, filter="data")
    private_repo(hub, snapshot(project.folder / "first"), "someone/frozen")
    local = snapshot(project.folder / "out/frozen")
    history_with_found(project.folder / "out/frozen")
    shutil.rmtree(project.folder / "out/frozen")
    shutil.copytree(project.folder / "first", project.folder / "out/frozen")
    rollback(load_recipe(project.path), project.settings())
    publish(load_recipe(project.path), project.settings(), replace=True, hub_history="squash")
    copy = snapshot(fetch("someone/frozen", project.folder / "copy").folder)
    assert hub.files("someone/frozen") == copy and snapshot(project.folder / "out/frozen") == local
    assert local.keys() - copy.keys() == {"flat/code.u32", "flat/documents/code.spans", "held_out/exam.sieve"}
    remade = {name for name in copy if copy[name] != local[name]}
    assert remade == {
        "shardmill.json",
        "shardmill.lock",
        "flat/manifest.json",
        "README.md",
        "MANIFEST.sha256",
    }


def test_a_release_publishes_as_it_is_though_the_card_and_index_would_differ_now(project, hub, monkeypatch):
    release = build(project)
    monkeypatch.setattr("shardmill.layouts.card._overview", lambda index: "Other words.")
    monkeypatch.setattr("shardmill.release.index.Index.to_json", lambda index: b"{}")
    send(project)
    assert hub.files(REPO) == release


@pytest.mark.skipif(not os.environ.get("LIVE_HUB_REPO"), reason="LIVE_HUB_REPO names no scratch repo")
def test_live_hub(project, monkeypatch):
    """LIVE_HUB_REPO=me/scratch pytest -k live_hub, after `hf auth login`. It leaves a release there."""
    name = os.environ["LIVE_HUB_REPO"]
    for lanes, files in ((("web", "old"), 100), (("web", "talk"), 3)):  # directly, then by the staging branch
        monkeypatch.setattr("shardmill.hub.limits.ADVISED_FILES", files)
        release = build(project, *lanes, publish={"repo": name})
        done = send(project)
        assert snapshot(fetch(name, project.folder / "copy", done.commit).folder) == release
    assert "old.u32" in done.deleted and send(project).uploaded == ()
    assert STAGING not in [
        ref.name for ref in Repo(name).api.list_repo_refs(name, repo_type="dataset").branches
    ]
