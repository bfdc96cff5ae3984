"""Where the documents of a text file end."""

import gzip
import json
import random
import re
import shutil
import textwrap
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.recipe.lane import Tokenizing
from shardmill.sources.pieces import detected_in, read_piece
from shardmill.tokenizing.text import TextEncoder
from tests.support import EOS, SMOLLM, WORDS, hub_folder, snapshot, texts
from tests.tokenizing.tiny import opened, tiny

CASES = Path(__file__).with_name("cases")
STORIES = (CASES / "blank_line_documents.txt").read_text().strip().split("\n\n")
ONE_LINE = [story.replace("\n", " ") for story in STORIES]
IN_PARAGRAPHS = [story.replace("\n", "\n\n") + "\n" for story in STORIES]
WIKITEXT = [
    f" = Story {n} = \n \n {story} \n \n = = Later = = \n \n = Goals ; A = \n It ended well ."
    for n, story in enumerate(ONE_LINE)
]


def book(paragraphs, width=70):
    rng = random.Random(0)

    def sentence():
        return " ".join(rng.choices(WORDS, k=rng.randint(4, 14))).capitalize() + rng.choice("..?")

    wrapped = (textwrap.fill(" ".join(sentence() for _ in range(6)), width) for _ in range(paragraphs))
    return "\n\n".join(wrapped) + "\n"


@pytest.fixture(params=["init", "recipe"])
def trained(request, project, shardmill):
    """The documents of the cases' file, or of one in the project, with no keys given."""

    def trained(name):
        if (CASES / name).exists():
            shutil.copy(CASES / name, project.folder)
        if request.param == "init":
            shardmill("init", name, "--tokenizer", "tokenizer", "--name", "demo", "--output", "recipe.yaml")
            recipe = yaml.safe_load(project.path.read_text())
            sets = {
                "main": {"layout": "flat", "mix": dict.fromkeys(recipe["sources"], 1)}
            }  # with no validation
            project.path.write_text(yaml.safe_dump(recipe | {"sets": sets}))
        else:
            project.recipe({"s": name})
        return project.documents(*project.build().index.sets["main"].lanes)

    return trained


@pytest.mark.parametrize(
    ("name", "documents"),
    [
        ("eot_separated.txt", STORIES),
        ("blank_line_documents.txt", STORIES),
        ("wiki_doc_tags.txt", [f"Story {n}\n\n{story}" for n, story in enumerate(STORIES)]),
        ("wrapped_book.txt", [(CASES / "wrapped_book.txt").read_text()]),
        ("play.txt", [(CASES / "play.txt").read_text()]),
        ("corpus.en", (CASES / "corpus.en").read_text().splitlines()),
        ("ends_with_eos.jsonl", ONE_LINE),
        ("im_wrapped.jsonl", None),
        ("stories.jsonl.bz2", ONE_LINE),
        ("stories.zip", IN_PARAGRAPHS),
        ("stories.tar.gz", IN_PARAGRAPHS),
        ("headerless.csv", ONE_LINE),
        ("open_quote.tsv", re.findall(r"\n(.*)\t", (CASES / "open_quote.tsv").read_text())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ordinary_file_trains_the_right_text(trained, name, documents):
    two_sentences = [" ".join(story.split("\n")[:2]) for story in STORIES]
    assert trained(name) == (documents or two_sentences)


def test_a_folder_of_markdown_is_read_with_its_readme(project, trained):
    pages = {"book/chapter1.md": "# One\n\nIt rained.\n", "book/chapter2/README.md": "# Two\n\nIt stopped.\n"}
    for name, text in (pages | {"book/LICENSE.md": "Terms"}).items():
        (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (project.folder / name).write_text(text)
    assert trained("book") == list(pages.values())


def test_crawls_and_web_pages_give_their_text(project, trained):
    (project.folder / "site").mkdir()
    for name in "abc":
        (project.folder / f"site/{name}.html").write_text(f"<html><p>Harbour {name} opens.</p></html>")
    pages = trained("crawl.wet.txt")
    assert [page[:9] for page in pages] == ["The harbo", "The marke", "There is "]
    assert pages[2].endswith("for the crews.\nIt has been run by the same family for sixty years.")
    project.path.unlink()
    shutil.rmtree(project.out)
    assert trained("site") == [f"Harbour {name} opens." for name in "abc"]


VERSE = "The tide comes in,\nthe tide goes out;\nthe gulls begin\nto wheel about,\nand night comes on\n"


@pytest.mark.parametrize(
    ("text", "separator"),
    [
        ("\n".join(ONE_LINE), "line"),
        ("\n".join(texts(300)), "line"),
        ("emma\nolivia\nava\nisabella\nmia\n", "line"),
        ("\n".join(ONE_LINE * 80) + "\n\n" + ONE_LINE[0], "line"),
        ("The token <|endoftext|> ends a text.\nSome write `<|endoftext|>` instead.\n", "line"),
        ("<|endoftext|>".join(STORIES), "<|endoftext|>"),
        ("\n---\n".join(STORIES), "---"),
        ("\n".join(WIKITEXT), "title"),
        ("User: Is it far?\nBot: No.\n\nUser: Is it late?\nBot: Yes.\n", "blank_line"),
        ("\n\n".join(ONE_LINE), "none"),
        ("Chapter 1\n" + "\n".join(ONE_LINE), "none"),
        (book(9).replace("\n\n", "\n\n* * *\n\n", 2), "none"),
        (VERSE, "none"),
        ("river stone " * 9000, "none"),
        (book(300) + "<|endoftext|>\n" + book(1), "<|endoftext|>"),
    ],
    ids=lambda value: value[:14],
)
def test_the_separator_is_found(desk, text, separator):
    for data in (text, text.replace("\n", "\r\n").encode("utf-8-sig"), gzip.compress(text.encode())):
        assert detected_in(desk.cut(desk.file("a.txt", data)))["separator"] == separator


def test_wikitext_is_read_as_whole_articles(desk):
    assert desk.numbered(desk.file("wiki.train.raw", " \n" + " \n \n".join(WIKITEXT) + " \n")) == [
        (2 + 9 * n, article) for n, article in enumerate(WIKITEXT)
    ]


PARTS = st.lists(st.text("ab é中\n.", max_size=12).map(str.strip), max_size=30)
SAVERS = st.sampled_from(
    [
        str.encode,
        lambda s: s.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda s: gzip.compress(s.encode("utf-16")),
    ]
)


@given(PARTS, st.sampled_from([1, 40, 3000]), st.sampled_from(["\n", "\n\n", "\n" * 20_000]), SAVERS)
def test_fuzz_each_document_is_read_once_with_its_line(desk, parts, times, gap, save):
    text, wanted = "", []
    for part in parts[: 3 if max(times, len(gap)) > 1000 else None]:
        wanted += [(text.count("\n") + 1, part * times)] * bool(part)
        text += f"{part * times}\n@@{gap}"
    size = 256 if len(text) < 20_000 else 9000
    assert desk.numbered(desk.file("a.txt", save(text)), separator="@@", piece_bytes=size) == wanted


@given(PARTS, st.sampled_from([1, 40, 400]), SAVERS, st.sampled_from([256, 1000, 5000]))
def test_fuzz_passages_join_up(desk, parts, times, save, size):
    text = "x" + "".join(part * times for part in parts)
    passages = desk.read("a.txt", save(text), separator="none", piece_bytes=size)
    assert "".join(passages) == text and max(len(each.encode()) for each in passages) < 10_000
    assert [each.last for each in passages] == [False] * (len(passages) - 1) + [True]
    assert [bool(each.lead) for each in passages] == [False] + [True] * (len(passages) - 1)


@pytest.mark.parametrize("name", ["bytes", "metaspace_first", "prepend", "unigram", SMOLLM])
def test_passages_have_the_ids_of_the_whole(desk, name):
    encoder = TextEncoder(
        opened(hub_folder(name)) if "/" in name else tiny(name), Tokenizing(bos=name == "bytes")
    )
    chinese = "港口在黎明开放，船随潮水离开。多数在中午前回来。" * 200
    for text in (book(60), book(60, 10_000), book(60).replace("\n", " "), chinese):
        passages = desk.read("a.txt", text, separator="none")
        assert len(passages) > 3
        assert encoder.encode(passages).ids.tolist() == encoder.encode([text]).ids.tolist()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_memory_does_not_grow_with_a_book(desk, pack):
    peaks = []
    for times in (220, 660):
        file = desk.file("a.txt", pack(book(50).encode()) * times)
        tracemalloc.start()
        spans = desk.cut(file, piece_bytes=1 << 20, separator="none")
        assert sum(1 for _ in read_piece(file, spans[2], desk.store).records()) == 256
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + (5 << 20)


@pytest.mark.parametrize("text", [(CASES / "play.txt").read_text(), book(1)[:254].ljust(256, ".") * 200])
def test_continuous_text_has_a_validation_split_and_loses_nothing(project, text):
    (project.folder / "a.txt").write_text(text)
    project.recipe(
        {"s": {"path": "a.txt", "separator": "none", "piece_bytes": 9000}},
        lanes={"s": {"dedup": "near"}},
        sets={"main": {"layout": "flat", "mix": {"s": 1}, "val_tokens": 200}},
    )
    record = project.build().index.sets["main"]
    assert [shard.split for shard in record.shards].count("validation") == 1
    assert project.ids("s").tolist() == [*text.encode(), EOS]


def test_an_append_cannot_change_the_separator_but_a_new_text_can(project):
    file = project.folder / "a.txt"
    file.write_text("\n".join(ONE_LINE) + "\n")
    project.recipe({"s": "a.txt"})
    project.build()
    with file.open("a") as more:
        more.write("\n" + "\n\n".join(STORIES))
    project.build()
    assert project.documents("s") == ONE_LINE + "\n".join(STORIES).split("\n")
    file.write_text("\n<|endoftext|>\n".join(STORIES[::-1] * 3))
    project.build()
    assert project.documents("s") == STORIES[::-1] * 3


def test_appended_documents_join_the_end_of_the_lock(project):
    file = Path(shutil.copy(CASES / "eot_separated.txt", project.folder / "a.txt"))
    project.recipe({"s": "a.txt"})
    project.build()
    file.write_text(file.read_text() + "One more.\nIt is short.\n<|endoftext|>\n")
    project.build()
    assert project.documents("s") == [*STORIES, "One more.\nIt is short."]
    assert [pin.batch for pin in Lock.read(project.out / LOCK_FILE).sources["s"]] == [0, 1]


@pytest.mark.parametrize(("name", "is_lines"), [("corpus.en", True), ("blank_line_documents.txt", False)])
def test_a_lock_that_pins_no_separator(project, name, is_lines):
    """`format: text` writes the lock that formats 1 and 2 had."""
    shutil.copy(CASES / name, project.folder / "a.txt")
    project.recipe({"s": {"path": "a.txt", "format": "text"}})
    project.build()
    lock, before = json.loads((project.out / LOCK_FILE).read_text()), snapshot(project.out)["s.u32"]
    assert "detected" not in lock["sources"]["s"][0]
    project.recipe({"s": "a.txt"})
    older = {key: lock[key] for key in ("tokenizer", "sources", "sets")} | {"format": 2}
    for folder in (project.out, project.folder / ".shardmill"):
        shutil.rmtree(folder)
    project.out.mkdir()
    (project.out / LOCK_FILE).write_text(json.dumps(older))
    project.build(locked=True)
    assert snapshot(project.out)["s.u32"] == before
    project.build()
    assert snapshot(project.out)["s.u32"] == before if is_lines else project.documents("s") == STORIES


@pytest.mark.parametrize(
    ("text", "keys", "trained_text"),
    [
        ("<s> One. </s>\n", {}, "One."),
        ("<|endoftext|>One.<|endoftext|><|endoftext|>", {}, "One."),
        ("<s>One.</s><s>Two.</s>", {}, "One.\nTwo."),
        ("The token <|endoftext|> ends a text.", {}, None),
        ("It costs <s>nine</s>", {}, None),
        ("One.<|endoftext|>", {"eos": False}, None),
    ],
)
def test_a_marker_is_stripped_only_at_a_texts_edge(project, text, keys, trained_text):
    project.recipe({"s": project.jsonl("a.jsonl", [text])}, lanes={"s": keys})
    project.build()
    assert np.array_equal(
        project.ids("s"), [*(trained_text or text).encode(), *[EOS] * keys.get("eos", True)]
    )


def test_a_separator_is_not_a_delimiter(desk):
    with pytest.raises(ShardmillError, match="Use `delimiter`"):
        desk.read("a.csv", "id;text\n1;a\n", separator=";")
