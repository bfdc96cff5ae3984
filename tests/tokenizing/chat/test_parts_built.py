"""Parts through a whole build: what is stored beside them, and what `source_fidelity` makes of faulty ones."""

import json
import time
from dataclasses import replace

import numpy as np
import pytest

from shardmill.building.release import build
from shardmill.recipe.load import load_recipe
from shardmill.tokenizing.chat import encoder
from shardmill.tokenizing.chat.variables import variables_of
from tests.support import CHATML, byte_tokenizer, texts
from tests.tokenizing.chat.talk import LAST_THINKS, call, reply, result, system, user

pytestmark = pytest.mark.usefixtures("in_process")
CONTROLS = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
)
SPLIT = {"layout": "packed", "seq_len": 400, "long": "split"}


def talk(tag, exchanges=3, reasoned=True):
    turns = [system("Keep to the house rules.")]
    for question, thought, answer in zip(
        *(texts(exchanges, f"{tag} {part}", 8) for part in "QTA"), strict=True
    ):
        turns += [user(question), reply(answer, **({"reasoning_content": thought} if reasoned else {}))]
    return {"messages": turns}


def prepare(project, records, template=LAST_THINKS, lane=None, main=None, **keys):
    byte_tokenizer(project.folder / "tokenizer", CONTROLS, template)
    sets = {"main": main or {"layout": "flat", "seq_len": 16, "long": "cut"}}
    project.recipe({"s": project.jsonl("s.jsonl", records)}, lanes={"s": lane or {}}, sets=sets, **keys)


def account(project):
    return project.build().index.sets["main"].lanes["s"].account


def lane_text(project):
    return "".join(CONTROLS[n - 256] if n > 255 else chr(n) for n in project.ids("s").tolist())


def test_rules_that_are_added_later_take_whole_conversations(project):
    alike = talk("kept", 6)
    alike["messages"][2]["content"] += " Indeed."
    secret = "the ferry leaves the eastern pier at nine on every second Tuesday in winter"
    leaking = talk("leak")
    leaking["messages"][2]["reasoning_content"] = secret
    records = [talk("kept", 6), talk("short", 2), [user("Q"), reply("")], alike, leaking, talk("last", 4)]
    records[1]["messages"][1:] = [user("Q"), reply("A", reasoning_content="X")] * 2
    prepare(project, records)
    assert account(project).documents == 6 + 2 + 6 + 3 + 4
    lane = {"filters": [{"length": {"min_chars": 100}}], "dedup": "near"}
    prepare(project, records, lane=lane, held_out={"exam": project.jsonl("exam.jsonl", [secret])})
    assert account(project).documents == 6 + 4
    assert [tag for tag in ("kept", "leak", "last", "Indeed") if tag in lane_text(project)] == [
        "kept",
        "last",
    ]


@pytest.mark.parametrize("layout", ["packed", "flat"])
@pytest.mark.parametrize("reasoned", [False, True])
def test_a_split_set_trains_as_many_tokens_as_one_that_holds_every_conversation(project, layout, reasoned):
    records, trained = [talk(f"c{n}", n + 1, reasoned) for n in range(8)], []
    template = LAST_THINKS if reasoned else CHATML
    for keys in (SPLIT, {"seq_len": 2000}):
        prepare(project, records, template, main=keys | {"layout": layout})
        record = project.build().index.sets["main"]
        trained.append(record.totals()["s"].trained_tokens)
        assert record.lanes["s"].compared.documents > 0
    assert trained[0] == trained[1] > 0


def without_system(outline):
    return replace(
        outline, render=lambda turns, first: outline.render(turns[1:] if first > 2 else turns, first)
    )


FAULTS = {
    "a reply is left out": (lambda o: replace(o, trained=o.trained[1:]), "trains 7 replies"),
    "history is trained": (
        lambda o: replace(o, render=lambda turns, _: o.render(turns, turns[1])),
        "that has 8",
    ),
    "no system prompt": (without_system, "lacks the system prompt"),
    "history has a gap": (
        lambda o: replace(
            o, render=lambda t, first: o.render(t[:2] + t[4:] if t[-1] == first > 8 else t, first)
        ),
        "template's own rendering",
    ),
}


@pytest.mark.parametrize(("spoil", "said"), FAULTS.values(), ids=FAULTS)
def test_faulty_parts_are_caught(project, monkeypatch, spoil, said):
    parts_of = encoder.parts_of
    monkeypatch.setattr(encoder, "parts_of", lambda outline, fits: parts_of(spoil(outline), fits))
    prepare(project, [talk("long", 8, reasoned=False)], CHATML, main=SPLIT)
    found = build(load_recipe(project.path), project.settings()).verdict.failures()
    assert any(finding.check == "source_fidelity" and said in finding.message for finding in found), found


def test_reasoning_that_is_lost_from_an_earlier_reply_is_caught(project, monkeypatch):
    plan = encoder.Renderer._plan
    monkeypatch.setattr(encoder.Renderer, "_plan", lambda *given: replace(plan(*given), omitted=()))
    prepare(project, [talk("lost")])
    found = build(load_recipe(project.path), project.settings()).verdict.failures()
    assert any("does not train a reply's reasoning" in finding.message for finding in found), found


def test_the_tags_that_inline_writes_are_tokens(project):
    turns = [user("Q"), reply("", tool_calls=[call(a=1)], reasoning_content="X"), result("T"), reply("A")]
    prepare(project, [{"messages": turns}], CHATML, {"unsupported": "inline"})
    project.build()
    assert np.isin([259, 260, 261, 262], project.ids("s")).all()


GROUNDED = (
    "{% for d in documents or [] %}<|im_start|>document {{ d.doc_id }}\n{{ d.text }}<|im_end|>\n{% endfor %}"
    "{% if controls %}{% set source = controls.length %}{% endif %}{{ source }}" + CHATML
)


def test_the_columns_that_a_template_reads_reach_it(project, monkeypatch):
    assert variables_of(GROUNDED) == {"documents", "controls"}
    made, renderer = [], encoder.ChatEncoder._renderer
    monkeypatch.setattr(encoder.ChatEncoder, "_renderer", lambda *given: made.append(1) or renderer(*given))
    hours = [{"doc_id": n, "title": f"Hours{n}", "text": f"The mill opens at {n}."} for n in range(9)]
    turns = [user("When does the mill open?"), reply("Early.")]
    records = [{"messages": turns, "documents": hours[n:], "controls": {"length": "short"}} for n in range(8)]
    records.append({"messages": turns, "documents": json.dumps(hours[8:]), "source": "wiki"})
    prepare(project, records, GROUNDED)
    project.build()
    assert lane_text(project).count("document 8\nThe mill opens at 8.<|im_end|>\nshort<|im_start|>user") == 8
    assert lane_text(project).count("document 8\nThe mill opens at 8.<|im_end|>\n<|im_start|>user") == 1
    assert len(made) == 2  # the template is probed for each kind of record, and not for each record


def test_one_long_conversation_takes_linear_time(project):
    seconds = []
    for exchanges in (10, 600, 4_800):  # the first pays for imports
        prepare(project, [talk("long", exchanges, reasoned=False)], CHATML)
        start = time.process_time()
        project.build()
        seconds.append(time.process_time() - start)
    assert seconds[2] < 16 * seconds[1]
