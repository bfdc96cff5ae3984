import re

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.cli.app import COMMANDS
from tests.support import texts


def test_a_page_replaces_only_an_earlier_page(project, shardmill):
    project.recipe({"web": project.jsonl("data.jsonl", texts(9))})
    project.build()
    before = (project.folder / "data.jsonl").read_bytes()
    with pytest.raises(ShardmillError, match="is there already"):
        shardmill("inspect", "out/demo", "--html", "data.jsonl")
    assert (project.folder / "data.jsonl").read_bytes() == before
    for _ in range(2):
        assert "Wrote" in shardmill("inspect", "out/demo", "--html", "page.html")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_shows_no_python_types(shardmill, command):
    text = shardmill(command, "--help")
    assert "--help" in text
    assert not re.search(r"<(bool|str|int|dir)|x>=|\{", text)


def test_a_name_stands_for_its_release(project, shardmill):
    project.recipe({"web": project.jsonl("data.jsonl", texts(9))})
    project.build()
    for command, *rest in [["inspect"], ["verify"], ["trace", "--step=0", "--batch-size=1", "--seq-len=9"]]:
        assert shardmill(command, "demo", *rest) == shardmill(command, "out/demo", *rest)
    assert "is ready" in shardmill("export", "demo", "exported", "--to", "parquet")
