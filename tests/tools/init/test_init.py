import json

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from shardmill.base.errors import ShardmillError
from shardmill.recipe.load import load_recipe
from shardmill.recipe.yaml_file import _Loader, read_yaml
from shardmill.tools.init import sources_from, survey
from shardmill.tools.init.draft import _scalar
from tests.support import (
    OUTSIDE,
    SMOLLM,
    byte_tokenizer,
    chats,
    hub_folder,
    needs_outside_data,
    snapshot,
    texts,
)


@pytest.fixture
def started(project, shardmill):
    """Runs init, and builds its recipe unchanged."""

    def run(*arguments, tokenizer="tokenizer"):
        shown = shardmill("init", *arguments, "--tokenizer", tokenizer, "--name", "demo")
        project.path = project.folder / "recipes/demo.yaml"
        schema = project.path.read_text().splitlines()[0].rpartition("$schema=")[2]
        jsonschema.validate(read_yaml(project.path), json.loads(project.path.with_name(schema).read_text()))
        assert str(project.folder) not in project.path.read_text()
        return shown, project.build()

    return run


@pytest.mark.parametrize("layout", [None, "flat", "packed", "rows"])
@pytest.mark.parametrize(("documents", "conversations"), [(1, 0), (0, 1), (1, 1), (700, 2), (4000, 400)])
def test_the_recipe_builds_as_it_is(project, started, layout, documents, conversations):
    files = [project.jsonl("web.jsonl", texts(documents))] * bool(documents)
    files += [project.jsonl("talk.jsonl", chats(conversations))] * bool(conversations)
    _, outcome = started(*files, *["--layout", layout] * bool(layout))
    record = outcome.index.sets["train"]
    assert outcome.tokenized == 0
    assert record.spec.layout == (layout or ("packed" if conversations else "flat"))
    assert sum(lane.account.documents for lane in record.lanes.values()) >= 0.9 * (documents + conversations)
    assert any(shard.split == "validation" for shard in record.shards) or documents < 4000


@needs_outside_data
def test_three_commands_take_two_real_files_to_an_inspected_release(shardmill):
    hub_folder()
    files = OUTSIDE / "text/c4_demo.jsonl", OUTSIDE / "chat/fastchat_dummy_conversation.json"
    build = shardmill("init", *files, "--tokenizer", SMOLLM).splitlines()[-1].split()[1:]
    built = shardmill(*build, "--workers", 1)
    assert "FAILED" not in built
    shown = shardmill(*built.rpartition("Next: shardmill ")[2].split())
    assert "c4_demo.jsonl, line" in shown
    assert "  │ <|im_start|>assistant↵\n+ │ " in shown


def test_guesses_are_made_and_told(project, started):
    records = [{"id": f"n{n}", "page": {"prose": text}} for n, text in enumerate(texts(20))]
    project.jsonl("odd: #1 [x].jsonl", records)
    with (project.folder / "odd: #1 [x].jsonl").open("a") as file:
        file.write("{broken\n" * 5)
    shown, outcome = started("odd: #1 [x].jsonl", "--max-broken", "0.25")
    assert "its longest, `page.prose`" in shown
    assert "line 21: invalid json" in shown
    assert project.documents("odd_1_x") == texts(20)
    assert outcome.index.sets["train"].lanes["odd_1_x"].account.dropped == {"invalid_json": 5}


@pytest.mark.parametrize(
    ("controls", "told"), [(["[SEP]"], "takes [SEP]"), (["<stop>"], "Nothing separates")]
)
def test_a_bare_tokenizer_reads_conversations_as_text(project, started, controls, told):
    (byte_tokenizer(project.folder / "bare", controls) / "tokenizer_config.json").unlink()
    shown, outcome = started(project.jsonl("talk.jsonl", chats(5)), tokenizer="bare/tokenizer.json")
    assert told in shown
    assert "read as plain text" in shown
    assert outcome.index.sets["train"].lanes["talk"].kind == "text"


def test_a_conversation_longer_than_the_usual_rows_is_kept(project, started):
    turns = [{"role": "user", "content": "x" * 9000}, {"role": "assistant", "content": "y"}]
    _, outcome = started(project.jsonl("talk.jsonl", [{"messages": turns}]))
    assert outcome.index.sets["train"].spec.seq_len == 16385


def test_tool_calls_are_kept_under_a_template_without_them(project, started):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    turns = [{"role": "user", "content": "Add."}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    shown, outcome = started(project.jsonl("talk.jsonl", [{"messages": turns}]))
    assert "no place for" in shown
    assert outcome.index.sets["train"].lanes["talk"].account.documents == 1


def test_a_large_source_is_estimated_from_its_start(project, started, monkeypatch):
    monkeypatch.setattr(survey, "BYTES_READ", 100)
    shown, outcome = started(*[project.jsonl(f"data/part-{n}.jsonl", texts(50, f"p{n}")) for n in range(4)])
    assert "~" in shown
    assert (outcome.work["part"].reused, outcome.tokenized) == (1, 3)
    assert load_recipe(project.path).sources["part"].path == ("../data/part-*.jsonl",)


def test_a_pattern_never_takes_in_a_file_that_was_left_out(project, shardmill):
    parts = [project.jsonl(f"a/train-{n}.jsonl", ["x"]) for n in range(3)]
    essays = [project.jsonl(f"essays/{word}.jsonl", ["x"]) for word in "abcdefghi"]
    others = [project.jsonl(name, ["x"]) for name in ("b/train.jsonl", "b/test.jsonl", "書/書.jsonl")]
    assert sources_from([*parts[:2], *essays, *others, "a"]) == {
        "train": parts[:2],
        "essays": ["essays/*.jsonl"],
        "train_2": ["b/train.jsonl"],
        "test": ["b/test.jsonl"],
        "data": ["書/書.jsonl"],
        "a": ["a"],
    }


def test_output_goes_anywhere_and_the_next_commands_work(project, shardmill):
    file = project.folder / project.jsonl("web.jsonl", texts(5))
    shown = shardmill("init", file, "--tokenizer", "tokenizer", "--output", "deep/er/mine.yaml")
    assert shown.endswith("shardmill build deep/er/mine.yaml\n")
    assert load_recipe("deep/er/mine.yaml").sources["web"].path == ("../../web.jsonl",)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["web.jsonl", "--name", "mine"], "exists, and is left as it is"),
        (["web.jsonl", "--name", "built"], "a build would replace it"),
        (["web.jsonl", "--name", "fruit"], "built-in"),
        (["web.jsonl", "--name", "../My Set"], "such as `my_set`"),
        (["missing.jsonl"], "No file matches `missing.jsonl`"),
        (["blank.jsonl"], "no usable document. Dropped: 1 empty"),
        (["numbers.jsonl"], "no `text` field"),
    ],
)
def test_a_refusal_writes_no_recipe(project, shardmill, arguments, message):
    for name, records in {"web": texts(5), "blank": [""], "numbers": [{"n": 1}]}.items():
        project.jsonl(f"{name}.jsonl", records)
    project.jsonl("recipes/mine.yaml", ["mine"])
    (project.folder / "out/built").mkdir(parents=True)
    before = snapshot(project.folder / "recipes")
    with pytest.raises(ShardmillError, match=message):
        shardmill("init", *arguments, "--tokenizer", "tokenizer")
    assert snapshot(project.folder / "recipes") == before


@given(
    st.text(st.sampled_from("ae1_./*-: #'\"\\{[&!%\n\t\x00\x85\u2028\ufeffé書😀"))
    | st.sampled_from(["null", "True", "1e3", "007", "a: b", "*x", "../a*", "no", "~", "a\n"])
)
def test_any_name_or_path_survives_yaml(text):
    assert yaml.load(f"key: {_scalar(text)}  # note", _Loader) == {"key": text}


def write(project, files):
    for name, text in files.items():
        (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (project.folder / name).write_text(text)


def test_a_sample_is_shown_with_its_trained_tokens(project, started):
    turns = [{"role": "user", "content": "Hi \x1b[2J"}, {"role": "assistant", "content": "Hello"}]
    shown, _ = started(project.jsonl("talk.jsonl", [{"messages": []}, {"messages": turns}]))
    assert "talk  talk.jsonl, line 2\n" in shown
    assert "  │ Hi \\x1b[2J<|im_end|>↵\n  │ <|im_start|>assistant↵\n+ │ Hello<|im_end|>\n" in shown


@pytest.mark.parametrize("arguments", [["data"], ["data/test.jsonl", "data/train.jsonl", "data/valid.jsonl"]])
def test_only_the_training_split_is_taken(project, started, arguments):
    for split in ("train", "valid", "test"):
        project.jsonl(f"data/{split}.jsonl", texts(3, split))
    shown, outcome = started(*arguments)
    assert "test.jsonl" in shown
    assert project.documents(*outcome.index.sets["train"].lanes) == texts(3, "train") + texts(3, "valid")


ARTICLES = {f"data/story{n}.txt": f"Title {n}\n\nOne paragraph.\nAnother one." for n in range(10, 22)}
CODE = {
    "data/a.py": "import os\n\nprint(os.sep)",
    "data/b.py": "x = 1",
    "data/docs/c.rst": "Title\n=====\n\nText.",
}
BOOK = "\n\n".join(["The lamp in the harbour office is lit at dusk by\nthe clerk, who then walks home."] * 3)


@pytest.mark.parametrize(
    ("files", "arguments", "count"),
    [
        (ARTICLES, ["data"], 12),
        (ARTICLES, list(ARTICLES), 12),
        (CODE, ["data"], 3),
        (CODE, ["data/*.py"], 2),
        (CODE, ["data/**/*.rst"], 1),
        ({"book.txt": BOOK}, ["book.txt"], 1),
        ({"data/a.txt": "One.\nTwo."}, ["data", "--format", "document"], 1),
    ],
)
def test_a_file_of_prose_or_code_is_a_document(project, started, files, arguments, count):
    write(project, files)
    documents = project.documents(*started(*arguments)[1].index.sets["train"].lanes)
    assert len(documents) == count
    assert set(documents) <= set(files.values())


@pytest.mark.parametrize(
    ("names", "flags"), [(["a"], []), (["part-1", "part-2"], []), (["a", "b"], ["--format", "text"])]
)
def test_a_list_of_texts_is_a_document_a_line(project, started, names, flags):
    write(project, {f"data/{name}.txt": "\n".join(texts(5, name)) for name in names})
    started("data", *flags)
    assert len(project.documents("data")) == 5 * len(names)


def test_skipped_files_are_counted(project, started):
    project.jsonl("data/web.jsonl", texts(50))
    write(project, {"data/make.py": "pass", "data/run.py": "pass"})
    assert "2 files (2 .py)" in started("data")[0]


def test_the_one_column_of_a_table_is_its_text(project, started):
    write(project, {"a.csv": "Comment\nThe parcel came late.\nGood service.\ntext\nWould order again.\n"})
    started("a.csv")
    assert len(project.documents("a")) == 4


LONG, SHORT = "It is surely five, as anybody can see from the sum.", "It is four."
TURNS = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
SAID = [{"who": "user", "said": "Is it far?"}, {"who": "assistant", "said": "It is not far."}]


@pytest.mark.parametrize(
    ("record", "flags", "trained"),
    [
        ({"sentence": SHORT, "label": LONG}, [], SHORT),
        ({"title": "A short title here", "story": LONG}, [], LONG),
        ({"text": LONG, "log": {"steps": json.dumps(TURNS)}}, [], "A<|im_end|>"),
        ({"text": LONG, "instruction": "Q", "input": "C", "output": "A"}, [], "A<|im_end|>"),
        ({"text": "### Human: Q### Assistant: A"}, [], "A<|im_end|>"),
        ({"text": SHORT, "comments": [{"from": "al", "text": LONG}]}, [], SHORT),
        ({"text": LONG, "messages": TURNS}, ["--field", "text"], LONG),
        ({"ticket": LONG, "fix": SHORT}, ["--field", "fix"], SHORT),
        (
            {"ticket": LONG, "fix": "A"},
            ["--field", "prompt=ticket", "--field", "response=fix"],
            "A<|im_end|>",
        ),
        (
            {"log": SAID},
            ["--field", "log", "--field", "role=who", "--field", "content=said"],
            "It is not far.",
        ),
    ],
)
def test_what_is_taken(project, shardmill, record, flags, trained):
    shown = shardmill("init", project.jsonl("a.jsonl", [record]), "--tokenizer", "tokenizer", *flags)
    assert f"\n+ │ {trained}" in shown


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"ticket": LONG, "fix": SHORT}, "columns: {prompt: ticket, response: fix}"),
        (
            {"long_answer": LONG, "the question": "Why"},
            "columns: {prompt: the question, response: long_answer}",
        ),
        ({"kysymys": "Onko se kaukana?", "vastaus": "Ei"}, "columns: {prompt: kysymys, response: vastaus}"),
        ({"prompt": SHORT, "rejected": LONG}, "(field: prompt)"),
        ({"first": TURNS, "second": TURNS}, "conversations in `first`, `second`"),
        ({"note": LONG, "log": SAID}, "columns: {messages: log, role: who, content: said}"),
        (
            {"note": LONG, "log": "[{'role': 'user', 'content': array([1])}]"},
            "`log` holds a printed Python list",
        ),
        ({"id": "a", "data": [LONG, SHORT]}, "lists of texts in `data`"),
        (
            {"note": LONG, "log": [TURNS[0], {"role": "narrator", "content": "N"}]},
            "a.jsonl, line 1: unknown role (turn 2 of `log`: 'narrator'",
        ),
        (
            {"messages": [TURNS[0], {"role": "assistant", "words": "A"}]},
            "a.jsonl, line 1: bad turn (turn 2 of `messages`: it has no text; set `columns.content`)",
        ),
    ],
)
def test_where_it_is_unsure_it_stops(project, shardmill, record, message):
    with pytest.raises(ShardmillError) as caught:
        shardmill("init", project.jsonl("a.jsonl", [record]), "--tokenizer", "tokenizer")
    assert message in str(caught.value)
    assert not list(project.folder.glob("recipes/*"))
