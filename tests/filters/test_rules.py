import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.filters.rules import c4, gopher_quality, gopher_repetition
from shardmill.filters.texts import Texts
from shardmill.recipe.filters import C4, GopherQuality, GopherRepetition
from shardmill.recipe.load import load_recipe
from shardmill.tokenizing.text import TextEncoder
from tests.filters.pages import CHINESE, ENGLISH, FRENCH, KHMER, dropped, page, words
from tests.support import OUTSIDE, chats, needs_outside_data, snapshot
from tests.tokenizing.chat.talk import reply, user

# The lines of raw_web.jsonl that datatrove 0.10's four FineWeb filters keep, as bits from the lowest.
KEPT_BY_DATATROVE = 0x2AF6F2050ED8E6F7143F654E6EBDEDDEF29B5206C77EF63D93E90EE2F2DB6F2


def build(project, records, filters, **lane):
    source = {"path": project.jsonl("s.jsonl", records), "may_shrink": True}
    project.recipe({"s": source}, lanes={"s": {"filters": filters, **lane}})
    return project.build()


@pytest.mark.parametrize(
    "split",
    [
        'He said : " I do n\'t know . "',
        "Mr. Smith 's well - known U.S. shop ( est . 1999 ) costs $ 5 , or 3.5 % ...",
        "See http://a.com/b-c?x=1 , or write to a@b.com !",
    ],
)
def test_words_are_those_of_the_penn_treebank(split):
    text = (
        split.replace('" I', '"I')
        .replace(' . "', '."')
        .replace(" - ", "-")
        .replace("( ", "(")
        .replace("$ ", "$")
    )
    for suffix in (":", "n't", "'s", ".", ")", ",", "%", "!"):
        text = text.replace(f" {suffix}", suffix)
    assert Texts([text]).words["length"].tolist() == list(map(len, split.split()))


def test_any_text_is_split_whole_and_lines_are_pythons():
    rng, alphabet = random.Random(0), [*"aB1 .,'\"-/:(…$%n\t\n\r", "'s", "\u2028", "中", "😀", "\ud800", "km"]
    strings = ["".join(rng.choices(alphabet, k=rng.randrange(30))) for _ in range(3000)]
    texts = Texts(strings)
    assert texts.words.sum(texts.words["length"]).tolist() == [len("".join(s.split())) for s in strings]
    assert texts.lines["length"].tolist() == [len(line) for s in strings for line in s.splitlines()]


def test_repetition_is_measured_as_by_counting_every_run():
    rng = random.Random(1)
    lists = [rng.choices(["a", "bb", "ccc"][: rng.randint(1, 3)], k=rng.randrange(60)) for _ in range(200)]
    measures = gopher_repetition.measure(Texts([" ".join(each) for each in lists]), GopherRepetition())
    for at, each in enumerate(lists):
        for size in range(2, 11):
            runs = [tuple(each[i : i + size]) for i in range(len(each) - size + 1)]
            if size <= 4:
                count = sum(len(" ".join(run)) * n for run, n in Counter(runs).most_common(1))
            else:
                seen, count, i = set(), 0, 0
                while i < len(runs):
                    count, step = (count + len("".join(runs[i])), size) if runs[i] in seen else (count, 1)
                    seen.add(runs[i])
                    i += step
            name = f"{'top' if size <= 4 else 'repeated'}_{size}gram_chars"
            assert measures[name][at] == pytest.approx(count / max(1, len(" ".join(each))))


def test_marks_and_repeated_lines_are_counted_as_python_counts_them():
    rng, alphabet = random.Random(2), [*"#.…•- \n\n", "..", " the ", " of ", " then "]
    strings = ["".join(rng.choices(alphabet, k=rng.randrange(40))) for _ in range(2000)]
    texts = Texts(strings)
    measures, repeats = gopher_quality.measure(texts, GopherQuality()), texts.lines.repeats()[1]
    for at, text in enumerate(strings):
        lines, count = text.splitlines(), max(1, texts.words.counts[at])
        filled = [line for line in lines if line.strip()]
        assert repeats[at] == len(filled) - len(set(filled))
        assert {name: measures[name][at] for name in measures if "word" not in name} == {
            "hashes": text.count("#") / count,
            "ellipses": (text.count("...") + text.count("…")) / count,
            "bullet_lines": sum(x.strip().startswith(("•", "-")) for x in lines) / max(1, len(lines)),
            "ellipsis_lines": sum(x.strip().endswith(("...", "…")) for x in lines) / max(1, len(lines)),
        }
        assert measures["stop_words"][at] == len({"the", "of"} & set(text.split()))


def test_c4_removes_lines_and_citations():
    lines = [
        "  It stays here.[1][citation needed]  ",
        "No final stop here",
        "Too short.",
        "Please enable JavaScript to go on.",
        "Read our Privacy Policy first.",
        f"A word of {'x' * 1001} letters.",
        "It trails off...",
        'She said "so [a] be it"',
    ]
    assert c4.rewrite(Texts(["\r\n".join(lines)]), C4()).strings == [
        'It stays here.\nShe said "so [a] be it"'
    ]


def test_each_drop_is_counted_under_its_first_rule(project):
    first = page(1).partition("\n")[0]
    spoiled = {
        "gopher_repetition_max_repeated_paragraphs": "\n\n".join([page(2, 2)] * 3),
        "gopher_repetition_max_repeated_lines": "\n".join([page(1, 3), *[first] * 3]),
        "gopher_repetition_max_top_2gram_chars": page(3) + " buy now" * 40,
        "gopher_quality_min_words": page(4, 3),
        "gopher_quality_max_hashes": page(5) + " #".join(words(5, 20)),
        "gopher_quality_max_bullet_lines": "- " + page(6).replace("\n", "\n- "),
        "gopher_quality_max_ellipsis_lines": page(7).replace(".", "..."),
        "gopher_quality_min_alphabetic_words": page(8) + " ".join(map(str, range(1000, 1040))),
        "gopher_quality_min_stop_words": " ".join(words(9, 100)),
        "c4_max_lorem_ipsum": page(10) + "\nLorem ipsum dolor sit.",
        "c4_max_curly_brackets": page(11) + "\nif (x) { y }",
        "c4_min_sentences": page(12).replace(".\n", " "),
        "fineweb_quality_min_punctuated_lines": page(13).replace(".", ""),
        "fineweb_quality_max_repeated_line_chars": page(1, 30) + "\n" + first,
    }
    outcome = build(project, [page(0) + "\nHome", *spoiled.values()], ["fineweb"])
    assert dropped(outcome) == dict.fromkeys(spoiled, 1)
    assert list(outcome.index.sets["main"].lanes["s"].funnel.filters) == list(spoiled)
    assert project.documents("s") == [page(0)]


@needs_outside_data
def test_fineweb_agrees_with_datatrove_on_real_pages(project):
    records = [json.loads(line) for line in (OUTSIDE / "text/raw_web.jsonl").read_bytes().splitlines()]
    build(project, records, ["fineweb"])
    index = json.loads((project.out / "shardmill.json").read_bytes())
    spans = np.fromfile(project.out / index["sets"]["main"]["shards"][0]["files"]["documents"], "<u4")
    kept = sum(1 << row - 1 for row in spans.reshape(-1, 7)[:, 6].tolist())
    assert (kept ^ KEPT_BY_DATATROVE).bit_count() <= 0.02 * len(records)


def test_only_what_filters_keep_is_tokenized_and_a_stricter_threshold_reads_nothing(project, monkeypatch):
    pages, seen, encode = [page(0), page(1, 3) + "\nToo short.", page(2, 1)], [], TextEncoder.encode
    monkeypatch.setattr(TextEncoder, "encode", lambda self, texts: seen.extend(texts) or encode(self, texts))
    filters = [{"gopher_quality": {"min_words": 20}}, {"c4": {"min_sentences": 2}}]
    build(project, pages, filters, dedup="near")
    assert seen == project.documents("s") == [page(0), page(1, 3)]
    project.recipe(
        {"s": {"path": "s.jsonl", "may_shrink": True}},
        lanes={"s": {"filters": ["gopher_quality", filters[1]], "dedup": "near"}},
    )
    with monkeypatch.context() as patch:
        patch.setattr("shardmill.lanes.piece.read_piece", None)
        assert not project.build(allow_shrink=True).tokenized
    assert project.documents("s") == [page(0)]
    filters[1]["c4"]["lines"] = {"fewest_words": 1}
    assert build(project, pages, filters).tokenized
    assert project.documents("s") == pages[:2]


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_release_does_not_depend_on_the_thresholds_of_earlier_builds(project, is_chat):
    rng = random.Random(3)
    texts = [page(seed % 25, rng.randint(1, 5)) for seed in range(40)]
    texts[7] += " <|im_end|>"  # the encoder counts it, but only if it is kept
    turns = [[user(text[:50]), reply(text[50:]), user("More?"), reply(text[:200])] for text in texts]
    path = project.jsonl("s.jsonl", [{"messages": each} for each in turns] if is_chat else texts)
    layout = {"layout": "packed", "seq_len": 600, "long": "split"} if is_chat else {"layout": "flat"}

    def release(least, keep_store):
        for folder in [project.out] + [project.folder / ".shardmill"] * (not keep_store):
            shutil.rmtree(folder, ignore_errors=True)
        lane = {"filters": [{"length": {"min_words": least}}] if least else [], "dedup": "near"}
        project.recipe({"s": {"path": path, "piece_bytes": 4096}}, lanes={"s": lane}, sets={"main": layout})
        project.build(allow_shrink=True)
        return snapshot(project.out)

    bounds = [20, 50, 35, 0, 65]
    cold = [release(least, keep_store=False) for least in bounds]
    release(bounds[0], keep_store=False)
    assert [release(least, keep_store=True) for least in bounds[1:]] == cold[1:]


def test_a_text_with_no_line_left_is_dropped_whatever_the_thresholds(project):
    outcome = build(project, [page(0), "Home"], [{"c4": {"min_sentences": None}}])
    assert dropped(outcome) == {"c4_nothing_left": 1}


def test_language_and_length_tokenize_nothing_again(project):
    records = [ENGLISH, FRENCH, KHMER, CHINESE, ENGLISH * 9]
    build(project, records, [])
    outcome = build(project, records, [{"language": ["en", "km"]}, {"length": {"max_chars": 500}}])
    assert (dropped(outcome), outcome.tokenized) == ({"language_min_score": 2, "length_max_chars": 1}, 0)
    assert project.documents("s") == [ENGLISH, KHMER]
    assert not outcome.index.notes_on()
    with pytest.raises(ShardmillError, match=r"Lane `s`: `language` knows no 'eng'. Did you mean `en`"):
        build(project, records, [{"language": "eng"}])


def test_rules_that_count_words_by_spaces_stop_on_a_lane_without_them(project):
    with pytest.raises(ShardmillError, match="dropped 2 of 3 documents in a script that has none"):
        build(project, [page(0), CHINESE, KHMER], ["gopher_quality"])
    assert dropped(build(project, [*map(page, range(30)), KHMER], ["gopher_quality"]))
    build(project, [page(0), CHINESE, KHMER], ["gopher_quality"], drop_unspaced=True)
    assert project.documents("s") == [page(0)]
    filters = [{"language": "en"}, {"gopher_quality": {"min_words": 5}}]
    for order in filters, filters[::-1]:
        build(project, [ENGLISH, CHINESE, KHMER], order)
        assert project.documents("s") == [ENGLISH]


def test_a_function_gives_reasons_and_sees_each_survivor_once(project):
    (project.folder / "mine.py").write_text(
        "def keep(text, log):\n"
        "    open(log, 'a').write(text + '\\n')\n"
        "    return 'Has price' if '$' in text else 'spam' not in text\n"
    )
    log, records = project.folder / "log", ["fine text", "only $5", "spam spam", "tiny"]
    own = {"function": "mine:keep", "options": {"log": str(log)}}
    outcome = build(project, records, [{"length": {"min_chars": 5}}, own])
    assert dropped(outcome) == {"length_min_chars": 1, "keep_has_price": 1, "keep": 1}
    build(project, records, [{"length": {"min_chars": 2}}, own])
    assert (project.documents("s"), log.read_text().splitlines()) == (["fine text", "tiny"], records)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("None", "returned None"),
        ("text + '!'", "returned another string"),
        ("1 / 0", "ZeroDivisionError"),
        ("text", "over 50"),
    ],
)
def test_a_functions_wrong_answers_are_refused(project, body, message):
    (project.folder / "mine.py").write_text(f"def keep(text):\n    return {body}\n")
    with pytest.raises(ShardmillError, match=message):
        build(project, words(0, 60), ["mine:keep"])


def test_conversations_are_judged_but_never_rewritten(project):
    records = [
        *chats(3),
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
    ]
    assert dropped(build(project, records, [{"length": {"min_words": 3}}])) == {"length_min_words": 1}
    with pytest.raises(ShardmillError, match="it is for text"):
        build(project, records, ["fineweb"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"filters": ["finweb"]}, "Did you mean `fineweb`"),
        ({"filters": [{"gopher_quality": {"min_word": 3}}]}, "Did you mean `min_words`"),
        ({"filters": [{"c4": {}, "length": {"min_words": 1}}]}, "names one filter"),
        ({"filters": ["length"]}, "at least one of min_chars"),
        ({"filters": ["language"]}, "keep` is missing"),
        ({"filters": [{"language": ["sv", False]}]}, "in quotes"),
        ({"dedup": "fuzzy"}, "`exact`, `near`, `none`"),
        ({"dedup": {"near": 80}}, "less than or equal to 1"),
    ],
)
def test_a_wrong_recipe_is_explained(project, keys, message):
    with pytest.raises(ShardmillError, match=message):
        load_recipe(project.recipe({"s": "s.jsonl"}, lanes={"s": keys}))


def test_compiled_rules_load_without_the_compiler(project):
    """Every worker pays for what loading them imports."""
    assert len(Texts(["a b"]).words.values) == 2
    program = (
        "import sys; from shardmill.filters.texts import Texts;"
        "print(len(Texts(['a b']).words.values), 'numba' in sys.modules)"
    )
    assert project.run("python", "-c", program).stdout == "2 False\n"
