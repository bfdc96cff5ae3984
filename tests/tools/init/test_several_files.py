"""What `init` and `build` advise can be followed as it is printed, whatever other files are named."""

import re
import shlex

import pytest
import yaml

from shardmill.base.errors import ShardmillError
from shardmill.recipe.yaml_file import read_yaml
from tests.support import chats, texts

TICKETS = "Question;Answer\r\n" + "".join(f"Is café {n} open?;It costs €{n}.\r\n" for n in range(9))


def threads(first="customer", second="agent"):
    return [
        {"thread": [{"who": first, "says": f"Is booking {n} free?"}, {"who": second, "says": "Yes, it is."}]}
        for n in range(9)
    ]


@pytest.fixture
def init(project, shardmill):
    """Runs init, builds its recipe unchanged, and returns the recipe."""

    def run(*arguments):
        shardmill("init", *arguments, "--tokenizer", "tokenizer", "--name", "demo", "--layout", "flat")
        project.path = project.folder / "recipes/demo.yaml"
        project.build()
        return read_yaml(project.path)

    return run


def refusal(run, *arguments):
    with pytest.raises(ShardmillError) as error:
        run(*arguments)
    return str(error.value)


def text_in(project, lane):
    return bytes(token for token in project.ids(lane).tolist() if token < 256).decode()


def test_an_encoding_is_for_the_files_that_are_not_utf8(project, init):
    (project.folder / "old.csv").write_bytes(TICKETS.encode("cp1252"))
    (project.folder / "new.csv").write_bytes(TICKETS.replace("open", "shut").encode())
    files = "old.csv", "new.csv", project.jsonl("plain.jsonl", texts(9))
    assert "--encoding" in refusal(init, *files)
    assert "not a text encoding" in refusal(init, *files, "--encoding", "excel")
    sources = init(*files, "--encoding", "cp1252")["sources"]
    assert [source.get("encoding") for source in sources.values()] == ["cp1252", None, None]
    assert "café 3 open" in text_in(project, "old")
    assert "café 3 shut" in text_in(project, "new")


def test_one_source_cannot_have_two_encodings(project, init):
    (project.folder / "t1.csv").write_bytes(TICKETS.encode("cp1252"))
    (project.folder / "t2.csv").write_bytes(TICKETS.encode())
    assert "t2.csv is UTF-8 and t1.csv is not" in refusal(init, "t1.csv", "t2.csv", "--encoding", "cp1252")


def test_a_key_that_an_error_names_has_a_flag_for_that_source(project, init):
    rows = "".join(f"{text},en\n" + f"{text} again\n" for text in texts(9))
    (project.folder / "short.csv").write_text("text,lang\n" + rows)
    files = "short.csv", project.jsonl("web.jsonl", texts(9, "web"))
    assert "--set short.pad_rows=true" in refusal(init, *files)
    assert "The sources are short, web" in refusal(init, *files, "--set", "shrot.pad_rows=true")
    assert "header_row" in refusal(init, *files, "--set", "header_row=first")
    sources = init(*files, "--set", "short.pad_rows=true")["sources"]
    assert [source.get("pad_rows") for source in sources.values()] == [True, None]
    assert len(project.documents("short")) == 18


def test_each_flag_is_for_the_files_that_have_its_column(project, init):
    pairs = [{"a": f"What is item {n} for?", "b": f"It is for job {n}.", "ok": n % 2} for n in range(8)]
    files = [
        project.jsonl("threads.jsonl", threads()),
        project.jsonl("pairs.jsonl", pairs),
        project.jsonl("talk.jsonl", chats(9)),
        project.jsonl("web.jsonl", [{"text": text, "a": "A title"} for text in texts(9)]),
    ]
    flags = []
    for _ in range(2):
        flags += shlex.split(re.search(r"\n  (--field .*?)   \(", refusal(init, *files, *flags))[1])
    assert "`--field system=c`" in refusal(init, *files, *flags, "--field", "system=c")
    recipe = init(*files, *flags, "--where", "ok=1")
    assert [sorted(source.get("columns", ())) for source in recipe["sources"].values()] == [
        ["content", "messages", "role", "roles"],
        ["prompt", "response"],
        [],
        [],
    ]
    assert ["where" in lane for lane in recipe["lanes"].values()] == [False, True, False, False]
    assert sorted(re.findall(r"job (\d)", text_in(project, "pairs"))) == list("1357")


@pytest.mark.parametrize(
    "speakers", [("customer", "agent"), ("Amy B", "Bob"), ("true", "false"), ("1", "2"), ("user", "Max")]
)
def test_the_line_that_is_offered_builds_as_printed(project, init, speakers):
    file = project.jsonl("s.jsonl", threads(*speakers))
    line = re.search(r"\((columns: .*)\)", refusal(init, file))[1]
    project.recipe({"s": file})
    assert f"`{line}`" in refusal(project.build)
    project.recipe({"s": {"path": file, **yaml.safe_load(line)}})
    project.build()
    assert "user\nIs booking 3 free?\nassistant\nYes, it is." in text_in(project, "s")


def test_one_cause_of_most_broken_records_comes_first(project, shardmill):
    columns = {"messages": "thread", "role": "who", "content": "says"}
    project.recipe({"s": {"path": project.jsonl("s.jsonl", threads()), "columns": columns}})
    planned = " ".join(shardmill("plan", project.path).split())
    assert re.search(r"9 of the first 9 records of s.jsonl are broken.*`columns.roles`", planned)
    error = refusal(project.build)
    assert "`columns.roles`" in error.splitlines()[0]
    assert "max_broken" not in error


def test_passages_are_not_called_texts(project, init):
    (project.folder / "book.md").write_text(
        "".join(f"## Rule {n}\n\nLock door {n} at night.\n\n" for n in range(50))
    )
    init("book.md")
    assert "passages of continuous text" in project.path.read_text()
