"""The reference says what the code does, and every link leads somewhere."""

import json
import re
import runpy

import jsonschema
import pytest

import shardmill
from docs.schema import recipe_schema
from shardmill.base.errors import ShardmillError
from shardmill.base.reasons import meaning
from shardmill.cli.app import COMMANDS
from shardmill.recipe.load import load_recipe
from shardmill.recipe.schema import SCHEMA_FILE
from shardmill.recipe.yaml_file import read_yaml
from shardmill.release.findings import CHECKS
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE = [
    path
    for folder in ("shared", "*_assets")
    for path in ROOT.glob(f"{folder}/**/*.*")
    if path.suffix in (".py", ".yaml")
]
SCHEMA = recipe_schema()
VALID = jsonschema.Draft202012Validator(SCHEMA).is_valid
RECIPE = {
    "name": "x",
    "tokenizer": "t",
    "sources": {"a": "a.jsonl"},
    "sets": {"s": {"layout": "flat", "mix": {"a": 1}}},
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_schema_and_the_generated_tables_are_current():
    generated = runpy.run_path(str(ROOT / "docs/generate.py"))["generated"]()
    stale = [path.name for path, text in generated.items() if path.read_text() != text]
    assert SCHEMA_FILE in generated
    assert not stale, "run: python docs/generate.py"


def test_the_reference_has_every_model_and_command():
    tables = {
        name
        for page in (ROOT / "docs/reference").iterdir()
        for name in re.findall(r"<!-- keys: (\w+)", page.read_text())
    }
    assert tables == {
        name for name, model in SCHEMA["$defs"].items() if model and not name.startswith("Partial")
    }
    assert set(re.findall(r"<!-- command: (\w+)", (ROOT / "docs/reference/commands.md").read_text())) == set(
        COMMANDS
    )


def test_the_schema_accepts_the_bundled_recipes():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    paths = list(ROOT.glob("*_assets/**/recipe.yaml"))
    assert paths
    for path in paths:
        jsonschema.validate(read_yaml(path), SCHEMA)


@pytest.mark.parametrize(
    ("keys", "valid"),
    [
        ({}, True),
        (
            {
                "held_out": {"h": "h.txt"},
                "lanes": {"a": {"clean": "m:f", "where": {"c": [1], "d": {"min": 2}}}},
            },
            True,
        ),
        ({"lanes": {"a": {"max_tokens": "1_000"}}}, True),
        ({"sets": {"s": {"layout": "rows", "lanes": "a", "seq_len": 8, "short_rows": 0.1}}}, True),
        ({"sets": {"s": {"layout": "packed", "mix": {"a": 1}, "seq_len": 9, "unit": "documents"}}}, True),
        ({"sets": {"s": {"layout": "packed", "mix": {"a": 1}}}}, False),
        ({"sets": {"s": {"layout": "flat", "mix": {"a": 1}, "short_rows": 0.1}}}, False),
        ({"sources": {"a": {"path": "a", "feild": "x"}}}, False),
        ({"lanes": {"a": {"max_tokens": "many"}}}, False),
        ({"name": "my set"}, False),
        ({"seed": None}, False),
        ({"extends": "base.yaml", "seed": None, "sets": {"s": {"val_tokens": 5}, "t": None}}, True),
        ({"extends": "base.yaml", "sets": {"s": {"val_token": 5}}}, False),
        ({"extends": "base.yaml", "tokenizer": {"eos": "x"}}, False),
    ],
)
def test_the_schema_and_the_loader_agree(tmp_path, keys, valid):
    raw = keys if "extends" in keys else RECIPE | keys
    (tmp_path / "base.yaml").write_text(json.dumps(RECIPE))
    (tmp_path / "recipe.yaml").write_text(json.dumps(raw))
    try:
        loads = bool(load_recipe(tmp_path / "recipe.yaml"))
    except ShardmillError:
        loads = False
    assert (VALID(raw), loads) == (valid, valid)


def test_the_references_recipes_load(tmp_path):
    for name, (_, text) in zip(["support.yaml", "long.yaml"], blocks("reference/recipe.md"), strict=True):
        (tmp_path / name).write_text(text)
        assert VALID(read_yaml(tmp_path / name))
    recipe = load_recipe(tmp_path / "long.yaml")
    assert (recipe.lanes["wiki"].max_tokens, recipe.lanes["wiki"].dedup) == (None, "exact")


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        for title in re.findall(r"(?m)^#+ (.+)", prose)
    }


def links(page):
    return [
        ((page.parent / path).resolve() if path else page, anchor)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]


def test_every_link_leads_to_a_page_and_a_heading():
    """Also those in the code's messages, cards and comments."""
    targets = [(page, *link) for page in PAGES for link in links(page)]
    for path in CODE:
        cited = re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", path.read_text())
        targets += [(path, ROOT / page, anchor) for page, anchor in cited]
    assert any(origin in CODE for origin, _, _ in targets)
    dead = [
        f"{origin.name}: {page.name}#{anchor}"
        for origin, page, anchor in targets
        if not page.exists() or (anchor and anchor not in anchors(page))
    ]
    assert dead == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {page for page, _ in links(PAGES[0])}


def test_the_manual_names_this_version():
    assert f"\n## {shardmill.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
    wheels = {
        version for page in PAGES for version in re.findall(r"shardmill-([\d.]+)-py3", page.read_text())
    }
    assert wheels == {shardmill.__version__}


def test_every_reason_and_check_is_explained():
    """Finds the reasons that the code spells out where it drops, cuts or flags."""
    where = (
        r'(?:Rejected\(\s*|\.drop\([^"\n]*, |(?:account\.(?:cut|dropped)|\]\.cut|flagged)\[)f?"([\w{}.]+)"'
    )
    code = "".join(path.read_text() for path in CODE)
    reasons = {re.sub(r"{.*}", "x", reason) for reason in re.findall(where, code)}
    assert {"invalid_json", "where_x", "over_cap", "partial_row", "redacted_x"} <= reasons
    assert [reason for reason in reasons if not meaning(reason)] == []
    assert all(f"`{check}`" in (ROOT / "docs/concepts.md").read_text() for check in CHECKS)
