"""Validation and finished shards outlast new names, and sources that are missing for a while."""

import json

import pytest

from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.base.notes import PREFIX
from tests.building.oracle import decode
from tests.support import snapshot, texts

pytestmark = pytest.mark.usefixtures("in_process")
LAYOUTS = {
    "flat": {"val_tokens": 200},
    "packed": {"seq_len": 128, "rows_per_shard": 30, "val_documents": 8},
    "rows": {"seq_len": 32, "val_documents": 6},
}


class Refreshed:
    """Two sources that have each had a refresh, so that a split chosen afresh would be another."""

    def __init__(self, project, layout):
        self.project, self.layout = project, layout
        for part in ("1", "2"):
            for source in "ab":
                project.jsonl(f"{source}/{part}.jsonl", texts(30, f"{source}{part}"))
            self.build()
        self.split, self.shards = self.validation(), self.data()

    def build(self, name="main", a="a", b="b", **keys):
        lanes = {"lanes": [a, b]} if self.layout == "rows" else {"mix": {a: 0.5, b: 0.5}}
        sets = {name: {"layout": self.layout, **LAYOUTS[self.layout], **lanes}}
        self.project.recipe({a: {"path": "a/*", "optional": True}, b: "b"}, sets=sets, **keys)
        self.name = name
        return [line for line in self.project.build().changes if line.startswith(PREFIX)]

    def validation(self):
        return sorted(
            each for lane in decode(self.project.out, self.name).validation.values() for each in lane
        )

    def data(self):
        files = snapshot(self.project.out).items()
        return sorted(data for name, data in files if name.endswith((".u32", ".npz", ".npy", ".spans")))


@pytest.fixture(params=LAYOUTS)
def refreshed(request, project):
    return Refreshed(project, request.param)


def test_new_names_change_no_shard(refreshed):
    (refreshed.project.folder / "a/1.jsonl").rename(refreshed.project.folder / "a/9.jsonl")
    for names in [("other", "a", "b"), ("other", "b", "a"), ("third", "x", "y")]:
        assert refreshed.build(*names) == []
        assert refreshed.data() == refreshed.shards


def test_a_source_that_misses_a_build_returns_as_it_was(refreshed):
    folder = refreshed.project.folder
    (folder / "a").rename(folder / "away")
    assert "no longer in the lane. They may return" in refreshed.build()[0]
    (folder / "away").rename(folder / "a")
    refreshed.build()
    assert refreshed.data() == refreshed.shards


def test_copies_of_a_missing_sources_validation_stay_out_of_training(project):
    refreshed = Refreshed(project, "flat")
    project.jsonl("b/3.jsonl", texts(30, "a1"))
    (project.folder / "a").rename(project.folder / "away")
    refreshed.build()
    trained = decode(project.out, "main").train["b"]
    assert any(each.startswith(b"a1") for each in trained)
    assert not set(trained) & set(refreshed.split)


def test_a_new_seed_keeps_the_split(refreshed):
    assert refreshed.build(seed=5) == []
    assert refreshed.validation() == refreshed.split


def test_a_new_seed_that_moves_a_cap_off_the_split_is_a_warning(project):
    source = {"a": {"path": project.jsonl("a.jsonl", texts(300)), "piece_bytes": 512}}
    sets = {"main": {"layout": "flat", "val_tokens": 200, "mix": {"a": 1}}}
    for seed in (0, 1):
        project.recipe(source, lanes={"a": {"max_tokens": 900}}, sets=sets, seed=seed)
        changes = project.build().changes
    assert changes[0].startswith(f"{PREFIX}Set `main`: the validation split of `a` changed")


def test_changes_name_what_was_renamed(project):
    project.jsonl("a/1.jsonl", texts(9))
    project.recipe({"a": "a"})
    project.build()
    (project.folder / "a/1.jsonl").rename(project.folder / "a/2.jsonl")
    project.recipe({"b": "a"})
    assert project.build().changes == [
        "Source `b` has the files that were in `a`.",
        "Source `b`, renamed: 1.jsonl to 2.jsonl.",
    ]


def test_a_lock_of_format_1_follows_renames(refreshed):
    path = refreshed.project.out / LOCK_FILE
    lock = json.loads(path.read_text()) | {"format": 1}
    for pinned in lock["sets"].values():
        for key in ("layout", "lanes", "corpora"):
            pinned.pop(key, None)
    path.write_text(json.dumps(lock, indent=2) + "\n")
    assert refreshed.build("other", "x", "y") == []
    assert refreshed.validation() == refreshed.split
    if refreshed.layout == "rows":
        assert Lock.read(path).sets["other"].standalone == ("x/1", "y/1")


def test_upstream_files_stay_pinned_through_renames_and_as_held_out_texts(project, upstream):
    exam = json.dumps({"text": " ".join(f"question{n}" for n in range(20))}) + "\n"
    data = "".join(json.dumps({"text": text}) + "\n" for text in texts(9)) + exam
    upstream.add("org/web", {"1.jsonl": data})
    commit = upstream.add("org/exam", {"test.jsonl": exam})
    held_out = {"exam": "hf://datasets/org/exam/test.jsonl"}
    project.recipe({"a": "hf://datasets/org/web/1.jsonl"}, held_out=held_out)
    project.build()
    upstream.add("org/web", {"2.jsonl": data})
    upstream.add("org/exam", {"README.md": "A later commit."})
    project.recipe({"a": "hf://datasets/org/web/2.jsonl"}, held_out=held_out)
    project.build()
    before = snapshot(project.out)
    assert [pin.revision for pin in Lock.read(project.out / LOCK_FILE).held_out_files["exam"]] == [commit]
    upstream.add("org/exam", {"test.jsonl": exam.replace("question", "answer")})
    project.build(locked=True)
    assert snapshot(project.out) == before
    assert len(project.documents("a")) == 9
    project.build(allow_shrink=True)
    assert len(project.documents("a")) == 10


def test_a_lane_that_leaves_is_said_to_take_its_validation_split(project):
    sources = {name: project.jsonl(f"{name}.jsonl", texts(40, name)) for name in "ab"}
    project.recipe(sources, sets={"main": {"layout": "flat", "val_tokens": 50}})
    project.build()
    project.recipe({"a": sources["a"]}, sets={"main": {"layout": "flat", "val_tokens": 80}})
    (note,) = [line for line in project.build().changes if "`b`" in line and line.startswith(PREFIX)]
    assert "the lane `b` has left, and its validation split with it" in note
