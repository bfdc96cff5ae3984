import gzip
import json
import shutil

import pytest

from shardmill.base.progress import Progress
from shardmill.building.release import build
from shardmill.building.shrinking import Shrank
from shardmill.recipe.load import load_recipe
from shardmill.tools.why.removing import remove_records
from tests.support import snapshot, texts

WEB = texts(301)


def stopped(project):
    before, progress = snapshot(project.out), Progress()
    with pytest.raises(Shrank) as caught:
        build(load_recipe(project.path), project.settings(), progress)
    assert snapshot(project.out) == before
    return str(caught.value)


@pytest.fixture
def web(project):
    """A built release of two lanes. Calling it writes the recipe again, with more keys for `web` or at the top."""
    project.jsonl("web/a.jsonl", WEB)
    project.jsonl("news.jsonl", texts(40, "news"))

    def recipe(source=None, **keys):
        project.recipe({"web": {"path": "web", **(source or {})}, "news": "news.jsonl"}, **keys)

    recipe()
    project.build()
    return recipe


def test_a_truncated_source_stops_before_any_shard_is_written(project, web, shardmill):
    units = sorted(project.folder.glob(".shardmill/*/releases/*/units/*"))
    project.jsonl("web/a.jsonl", WEB[:8])
    message = stopped(project)
    assert "Lane `web` lost 97%: it has 8 records, and had 301 records" in message
    assert "At fault: a.jsonl (" in message
    assert sorted(project.folder.glob(".shardmill/*/releases/*/units/*")) == units
    assert "That was allowed" in shardmill("build", "recipe.yaml", "--allow-shrink")
    assert project.documents("web") == WEB[:8]
    project.jsonl("web/a.jsonl", ["one more"], "a")
    project.build()


@pytest.mark.parametrize(
    ("source", "lanes"),
    [("web", {"pages": {"source": "web"}}), ("pages", {}), ("pages", {"web": {"source": "pages"}})],
)
def test_a_new_name_hides_no_loss(project, web, source, lanes):
    project.jsonl("web/a.jsonl", WEB[:8])
    project.recipe(
        {source: {"path": "web"}, "news": "news.jsonl"}, lanes=lanes, sets={"main": {"layout": "flat"}}
    )
    assert "lost 97%: it has 8 records, and had 301 records" in stopped(project)
    project.jsonl("web/a.jsonl", WEB)
    project.build()


def test_a_new_name_for_other_files_is_no_loss(project, web):
    project.jsonl("other/a.jsonl", WEB[:8])
    project.recipe({"pages": {"path": "other"}, "news": "news.jsonl"})
    project.build()
    assert project.documents("pages") == WEB[:8]


def test_a_new_name_hides_no_loss_of_held_out_texts(project, web):
    questions = [" ".join(f"question{number}x{word}" for word in range(20)) for number in range(20)]
    web(held_out={"exam": project.jsonl("exam.jsonl", questions)})
    project.build()
    web(held_out={"test": project.jsonl("exam.jsonl", questions[:5])})
    assert "Held-out `test` lost 75%" in stopped(project)


def test_an_emptied_file_and_a_lost_folder_stop(project, web):
    project.jsonl("web/2025/b.jsonl", texts(100, "later"))
    project.build()
    shutil.rmtree(project.folder / "web/2025")
    assert "2025/b.jsonl" in stopped(project)
    project.jsonl("web/a.jsonl", [])
    assert "lost 100%" in stopped(project)


def test_a_tenth_passes_and_small_losses_add_up(project, web):
    same_size = [f"text {n:03}" for n in range(400)]
    project.jsonl("web/a.jsonl", same_size)
    project.build(allow_shrink=True)
    for count in (380, 360):
        project.jsonl("web/a.jsonl", same_size[:count])
        project.build()
    shutil.rmtree(project.folder / ".shardmill")
    project.jsonl("web/a.jsonl", same_size[:359])
    assert "359 records, and had 360 records in the last release and 400 records before" in stopped(project)


def test_records_that_stay_but_are_no_longer_kept_stop(project, web):
    web(lanes={"web": {"where": {"status": "ok"}}})
    project.jsonl("web/a.jsonl", [{"text": text, "status": "ok"} for text in WEB])
    project.build()
    project.jsonl("web/a.jsonl", [{"text": t, "status": "ok" if n < 30 else "no"} for n, t in enumerate(WEB)])
    assert "tokens" in stopped(project)


@pytest.mark.parametrize(
    "edit",
    [
        {"description": "Now with words."},
        {"seed": 3},
        {"lanes": {"news": {"filters": [{"length": {"min_chars": 2}}]}}},
        {"lanes": {"web": {"filters": [{"length": {"min_chars": 2}}]}}},
        {"source": {"license": "mit"}},
    ],
)
def test_an_edit_that_cannot_have_caused_the_loss_does_not_explain_it(project, web, edit):
    project.jsonl("web/a.jsonl", WEB[:8])
    web(**edit)
    stopped(project)


def test_an_edit_explains_the_loss_that_it_causes(project, web):
    web(lanes={"web": {"filters": [{"length": {"min_chars": 70}}]}})
    project.build()
    assert project.documents("web") == [text for text in WEB if len(text) >= 70]
    web({"path": str(project.folder / project.jsonl("small/a.jsonl", WEB[:8]))})
    project.build()
    assert project.documents("web") == WEB[:8]


def test_a_truncated_validation_source_stops(project):
    sources = {"web": project.jsonl("web.jsonl", WEB), "val": project.jsonl("val.jsonl", texts(10, "val"))}
    project.recipe(sources, lanes={"web": {"validation": "val"}}, sets={"main": {"layout": "flat"}})
    project.build()
    project.jsonl("val.jsonl", texts(5, "val"))
    assert "it has 5 validation records, and had 10" in stopped(project)


def test_a_source_may_shrink_by_design(project, web):
    web({"may_shrink": True})
    assert not project.build().changed
    project.jsonl("web/a.jsonl", WEB[:8])
    project.build()


def test_fewer_bytes_of_the_same_records_are_no_loss(project, web):
    project.jsonl("web/a.jsonl", [{"text": text, "note": "x" * 200} for text in WEB])
    project.build()
    project.jsonl("web/a.jsonl", WEB)
    project.build()
    web(lanes={"web": {"max_tokens": 500}}, source={"piece_bytes": 600})
    project.build()
    plain = project.folder / "web/a.jsonl"
    plain.with_suffix(".jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    plain.unlink()
    project.build()


def test_a_lane_that_is_not_read_whole_goes_by_its_bytes(project, web):
    web(lanes={"web": {"max_tokens": 500}}, source={"piece_bytes": 600})
    project.build()
    project.jsonl("web/a.jsonl", WEB[:150])
    assert "kB in the last release" in stopped(project)


def test_removed_records_may_leave_their_file(project, web):
    places = [f"{project.folder}/news.jsonl:{line}" for line in range(1, 11)]
    remove_records(load_recipe(project.path), places, project.settings(), Progress())
    project.build()
    project.jsonl("news.jsonl", texts(40, "news")[10:])
    project.build()
    project.jsonl("news.jsonl", texts(40, "news")[20:])
    stopped(project)


def test_an_optional_source_may_go_missing_but_not_come_back_cut(project):
    extra = project.jsonl("extra/a.jsonl", WEB)
    sources = {
        "web": project.jsonl("web.jsonl", texts(20, "web")),
        "extra": {"path": "extra", "optional": True},
    }
    sets = {"main": {"layout": "flat", "mix": {"all": 1}}}
    project.recipe(sources, lanes={"all": {"source": ["web", "extra"]}}, sets=sets)
    project.build()
    (project.folder / extra).unlink()
    project.build()
    project.jsonl(extra, WEB[:8])
    assert "28 records, and had 321" in stopped(project)


def test_a_test_split_that_an_upgrade_leaves_out_is_no_loss(project, web):
    web({"path": ["web/a.jsonl", project.jsonl("web/test.jsonl", texts(200, "test"))]})
    project.build()
    assert len(project.documents("web")) == 501
    # As an earlier version left it, which read the whole folder.
    shutil.rmtree(project.folder / "out/.demo.history")
    (project.out / "shardmill.recipe.json").unlink()
    manifest = project.out / "MANIFEST.sha256"
    manifest.write_text(
        "".join(line for line in manifest.read_text().splitlines(True) if "recipe" not in line)
    )
    web()
    project.jsonl("web/a.jsonl", WEB[:8])
    assert "test.jsonl" not in stopped(project)
    project.jsonl("web/a.jsonl", WEB[:300])
    project.build()
    assert project.documents("web") == WEB[:300]


def test_a_release_with_no_history_is_guarded_too(project, web):
    shutil.rmtree(project.folder / "out/.demo.history")
    project.jsonl("web/a.jsonl", WEB[:8])
    assert "a.jsonl" in stopped(project)
    shutil.rmtree(project.out)
    project.build()


@pytest.mark.parametrize("name", ["exam.jsonl", "exam.txt"])
def test_a_truncated_held_out_file_stops(project, name):
    questions = [f"question {n}: " + " ".join(f"w{n}x{k}" for k in range(15)) for n in range(30)]

    def write(count):
        lines = [json.dumps({"text": q}) if name.endswith("jsonl") else q for q in questions[:count]]
        (project.folder / name).write_text("\n".join(lines) + "\n")

    write(30)
    project.recipe({"web": project.jsonl("web.jsonl", WEB + questions)}, held_out={"exam": name})
    project.build()
    write(3)
    message = stopped(project)
    assert message.startswith(("Held-out `exam` lost 90%", "Held-out `exam` lost 87%"))
    assert f"At fault: {name}" in message
    project.build(allow_shrink=True)
    assert project.documents("web") == WEB + questions[3:]
