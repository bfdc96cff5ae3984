import copy
import json
import re
import subprocess
import sys

import pytest

import shardmill as api
from shardmill.api import ChecksFailed
from tests.support import ROOT, SMOLLM, chats, poke, snapshot, texts


def test_a_dict_builds_what_its_file_builds_and_is_left_as_it_was(project, build, shardmill):
    release = build(project.jsonl("a.jsonl", texts(20)), tokenizer="tokenizer")
    given, first = copy.deepcopy(build.recipe), snapshot(project.out)
    assert (release.folder, release.changed, release.tokenized) == (project.out, True, 1)
    assert (release.lanes[0]["documents"], release.lanes[0]["tokens"]) == (20, len(project.ids("s")))
    project.path.write_text(json.dumps(build.recipe))
    again = api.build(project.path)
    assert (again.changed, again.tokenized, snapshot(project.out)) == (False, 0, first)
    assert shardmill.json("build", project.path) == again.to_dict()
    assert build.recipe == given


def test_a_release_is_verified_opened_and_published_as_it_is(project, build):
    release = build(chats(20), publish={"url": (project.folder / "bucket").as_uri()})
    assert api.verify(release).passed and api.open_set(release)
    assert api.publish(build.recipe, workspace=project.folder, dry_run=True).uploaded
    assert not list(project.folder.glob("bucket/*"))
    assert api.publish(build.recipe, workspace=project.folder).digest == release.digest
    poke(project.out / "s.u32", "<u4", 5, 1)
    found = api.verify(release.folder)
    assert not found and found.checks["hash_integrity"] is False and "s.u32" in repr(found)
    with pytest.raises(api.ShardmillError, match=r"s\.u32"):
        api.publish(build.recipe, workspace=project.folder)


def test_a_failed_check_raises_and_keeps_the_release(project, build, monkeypatch):
    build({"data": texts(5)})
    before = snapshot(project.out)
    monkeypatch.setattr("shardmill.checks.shard.check_mask", lambda *_: [(0, "a planted fault")])
    with pytest.raises(ChecksFailed, match=r"s\.u32 is wrong: a planted fault") as raised:
        build({"data": texts(6)})
    assert not raised.value.release.passed and snapshot(project.out) == before


def test_the_display_marks_trained_tokens_and_keeps_text_as_text(build, capsys):
    talk = [
        {"messages": [{"role": "user", "content": "<img src=x>"}, {"role": "assistant", "content": "Yes."}]}
    ]
    release = build({"data": talk, "notice": "<b>Mind</b>"})
    html = release._repr_html_()
    assert ">Yes.&lt;|im_end|&gt;</mark>" in html and "&lt;img src=x&gt;" in html
    assert "<img" not in html and "<b>Mind" not in html
    assert "Note: <b>Mind</b>" in capsys.readouterr().err
    build(chats(3))
    assert "<mark" not in release._repr_html_()


def test_two_files_in_recipes_cannot_share_a_release(project, build, shardmill):
    project.recipe({"s": f"../{project.jsonl('a.jsonl', texts(5))}"}, tokenizer="../tokenizer")
    for name in ("recipes/a.yaml", "recipes/b.yaml", "drafts/c.yaml"):
        (project.folder / name).parent.mkdir(exist_ok=True)
        (project.folder / name).write_text(project.path.read_text())
    api.build("a")
    with pytest.raises(api.ShardmillError, match=r"recipes/a\.yaml and recipes/b\.yaml have the same `name`"):
        shardmill("build", "b")
    (project.folder / "recipes/a.yaml").unlink()
    assert api.build("b") and api.build("drafts/c.yaml")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.build(7), "path or a dict"),
        (lambda: api.build({"nme": "a"}), "Did you mean `name`"),
        (lambda: api.build("fruit", workers=0), "1 or more"),
        (lambda: api.verify("nowhere"), "not a folder"),
        (lambda: api.build("fruit", workspace="s3://bucket/x"), "must be a local folder"),
    ],
)
def test_a_mistake_is_one_sentence(call, message):
    with pytest.raises(api.ShardmillError, match=message):
        call()


def test_importing_needs_only_numpy():
    code = "import sys, shardmill; shardmill.open_set; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"pydantic", "dagster", "orjson", "yaml", "shardmill.api"}.isdisjoint(loaded)


def test_the_guide_runs_from_top_to_bottom(project, shardmill):
    """With the byte tokenizer in place of the Hub's, so that it needs no download."""
    guide, names = (ROOT / "docs/guides/python.md").read_text().replace(SMOLLM, "tokenizer"), {}
    for code in re.findall(r"^```python\n(.*?)^```", guide, re.DOTALL | re.MULTILINE):
        exec(code, names)
    assert names["batch"]["input_ids"].shape == (4, 512)
    assert sum(api.build(names["recipe"]).lanes[0]["dropped"].values()) == 1
