"""A release holds its recipe, and the commands go by it."""

import shutil
from pathlib import Path

import pytest

import shardmill as engine
from shardmill.base.errors import ShardmillError
from shardmill.building.history import why_stale
from shardmill.recipe.load import load_recipe
from tests.support import snapshot, texts

PACKED = {"main": {"layout": "packed", "mix": {"web": 1}, "seq_len": 256, "val_documents": 5}}


def stale(project, path=None):
    return why_stale(load_recipe(path or project.path), project.settings().workspace)


def with_min_chars(project, count, **keys):
    lanes = {"web": {"filters": [{"length": {"min_chars": count}}]}}
    project.recipe({"web": "web.jsonl"}, lanes=lanes, sets=PACKED, **keys)


@pytest.fixture
def first(project):
    project.jsonl("web.jsonl", texts(80))
    with_min_chars(project, 10)
    project.build()
    return snapshot(project.out)


def test_a_changed_key_is_named_with_both_values(project, first, shardmill):
    named = "lanes.web.filters.0.length.min_chars: 10 -> 50"
    shutil.copytree(project.out, project.folder / "before")
    with_min_chars(project, 50)
    assert named in stale(project)
    assert named in shardmill("plan", "recipe.yaml")
    with pytest.raises(ShardmillError, match=named):
        project.build(locked=True)
    assert shardmill.json("build", "recipe.yaml")["edits"] == [named]
    assert named in shardmill("diff", "before", "out/demo")
    assert named in shardmill("log", "recipe.yaml")


def test_locked_goes_by_the_recipe_in_the_release_alone(project, first):
    shutil.rmtree(project.folder / "out/.demo.history")
    with_min_chars(project, 10, seed=4)
    with pytest.raises(ShardmillError, match="seed: 0 -> 4"):
        project.build(locked=True)


def test_undoing_an_edit_gives_the_earlier_release_again(project, first):
    for count in (50, 60):
        with_min_chars(project, count)
        project.build()
    with_min_chars(project, 10)
    project.build()
    assert snapshot(project.out) == first


def test_keys_that_decide_no_byte_change_nothing(project, first):
    with_min_chars(project, 10, seed=0, refresh="0 4 * * *", keep_releases=9, publish={"repo": "me/mine"})
    assert stale(project) is None
    assert not project.build(locked=True).changed


def test_a_held_out_text_that_was_never_built_with_makes_the_release_stale(project, first):
    with_min_chars(project, 10, held_out={"exam": "exam.jsonl"}, publish={"repo": "me/mine"})
    assert "held_out" in stale(project)
    (project.out / "shardmill.recipe.json").unlink()  # as in formats 1 and 2
    shutil.rmtree(project.folder / "out/.demo.history")
    assert "held_out.exam" in stale(project)
    with_min_chars(project, 10)
    assert stale(project) is None


def test_the_release_of_a_namesake_is_stale(project, first):
    project.jsonl("other/web.jsonl", texts(80, "other"))
    other = project.folder / "other/recipe.yaml"
    other.write_text(project.path.read_text().replace("path: tokenizer", "path: ../tokenizer"))
    assert 'sources.web.path: ["web.jsonl"] -> ["other/web.jsonl"]' in stale(project, other)


def test_no_path_or_secret_is_recorded_and_a_change_to_one_is_noticed(project):
    (project.folder / "own.py").write_text(
        "def load(folder, cache, token):\n    return [{'text': 'a b c'}]\n"
    )

    def recipe(token):
        web = str(project.folder / project.jsonl("private_folder/web.jsonl", texts(9)))
        own = {"loader": {"function": "own:load", "options": {"token": token}}}
        tokenizer, publish = str(project.folder / "tokenizer"), {"url": "s3://key:hunter2@bucket/x"}
        project.recipe({"web": web, "own": own}, tokenizer=tokenizer, publish=publish)

    recipe("hunter2")
    project.build()
    everything = b"".join(snapshot(project.folder / "out").values())
    assert not [
        word for word in ("hunter2", "private_folder", str(project.folder)) if word.encode() in everything
    ]
    recipe("hunter3")
    assert "options.token" in stale(project)
    assert "hunter" not in stale(project)
    assert not project.build().changed
    (project.folder / "own.py").write_text(
        "def load(folder, cache, token):\n    return [{'text': 'd e f'}]\n"
    )
    assert "sources.own.loader.code" in stale(project)


def test_a_comment_in_the_engine_changes_no_release(project, first):
    copy = project.folder / "engine/shardmill"
    shutil.copytree(Path(engine.__file__).parent, copy)
    with (copy / "layouts/packed/plan.py").open("a") as file:
        file.write("# A comment.\n")
    shutil.rmtree(project.folder / "out")
    program = "import shardmill; shardmill.build('recipe.yaml', workers=1); print(shardmill.__file__)"
    done = project.run("python", "-c", program, PYTHONPATH=str(copy.parent))
    assert done.stdout.startswith(str(copy)), done.stderr
    assert snapshot(project.out) == first


@pytest.mark.parametrize("secret", ["data/mail.jsonl", "elsewhere/a_copy.jsonl"])
def test_a_withheld_file_is_left_out_of_another_lane(project, secret):
    project.jsonl("data/web.jsonl", texts(9))
    for name in ("data/mail.jsonl", secret):
        project.jsonl(name, texts(9, "mail"))
    lanes = {"mail": {"withhold": "private"}}
    for mix in ({"web": 0.5, "mail": 0.5}, {"web": 1}):
        project.recipe(
            {"web": "data", "mail": secret}, lanes=lanes, sets={"main": {"layout": "flat", "mix": mix}}
        )
        project.build()
        assert project.documents("web") == texts(9)


def test_a_lane_that_has_only_withheld_files_stops(project):
    records = [{"text": text, "open": n % 2 == 0} for n, text in enumerate(texts(10))]
    sets = {"main": {"layout": "flat", "mix": {"a": 0.5, "b": 0.5}}}
    lanes = {"a": {"source": "s"}, "b": {"source": "s", "withhold": "private", "where": {"open": False}}}
    project.recipe({"s": project.jsonl("s.jsonl", records)}, lanes=lanes, sets=sets)
    with pytest.raises(ShardmillError, match="`a` would publish what the lane `b` withholds"):
        project.build()
    lanes["a"]["where"] = {"open": True}
    project.recipe({"s": "s.jsonl"}, lanes=lanes, sets=sets)
    project.build()
    assert project.documents("a") == texts(10)[::2]


def test_locked_refuses_other_shards_for_a_release_that_holds_no_recipe(project, first):
    (project.out / "shardmill.recipe.json").unlink()
    with_min_chars(project, 50)
    with pytest.raises(ShardmillError, match="other shards for the set `main`"):
        project.build(locked=True)
    with_min_chars(project, 10)
    project.build(locked=True)
    assert snapshot(project.out) == first


def test_an_edited_list_of_domains_makes_the_release_stale(project):
    records = [{"text": text, "url": f"https://site{n % 2}.example/"} for n, text in enumerate(texts(10))]
    (project.folder / "rivals.txt").write_text("other.example\n")
    lanes = {"web": {"filters": [{"url": {"block": "rivals.txt"}}]}}
    project.recipe({"web": project.jsonl("web.jsonl", records)}, lanes=lanes)
    project.build()
    assert b"rivals" not in (project.out / "shardmill.recipe.json").read_bytes()
    (project.folder / "rivals.txt").write_text("site1.example\n")
    assert "url.domains" in stale(project)
    project.build()
    assert project.documents("web") == texts(10)[::2]


def test_a_release_is_not_published_once_its_held_out_file_has_grown(project, shardmill):
    pages, url = texts(60, words=40), (project.folder / "published").as_uri()
    held_out = {"exam": project.jsonl("exam.jsonl", ["what is the capital of the country next door"])}
    project.recipe({"s": project.jsonl("s.jsonl", pages)}, held_out=held_out, publish={"url": url})
    project.build()
    project.jsonl("exam.jsonl", pages[:1], "a")
    with pytest.raises(ShardmillError, match="Held-out `exam` has grown"):
        shardmill("publish", "recipe.yaml")
    project.build()
    shardmill("publish", "recipe.yaml")


def test_an_edit_names_the_filter_and_the_source_that_differ(project):
    sources = {"web": project.jsonl("web.jsonl", texts(20))}
    project.recipe(sources, lanes={"web": {"filters": [{"length": {"min_chars": 2}}]}})
    project.build()
    filters = [{"c4": {}}, {"length": {"min_chars": 5}}]
    project.recipe(sources | {"more": "web.jsonl"}, lanes={"web": {"filters": filters}})
    message = stale(project)
    assert "sources.more: added" in message and 'lanes.web.filters.0: none -> {"c4":' in message
    assert "lanes.web.filters.1.length.min_chars: 2 -> 5" in message
