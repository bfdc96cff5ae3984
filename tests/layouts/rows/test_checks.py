"""Each check, failing on a release whose bytes were changed in the way that it guards against."""

import contextlib
import json
import math
import shutil

import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.base.workers import open_workers
from shardmill.checks.release import check_release
from shardmill.layouts.rows.checks import plausible
from shardmill.shard_formats.spans import SPAN
from tests.support import Project, texts

WIDTH, PAD, UNK, MASK = 16, 0, 1, 4


def built(folder, model, documents=None, **keys):
    project = Project(folder)
    (folder / "sp.model").write_bytes(model)
    sources = {
        "a": project.jsonl("a.jsonl", texts(200, "river")),
        "b": project.jsonl("b.jsonl", documents or texts(90, "lamp")),
    }
    spec = {
        "layout": "rows",
        "lanes": ["a", "b"],
        "seq_len": WIDTH,
        "val_documents": 9,
        "short_rows": 0.2,
        **keys,
    }
    project.recipe(sources, tokenizer="sp.model", sets={"main": spec})
    return project.build()


@pytest.fixture(scope="module")
def sound(tmp_path_factory, model_with_mask):
    return built(tmp_path_factory.mktemp("sound"), model_with_mask)


@pytest.fixture(scope="module")
def workers():
    with contextlib.closing(open_workers(1, None)) as workers:
        yield workers


def in_rows(change, file="train_0000.npy"):
    def damage(folder):
        rows = np.load(folder / file)
        changed = change(rows)
        np.save(folder / file, rows if changed is None else changed)

    return damage


def put(value, where):
    def change(rows):
        rows[tuple(np.argwhere(where(rows))[-1])] = value

    return in_rows(change)


def padded(stem, at_end):
    """Turns one token into PAD, and takes it out of its span."""

    def damage(folder):
        rows, spans = np.load(folder / f"{stem}.npy"), np.fromfile(folder / f"documents/{stem}.spans", SPAN)
        stops = spans["start"] + spans["length"]
        next_follows = np.append(spans["start"][1:], rows.size) == stops
        at = np.flatnonzero(next_follows & (spans["length"] > 1) & ((stops % WIDTH == 0) == at_end))[0]
        spans["length"][at] -= 1
        rows.ravel()[stops[at] - 1] = PAD
        np.save(folder / f"{stem}.npy", rows)
        spans.tofile(folder / f"documents/{stem}.spans")

    return damage


def in_bytes(file, change):
    return lambda folder: (folder / file).write_bytes(change((folder / file).read_bytes()))


def in_index(change):
    def damage(folder):
        index = json.loads((folder / "shardmill.json").read_text())
        change(index["sets"]["main"])
        (folder / "shardmill.json").write_text(json.dumps(index))

    return damage


DAMAGE = {
    "holds '<i4' where uint16": ("token_counts", in_rows(lambda rows: rows.astype(np.int32))),
    "holds '>u2' where uint16": ("token_counts", in_rows(lambda rows: rows.astype(">u2"))),
    "must hold rows of 16": ("token_counts", in_rows(lambda rows: rows.reshape(-1, 8))),
    "row after row": ("token_counts", in_rows(np.asfortranarray)),
    "has 0 rows": ("token_counts", in_rows(lambda rows: rows[:0])),
    "lie outside the shard": ("token_counts", in_rows(lambda rows: rows[:-1])),
    "has a damaged header": (
        "token_counts",
        in_bytes("train_0000.npy", lambda data: data[:20] + b"(" + data[21:]),
    ),
    "size that its header gives": ("token_counts", in_bytes("train_0000.npy", lambda data: data[:-2])),
    "longer than the index says": (
        "token_counts",
        in_bytes("documents/val_0000.spans", lambda data: data * 2),
    ),
    "is missing": ("token_counts", lambda folder: (folder / "train_0001.npy").unlink()),
    "outside the vocabulary": ("token_counts", put(9999, lambda rows: rows > MASK)),
    "UNK ids that `a` has": ("token_counts", put(UNK, lambda rows: rows > MASK)),
    "has a MASK": ("mask_validity", put(MASK, lambda rows: rows > MASK)),
    "a PAD inside a document": ("mask_validity", put(PAD, lambda rows: rows > MASK)),
    "an id other than PAD": ("mask_validity", put(9, lambda rows: rows == PAD)),
    "not the suffix of a row": ("mask_validity", padded("train_0000", at_end=False)),
    "padding in the validation split": ("mask_validity", padded("val_0000", at_end=True)),
    "asks for 1.00% short rows": ("mask_validity", in_index(lambda s: s["spec"].update(short_rows=0.01))),
    "asks for 60.00% short rows": ("mask_validity", in_index(lambda s: s["spec"].update(short_rows=0.6))),
    "gives `b`": ("mixture_shares", in_index(lambda s: s["shards"][1].update(lanes=["a"]))),
    "under the name of its index": ("mixture_shares", in_index(lambda s: s["shards"][1].update(index=7))),
    "does not have the SHA-256": ("hash_integrity", put(9, lambda rows: rows > 9)),
    "the shard's fingerprint": ("hash_integrity", put(9, lambda rows: rows > 9)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_check_fails(sound, tmp_path, workers, message):
    (check, damage), folder = DAMAGE[message], shutil.copytree(sound.folder, tmp_path / "copy")
    damage(folder)
    failures = check_release(folder, workers).failures(check=check)
    assert any(message in finding.message for finding in failures), failures


def test_a_sound_release_has_no_finding(sound):
    assert sound.verdict.select() == []


@pytest.mark.parametrize("chance", [0.001, 0.01, 0.5])
@pytest.mark.parametrize("rows", [1, 30, 2000, 50_000])
def test_a_fair_release_practically_never_fails_the_short_row_bound(rows, chance):
    def probability(short):
        ways = math.lgamma(rows + 1) - math.lgamma(short + 1) - math.lgamma(rows - short + 1)
        return math.exp(ways + short * math.log(chance) + (rows - short) * math.log1p(-chance))

    assert sum(probability(short) for short in range(rows + 1) if not plausible(short, rows, chance)) < 1e-9


def test_the_short_row_bound_is_tight_at_full_size():
    allowed = [plausible(short, 800_000, 0.01) for short in (7300, 7500, 8500, 8700)]
    assert allowed == [False, True, True, False]
    assert (plausible(0, 9, 0), plausible(1, 9, 0), plausible(8, 9, 1)) == (True, False, False)


def test_text_that_the_tokenizer_does_not_know_stops_a_build_and_shows_in_the_card(tmp_path, model_with_mask):
    documents = [f"river ទន្លេ {n}" for n in range(90)]
    with pytest.raises(ShardmillError, match=r"`b` is 1\d.\d% UNK.*max_unknown"):
        built(tmp_path, model_with_mask, documents, val_documents=0)
    outcome = built(tmp_path, model_with_mask, documents, short_rows=0, val_documents=0, max_unknown=0.2)
    rate = (np.load(outcome.folder / "train_0001.npy") == UNK).mean()
    assert f" | {rate:.3%} |" in (outcome.folder / "README.md").read_text()


def test_a_corpus_that_fills_no_row_is_a_warning(tmp_path, model_with_mask):
    (warning,) = built(tmp_path, model_with_mask, ["river"]).verdict.select()
    assert (warning.check, warning.message) == ("mixture_shares", "has no shard of `b`: it fills no row")
