"""`tokenizer: {train: ...}`: what it learns from, and that nothing but an edit trains it again."""

import json
import random
import shutil

import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import Lock
from shardmill.building.rollback import rollback
from shardmill.recipe.load import load_recipe
from shardmill.tokenizing import load_tokenizer
from tests.support import chats, snapshot, texts

ODD = ["  two  spaces \n\n\tand a tab\r\n", "▁ <0x41> <unk> ភាសាខ្មែរ 水 \U0001f600 12345", " ", "a\x00b"]
RARE = "zqxjkvw"


def recipe(project, sources=None, train=None, **keys):
    sources = sources or {"web": "web.jsonl"}
    return project.recipe(sources, tokenizer={"train": {"vocab_size": 330, **(train or {})}}, **keys)


@pytest.fixture
def trained(project):
    project.jsonl("web.jsonl", texts(200))
    recipe(project)
    project.build()
    return project


def model(project):
    return (project.out / "tokenizer" / "tokenizer.json").read_bytes()


def pin(project):
    return Lock.read(project.out / "shardmill.lock").tokenizer.trained


def rare(count, word=RARE):
    return [f"{f'{word} ' * 30}number {n}" for n in range(count)]


def knows(project, word=RARE):
    return word[:3] in model(project).decode()


def prose(count):
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(400)]
    return [" ".join(rng.choices(words, k=20)) for _ in range(count)]


def lose_store(project):
    shutil.rmtree(project.folder / ".shardmill")


def lose_history(project):
    shutil.rmtree(project.out.with_name(".demo.history"))


@pytest.fixture
def no_training(monkeypatch):
    def forbid():
        monkeypatch.setattr("shardmill.building.trained_tokenizer._train", lambda *_: pytest.fail("trained"))

    return forbid


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_it_has_its_size_and_gives_any_text_back(project, kind):
    written = prose(300)
    sources = {"web": project.jsonl("web.jsonl", written), "chat": project.jsonl("chat.jsonl", chats(40))}
    recipe(project, sources, {"model": kind, "vocab_size": 500, "special_tokens": ["<|pad|>"]})
    outcome = project.build()
    tokenizer = load_tokenizer(outcome.inputs.tokenizer)
    assert len(json.loads(model(project))["model"]["vocab"]) == outcome.index.tokenizer.vocab_size == 500
    assert tokenizer.round_trip(ODD) == ODD
    assert not np.isin(tokenizer.encode(["<|endoftext|> <|pad|>"])[0], range(4)).any()
    assert tokenizer.decode(project.ids("web")).split("<|endoftext|>")[:-1] == written
    assert len(project.ids("web")) < 0.6 * sum(map(len, written))
    assert tokenizer.decode(project.ids("chat")).startswith("<|im_start|>user\nchat ask 0")


def test_any_worker_count_gives_the_same_release_and_prints_nothing(project):
    project.jsonl("web.jsonl", prose(600))
    recipe(project, {"web": {"path": "web.jsonl", "piece_bytes": 8192}}, {"sample_bytes": 20_000})
    project.build()
    first = snapshot(project.out)
    assert 19_000 < pin(project).lanes["web"] <= 20_000
    lose_store(project)
    shutil.rmtree(project.out.parent)
    done = project.cli("build", "recipe.yaml", "--workers", "3", "--json", RAYON_NUM_THREADS="5")
    assert json.loads(done.stdout) and "merges" not in done.stderr
    assert snapshot(project.out) == first


def test_lanes_share_the_sample_by_weight_and_a_small_one_leaves_the_rest(project):
    sources = {name: project.jsonl(f"{name}.jsonl", prose(300)) for name in "ab"}
    sources["c"] = project.jsonl("c.jsonl", ["short text"])
    sets = {"main": {"layout": "flat", "mix": {"a": 0.6, "b": 0.2, "c": 0.2}}}
    recipe(project, sources, {"sample_bytes": 20_000}, sets=sets)
    project.build()
    assert pin(project).lanes == pytest.approx({"a": 15_000, "b": 5_000, "c": 10}, rel=0.02)


@pytest.mark.parametrize(
    ("keys", "learns"),
    [
        ({}, True),
        ({"lanes": {"web": {"filters": [{"length": {"max_chars": 150}}]}}}, False),
        ({"lanes": {"web": {"clean": "mine:clean"}}}, False),
        ({"held_out": {"test": {"path": "test.jsonl"}}}, False),
        ({"held_out": {"test": {"path": "test.jsonl", "action": "report"}}}, False),
    ],
)
def test_it_learns_only_what_a_lane_keeps(project, keys, learns):
    project.jsonl("web.jsonl", texts(200) + rare(10))
    project.jsonl("test.jsonl", rare(1))
    (project.folder / "mine.py").write_text(
        f"def clean(texts): return [t.replace('{RARE}', 'a') for t in texts]"
    )
    recipe(project, **keys)
    project.build()
    assert knows(project) == learns


def test_it_does_not_learn_a_withheld_lane(project):
    sources = {"web": project.jsonl("web.jsonl", texts(200)), "own": project.jsonl("own.jsonl", rare(20))}
    recipe(project, sources, lanes={"own": {"withhold": "private"}})
    project.build()
    assert not knows(project) and pin(project).lanes["own"] == 0


def test_no_refresh_trains_it_again(trained, no_training):
    first = model(trained)
    no_training()
    trained.jsonl("web.jsonl", rare(50), "a")
    trained.build()
    rollback(load_recipe(trained.path), trained.settings())
    lose_store(trained)
    assert trained.build().held
    trained.jsonl("web.jsonl", rare(5, "more"), "a")
    recipe(trained, seed=7, lanes={"web": {"filters": [{"length": {"min_chars": 5}}]}})
    trained.build()
    lose_store(trained)
    lose_history(trained)
    before = snapshot(trained.out)
    trained.build(locked=True)
    assert model(trained) == first and snapshot(trained.out) == before
    (trained.out / "tokenizer" / "tokenizer.json").write_text("{}")
    trained.build()
    assert snapshot(trained.out) == before


def test_it_outlives_a_lost_release(trained, no_training):
    first = model(trained)
    no_training()
    shutil.rmtree(trained.out)
    lose_store(trained)
    trained.jsonl("web.jsonl", rare(50), "a")
    trained.build()
    assert model(trained) == first


def test_an_edit_trains_it_again_and_undoing_that_brings_it_back(trained):
    first = model(trained)
    trained.jsonl("web.jsonl", rare(50), "a")
    recipe(trained, train={"seed": 1})
    with pytest.raises(ShardmillError, match="--locked"):
        trained.build(locked=True)
    assert "The tokenizer or its template changed." in trained.build().changes
    assert knows(trained)
    recipe(trained)
    trained.build()
    assert model(trained) == first


def test_lost_bytes_are_made_again_exactly_or_the_build_stops(trained):
    def lose():
        shutil.rmtree(trained.out / "tokenizer")
        lose_store(trained)
        lose_history(trained)

    first = model(trained)
    lose()
    trained.build(locked=True)
    assert model(trained) == first
    lose()
    trained.jsonl("web.jsonl", rare(50), "a")
    before = snapshot(trained.out)
    for _ in range(2):
        with pytest.raises(ShardmillError, match=r"missing or altered.*tokenizer\.train\.seed"):
            trained.build()
    assert snapshot(trained.out) == before


def test_too_little_text_gives_a_smaller_vocabulary_and_a_note(project):
    project.jsonl("web.jsonl", texts(20))
    recipe(project, train={"vocab_size": 32000})
    outcome = project.build()
    assert outcome.index.tokenizer.vocab_size < 1000
    assert "small_vocabulary" in [notice.kind for notice in outcome.inputs.notes.all()]


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        ({}, "either `path`, or `train`"),
        ({"path": "tokenizer", "train": {"vocab_size": 500}}, "either `path`, or `train`"),
        ({"train": {"vocab_size": 200}}, "above 259"),
        ({"train": {"vocab_size": 500}, "pad": "the"}, "in brackets"),
        ({"train": {"vocab_size": 500}, "vocab_size": 400}, "cannot be below"),
    ],
)
def test_a_wrong_recipe_is_refused(project, tokenizer, message):
    with pytest.raises(ShardmillError, match=message):
        load_recipe(project.recipe({"web": "web.jsonl"}, tokenizer=tokenizer))


@pytest.mark.parametrize("redact", [[], ["email"]])
def test_it_does_not_learn_what_is_redacted(project, redact):
    project.jsonl("web.jsonl", texts(200) + rare(10, f"{RARE}@gmail.com"))
    recipe(project, lanes={"web": {"redact": redact}})
    project.build()
    assert knows(project) != bool(redact)
