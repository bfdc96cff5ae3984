import gzip
import json
import resource
import shutil
import subprocess
import threading

import pytest

from shardmill.base.disk import locked
from shardmill.base.errors import ShardmillError
from shardmill.building.context import Workspace
from shardmill.tools.gc import collect
from tests.stand_in_hub.contents import jsonl, parquet
from tests.support import BIN, snapshot, texts

LOADER = "def load(folder, cache):\n    (cache / 'page').write_text('x')\n    return [{'text': 'from a loader'}] * 3\n"


def zipped(project, lines):
    data = "".join(json.dumps({"text": line}) + "\n" for line in lines)
    (project.folder / "zip.jsonl.gz").write_bytes(gzip.compress(data.encode()))
    return {"path": "zip.jsonl.gz", "piece_bytes": 500}


def stored(project, kind):
    return {path.name for path in (Workspace.at(project.folder).store.root / kind).glob("*/*")}


def test_only_what_the_release_needs_is_left_and_a_rebuild_tokenizes_nothing(project, shardmill):
    (project.folder / "own.py").write_text(LOADER)
    held_out = {"test": project.jsonl("test.jsonl", texts(3, "held", words=40))}
    sources = {"web": project.jsonl("web.jsonl", texts(20)), "zip": zipped(project, texts(40, "zip"))}
    project.recipe(sources | {"own": {"loader": "own:load"}}, held_out=held_out)
    project.build()
    project.jsonl("web.jsonl", texts(21, "other"))
    zipped(project, [*texts(39, "zip"), "edited"])
    project.recipe(sources, held_out=held_out)
    project.build()
    before, everything = snapshot(project.out), snapshot(project.folder)

    foreseen = shardmill.json("gc", "--dry-run")
    assert snapshot(project.folder) | {".shardmill/in-use": b""} == everything
    found = shardmill.json("gc")
    assert found == foreseen | {"dry_run": False}
    assert found["bytes"] == sum(map(len, everything.values())) - sum(
        map(len, snapshot(project.folder).values())
    )
    assert [found["freed"][kind]["count"] for kind in ("pieces", "blobs", "downloads")] == [3, 2, 1]
    assert shardmill.json("gc")["bytes"] == 0

    kept = {kind: stored(project, kind) for kind in ("pieces", "blobs", "notes")}
    assert project.build(recheck=True).tokenized == 0
    assert {kind: stored(project, kind) for kind in kept} == kept
    assert snapshot(project.out) == before


def test_a_release_that_is_gone_frees_only_its_own(project, shardmill):
    shared = {"web": project.jsonl("web.jsonl", texts(20))}
    project.recipe(shared | {"more": project.jsonl("more.jsonl", texts(9, "more"))}, name="gone")
    shutil.rmtree(project.build().folder)
    project.recipe(shared)
    project.build()
    found = shardmill.json("gc")
    assert found["releases"] == ["out/demo"]
    assert (found["freed"]["pieces"]["count"], found["freed"]["work folders"]["count"]) == (1, 1)
    assert project.build(recheck=True).tokenized == 0
    shutil.rmtree(project.out)
    assert "No release needs the store" in shardmill("gc")
    assert snapshot(project.folder / ".shardmill") == {"in-use": b""}
    assert not list(project.folder.glob("out/.*.history/*/"))


def test_leftovers_go_and_nothing_outside_the_store_is_touched(project, shardmill):
    project.recipe({"web": project.jsonl("web.jsonl", texts(20))})
    project.build()
    root, mine = Workspace.at(project.folder).store.root, project.folder / "mine"
    (work,) = (root / "releases").iterdir()
    leftovers = [root / "pieces/ab/.ab.1.partial", work / "units/.cd.2.partial/ids"]
    others = [
        mine / "file",
        mine / ".x.partial",
        project.folder / "out/.y.partial",
        project.folder / ".shardmill/z",
    ]
    for path in leftovers + others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x")
    for link in ("pieces/zz", "downloads", "releases/link", "pieces/ab/link"):
        (root / link).symlink_to(mine)
    assert shardmill.json("gc")["freed"]["leftovers"]["count"] == 2
    assert [path.exists() for path in leftovers + others] == [False] * 2 + [True] * 4


def test_a_release_in_mid_swap_is_kept(project, shardmill):
    project.recipe({"web": project.jsonl("web.jsonl", texts(20))})
    project.build()
    project.out.rename(project.out.with_name(".demo.previous"))
    assert shardmill.json("gc")["bytes"] == 0


@pytest.mark.parametrize(
    ("needs", "message"), [("{", "nothing was freed"), ('{"format": 9}', "newer Shardmill")]
)
def test_nothing_goes_when_a_releases_needs_cannot_be_read(project, shardmill, needs, message):
    project.recipe({"web": project.jsonl("web.jsonl", texts(20))})
    project.build()
    next(project.folder.rglob("needs.json")).write_text(needs)
    with pytest.raises(ShardmillError, match=message):
        shardmill("gc")
    assert len(stored(project, "pieces")) == 1


def test_it_waits_for_a_build(project):
    project.recipe({"web": project.jsonl("web.jsonl", texts(20))})
    shutil.rmtree(project.build().folder)
    workspace, waiting = Workspace.at(project.folder), threading.Event()
    collector = threading.Thread(target=collect, args=(workspace, False, waiting.set))
    with locked(workspace.store_lock, shared=True):
        collector.start()
        assert waiting.wait(30)
        assert stored(project, "pieces")
    collector.join()
    assert not stored(project, "pieces")


def test_a_folder_without_a_store_gets_none(project, shardmill):
    assert shardmill.json("gc")["bytes"] == 0
    assert not (project.folder / ".shardmill").exists()


def test_only_the_copies_of_replaced_upstream_files_go(project, shardmill, upstream):
    upstream.add("org/web", {"a.jsonl": jsonl(texts(9)), "b.parquet": parquet(texts(9, "old"))})
    project.recipe({"web": "hf://datasets/org/web/*"})
    project.build()
    upstream.add("org/web", {"b.parquet": parquet(texts(9, "new"))})
    project.build()
    found = shardmill.json("gc")
    assert (found["freed"]["downloads"]["count"], found["kept"]["downloads"]["count"]) == (1, 2)
    upstream.reset_counts()
    assert project.build(recheck=True).tokenized == 0
    assert [route for route, _ in upstream.requests] == ["info"]


@pytest.mark.parametrize("name", ["web.csv", "web.json"])
def test_the_copies_of_a_table_in_use_are_kept(project, shardmill, name):
    table = "text\n" + "\n".join(texts(30)) if name.endswith("csv") else json.dumps(texts(30))
    (project.folder / name).write_text(table)
    project.recipe({"web": {"path": name, "piece_bytes": 300}})
    project.build()
    assert shardmill.json("gc")["bytes"] == 0


def test_the_copy_of_a_compressed_text_is_kept_over_two_builds_and_goes_with_its_file(project, shardmill):
    def write(tag):
        (project.folder / "web.txt.gz").write_bytes(gzip.compress("\n".join(texts(40, tag)).encode()))

    write("first")
    project.recipe({"web": "web.txt.gz"})
    project.build()
    first = stored(project, "blobs")
    for _ in range(2):
        assert first and shardmill.json("gc")["freed"]["blobs"]["count"] == 0
        assert project.build(recheck=True).tokenized == 0
    write("other")
    project.build(allow_shrink=True)
    shardmill("gc")
    assert stored(project, "blobs") and first.isdisjoint(stored(project, "blobs"))


def test_it_frees_room_on_a_disk_that_takes_no_more(project):
    for number in range(40):  # many small files, which the store packs
        project.jsonl(f"web/{number}.jsonl", texts(3, f"file{number}"))
    project.recipe({"web": "web", "large": project.jsonl("large.jsonl", texts(2000))})
    project.build()
    project.jsonl("web/0.jsonl", texts(3, "edited"))
    project.jsonl("large.jsonl", texts(2000, "new"))
    project.build()
    before = sum(map(len, snapshot(project.folder).values()))
    done = subprocess.run(
        [BIN / "shardmill", "gc", "--keep", "1"],
        cwd=project.folder,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
    )
    assert done.returncode == 0, done.stderr
    assert before - sum(map(len, snapshot(project.folder).values())) > 500_000
    assert project.build(recheck=True).tokenized == 0
