"""What a build prints, and that every front shows the same figures."""

import re

import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.base.reasons import meaning
from tests.support import chats, texts


def small(project):
    notes = [{"text": text, "id": 1} for text in [*texts(60), *texts(2), ""]]
    sources = {"notes": project.jsonl("notes.jsonl", notes), "talk": project.jsonl("talk.jsonl", chats(40))}
    sets = {"sft": {"layout": "packed", "seq_len": 257, "val_documents": 6}}
    project.recipe(sources, lanes={"notes": {"dedup": "exact"}}, sets=sets)


def test_a_small_build_fits_one_screen_with_what_was_left_out_and_the_next_command(project, shardmill):
    small(project)
    lines = shardmill("build", "recipe.yaml", COLUMNS="200").splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100
    shown = " ".join(" ".join(lines).split())
    assert "notes 63 60" in shown and "talk 40 40" in shown
    assert "2 duplicate (notes) An earlier document has the same tokens." in shown
    assert "First at notes.jsonl, line 63." in shown
    _, _, *arguments = lines[-1].split()
    assert lines[-1].startswith("Next: shardmill ") and "Samples" in shardmill(*arguments)


def test_the_terminal_the_card_and_the_page_leave_validation_out_of_the_trained_tokens(project, shardmill):
    small(project)
    shown = [shardmill("build", "recipe.yaml")]
    shardmill("inspect", "out/demo", "--html", "page.html")
    shown += [(project.out / "README.md").read_text(), (project.folder / "page.html").read_text()]
    trained, scored = (
        sum(int(np.load(path)["mask"].sum()) for path in project.out.glob(pattern))
        for pattern in ("shard-*.npz", "val-*.npz")
    )
    for text in shown:
        cells = re.sub(r"<[^>]*>|[|,]", lambda found: " " * (found[0] != ","), text)
        rows = [re.search(rf"\b{lane}((?: +\d+){{5}})", cells)[1].split() for lane in ("notes", "talk")]
        assert sum(int(row[3]) for row in rows) == trained
    lanes = shardmill.json("inspect", "out/demo")["sets"]["sft"]["lanes"].values()
    assert sum(lane["scored_tokens"] for lane in lanes) == scored > 0
    assert sum(lane["trained_tokens"] for lane in lanes) == trained + scored


def test_the_counts_add_up_and_a_filters_rules_can_be_copied(project, shardmill):
    lanes = {"web": {"repeat": 2, "filters": [{"length": {"min_chars": 4, "max_chars": 99}}]}}
    web = project.jsonl("web.jsonl", [*texts(20, words=3), "a", "b", "c" * 100])
    project.recipe({"web": web}, lanes=lanes, sets={"main": {"layout": "packed", "seq_len": 65}})
    shown = " ".join(shardmill("build", "recipe.yaml").split())
    records, documents, tokens, trained, untrained = (
        re.search(r" web ([\d, ]+?) 2\.00", shown)[1].replace(",", "").split()
    )
    assert (records, documents, int(tokens)) == ("23", "40", int(trained) + int(untrained))
    assert "3 length Failed the filter's `min_chars` (2), `max_chars` (1). Added: 20 repeated" in shown


def test_a_damaged_file_is_named_briefly_and_its_repair_is_reported(project, shardmill):
    project.recipe(
        {"web": project.jsonl("web.jsonl", texts(200))},
        sets={"main": {"layout": "flat", "shard_tokens": 500}},
    )
    project.build()
    assert "repairs" not in shardmill("build", "recipe.yaml")
    (project.out / "web.u32").unlink()
    shown = shardmill("verify", "demo", status=1)
    assert 0 < shown.count("web.u32") <= 3 and "--recheck" in shown
    assert re.search("repairs|Repaired web.u32", shardmill("build", "recipe.yaml", "--recheck"))
    assert "FAILED" not in shardmill("verify", "demo")


@pytest.mark.parametrize("target", ["recipe.yaml", "out/demo"])
def test_why_names_the_nearest_record(project, shardmill, target):
    (project.folder / "a.csv").write_text('text\nfirst\n"second\nof two\nand three lines"\n\nlast\n')
    project.recipe({"web": "a.csv"})
    project.build()
    for line, nearest in [(1, 2), (4, 3), (6, 7)]:
        with pytest.raises(ShardmillError, match=rf"a header.* The nearest is a\.csv:{nearest}\."):
            shardmill("why", target, f"a.csv:{line}")


def test_the_card_explains_each_column_once_and_each_sets_drops(project):
    web = project.jsonl("web.jsonl", [*texts(30), ""])
    project.recipe({"web": web}, sets={name: {"layout": "flat", "folder": name} for name in ("one", "two")})
    project.build()
    card = (project.out / "README.md").read_text()
    assert [card.count(f"- **{word}**:") for word in ("Lane", "Records", "Documents", "Epochs")] == [
        1,
        1,
        1,
        0,
    ]
    assert card.count(f"1 empty: {meaning('empty')}") == 2
