"""`PUBLISH_KILLS=20 pytest tests/tools/publish/test_kills.py` kills each kind of publish 20 times."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from shardmill.release.manifest import release_digest
from tests.stand_in_s3 import s3
from tests.support import chats, snapshot
from tests.tools.publish.oracle import releases_in
from tests.tools.publish.test_publish import REPO, build, receipt

__all__ = ["s3"]


@pytest.mark.parametrize(("kind", "kills"), [("lfs", 4), ("xet_staged", 0), ("folder", 6), ("s3", 0)])
def test_a_kill_at_any_point_leaves_the_old_release_or_the_new(project, hub, request, kind, kills):
    kills, rng = int(os.environ.get("PUBLISH_KILLS", kills)), random.Random(kind)
    if not kills:
        pytest.skip("each round starts a client that is slow to start: set PUBLISH_KILLS")
    if kind == "xet_staged":
        hub.use_xet()
    if kind in ("lfs", "xet_staged"):
        keys, held, modules = {"repo": REPO}, lambda: hub.files(REPO), ["shardmill.tools.publish.hub"]
    else:
        server, folder = request.getfixturevalue("s3") if kind == "s3" else None, project.folder / "mounted"
        keys, modules = {"url": server.url if server else folder.as_uri()}, ["s3fs" if server else "fsspec"]
        held = lambda: releases_in(server.files() if server else snapshot(folder))[0]  # noqa: E731
    releases = [build(project, publish=keys, keep_releases=1)]
    digests, aside = [release_digest(project.out)], project.out.rename(project.folder / "aside")
    project.jsonl("talk.jsonl", chats(5, "later"), "a")
    releases += [build(project, publish=keys, keep_releases=1)]
    digests += [release_digest(project.out)]

    def swap():
        for a, b in (
            (project.out, project.folder / "x"),
            (aside, project.out),
            (project.folder / "x", aside),
        ):
            a.rename(b)

    command = [sys.executable, Path(__file__).with_name("killed.py"), *modules]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    staged = {"ADVISED_FILES": "2"} if kind == "xet_staged" else {}
    with subprocess.Popen(command, cwd=project.folder, env=os.environ | staged, **pipes) as process:

        def publish_until(step):
            print(step, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        int(publish_until(-1))
        swap()
        steps, outcomes = int(publish_until(-1)), []
        while len(outcomes) < kills:
            if held() == snapshot(project.out):
                swap()
            ended = publish_until(rng.randrange(steps))
            with hub.lock:
                now = releases.index(held())
            assert receipt(project) in (None, digests[now])
            if ended == "killed":
                outcomes.append(releases[now] == snapshot(project.out))
            else:
                assert ended.isdecimal() and releases[now] == snapshot(project.out)
        int(publish_until(-1))
    print(f"{kind}: {sum(outcomes)} of {kills} kills came after the switch")
    assert held() == snapshot(project.out) and receipt(project) == release_digest(project.out)
    assert sorted(os.listdir(project.out.parent)) == [".demo.history", "demo"]
    assert all(list(repo.branches) == ["main"] for repo in hub.repos.values())
    assert kills < 20 or set(outcomes) == {False, True}
