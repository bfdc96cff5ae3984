"""Which folders open, and what happens to damaged ones."""

import contextlib
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.base.errors import ShardmillError
from shardmill.reader import open_set
from shardmill.reader import opening as indexed
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.manifest import MANIFEST_FILE
from tests.reader.releases import LAYOUTS, damage_bytes, damage_json, edit_json, list_hashes, restored
from tests.support import EOS


def test_the_reader_s_formats_are_the_engine_s():
    assert (Index.model_fields["format"].default, INDEX_FILE) == (indexed.FORMAT, indexed.INDEX_FILE)


def test_a_set_is_found_by_folder_or_name(release, monkeypatch):
    assert open_set(str(release), "packed").layout == "packed"
    monkeypatch.chdir(release / "rows")
    assert (open_set(".").layout, open_set(".").vocab_size) == ("rows", 260)
    for folder, name, message in [
        (release, None, "one of: 'flat', 'packed', 'rows'"),
        (release / "rows", "flat", "no set 'flat'"),
        (release / "tokenizer", None, "holds no set"),
        (release / "absent", None, "not a folder"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            open_set(folder, name)


@pytest.mark.parametrize("path", ["../outside.npy", "/outside.npy", "rows/../../outside.npy"])
def test_a_path_that_leaves_the_release_is_refused(copy, path):
    shutil.copy(copy / "rows/train_0000.npy", copy.parent / "outside.npy")
    edit_json(copy / INDEX_FILE, lambda index: index["sets"]["rows"]["shards"][0]["files"].update(ids=path))
    list_hashes(copy)
    with pytest.raises(ShardmillError, match="not a plain path inside"):
        open_set(copy / "rows")


def test_a_cut_file_and_a_newer_format_are_refused(copy):
    (copy / "flat/prose.u32").write_bytes(b"\0" * 8)
    with pytest.raises(ShardmillError, match=r"prose\.u32 has 8 bytes"):
        open_set(copy / "flat")
    edit_json(copy / INDEX_FILE, lambda index: index.update(format=99))
    with pytest.raises(ShardmillError, match=r"shardmill\.json is damaged"):
        open_set(copy / "rows")
    list_hashes(copy)
    with pytest.raises(ShardmillError, match="newer Shardmill"):
        open_set(copy / "rows")


@pytest.mark.parametrize("layout", ["flat", "packed"])
def test_a_folder_without_side_files_gives_the_same_tokens(release, tmp_path, layout):
    bare = shutil.copytree(release / layout, tmp_path / "bare", ignore=shutil.ignore_patterns("documents"))
    keys = {"seq_len": 200} if layout == "flat" else {}
    sets = open_set(release / layout), open_set(bare, eos_id=EOS)
    ours, theirs = (next(data.validation(50, **keys) if keys else data.batches(50)) for data in sets)
    trained = ours["loss_mask"]
    assert np.array_equal(trained, theirs["loss_mask"])
    for key in ["input_ids", "target_ids", *["position_ids"] * (layout == "flat")]:
        assert np.array_equal(ours[key][trained], theirs[key][trained])
    assert next(sets[1].batches(3, **keys))["loss_mask"].any() and sets[1].vocab_size is None


def test_original_rows_mask_their_trailing_zeros(tmp_path):
    np.save(tmp_path / "train_0000.npy", np.array([[7, 3, 8, 9, 0, 0]], np.uint16))
    batches = open_set(tmp_path, eos_id=3).batches(1, shift=False)
    assert batches[0]["loss_mask"].tolist() == [[1, 1, 1, 1, 0, 0]]
    assert batches[0]["position_ids"].tolist() == [[0, 1, 0, 1, 2, 3]]
    np.save(tmp_path / "train_0001.npy", np.ones((1, 6), np.uint16))
    with pytest.raises(ShardmillError, match="another release"):
        open_set(tmp_path).batches(1, shift=False).load_state_dict(batches.state_dict())


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_a_pickle_is_refused(tmp_path, save):
    objects = np.array([[print]], object)
    save(tmp_path / "train_0000", objects) if save is np.save else save(
        tmp_path / "shard-0", ids=objects, mask=objects
    )
    with pytest.raises(ShardmillError, match=r"holds '\|O' "):
        open_set(tmp_path)


def read_everything(root):
    for layout in LAYOUTS:
        with contextlib.suppress(ShardmillError):
            data, keys = open_set(root / layout), {"seq_len": 200} if layout == "flat" else {}
            for batch in (next(data.batches(200, **keys)), next(data.validation(200, **keys))):
                assert (
                    len({array.shape for array in batch.values()}) == 1 and batch["position_ids"].min() >= 0
                )


@given(st.data())
def test_fuzz_the_index(scratch, data):
    with restored(scratch / INDEX_FILE, scratch / MANIFEST_FILE):
        damage_json(data, scratch / INDEX_FILE)
        list_hashes(scratch)
        read_everything(scratch)


@given(st.data())
def test_fuzz_the_arrays(scratch, data):
    path = data.draw(
        st.sampled_from(sorted(p for layout in LAYOUTS for p in (scratch / layout).rglob("*.*")))
    )
    with restored(path, scratch / MANIFEST_FILE):
        damage_bytes(data, path)
        list_hashes(scratch)  # or no damaged file would be parsed
        read_everything(scratch)
