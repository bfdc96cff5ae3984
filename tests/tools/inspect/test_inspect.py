import contextlib
import json
import os
import pty
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.layouts.assembly import assemble_public
from shardmill.tools.inspect import lengths
from tests.support import BIN, chats, texts

HOSTILE = (
    '</pre><script>alert(1)</script><img src=x onerror="y"> \x1b]0;title\x07\x1b[2J\x9b1m\r\u202e [bold]x'
)
SETS = {
    "flat": {"layout": "flat", "mix": {"web": 0.5, "talk": 0.5}, "val_tokens": 100},
    "packed": {
        "layout": "packed",
        "folder": "p",
        "seq_len": 300,
        "mix": {"web": 0.5, "talk": 0.5},
        "val_documents": 4,
    },
    "rows": {"layout": "rows", "folder": "r", "seq_len": 32, "rows_per_shard": 20, "lanes": ["web"]},
}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text, self.marked = [], set(), "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data
        self.marked += [data] * self.get_starttag_text().startswith("<mark") if self.tags else []


def three_layouts(project):
    sources = {
        "web": project.jsonl("web.jsonl", [*texts(120), ""]),
        "talk": project.jsonl("talk.jsonl", chats(40)),
    }
    project.recipe(sources, sets=SETS)
    return project.build()


def hostile(project):
    turns = [{"role": role, "content": HOSTILE} for role in ("user", "assistant")]
    project.jsonl("in/<script>\x1b[1m.jsonl", [{"messages": turns}])
    project.recipe({"talk": {"path": "in", "notice": HOSTILE, "license": HOSTILE}}, description=HOSTILE)
    project.build()


def test_every_layouts_samples_lead_back_to_their_records(project, shardmill):
    three_layouts(project)
    found = shardmill.json("inspect", project.out, "--samples", 5)["sets"]
    assert [len(each["samples"]) for each in found.values()] == [10, 10, 5]
    for sample in (sample for each in found.values() for sample in each["samples"]):
        line = int(sample["where"].split()[-1]) - 1
        if sample["lane"] == "talk":
            reply = chats(40)[line]["messages"][1]["content"]
            assert [part["text"] for part in sample["passages"] if part["trained"]] == [f"{reply}<|im_end|>"]
        else:
            assert "".join(part["text"] for part in sample["passages"]) in texts(120)[line] + "<|endoftext|>"


def test_the_figures_are_those_of_the_files(project, shardmill):
    three_layouts(project)
    found = shardmill.json("inspect", project.out)["sets"]
    sizes, web = sorted(len(text) + 1 for text in texts(120)), found["flat"]["lanes"]["web"]
    assert (web["tokens"], web["dropped"], web["requested"]) == (len(project.ids("web")), {"empty": 1}, 0.5)
    assert [web["lengths"][key] for key in ("min", "median", "max")] == [sizes[0], sizes[59], sizes[-1]]
    for low, high, count in web["lengths"]["histogram"]:
        assert count == sum(low <= size <= high for size in sizes)
    shards = [np.load(path) for path in (project.out / "p").glob("*.npz")]
    assert found["packed"]["trained_tokens"] == sum(shard["mask"].sum() for shard in shards)
    assert found["packed"]["fill"] == found["packed"]["tokens"] / sum(shard["ids"].size for shard in shards)


def test_a_document_that_runs_across_shards_has_one_length(project, shardmill):
    sets = {"main": {"layout": "rows", "seq_len": 10, "rows_per_shard": 3, "lanes": ["web"]}}
    project.recipe({"web": project.jsonl("web.jsonl", [letter * 99 for letter in "abcd"])}, sets=sets)
    project.build()
    found = shardmill.json("inspect", project.out)["sets"]["main"]["lanes"]["web"]["lengths"]
    assert (found["measured"], found["min"], found["max"]) == (4, 100, 100)


def test_lengths_say_when_they_are_estimates(project, shardmill, monkeypatch):
    project.recipe({"web": project.jsonl("web.jsonl", texts(400))})
    project.build()
    assert "estimated" not in shardmill("inspect", project.out)
    monkeypatch.setattr(lengths, "SPANS_READ", 200)
    assert "estimated" in shardmill("inspect", project.out)


def test_the_page_has_five_charts_for_a_set_and_loads_nothing(project, shardmill):
    three_layouts(project)
    shardmill("inspect", project.out, "--html", "page.html")
    page = Page(project.folder / "page.html")
    assert page.tags.count("svg") == page.tags.count("figure") == 15
    assert not {"src", "href"} & page.attributes
    assert "url(" not in page.text
    assert chats(40)[0]["messages"][1]["content"] + "<|im_end|>" in page.marked
    assert not any("ask" in text for text in page.marked)


def test_markup_stays_text_in_the_page(project, shardmill):
    hostile(project)
    shardmill("inspect", project.out, "--html", "page.html")
    page = Page(project.folder / "page.html")
    assert not {"script", "img"} & set(page.tags)
    assert page.text.count("<script>alert(1)</script>") >= 5
    assert not set("\x1b\x07\x9b\r\u202e") & set(page.text)


def test_escapes_stay_text_in_a_pipe_and_in_json(project, shardmill):
    hostile(project)
    plain, as_json = (
        shardmill("inspect", project.out, COLUMNS="120"),
        shardmill("inspect", project.out, "--json"),
    )
    assert (plain + as_json).replace("\n", "").isprintable()
    assert "+ │ </pre><script>" in plain
    assert "\\x1b[2J" in plain
    assert json.loads(as_json)["sets"]["main"]["samples"][0]["passages"][1]["text"] == HOSTILE + "<|im_end|>"


def test_a_terminal_gets_colour_but_none_of_a_documents_escapes(project):
    hostile(project)
    reader, writer = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "", "PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(
        [BIN / "shardmill", "inspect", project.out], stdout=writer, env=environment
    ) as process:
        os.close(writer)
        shown = b""
        with open(reader, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert b"\x1b[32m</pre><script>" in shown
    assert b"\x1b" not in re.sub(rb"\x1b\[\d+m", b"", shown)


def test_a_withheld_lane_is_shown_only_when_named_and_never_in_the_page(project, shardmill):
    sources = {name: project.jsonl(f"{name}.jsonl", texts(5, f"{name}-words")) for name in ("open", "secret")}
    project.recipe(sources, lanes={"secret": {"withhold": "under review"}})
    project.build()
    assert "secret-words" not in shardmill("inspect", project.out) + shardmill(
        "inspect", project.out, "--json"
    )
    assert "secret-words" in shardmill("inspect", project.out, "--lane", "secret")
    shardmill("inspect", project.out, "--lane", "secret", "--html", "page.html")
    assert "secret-words" not in (project.folder / "page.html").read_text()
    assemble_public(project.out, project.folder / "public")
    assert "this copy has none" in shardmill("inspect", "public", "--lane", "secret")


def test_choices_narrow_the_samples_and_wrong_ones_are_explained(project, shardmill):
    three_layouts(project)
    found = shardmill.json("inspect", project.out, "--shard", -1)["sets"]
    assert {(name, s["split"]) for name, each in found.items() for s in each["samples"]} == {
        ("packed", "validation")
    }
    assert list(shardmill.json("inspect", project.out, "--lane", "talk")["sets"]) == ["flat", "packed"]
    for arguments, message in [
        ([project.out, "--set", "pakced"], "Did you mean `packed`"),
        ([project.out, "--set", "rows", "--lane", "talk"], "no lane `talk`. There are: web"),
        ([project.out, "--set", "packed", "--shard", 7], "The shards are: val_0, 0"),
        ([project.out, "--set", "packed", "--shard", "val_7"], "no shard val_7"),
        ([project.out, "--html", project.out / "page.html"], "outside it"),
        (["out"], "It holds the releases: demo"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            shardmill("inspect", *arguments)


def test_the_page_is_legible_on_a_phone(project, shardmill):
    driver, browser = pytest.importorskip("playwright.sync_api"), shutil.which("chromium")
    if not browser:
        pytest.skip("needs chromium")
    three_layouts(project)
    shardmill("inspect", project.out, "--html", "page.html")
    with driver.sync_playwright() as running:
        page = running.chromium.launch(executable_path=browser).new_page(
            viewport={"width": 390, "height": 800}
        )
        page.goto((project.folder / "page.html").as_uri())
        boxes = page.eval_on_selector_all(
            "text, td:not(:empty)", "all => all.map(e => e.getBoundingClientRect())"
        )
    assert len(boxes) > 100
    assert all(box["height"] >= 12 and box["left"] >= 0 and box["right"] <= 390 for box in boxes)
