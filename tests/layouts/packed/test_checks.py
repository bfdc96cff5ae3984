import contextlib
import json
import shutil

import numpy as np
import pytest

from shardmill.base.workers import open_workers
from shardmill.checks.release import check_release
from shardmill.shard_formats.spans import SPAN
from tests.support import EOS, chats, texts

SHARD, SPANS = "shard-00000.npz", "documents/shard-00000.spans"


@pytest.fixture(scope="module")
def built(new_packing):
    packing = new_packing()
    packing.jsonl("a.jsonl", chats(300))
    packing.jsonl("b.jsonl", texts(300, words=30))
    packing.pack({"a": 0.5, "b": 0.5}, seq_len=256, rows=100, rows_per_shard=50, val_documents=6)
    return packing.out


@pytest.fixture
def release(built, tmp_path):
    return shutil.copytree(built, tmp_path / "release")


def failures(folder, check, shard=None):
    with contextlib.closing(open_workers(1)) as workers:
        return "\n".join(
            str(f) for f in check_release(folder, workers).failures(check) if shard in (None, f.shard)
        )


@contextlib.contextmanager
def edited(folder):
    """The first shard's ids and mask, flat, and its spans."""
    arrays, spans = dict(np.load(folder / SHARD)), np.fromfile(folder / SPANS, SPAN)
    yield arrays["ids"].reshape(-1), arrays["mask"].reshape(-1), spans
    np.savez_compressed(folder / SHARD, **arrays)
    spans.tofile(folder / SPANS)


@contextlib.contextmanager
def edited_json(path):
    yield (value := json.loads(path.read_text()))
    path.write_text(json.dumps(value))


def first_padding(spans):
    stops = spans["start"] + spans["length"]
    return int(stops[:-1][stops[:-1] < spans["start"][1:]][0])


def test_numpy_s_own_writer_changes_only_the_hash(release):
    with edited(release):
        pass
    assert not any(failures(release, check) for check in ("token_counts", "mixture_shares", "mask_validity"))
    assert "SHA-256" in failures(release, "hash_integrity")


def test_trained_padding(release):
    with edited(release) as (_, mask, spans):
        mask[at := first_padding(spans)] = 1
    assert f"has trained padding at token {at:,}" in failures(release, "mask_validity", 0)


def test_a_token_in_the_padding(release):
    with edited(release) as (ids, _, spans):
        ids[first_padding(spans)] = 65
    assert f"padding that is not id {EOS}" in failures(release, "mask_validity", 0)


def test_a_target_that_crosses_into_the_next_document(release):
    with edited(release) as (_, mask, spans):
        mask[spans["start"][1]] = 1
    assert "first token is trained" in failures(release, "mask_validity", 0)


def test_a_row_that_trains_nothing(release):
    with edited(release) as (_, mask, _):
        mask[256:512] = 0
    assert "row with no trained token at token 256" in failures(release, "mask_validity", 0)


def test_a_span_over_two_rows(release):
    with edited(release) as (_, _, spans):
        second = int(np.argmax(spans["start"] == 256))
        spans["length"][second - 1] = 257 - spans["start"][second - 1]
        spans["start"][second], spans["length"][second] = 257, spans["length"][second] - 1
    assert "runs over the end of a row" in failures(release, "mask_validity", 0)


def test_shares_are_recounted_for_the_shard_and_the_set(release):
    with edited(release) as (_, _, spans):
        spans["lane"] = 1
    assert "has 100.00% of its tokens from `b`, not 50.00%" in failures(release, "mixture_shares", 0)
    assert not failures(release, "mixture_shares", 1)
    assert "meta.json is of a set that has 7" in failures(release, "mixture_shares")


@pytest.mark.parametrize(
    ("key", "value", "check"),
    [
        ("trained_tokens", 5, "token_counts"),
        ("rows", 99, "token_counts"),
        ("shares", {"a": 1}, "mixture_shares"),
    ],
)
def test_a_wrong_figure_in_meta(release, key, value, check):
    with edited_json(release / "meta.json") as meta:
        meta[key] = value
    assert f"meta.json disagrees with the shards' `{key}`" in failures(release, check)


def test_a_missing_meta(release):
    (release / "meta.json").unlink()
    assert "meta.json is missing" in failures(release, "mixture_shares")


def test_other_sizes_than_the_recipe_s(release):
    with edited_json(release / "shardmill.json") as index:
        index["sets"]["sft"]["spec"] |= {"rows": 120, "rows_per_shard": 60}
    found = failures(release, "token_counts")
    assert "100 rows, but the recipe asks for 120" in found
    assert "lacks 60 rows" in found


def test_a_validation_document_in_training(release):
    held = np.fromfile(release / "documents/val-00000.spans", SPAN)[0]
    copy = np.load(release / "val-00000.npz")["ids"].reshape(-1)[: held["length"]]
    with edited(release) as (ids, _, spans):
        at = np.argmax(spans["length"] >= len(copy))
        spans["length"][at], spans["flags"][at] = len(copy), 0
        ids[spans["start"][at] :][: len(copy)] = copy
    assert "copy of a validation document" in failures(release, "exclusions", 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids, mask: {"ids": ids, "mask": mask, "more": mask}, "exactly `ids` and `mask`"),
        (lambda ids, mask: {"ids": ids.astype(np.int64), "mask": mask}, "`ids` as int32"),
        (lambda ids, mask: {"ids": ids, "mask": mask[1:]}, "of shape (50, 256)"),
        (lambda ids, mask: {"ids": ids.astype(object), "mask": mask}, "`ids` as int32"),
        (lambda ids, mask: {"ids": -ids, "mask": mask}, "outside the vocabulary"),
    ],
)
def test_wrong_arrays(release, change, message):
    np.savez(release / SHARD, **change(**dict(np.load(release / SHARD))))
    assert message in failures(release, "token_counts", 0)


@pytest.mark.parametrize("file", [SHARD, SPANS])
@pytest.mark.parametrize("damage", [lambda b: b[:-30], lambda b: b[:900] + bytes(9) + b[900:], lambda b: b""])
def test_a_damaged_file_fails_every_check_of_its_shard(release, file, damage):
    (release / file).write_bytes(damage((release / file).read_bytes()))
    assert file in failures(release, "mixture_shares", 0)


@pytest.mark.parametrize(
    ("offset", "change"), [(16, 1), (20, -40), (24, 1)], ids=["checksum", "packed size", "size"]
)
def test_a_member_that_is_not_as_the_zip_lists_it(release, offset, change):
    data = bytearray((release / SHARD).read_bytes())
    np.frombuffer(data, "<i4", 1, data.rindex(b"PK\1\2", 0, data.rindex(b"PK\1\2")) + offset)[0] += change
    (release / SHARD).write_bytes(data)
    assert "is not a whole `.npz`" in failures(release, "token_counts", 0)


def test_a_set_with_no_mix_that_lacks_documents_fails(packing):
    packing.recipe(
        {"a": packing.jsonl("a.jsonl", texts(40))}, sets={"sft": {"layout": "packed", "seq_len": 128}}
    )
    packing.build()
    index = packing.json("shardmill.json")
    index["sets"]["sft"]["lanes"]["a"]["repeat"] = 2
    (packing.out / "shardmill.json").write_text(json.dumps(index))
    assert "trains on 40 documents of `a`, not 80" in failures(packing.out, "mixture_shares")
