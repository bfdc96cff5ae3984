import re

import pytest
import yaml

from shardmill.recipe.load import load_recipe
from shardmill.tools.fetch import fetch
from shardmill.tools.publish import publish
from tests.support import chats, texts

SETS = {
    "flat": {"layout": "flat", "val_tokens": 64, "mix": {"web": 0.5, "talk": 0.3, "code": 0.2}},
    "packed": {"layout": "packed", "seq_len": 257, "rows": 12, "mix": {"web": 0.5, "talk": 0.5}},
    "rows": {"layout": "rows", "seq_len": 32, "val_documents": 20, "lanes": ["web"]},
}


def fetched_card(project, spec, **keys):
    sources = {
        "web": {
            "path": project.jsonl("web.jsonl", texts(200)),
            "license": "CC0",
            "notice": "Mind <b>this</b>.",
        },
        "talk": project.jsonl("talk.jsonl", chats(100)),
        "code": project.jsonl("code.jsonl", texts(40, "code")),
    }
    sources = {name: sources[name] for name in spec.get("mix") or spec["lanes"]}
    lanes = {"code": {"withhold": "under review"}} if "code" in sources else {}
    project.recipe(sources, lanes=lanes, sets={"main": spec}, **{"publish": {"repo": "me/shards"}, **keys})
    project.build()
    publish(load_recipe(project.path), project.settings())
    return (fetch("me/shards", project.folder / "copy").folder / "README.md").read_text()


@pytest.mark.parametrize("folder", [None, "it's/here"])
@pytest.mark.parametrize("layout", SETS)
def test_the_reading_example_runs_on_the_published_copy(project, hub, layout, folder, monkeypatch, capsys):
    (example,) = re.findall(
        r"```python\n(.*?)```", fetched_card(project, SETS[layout] | {"folder": folder}), re.S
    )
    monkeypatch.chdir(project.folder / "copy")
    exec(example, {})
    assert re.search(r"[1-9]", capsys.readouterr().out)


def test_the_card_has_valid_metadata_and_says_what_is_there(project, hub):
    keys = {
        "repo": "me/shards",
        "license": "Apache-2.0",
        "language": ["no", "km"],
        "tags": ["a: b", "x\n---\ny"],
    }
    card = fetched_card(project, SETS["flat"], publish=keys, description="<script>alert(1)</script> [x](y)")
    metadata = yaml.safe_load(re.match(r"---\n(.*?)\n---\n", card, re.S)[1])
    assert metadata == {
        "pretty_name": "demo",
        "license": "apache-2.0",
        "language": ["no", "km"],
        "tags": ["shardmill", "pre-tokenized", "a: b", "x\n---\ny"],
        "viewer": False,
    }
    assert "<script>" not in card and "<b>" not in card and "[x](y)" not in card
    assert f"| web | 200 | 200 | {len(project.ids('web')):,} |" in card
    assert f"| code | 40 | 40 | {len(project.ids('code')):,} |  |" in card
    assert re.search("code is withheld.*under review", card)
    assert "| CC0 |" in card and "**Note.** Mind" in card
    assert "shardmill fetch" in card and str(project.folder) not in card
