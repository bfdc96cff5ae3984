"""Sets at URLs: the same batches as from a folder, through a bounded cache and a server that goes wrong."""

import itertools
import json
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.reader import open_set
from shardmill.reader.cache import Cache
from tests.reader.releases import LAYOUTS, in_streams
from tests.reader.server import FAULTS, Server
from tests.reader.test_resuming import batches, every_layout, take
from tests.stand_in_s3 import s3
from tests.support import ROOT, Project, chats, texts

__all__ = ["s3"]


@pytest.fixture(autouse=True)
def impatient(monkeypatch, tmp_path):
    monkeypatch.setattr("shardmill.reader.transports.FIRST_PAUSE", 0.001)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server(release):
    with Server(release) as server:
        yield server


def same(url, folder, name=None, steps=12, **keys):
    remote, local = open_set(url, name, **keys), open_set(folder, name)
    return take(batches(remote, 5, 1, 1, 2), steps) == take(batches(local, 5, 1, 1, 2), steps)


def cached_bytes(folder):
    total = 0
    for path in list(Path(folder, "parts").iterdir()):
        try:
            total += path.stat().st_size
        except FileNotFoundError:
            continue
    return total


@every_layout
def test_a_url_gives_what_the_folder_gives(server, release, layout, tmp_path):
    assert same(server.url, release, layout)
    remote, local = pickle.loads(pickle.dumps(open_set(server.url, layout))), open_set(release, layout)
    keys = {"seq_len": 200} if layout == "flat" else {}
    assert take(remote.validation(2, **keys), 99) == take(local.validation(2, **keys), 99)
    assert batches(remote, 3).trace(4) == batches(local, 3).trace(4)
    assert batches(remote, 3).state_dict(2) == batches(local, 3).state_dict(2)
    assert cached_bytes(tmp_path / "caches/shardmill") > 1000


def published(project, shardmill, **destination):
    project.recipe({"a": project.jsonl("a.jsonl", texts(80))}, publish=destination)
    project.build()
    shardmill("publish", "recipe.yaml")
    return shutil.copytree(project.out, project.folder / "first")


def check_pinning(project, shardmill, url, first):
    pinned, digest = open_set(url), shardmill.json("log", "recipe.yaml")["releases"][0]["digest"]
    project.jsonl("a.jsonl", texts(80, "later"), "a")
    project.build()
    shardmill("publish", "recipe.yaml")
    assert take(batches(pinned, 4), 9) == take(batches(open_set(first), 4), 9)
    assert same(url, project.out) and open_set(url).revision != pinned.revision
    assert same(url, first, revision=pinned.revision) and same(url, first, revision=digest[:12])
    with pytest.raises(ShardmillError, match="has no re"):
        open_set(url, revision="0" * 12)


def test_a_published_release_is_pinned_over_http(project, shardmill):
    first = published(project, shardmill, url=(project.folder / "bucket").as_uri())
    with Server(project.folder) as server:
        check_pinning(project, shardmill, f"{server.url}/bucket/", first)
        (project.folder / "bucket/shardmill-release.json").write_text(
            '{"form'
        )  # as a killed publish may leave it
        assert same(f"{server.url}/bucket", project.out)


def test_a_published_release_is_pinned_in_a_bucket(project, shardmill, s3):
    check_pinning(project, shardmill, f"{s3.url}/demo", published(project, shardmill, url=f"{s3.url}/demo"))
    s3.before = lambda method, path: 403
    with pytest.raises(ShardmillError, match="access was refused"):
        open_set(f"{s3.url}/demo")


def test_a_published_release_is_pinned_on_the_hub(project, shardmill, hub, monkeypatch):
    first = published(project, shardmill, repo="me/demo")
    check_pinning(project, shardmill, "hf://datasets/me/demo", first)
    monkeypatch.setenv("HF_TOKEN", "")
    with pytest.raises(ShardmillError, match="HF_TOKEN"):
        open_set("hf://datasets/me/demo")


@pytest.mark.parametrize(
    "archive", sorted((ROOT / "tests/compatibility").glob("*.tar.xz")), ids=lambda p: p.name
)
def test_a_release_of_an_earlier_format_is_streamed_and_checked(archive, tmp_path):
    with tarfile.open(archive) as opened:
        opened.extractall(tmp_path, [each for each in opened if "out/frozen" in each.name], filter="data")
    with Server(folder := tmp_path / "out/frozen") as server:
        assert all(same(server.url, folder, name) for name in LAYOUTS)
        server.fault = lambda name: "corrupt" if name.endswith(".u32") else None
        with pytest.raises(ShardmillError, match=r"\.u32 arrived 3 times"):
            same(server.url, folder, "flat", cache=tmp_path / "other")


@every_layout
def test_it_survives_a_server_that_drops_stalls_truncates_and_corrupts(server, release, layout, monkeypatch):
    monkeypatch.setattr("shardmill.reader.transports.TIMEOUT", 0.4)
    rng, spoiled, seen = random.Random(0), Counter(), Counter()
    faults = itertools.cycle(rng.sample(FAULTS, len(FAULTS)))

    def fault(name):
        spoiled[name] += 1
        if spoiled[name] in (1, 2):
            seen[how := next(faults)] += 1
            return how
        return None

    server.fault = fault
    assert same(server.url, release, layout, steps=30) and seen.keys() == set(FAULTS)


@pytest.mark.parametrize("fault", [*FAULTS, 404, 403])
def test_a_fault_that_stays_is_an_error_that_names_the_file(server, fault, monkeypatch):
    data = open_set(server.url.replace("//", "//me:secret@") + "?key=secret", "packed").batches(40)
    monkeypatch.setattr("shardmill.reader.transports.TIMEOUT", 0.05 if fault == "stall" else 30)
    spoiled = itertools.chain(
        [fault] * 4, itertools.repeat("drop" if fault in ("stall", "truncate") else fault)
    )
    # Halves that kept coming would make a whole file in the end.
    server.fault = lambda name: next(spoiled) if "00002.npz" in name else None
    with pytest.raises(ShardmillError, match=r"packed/shard-00002\.npz") as failure:
        next(data)
    assert "secret" not in str(failure.value)
    assert server.requests[-1][1]["Authorization"] == "Basic bWU6c2VjcmV0"
    server.fault = lambda name: None
    assert len(next(data)["input_ids"]) == 40 and data.state_dict()["step"] == 1


def test_a_broken_download_goes_on_where_it_broke(server, release):
    data, size = (
        open_set(server.url, "packed").batches(40),
        (release / "packed/shard-00001.npz").stat().st_size,
    )
    faults = iter([None, "truncate"])  # the first request asks for the size
    server.fault = lambda name: next(faults, None) if name.endswith("00001.npz") else None
    data._contents.files.size("packed/shard-00001.npz")
    next(data)
    ranges = [headers["Range"] for name, headers in server.requests if name.endswith("00001.npz")]
    assert ranges[1:] == [f"bytes=0-{size - 1}", f"bytes={size // 2}-{size - 1}"]


def test_a_server_without_ranges_and_a_damaged_cache_do_no_harm(server, release, tmp_path):
    server.fault = lambda name: "whole"
    assert same(server.url, release, "flat", cache=tmp_path)
    for number, path in enumerate(tmp_path.glob("parts/*.*")):
        path.write_bytes(bytes(path.stat().st_size - number % 2))
    assert same(server.url, release, "flat", cache=tmp_path)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Small blocks stand for those of a large release."""
    project = Project(tmp_path_factory.mktemp("large"))
    sources = {
        "a": project.jsonl("a.jsonl", texts(1000, "a", 200)),
        "b": project.jsonl("b.jsonl", chats(400)),
    }
    sets = {
        "flat": {"layout": "flat", "mix": {"a": 1}, "seq_len": 64, "shard_tokens": 200_000},
        "chats": {"layout": "flat", "mix": {"b": 0.5, "a": 0.5}, "seq_len": 300, "files": "per_shard"},
        "packed": {"layout": "packed", "lanes": ["a"], "seq_len": 257, "rows_per_shard": 64},
        "rows": {"layout": "rows", "lanes": ["a"], "seq_len": 50, "short_rows": 0.1},
    }
    project.recipe(sources, sets={name: spec | {"folder": name} for name, spec in sets.items()})
    with pytest.MonkeyPatch.context() as patch:
        small_blocks(patch)
        project.build()
    return project.out


def small_blocks(monkeypatch):
    for module in ("shard_formats.checksums", "reader.contents", "reader.ahead"):
        monkeypatch.setattr(f"shardmill.{module}.BLOCK_SLOTS", 2048)
    in_streams(monkeypatch, streams=4, chunk_slots=16384, planned=999)
    monkeypatch.setattr("shardmill.reader.batches.PLANNED_SLOTS", 16384)


@pytest.mark.parametrize("name", ["flat", "packed", "rows"])
def test_four_machines_download_the_release_about_once_within_their_limits(
    large, name, tmp_path, monkeypatch
):
    small_blocks(monkeypatch)
    monkeypatch.setattr("shardmill.reader.ahead.ROUNDED", 1)
    size = sum(path.stat().st_size for path in (large / name).rglob("*.*"))
    with Server(large) as server:
        for rank in range(4):
            data = open_set(server.url, name, cache=tmp_path / str(rank), cache_limit=size // 6)
            server.sent[-3:] = []  # the manifest, twice, and the index
            local = open_set(large, name).batches(64, 0, rank, 4, epochs=1)
            for batch, wanted in zip(data.batches(64, 0, rank, 4, epochs=1), local, strict=True):
                assert all(np.array_equal(batch[key], wanted[key]) for key in wanted)
            assert size // 16 < cached_bytes(tmp_path / str(rank)) <= size // 6
    assert size * 0.95 < sum(server.sent) < size * 1.3


@pytest.mark.parametrize("name", ["chats", "rows"])
def test_a_large_folder_is_checked_by_blocks(large, name, tmp_path, monkeypatch):
    small_blocks(monkeypatch)
    copy = shutil.copytree(large, tmp_path / "copy")
    wanted = take(open_set(copy, name).batches(500, epochs=3), 999)
    monkeypatch.setattr("shardmill.reader.layouts.CHECKED_WHOLE", 0)
    assert take(open_set(copy, name).batches(500, epochs=3), 999) == wanted
    for pattern in ["documents/*.spans", *(["a-*.u32", "*.mask.u8"] if name == "chats" else ["*.npy"])]:
        data = (path := min((copy / name).glob(pattern))).read_bytes()
        path.write_bytes(data[:9001] + bytes([data[9001] ^ 1]) + data[9002:])
        with pytest.raises(ShardmillError, match=f"{path.name} is damaged"):
            take(open_set(copy, name).batches(500, epochs=3), 999)
        path.write_bytes(data)


def test_a_limit_that_is_too_small_names_the_least(server):
    with pytest.raises(ShardmillError, match=r"Give at least 1,048,576\."):
        open_set(server.url, "rows", cache_limit=1000).batches(1)
    assert next(open_set(server.url, "rows", cache_limit=1048576.0).batches(1))


FILLER = """
import random, sys, time
from pathlib import Path
from shardmill.reader.cache import Cache

def download(file):
    while (size := file.seek(0, 2)) < 4000:
        file.write(bytes([key]) * min(1000, 4000 - size))
        time.sleep(0.001)

cache, rng = Cache(Path(sys.argv[1]), 30_000), random.Random(sys.argv[2])
while True:
    key = rng.randrange(20)
    assert cache.read(f"{key:032x}", 4000, download) == bytes([key]) * 4000
    print(flush=True)
"""


def test_processes_share_a_cache_that_stays_under_its_limit_through_kills(tmp_path):
    cache, running = Cache(tmp_path, 30_000), []
    try:
        for seed in range(3):
            command = [sys.executable, "-c", FILLER, tmp_path, str(seed)]
            running.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        for process in running:
            for _ in range(60):
                assert process.stdout.readline()
                with cache._counter():  # so that the folder is not counted in the middle of an eviction
                    assert cached_bytes(tmp_path) <= 30_000
            process.kill()
            assert process.wait() == -signal.SIGKILL
    finally:
        for process in running:
            process.kill()
            process.communicate()
    assert len(cache.read("f" * 32, 29_000, lambda file: file.write(bytes(29_000)))) == 29_000
    assert cached_bytes(tmp_path) <= 30_000


def test_a_part_is_downloaded_once_however_many_want_it(tmp_path):
    cache, calls = Cache(tmp_path, 1000), []

    def download(file):
        calls.append(time.sleep(0.05))
        file.write(b"abc")

    threads = [threading.Thread(target=cache.read, args=["0" * 32, 3, download]) for _ in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(calls) == 1 and cache.read("0" * 32, 3, download) == b"abc"


def test_a_machine_with_only_numpy_reads_a_published_release(project, shardmill, tmp_path_factory):
    """As after `pip install --no-deps`: `-S` hides every package but those linked here."""
    first, slim = (
        published(project, shardmill, url=(project.folder / "bucket").as_uri()),
        tmp_path_factory.mktemp("slim"),
    )
    for folder in (*Path(np.__file__).parents[1].glob("numpy*"), ROOT / "shared/shardmill"):
        (slim / folder.name).symlink_to(folder)
    script = """
import sys, shardmill
print(next(shardmill.open_set(sys.argv[1]).batches(2, seq_len=9))["input_ids"].tolist())
for url in ("hf://datasets/me/demo", "s3://bucket/demo"):
    try:
        shardmill.open_set(url)
    except shardmill.ShardmillError as error:
        print(error)
"""
    with Server(project.folder / "bucket") as server:
        command = [sys.executable, "-S", "-E", "-c", script, server.url]
        rows, hub, bucket = subprocess.check_output(command, cwd=slim, text=True, env=os.environ).splitlines()
    assert json.loads(rows) == next(open_set(first).batches(2, seq_len=9))["input_ids"].tolist()
    assert "pip install huggingface_hub" in hub and "pip install s3fs" in bucket


def test_mistakes_are_refused(server, release):
    for url, keys, message in [
        (f"{server.url}/flat", {}, "holds no Shardmill release"),
        (server.url, {}, "Pass `name`"),
        (server.url, {"revision": "abc"}, "no `revision` to choose"),
        (server.url, {"cache_limit": "50GB"}, "`cache_limit` must be"),
        (server.url, {"cache": release / "README.md"}, "Give another `cache`"),
        (Path(server.url), {}, "as a string"),
        ("hf://me/demo", {}, "hf://datasets/owner/name"),
        (release, {"revision": "abc"}, "goes with a URL"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            open_set(url, **keys)
