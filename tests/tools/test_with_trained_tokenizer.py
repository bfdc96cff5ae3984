"""The commands, on a recipe that trains its tokenizer."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.building.partial import build_lane, build_tokenizer
from shardmill.recipe.load import load_recipe
from shardmill.tokenizing import load_tokenizer
from shardmill.tools.fetch import fetch
from shardmill.tools.publish import publish
from tests.building.test_trained_tokenizer import (  # noqa: F401
    ODD,
    knows,
    lose_store,
    model,
    no_training,
    prose,
    rare,
    recipe,
)
from tests.support import chats, texts


def test_plan_and_remove_do_not_train_and_a_removed_record_is_not_learned(project, shardmill, monkeypatch):
    project.jsonl("web.jsonl", rare(1) + texts(200))
    recipe(project)
    with monkeypatch.context() as patch:
        patch.setattr("shardmill.building.trained_tokenizer._train", lambda *_: pytest.fail("trained"))
        assert "trains a tokenizer of 330 tokens" in shardmill("plan", project.path)
        shardmill("remove", project.path, "web.jsonl:1")
    project.build()
    assert not knows(project)
    assert "is up to date" in shardmill("plan", project.path)
    assert "removed" in shardmill("why", project.path, "web.jsonl:1")
    first = model(project)
    assert "tokenizer.train.seed" in shardmill("remove", project.path, "web.jsonl:2")
    project.build()
    assert model(project) == first


def test_lanes_and_the_release_use_a_tokenizer_that_was_trained_alone(project, no_training):  # noqa: F811
    recipe(project, {name: project.jsonl(f"{name}.jsonl", texts(100, name)) for name in "ab"})
    arguments = project.settings(), Progress()
    alone = build_tokenizer(load_recipe(project.path), *arguments).trained
    no_training()
    assert build_lane(load_recipe(project.path), "a", *arguments)[0].trained == alone
    assert project.build().inputs.trained == alone


def test_a_fetched_copy_refreshes_with_the_same_tokenizer(project, no_training):  # noqa: F811
    url = (project.folder / "bucket").as_uri()
    sources = {"web": project.jsonl("web.jsonl", texts(200)), "own": project.jsonl("own.jsonl", rare(20))}
    recipe(project, sources, lanes={"own": {"withhold": "private"}}, publish={"url": url})
    project.build()
    first = model(project)
    publish(load_recipe(project.path), project.settings())
    lose_store(project)
    shutil.rmtree(project.out.parent)
    no_training()
    fetch(url, project.out)
    project.jsonl("web.jsonl", rare(50), "a")
    project.build()
    assert model(project) == first


@pytest.mark.parametrize("name", ["own", "renamed"])
def test_a_vocabulary_that_knows_a_withheld_lane_is_not_published(project, name):
    keys = {"publish": {"url": (project.folder / "bucket").as_uri()}}
    web, own = project.jsonl("web.jsonl", texts(200)), project.jsonl("own.jsonl", rare(20))
    recipe(project, {"web": web, "own": own}, **keys)
    project.build()
    keys["lanes"] = {name: {"withhold": "private"}}
    recipe(project, {"web": web, name: own}, **keys)
    project.build()
    with pytest.raises(ShardmillError, match=f"the lane `{name}` withholds"):
        publish(load_recipe(project.path), project.settings())
    assert knows(project) and not (project.folder / "bucket").exists()
    recipe(project, {"web": web, name: own}, {"seed": 1}, **keys)
    project.build()
    assert not knows(project) and publish(load_recipe(project.path), project.settings()).uploaded


def test_inspect_gives_bytes_a_token_for_each_lane(project, shardmill):
    written = {"web": prose(200), "water": [f"水 {n} " * 9 for n in range(50)]}
    recipe(project, {name: project.jsonl(f"{name}.jsonl", own) for name, own in written.items()})
    project.build()
    lanes = json.loads(shardmill("inspect", project.out, "--json"))["sets"]["main"]["lanes"]
    for name, own in written.items():
        expected = len("".join(own).encode()) / (len(project.ids(name)) - len(own))
        assert lanes[name]["bytes_per_token"] == pytest.approx(expected, abs=0.01)
    assert "bytes a token" in shardmill("inspect", project.out)


IN_TRANSFORMERS = """
import json, sys
from transformers import AutoTokenizer
tokenizer, (texts, chat) = AutoTokenizer.from_pretrained(sys.argv[1]), json.load(sys.stdin)
ids = tokenizer(texts)["input_ids"]
print(json.dumps([ids, tokenizer.batch_decode(ids), tokenizer.apply_chat_template(chat, return_dict=False)]))
"""


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_transformers_gives_the_same_ids(project, kind):
    if not (python := os.environ.get("TRANSFORMERS_PYTHON")):
        pytest.importorskip("transformers")
    written, talk = prose(300) + ODD, chats(1)
    sources = {"web": project.jsonl("web.jsonl", written), "chat": project.jsonl("chat.jsonl", talk)}
    recipe(project, sources, {"model": kind, "vocab_size": 600})
    tokenizer = load_tokenizer(project.build().inputs.tokenizer)
    command = [python or sys.executable, "-c", IN_TRANSFORMERS, project.out / "tokenizer"]
    printed = subprocess.check_output(command, input=json.dumps([written, talk[0]["messages"]]).encode())
    ids, decoded, chat = json.loads(printed)
    assert ids == [each.tolist() for each in tokenizer.encode(written)] and decoded == written
    assert chat == project.ids("chat").tolist()
