import json
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from tests.crawls import article, crawl, packed, response
from tests.docs.test_manual import blocks
from tests.support import ROOT

GUIDE = "guides/pretrain.md"
QUESTION = "Which of the seven lamps in the old harbour office is lit first on a winter evening?"


@pytest.fixture
def steps(project):
    """The guide's blocks, and the files that they name."""
    short = "\n\n".join(article(101).split("\n\n")[:4])
    spoiled = [f"{article(2)} Thanks.", f"{article(102)} Add to cart.", f"{article(103)}\n\n{QUESTION}"]
    first = [article(100), short, *map(article, range(30)), *spoiled]
    second = crawl([f"{article(104)} Write to ada@harbour.org today.", "Le port était calme ce matin-là."])
    second += [*crawl([article(105)], "www.spam.example"), response("https://a.example", "", status="404 No")]
    (project.folder / "crawl").mkdir()
    (project.folder / "crawl/part-0.warc.gz").write_bytes(packed(crawl(first)))
    (project.folder / "crawl/part-1.warc.gz").write_bytes(packed(second))
    project.jsonl("exam.jsonl", [{"question": QUESTION}])
    return blocks(GUIDE)


def run(commands, shardmill):
    return [
        shardmill(*words[1:]) for words in map(shlex.split, commands.splitlines()) if words[0] == "shardmill"
    ]


def test_the_guide_runs_from_top_to_bottom(project, shardmill, steps):
    (_, commands), (_, excerpt), *rest = steps
    shown, path = run(commands, shardmill), project.folder / "recipes/web.yaml"
    recipe, tokenizer = yaml.safe_load(path.read_text()), project.folder / "out/web/tokenizer/tokenizer.json"
    assert recipe | yaml.safe_load(excerpt) == recipe
    assert "Ġharbour" in json.loads(trained := tokenizer.read_bytes())["model"]["vocab"]
    for language, text in rest:
        if language == "sh":
            shown += run(text, shardmill)
        elif language == "yaml":
            path.write_text(yaml.safe_dump(recipe := recipe | yaml.safe_load(text)))
        else:
            (project.folder / re.match(r"# (\S+)", text)[1]).write_text(text)
    inspected, why = shown[3:5]
    assert "language_min_score" in inspected and "Le port" in inspected
    assert all(line.strip() in (ROOT / "docs" / GUIDE).read_text() for line in why.splitlines()[:2])
    dropped = shardmill.json("build", "web")["sets"]["train"]["crawl"]["dropped"]
    reasons = "c4_min_sentences held_out_exam http_error language_min_score near_duplicate removed"
    reasons += " score_min url_blocked"
    assert dropped == dict.fromkeys(reasons.split(), 1)
    assert tokenizer.read_bytes() == trained
    cleaned = "".join(path.read_text() for path in (project.folder / "cleaned").rglob("*.jsonl"))
    assert len(cleaned.splitlines()) == 31 and "Write to" in cleaned and "ada@harbour.org" not in cleaned


def test_the_first_commands_end_in_a_falling_loss(project, shardmill, steps):
    pytest.importorskip("torch")
    run(commands := steps[0][1], shardmill)
    _, script, *arguments = shlex.split(commands.splitlines()[-1])
    done = subprocess.run([sys.executable, ROOT / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "the loss went from" in done.stdout, done.stdout + done.stderr
