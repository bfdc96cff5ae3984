import json
import shutil

import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.recipe.source import FormatName
from shardmill.release.index import INDEX_FILE, Index
from shardmill.sources.formats import format_named
from tests.support import IM_END, texts

GOOD = "".join(json.dumps({"text": text}) + "\n" for text in texts(100))
FAULTS = '{"text": ""}\n{"text": null}\n{"text": "\\ud800"}\n{"text": 7}\n{"other": "a"}\n{"text": "cut o'


def test_every_fault_is_counted_with_its_file_and_line(built, project):
    assert built("a.jsonl", GOOD + FAULTS, piece_bytes=1000) == texts(100)
    account = Index.read(project.out / INDEX_FILE).sets["main"].lanes["s"].account
    reasons = ["empty", "empty", "lone_surrogate", "not_text", "missing_field", "invalid_json"]
    assert [(example.where, example.reason) for example in account.examples] == [
        (f"a.jsonl, line {line}", reason) for line, reason in enumerate(reasons, 101)
    ]
    assert account.dropped == {reason: reasons.count(reason) for reason in reasons}
    assert (account.records, account.documents) == (106, 100)


def test_the_build_stops_past_the_share_of_broken_records(built, project):
    with pytest.raises(
        ShardmillError, match=r"(?s)4 of 106 .* `max_broken` .*a.jsonl, line 103: lone surrogate"
    ):
        built("a.jsonl", GOOD + FAULTS, max_broken=0.03)
    assert not project.out.exists()


def test_names_in_another_case_or_padded(built):
    data = '{"Text": "a", "Meta": {"LANG ": "en"}}\n{" TEXT": "b", "meta": {"lang": "en"}}\n{"text": "c"}\n'
    assert built("a.jsonl", data, lane={"where": {"meta.lang": "en"}}) == ["a", "b"]
    assert built("a.csv", "Line ,n\na,1\n", field="LINE") == ["a"]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"n": 7}, "ab"),
        ({"n": "007"}, "b"),
        ({"n": {"min": 8}}, "c"),
        ({"n": None}, "d"),
        ({"ok": True}, "ac"),
        ({"ok": {"none_of": [False, None]}}, "ac"),
    ],
)
def test_filters_match_the_strings_of_a_table(built, where, kept):
    data = "text,n,ok\na,7.0,TRUE\nb,007,false\nc,12,true\nd,,\n"
    assert built("a.csv", data, lane={"where": where}) == list(kept)


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ('{"story": "a"}', {}, r"(?s)It has `story`.*`field: story`"),
        ('{"story": "a"}', {"field": "stroy"}, "Did you mean `story`"),
        ('{"body": "a", "content": "b"}', {}, "both `content` and `body`"),
        ('{"Text": "a", "TEXT": "b"}', {}, "both 'Text' and 'TEXT'"),
        ('[{"role": "user", "content": "a"}]', {}, "one turn in each record"),
        ('{"text": {"0": "a"}}', {}, 'orient="records"'),
        ('{"text": "a", "lang": "x"}', {"lane": {"where": {"langs": "x"}}}, "Did you mean 'lang'"),
        ('{"text": "a", "n": "3,5"}', {"lane": {"where": {"n": {"min": 1}}}}, "not a number"),
        (
            '{"text": "a", "m": {"split": 1}}',
            {"lane": {"where": {"m.spilt": {"none_of": [1]}}}},
            "mean 'm.split'",
        ),
        ("{}", {"encoding": "base64"}, "not a text encoding"),
        ("{}", {"delimiter": ";;"}, "one character"),
    ],
)
def test_what_cannot_be_guessed_is_refused(built, data, keys, message):
    with pytest.raises(ShardmillError, match=message):
        built("a.json", data, **keys)


@pytest.mark.parametrize(
    ("where", "kept", "flagged"),
    [
        ({"tags": {"none_of": ["spam"]}}, "bc", {"without_tags": 1}),
        ({"tags": "news"}, "ab", {"without_tags": 1}),
        ({"id": {"none_of": ["2"]}}, "ac", {}),
        ({"subset": {"none_of": ["test"], "missing": "keep"}}, "abc", {}),
    ],
)
def test_filters_on_lists_numbers_and_absent_columns(built, project, where, kept, flagged):
    rows = [
        {"text": "a", "id": 1, "tags": ["news", "spam"]},
        {"text": "b", "id": 2, "tags": ["news"]},
        {"text": "c", "id": {"n": 2}},
    ]
    assert built("a.json", json.dumps(rows), lane={"where": where}) == list(kept)
    assert Index.read(project.out / INDEX_FILE).sets["main"].lanes["s"].account.flagged == flagged


@pytest.mark.parametrize("code", ["raise SystemExit(0)", "def fix(record):\n    raise SystemExit(0)"])
def test_a_function_that_exits_fails_the_build(built, project, code):
    (project.folder / "mine.py").write_text(code)
    with pytest.raises(ShardmillError, match=r"mine:fix .*SystemExit"):
        built("a.txt", "a", lane={"transform": "mine:fix"})


@pytest.mark.parametrize("sibling", [".words", "my_package.words"])
def test_a_function_in_a_package_imports_its_siblings(built, project, sibling):
    (package := project.folder / "my_package").mkdir()
    (package / "words.py").write_text("WORD = 'mended'")
    (package / "fixes.py").write_text(f"from {sibling} import WORD\ndef fix(record):\n    return WORD")
    assert built("a.txt", "a", lane={"transform": "my_package.fixes:fix"}) == ["mended"]


def test_a_lost_copy_is_made_again(built, project):
    built("a.csv", "text,b\nx,y\n")
    shutil.rmtree(project.settings().workspace.store.root / "blobs")
    project.recipe({"s": {"path": "a.csv", "field": "b"}})
    project.build()
    assert project.documents("s") == ["y"]


def test_every_format_that_a_recipe_can_name_is_registered():
    assert all(format_named(name).unit for name in FormatName.__args__)


def test_conversations_from_a_spreadsheet(project):
    (project.folder / "a.csv").write_bytes(
        'FAQ\r\n\r\nQuestion ;Answer\r\n007;"NA\r\nok"\r\n'.encode("utf-16")
    )
    project.recipe({"s": "a.csv"})
    project.build()
    trained = project.ids("s")[np.fromfile(project.out / "s.mask.u8", bool)]
    assert trained.tolist() == [*b"NA\nok", IM_END]
