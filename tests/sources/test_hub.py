import gzip
import io
import json
import math
import pickle
import random
import shutil
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.base.progress import Progress
from shardmill.base.store import Store
from shardmill.building.context import Settings, Workspace
from shardmill.hub.client import Repo
from shardmill.recipe.load import load_recipe
from shardmill.recipe.source import SourceSpec
from shardmill.sources.hub import list_hub
from shardmill.sources.paths import list_local
from shardmill.tools.plan import make_plan
from tests.stand_in_hub import TOKEN
from tests.stand_in_hub.contents import card, jsonl, parquet
from tests.support import snapshot, texts

WEB = "org/web"
NOISE = random.Random(0).randbytes(600_000)


@pytest.fixture
def listed(hub, tmp_path):
    def listed(path, **keys):
        return list_hub(path, SourceSpec(path=path, **keys), Store(tmp_path / "store"), None).files

    return listed


@pytest.fixture
def large(monkeypatch):
    """No file counts as small."""
    monkeypatch.setattr("shardmill.sources.hub.SMALL_BYTES", 0)


def read(file):
    with file.open() as stream:
        return stream.read()


def names(files):
    return [file.name for file in files]


def test_configs_and_splits_follow_the_card(hub, listed):
    files = dict.fromkeys(
        ["en/train-0.parquet", "en/train-1.parquet", "en/test-0.parquet", "km/train-0.parquet"], b"x"
    )
    configs = {"en": {"train": "en/train-*", "test": "en/test-*"}, "km": {"train": "km/train-*"}}
    hub.add(WEB, files | {"README.md": card(configs)})
    path = f"hf://datasets/{WEB}"
    assert names(listed(path, config="en")) == ["en/train-0.parquet", "en/train-1.parquet"]
    assert names(listed(path, config="en", split="test")) == ["en/test-0.parquet"]
    for keys, message in [
        ({}, "several configs. Set `config` to one of: en, km"),
        ({"config": "fr"}, "no config `fr`"),
        ({"config": "km", "split": "test"}, "no split `test`. Set `split` to one of: train"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            listed(path, **keys)
    hub.reset_counts()
    assert names(listed(path, config="en", split="test")) == ["en/test-0.parquet"]
    assert [route for route, _ in hub.requests] == ["info"]


def test_without_a_card_splits_follow_the_files_names(hub, listed):
    many = [f"data/train-{n:05}-of-00060.jsonl" for n in range(60)]
    hub.add(WEB, dict.fromkeys([*many, "data/validation-00000-of-00001.jsonl", "notes.md"], b"x"))
    assert names(listed(f"hf://datasets/{WEB}")) == many


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a b.jsonl", ["a b.jsonl"]),
        ("*.jsonl", ["a b.jsonl"]),
        ("data", ["data/1.jsonl", "data/deep/2.jsonl"]),
        ("data/*.jsonl", ["data/1.jsonl"]),
        ("**/[12].jsonl", ["data/1.jsonl", "data/deep/2.jsonl"]),
        ("data/**", ["data/1.jsonl", "data/deep/2.jsonl"]),
    ],
)
def test_paths_and_globs(hub, listed, pattern, expected):
    paths = ["a b.jsonl", "data/1.jsonl", "data/deep/2.jsonl", "data/logo.png", "data/.old/1.jsonl"]
    hub.add(WEB, {path: path for path in paths}, kind="model")
    files = listed(f"hf://{WEB}/{pattern}")
    assert names(files) == [read(file).decode() for file in files] == expected


def test_a_revision_is_kept(hub, listed):
    first = hub.add(WEB, {"a.txt": "old"})
    hub.add(WEB, {"a.txt": "new"})
    assert read(listed(f"hf://datasets/{WEB}/a.txt", revision=first)[0]) == b"old"
    assert read(listed(f"hf://datasets/{WEB}@{first}/a.txt")[0]) == b"old"


@pytest.mark.parametrize(
    ("path", "keys", "message"),
    [
        ("hf://datasets/org/gated/a.jsonl", {}, r"is gated. Accept its terms at http://127.*hf auth login"),
        ("hf://datasets/org/gated", {}, "is gated"),
        ("hf://datasets/org/absent", {}, "is not on the Hub, or is private"),
        ("hf://datasets/org/web", {"revision": "v9"}, "no such branch, tag or commit"),
        ("hf://datasets/org/web/train.jsnl", {}, r"no file of `org/web` matches.*train\.jsonl"),
        ("hf://datasets/org/web/train.jsonl", {"config": "en"}, "takes no `config`"),
        ("hf://datasets/org/script", {}, "script, which is never run"),
        ("hf://datasets/org/empty", {}, "finds no files in `org/empty`.*Name its files"),
        ("hf://org/web", {}, "write `hf://datasets/org/web`"),
        ("hf://datasets", {}, "write a Hub path as"),
    ],
)
def test_listing_says_what_to_do(hub, listed, path, keys, message):
    hub.add(WEB, {"train.jsonl": "{}"})
    hub.add("org/script", {"script.py": "raise SystemExit"})
    hub.add("org/empty", {})
    hub.add("org/gated", {"a.jsonl": "{}"})
    hub.repo("org/gated").gated = True
    with pytest.raises(ShardmillError, match=message) as caught:
        listed(path, **keys)
    assert hub.pauses == [] and "/tmp" not in str(caught.value)


def test_an_unreachable_hub_is_tried_with_growing_pauses(hub, listed):
    hub.fail("info", "drop", times=math.inf)
    with pytest.raises(ShardmillError, match=r"`org/web` cannot be reached at 127\.0\.0\.1.*HF_ENDPOINT"):
        listed(f"hf://datasets/{WEB}")
    assert hub.pauses == [1, 2, 4, 8, 16, 32]


@pytest.mark.parametrize(
    ("headers", "pause"), [({"Retry-After": 40}, 40), ({"RateLimit": '"api";r=0;t=9000'}, 330)]
)
def test_a_rate_limit_is_waited_for(hub, listed, headers, pause):
    hub.add(WEB, {"a.txt": "text"})
    hub.fault_headers = headers
    hub.fail("info", 429)
    assert listed(f"hf://datasets/{WEB}/a.txt") and hub.pauses == [pause]


def test_a_silent_server_is_given_up_on(hub, listed, monkeypatch):
    hub.add(WEB, {"a.txt": "text"})
    file, released = listed(f"hf://datasets/{WEB}/a.txt")[0], threading.Event()
    monkeypatch.setattr("shardmill.hub.client.TIMEOUT", 0.5)
    hub.fail("resolve", released.wait)
    assert read(file) == b"text" and hub.pauses
    released.set()


def test_a_ranged_reader_acts_as_a_file(hub, listed, large):
    hub.add(WEB, {"noise.bin": NOISE})
    file = listed(f"hf://datasets/{WEB}/noise.bin")[0]
    assert TOKEN.encode() not in pickle.dumps(file)
    file = pickle.loads(pickle.dumps(file))
    sizes = st.sampled_from([-1, 0, 1, 100, 65_536, 200_000])

    @settings(max_examples=15, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(st.none() | st.integers(0, len(NOISE) + 9), sizes), max_size=6))
    def agree(steps):
        model = io.BytesIO(NOISE)
        with file.open() as stream:
            for at, size in steps:
                if at is not None:
                    assert stream.seek(at) == model.seek(at)
                assert stream.read(size) == model.read(size)
                assert stream.tell() == model.tell()

    agree()


@pytest.mark.parametrize("how", [429, 503, "drop", "cut"])
@pytest.mark.parametrize("whole", [False, True])
def test_a_broken_download_goes_on_where_it_stopped(hub, listed, large, how, whole):
    hub.add(WEB, {"noise.bin": NOISE})
    hub.fail("download", how, times=2)
    (file,) = listed(f"hf://datasets/{WEB}/noise.bin")
    assert read(file.in_full() if whole else file) == NOISE
    assert (hub.pauses, hub.bytes_served) == ([1, 2], len(NOISE))


@pytest.mark.parametrize("content", [NOISE, b"small, and not in LFS"], ids=["lfs", "git"])
def test_a_download_with_wrong_bytes_is_named_and_not_kept(hub, listed, content, tmp_path):
    hub.add(WEB, {"data/a.bin": content})
    file = listed(f"hf://datasets/{WEB}/data/a.bin")[0]
    hub.fail("download", "corrupt", times=3)
    with pytest.raises(ShardmillError, match=r"data/a\.bin of `org/web` arrived with the wrong bytes"):
        read(file)
    assert read(file) == content

    (copy,) = (file.store.root / "downloads" / "hub").iterdir()
    hub.reset_counts()
    assert (read(file), hub.requests) == (content, [])
    copy.write_bytes(content[1:])
    assert read(file) == content


def test_a_large_file_that_is_read_through_is_verified(project, hub, large):
    lines = jsonl(random.Random(n).randbytes(500).hex() for n in range(900))
    hub.add(WEB, {"a.jsonl.gz": gzip.compress(lines, 0)})
    (file,) = list_hub(f"hf://datasets/{WEB}/*.gz", SourceSpec(path="x"), Store(project.folder), None).files
    hub.fail("download", "corrupt", skip=1)
    with pytest.raises(ShardmillError, match="wrong bytes"), file.open() as stream:
        while stream.read(10_000):
            pass


@pytest.mark.parametrize("name", ["big.jsonl", "big.parquet"])
def test_a_capped_source_downloads_a_small_part(project, hub, large, name):
    documents = [random.Random(n).randbytes(500).hex() for n in range(6000)]
    data = jsonl(documents) if name.endswith("l") else parquet(documents, rows_per_group=50)
    hub.add(WEB, {name: data})
    source = {"path": f"hf://datasets/{WEB}/{name}", "piece_bytes": 50_000}
    project.recipe({"web": source}, lanes={"web": {"max_tokens": 20_000}})
    project.build()
    assert 0 < len(project.documents("web")) <= 20
    assert set(project.documents("web")) <= set(documents)
    assert hub.bytes_served < len(data) / 3


def test_a_large_file_of_an_uncapped_lane_is_verified(project, hub, large):
    hub.add(WEB, {"big.jsonl": jsonl(texts(9000))})
    project.recipe({"web": {"path": f"hf://datasets/{WEB}/big.jsonl", "piece_bytes": 50_000}})
    hub.fail("download", "corrupt", times=math.inf)
    with pytest.raises(ShardmillError, match=r"big\.jsonl of `org/web` arrived with the wrong bytes"):
        project.build()


@pytest.mark.parametrize("cap", [None, 5000])
def test_a_plan_counts_the_files_that_a_build_downloads(project, hub, large, cap):
    hub.add(WEB, {f"{name}.jsonl": jsonl(texts(9000, name)) for name in "ab"})
    source = {"path": f"hf://datasets/{WEB}/*.jsonl", "piece_bytes": 50_000}
    project.recipe({"web": source}, lanes={"web": {"max_tokens": cap}})
    workspace = Workspace.at(project.folder)
    planned = make_plan(load_recipe(project.path), Settings(workspace=workspace), Progress())
    project.build()
    downloaded = sum(path.stat().st_size for path in workspace.store.root.glob("downloads/hub/*"))
    assert planned.lanes["web"].copied_bytes == downloaded
    assert (downloaded == 0) == bool(cap)


def test_a_refresh_does_only_the_new_work(project, hub):
    first = hub.add(WEB, {"train-0.parquet": parquet(texts(30))})
    project.recipe({"web": f"hf://datasets/{WEB}"})
    project.build()
    before = snapshot(project.out)

    hub.add(WEB, {"README.md": "A card."})
    assert project.build().tokenized == 0
    project.build(recheck=True)
    assert snapshot(project.out) == before

    added = parquet(texts(10, "new"))
    second = hub.add(WEB, {"train-1.parquet": added})
    hub.reset_counts()
    assert project.build().tokenized == 1
    assert hub.bytes_served == len(added) + len("A card.")
    assert project.documents("web") == texts(30) + texts(10, "new")
    assert [pin.revision for pin in Lock.read(project.out / LOCK_FILE).sources["web"]] == [first, second]
    assert f"{first[:12]} {second[:12]}" in (project.out / "README.md").read_text()


def empty_but_for_the_lock(project):
    release = snapshot(project.out)
    for folder in (project.out, project.folder / ".shardmill"):
        shutil.rmtree(folder)
    project.out.mkdir()
    (project.out / LOCK_FILE).write_bytes(release[LOCK_FILE])
    return release


def test_locked_gives_the_same_bytes_after_upstreams_moved_on(project, hub):
    hub.add("org/model", snapshot(project.folder / "tokenizer"), kind="model")
    hub.add(WEB, {"b.jsonl": jsonl(texts(20, "b")), "c.jsonl": jsonl(texts(20, "c"))})
    hub.add("org/other", {"b.jsonl": jsonl(texts(20, "other"))})
    project.recipe(
        {"web": {"path": [f"hf://datasets/{WEB}", "hf://datasets/org/other"]}}, tokenizer="org/model"
    )
    project.build()
    hub.add(WEB, {"a.jsonl": jsonl(texts(20, "a")), "b.jsonl": jsonl(texts(30, "b"))})
    project.build()
    release = empty_but_for_the_lock(project)
    shutil.rmtree(hub.environment["HF_HUB_CACHE"])

    hub.add(WEB, {"a.jsonl": jsonl(["edited"]), "c.jsonl": None, "d.jsonl": jsonl(["new"])})
    hub.add("org/other", {"b.jsonl": jsonl(["edited"])})
    hub.add("org/model", {"tokenizer.json": "{}"}, kind="model")
    project.build(locked=True)
    assert snapshot(project.out) == release


def test_locked_survives_a_squashed_history_only_if_the_files_did(project, hub):
    commit = hub.add(WEB, {"a.jsonl": jsonl(texts(20))})
    project.recipe({"web": f"hf://datasets/{WEB}/*.jsonl"})
    project.build()
    release = empty_but_for_the_lock(project)
    hub.add(WEB, {"b.jsonl": jsonl(["new"])})
    del hub.repo(WEB).commits[commit]
    project.build(locked=True)
    assert snapshot(project.out) == release
    hub.add(WEB, {"a.jsonl": jsonl(texts(21))})
    with pytest.raises(ShardmillError, match=r"a\.jsonl is missing since the lock was written"):
        project.build(locked=True)


def test_forked_workers_read_and_an_unchanged_upstream_costs_one_request(project, hub):
    documents = [f"{n} {'x' * 9000}" for n in range(1000)]  # too large to be downloaded whole
    hub.add(WEB, {"train.jsonl": jsonl(documents)})
    project.recipe(
        {"web": {"path": f"hf://datasets/{WEB}", "piece_bytes": 1 << 20}},
        lanes={"web": {"max_tokens": 10**8}},
    )
    first = project.cli("build", project.path, "--workers", 2, "--json")
    assert first.returncode == 0, first.stderr
    assert sorted(project.documents("web")) == sorted(documents)
    hub.reset_counts()
    second = project.cli("build", project.path, "--json", PYTHONPROFILEIMPORTTIME="1")
    assert not json.loads(second.stdout)["changed"]
    assert [route for route, _ in hub.requests] == ["info"]
    imported = {line.rpartition("|")[2].strip() for line in second.stderr.splitlines()}
    assert "huggingface_hub" in imported and "datasets" not in imported


@pytest.mark.parametrize("pattern", ["data/*.txt", "DATA*/**/*.TXT", "data/*", "*/LICENSE.txt", "**/sub"])
def test_a_glob_takes_what_a_local_one_does(hub, tmp_path, pattern):
    paths = ["data/a.txt", "data/B.TXT", "data/LICENSE.txt", "data/.c.txt", "data/get.py", "data/sub/d.txt"]
    hub.add(WEB, {path: path for path in paths})
    for path in paths:
        (tmp_path / "repo" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "repo" / path).write_text(path)
    local = list_local(pattern, tmp_path / "repo")
    remote = list_hub(f"hf://datasets/{WEB}/{pattern}", SourceSpec(path="x"), Store(tmp_path), None)
    assert names(remote.files) == [read(file).decode() for file in local.files] != []
    assert len(remote.skipped) == len(local.skipped)


def test_a_lock_that_took_a_licence_as_data_still_rebuilds(project, hub):
    hub.add(WEB, {"data/LICENSE.txt": "terms", "data/a.txt": "text"})
    project.recipe(
        {"web": {"path": [f"hf://datasets/{WEB}/data/{name}" for name in ("LICENSE.txt", "a.txt")]}}
    )
    project.build()
    project.recipe({"web": f"hf://datasets/{WEB}/data/*.txt"})
    project.build(locked=True)
    assert project.documents("web") == ["terms", "text"]
    project.build()
    assert project.documents("web") == ["text"]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_one_flipped_bit_in_a_file_that_is_copied_fails_the_build(project, hub, large, monkeypatch, suffix):
    table, out = pa.table({"text": [f"{n} needle {'x' * 100}" for n in range(3000)]}), io.BytesIO()
    if suffix == "parquet":
        pq.write_table(table, out, compression="none", use_dictionary=False)
    else:
        with pa.ipc.new_file(out, table.schema) as writer:
            writer.write_table(table, 1000)
    hub.add(WEB, {f"big.{suffix}": out.getvalue()})
    stream = Repo._stream

    def flipping(repo, commit, entry, start, stop, file):
        stream(repo, commit, entry, start, stop, body := io.BytesIO())
        file.write(body.getvalue().replace(b"1500 needle", b"1500 oeedle"))

    monkeypatch.setattr(Repo, "_stream", flipping)
    project.recipe({"web": {"path": f"hf://datasets/{WEB}/big.{suffix}", "piece_bytes": 4000}})
    with pytest.raises(ShardmillError, match=rf"big\.{suffix} of `org/web` arrived with the wrong bytes"):
        project.build()
