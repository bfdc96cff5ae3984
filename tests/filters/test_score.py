import math
import random
import struct

import pytest
import yaml

from shardmill import api
from shardmill.base.errors import ShardmillError
from shardmill.recipe.load import load_recipe
from tests.support import snapshot

MINE = """
import pathlib
def quality(texts, scale=1):
    with pathlib.Path(__file__).with_name("calls").open("a") as log:
        print(len(texts), file=log)
    return [float(text.split()[0]) * scale for text in texts]
def one(texts): return 0.5
def fewer(texts): return [1]
def nan(texts): return [float("nan")] * len(texts)
def words(texts): return texts
def fails(texts): raise KeyError("x")
"""
TENTHS = [f"0.{n} says ana{n}@x.org" for n in range(10)]


def scored(project, records, *filters, **lane):
    (project.folder / "mine.py").write_text(MINE)
    if records:
        project.jsonl("a.jsonl", records)
    project.recipe(
        {"s": {"path": "a.jsonl", "piece_bytes": 1024}}, lanes={"s": {"filters": list(filters), **lane}}
    )
    return project.build().index.sets["main"].lanes["s"]


def quality(**keys):
    return {"score": {"function": "mine:quality", **keys}}


def classifier(weight=1.0):
    """A fastText model of one dimension, whose vectors are 0 for the line's end, 2 for `good` and -2 for `bad`."""
    entries = [(b"</s>", 0), (b"good", 0), (b"bad", 0), (b"__label__hq", 1), (b"__label__lq", 1)]
    options = struct.pack("<12id", 1, 5, 5, 1, 5, 1, 3, 3, 0, 0, 0, 100, 1e-4)
    words = b"".join(word + struct.pack("<xqb", 1, kind) for word, kind in entries)
    matrices = struct.pack("<?2q3f?2q2f", False, 3, 1, 0, 2, -2, False, 2, 1, weight, 0)
    return (
        struct.pack("<2i", 793712314, 12) + options + struct.pack("<3i2q", 5, 3, 2, 5, -1) + words + matrices
    )


def test_a_new_bound_scores_nothing_again(project):
    lane = scored(project, [*TENTHS, "short"], {"length": {"min_chars": 6}}, quality(min=0.7))
    assert sorted(project.documents("s")) == TENTHS[7:]
    assert lane.account.dropped == {"length_min_chars": 1, "score_min": 7}
    lane = scored(project, None, {"length": {"min_chars": 6}}, quality(min=0.1, max=0.3))
    assert sorted(project.documents("s")) == TENTHS[1:4]
    assert lane.account.dropped == {"length_min_chars": 1, "score_min": 1, "score_max": 6}
    assert (project.folder / "calls").read_text() == "10\n"
    scored(project, None, {"length": {"min_chars": 6}}, quality(min=8, options={"scale": 10}))
    assert sorted(project.documents("s")) == TENTHS[8:]


def test_the_python_api_takes_the_function_itself(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.jsonl("a.jsonl", TENTHS)
    score = {"function": lambda texts: [float(text[:3]) for text in texts], "min": 0.8}
    path = project.recipe({"s": "a.jsonl"})
    api.build(yaml.safe_load(path.read_text()) | {"lanes": {"s": {"filters": [{"score": score}]}}})
    assert sorted(project.documents("s")) == TENTHS[8:]


def test_the_histogram_counts_every_score_in_its_bin(project):
    draw = random.Random(3)
    scores = [round(draw.gauss(40, 9)) for _ in range(400)] + [9000]
    lane = scored(project, [f"{score} x{at}" for at, score in enumerate(scores)], quality(min=33))
    (found,) = lane.funnel.histograms
    assert 33 in found.edges and 10 <= len(found.passed) <= 22 and found.edges[-1] == 9000
    bins = list(zip(found.edges, [*found.edges[1:-1], math.inf], strict=False))
    assert list(found.passed) == [sum(a <= s < b and s >= 33 for s in scores) for a, b in bins]
    assert list(found.dropped) == [sum(a <= s < b and s < 33 for s in scores) for a, b in bins]
    assert sorted(e.value for e in lane.funnel.examples if e.reason == found.name) == [32] * 3 + [33] * 3


@pytest.mark.parametrize("bounds", [{}, {"min": 0}, {"max": 0}, {"min": 0, "max": 0}, {"max": 1e6}])
def test_equal_scores_are_drawn(project, shardmill, bounds):
    scored(project, ["0 a", "0 b"], quality(**bounds))
    assert "█" in shardmill("inspect", project.out, "--samples", 0)


def test_inspect_shows_redacted_texts_on_either_side_but_no_removed_one(project, shardmill):
    scored(project, TENTHS, quality(min=0.5), redact="email")
    assert "ana" not in shardmill("remove", project.path, "a.jsonl:5")
    project.build()
    shown = shardmill("inspect", project.out)
    shardmill("inspect", project.out, "--html", "page.html")
    for text in (shown, (project.folder / "page.html").read_text()):
        assert "5 of 9 texts pass" in text and "min 0.5" in text
        assert "Dropped, with a score of 0.3." in text and "Kept, with a score of 0.5." in text
        assert "0.3 says email@example.com" in text and "@x.org" not in text and "0.4 says" not in text
    assert shardmill.json("inspect", project.out)["sets"]["main"]["scores"]["s"][0]["min"] == 0.5
    assert "Measured 0.2, under the limit of 0.5." in shardmill("why", project.path, "a.jsonl:3")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("one", "returned one float"),
        ("fewer", "For 10 texts it returned 1 values"),
        ("nan", "finite number for each text, but gave nan"),
        ("words", "but gave a str"),
        ("fails", "mine:fails raised KeyError"),
    ],
)
def test_a_wrong_answer_stops(project, name, cause):
    with pytest.raises(ShardmillError, match=cause):
        scored(project, TENTHS, {"score": {"function": f"mine:{name}", "min": 0}})


@pytest.mark.parametrize(
    "keys", [{"min": 1}, {"function": "a:b", "model": "m"}, {"model": "m", "min": 2, "max": 1}]
)
def test_wrong_keys_are_refused(project, keys):
    project.recipe({"s": "a.jsonl"}, lanes={"s": {"filters": [{"score": keys}]}})
    with pytest.raises(ShardmillError, match=r"either `function` or `model`|`min` is above `max`"):
        load_recipe(project.path)


TEXTS = ["good\ngood", "bad", "good"]


def test_a_model_is_pinned_by_its_bytes(project):
    (project.folder / "q.bin").write_bytes(classifier())
    lane = scored(project, TEXTS, {"score": {"model": "q.bin", "label": "hq", "min": 0.75}})
    assert project.documents("s") == ["good\ngood"]
    values = sorted(e.value for e in lane.funnel.examples if e.reason == "filters.0")
    assert values == pytest.approx([1 / (1 + math.exp(-mean)) for mean in (-1, 1, 4 / 3)], abs=1e-4)
    (project.folder / "q.bin").write_bytes(classifier(-2))
    with pytest.raises(ShardmillError, match=r"q\.bin, which a filter reads, differs from the lock's"):
        project.build(locked=True)
    project.build(allow_shrink=True)
    assert project.documents("s") == ["bad"]


@pytest.mark.parametrize(
    ("data", "keys", "cause"),
    [
        (classifier(), {}, "needs a `label`. It has: hq, lq"),
        (classifier(), {"label": "high"}, "has no label 'high'"),
        (classifier()[:-3], {"label": "hq"}, "is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n" * 3, {"label": "hq"}, "not a fastText classifier"),
        (b"", {"model": "models/q.bin"}, "no such file beside the recipe"),
    ],
    ids=range(5),
)
def test_a_wrong_model_stops_before_the_work(project, data, keys, cause):
    (project.folder / "q.bin").write_bytes(data)
    with pytest.raises(ShardmillError, match=cause):
        scored(project, TEXTS, {"score": {"model": "q.bin", "min": 0.5, **keys}})


def test_a_model_on_the_hub_stays_at_the_locks_commit(project, hub):
    hub.add("org/quality", {"v1_train.bin": classifier(), "README.md": b""}, kind="model")
    keys = {"model": "org/quality", "label": "__label__hq", "min": 0.5}
    scored(project, TEXTS, {"score": keys})
    first = snapshot(project.out)
    newer = hub.add("org/quality", {"v1_train.bin": classifier(-1)}, kind="model")
    project.build(recheck=True)
    assert snapshot(project.out) == first and sorted(project.documents("s")) == ["good", "good\ngood"]
    scored(project, None, {"score": keys | {"revision": newer}})
    assert project.documents("s") == ["bad"]
