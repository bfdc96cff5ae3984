import shutil

from tests.support import texts

FLAT = {"layout": "flat", "mix": {"web": 1}, "val_tokens": 100, "val_from": "tail"}


def built(project, keep_as=None, **keys):
    project.recipe({"web": "web"}, **{"sets": {"main": FLAT}, **keys})
    project.build()
    return shutil.copytree(project.out, project.folder / keep_as) if keep_as else project.out


def test_a_copy_is_the_same(project, shardmill):
    project.jsonl("web/a.jsonl", texts(30))
    assert "are the same" in shardmill("diff", built(project, "old"), project.out)


def test_a_refresh_shows_its_input_its_shard_and_an_untouched_validation_split(project, shardmill):
    project.jsonl("web/a.jsonl", texts(30))
    old = built(project, "old")
    project.jsonl("web/a.jsonl", texts(5, "more"), "a")
    found = shardmill.json("diff", old, built(project))
    assert (found["same"], found["inputs"]) == (False, ["Source `web`, grew: a.jsonl."])
    main = found["sets"]["main"]
    assert main["shards"] == {"added": [2], "removed": [], "changed": [], "same": 2}
    assert (main["lanes"]["web"]["documents"], main["same_validation"]) == ([30, 35], True)
    assert "web.u32" in found["files"]["changed"]
    assert "30 -> 35 (+5)" in shardmill("diff", old, project.out)
    assert shardmill.json("diff", project.out, old)["inputs"] == ["Source `web`, shrank: a.jsonl."]


def test_settings_and_sets_are_named(project, shardmill):
    project.jsonl("web/a.jsonl", texts(30))
    old = built(project, "old")
    rows = {"layout": "rows", "folder": "rows", "seq_len": 16, "lanes": ["web"]}
    shown = shardmill(
        "diff", old, built(project, seed=3, sets={"main": FLAT | {"val_tokens": 300}, "more": rows})
    )
    for line in (
        "seed: 0 -> 3",
        "sets.main.val_tokens: 100 -> 300",
        "sets.more: added",
        "validation split differs",
    ):
        assert line in shown


def test_releases_that_were_begun_apart_are_matched_by_file_name(project, shardmill):
    project.jsonl("web/b.jsonl", texts(30))
    old = built(project, "old")
    shutil.rmtree(project.out)
    project.jsonl("web/a.jsonl", texts(5, "more"))
    assert shardmill.json("diff", old, built(project))["inputs"] == ["Source `web`, new: a.jsonl."]
