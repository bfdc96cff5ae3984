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
def test_no_flag_seems_to_take_a_value(shardmill, command):
    text = shardmill(command, "--help")
    assert "--help" in text
    assert "<bool>" not in text
