import pytest

from shardmill.base.errors import ShardmillError
from shardmill.recipe.load import load_recipe
from tests.support import texts

GOOD = """\
name: demo
tokenizer: {path: tokenizer}
sources:
  web: {path: web.jsonl}
sets:
  main: {layout: flat, mix: {web: 1}}
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sources:", "sorces:", "unknown key `sorces`. Did you mean `sources`?"),
        ("path: web.jsonl", "path: gone.jsonl", "Source `web`: no file matches `gone.jsonl`"),
        ("path: web.jsonl", "path: web.jsonl, field: txet", "`txet`. Did you mean `text`?"),
        ("path: tokenizer", "path: gone/tokenizer.json", "The tokenizer `tokenizer.json` does not exist"),
    ],
)
def test_a_mistake_gets_one_message_before_any_work(project, old, new, message):
    project.jsonl("web.jsonl", texts(3))
    project.path.write_text(GOOD.replace(old, new))
    result = project.cli("build", "recipe.yaml")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
    assert not list(project.folder.glob(".shardmill/*/pieces")) and not project.out.exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mix:", "val_token: 1, mix:", "unknown key `sets.main.val_token`. Did you mean `val_tokens`?"),
        ("web.jsonl}", "web.jsonl, columns: {promt: q}}", "Did you mean `prompt`?"),
        ("sets:", "lanes: {web: {where: {a: {mni: 1}}}}\nsets:", "Did you mean `min`?"),
        ("layout: flat", "layout: flot", "must be one of flat, packed, rows"),
        ("{web: 1}", "{wbe: 1}", "there is no lane `wbe`. Did you mean `web`?"),
        ("{web: 1}", "{web: 0.7}", "add up to 0.7"),
        ("name: demo", "name: ../up", "letters, digits and underscores"),
        ("layout: flat", "layout: flat, folder: ../up", "not a plain path"),
        ("name: demo", "name: demo\nname: again", "line 2: `name` is given twice"),
        ("name: demo\n", "", "`name` is missing"),
        ("name: demo", "name: demo\nseed: many", "`seed`: should be a valid integer"),
        ("name: demo", "name: demo\nextends: recipe.yaml", "extends itself"),
        ("sets:", "sets:\n  other: {layout: flat, mix: {web: 1}}", "share a folder"),
        (
            "sets:",
            "lanes: {again: {link: web}}\nsets:\n  b: {layout: flat, folder: b, mix: {again: 1}}",
            "comes before",
        ),
    ],
)
def test_a_wrong_recipe_is_explained(project, old, new, message):
    project.path.write_text(GOOD.replace(old, new))
    with pytest.raises(ShardmillError) as raised:
        load_recipe(project.path)
    assert message in str(raised.value)


def test_a_child_recipe_overrides_keys_and_keeps_its_parents_paths(project):
    project.jsonl("web.jsonl", texts(3))
    project.path.write_text(GOOD)
    project.path = project.folder / "variants" / "child.yaml"
    project.path.parent.mkdir()
    project.path.write_text("extends: ../recipe.yaml\nsets: {main: {val_tokens: 5}}\n")
    assert project.build().index.sets["main"].spec.val_tokens == 5
    assert sorted(project.documents("web")) == texts(3)


def test_scale_shrinks_caps_and_gives_one_to_a_lane_of_known_size(project, monkeypatch):
    project.recipe(
        {"a": "a.jsonl", "b": "b.jsonl"}, lanes={"a": {"max_tokens": 1000}, "b": {"expected_tokens": 500}}
    )
    assert load_recipe(project.path).lanes["b"].max_tokens is None
    monkeypatch.setenv("SHARDMILL_SCALE", "0.1")
    assert [lane.max_tokens for lane in load_recipe(project.path).lanes.values()] == [100, 50]
