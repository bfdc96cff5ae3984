"""`PUBLISH_RACES=50 pytest tests/tools/publish/test_race.py -s` races two publishers 50 times at each destination."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.tools.publish.bucket_publishing import BucketDestination
from shardmill.tools.publish.hub import HubDestination
from shardmill.tools.storage import Storage
from tests.stand_in_s3 import s3
from tests.support import Project, snapshot, texts
from tests.tools.publish.oracle import releases_in, unnamed_objects
from tests.tools.publish.test_publish import REPO, build, send

__all__ = ["s3"]


def attempt(project, **options):
    try:
        return send(project, **options)
    except ShardmillError as error:
        return error


@pytest.mark.parametrize(("kind", "rounds"), [("folder", 4), ("s3", 1), ("hub", 2), ("hub_staged", 1)])
def test_of_two_publishers_one_wins_and_the_other_is_told(
    tmp_path, request, monkeypatch, in_process, kind, rounds
):
    rounds, rng = int(os.environ.get("PUBLISH_RACES", rounds)), random.Random(kind)
    if kind.startswith("hub"):
        hub, keys, destination = request.getfixturevalue("hub"), {"repo": REPO}, HubDestination
        hub.limits.commits = 10**6
        monkeypatch.setattr("shardmill.hub.limits.ADVISED_FILES", 2 if kind == "hub_staged" else 100)
    else:
        server, folder = request.getfixturevalue("s3") if kind == "s3" else None, tmp_path / "mounted"
        keys, destination = {"url": server.url if server else folder.as_uri()}, BucketDestination
    barrier, real_send = threading.Barrier(2, timeout=60), destination.send

    def send_together(self, difference):
        """Both have compared with the same release. Then they go at once, or one is up to a publish ahead."""
        barrier.wait()
        time.sleep(rng.choice([0, 0, rng.random() * (0.02 if kind == "folder" else 0.5)]))
        return real_send(self, difference)

    monkeypatch.setattr(destination, "send", send_together)
    projects, won, wins = [Project(tmp_path / name) for name in "ab"], [], [0, 0]
    for number in range(rounds):
        for project in projects:
            project.jsonl("web.jsonl", texts(2, f"{project.folder.name} {number}"), "a")
            project.jsonl("both.jsonl", texts(2, f"both {number}"), "a")  # new files that they share
        releases = [build(project, "web", "both", publish=keys) for project in projects]
        with ThreadPoolExecutor(2) as pool:
            # The last round's loser has not seen the winner's release.
            outcomes = list(pool.map(lambda project: attempt(project, replace=bool(won)), projects))
        (loser,) = [at for at, outcome in enumerate(outcomes) if isinstance(outcome, ShardmillError)]
        assert "another publish put there during this one. Nothing was published" in str(outcomes[loser])
        won.insert(0, releases[1 - loser])
        wins[1 - loser] += 1
        if kind.startswith("hub"):
            assert [commit.files for commit in hub.commits(REPO)] == won[::-1]
            assert list(hub.repo(REPO).branches) == ["main"]
        else:
            stored = server.files() if server else snapshot(folder)
            assert releases_in(stored) == won[:3] and not unnamed_objects(stored)
    print(f"{kind}: {rounds} rounds, won {wins[0]} to {wins[1]}")


def test_a_slow_clean_up_spares_the_next_publish(project, in_process, monkeypatch):
    """The later one brings back files that the earlier one is about to delete."""
    place, other = project.folder / "mounted", Project(project.folder / "other")
    keys = {"publish": {"url": place.as_uri()}, "keep_releases": 1}
    build(project, "old", **keys)
    send(project)
    build(project, "new", **keys)
    release, delete, once = build(other, "old", **keys), Storage.delete, threading.Lock()
    monkeypatch.setattr("shardmill.tools.storage.STREAMS", 1)

    def delete_late(self, name):
        if once.acquire(blocking=False):
            send(other, replace=True)
        delete(self, name)

    monkeypatch.setattr(Storage, "delete", delete_late)
    send(project)
    assert releases_in(snapshot(place)) == [release] and not unnamed_objects(snapshot(place))
