"""Files as people keep them go through `init` and a build, and train the right text. The samples are model-written."""

import json

import pytest
from typer.testing import CliRunner

from shardmill.base.errors import ShardmillError
from shardmill.cli.app import make_app
from tests.lanes.cases.shown import CONTROLS, TEMPLATE, decoded
from tests.support import byte_tokenizer
from tests.tokenizing.chat.talk import reply, system, user

ASKED, SAID = ["Who keeps the lamp?", "When is it lit?"], ["Ann keeps it.", "It is lit at dusk."]
ROWS = [{"question": asked, "answer": said} for asked, said in zip(ASKED, SAID, strict=True)]
PAIRS = [f"[user]{asked}[assistant]«{said}»" for asked, said in zip(ASKED, SAID, strict=True)]
TURNS = [[user(asked), reply(said)] for asked, said in zip(ASKED, SAID, strict=True)]


@pytest.fixture
def trained(project, shardmill):
    """Takes each file's text, or its JSON value. Returns the lane as text."""
    byte_tokenizer(project.folder / "tokenizer", CONTROLS, TEMPLATE)

    def run(files):
        for name, data in files.items():
            (project.folder / "s" / name).parent.mkdir(parents=True, exist_ok=True)
            (project.folder / "s" / name).write_text(data if isinstance(data, str) else json.dumps(data))
        shardmill("init", "s", "--tokenizer", "tokenizer", "--name", "demo", "--layout", "flat")
        project.path = project.folder / "recipes/demo.yaml"
        project.build()
        return decoded(project, "s")

    return run


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def has_just(text, documents):
    return all(document in text for document in documents) and text.count("«") == "".join(documents).count(
        "«"
    )


@pytest.mark.parametrize(
    "table",
    [
        {"question": dict(enumerate(ASKED)), "answer": dict(enumerate(SAID))},
        {"question": ASKED, "answer": SAID},
        {"columns": ["question", "answer"], "index": [0, 1], "data": [list(row.values()) for row in ROWS]},
        {"version": "1.0", "data": ROWS},
        {"faqs": ROWS},
        {"conversations": [{"id": n, "messages": TURNS[n]} for n in range(2)]},
        {"train": ROWS, "test": [{"question": "Why?", "answer": "For ships."}]},
        {"PM101": ROWS[0], "PM102": ROWS[1]},
    ],
)
def test_a_json_object_that_is_a_table_gives_its_rows(trained, table):
    assert has_just(trained({"a.json": table}), PAIRS)


def test_a_file_of_bare_turns_is_one_conversation(trained):
    assert has_just(trained({"a.json": TURNS[0], "b.jsonl": lines(TURNS[1])}), PAIRS)


@pytest.mark.parametrize("turns", [TURNS[0] * 21, [system("Be brief."), *TURNS[0]] * 2])
def test_bare_turns_of_what_may_be_several_conversations_stop(project, turns):
    project.jsonl("s.jsonl", turns)
    project.recipe({"s": "s.jsonl"})
    with pytest.raises(ShardmillError, match="one turn in each record"):
        project.build()


def test_a_help_desks_turns_are_gathered_by_ticket(trained):
    rows = "".join(f"{n},customer,{ASKED[n]}\n{n},agent,{SAID[n]}\n" for n in range(2))
    assert has_just(trained({"a.csv": "ticket_id,speaker,message\n" + rows}), PAIRS)


def test_a_table_named_txt_is_known_by_its_header(trained):
    text = trained({"a.txt": f"id\tdocument\tlabel\n7\t{SAID[0]}\t0\n8\t{SAID[1]}\t1\n"})
    assert sorted(text.split("¶")) == ["", *SAID]


def test_a_span_is_the_reply_and_its_passage_is_in_the_prompt(trained):
    asked = {"context": "Old Ann keeps it.", "question": ASKED[0]}
    records = [
        asked | {"answers": {"text": ["Ann", "Old Ann"], "answer_start": [4, 0]}},
        asked | {"answers": [{"text": "Old Ann", "answer_start": 0}]},
        asked | {"answers": {"text": [], "answer_start": []}},
    ]
    prompt = f"[user]{ASKED[0]}\n\nOld Ann keeps it.[assistant]"
    assert has_just(trained({"a.jsonl": lines(records)}), [f"{prompt}«Ann»", f"{prompt}«Old Ann»"])


@pytest.mark.parametrize(
    "record",
    [
        lambda asked, said: {"prompt": asked, "response": said, "context": [1, 882, 7]},
        lambda asked, said: {"inputs": {"question": asked}, "outputs": {"answer": said}},
        lambda asked, said: {"inputs": {"messages": [user(asked)]}, "outputs": {"output": said}},
        lambda asked, said: {"Context": asked, "Response": said},
        lambda asked, said: {"user_message": asked, "bot_response": said, "response_time": 2},
        lambda asked, said: {"Input": asked, "Expected Output": said},
        lambda asked, said: {"input": json.dumps([user(asked)]), "output": json.dumps(reply(said))},
        lambda asked, said: {"instruction": asked, "generation": said},
        lambda asked, said: [
            user(asked),
            {"role": "assistant", "parts": [{"type": "step-start"}, {"type": "text", "text": said}]},
        ],
        lambda asked, said: {"message": asked, "output": said},
        lambda asked, said: {"question": asked, "answer": {"aliases": [said.upper()], "value": said}},
        lambda asked, said: [{"prompt": asked, "response": [[said]]}],
        lambda asked, said: {
            "dialogue": [{"speaker": "end-user", "utterance": asked}, {"speaker": "bot", "utterance": said}]
        },
        lambda asked, said: {"soru": asked, "cevap": said},
    ],
)
def test_a_pair_trains_just_its_two_texts(trained, record):
    files = {"train.jsonl": lines(map(record, ASKED, SAID)), "sample_submission.csv": "id,response\n1,x\n"}
    assert has_just(trained(files), PAIRS)


def test_an_agents_log_has_its_turns_under_message(trained):
    log = [{"type": turn["role"], "sessionId": n, "message": turn} for n in (1, 2) for turn in TURNS[n - 1]]
    assert has_just(trained({"a.jsonl": lines(log)}), PAIRS)


def test_squads_own_file_gives_its_questions(trained):
    qas = [
        {"question": ASKED[0], "answers": [{"text": "Ann", "answer_start": 0}]},
        {"question": "Why?", "answers": []},
    ]
    text = trained(
        {"a.json": {"data": [{"title": "Lamp", "paragraphs": [{"context": SAID[0], "qas": qas}]}]}}
    )
    assert has_just(text, [f"[user]{ASKED[0]}\n\n{SAID[0]}[assistant]«Ann»"])


@pytest.mark.parametrize("label", ["12/03/2024, 10:01 - {}: ", "[10:01] <{}> ", "{}: "])
def test_a_chats_export_is_one_text(trained, label):
    chat = "".join(f"{label.format(who)}Lamp {n} is lit.\n" for n, who in enumerate(["Ana", "Luis"] * 3))
    assert trained({"a.txt": chat}).count("¶") == 1


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.yaml", "- question: Who?\n  answer: Ann.\n", "is YAML"),
        ("a.conllu", "# sent_id = 1\n1\tAnn\tAnn\tPROPN\t_\t_\t0\troot\t_\t_\n", "labels would be trained"),
        ("a.json", json.dumps({"about": ["Lamps."], "cases": ROWS}), "`records_at: cases`"),
        ("a.ipynb", '{"cells": []}', "has notebooks"),
        (
            "a.jsonl",
            json.dumps({"input": ASKED[0], "content": "Old Ann keeps the lamp."}),
            "may be its reply",
        ),
        (
            "a.jsonl",
            json.dumps({"questions": ASKED, "answers": {"input_text": SAID, "answer_start": [0, 9]}}),
            "spans",
        ),
        ("a.txt", repr(ROWS[0]), "printed Python"),
        ("a.txt", "#separator:tab\nWho?\tAnn.\n", "Anki"),
        (
            "a.jsonl",
            json.dumps({"question": "Who?", "answer": "Ann [1].", "references": SAID}),
            "`references`",
        ),
        ("a.mbox", "From ann@example.org Mon Jan  1 10:00:00 2024\n\nHello.\n", "is mail"),
        (
            "a.txt",
            "<|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\nAnn.<|im_end|>\n",
            "where a conversation",
        ),
        (
            "a.jsonl",
            '{"content": "lamp, red", "summary": "A red lamp for any desk."}',
            "`summary` beside `content`",
        ),
        ("a.txt", "__label__1 Ann keeps it.\n", "labels would be trained"),
    ],
)
def test_init_stops_where_the_wrong_text_would_be_trained(project, trained, name, data, cause):
    (project.folder / name).write_text(data)
    run = CliRunner().invoke(make_app("init"), ["init", name, "--tokenizer", "tokenizer"])
    assert cause in str(run.exception)


def test_a_delimiter_that_fits_the_first_line_too_wins(trained):
    rows = "".join(f"Salle {n};Elle est ouverte, chauffée, et la salle {n} est libre.\n" for n in range(5))
    assert trained({"a.csv": "titre;contenu\n" + rows}).count("Elle est ouverte, chauffée, et") == 5


def test_each_texts_own_json_is_its_metadata(trained):
    files = {f"{n}.txt": f"Lamp {n} is lit." for n in range(3)} | {f"{n}.json": {"key": n} for n in range(3)}
    assert sorted(trained(files).split("¶")) == ["", *(f"Lamp {n} is lit." for n in range(3))]


def test_a_catalog_beside_texts_is_left_out(trained):
    files = {"a.txt": SAID[0], "b.txt": SAID[1], "metadata.csv": "file,author\na.txt,Bo\n"}
    assert sorted(trained(files).split("¶")) == ["", *SAID]


def test_notebooks_among_code_are_left_out(trained):
    text = trained({"a.py": "a = 1", "b.py": "b = 2", "c.ipynb": {"cells": []}})
    assert sorted(text.split("¶")) == ["", "a = 1", "b = 2"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jl"])
def test_pairs_of_strings_beside_a_text_are_no_conversation(trained, name):
    pages = [{"content": said, "image_urls": [["https://example.org/a.png", "A lamp"]]} for said in SAID]
    assert sorted(trained({name: lines(pages)}).split("¶")) == ["", *SAID]


@pytest.mark.parametrize("heading", ["§ {} Lamps", "Article {}"])
def test_a_laws_sections_are_one_text(trained, heading):
    law = "\n\n".join(
        f"{heading.format(n)}\nLamp {n} is lit at dusk.\nIt is kept clean." for n in range(1, 6)
    )
    assert trained({"a.txt": law}).count("¶") == 1


@pytest.mark.parametrize(("other", "count"), [("news-test", 2), ("blood-test", 3)])
def test_a_folder_is_a_split_beside_a_training_folder_of_its_name(trained, other, count):
    files = {"news-train/a/1.txt": SAID[0], "news-train/b/2.txt": SAID[1], f"{other}/a/3.txt": "It is out."}
    assert trained(files).count("¶") == count


def test_a_table_among_pages_is_left_out(trained):
    text = trained(
        {
            "a.md": SAID[0] * 3,
            "b.md": SAID[1],
            "c.md": "Go.",
            "_meta.json": {"a": "A"},
            "tasks.csv": "Name,Status\nRope,Done\n",
        }
    )
    assert sorted(text.split("¶")) == ["", SAID[0] * 3, "Go.", SAID[1]]


def test_a_heading_in_another_language_is_no_rival_of_the_text(trained):
    text = trained({"a.jsonl": lines({"Titular": "La luz del puerto", "Texto": said * 2} for said in SAID)})
    assert sorted(text.split("¶")) == ["", *(said * 2 for said in SAID)]


def test_a_split_column_goes_before_a_files_name(project):
    project.jsonl(
        "driving_test.jsonl", [{"text": "Kept.", "split": "train"}, {"text": "Held.", "split": "test"}]
    )
    project.recipe({"s": "driving_test.jsonl"})
    project.build()
    assert project.documents("s") == ["Kept."]


def test_a_questions_own_choices_end_the_prompt(trained):
    choices = [{"label": "A", "text": "Ann"}, {"label": "B", "text": "Bo"}]
    text = trained({"a.jsonl": {"question": {"stem": "Who?", "choices": choices}, "answerKey": "A"}})
    assert has_just(text, ["[user]Who?\n\nA. Ann\nB. Bo[assistant]«A»"])
