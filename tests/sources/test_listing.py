import gzip
import os
import shutil

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.sources.paths import list_local
from shardmill.sources.splits import split_of
from tests.stand_in_hub.contents import jsonl
from tests.support import snapshot, texts

DATA = ["B.JSONL", "a.jsonl", "c.csv.gz", "part-0", "spark.jsonl/part-1", "sub/d.jsonl"]
OTHER = ["README.md", "LICENSE.txt", "dataset_info.json", "get.py", ".DS_Store", ".git/x.json", "~$c.csv"]


def tree(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def names(pattern, base, format=None):
    return [file.name for file in list_local(pattern, base, format).files]


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("data", DATA),
        ("data/*", DATA),
        ("data/**", DATA),
        ("data/*.jsonl", ["B.JSONL", "a.jsonl", "spark.jsonl/part-1"]),
        ("data/**/[ad].jsonl", ["a.jsonl", "sub/d.jsonl"]),
        ("data\\sub\\*.jsonl", ["d.jsonl"]),
        ("data/*.json", []),
        ("data/README.md", ["README.md"]),
        ("*/README.md", ["data/README.md"]),
        ("none/*", []),
    ],
)
def test_folders_and_patterns_take_all_data_and_nothing_else(tmp_path, pattern, found):
    tree(tmp_path / "data", DATA + OTHER)
    assert names(pattern, tmp_path) == found


def test_code_is_data_when_the_format_says_so(tmp_path):
    tree(tmp_path, ["a.py", "README.md"])
    assert names(".", tmp_path, "document") == ["a.py"]


def test_links_are_followed_once_and_a_dead_one_is_refused(tmp_path):
    tree(tmp_path, ["data/a.txt", "far/b.txt"])
    (tmp_path / "data/far").symlink_to("../far")
    (tmp_path / "data/loop").symlink_to(".")
    assert names("data", tmp_path) == ["a.txt", "far/b.txt"]
    (tmp_path / "data/dead.txt").symlink_to("gone")
    with pytest.raises(ShardmillError, match=r"dead.txt .* link to nothing"):
        names("data", tmp_path)


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "a.jsonl")
    with pytest.raises(ShardmillError, match="pipe"):
        names("a.jsonl", tmp_path)


def test_a_file_of_unknown_kind_in_a_folder_is_named(project):
    project.jsonl("data/a.jsonl", texts(3))
    (project.folder / "data/more.dat").write_text("one\ntwo\n")
    project.recipe({"s": "data"})
    with pytest.raises(ShardmillError, match=r"more.dat is in no known format"):
        project.build()


def test_the_working_folder_as_a_source_leaves_out_the_build_itself(project):
    project.jsonl("out/mine.jsonl", texts(3))
    project.recipe({"s": "."})
    for _ in range(2):
        project.build()
        assert project.documents("s") == texts(3)


def test_a_folder_from_save_to_disk(project):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"text": texts(20, name)}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(project.folder / "saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(project.folder / "saved/train").map(lambda row: {"text": "cached"})
    for path in ("saved", "saved/train"):
        project.recipe({"s": path})
        project.build()
        assert project.documents("s") == texts(20, "train")
    (project.folder / "saved/test").rename(project.folder / "saved/unsupervised")
    project.recipe({"s": "saved"})
    with pytest.raises(ShardmillError, match="holds the splits train, unsupervised"):
        project.build()


def notes_of(outcome):
    return {note.kind: note for note in outcome.index.notes if note.kind.endswith("_files")}


def test_skipped_files_are_counted_and_known_side_files_apart(project):
    project.jsonl("data/a.jsonl", texts(3))
    tree(project.folder / "data", ["README.md", "logo.png", "get.py", "sub/secret.py", "run.sh", "Thumbs.db"])
    project.recipe({"s": "data"})
    found = notes_of(project.build())
    assert "3 files (2 .py, 1 .sh)" in found["skipped_files"].text
    assert "2 files (1 .md, 1 .png)" in found["side_files"].text
    assert b"secret" not in b"".join(snapshot(project.out).values())
    tree(project.folder / "data", ["a.jsonl~", ".DS_Store"])
    assert not project.build().changed

    project.recipe({"s": {"path": "data", "ignore": ["*.py", "run.sh"]}})
    assert list(notes_of(project.build())) == ["side_files"]


@pytest.mark.parametrize("path", ["src", "src/*.py"])
def test_code_is_named_as_such_and_read_with_the_key(project, path):
    for name in "ab":
        (project.folder / "src").mkdir(exist_ok=True)
        (project.folder / f"src/test_{name}.py").write_text(f"{name} = 1\n\nprint({name})\n")
    project.recipe({"s": path})
    with pytest.raises(ShardmillError, match=r"only files .*\(2 \.py\)\. Set `format: document`"):
        project.build()
    project.recipe({"s": {"path": path, "format": "document"}})
    assert notes_of(project.build()) == {}
    assert project.documents("s") == [f"{name} = 1\n\nprint({name})\n" for name in "ab"]


@pytest.mark.parametrize(
    ("split", "found"),
    [
        ("train", ["train.jsonl", "train/a.txt", "test/train-00000-of-00002.parquet", "train_test.csv"]),
        (
            "test",
            ["TEST.csv", "x_test_sft-0.parquet", "test/pos/1.txt", "split=test/part-0", "wiki.test.raw"],
        ),
        ("validation", ["valid.jsonl", "c4-validation.00001.json.gz", "dev.tsv", "val2.txt"]),
        (None, ["latest.jsonl", "contest/a.csv", "test_io.py", "my test results.txt", "test_data/a.jsonl"]),
    ],
)
def test_a_split_is_told_from_a_name(split, found):
    assert [split_of(name) for name in found] == [split] * len(found)


def test_only_training_files_are_read_unless_the_recipe_names_others(project):
    for name in ("train", "valid", "test"):
        project.jsonl(f"data/{name}.jsonl", [name])
    project.recipe({"s": "data"})
    assert "2 files named like a test or validation split: test.jsonl, valid.jsonl" in (
        notes_of(project.build())["split_files"].text
    )
    assert project.documents("s") == ["train"]

    project.recipe({"s": {"path": "data", "ignore": ["test.jsonl", "validation", "train"]}})
    assert list(notes_of(project.build())) == ["side_files"]
    assert project.documents("s") == ["train"]

    project.recipe({"s": {"path": ["data/train.jsonl", "data/test*"], "ignore": "test"}})
    assert notes_of(project.build()) == {}
    assert sorted(project.documents("s")) == ["test", "train"]


def test_files_of_one_name_are_each_read_once_on_every_refresh(project):
    files = ["p/2/x.jsonl", "p/x.jsonl", "q/x.jsonl"]
    for name in files:
        project.jsonl(name, [name])
    project.recipe({"s": {"path": ["p", "q"]}})
    for name in files:
        project.build()
        assert project.documents("s") == files
        (project.folder / name).touch()


def test_a_linked_folder_is_read_once_under_its_own_name(project):
    project.jsonl("data/v2/a.jsonl", texts(3))
    (project.folder / "data/latest").symlink_to("v2")
    project.recipe({"s": "data"})
    assert "1 file: latest/a.jsonl" in notes_of(project.build())["copied_files"].text
    assert project.documents("s") == texts(3)


@pytest.mark.parametrize(
    ("plain", "packed", "left_out"),
    [
        (texts(3), texts(3), "x.jsonl.gz"),
        (texts(5), texts(3), "x.jsonl.gz"),
        (texts(3), texts(5), "x.jsonl"),
        (texts(3), texts(3, "older"), None),
    ],
)
def test_a_compressed_copy_is_left_out_only_if_it_adds_nothing(project, plain, packed, left_out):
    project.jsonl("data/x.jsonl", plain)
    (project.folder / "data/x.jsonl.gz").write_bytes(gzip.compress(jsonl(packed)))
    (project.folder / "data/x.jsonl").write_bytes(jsonl(plain))
    project.recipe({"s": "data"})
    note = notes_of(project.build()).get("copied_files")
    assert project.documents("s") == list(dict.fromkeys(plain + packed))
    assert f"1 file: {left_out}. " in note.text if left_out else note is None


def test_a_lock_that_took_a_copy_still_gets_it(project):
    project.jsonl("data/a.jsonl", texts(3))
    shutil.copy(project.folder / "data/a.jsonl", project.folder / "data/b.jsonl")
    project.recipe({"s": "data"})
    project.build()
    (project.folder / "data/b.jsonl").unlink()
    (project.folder / "data/b.jsonl").symlink_to("a.jsonl")
    project.build(locked=True)
    assert project.documents("s") == texts(3) * 2
    project.build()
    assert project.documents("s") == texts(3)


def test_ignore_leaves_out_a_file_only_by_a_pattern_that_cannot_be_a_key(project):
    for name in ("meta.jsonl", "old.jsonl", "url/a.jsonl", "drafts/b.jsonl", "notes.md"):
        project.jsonl(f"data/{name}", [name])
    project.recipe({"s": {"path": "data", "ignore": ["meta.*", "url", "old.jsonl", "drafts/", "*.md"]}})
    assert "3 files" in notes_of(project.build())["side_files"].text
    assert project.documents("s") == ["meta.jsonl", "url/a.jsonl"]
    project.recipe({"s": {"path": "data/url", "ignore": "*.jsonl"}})
    with pytest.raises(ShardmillError, match="`ignore` leaves out every file"):
        project.build()
