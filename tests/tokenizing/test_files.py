"""A tokenizer's folder is read as transformers reads it."""

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.tokenizing.files import TOOL_TEMPLATE, release_files
from tests.support import CHATML, snapshot
from tests.tokenizing.chat.talk import LAST_THINKS, TURNS, call, encode, reply, result, shown, user
from tests.tokenizing.tiny import CONTROLS, folder_with, opened, saved, tiny

PLAIN = [user("Q"), reply("A")]
WITH_TOOLS = {
    "messages": [user("Q"), reply("", tool_calls=[call()]), result("T"), reply("A")],
    "tools": [{"name": "add"}],
}
# As Hermes' does, it fails without tools.
FOR_TOOLS = "{% for tool in tools %}{% endfor %}" + LAST_THINKS
NAMED = [{"name": "tool_use", "template": FOR_TOOLS}, {"name": "default", "template": TURNS}]


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize("place", ["config", "files", "release"])
def test_tool_use_is_the_template_of_conversations_with_tools(place, tmp_path):
    folder = folder_with(saved(), bos_token="<s>", chat_template=CHATML if place == "files" else NAMED)
    if place == "files":
        write(folder, {"chat_template.jinja": TURNS.encode(), TOOL_TEMPLATE: FOR_TOOLS.encode()})
    if place == "release":
        folder = write(tmp_path, release_files(opened(folder).files))
    tokenizer = opened(folder)
    assert shown(PLAIN, tokenizer=tokenizer) == shown(PLAIN, TURNS)
    assert shown(WITH_TOOLS, tokenizer=tokenizer) == shown(WITH_TOOLS, LAST_THINKS)
    assert encode([PLAIN, WITH_TOOLS], tokenizer).rejected == {}


def test_the_tool_template_is_downloaded(hub, project):
    files = snapshot(project.folder / "tokenizer") | {"chat_template.jinja": TURNS.encode()}
    hub.add("org/model", files | {TOOL_TEMPLATE: FOR_TOOLS.encode()}, kind="model")
    assert opened("org/model").files.tool_template == FOR_TOOLS


def test_the_recipes_template_comes_first_and_its_fallback_last(tmp_path):
    named, bare = folder_with(saved(), chat_template=NAMED), folder_with(saved())
    (tmp_path / "own.jinja").write_text(CHATML)
    chosen = opened(named, chat_template="own.jinja", base=tmp_path).files
    assert (chosen.template, chosen.tool_template) == (CHATML, None)
    assert opened(named, fallback_template="own.jinja", base=tmp_path).files.template == TURNS
    assert opened(bare, fallback_template="own.jinja", base=tmp_path).files.digest == chosen.digest
    with pytest.raises(ShardmillError, match="does not exist"):
        opened(named, fallback_template="absent.jinja", base=tmp_path)


def test_a_token_that_only_the_config_lists_is_one_id(tmp_path):
    free, template = tiny().vocab_size, CHATML.replace("<|im_end|>", "<|done|>")
    listed = {"9001": {"content": "<|done|>", "special": True}, "9000": {"content": "harbour"}}
    folder = folder_with(
        saved(), chat_template=template, added_tokens_decoder=listed, additional_special_tokens=["<x>", "<s>"]
    )
    for tokenizer in (opened(folder), opened(write(tmp_path, release_files(opened(folder).files)))):
        assert [tokenizer.token_id(text) for text in ("harbour", "<|done|>", "<x>")] == [
            free,
            free + 1,
            free + 2,
        ]
        encoded = encode([[user("Q"), reply("harbour<|done|>")]], tokenizer)
        assert encoded.ids[encoded.mask == 1].tolist() == [free, *b"<|done|>", free + 1]


def test_a_config_that_repeats_the_files_tokens_changes_no_key():
    contents = saved()
    listed = {str(token["id"]): token for token in contents["added_tokens"]}
    assert opened(folder_with(contents, added_tokens_decoder=listed)).files.digest == (
        opened(folder_with(contents)).files.digest
    )
    stripping = {"256": listed["256"] | {"rstrip": True}}
    tokenizer = opened(folder_with(contents, added_tokens_decoder=stripping))
    assert tokenizer.library.encode([f"{CONTROLS[0]}  a"], specials=True)[0].tolist() == [256, 97]
    with pytest.raises(ShardmillError, match="lists its added tokens wrongly"):
        opened(folder_with(contents, added_tokens_decoder={"first": {}}))
