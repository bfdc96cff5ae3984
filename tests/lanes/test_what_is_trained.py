"""By default a record trains the right text, or the build stops and names the choices. cases/ is model-written."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import yaml

from shardmill.base.errors import ShardmillError
from tests.lanes.cases.shown import CONTROLS, TEMPLATE, decoded
from tests.support import byte_tokenizer, snapshot, texts
from tests.tokenizing.chat.talk import call, reply, system, user

CASES = Path(__file__).with_name("cases")
PAIR = {"prompt": "Q", "completion": "A"}


@pytest.fixture
def build(project):
    """`records` is a case's name, or a list. Returns the lane as text."""
    byte_tokenizer(project.folder / "tokenizer", CONTROLS, TEMPLATE)

    def run(records, lane=None, **keys):
        if isinstance(records, str):
            shutil.copy(CASES / f"{records}.jsonl", project.folder / "s.jsonl")
        else:
            project.jsonl("s.jsonl", records)
        project.recipe({"s": {"path": "s.jsonl", **keys}}, lanes={"s": lane or {}})
        project.build()
        return decoded(project, "s")

    return run


@pytest.fixture
def init(project, shardmill, build):
    """Returns the recipe, once it is built."""

    def run(*arguments):
        shardmill("init", *arguments, "--tokenizer", "tokenizer", "--name", "demo", "--layout", "flat")
        project.path = project.folder / "recipes/demo.yaml"
        project.outcome = project.build()
        return yaml.safe_load(project.path.read_text())

    return run


def replies(text):
    return re.findall("«(.*?)»", text, re.DOTALL)


def exchanges(*pairs):
    return "".join(f"[user]{asked}[assistant]«{answered}»" for asked, answered in pairs)


RIGHT = {
    "split_column": "The ferry leaves at nine.¶The bus waits for the train.¶",
    "marked_bad": exchanges(("2+2?", 4), ("5+5?", 10)),
    "lettered_choices": exchanges(("Which is a metal?\n\nA. Oak\nB. Tin\nC. Wool", "B")),
    "foreign_markers": exchanges(*((f"What is {n} times {n}?", f"It is {n * n}.") for n in (3, 4, 5))),
    "inst_markers": exchanges(*((f"What is {n} plus one?", f"It is {n + 1}.") for n in (3, 4, 5))),
    "turn_per_line": exchanges(
        ("Where is platform two?", "Over the footbridge."), ("Is there a lift?", "Yes, beside the stairs.")
    ),
    "src_tgt": exchanges(("Where is the well?", "Behind the barn."), ("Is it deep?", "About ten metres.")),
    "output_object": exchanges(
        *(
            (
                f"Give the town and the day.\n\nWe reach {town} on Friday.",
                f'{{"town": "{town}", "day": "Friday"}}',
            )
            for town in ("Sligo", "Ennis")
        )
    ),
    "empty_text": exchanges(
        ("Which key opens the shed?", "The brass one."), ("Where is the ladder?", "In the shed.")
    ),
}


@pytest.mark.parametrize("case", RIGHT)
def test_a_recipe_that_only_names_the_file_and_init_agree(project, build, init, case):
    assert build(case) == RIGHT[case]
    shutil.rmtree(project.out)
    init("s.jsonl")
    validation = "The tram stops at the market.¶" * (case == "split_column")
    assert decoded(project, "s") == RIGHT[case] + validation


def test_the_recipe_can_name_what_is_left_out(build):
    assert build("split_column", split="test") == "The bridge is shut on Sundays.¶"
    assert build("split_column", split="all").count("¶") == 4
    assert build("split_column", {"where": {"split": ["train", "test"]}}).count("¶") == 3
    where = {"is_correct": {}, "reward": {}}
    assert replies(build("marked_bad", {"where": where})) == ["4", "7", "9", "10"]


def test_a_named_test_file_keeps_its_rows(built):
    assert built("test.jsonl", '{"text": "a", "split": "test"}') == ["a"]


@pytest.mark.parametrize("arguments", [["rows.jsonl"], ["data"], ["data/train.jsonl", "data/valid.jsonl"]])
def test_init_takes_the_validation_split(project, init, arguments):
    sides = {split: texts(count, split) for split, count in (("train", 5), ("valid", 3), ("test", 2))}
    project.jsonl("rows.jsonl", [{"text": text, "split": split} for split in sides for text in sides[split]])
    for split, own in sides.items():
        project.jsonl(f"data/{split}.jsonl", own)
    recipe = init(*arguments)
    ((name, lane),) = recipe["lanes"].items()
    assert recipe["sources"][lane["validation"]]["split"] == "validation"
    assert project.documents(name) == sides["train"] + sides["valid"]
    shards = project.outcome.index.sets["train"].shards
    held = sum(counts.tokens for shard in shards if shard.split == "validation" for counts in shard.counts)
    assert held == sum(len(text) + 1 for text in sides["valid"])


@pytest.mark.parametrize(
    ("mark", "is_trained"),
    [
        ({"label": "rejected"}, False),
        ({"Is Safe": "no"}, False),
        ({"meta": {"passed": 0}}, False),
        ({"feedback": "thumbs_down"}, False),
        ({"stopReason": "MAX_TOKENS"}, False),
        ({"extra_info": {"split": "test"}}, False),
        ({"reward": 0.7, "score": 0, "rating": 1, "finish_reason": "eos"}, True),
        ({"prompt_is_safe": False, "num_correct": 0, "label": "geography", "split": "easy"}, True),
        ({"completion": "False", "label": False}, True),
    ],
)
def test_only_a_plain_verdict_leaves_a_record_out(build, mark, is_trained):
    assert len(replies(build([PAIR, PAIR | mark]))) == 1 + is_trained


TOOLS = {"messages": [user("Q"), reply("A")], "tools": [{"name": "f"}]}
STORY = "The ferry is cancelled on Friday."
# The records, the line that the message offers, and where in the recipe it goes.
QUESTIONS = {
    "label": ([PAIR | {"label": 1}, PAIR | {"completion": "B", "label": 0}], "where: {label: 1}", "lane"),
    "score": (
        [PAIR | {"reward": 0.9}, PAIR | {"completion": "B", "reward": 0.2}],
        "where: {reward: {min: 0.5}}",
        "lane",
    ),
    "code": ([PAIR | {"code": "f(1)"}], "columns: {context: [code]}", "source"),
    "unknown": ([PAIR | {"Brief": STORY}], "ignore: [Brief]", "source"),
    "documents": (
        [{"messages": [user("Q"), reply("A")], "documents": [{"text": STORY}]}],
        "columns: {context: [documents]}",
        "source",
    ),
    "weight": ([[user("Q"), reply("A", weight=0.5)]], "ignore: [weight]", "source"),
    "name": ([{"user": "bo_1", "input": "Q", "output": "A"}], "columns: {prompt: input}", "source"),
    "reply": ([{"text": "Q", "response": "A"}], "columns: {prompt: text, response: response}", "source"),
    "count": (
        [{"question": "Q", "choices": ["x", "y"], "answer": 1}],
        "columns: {first_choice: 0}",
        "source",
    ),
}


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_stop_offers_a_line_that_answers_it(project, build, question):
    records, line, place = QUESTIONS[question]
    with pytest.raises(ShardmillError, match=re.escape(f"`{line}`")):
        build(records)
    assert not project.out.exists()
    keys = yaml.safe_load(line)
    text = build(records, keys) if place == "lane" else build(records, **keys)
    assert replies(text) == ["1" if question == "count" else "A"]
    assert all(word in text for word in ("f(1)", STORY) if "context" in line and word in str(records))


def test_init_asks_about_a_label_and_takes_the_answer(project, init):
    project.jsonl("s.jsonl", QUESTIONS["label"][0])
    with pytest.raises(ShardmillError, match=r"(?s)--where label=1.*--ignore label"):
        init("s.jsonl")
    init("s.jsonl", "--where", "label=1")
    assert replies(decoded(project, "s")) == ["A"]


def test_a_question_that_comes_later_leaves_the_release(project, build):
    build([PAIR])
    before = snapshot(project.out)
    with pytest.raises(ShardmillError, match="`label` may mark"):
        build([PAIR] * 300 + [PAIR | {"label": 0}], piece_bytes=1000)
    assert snapshot(project.out) == before


def test_calls_that_the_template_cannot_write_stop_on_unsupported(project, build):
    byte_tokenizer(project.folder / "tokenizer")
    records = [[user("Q"), reply("", tool_calls=[call("f")])], [user("Q"), reply("A")]]
    with pytest.raises(
        ShardmillError, match=r"(?s)tool calls \(1 record\).*unsupported: inline.*unsupported: drop"
    ):
        build(records)
    assert replies(build(records, {"unsupported": "drop"})) == ["A"]
    assert len(replies(build(records, {"unsupported": "inline"}))) == 2


@pytest.mark.parametrize("spelling", ["licence", "rights"])
def test_a_file_without_a_column_of_where_is_named(project, spelling):
    project.jsonl("data/a.jsonl", [{"text": "a", "license": "open"}, {"text": "b"}])
    project.jsonl("data/b.jsonl", [{"text": "c", spelling: "closed"}])
    condition = {"none_of": ["closed"]}
    project.recipe({"s": "data"}, lanes={"s": {"where": {"license": condition}}})
    with pytest.raises(ShardmillError, match=r"b\.jsonl has no column `license`"):
        project.build()
    project.recipe({"s": "data"}, lanes={"s": {"where": {"license": condition | {"missing": "drop"}}}})
    project.build()
    assert project.documents("s") == ["a"]


def test_a_rare_column_of_where_stops_nothing(built):
    data = '{"text": "a", "lang": "en"}\n{"text": 5}\n{"text": "b"}\n{'
    assert built("a.jsonl", data, {"where": {"lang": {"none_of": ["de"]}}}, max_broken=0.5) == ["a", "b"]


def test_turns_are_gathered_from_anywhere_in_a_file(build):
    rng = random.Random(0)
    talks = [[(f"q{n}.{at}", f"a{n}.{at}") for at in range(rng.randint(1, 7))] for n in range(30)]
    rows = [
        {"chat_id": n, "turn": 2 * at + side, "role": ("user", "assistant")[side], "content": pair[side]}
        for n, talk in enumerate(talks)
        for at, pair in enumerate(talk)
        for side in (0, 1)
    ]
    rng.shuffle(rows)
    order = dict.fromkeys(row["chat_id"] for row in rows)
    assert build(rows, piece_bytes=256) == "".join(exchanges(*talks[n]) for n in order)


@pytest.mark.parametrize(
    "rows",
    [
        [
            {"session_id": 1, "turn": n, "question": q, "answer": a}
            for n, q, a in ((2, "R", "B"), (1, "Q", "A"))
        ],
        [
            {"Chat ID": 1, "Author Type": who, "Body": x}
            for who, x in zip(["user", "bot"] * 2, "QARB", strict=True)
        ],
        [[user("<s>[INST] Q [/INST]"), reply("A</s>"), user("[INST] R [/INST]"), reply("B</s>")]],
    ],
)
def test_other_forms_of_one_conversation(project, build, rows):
    assert build(rows) == exchanges("QA", "RB")
    assert project.build().index.sets["main"].lanes["s"].account.documents == 1


def test_a_conversation_that_may_lack_a_turn_stops(project):
    project.jsonl("data/a.jsonl", [{"chat_id": 1, **user("Q")}, {"chat_id": 1, **reply("A")}])
    project.jsonl("data/b.jsonl", [{"chat_id": 1, **user("Q2")}, {"chat_id": 1, **reply("A2")}])
    project.recipe({"s": "data"})
    with pytest.raises(ShardmillError, match="both have turns of the `chat_id` '1'"):
        project.build()
    (project.folder / "data/b.jsonl").write_text(
        json.dumps({"chat_id": 2, **user("Q")}) + '\n{"chat_id": 2, "ro'
    )
    with pytest.raises(ShardmillError, match="record 2 is broken"):
        project.build()


@pytest.mark.parametrize(
    "text",
    [
        "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] A </s><s>[INST] Q2 [/INST] A2 </s>",
        "<|system|>\nS</s>\n<|user|>\nQ</s>\n<|assistant|>\nA</s>\n<|user|>\nQ2</s>\n<|assistant|>\nA2</s>\n",
        "<｜begin▁of▁sentence｜>S<｜User｜>Q<｜Assistant｜>A<｜end▁of▁sentence｜><｜User｜>Q2<｜Assistant｜>A2",
    ],
)
def test_another_models_markers_become_turns(build, text):
    assert build([text]) == "[system]S" + exchanges(("Q", "A"), ("Q2", "A2"))


def test_markers_stop_a_lane_with_no_template_and_a_mention_does_not(project, build):
    byte_tokenizer(project.folder / "tokenizer", template=None)
    with pytest.raises(ShardmillError, match="markers of Llama 2 or Mistral"):
        build("inst_markers")
    assert build(["Wrap it in [INST] and [/INST]."]) == "Wrap it in [INST] and [/INST].¶"


@pytest.mark.parametrize(("answers", "shown"), [((0, 1), "0. x\n1. y"), ((1, 2), "1. x\n2. y")])
def test_choices_are_numbered_as_the_answers_count(build, answers, shown):
    records = [{"question": "Q", "choices": ["x", "y"], "answer": answer} for answer in answers]
    assert build(records) == exchanges(*((f"Q\n\n{shown}", answer) for answer in answers))


def test_tools_that_the_system_prompt_lists_are_written_once(build):
    listed = json.dumps(TOOLS["tools"])
    assert build(
        [TOOLS | {"messages": [system(listed), *TOOLS["messages"]]}]
    ) == f"[system]{listed}" + exchanges("QA")


def test_choices_with_no_question_are_left_out(build):
    records = [{"question": question, "choices": ["x", "y"], "answer": "B"} for question in ("", "Q")]
    assert build(records) == exchanges(("Q\n\nA. x\nB. y", "B"))


def test_turns_after_a_row_that_is_none_are_not_taken_as_texts(build):
    with pytest.raises(ShardmillError, match="turns_by: chat_id"):
        build([{"content": "(text)"}, {"chat_id": 1, **user("Q")}, {"chat_id": 1, **reply("A")}])


def test_a_column_that_the_template_reads_reaches_it(project, build):
    grounded = "{% for d in documents or [] %}<|im_start|>system\n{{ d.text }}<|im_end|>\n{% endfor %}"
    byte_tokenizer(project.folder / "tokenizer", CONTROLS, grounded + TEMPLATE)
    assert build(QUESTIONS["documents"][0]) == f"[system]{STORY}" + exchanges("QA")


def test_chatgpts_export_trains_the_branch_that_was_shown(build):
    def node(parent, role, text):
        return {
            "parent": parent,
            "message": {"author": {"role": role}, "content": {"content_type": "text", "parts": [text]}},
        }

    tree = {"a": node(None, "system", ""), "b": node("a", "user", "Q")}
    tree |= {"c": node("b", "assistant", "A"), "d": node("b", "assistant", "B")}
    assert build([{"mapping": tree, "current_node": "c"}]) == exchanges("QA")


def test_a_note_quotes_no_key_that_may_be_data(project, build):
    build([{"text": "T", "id": n, f"ann{n}@example.org": 1, f"bo{n}": 1} for n in range(3)])
    (note,) = project.build().index.notes
    assert note.text == "Source `s`: not used: `id` (3 records), 6 rare keys."


def test_init_drops_copies(project, init):
    assert init(project.jsonl("s.jsonl", ["a", "b", "a"]))["lanes"]["s"]["dedup"] == "exact"
    assert project.documents("s") == ["a", "b"]


def test_init_shows_broken_lines_and_stops(project, init):
    (project.folder / "s.jsonl").write_text('{"text": "a"}\n' * 7 + '{"text": \n' * 3)
    with pytest.raises(
        ShardmillError, match=r"(?s)3 of the 10 .*--max-broken.*s\.jsonl, line 8: invalid json"
    ):
        init("s.jsonl")
    assert init("s.jsonl", "--max-broken", "0.4")["sources"]["s"]["max_broken"] == 0.4
