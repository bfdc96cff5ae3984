import pytest

from shardmill.base.errors import ShardmillError
from shardmill.recipe.fields import Call
from shardmill.recipe.functions import find_function


def write(folder, files):
    for name, code in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(code)
    return folder


def found(folder, name="mine:change"):
    return find_function(Call(function=name), [folder])


@pytest.mark.parametrize(
    ("helper", "body"),
    [
        ("util.py", "import util\ndef change(record): return util.WORD"),
        ("util.py", "from .util import WORD\ndef change(record): return WORD"),
        ("util.py", "def change(record):\n    from between import WORD\n    return WORD"),
        ("lib/util.py", "import lib.util\ndef change(record): return lib.util.WORD"),
        ("lib/util.py", "from lib import util\ndef change(record): return util.WORD"),
        ("lib/__init__.py", "from lib import WORD\ndef change(record): return WORD"),
    ],
)
def test_each_recipe_runs_its_own_helper_as_it_is_now(tmp_path, helper, body):
    files = {"mine.py": body, "between.py": "from util import *"}
    a, b = (write(tmp_path / name, files | {helper: f"WORD = '{name}'"}) for name in "ab")
    assert [found(folder).load()({}) for folder in (a, b, a)] == ["a", "b", "a"]
    before = found(a).key
    assert found(write(a, {helper: "WORD = 'c'"})).key != before
    assert found(a).load()({}) == "c"


def test_an_edited_helper_tokenizes_again_and_a_comment_does_not(project):
    mine = "import util\ndef change(record):\n    return {'text': record['text'] + util.END}\n"
    write(project.folder, {"mine.py": mine, "util.py": "END = '''#\n!'''\n"})
    project.recipe({"s": project.jsonl("s.jsonl", ["one"])}, lanes={"s": {"transform": "mine:change"}})
    project.build()
    commented = "# Adds an end.\n\n" + mine.replace("):\n", "):  # of the lane\r\n    # here\n")
    write(project.folder, {"mine.py": commented, "util.py": "END = '''#\n!'''  # loud", "unused.py": "1"})
    assert not project.build().tokenized
    write(project.folder, {"util.py": "END = '''# a\n\n!'''\n"})
    project.build()
    assert project.documents("s") == ["one# a\n\n!"]


def test_libraries_are_not_hidden_by_folders_or_files_of_their_name(tmp_path):
    code = "import json, numpy, orjson\ndef change(record): return json.loads(orjson.dumps(int(numpy.sum(record))))"
    write(tmp_path, {"orjson.py": code, "json.py": "1 / 0", "numpy/data.txt": ""})
    assert found(tmp_path, "orjson:change").load()([1, 2]) == 3


def test_a_recipe_does_not_find_another_recipes_module(tmp_path):
    found(write(tmp_path / "a", {"only_in_a.py": "def change(record): pass"}), "only_in_a:change").load()
    with pytest.raises(ShardmillError, match=r"no only_in_a\.py beside the recipe"):
        found(tmp_path / "b", "only_in_a:change")
