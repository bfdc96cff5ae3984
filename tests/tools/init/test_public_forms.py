"""Model-written records in the forms of public datasets and vendors' logs, through `init` and `build`."""

import csv
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.base.errors import ShardmillError
from tests.lanes.cases.shown import CONTROLS, TEMPLATE, decoded, notes_of
from tests.support import byte_tokenizer
from tests.tokenizing.chat.talk import reply, user

Q, A, B, S = "When is high tide?", "It is at six.", "I have no idea.", "Be kind to all."
PAGE = "The harbour is tidal, and the water peaks twice in a day."
PAIR, KIND = f"[user]{Q}[assistant]«{A}»", f"[system]{S}"
THOUGHT = PAIR.replace("«", "«‹think›Moon.‹/think›")
ROUND = PAIR.replace(
    "«", '«‹tool_call›{"name": "tide", "arguments": {"at": 1}}‹/tool_call›»[tool]6[assistant]«'
)
CALL = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": '{"at": 1}'}}
SHAREGPT = [{"from": "human", "value": Q, "weight": 0.0}, {"from": "gpt", "value": A, "weight": 1.0}]
HH = f"\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: {Q}\n\nAssistant:"


def choices(finish="stop"):
    return [{"index": 0, "message": reply(A, refusal=None), "finish_reason": finish}]


def gemini(role, text):
    return {"role": role, "parts": [{"text": text}]}


# The record, what it trains, and a key that is listed as unused.
BUILT = {
    "open_orca": ({"id": "n.1", "system_prompt": S, "question": Q, "response": A}, KIND + PAIR, ""),
    "open_hermes": ({"conversations": SHAREGPT, "skip_prompt_formatting": False, "title": None}, PAIR, ""),
    "ultrachat": ({"prompt": Q, "prompt_id": "ab", "messages": [user(Q), reply(A)]}, PAIR, ""),
    "ultrafeedback": (
        {"prompt": Q, "chosen": [user(Q), reply(A)], "rejected": [user(Q), reply(B)], "score_chosen": 8.5},
        PAIR,
        "rejected",
    ),
    "rm_static": ({"prompt": HH, "response": f" {A}"}, "[user]Hi[assistant]Hello" + PAIR, ""),
    "coig": ({"instruction": Q, "input": "", "output": A, "answer_from": "human"}, PAIR, ""),
    "harmony": (
        {"messages": [user(Q), reply("Moon.", channel="analysis"), reply(A, channel="final")]},
        THOUGHT,
        "",
    ),
    "glaive": (
        {
            "chat": f"USER: {Q}\n\n\nASSISTANT: Wait. <|endoftext|>\n\n\nFUNCTION RESPONSE: 6\n\n\nASSISTANT: {A}"
        },
        f"[user]{Q}[assistant]«Wait.»[tool]6[assistant]«{A}»",
        "",
    ),
    "speaker_and_text": ({"messages": [["user", Q], ["assistant", A]]}, PAIR, ""),
    "a_list_for_each_key": ({"messages": {"role": ["user", "assistant"], "content": [Q, A]}}, PAIR, ""),
    "refusal": ({"messages": [user(Q), reply(None, refusal=A)]}, PAIR, ""),
    "openai_log": (
        {"request": {"model": "m", "messages": [user(Q)]}, "response": {"id": "r", "choices": choices()}},
        PAIR,
        "",
    ),
    "merged_log": ({"messages": [user(Q)], "choices": choices()}, PAIR, ""),
    "reply_after_a_result": (
        {
            "messages": [user(Q), reply("", tool_calls=[CALL]), {"role": "tool", "content": "6"}],
            "response": A,
        },
        ROUND,
        "",
    ),
    "anthropic_log": (
        {
            "request": {
                "system": [{"type": "text", "text": S, "cache_control": {"type": "ephemeral"}}],
                "messages": [user(Q)],
            },
            "response": reply(
                [{"type": "thinking", "thinking": "Moon.", "signature": "ab"}, {"type": "text", "text": A}],
                model="m",
                stop_reason="end_turn",
                usage={"input_tokens": 3},
            ),
        },
        KIND + THOUGHT,
        "",
    ),
    "gemini_log": (
        {
            "request": {"contents": [gemini("user", Q)]},
            "response": {"candidates": [{"content": gemini("model", A), "finishReason": "STOP"}]},
        },
        PAIR,
        "",
    ),
    "bedrock": (
        {
            "system": [{"text": S}],
            "messages": [
                user([{"text": Q}]),
                reply([{"reasoningContent": {"reasoningText": {"text": "Moon."}}}, {"text": A}]),
            ],
        },
        KIND + THOUGHT,
        "",
    ),
    "cohere": ({"messages": [{"role": "User", "content": Q}, {"role": "Chatbot", "content": A}]}, PAIR, ""),
    "claude_export": (
        {"chat_messages": [{"sender": "human", "text": Q, "content": Q}, {"sender": "assistant", "text": A}]},
        PAIR,
        "",
    ),
    "langgraph": (
        {
            "messages": [
                {"type": "human", "content": Q, "id": "1"},
                {"type": "ai", "content": "", "tool_calls": [{"name": "tide", "args": {"at": 1}, "id": "c"}]},
                {"type": "tool", "content": "6", "tool_call_id": "c", "status": "success"},
                {"type": "ai", "content": A, "response_metadata": {"model_name": "m"}},
            ]
        },
        ROUND,
        "",
    ),
    "langchain": (
        {
            "messages": [
                {"type": who, "data": {"type": who, "content": x}} for who, x in (("human", Q), ("ai", A))
            ]
        },
        PAIR,
        "",
    ),
    "wild_chat": (
        {"conversation": [user(Q) | {"hashed_ip": "ab", "turn_identifier": 1}, reply(A)]},
        PAIR,
        "",
    ),
    "label_as_an_answer": ({"prompt": Q, "completion": A, "label": "no"}, PAIR, ""),
    "reward": ({"messages": [user(Q), reply(A)], "reward": 0.7, "split": "train"}, PAIR, ""),
    "speakers_in_history": (
        {"history": [["user", "Hi"], ["assistant", "Hello"]], "query": Q, "response": A},
        "[user]Hi[assistant]«Hello»" + PAIR,
        "",
    ),
    "a_chosen_dialogue": (
        {"prompt": Q, "chosen": "User: Hi\nAssistant: Hello", "rejected": B},
        PAIR.replace(A, "User: Hi\nAssistant: Hello"),
        "rejected",
    ),
    "chosen_json": ({"prompt": Q, "chosen": '[["Cork", "6"]]'}, PAIR.replace(A, '[["Cork", "6"]]'), ""),
    "aya": ({"inputs": Q, "targets": A, "language": "English"}, PAIR, "language"),
    "counsel_chat": ({"Context": Q, "Response": A}, PAIR, ""),
    "a_users_handle": ({"user": "bo_1", "input": Q, "output": A}, PAIR, "user"),
    "medical_o1": ({"Question": Q, "Complex_CoT": "Moon.", "Response": A}, THOUGHT, ""),
    "med_qa": (
        {"question": Q, "options": {"A": "six", "B": "ten"}, "answer": A},
        PAIR.replace(Q, f"{Q}\n\nA. six\nB. ten"),
        "",
    ),
    "numbers_to_choose": (
        {"question": Q, "option1": 10, "option2": 6, "answer": A},
        PAIR.replace(Q, f"{Q}\n\n1. 10\n2. 6"),
        "",
    ),
    "p3": (
        {"inputs": [5, 7], "inputs_pretokenized": Q, "targets": [3, 1], "targets_pretokenized": A},
        PAIR,
        "inputs",
    ),
    "also_as_markdown": (
        {
            "content": PAGE,
            "content_markdown": PAGE.replace("harbour", "[**harbour**](https://example.org/a/b)"),
        },
        PAGE + "¶",
        "content_markdown",
    ),
    "dclm": ({"text": PAGE, "metadata": {"Content-Length": "12", "WARC-Type": "response"}}, PAGE + "¶", ""),
    "arxiv": ({"authors": "A. Ash, B. Birch and C. Cedar", "abstract": PAGE}, PAGE + "¶", ""),
}


@pytest.fixture
def init(project, shardmill):
    byte_tokenizer(project.folder / "tokenizer", CONTROLS, TEMPLATE)

    def run(record, suffix="jsonl", *flags):
        name = f"s.{suffix}"
        if suffix == "jsonl":
            project.jsonl(name, [record])
        elif suffix == "parquet":  # it fills each struct with the others' keys, as nulls
            pq.write_table(pa.Table.from_pylist([record]), name)
        else:
            cells = [json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in record.values()]
            with open(name, "w", newline="") as file:
                csv.writer(file).writerows([record, cells])
        shardmill("init", name, "--tokenizer", "tokenizer", "--name", "demo", "--layout", "flat", *flags)
        project.path = project.folder / "recipes/demo.yaml"
        notes = notes_of(project.build())
        return decoded(project, "s"), " ".join(notes.values())

    return run


def is_nested(record):
    return any(isinstance(cell, list | dict) for cell in record.values())


# Parquet changes only what is nested.
@pytest.mark.parametrize(
    ("form", "suffix"),
    [
        (form, suffix)
        for form, (record, *_) in BUILT.items()
        for suffix in ("jsonl", "csv", *["parquet"] * is_nested(record))
    ],
)
def test_a_form_trains_the_same_text_from_any_file(init, form, suffix):
    record, text, unread = BUILT[form]
    built, notes = init(record, suffix)
    assert built == text
    assert not unread or f"`{unread}` (1 record)" in notes


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": Q, "response": A, "is_safe": False}, "1 marked bad"),
        ({"messages": [user(Q)], "choices": choices("length")}, "1 cut off"),
        ({"problem": Q, "solution": A, "solution_is_valid": "No"}, "1 marked bad"),
        ({"messages": [user(Q), reply(A)], "reward": 0.0}, "1 marked bad"),
        ({"text": PAGE, "split": "test"}, "1 other split"),
        ({"prompt": Q, "completion": A, "label": [True, False]}, "--ignore label"),
        ({"messages": [user(Q), reply(A)], "loss_mask": [0, 0]}, "--ignore loss_mask"),
        ({"content": PAGE[:20], "content_markdown": PAGE}, "--field content_markdown"),
        ({"inputs": [5, 7], "targets": [3, 1]}, "may have token ids"),
        ({"text": Q, "code": "def tide(): return 6"}, "--field prompt=text --field response=code"),
    ],
)
def test_what_may_be_wrong_to_train_is_not_trained(init, record, message, suffix):
    with pytest.raises(ShardmillError, match=message):
        init(record, suffix)


# The record, and the first flags that are offered.
UNSURE = {
    "shp": (
        {"history": Q, "human_ref_A": A, "human_ref_B": B},
        "--field prompt=history --field response=human_ref_A",
    ),
    "helpsteer3": (
        {"context": [user(Q)], "response1": A, "response2": B},
        "--field prompt=context --field response=response1",
    ),
    "truthful_qa": (
        {"Question": Q, "Incorrect Answers": B, "Best_Answer": A},
        "--field prompt=Question --field response=Best_Answer",
    ),
    "step_dpo": (
        {"prompt": Q, "chosen": A, "rejected": B, "answer": "6"},
        "--field prompt=prompt --field response=chosen",
    ),
    "rejected_turns_as_messages": (
        {"messages": [user(Q), reply(B)], "chosen": [user(Q), reply(A)], "rejected": [user(Q), reply(B)]},
        "--field chosen",
    ),
    "spider": (
        {"db_id": "port", "query": A, "question": Q, "query_toks": A.split(), "question_toks": Q.split()},
        "--field prompt=question --field response=query",
    ),
    "samsum": ({"id": "1", "summary": A, "dialogue": Q}, "--field prompt=dialogue --field response=summary"),
    "token_ids": (
        {"inputs": [5, 7], "targets": [3, 1], "raw_input": Q, "raw_target": A},
        "--field prompt=raw_input --field response=raw_target",
    ),
    "soda": ({"narrative": PAGE, "dialogue": [Q, A]}, "--field messages=dialogue"),
    "lima": ({"conversations": [Q, A], "source": "forum"}, "--field messages=conversations"),
    "odd_keys": (
        {"log": [{"who": "user", "said": Q}, {"who": "assistant", "said": A}]},
        "--field messages=log --field role=who --field content=said",
    ),
}


@pytest.mark.parametrize("form", UNSURE)
def test_the_flags_that_are_offered_first_are_right(init, form):
    record, flags = UNSURE[form]
    with pytest.raises(ShardmillError) as caught:
        init(record)
    assert str(caught.value).splitlines()[1].startswith(f"  {flags}   (")
    assert init(record, "jsonl", *flags.split())[0] == PAIR


@pytest.mark.parametrize("form", ["shp", "spider", "samsum", "token_ids", "soda"])
def test_a_recipe_that_only_names_the_file_gets_the_same_offer(project, form):
    record, flags = UNSURE[form]
    project.recipe({"s": project.jsonl("s.jsonl", [record])})
    with pytest.raises(ShardmillError) as caught:
        project.build()
    keys = ", ".join(flag.replace("=", ": ") for flag in flags.split()[1::2])
    assert str(caught.value).splitlines()[1].startswith(f"  `columns: {{{keys}}}`")


@pytest.mark.parametrize(
    ("record", "suffix", "message"),
    [
        ({"text": Q, "role": "prompter", "parent_id": "a"}, "jsonl", "one turn in each record"),
        (
            {"title": Q, "mapping": {"1": {"message": user(Q), "children": []}}},
            "jsonl",
            "`mapping` holds a tree",
        ),
        ({"title": "Tides of the world", "pages": [PAGE]}, "jsonl", "lists of texts in `pages`"),
        ({"translation": {"de": "Um sechs Uhr.", "en": A}}, "csv", "The JSON in `translation`"),
        ({"messages": [user(Q)], "choices": choices() * 2}, "jsonl", "`choices` holds several replies"),
        ({"dialog": [["Amy", Q], ["Bob", A]]}, "jsonl", "'Amy'; map it"),
        ({"question": Q, "answer": [{"text": A}, {"text": B}]}, "jsonl", "`answer` holds several texts"),
        ({"question": Q, "answers": [{"name": "Ann Ash"}]}, "jsonl", "and no conversation"),
        ({"dialog": [["Amy", Q], ["Bob", A], ["Amy", B]]}, "jsonl", "'Amy'; map it"),
        (
            {"instruction": S, "prompt": Q, "response": A},
            "jsonl",
            "--field system=instruction --field prompt=prompt",
        ),
        (
            {"about": PAGE, "chat": [{"message": Q, "is_human": True}, {"message": A, "is_human": False}]},
            "jsonl",
            "--field role=is_human --field content=message",
        ),
    ],
)
def test_what_would_be_junk_is_refused(init, record, suffix, message):
    with pytest.raises(ShardmillError, match=re.escape(message)):
        init(record, suffix)


def test_listed_passages_do_not_run_together(init):
    built, _ = init(
        {"system": [S, "Be brief."], "question": Q, "context": ["One.", "Two.\n", "Three."], "answer": A}
    )
    assert built == f"{KIND}\n\nBe brief." + PAIR.replace(Q, f"{Q}\n\nOne.\n\nTwo.\nThree.")


def test_a_flag_may_name_the_speaker(init):
    record = {"chat": [{"message": Q, "is_human": True}, {"message": A, "is_human": False}]}
    keys = ["messages=chat", "role=is_human", "content=message", "roles.true=user", "roles.false=assistant"]
    assert init(record, "jsonl", *(f"--field={key}" for key in keys)) == (PAIR, "")


def test_speakers_are_mapped_by_flags(init):
    record = {"messages": [{"role": "Amy", "content": Q}, {"role": "Bob", "content": A}]}
    flags = "--field roles.amy=user --field roles.bob=assistant"
    with pytest.raises(ShardmillError, match=flags):
        init(record)
    assert init(record, "jsonl", *flags.split()) == (PAIR, "")


def test_init_knows_the_speakers_of_a_help_desk(init):
    assert init({"messages": [{"role": "Client", "content": Q}, {"role": "agent", "content": A}]}) == (
        PAIR,
        "",
    )


def test_a_field_takes_each_turn_as_a_text(init):
    assert init({"chat_id": 1, "text": Q, "role": "prompter"}, "jsonl", "--field", "text")[0] == Q + "¶"


def test_parquet_adds_no_nulls_to_calls_and_results_in_parts(init):
    def exchange(key):
        return [
            {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {key: 1}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {key: 2}}}]},
        ]

    built, notes = init(
        {"contents": [gemini("user", Q), *exchange("a"), *exchange("b"), gemini("model", A)]}, "parquet"
    )
    assert (re.findall(r'{"[ab]": [^}]*}', built), notes) == (
        ['{"a": 1}', '{"a": 2}', '{"b": 1}', '{"b": 2}'],
        "",
    )
