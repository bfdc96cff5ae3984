import json

import pytest

from shardmill.base.errors import ShardmillError
from tests.support import OUTSIDE, chats, hub_folder, needs_outside_data
from tests.tokenizing.chat.talk import call, reply, user


def accounts(project):
    return {name: lane.account for name, lane in project.build().index.sets["main"].lanes.items()}


def test_dropped_conversations_are_counted_and_located(project):
    odd = [
        [user("Q"), reply("", tool_calls=[call()])],
        [user("Q"), reply("")],
        [{"role": "cat", "content": "Q"}],
    ]
    source = project.jsonl("talk.jsonl", chats(40) + [{"messages": turns} for turns in odd])
    project.recipe({"talk": source}, lanes={"talk": {"unsupported": "drop"}})
    account = accounts(project)["talk"]
    assert account.dropped == {"template_lacks_tool_calls": 1, "empty_reply": 1, "unknown_role": 1}
    assert account.documents == 40
    assert [example.reason for example in account.examples if "41" in example.where] == [
        "template_lacks_tool_calls"
    ]


def test_unknown_speakers_stop_the_build_with_the_fix(project):
    project.recipe({"talk": project.jsonl("talk.jsonl", [[{"role": "cat", "content": "Q"}]] * 5)})
    with pytest.raises(ShardmillError, match=r"'cat'.*columns\.roles"):
        project.build()


def test_a_text_lane_takes_conversations_and_plain_text_from_one_column(project):
    held = json.dumps({"messages": [user("Q"), reply("<think>X</think>A")]})
    source = {"path": project.jsonl("mixed.jsonl", [held, "plain", held]), "field": "text"}
    project.recipe({"mixed": source}, lanes={"mixed": {"kind": "text", "reasoning": "strip"}})
    project.build()
    assert project.documents("mixed") == ["Q\nA", "plain", "Q\nA"]


@needs_outside_data
@pytest.mark.parametrize("unsupported", ["drop", "inline"])
def test_public_chat_files_build_with_no_mapping(project, unsupported):
    sources = {path.name.split("_")[0]: str(path) for path in (OUTSIDE / "chat").iterdir()}
    lanes = {name: {"unsupported": unsupported} for name in sources}
    project.recipe(sources, lanes=lanes, tokenizer={"path": str(hub_folder())})
    for name, account in accounts(project).items():
        expected = {"template_lacks_tool_calls"} if (name, unsupported) == ("glaive", "drop") else set()
        assert set(account.dropped) == expected
        assert account.documents > 100 or name == "xtuner"
