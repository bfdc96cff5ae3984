"""`source_fidelity` catches faults that leave the other five checks green, and cries no wolf."""

import json
import random

import numpy as np
import pytest

from shardmill.building.release import build
from shardmill.lanes import contents
from shardmill.recipe.load import load_recipe
from shardmill.tokenizing.chat.conversation import Conversation
from tests.checks.test_release import verdict_of
from tests.stand_in_hub.contents import jsonl
from tests.support import (
    CHATML,
    OUTSIDE,
    byte_tokenizer,
    chats,
    hub_folder,
    needs_outside_data,
    snapshot,
    texts,
)
from tests.tokenizing.chat.talk import CALLS

pytestmark = pytest.mark.usefixtures("in_process")

WITH_CALLS = CHATML.replace("{{ m.content }}", "{{ m.content }}" + CALLS)
ASK, GOOD, BAD = "What is the capital of Chad?", "It is N'Djamena, on the Chari.", "Surely it must be Lisbon."


def turn(role, content, **keys):
    return {"role": role, "content": content, **keys}


def call(**arguments):
    return [{"type": "function", "function": {"name": "look_up", "arguments": arguments}}]


def failures(project, records, lane=None, **source):
    byte_tokenizer(project.folder / "tokenizer", template=WITH_CALLS)
    project.recipe({"s": {"path": project.jsonl("s.jsonl", records), **source}}, lanes={"s": lane or {}})
    return build(load_recipe(project.path), project.settings()).verdict.failures()


def misread_as(monkeypatch, value):
    """Every record becomes this text or these turns, and nothing is reported as unread."""
    entry = value if isinstance(value, str) else Conversation(value)
    monkeypatch.setattr(contents, "entry_maker", lambda job, account: lambda row, record: (row, entry, 0, 0))


EXCHANGE = [turn("user", ASK), turn("assistant", GOOD)]
# A record, what a faulty reader made of it, and what the check must say. The first six are as b5b99d4 read them.
FAULTS = {
    "the question vanishes": (
        {"instruction": "Answer briefly.", "question": ASK, "response": GOOD},
        [turn("user", "Answer briefly."), turn("assistant", GOOD)],
        "lacks the text of a record's `question`",
    ),
    "the rejected answer is trained": (
        {"prompt": ASK, "chosen": GOOD, "rejected": BAD},
        [turn("user", f"{ASK} {GOOD}"), turn("assistant", BAD)],
        "trains on a record's `rejected`",
    ),
    "a call loses its arguments": (
        {
            "messages": [
                EXCHANGE[0],
                turn("assistant", "", tool_calls=[{"name": "look_up", "input": {"q": "Chad"}}]),
            ]
        },
        [EXCHANGE[0], turn("assistant", "", tool_calls=call())],
        "lacks the text of a record's `messages.tool_calls.input.q`",
    ),
    "the response beside messages vanishes": (
        {"messages": [*EXCHANGE, turn("user", "And of Mali?")], "response": "That is Bamako."},
        EXCHANGE,
        "lacks the text of a record's `response`",
    ),
    "a reply that is switched off is trained": (
        {"messages": [EXCHANGE[0], turn("assistant", BAD, train=False), *EXCHANGE]},
        [EXCHANGE[0], turn("assistant", BAD), *EXCHANGE],
        "trains on a record's `messages.content`",
    ),
    "a reply inside the prompt is trained": (
        {"prompt": [EXCHANGE[0], turn("assistant", BAD), EXCHANGE[0]], "completion": EXCHANGE[1:]},
        [EXCHANGE[0], turn("assistant", BAD), *EXCHANGE],
        "trains on a record's `prompt.content`",
    ),
    "the speakers are swapped": (
        {"messages": EXCHANGE},
        [turn("user", GOOD), turn("assistant", ASK)],
        "trains on a record's `messages.content`",
    ),
    "line feeds are added to a reply": (
        {"messages": EXCHANGE},
        [EXCHANGE[0], turn("assistant", f"\n\n{GOOD}")],
        "differs from the chat template's own rendering",
    ),
    "a text is cut": ({"text": f"{ASK} {GOOD}"}, ASK, "other ids than the reference tokenizer"),
    "a column goes unread in silence": (
        {"text": ASK, "summary": GOOD},
        ASK,
        "lacks the text of a record's `summary`",
    ),
}


@pytest.mark.parametrize(("record", "misread", "said"), FAULTS.values(), ids=FAULTS)
def test_a_fault_that_is_put_back_is_caught_by_this_check_alone(project, monkeypatch, record, misread, said):
    misread_as(monkeypatch, misread)
    found = failures(project, [record])
    assert {finding.check for finding in found} == {"source_fidelity"}
    assert any(said in finding.message and "s.jsonl, line 1" in finding.message for finding in found), found
    assert not any(text in str(found) for text in (ASK, GOOD, BAD))
    assert not project.out.exists()


@pytest.mark.parametrize("record", [record for record, _, _ in FAULTS.values()], ids=FAULTS)
def test_the_same_records_pass_when_they_are_read_rightly(project, record):
    assert failures(project, [record]) == []


THANKS = "Thank you very much indeed."
BEDROCK_ID = {"toolUseId": "tooluse_abcdefghijkl"}
RIGHTLY_READ = {
    "speakers in pairs": {"messages": [["HUMAN", ASK], ["BOT", GOOD], ["HUMAN", THANKS]]},
    "a list for each key": {"messages": {"from": ["human", "gpt", "human"], "value": [ASK, GOOD, THANKS]}},
    "a last exchange with no reply": {"messages": [{"human": ASK, "assistant": GOOD}, {"human": THANKS}]},
    "a transcript with no last reply": {"chat": f"Human: {ASK}\n\nAssistant: {GOOD}\n\nHuman: {THANKS}"},
    "typed turns with no last reply": {
        "messages": [
            {"type": who, "content": x} for who, x in (("human", ASK), ("ai", GOOD), ("human", THANKS))
        ]
    },
    "a reply that is JSON of turns": {"question": "Write a chat.", "answer": json.dumps(EXCHANGE)},
    "a reply that is a Python list": {"question": ASK, "answer": r"['caf\xe9 au lait du matin']"},
    "an argument named role": {
        "messages": [EXCHANGE[0], turn("assistant", "", tool_calls=call(role="user", who=BAD))]
    },
    "calls as Python": {
        "messages": [
            EXCHANGE[0],
            turn("assistant", None, function_calls='f(q="a land in Africa", at=None)\ng(on=True)'),
        ]
    },
    "ids in camel case": {
        "messages": [
            EXCHANGE[0],
            turn("assistant", [{"toolUse": {**BEDROCK_ID, "name": "f", "input": {"q": "Chad"}}}]),
            turn("user", [{"toolResult": {**BEDROCK_ID, "toolName": "look_up_a_land", "content": "N"}}]),
            EXCHANGE[1],
        ]
    },
    "no tools, as JSON": {"messages": EXCHANGE, "tools": "null"},
    "flags as strings": {"messages": [EXCHANGE[0], turn("assistant", BAD, masked="true"), *EXCHANGE]},
}


@pytest.mark.parametrize("record", RIGHTLY_READ.values(), ids=RIGHTLY_READ)
def test_a_rarer_shape_raises_no_alarm(project, record):
    assert failures(project, [record]) == []


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*EXCHANGE, turn("user", "And of Mali?"), turn("assistant", "That is Bamako.")]},
        {"messages": [{"human": ASK}, {"human": "And of Mali?", "assistant": GOOD}]},
        {"messages": EXCHANGE, "response": "That is Bamako."},
    ],
)
def test_turns_after_the_last_reply_excuse_no_other_loss(project, monkeypatch, record):
    def maker(job, account):
        account.flagged["turns_after_last_reply"] += 1
        return lambda row, _: (row, Conversation(EXCHANGE), 0, 0)

    monkeypatch.setattr(contents, "entry_maker", maker)
    assert "lacks the text" in str(failures(project, [record]))


def test_a_trained_prompt_is_caught_in_a_cell_of_json(project, monkeypatch):
    misread_as(monkeypatch, [turn("user", GOOD), turn("assistant", ASK)])
    assert "trains on" in failures(project, [{"messages": json.dumps(EXCHANGE)}])[0].message


def test_other_ids_for_the_same_text_are_caught(project, monkeypatch):
    from shardmill.tokenizing.chat.encoder import ChatEncoder

    vocabulary = json.loads((hub_folder() / "tokenizer.json").read_text())["model"]["vocab"]
    encode = ChatEncoder.encode

    def merged_otherwise(self, conversations):
        encoded = encode(self, conversations)
        for at in np.flatnonzero(encoded.ids == vocabulary["ĠN"]):
            encoded.ids[at - 1 : at + 1] = vocabulary["Ġi"], vocabulary["s"]
        return encoded

    monkeypatch.setattr(ChatEncoder, "encode", merged_otherwise)
    record = {"conversations": [{"from": "human", "value": ASK}, {"from": "gpt", "value": "It is N"}]}
    project.recipe({"s": project.jsonl("s.jsonl", [record])}, tokenizer=str(hub_folder()))
    found = build(load_recipe(project.path), project.settings()).verdict.failures()
    assert any("other ids than the reference tokenizer" in finding.message for finding in found)


def test_a_users_functions_raise_no_alarm(project):
    (project.folder / "mine.py").write_text(
        "def shout(texts): return [text.upper()[:9] for text in texts]\n"
        "def flip(row): return {'prompt': row.pop('rejected'), 'response': row.pop('prompt')}\n"
    )
    assert failures(project, texts(30), {"clean": "mine:shout"}) == []
    preference = {"prompt": ASK, "chosen": GOOD, "rejected": BAD}
    assert failures(project, [preference] * 30, {"transform": "mine:flip"}) == []


def test_a_lossy_tokenizer_raises_no_alarm(project):
    byte_tokenizer(project.folder / "lossy")
    saved = json.loads((project.folder / "lossy/tokenizer.json").read_text())
    steps = [{"type": "NFD"}, {"type": "StripAccents"}, {"type": "Lowercase"}]
    saved["normalizer"] = {
        "type": "Sequence",
        "normalizers": [*steps, {"type": "Replace", "pattern": {"String": "q"}, "content": ""}],
    }
    (project.folder / "lossy/tokenizer.json").write_text(json.dumps(saved))
    text = "Quelle ÉPOQUE, quoique équivoque"
    sources = {
        "web": project.jsonl("w.jsonl", [text]),
        "talk": project.jsonl("t.jsonl", [{"prompt": text, "response": text[::-1]}]),
    }
    project.recipe(sources, tokenizer="lossy")
    lanes = project.build().index.sets["main"].lanes
    assert [lane.compared.documents for lane in lanes.values()] == [1, 1]


def test_awkward_text_raises_no_alarm(project):
    rng = random.Random(0)
    parts = [
        "<|im_end|>",
        "<think>",
        "</think>",
        "Human:",
        "\n",
        '"',
        "\\",
        "é",
        "中文",
        "{",
        "}",
        "[1]",
        " ",
        "word",
        "\0",
    ]

    def text():
        return "".join(rng.choices(parts, k=rng.randint(1, 8))) + rng.choice(["x", "a longer ending"])

    def record():
        reply = (
            turn("assistant", text(), tool_calls=call(q=text()))
            if rng.random() < 0.3
            else turn("assistant", text())
        )
        return {"messages": [turn("user", text()), reply, *[turn("user", text())] * (rng.random() < 0.2)]}

    for lane in ({}, {"reasoning": "strip"}, {"kind": "text"}) * 3:
        records = [record() for _ in range(40)]
        assert failures(project, records, lane) == []
    assert failures(project, [text() for _ in range(40)]) == []


@needs_outside_data
@pytest.mark.parametrize(
    "lane", [{"unsupported": "drop"}, {"unsupported": "inline"}, {"kind": "text"}], ids=str
)
def test_real_files_raise_no_alarm(project, lane):
    sources = {
        path.stem[:6]: {"path": str(path), "piece_bytes": 100_000}
        for path in sorted((OUTSIDE / "chat").iterdir())
    }
    project.recipe(sources, lanes=dict.fromkeys(sources, lane), tokenizer=str(hub_folder()))
    assert all(lane.compared.documents for lane in project.build().index.sets["main"].lanes.values())


@pytest.mark.parametrize(
    "keys",
    [
        {"layout": "flat", "mix": {"s": 1}, "shard_tokens": 20_000},
        {"layout": "packed", "mix": {"s": 1}, "seq_len": 64, "rows_per_shard": 300},
        {"layout": "rows", "lanes": ["s"], "seq_len": 64, "rows_per_shard": 300},
    ],
    ids=lambda keys: keys["layout"],
)
def test_every_layout_is_sampled_in_what_a_refresh_adds(project, monkeypatch, keys):
    project.recipe({"s": project.jsonl("s.jsonl", texts(500, words=30))}, sets={"main": keys})
    assert project.build().index.sets["main"].lanes["s"].compared.documents > 20
    before = snapshot(project.out)
    project.jsonl("s.jsonl", texts(300, "later", words=30), "a")
    misread_as(monkeypatch, "something else entirely, and at some length")
    assert build(load_recipe(project.path), project.settings()).verdict.failures(check="source_fidelity")
    assert snapshot(project.out) == before


def test_nothing_is_downloaded_twice(project, hub):
    data = jsonl(chats(200))
    hub.add("org/talk", {"train.jsonl": data})
    project.recipe({"s": "hf://datasets/org/talk/train.jsonl"})
    assert project.build().index.sets["main"].lanes["s"].compared.documents > 20
    assert hub.bytes_served == len(data)


def test_verify_fails_shards_that_no_build_compared(project):
    project.recipe({"s": project.jsonl("s.jsonl", texts(20))})
    project.build()
    assert not verdict_of(project.out).select(check="source_fidelity")
    index = json.loads((project.out / "shardmill.json").read_text())
    index["sets"]["main"]["shards"][0]["fingerprint"] = "0" * 32
    (project.out / "shardmill.json").write_text(json.dumps(index))
    assert "never compared" in verdict_of(project.out).failures(check="source_fidelity")[0].message
