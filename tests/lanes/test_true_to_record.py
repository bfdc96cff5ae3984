"""Records as people have them, through `init` and `build`. The files in cases/ are model-written."""

import contextlib
import json
import random
import re
import shutil
from pathlib import Path

import dagster as dg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.dagster import definitions
from tests.lanes.cases.shown import CONTROLS, TEMPLATE, decoded, notes_of
from tests.support import OUTSIDE, byte_tokenizer, needs_outside_data
from tests.tokenizing.chat.talk import reply, user

CASES = Path(__file__).with_name("cases")
TIDE = '<tool_call>{"name": "tide", "arguments": {"port": "Cork"}}</tool_call>'
PAIR = [user("Q"), reply("A")]


@pytest.fixture(autouse=True)
def _tokenizer(project):
    byte_tokenizer(project.folder / "tokenizer", CONTROLS, TEMPLATE)


def build(project, records, lane=None, **keys):
    """`records` is a case's name, or a list."""
    if isinstance(records, str):
        path = next(CASES.glob(f"{records}.*"))
        name = Path(shutil.copy(path, project.folder)).name
    else:
        name = project.jsonl("s.jsonl", records)
    project.recipe({"s": {"path": name, **keys}}, lanes={"s": lane or {}})
    outcome = project.build()
    return decoded(project, "s"), notes_of(outcome), outcome.index.sets["main"].lanes["s"].account


@pytest.fixture
def init(project, shardmill):
    def run(case, *flags):
        path = Path(shutil.copy(next(CASES.glob(f"{case}.*")), project.folder))
        arguments = ["--tokenizer", "tokenizer", "--name", "demo", "--layout", "flat", *flags]
        shown = shardmill("init", path.name, *arguments)
        project.path = project.folder / "recipes/demo.yaml"
        notes = notes_of(project.build())
        assert all(text in shown for text in notes.values())
        return decoded(project, case), notes

    return run


def ids(text):
    return text.replace("<", "‹").replace(">", "›")


CALLED = f"[user]Tide?[assistant]«{ids(TIDE)}»"
ANSWERED = "[tool]6pm[assistant]«At 6.»"
FOUR = "[user]2+2?[assistant]«4»"
CHECKED = "[user]2+2?[assistant]5[user]Check.[assistant]«4»"
UNTRAINED_CALL = (
    f"[user]Tide?[assistant]{ids(TIDE).replace('Cork', 'X')}[tool]bad port[assistant]«Which port?»"
)
WHO = '[user]Who?[assistant]«‹tool_call›{"name": "whoami", "arguments": {}}‹/tool_call›»'
XLAM_TOOLS = (
    '[{"type": "function", "function": {"name": "tide", "description": "Gives the tide times of a port", '
)


@pytest.mark.parametrize(
    ("case", "text", "note"),
    [
        ("turn_flags", CHECKED, None),
        ("call_weight", UNTRAINED_CALL, None),
        ("kto", FOUR, "1 record with `label: false`"),
        ("dpo", "[user]Hi[assistant]Hello" + FOUR, "`rejected` (1 record)"),
        ("dpo_flat", FOUR, "`rejected` (1 record)"),
        ("hh", FOUR, "`rejected` (1 record)"),
        ("chosen_turns", FOUR, "`rejected` (1 record)"),
        ("instruction_question", "[user]Answer briefly.\n\nCapital of Peru?[assistant]«Lima»", None),
        (
            "passage_question",
            "[user]The key is under the mat.\n\nWhere is the key?[assistant]«Under the mat»",
            None,
        ),
        ("messages_plus_response", "[user]Hi[assistant]«Hello»" + FOUR, None),
        ("prompt_history", CHECKED, None),
        ("call_input_key", CALLED, None),
        ("double_args", CALLED, None),
        ("call_part", CALLED.replace("«", "«‹think›Look.‹/think›"), None),
        ("anthropic", CALLED + ANSWERED, None),
        ("responses", "[user]Tide?[assistant]«At 6.»", None),
        ("gemini", "[system]Be brief." + FOUR, None),
        ("xlam", f'[system]{XLAM_TOOLS}"parameters": {{}}}}}}]' + CALLED.replace('"port": "Cork"', ""), None),
        ("function_calls_key", CALLED.replace("«", "«Looking.") + ANSWERED, None),
        ("dolci", CALLED + ANSWERED, None),
        ("odd_column", "[user]Move my flight.[assistant]«To which day?»", "`info` (1 record)"),
        ("numpy_cell", FOUR, None),
        ("typed_result", WHO + '[tool][{"type": "profile", "name": "Al"}][assistant]«Al.»', None),
        ("row_kwargs", "[user]/no_think 2+2?[assistant]«4»", None),
        ("text_beside_messages", FOUR, "`text` (1 record)"),
        ("templated_text", FOUR, None),
    ],
    ids=lambda value: value if str(value).isidentifier() else "",
)
def test_a_case_trains_the_right_text(init, case, text, note):
    built, notes = init(case)
    assert built == text
    assert any(note in each for each in notes.values()) if note else set(notes) <= {"unread"}


def test_a_templated_prompt_trains_its_completion(init):
    built, notes = init("templated_prompt")
    assert (built.replace("§»", "»"), notes) == (FOUR, {})


def test_a_pair_for_a_base_model(project, init):
    byte_tokenizer(project.folder / "tokenizer", template=None)
    assert init("pair_base_model") == ("2+2=« 4¶»", {})


def test_init_allows_the_tags_that_replies_use(init):
    assert '«‹tool_call›\n{"name": "tide", "arguments": {}}\n‹/tool_call›»' in init("hermes_tags")[0]


def test_a_tree_is_refused_by_its_column(init):
    with pytest.raises(ShardmillError, match="`prompt` holds a tree of turns"):
        init("oasst_tree")


@pytest.mark.parametrize("case", ["templated_text", "templated_prompt"])
def test_the_templates_own_markers_are_turns_without_templated(project, case):
    assert build(project, case)[:2] == (FOUR, {})


def test_blocks_between_control_tokens_stop_and_a_mention_is_counted(project):
    with pytest.raises(ShardmillError, match="allow_tokens"):
        build(project, "hermes_tags")
    assert "«<tool_call>" in build(project, "hermes_tags", ignore="control_tokens")[0]
    _, notes, account = build(project, [[user("Q"), reply("It ends at <|im_end|>, always.")]])
    assert account.flagged == {"spells_control_tokens": 1}
    assert "1 record" in notes["spells_control_tokens"]


def test_a_conversation_comes_before_the_text_beside_it(project):
    assert build(project, "text_beside_messages")[0] == FOUR
    assert "«" not in build(project, "text_beside_messages", {"kind": "text"})[0]


def test_a_mapped_response_is_the_last_reply(project):
    columns = {"messages": "messages", "response": "response"}
    assert build(project, "messages_plus_response", columns=columns)[0].endswith(FOUR)


def test_a_mentioned_tag_starts_no_reasoning(project):
    assert (
        "«Look for <think> and split there.»" in build(project, "think_mentioned", {"reasoning": "strip"})[0]
    )


def test_a_false_label_is_dropped_unless_where_judges_it(project):
    assert build(project, "kto")[2].dropped == {"label_false": 1}
    assert build(project, "kto", {"where": {"label": False}})[:2] == (FOUR.replace("4", "5"), {})


@pytest.mark.parametrize(
    "extra",
    [
        {"id": 7, "url": "https://example.org/a", "date": "Mon, 12 Jan 2026 10:00 GMT"},
        {"source": "Daily Harbour News", "license": "CC BY-SA 4.0", "tags": ["sea", "small boats"]},
        {"meta": {"set": "Wikipedia (en)", "score": 0.5}, "vector": [0.1, 0.2], "question_id": "q1"},
        {"meta": '{"timestamp": "2020-01-01 10:00", "language": "en", "a": "b", "c": "d", "e": "f"}'},
        {"title": "How the lamp gets lit, and why.", "explanation": "A lamp gets lit.", "country_code": "IE"},
    ],
)
@pytest.mark.parametrize("record", [{"text": "The lamp is lit."}, {"prompt": "Who?", "response": "Al"}])
def test_metadata_is_listed_and_stops_nothing(project, record, extra):
    (note,) = build(project, [{**record, "blank": "", **extra}] * 3)[1].values()
    assert all(f"`{key}` (3 records)" in note for key in extra)
    assert "blank" not in note


def test_every_front_lists_what_is_unused(project, shardmill):
    project.recipe({"s": project.jsonl("s.jsonl", [{"text": "T", "summary": "A lamp gets lit.", "id": 1}])})
    shown = [shardmill("build", project.path), shardmill("inspect", project.out)]
    shardmill("inspect", project.out, "--html", "page.html")
    shown += [(project.out / "README.md").read_text(), (project.folder / "page.html").read_text()]
    assets = definitions(project.path, workspace=project.folder).resolve_implicit_global_asset_job_def()
    result = assets.execute_in_process(asset_selection=[dg.AssetKey("demo_main")])
    shown.append(str([each.metadata for each in result.asset_materializations_for_node("demo_main")]))
    for text in shown:
        words = re.sub(r"[`\\]|</?code>", "", text)
        assert "not used: id (1 record), summary (1 record)" in words


def test_ignore_takes_names_parents_and_patterns_and_tokenizes_nothing(project):
    turns = [user("Q") | {"mood": 1, "id": "t1"}, reply("A", name="Al", weight=0.5)]
    records = [{"messages": turns, "Old_context": "Some words are here."}]
    with pytest.raises(ShardmillError, match=r"messages\.weight"):
        build(project, records)
    project.recipe({"s": {"path": "s.jsonl", "ignore": ["*_context", "messages"]}})
    outcome = project.build()
    assert outcome.tokenized == 0
    unused = ("messages.mood", "messages.name", "messages.weight", "Old_context")
    assert all(f"`{key}` (1 record)" in notes_of(outcome)["unread"] for key in unused)


def test_a_column_that_where_reads_is_used(project):
    records = [
        {"page": {"text": "T", "verdict": "It is fine.", "notes": "It is short."}, "why": "Just as it is."}
    ]
    where = {"page.verdict": "It is fine.", "WHY": "Just as it is."}
    build(project, records, {"where": where}, field="page.text")
    (notice,) = project.build().index.notes
    assert notice.text.startswith("Source `s`: not used: `page.notes` (1 record).")


def test_what_the_template_has_no_use_for_is_unread(project):
    record = {
        "messages": PAIR,
        "chat_template_kwargs": {"enable_thinking": False, "tone": "dry"},
        "tools": [{"name": "f"}],
    }
    assert "`chat_template_kwargs.tone` (1 record)" in build(project, [record])[1]["unread"]
    build(project, [record], {"kind": "text"})
    assert all(f"`{key}" in str(project.build().index.notes) for key in ("tools", "chat_template_kwargs"))


def test_a_text_lane_stops_before_it_trains_flagged_replies(project):
    with pytest.raises(ShardmillError, match="untrained in 8 records"):
        build(project, "turn_flags", {"kind": "text"})
    assert build(project, "turn_flags", {"kind": "text"}, ignore="loss_flags")[2].documents == 8


def test_turns_after_the_last_reply_are_counted(project):
    assert build(project, [{"messages": [*PAIR, user("And?")]}])[2].flagged == {"turns_after_last_reply": 1}


@pytest.mark.parametrize("prompt", ["", None])
def test_a_reply_to_an_empty_turn_is_left_out(project, prompt):
    opener = [{"role": "system", "content": "S"}, user(prompt), reply("A")]
    assert build(project, [[user(prompt), reply("A")], PAIR, opener])[2].dropped == {"empty_prompt": 1}


@pytest.mark.parametrize(
    ("record", "keys", "stops"),
    [
        ({"user": "bo_1", "input": "Q", "output": "A"}, {}, True),
        ({"User": "Ann Lee", "request": "Q", "response": "A"}, {}, True),
        ({"user": 7, "input": "Q", "output": "A"}, {}, True),
        ({"user": "Sum this up please", "input": "Q", "output": "A"}, {}, False),
        ({"user": "Hi", "assistant": "A"}, {}, False),
        ({"user": "bo_1", "input": "Q", "output": "A"}, {"columns": {"prompt": "input"}}, False),
        ({"user": "Translate", "input": "Q", "output": "A"}, {"ignore": ["user"]}, False),
    ],
)
def test_a_name_that_would_be_the_prompt_stops(project, record, keys, stops):
    with pytest.raises(ShardmillError, match="looks like a name") if stops else contextlib.nullcontext():
        assert build(project, [record], **keys)[0].endswith("«A»")


def test_the_nulls_of_a_parquet_file_are_not_unread(project):
    rows = [
        {"messages": [user("Q") | {"mood": "glad"}, reply("A")], "note": "Some words are here."},
        {"messages": PAIR},
    ]
    pq.write_table(pa.Table.from_pylist(rows * 2), project.folder / "s.parquet")
    project.recipe({"s": "s.parquet"})
    assert "`messages.mood` (2 records), `note` (2 records)." in notes_of(project.build())["unread"]


@needs_outside_data
def test_real_files_stop_on_nothing(project):
    paths = [*OUTSIDE.glob("text/*"), *OUTSIDE.glob("chat/*")]
    project.recipe({path.stem: str(path) for path in paths})
    assert not {"marked_bad", "other_split", "cut_off"} & notes_of(project.build()).keys()


CALL = {"name": "f", "arguments": {"a": 1}}
MORE_SHAPES = [
    PAIR,
    {"conversation": [{"system": "S", "input": "Q", "output": "A"}, {"human": "Q", "assistant": "A"}]},
    {"instruction": "Q", "input": "C", "output": [{"type": "text", "text": "A"}], "history": [["Q", "A"]]},
    {"messages": {"messages": PAIR, "tools": [{"name": "f"}]}},
    {
        "messages": [
            user("Q"),
            reply(None, function_call=CALL),
            {"role": "function", "content": {"r": 1}},
            reply("A"),
        ]
    },
    {
        "contents": [
            {"role": "user", "parts": [{"text": "Q"}]},
            {
                "role": "model",
                "parts": [{"text": "R", "thought": True}, {"functionCall": {"name": "f", "args": {"a": 1}}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"r": 1}}}]},
            {"role": "model", "parts": [{"text": "A"}]},
        ],
        "tools": [{"functionDeclarations": [{"name": "f"}]}],
    },
    {
        "input": [
            user("Q"),
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": "R"},
        ],
        "output": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]}, reply("A")],
    },
    {
        "messages": [
            user("Q"),
            reply([{"type": "thinking", "thinking": "R"}, {"type": "redacted_thinking"}, "A"]),
        ]
    },
]


def mappings_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from mappings_in(inner)


def marked_copies(record, rng):
    """One for each mapping in the record, which gains an unknown key. Some cells are then written as JSON."""
    for at in range(len(list(mappings_in(record)))):
        copy, key = json.loads(json.dumps(record)), "zz" + "".join(rng.choices("abcdefghij", k=8))
        mark = f"Marked words {key.upper()} here"
        list(mappings_in(copy))[at][key] = rng.choice([mark, [mark], {"inner": mark}, [{"inner": [mark]}]])
        if isinstance(copy, dict) and "messages" in copy and rng.random() < 0.3:
            copy["messages"] = json.dumps(copy["messages"])
        yield copy, key


@pytest.mark.parametrize("kind", ["chat", "text", "plain"])
def test_every_unknown_key_is_in_the_shards_or_is_reported(project, monkeypatch, kind):
    # A note would only count such rare keys.
    monkeypatch.setattr(
        "shardmill.lanes.account.describe_unread", lambda counts, *_: f"`{'` `'.join(counts)}`"
    )
    skipped = ("oasst_tree", "odd_column", "templated_text", "turn_flags", "choices")
    skipped += ("inst_markers", "split_column", "turn_per_line")
    files = [path for path in sorted(CASES.glob("*.jsonl")) if path.stem not in skipped]
    records = [json.loads(path.read_text().splitlines()[0]) for path in files] + MORE_SHAPES
    if kind == "plain":
        records = [{"Page": {"text": "T", "meta": {"id": 1}}, "links": [{"url": "u"}]}]
    rng = random.Random(kind)
    copies, keys = zip(*(each for record in records for each in marked_copies(record, rng)), strict=True)
    source = {"field": "page.text"} if kind == "plain" else {}
    text, notes, account = build(
        project, copies, {"kind": kind.replace("plain", "text")}, ignore="*", **source
    )
    assert account.documents == len(copies) >= (4 if kind == "plain" else 140)
    for copy, key in zip(copies, keys, strict=True):
        # An unread column is reported as a whole, by its own name.
        column = (
            next((name for name in copy if key in str(copy[name])), key) if isinstance(copy, dict) else key
        )
        whole = [column, "Page.meta", "messages.tools"][: 1 + 2 * (kind != "chat")]
        names = [f"{key}`", *(f"`{name}`" for name in whole if name.partition(".")[0] == column)]
        assert key.upper() in text or any(name in notes["unread"] for name in names), copy
