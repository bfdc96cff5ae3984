"""Mixed exports, compared with the source records."""

from collections import Counter

import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.tools.export import export_release, mixing
from tests.reader.releases import PROSE, TALK, chat_tokens, text_tokens
from tests.support import EOS, snapshot, texts
from tests.tools.export.test_export import ANY_CHAT, read, read_llmc

LANES = {tuple(text_tokens(text)): ("prose", [1] * len(text_tokens(text))) for text in PROSE} | {
    tuple(ids): ("talk", mask) for ids, mask in map(chat_tokens, TALK)
}


def mixed(folder, target, split="train", **keys):
    done = export_release(folder, target, "nanotron", mix=True, **ANY_CHAT, **keys)
    return done, read("nanotron", target / done.streams[0].set / split, "all")


@pytest.mark.parametrize("tokens", [6000, None, 90_000])
def test_lanes_get_their_weights_and_no_document_comes_again_before_the_others(release, tmp_path, tokens):
    done, train = mixed(release / "flat", tmp_path / "out", tokens=tokens)
    validation = {tuple(ids) for ids, _ in read("nanotron", tmp_path / "out/flat/validation", "all")}
    assert all(LANES[tuple(ids)][1] == mask for ids, mask in train)
    assert not validation & {tuple(ids) for ids, _ in train}
    total = tokens or sum(map(len, LANES.keys() - validation))
    for lane, weight in [("prose", 2 / 3), ("talk", 1 / 3)]:
        has = {ids for ids, (name, _) in LANES.items() if name == lane} - validation
        own = [tuple(ids) for ids, _ in train if tuple(ids) in has]
        assert sum(map(len, own)) == pytest.approx(weight * total, abs=max(map(len, has)) / 2 + 1)
        assert sum(map(len, own)) == done.streams[0].lanes[lane].tokens
        epochs = [own[at : at + len(has)] for at in range(0, len(own), len(has))]
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)
        assert len(epochs) < 3 or epochs[0] != epochs[1]
    for half in (train[: len(train) // 2], train[len(train) // 2 :]):
        assert {LANES[tuple(ids)][0] for ids, _ in half} == {"prose", "talk"}
    assert any("is repeated" in warning for warning in done.warnings) == (tokens == 90_000)
    assert any("only part of" in warning for warning in done.warnings) == (tokens != 90_000)


def test_the_order_depends_on_the_seed_and_not_on_the_memory(release, tmp_path, monkeypatch):
    for name, seed in [("a", 0), ("b", 1)]:
        export_release(release, tmp_path / name, "nanotron", seed=seed, **ANY_CHAT)
    for name, size in [("BUCKET_TOKENS", 900), ("HELD_TOKENS", 2500), ("GIVEN_TOKENS", 300)]:
        monkeypatch.setattr(mixing, name, size)
    export_release(release, tmp_path / "small", "nanotron", mix=True, **ANY_CHAT)
    a, b, small = (snapshot(tmp_path / name) for name in ("a", "b", "small"))
    assert a == small and all(a[name] != b[name] for name in a if "/train/" in name and name.endswith(".ds"))


def test_one_stream_formats_hold_the_same_mixture(release, tmp_path):
    mixed(release / "flat", tmp_path / "nanotron")
    for to in ("llmc", "nanogpt"):
        export_release(release / "flat", tmp_path / to, to, **ANY_CHAT)
    for split, short in [("train", "train"), ("validation", "val")]:
        wanted = np.fromfile(tmp_path / f"nanotron/flat/{split}/all/all.ds", "<u2")
        files = sorted(tmp_path.glob(f"llmc/flat/flat_{short}_*.bin"))
        marked = []
        for ids, _ in read("nanotron", tmp_path / "nanotron/flat" / split, "all"):
            marked += ids if marked[-1:] == [EOS] else [EOS, *ids]
        assert np.concatenate([read_llmc(path) for path in files]).tolist() == marked
        assert np.array_equal(np.fromfile(tmp_path / f"nanogpt/flat/{short}.bin", "<u2"), wanted)


@pytest.mark.parametrize(
    "spec",
    [
        {"layout": "flat", "mix": {"a": 1}, "shard_tokens": 900, "files": "per_shard"},
        {"layout": "packed", "mix": {"a": 1}, "seq_len": 64, "rows_per_shard": 20, "max_epochs": 2},
        {"layout": "rows", "lanes": ["a"], "seq_len": 32, "rows_per_shard": 7},
    ],
    ids=lambda spec: spec["layout"],
)
def test_documents_are_shuffled_whole_across_the_set(project, tmp_path, spec):
    records = texts(300, words=20)
    project.recipe({"a": {"path": project.jsonl("a.jsonl", records)}}, sets={"main": spec})
    project.build()
    done, train = mixed(project.out, tmp_path / "mixed")
    whole = [bytes(ids[:-1]).decode() for ids, _ in train if ids[-1] == EOS]
    # Only the set's end cuts a document.
    assert len(train) - len(whole) <= 2 and set(whole) <= set(records) and len(set(whole)) >= len(records) - 2
    assert max(Counter(whole).values()) == spec.get("max_epochs", 1)
    assert all(all(mask[1:]) for _, mask in train) and not done.warnings
    assert abs(np.corrcoef([records.index(text) for text in whole], range(len(whole)))[0, 1]) < 0.2
    assert "no validation split" in export_release(project.out, tmp_path / "one", "nanogpt").warnings[0]


def test_more_than_the_disk_holds_is_refused(release, tmp_path):
    with pytest.raises(ShardmillError, match="lower `--tokens`"):
        export_release(release, tmp_path / "out", "llmc", tokens=10**18, **ANY_CHAT)
    assert not list(tmp_path.iterdir())
