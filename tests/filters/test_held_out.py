import json
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from shardmill.filters.ngrams import Alphabet, HeldOutTexts
from shardmill.migrate.held_out import former_index, read_index
from tests.filters.pages import page, words
from tests.filters.test_ngrams import matching

CASES = Path(__file__).parent / "cases"
INSTRUCTION = "Read the question below with care, think about it in steps, and then give one short answer."


def kept(project, pages, held_out):
    """The numbers of the pages that are trained."""
    project.recipe({"s": project.jsonl("s.jsonl", pages)}, held_out={"exam": held_out})
    project.build()
    return [pages.index(text) for text in project.documents("s")]


def sentence(seed, count):
    return " ".join(words(seed, count))


def test_a_short_question_is_matched_whole(project):
    pages = [
        f"{page(1)} which river runs through the city of CORK? The Lee.",
        "Which river runs through the city?",
    ]
    assert kept(project, pages, str(CASES / "short_questions.jsonl")) == [1]


@pytest.mark.parametrize(
    "question", ["What is 12 times 7?", "Who is the king now?", "Where does the harbour road end?"]
)
def test_five_words_match_at_any_offset(question):
    documents = [f"{'x' * at} {question} yes" for at in range(9)]
    others = [question[:-2], question[2:]]
    assert matching([question, sentence(1, 30)], documents + others) == list(range(9))


def test_fewer_words_and_rows_of_digits_match_nothing():
    held = ["Who is the queen?", "1, 2, 3, 4, 5, 6, 7, 8, 9, 10"]
    assert matching([*held, sentence(1, 30)], held) == []


def test_the_instruction_of_an_exam_drops_no_page(project, shardmill):
    pages = [
        json.loads(line)["text"] for line in (CASES / "decon_boilerplate.jsonl").read_text().splitlines()
    ]
    pages += [
        pages[0].replace("What colour is a", "A farmer sells a"),
        "Which river is number 7 by length in the county?",
    ]
    assert kept(project, pages, str(CASES / "decon_boilerplate.exam.jsonl")) == [0, 1, 3]
    assert shardmill.json("why", "recipe.yaml", "s.jsonl:5")["twin"].endswith("exam.jsonl, line 9")


def test_an_instruction_in_its_own_column_and_short_choices_drop_no_page(project):
    choices = ["The United States of America", sentence(50, 14)]
    records = [
        {"system": INSTRUCTION, "question": sentence(at, 8), "choices": choices[: 1 + (at == 0)]}
        for at in range(6)
    ]
    pages = [INSTRUCTION, choices[0], choices[1], sentence(3, 8)]
    assert kept(project, pages, project.jsonl("exam.jsonl", records)) == [0, 1]
    assert kept(project, pages, {"path": "exam.jsonl", "field": "choices"}) == [0, 3]


def test_what_many_texts_share_stays_held_out_if_it_is_no_instruction():
    passage = sentence(1, 150)
    assert matching([f"{passage} {sentence(at, 8)}" for at in range(2, 20)], [passage[200:400]]) == [0]
    # Each question is put in twelve ways.
    questions = [sentence(at, 20) for at in range(40)]
    held = [f"{sentence(100 + way, 4)} {question}" for question in questions for way in range(12)]
    assert matching(held, questions) == list(range(40))


def test_a_text_that_is_nearly_all_instruction_is_matched_with_it():
    held = [f"{INSTRUCTION} {at} + {at + 1}" for at in range(100, 120)]
    assert matching(held, [INSTRUCTION, f"{INSTRUCTION} 105 + 300", held[5]]) == [2]


@pytest.mark.parametrize("ending", ["\n", "?\n", "?\r\n\r\n"])
def test_a_text_file_may_have_a_question_a_line(project, ending):
    (project.folder / "exam.txt").write_text("".join(sentence(at, 7) + ending for at in range(5)))
    assert kept(project, [page(9), f"{page(8)} {sentence(2, 7)}"], "exam.txt") == [0]


def test_a_long_text_is_held_out_across_its_slices(project, monkeypatch):
    monkeypatch.setattr("shardmill.lanes.held_out.BATCH", 500)
    monkeypatch.setattr("shardmill.lanes.held_out.OVERLAP", 200)
    book = words(1, 400)
    pages = [page(9), *(" ".join(book[at : at + 13]) for at in range(0, 388, 3))]
    assert kept(project, pages, project.jsonl("exam.jsonl", [" ".join(book)])) == [0]


def test_the_index_takes_under_eight_bytes_a_character():
    rng, vocabulary, alphabet = random.Random(0), words(1, 2000), Alphabet.of([b"a"])
    batches = [[" ".join(rng.choices(vocabulary, k=50)) for _ in range(100)] for _ in range(40)]
    HeldOutTexts(batches[:1], 13).index(alphabet)
    tracemalloc.start()
    assert HeldOutTexts(batches, 13).index(alphabet).texts == 4000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * sum(len(text) for batch in batches for text in batch)


def test_an_index_of_the_first_format_still_finds_its_texts():
    letters = [bytes([byte]) for byte in range(256)]
    index = read_index(former_index([sentence(1, 30)], 13, Alphabet.of(letters)))
    ids = np.frombuffer((sentence(2, 30) + sentence(1, 13)).encode(), np.uint8)
    assert index.matches(ids, np.array([0, 209]), np.array([209, len(ids)])).tolist() == [1]
